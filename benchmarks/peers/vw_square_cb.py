"""Vowpal Wabbit's SquareCB on a labelled data set, by its fastest route.

Each run is one call into C++, which reads a binary cache of the examples. Every core has a process.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import vowpalwabbit

# The least loss on the digits in a search over optimisers, rates, gammas, encodings of the loss and
# scalings of the features. They all take about the same time.
SETTINGS = (
    "--adaptive --invariant --learning_rate 1 --gamma_scale 100 --loss0 -1 --loss1 0"
    " --bit_precision 11"
)


def mean_loss(arguments):
    workspace = vowpalwabbit.Workspace(arguments)
    loss = workspace.get_sum_loss() / workspace.get_weighted_examples()
    workspace.finish()
    return loss


def losses_function(features, labels, rounds, runs, cores):
    """A call that gives each run's mean loss. Its first use writes the caches."""
    # Centred features lower its loss by a quarter.
    features = (features - features.mean(axis=0)) / features.max()
    # `--cbify` puts the arm in the low bits of a feature's index, so those must be free.
    stride = 2 ** int(labels.max()).bit_length()
    lines = [
        f"{label + 1} | " + " ".join(f"{stride * i}:{x:g}" for i, x in enumerate(row) if x) + "\n"
        for row, label in zip(features, labels, strict=True)
    ]
    folder = tempfile.TemporaryDirectory()
    for run, shown in enumerate(np.random.default_rng(0).integers(len(lines), size=(runs, rounds))):
        Path(folder.name, str(run)).write_text("".join(lines[i] for i in shown), encoding="ascii")
    common = f"--cbify {labels.max() + 1} --cb_explore_adf --squarecb --cache --holdout_off --quiet"
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"))

    def losses():
        own = (f"--data {Path(folder.name, str(run))} --random_seed {run}" for run in range(runs))
        return np.array([*pool.map(mean_loss, (f"{common} {SETTINGS} {x}" for x in own))])

    return losses
