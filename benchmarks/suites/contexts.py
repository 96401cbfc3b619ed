"""SquareCB with a linear model on scikit-learn's digits, against Vowpal Wabbit."""

import functools

import jax

from benchmarks import meters
from benchmarks.harness import Missing, Race
from jaxpot import bandits
from jaxpot._backend.cpu_tiles import cores


def no_higher(ours, theirs):
    print(f"mean loss: {ours.mean():.3f}, and Vowpal Wabbit's {theirs.mean():.3f}")
    assert ours.mean() <= theirs.mean()


def tuned_gamma(updates):
    """Five times the default, since the peer's is tuned to these data too."""
    return 50 * (10 * (updates + 1.0)) ** 0.5


def digits(rounds, runs):
    if not meters.installed("sklearn"):
        return Missing("scikit-learn")
    from sklearn.datasets import load_digits

    features, labels = load_digits(return_X_y=True)
    learner = bandits.square_cb(features=64, gamma=tuned_gamma)
    data = bandits.Classification(features, labels)

    def ours():
        result = bandits.simulate(learner, data, rounds, runs, key=jax.random.key(0), checkpoints=1)
        return result.regret[:, -1] / rounds

    def peers():
        if not meters.installed("vowpalwabbit"):
            return {"Vowpal Wabbit": None}
        from benchmarks.peers.vw_square_cb import losses_function

        return {"Vowpal Wabbit": losses_function(features, labels, rounds, runs, cores())}

    return Race(ours, peers, no_higher, 20, repeats=3)


def cases(quick):
    rounds, runs = (500, 4) if quick else (5000, 64)
    yield f"SquareCB: digits, {runs} runs, {rounds} rounds", functools.partial(digits, rounds, runs)
