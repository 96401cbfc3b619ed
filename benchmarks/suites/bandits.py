"""`simulate` on Bernoulli arms, against parallel Numba loops and a plain vmap of a scan."""

import functools
import importlib
import importlib.util

import jax
import numpy as np

from benchmarks.harness import Race
from benchmarks.peers import bandits_vmap
from jaxpot import bandits

PRESETS = {
    "tsallis_inf": bandits.tsallis_inf,
    "tsallis_inf, reduced variance": lambda: bandits.tsallis_inf(reduced_variance=True),
    "hedge": bandits.hedge,
    "adahedge": bandits.adahedge,
    "exp3": bandits.exp3,
    "exp3_ix": bandits.exp3_ix,
    "poly_inf": bandits.poly_inf,
    "log_barrier": bandits.log_barrier,
    "putta_agrawal 1": lambda: bandits.putta_agrawal(1),
    "putta_agrawal 2": lambda: bandits.putta_agrawal(2),
    "osmd, 3 plays": lambda: bandits.osmd(3),
    "hybrid, 3 plays": lambda: bandits.hybrid(3),
}

# Arms, runs, rounds, and the speed-up wanted over Numba.
SIZES = [
    (10, 1024, 3000, 2),
    (2, 1024, 4000, 2),
    (100, 1024, 500, 1),
    (1000, 64, 2000, 1),
    (10, 1, 300_000, 0.5),
]


def same_mean(ours, theirs):
    """The random numbers differ, so the mean regrets agree only within sampling error."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if len(ours) > 1:
        error = np.sqrt((ours.var() + theirs.var()) / len(ours))
        np.testing.assert_allclose(ours.mean(), theirs.mean(), atol=5 * error)
    else:
        # One run says little, but uniform play would lose 60,000.
        assert abs(ours[0] - theirs[0]) < 5000


def race(name, arms, runs, rounds, target, peer="numba"):
    means, key = np.linspace(0.3, 0.7, arms), jax.random.key(0)
    learner, environment = PRESETS[name](), bandits.Bernoulli(means)

    def ours():
        # The peers report the final regret alone.
        result = bandits.simulate(learner, environment, rounds, runs, key=key, checkpoints=1)
        return result.regret[:, -1]

    theirs = None
    if peer == "vmap of scan":
        theirs = functools.partial(bandits_vmap.tsallis_inf, means, rounds, runs, key)
    elif importlib.util.find_spec("numba"):
        loop, *options = importlib.import_module("benchmarks.peers.bandits_numba").PRESETS[name]
        theirs = functools.partial(loop, means, rounds, runs, *options)
    return Race(ours, {peer: theirs}, same_mean, target, repeats=3)


def case(name, arms, runs, rounds, *rest):
    work = f"{name}: {arms} arms, {runs} runs, {rounds} rounds"
    return work, functools.partial(race, name, arms, runs, rounds, *rest)


def cases(quick):
    if quick:
        yield case("tsallis_inf", 4, 32, 200, None, "vmap of scan")
        return
    for name in PRESETS:
        for size in SIZES:
            if size[0] > PRESETS[name]().plays:
                yield case(name, *size)
    yield case("tsallis_inf", 10, 65536, 200, 2)
    yield case("tsallis_inf", 1000, 1024, 200, 1)
    yield case("tsallis_inf", 10, 1024, 10_000, 15, "vmap of scan")
