"""Exact marginals against pyAgrum, with the search for a junction tree included on both sides."""

import functools
import itertools

import jaxpot as jp
from benchmarks import meters, real_models
from benchmarks.harness import Race, close_to

# Those that take pyAgrum about a second or more, and that it finishes within 15 s and 8 GB.
MODELS = ("DBN_11", "DBN_14", "ObjectDetection_74", "pedigree1", "Pedigree_11")
# A junction tree is remembered for each limit on memory, so every call gets a new one.
LIMITS = itertools.count(3 * 2**30)


def race(model, target=None):
    def ours():
        return jp.infer(model, memory=next(LIMITS)).marginals

    def peers():
        if not meters.installed("pyagrum"):
            return {"pyAgrum": None}
        from benchmarks.peers.pyagrum_exact import marginals_function

        return {"pyAgrum": marginals_function(model)}

    return Race(ours, peers, close_to(1e-9), target, repeats=3)


def real_race(name):
    return race(real_models.read(f"{name}.uai"), target=2)


def cases(quick):
    side = 4 if quick else 12
    yield f"{side}×{side} spin glass", lambda: race(real_models.spin_glass(side), target=1)
    if not real_models.references():
        yield real_models.MISSING
    elif not quick:
        for name in MODELS:
            yield name, functools.partial(real_race, name)
