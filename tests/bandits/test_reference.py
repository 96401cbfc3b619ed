"""Each preset's mean regret against 2,000 runs of an independent float64 implementation."""

import jax
import numpy as np
import pytest

from jaxpot import bandits

pytestmark = pytest.mark.usefixtures("quick_compilation")

# The mean and standard deviation of one run, with 8 arms and 10,000 rounds.
REFERENCE = {
    "hedge": (bandits.hedge(), (53.6, 8.6), (51.7, 3.9)),
    "adahedge": (bandits.adahedge(), (9.1, 6.9), (1.8, 0.9)),
    "exp3": (bandits.exp3(), (381.6, 90), (375.9, 88)),
    "exp3_ix": (bandits.exp3_ix(), (468.8, 69), (462.3, 69)),
    "poly_inf": (bandits.poly_inf(), (301.8, 65), (304.0, 66)),
    "tsallis_inf": (bandits.tsallis_inf(), (288.2, 91), (283.7, 91)),
    "reduced_variance": (bandits.tsallis_inf(reduced_variance=True), (173.1, 81), (162.7, 56)),
    "log_barrier": (bandits.log_barrier(), (275.4, 69), (272.0, 65)),
    "putta_agrawal_1": (bandits.putta_agrawal(1), (306.2, 86), (306.4, 88)),
    "putta_agrawal_2": (bandits.putta_agrawal(2), (291.1, 87), (294.1, 91)),
    "osmd": (bandits.osmd(3), (364.5, 48), (321.3, 39)),
    "lazy_osmd": (bandits.osmd(3, lazy=True), (317.9, 46), (311.6, 40)),
    "hybrid": (bandits.hybrid(3), (292.8, 88), (277.1, 74)),
}
RUNS = 256


def check(learner, environment, mean, deviation, reference_runs=2000):
    result = bandits.simulate(learner, environment, 10_000, RUNS, key=jax.random.key(1))
    regret = np.asarray(result.regret)[:, -1]
    error = max(deviation, regret.std()) * np.sqrt(1 / RUNS + 1 / reference_runs)
    assert abs(regret.mean() - mean) < 4 * error
    np.testing.assert_array_equal(np.sum(result.counts, -1), 10_000 * learner.plays)


def gaps(learner):
    return np.where(np.arange(8) < learner.plays, 0, 0.125)


@pytest.mark.parametrize("name", REFERENCE)
def test_stochastic(name):
    learner, expected, _ = REFERENCE[name]
    check(learner, bandits.Bernoulli(0.4375 + gaps(learner)), *expected)


@pytest.mark.parametrize("name", REFERENCE)
def test_adversary(name):
    learner, _, expected = REFERENCE[name]
    check(learner, bandits.ConstrainedAdversary(gaps(learner)), *expected)


@pytest.mark.parametrize(
    ("name", "mean", "deviation"),
    [("adahedge", 9.0, 6), ("putta_agrawal_1", 307.1, 78), ("putta_agrawal_2", 299.7, 96)],
)
def test_gaussian(name, mean, deviation):
    learner = REFERENCE[name][0]
    check(learner, bandits.Gaussian(0.4375 + gaps(learner), 0.5), mean, deviation, 400)
