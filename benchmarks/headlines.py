"""The short table that opens the performance page, from the saved rows."""

import re

from benchmarks import results, tables

# The work, what it is compared with, and a pattern for "suite: work" of the rows that it sums up.
HEADLINES = [
    ("`probabilities`, α = 0.5 and 1.3", "entmax, qjax", r"potentials: α = (0\.5|1\.3)"),
    ("`probabilities`, learned α", "entmax, qjax", "potentials: α = learned"),
    ("`probabilities`, α = 1.5", "entmax, qjax", r"potentials: α = 1\.5.*ward$"),
    ("`probabilities`, α = 2", "entmax, qjax", r"potentials: α = 2.*ward$"),
    ("`loss`, α = 1.5 and 2", "entmax", "losses: loss.*against entmax"),
    ("the same", "optax's softmax loss", r"losses: loss, α = (1\.5|2\.0), \d+×\d+$"),
    ("`linear_loss`, α = 1.5 and 2", "optax's softmax loss", r"losses: linear_loss, α = (1\.5|2)"),
    (
        "attention, α = 1.5, from 1024 tokens",
        "`jax.nn`'s softmax attention",
        r"attention: α = 1\.5, batch 1, .* heads$",
    ),
    (
        "INF bandits, up to 10 arms",
        "a parallel Numba loop",
        r"bandits: .* (2|10) arms, \d\d+ runs, [2-4]0+ ",
    ),
    ("INF bandits, 100 and 1000 arms", "a parallel Numba loop", "bandits: .* 100+ arms"),
    ("INF bandits, a single run", "a Numba loop", "bandits: .* 1 runs"),
    ("UCB, KL-UCB and Thompson sampling", "a parallel Numba loop", "baselines: "),
    ("SquareCB", "Vowpal Wabbit", "contexts: SquareCB"),
    ("sweeps of belief propagation", "PGMax", r"sweeps: Bethe, .* sweeps"),
    ("from arrays to the first marginals", "PGMax", "startup: first marginals"),
    ("the gradient of a loss on the marginals", "PGMax", "derivatives: that gradient on Bethe"),
    ("a solve on plaquettes", "quimb", "kikuchi: "),
    ("decoding parity checks", "ldpc", "factors: `Parity`"),
    ("a chain CRF's loss", "a plain `lax.scan`", "chains: loss, "),
    ("exact marginals", "pyAgrum", "exact: "),
    ("an upper bound on ln Z", "pyGMs", "mini_buckets: "),
]


def table(suites):
    timed = {
        f"{suite}: {row['work']}": row
        for suite, (newest, *_) in suites.items()
        for row in newest["rows"]
        if "ratio" in row
    }
    lines = []
    for work, against, pattern in HEADLINES:
        if rows := [row for name, row in timed.items() if re.match(pattern, name)]:
            missed = sum(results.verdict(row) == "missed" for row in rows)
            targets = [x["at_least"]["ratio"] for x in rows if "ratio" in x.get("at_least", {})]
            lines.append(
                {
                    "work": work,
                    "against": against,
                    "jaxpot's speed": tables.span([_rounded(row["ratio"]) for row in rows]),
                    "target": tables.span(list(map(_rounded, targets))),
                    "cases that miss it": f"**{missed} of {len(rows)}**" if missed else "none",
                }
            )
    return tables.markdown(lines) if lines else ""


def _rounded(ratio):
    return float(f"{ratio:.2g}")
