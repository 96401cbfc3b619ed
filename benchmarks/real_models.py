"""The real models of `../shared/models`, with their exact answers."""

import functools
import json
import warnings
from pathlib import Path

import numpy as np

import jaxpot as jp
from benchmarks.harness import Missing

FOLDER = Path(__file__).parent.parent.parent / "shared" / "models"
MISSING = "real models", functools.partial(Missing, "../shared/models")
HARD_FOLDER = FOLDER.parent / "hard-models"
HARD_MISSING = "hard models", functools.partial(Missing, "../shared/hard-models")


@functools.cache
def references():
    """The record of each model by the name of its file, or none if the folder is missing."""
    path = FOLDER / "reference.json"
    return json.loads(path.read_text()) if path.exists() else {}


def paths(name):
    evidence = FOLDER / f"{name}.evid"
    return FOLDER / name, evidence if evidence.exists() else None


def table_order(name):
    """The references read every file in the standard order, even one that pyAgrum wrote."""
    return "uai" if name == "dog.uai" else None


def read(name):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return jp.read_model(*paths(name), table_order=table_order(name))


def spin_glass(side):
    edges, random = jp.lattice((side, side)), np.random.default_rng(0)
    return jp.Model(*jp.ising(edges, random.normal(size=len(edges)), random.normal(size=side**2)))


def marginal_errors(marginals, expected):
    """The largest error in each variable's marginal."""
    pairs = zip(marginals, expected, strict=True)
    return np.array([np.abs(np.subtract(row[: len(true)], true)).max() for row, true in pairs])
