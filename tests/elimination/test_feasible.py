import itertools

import numpy as np
import pytest

import jaxpot as jp
from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.feasible import feasible_state
from jaxpot.regions.structure import Structure
from tests.inference.awkward import law, random_model


def search(model, work=10.0, scores=None):
    structure = Structure(model.scopes, model.states)
    observed = np.where(flat.agreeing(structure, model.evidence), 0, np.inf)
    weights = -np.concatenate([*map(np.ravel, model.energies), observed])
    return feasible_state(structure, weights, Effort(None, work), scores)


def colouring(edges, colours):
    differ = np.where(np.eye(colours), np.inf, 0)
    return jp.Model([edges], colours, [np.tile(differ, (len(edges), 1, 1))])


def test_a_state_is_found_just_when_there_is_one():
    for seed in range(200):
        model = random_model(seed, zeros=0.3)
        log_partition, joint = law(model)
        state = search(model)
        assert log_partition == -np.inf if state is None else joint[tuple(state)] > 0


def test_scores_are_followed_where_the_zeros_allow():
    scores = np.array([0, 9, 1, 2, 3, 1, 1, 0, 2.0])
    assert search(colouring([[0, 1], [1, 2]], 3), scores=scores).tolist() == [1, 0, 2]


def test_a_planted_colouring_is_found():
    random = np.random.default_rng(0)
    planted, edges = random.integers(3, size=200), random.integers(200, size=(720, 2))
    edges = edges[planted[edges[:, 0]] != planted[edges[:, 1]]]
    assert np.not_equal(*search(colouring(edges, 3))[edges.T]).all()


def test_the_search_proves_that_there_is_none_or_says_that_it_gave_up():
    clique = colouring(list(itertools.combinations(range(7), 2)), 6)
    assert search(clique) is None
    with pytest.raises(jp.ConvergenceError, match="gave up"):
        search(clique, work=0.0)
