import numpy as np
import pytest
from scipy.special import logsumexp

from jaxpot.elimination.buckets import split_buckets
from jaxpot.elimination.orders import PrimalGraph, min_fill_orders
from jaxpot.elimination.weighted_buckets import WeightedBuckets
from jaxpot.regions.structure import Structure
from tests.inference.awkward import random_model, spin_glass


def log_weights_of_all_states(model):
    grid = np.indices(model.states)
    total = np.zeros(model.states)
    for scopes, tables in zip(model.scopes, model.energies, strict=True):
        for scope, table in zip(scopes, tables, strict=True):
            total -= table[tuple(grid[scope])]
    return total


def mini_buckets(model, entries, maximised=None):
    structure = Structure(model.scopes, model.states)
    weights = np.concatenate([*(-e.ravel() for e in model.energies), np.zeros(model.states.sum())])
    (order,) = min_fill_orders(PrimalGraph.of(structure), 1, last=maximised)
    return WeightedBuckets(structure, weights, split_buckets(structure, order, entries), maximised)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scale", "zeros"), [(1, 0), (1, 0.2), (700, 0.1)])
@pytest.mark.parametrize("maximised_share", [0, 0.5, 1])
def test_the_bound_holds_and_is_exact_without_splits(scale, zeros, maximised_share):
    for seed in range(20):
        model = random_model(seed, variables=8, scale=scale, zeros=zeros)
        maximised = np.random.default_rng(seed).random(len(model.states)) < maximised_share
        joint = log_weights_of_all_states(model)
        truth = logsumexp(joint, tuple(np.flatnonzero(~maximised))).max()
        for entries in 1, 8, 2**20:
            buckets = mini_buckets(model, entries, maximised)
            for _ in range(3):
                assert buckets.tighten() >= truth - 1e-9 * scale
            bound, choices = buckets.choices()
            assert bound >= truth - 1e-9 * scale
            state = buckets.decode()
            scores = [c.scores(state[:, None])[..., 0].T for c in choices]
            chosen = sum(
                row[state[v]]
                for c, rows in zip(choices, scores, strict=True)
                for v, row in zip(c.variables, rows, strict=True)
            )
            assert bound + chosen == pytest.approx(joint[tuple(state)], abs=1e-8 * scale)
        assert bound == pytest.approx(truth)


def test_matching_tightens_the_bound():
    model = spin_glass((4, 4), periodic=True)
    truth, buckets = logsumexp(log_weights_of_all_states(model)), mini_buckets(model, 16)
    untuned = buckets.choices()[0]
    for _ in range(10):
        buckets.tighten()
    assert truth < buckets.bound < truth + 0.9 * (untuned - truth)
