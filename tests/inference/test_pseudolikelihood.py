"""The pseudolikelihood, against conditionals from whole energies."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import jaxpot as jp
from jaxpot.inference import pseudolikelihood

pytestmark = pytest.mark.usefixtures("quick_compilation")


def by_definition(model, sample, beta):
    def conditional(variable):
        others = np.where(
            np.arange(len(sample)) == variable, np.arange(model.states[variable])[:, None], sample
        )
        logs = -beta * np.array([model.energy(state) for state in others])
        return logs[sample[variable]] - logsumexp(logs)

    return -np.inf if model.energy(sample) == np.inf else sum(map(conditional, range(len(sample))))


@pytest.mark.parametrize("share, entries", [(0.01, 2**23), (2, 300)], ids=["matrix", "batches"])
def test_values_and_gradients_follow_the_definition(share, entries, monkeypatch):
    monkeypatch.setattr(pseudolikelihood, "DENSE_SHARE", share)
    monkeypatch.setattr(pseudolikelihood, "BATCH_ENTRIES", entries)
    jax.clear_caches()
    random, states = np.random.default_rng(0), np.array([3, 3, 3, 2, 2, 2])
    scopes = [list(itertools.permutations(range(3), 2)), [[3, 0]], [[4, 1, 5]], [[3, 4]], [[2]]]
    graph = jp.RegionGraph(scopes, states)
    energies = [3 * random.normal(size=shape) for shape in graph.structure.table_shapes]
    energies[0][0, 1, 1], energies[3] = np.inf, jp.factors.Potts(2.0)
    energies[1] += 1e6
    data = random.integers(states, size=(4, 5, 6))

    def wanted(beta):
        model = jp.Model(scopes, states, jp.factors.expand(graph, energies))
        return np.array([by_definition(model, row, beta) for row in data.reshape(-1, 6)]).reshape(
            4, 5
        )

    assert_allclose(
        jp.log_pseudolikelihood(graph, energies, data, beta=0.8), wanted(0.8), rtol=1e-5
    )
    allowed = np.isfinite(wanted(0.8))
    slope = jax.grad(
        lambda beta: jp.log_pseudolikelihood(graph, energies, data, beta=beta).sum(where=allowed)
    )
    assert not allowed.all()
    assert_allclose(
        slope(0.8), (wanted(0.801)[allowed] - wanted(0.799)[allowed]).sum() / 0.002, rtol=1e-4
    )


def test_hidden_or_invalid_input_is_refused():
    graph = jp.RegionGraph([[[0, 1]]], 2)
    with pytest.raises(ValueError, match="make a gap a state of its own"):
        jp.log_pseudolikelihood(graph, [np.zeros((1, 2, 2))], [0, -1])
    with pytest.raises(ValueError, match="NaN"):
        jp.log_pseudolikelihood(graph, [np.full((1, 2, 2), np.nan)], [0, 1])
