import collections
import itertools

import jax
import numpy as np
import pytest

import jaxpot as jp
from jaxpot.regions.clusters import chordless_cycles
from jaxpot.regions.structure import Structure
from tests.inference import by_hand


def census(graph):
    counts = collections.Counter(zip(map(len, graph.regions), graph.counting_numbers, strict=True))
    return {(count, size, c) for (size, c), count in counts.items()}


def grid(*shape, periodic=False):
    return jp.RegionGraph([jp.lattice(shape, periodic)], 2, jp.plaquettes(shape, periodic))


def test_published_counting_numbers():
    assert census(grid(3, 3)) == {(4, 4, 1), (4, 2, -1), (1, 1, 1)}
    assert census(grid(4, 4)) == {(9, 4, 1), (12, 2, -1), (4, 1, 1)}
    triples = jp.RegionGraph([], [2] * 5, list(itertools.combinations(range(5), 3)))
    assert census(triples) == {(10, 3, 1), (10, 2, -2), (5, 1, 3)}
    sites = np.arange(27).reshape(3, 3, 3)
    cubes = np.lib.stride_tricks.sliding_window_view(sites, (2, 2, 2)).reshape(8, 8)
    assert census(jp.RegionGraph([], [2] * 27, cubes)) == {
        (8, 8, 1),
        (12, 4, -1),
        (6, 2, 1),
        (1, 1, -1),
    }
    strip = jp.RegionGraph([], [2] * 5, [[0, 1, 2], [1, 2, 3], [2, 3, 4]])
    assert census(strip) == {(3, 3, 1), (2, 2, -1), (1, 1, 0)}


def test_bethe_has_one_region_for_each_set_with_a_factor():
    graph = jp.RegionGraph([[[0, 1], [1, 0], [1, 2]], [[2, 1, 0]], [[1]]], [2, 2, 2, 3])
    assert dict(zip(graph.regions, graph.counting_numbers, strict=True)) == {
        (0, 1): 1, (1, 2): 1, (0, 1, 2): 1, (0,): -1, (1,): -2, (2,): -1, (3,): 1,
    }  # fmt: skip


@pytest.mark.parametrize("seed", range(25))
def test_regions_are_the_closure_of_random_clusters(seed):
    random = np.random.default_rng(seed)
    clusters = [random.choice(9, random.integers(1, 7), replace=False).tolist() for _ in range(8)]
    graph = jp.RegionGraph([], random.integers(1, 4, 9), clusters)
    uncovered = [[variable] for variable in set(range(9)).difference(*clusters)]
    expected = by_hand.counting_numbers(by_hand.closure(clusters + uncovered))
    assert dict(zip(graph.regions, graph.counting_numbers, strict=True)) == expected
    assert len(graph.regions) == len(expected)


@pytest.mark.parametrize("seed", range(10))
def test_chordless_cycles_match_a_search_of_all_subsets(seed):
    pairs = np.array(list(itertools.combinations(range(9), 2)))
    edges = pairs[np.random.default_rng(seed).random(len(pairs)) < 0.35]
    adjacent = np.zeros((9, 9), int)
    adjacent[*edges.T] = adjacent[*edges.T[::-1]] = 1
    # Below six variables, two neighbours each can only be one cycle.
    subsets = (set_ for size in (3, 4, 5) for set_ in itertools.combinations(range(9), size))
    expected = [set_ for set_ in subsets if (adjacent[np.ix_(set_, set_)].sum(0) == 2).all()]
    found = chordless_cycles(Structure([edges], [2] * 9), 5)
    assert sorted(tuple(sorted(cycle)) for group in found for cycle in group) == sorted(expected)


def test_loops_are_the_plaquettes_except_on_a_small_torus():
    def loops(side, periodic):
        return set(jp.RegionGraph([jp.lattice((side, side), periodic)], 2, jp.loops(4)).regions)

    assert loops(4, False) == set(grid(4, 4).regions)
    assert loops(5, True) == set(grid(5, 5, periodic=True).regions)
    assert loops(4, True) > set(grid(4, 4, periodic=True).regions)


def test_a_large_hub_takes_no_square_of_its_degree():
    leaves = np.arange(1, 100_001)
    graph = jp.RegionGraph([np.stack([0 * leaves, leaves], axis=1)], 2, jp.loops(4))
    assert census(graph) == {(100_000, 2, 1), (1, 1, -99_999)}


def test_equal_graphs_share_a_compilation_and_keep_their_own_scopes():
    traces, edges = [], jp.lattice((2, 3))
    function = jax.jit(traces.append)
    first = jp.RegionGraph([edges], 2)
    function(first)
    function(jp.RegionGraph([edges.copy()], 2))
    edges[0] = 4, 0
    assert len(traces) == 1
    assert (0, 4) not in first.regions


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.array([[0, 1], [1, 2]]), 2), r"scopes\[0\] must be an int array \(count, arity\)"),
        (([[[0, 1], [2]]], 2), "rows differ in length"),
        (([[[0.0, 1.5]]], 2), "float64"),
        (([[[1, 1]]], 2), "names variable 1 twice"),
        (([[[0, 5]]], [2, 2]), "names variable 5, but there are 2 variables"),
        (([[[0, -1]]], 2), "names variable -1"),
        (([[[0, 1]]], [2, 0]), "variable 1 has 0 states"),
        (([[[0, 1], [1, 0]]], [2, 3]), "mixes table shapes"),
        (([[[0, 1]]], 2, "kikuchi"), "clusters must be 'bethe'"),
        (([[[0, 1]]], 2, [0, 1]), "list of lists"),
        (([[[0, 1]]], 2, [[0, 7]]), "a cluster names variable 7"),
        (([], [2] * 40, [list(range(40))]), r"2\^40 states"),
        (([[[0, 10**12]]], 2), "the limit is"),
        (([], [2] * 30, [list(range(30))]), "need an index"),
        (([], [2] * 20, list(itertools.combinations(range(20), 19))), "smaller clusters"),
    ],
)
def test_bad_structure_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jp.RegionGraph(*arguments)
