"""UCB, KL-UCB and Thompson sampling on Bernoulli arms, against parallel Numba loops."""

import functools
import importlib
import importlib.util

import numpy as np

from benchmarks.harness import Race
from benchmarks.suites.bandits import same_mean
from benchmarks.suites.simulator import final_regret
from jaxpot import bandits

BASELINES = {"ucb": bandits.ucb, "kl_ucb": bandits.kl_ucb, "thompson": bandits.thompson}
RUNS = 1024
# Arms, rounds, and the speed-up wanted over Numba.
SIZES = [(2, 10_000, 2), (5, 5000, 2), (10, 5000, 2), (100, 2000, 1)]


def race(name, arms, runs, rounds, target):
    means, theirs = np.linspace(0.3, 0.7, arms), None
    ours = functools.partial(
        final_regret, BASELINES[name](), bandits.Bernoulli(means), rounds, runs
    )
    if target and importlib.util.find_spec("numba"):
        loop = getattr(importlib.import_module("benchmarks.peers.baselines_numba"), name)
        theirs = functools.partial(loop, means, rounds, runs)
    return Race(ours, {"numba": theirs} if target else {}, same_mean, target, repeats=5)


def case(name, arms, runs, rounds, target):
    work = f"{name}: {arms} arms, {runs} runs, {rounds} rounds"
    return work, functools.partial(race, name, arms, runs, rounds, target)


def cases(quick):
    if quick:
        yield case("ucb", 4, 32, 200, None)
        return
    for name in BASELINES:
        for arms, rounds, target in SIZES:
            yield case(name, arms, RUNS, rounds, target)
