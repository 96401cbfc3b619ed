"""The latest rows of each suite, a file for each kind of device and version of JAX."""

import importlib.metadata
import json
import os
import platform
import re
import statistics
from pathlib import Path

import jax
import numpy as np

FOLDER = Path(__file__).parent / "results"
# The rows of `--beside` are saved together, as a suite of this name.
RELEASE = "release"
LIBRARIES = ("entmax", "torch", "qjax", "optax", "numba", "PGMax", "quimb", "pyAgrum", "ldpc")
# Rows that sum up others: the name, the rows' names, their figure, how it is summed, the target.
AGGREGATES = {
    "sweeps": [
        ("Bethe, geometric mean", "^Bethe, ", "ratio", statistics.geometric_mean, "at_least", 8)
    ],
    "budget": [("median", "", "mean_error", statistics.median, "at_most", 2e-3)],
    "little_memory": [("median", "", "mean_error", statistics.median, "at_most", 1e-3)],
    "wide_models": [
        (
            "median, less the last",
            "^(?!2bit)",
            "log_partition_error",
            statistics.median,
            "at_most",
            0.05,
        )
    ],
}


def setup():
    """The hardware and the versions of this run."""
    info = Path("/proc/cpuinfo")
    info = info.read_text() if info.exists() else ""
    model = re.search(r"model name\s*: (.*)", info)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    notes = [
        note for flag, note in [("avx512f", "AVX-512"), ("hypervisor", "virtual")] if flag in info
    ]
    hardware = f"{cores} cores of {model[1] if model else platform.machine()}"
    hardware += f" ({', '.join(notes)})" if notes else ""
    if jax.default_backend() != "cpu":
        hardware = f"{jax.devices()[0].device_kind} and {hardware}"
    versions = {name: next(importlib.metadata.distributions(name=name), None) for name in LIBRARIES}
    return {
        "device": jax.default_backend(),
        "hardware": hardware,
        "python": platform.python_version(),
        "jax": jax.__version__,
        "peers": {name: found.version for name, found in versions.items() if found},
    }


def jax_version(setup):
    return tuple(map(int, setup["jax"].split(".")[:2]))


def path_of(suite, setup):
    return FOLDER / "{}-jax-{}.{}".format(setup["device"], *jax_version(setup)) / f"{suite}.json"


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def saved_rows(suite, setup):
    """The saved rows by name, for new ones to join."""
    if not (path := path_of(suite, setup)).exists():
        return {}
    if (saved := read(path))["setup"] != setup:
        raise ValueError(
            f"{path} is from other hardware or versions, so its rows cannot stand beside new"
            " ones. Measure them all again, after deleting that file."
        )
    return {row["work"]: row for row in saved["rows"]}


def save(suite, setup, rows):
    path = path_of(suite, setup)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{{"setup": {json.dumps(setup)}, "rows": [\n{lines}\n]}}\n', "utf-8")
    partial.replace(path)


def load():
    """The saved runs by device, the CPU first, and by suite, the newest JAX first."""
    found = {}
    runs = [(path.stem, read(path)) for path in sorted(FOLDER.glob("*/*.json"))]
    for suite, run in sorted(runs, key=lambda pair: jax_version(pair[1]["setup"]), reverse=True):
        run["rows"] += aggregates(suite, run["rows"])
        found.setdefault(run["setup"]["device"], {}).setdefault(suite, []).append(run)
    return dict(sorted(found.items()))


def plain(value):
    """A row as JSON can hold it, without its blanks and with five significant digits."""
    if isinstance(value, dict):
        entries = {key: plain(entry) for key, entry in value.items()}
        return {key: entry for key, entry in entries.items() if entry not in (None, [], {})}
    if isinstance(value, list):
        return [plain(entry) for entry in value]
    value = value.item() if isinstance(value, np.generic | np.ndarray | jax.Array) else value
    return float(f"{value:.5g}") if isinstance(value, float) else value


def aggregates(suite, rows):
    """The rows that sum up these. Each needs all of its members, lest it flatter a subset."""
    found = []
    for work, pattern, figure, combine, side, bound in AGGREGATES.get(suite, []):
        values = [row.get(figure) for row in rows if re.search(pattern, row["work"])]
        if len(values) > 1:
            value = {} if None in values else {figure: combine(values)}
            found.append({"work": work, side: {figure: bound}, **value})
    return found


def verdict(row):
    """Whether the row's targets are "met", "missed" or "unmeasured", or None if it has none."""
    if "error" in row:
        return "missed"
    checks = [row["right"]] if "right" in row else []
    for side, sign in [("at_least", 1), ("at_most", -1)]:
        for figure, bound in row.get(side, {}).items():
            checks.append(sign * row[figure] >= sign * bound if figure in row else None)
    if not checks:
        return None
    return "missed" if False in checks else "unmeasured" if None in checks else "met"


def is_against_peer(row):
    """Whether the other side is another library on the same job, and no yardstick like softmax."""
    return row.get("peer", "").startswith((*LIBRARIES, "pyGMs", "Vowpal", "vmap of scan"))
