"""Rows as text: all the formatting of figures is here."""

from benchmarks import beside, results


def digits(value):
    """Three significant digits, never with an exponent."""
    return f"{float(f'{value:.3g}'):,.10f}".rstrip("0").rstrip(".")


def duration(seconds):
    return f"{digits(seconds)} s" if seconds >= 0.9995 else f"{digits(seconds * 1e3)} ms"


def size(count):
    power = sum(count >= 999.5 * 1000**step for step in (1, 2))
    return f"{digits(count / 1000 ** (power + 1))} {('kB', 'MB', 'GB')[power]}"


def times(ratio):
    return f"{digits(ratio)}x"


def span(ratios):
    return " to ".join(dict.fromkeys(times(end(ratios)) for end in (min, max) if ratios))


small, nats = "{:.1e}".format, "{:z.2f}".format

# A table has, in this order, the columns for which one of its rows has a figure.
COLUMNS = {
    "answer": ("answer", str),
    "sweeps": ("sweeps", str),
    "evaluations": ("evaluations", str),
    "cold_sweeps": ("sweeps when cold", str),
    "sweep_share": ("share", digits),
    "largest_error": ("largest error of a marginal", small),
    "mean_error": ("mean error of a marginal", small),
    "log_partition_error": ("error of ln Z", small),
    "shortfall": ("short of the best known", digits),
    "gap": ("gap to the bound", digits),
    "lower_gap": ("lower bound, below ln Z", nats),
    "upper_gap": ("upper bound, above ln Z", nats),
    "seconds": ("time", duration),
    "compile_seconds": ("compiling", duration),
    "bytes": ("memory", size),
    "resident_bytes": ("resident memory", size),
    "peer": ("against", str),
    "peer_seconds": ("its time", duration),
    "peer_shortfall": ("its shortfall", digits),
    "peer_gap": ("its bound, above ln Z", nats),
    "peer_bytes": ("its memory", size),
    "ratio": ("speed-up", times),
    "memory_ratio": ("its memory / ours", times),
    "large_seconds": ("time, tenfold", duration),
    "large_bytes": ("memory, tenfold", size),
    "time_growth": ("growth of time", times),
    "memory_growth": ("growth of memory", times),
    "kernels": ("kernels", digits),
    "waits": ("waits", digits),
    "open_loops": ("loops of unknown length", str),
    "callbacks": ("host callbacks", str),
    "moved_bytes": ("bytes moved", size),
    "softmax_bytes": ("over softmax's", times),
    "work_bytes": ("work space", size),
}
# Where a row has several targets, these words tell them apart.
TARGET_UNITS = {
    "mean_error": " in a marginal",
    "log_partition_error": " in ln Z",
    "memory_ratio": " in memory",
    "memory_growth": " in memory",
    "gap": " of gap",
    "kernels": " kernels",
    "waits": " waits",
    "softmax_bytes": " in bytes",
}


def figure(row, name):
    return COLUMNS[name][1](row[name]) if name in row else ""


def cells(row):
    """The text of each cell of the row, by its heading."""
    found = {heading: figure(row, name) for name, (heading, _) in COLUMNS.items()}
    if "spread" in row:
        heading = COLUMNS["ratio" if "ratio" in row else "time_growth"][0]
        found[heading] += " ({}-{})".format(*map(digits, row["spread"]))
    bounds = row.get("at_least", {}) | row.get("at_most", {})
    target = [figure(bounds, name) + TARGET_UNITS.get(name, "") for name in bounds] + _flag(row)
    notes = [f"{name} missing" for name in row.get("missing", [])]
    notes += [f"failed: {row['error']}"] if "error" in row else []
    notes += ["not run"] if row.keys() == {"work"} else []
    return found | {"target": ", ".join(target), "note": "; ".join(notes)}


def _flag(row):
    return {"missed": ["**missed**"], "unmeasured": ["unmeasured"]}.get(results.verdict(row), [])


def line(row):
    """A row that can be read without a header, as the run goes."""
    parts = [f"{heading} {text}" for heading, text in cells(row).items() if text]
    return " | ".join([row["work"], *parts]).replace("**", "")


def markdown(rows):
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [headings, *([row[heading] for heading in headings] for row in rows)]
    head, *body = (f"| {' | '.join(text.replace('|', '&#124;') for text in x)} |" for x in lines)
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def comparison(row, name):
    """One figure of a row of `beside`: ours, the other checkout's, and their ratio."""
    heading, show = COLUMNS[name]
    ours, theirs = map(show, row["figures"][name])
    limit = row.get("limits", {}).get(name)
    flags = [f"target {times(limit)}"] if limit else []
    flags += ["**missed**"] if name in beside.misses(row) else []
    return ", ".join([f"{heading} {ours} / {theirs} = {times(row['shares'][name])}", *flags])


def comparison_line(row, names=None):
    """A row of `beside`, with all of its figures or with these."""
    parts = [comparison(row, name) for name in (row.get("shares", ()) if names is None else names)]
    parts += ["a wrong answer"] if row.get("right") is False and not beside.misses(row) else []
    return " | ".join(filter(None, [row["work"], *parts, cells(row)["note"]])).replace("**", "")


def comparison_table(rows):
    """Each suite's range of ratios, then the figures that miss or have a target of their own."""
    suites = {}
    for row in rows:
        suites.setdefault(row["work"].partition(":")[0], []).append(row.get("shares", {}))
    ranges = [
        {"suite": suite}
        | {
            COLUMNS[name][0]: span([shares[name] for shares in found if name in shares])
            for name in ("seconds", "compile_seconds", "bytes", "resident_bytes", "sweeps")
        }
        for suite, found in sorted(suites.items())
    ]
    singled_out = [
        {"work": row["work"], "now / the release": comparison(row, name)}
        for row in rows
        for name in dict.fromkeys([*row.get("limits", ()), *beside.misses(row)])
    ]
    return "\n\n".join(markdown(part) for part in (ranges, singled_out) if part)


def jax_name(run):
    return "jax {}.{}".format(*results.jax_version(run["setup"]))


def table(runs):
    """A suite under the newest JAX, with a column of the main figure for each older one."""
    newest, *older = runs
    rows = [{"work": row["work"], **cells(row)} for row in newest["rows"]]
    for run in older:
        by_work = {row["work"]: row for row in run["rows"]}
        for row in rows:
            row[jax_name(run)] = _main_figure(by_work.get(row["work"], {}))
    return markdown(rows)


def _main_figure(row):
    if "error" in row or ("missing" in row and "ratio" not in row):
        return cells(row)["note"]
    targets = [*row.get("at_least", {}), *row.get("at_most", {}), "ratio", "seconds"]
    main = next((name for name in targets if name in row), None)
    return ", ".join([figure(row, main), *_flag(row)]) if main else ""


def summary(suites):
    """For each suite, how many of its targets are met, and the range of its ratios."""
    lines, older = [], sorted({jax_name(run) for runs in suites.values() for run in runs[1:]})
    for suite, (newest, *rest) in sorted(suites.items()):
        rows = newest["rows"]
        raced = [
            (r["ratio"], results.is_against_peer(r)) for r in rows if {"peer", "ratio"} <= r.keys()
        ]
        row = {
            "suite": suite,
            "targets met": _tally(rows),
            "speed-up over peers": span([ratio for ratio, is_peer in raced if is_peer]),
            "speed beside yardsticks": span([ratio for ratio, is_peer in raced if not is_peer]),
        }
        met = {jax_name(run): _tally(filter(_main_figure, run["rows"])) for run in rest}
        lines.append(row | {f"met on {name}": met.get(name, "") for name in older})
    return markdown(lines)


def _tally(rows):
    rows = list(rows)
    verdicts = list(filter(None, map(results.verdict, rows)))
    absent = verdicts.count("unmeasured") + sum(row.keys() <= {"work", "missing"} for row in rows)
    tally = f"{verdicts.count('met')} of {len(verdicts) - verdicts.count('unmeasured')}"
    return f"{tally}, and {absent} unmeasured" if absent else tally if verdicts else ""


def setups(devices):
    """The hardware and the versions behind the figures."""
    machines = {}
    for suites in devices.values():
        for setup in (run["setup"] for runs in suites.values() for run in runs):
            text = f"jax {setup['jax']} on Python {setup['python']}, {setup['hardware']}"
            machines.setdefault(text, {}).update(dict.fromkeys(setup["peers"].items()))
    lines = [
        f"- {text}{'; ' * bool(peers)}{', '.join(map(' '.join, peers))}."
        for text, peers in machines.items()
    ]
    if "gpu" not in devices:
        lines.append("- **Nothing has been measured on a GPU.**")
    return "\n".join(lines)
