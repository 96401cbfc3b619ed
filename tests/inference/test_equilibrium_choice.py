"""Of several equilibria, `solve` returns the one of least free energy that its search finds."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import jaxpot as jp
from jaxpot.inference.across_devices import graph_inputs
from jaxpot.inference.scaling import scale
from jaxpot.inference.search.starts import find_order
from tests.inference import by_hand

pytestmark = pytest.mark.usefixtures("quick_compilation")

# Plain sweeps are enough for these models, and compile sooner.
solve = functools.partial(jp.solve, solver=jp.Damped())


def potts_on_the_bethe_lattice(states, coupling, ordered):
    """ln Z for each site with four neighbours, from the cavity equations."""
    gain, favoured = np.expm1(coupling), 1.0 if ordered else 1 / states
    for _ in range(5000):
        cavity = np.array([favoured, *[(1 - favoured) / (states - 1)] * (states - 1)])
        message = 1 + gain * cavity
        favoured = message[0] ** 3 / np.sum(message**3)
    return np.log(np.sum(message**4)) - 2 * np.log(1 + gain * cavity @ cavity)


@functools.cache
def potts(clusters="bethe"):
    scopes, states, energies = jp.potts(jp.lattice((4, 4), True), 1.0, states=10)
    clusters = jp.plaquettes((4, 4), True) if clusters == "plaquettes" else clusters
    return jp.RegionGraph(scopes, states, clusters), energies


def test_a_potts_scan_follows_the_better_phase_from_cold_and_warm_starts():
    graph, energies = potts()
    phases = functools.partial(potts_on_the_bethe_lattice, 10)
    transition = 1 / brentq(lambda beta: phases(beta, True) - phases(beta, False), 1.37, 1.45)
    assert_allclose(transition, 0.721, atol=5e-4)
    temperatures = [0.6, 0.7, 0.72, 0.722, 0.73, 0.9]
    warm = solve(graph, energies, 2.0)
    for temperature in temperatures + temperatures[::-1]:
        warm = solve(graph, energies, 1 / temperature, init=warm)
        expected = 16 * phases(1 / temperature, temperature < transition)
        cold = solve(graph, energies, 1 / temperature)
        assert_allclose([cold.log_partition, warm.log_partition], expected, atol=1e-4)


@pytest.mark.thorough
def test_a_warm_scan_is_no_worse_than_a_cold_one_in_fields_that_no_state_satisfies():
    graph, (pairs, _) = potts()
    energies = [pairs, np.float32(np.random.default_rng(0).normal(0, 0.4, (16, 10)))]
    warm = solve(graph, energies, 1.3)
    for beta in np.arange(1.3, 1.6, 0.01).tolist():
        warm = solve(graph, energies, beta, init=warm)
        assert warm.log_partition >= solve(graph, energies, beta).log_partition - 1e-3


def test_one_start_follows_a_metastable_phase():
    graph, energies = potts()
    disordered = solve(graph, energies, 1 / 0.65, starts=1)
    ordered = solve(graph, energies, 1 / 0.725, init=jnp.full(16, 7), starts=1)
    expected = [
        potts_on_the_bethe_lattice(10, 1 / t, order) for t, order in [(0.65, 0), (0.725, 1)]
    ]
    assert_allclose(
        [disordered.log_partition / 16, ordered.log_partition / 16], expected, atol=1e-5
    )
    assert ordered.marginals[0].argmax() == 7


@pytest.mark.thorough
def test_plaquettes_put_the_potts_transition_at_0_703():
    graph, energies = potts("plaquettes")
    largest = [solve(graph, energies, 1 / t).marginals.max() for t in (0.702, 0.704)]
    assert largest[0] > 0.8 and largest[1] < 0.11


def planted(random, scopes, states, strength, diluted=0.0):
    """Tables for which a hidden state is the best, and as good as its copies under a symmetry."""
    names = np.array([random.permutation(states) for _ in range(1 + max(map(np.max, scopes)))])
    tables = []
    for group in scopes:
        grids = np.indices((states,) * group.shape[1])
        renamed = [
            [names[v][grid] for v, grid in zip(scope, grids, strict=True)] for scope in group
        ]
        differ = np.ptp(renamed, axis=1) > 0
        weights = random.uniform(0.5, 1.5, len(group)) * (random.random(len(group)) >= diluted)
        tables.append(np.float32(strength * (weights * differ.T).T))
    return tables


@pytest.mark.thorough
def test_renaming_states_or_variables_changes_nothing():
    states = 5
    edges, triples = jp.lattice((8, 8)), np.add.outer(np.arange(0, 62, 7), np.arange(3))
    sites, old = np.arange(64)[:, None], None
    graphs = [jp.RegionGraph([edges, triples, sites], states)]
    order = np.random.default_rng(0).permutation(64)
    graphs.append(jp.RegionGraph([order[edges], order[triples], order[sites]], states))
    for seed, (strength, diluted) in enumerate(itertools.product([2.5, 6.0], [0.0, 0.2])):
        random = np.random.default_rng(seed)
        tables = [
            *planted(random, [edges, triples], states, strength, diluted),
            np.zeros((64, states)),
        ]
        # With the names undone, every table is its largest entry off the diagonal, and 0 on it.
        plain = [
            table.max(axis=tuple(range(1, table.ndim)), keepdims=True)
            * (np.ptp(np.indices(table.shape[1:]), axis=0) > 0)
            for table in tables
        ]
        expected = solve(graphs[0], plain, init=jnp.zeros(64, int), starts=1)
        old = old or expected
        for found in (
            *(solve(graph, tables) for graph in graphs),
            solve(graphs[0], tables, init=old),
        ):
            assert found.log_partition >= 0
            assert_allclose(found.log_partition, expected.log_partition, atol=1e-3)
        old = found


@pytest.mark.parametrize("seed", range(2))
def test_the_search_finds_a_state_that_is_the_best_for_every_factor(seed):
    """With evidence, forbidden entries, and so many shapes of table that they are packed."""
    random = np.random.default_rng(seed)
    states = random.integers(2, 5, 30)
    hidden = random.integers(states)
    factors = []
    for size in random.choice([1, 2, 2, 3], 70):
        scope = random.choice(30, size, replace=False)
        table = np.where(
            random.random(states[scope]) < 0.1, np.inf, random.uniform(3, 9, states[scope])
        )
        table[tuple(hidden[scope])] = 0
        factors.append((scope, table))
    scopes, energies = by_hand.grouped(factors)
    graph = jp.RegionGraph(scopes, states)
    inputs = graph_inputs(graph, energies, 1.0, {4: hidden[4]})
    order = jax.jit(lambda inputs, index: find_order(inputs, index, scale(*inputs), None))
    assert graph.terms.pack is not None
    assert order(inputs, graph.factor_index).log_weight == 0


def test_fields_in_the_tables_of_pairs_make_no_coupling_strong():
    graph = jp.RegionGraph([jp.lattice((4, 4), True)], 2)
    is_weak = jax.jit(lambda x: find_order(x, graph.factor_index, scale(*x), None).is_weak)
    fields = np.random.default_rng(0).normal(0, 3, (2, 32, 2))
    # With four neighbours, the paramagnet is unstable above tanh J = 1/3.
    for coupling in 0.3, -0.3, 0.35, -0.35:
        tables = coupling * (1 - 2 * np.eye(2)) + fields[0, :, :, None] + fields[1, :, None, :]
        assert is_weak(graph_inputs(graph, [tables], 1.0, None)) == (abs(coupling) < 1 / 3)


@pytest.mark.thorough
def test_random_starts_or_a_known_state_find_what_no_tree_can():
    """Parities of three bits, of which no pair says anything."""
    random = np.random.default_rng(0)
    triples = random.permutation(list(itertools.combinations(range(8), 3)))[:24]
    hidden = random.integers(2, size=8)
    parities = np.indices((2, 2, 2)).sum(axis=0) + hidden[triples].sum(axis=1).reshape(-1, 1, 1, 1)
    graph, energies = jp.RegionGraph([triples], 2), [3.0 * (parities % 2)]
    paramagnet = 8 * np.log(2) + 24 * np.log((1 + np.exp(-3)) / 2)
    assert_allclose(solve(graph, energies, starts=1).log_partition, paramagnet, rtol=1e-5)
    for found in solve(graph, energies, starts=40), solve(graph, energies, known_state=hidden):
        assert abs(found.log_partition) < 1e-5
        assert found.marginals.argmax(axis=1).tolist() == hidden.tolist()


def test_no_equilibrium_below_a_known_state_is_returned():
    graph, energies = potts()
    # The disordered phase is one step from the first start, and the ordered one is further.
    found = jp.solve(graph, energies, 2.0, max_steps=1, starts=2, perturb=0, throw=False)
    assert found.status == jp.Status.METASTABLE and found.log_partition < 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"starts": 0}, "starts must be a whole number from 1"),
        ({"init": np.zeros(3, int)}, "init must be a solution, or a state of each variable: 16"),
        ({"init": np.full(16, 10)}, "variable 0 has no state 10"),
        ({"known_state": np.zeros(16)}, "known_state must be a state of each variable"),
    ],
)
def test_bad_starts_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jp.solve(*potts(), **arguments)


def test_just_below_a_critical_point_no_saddle_is_returned():
    edges = np.array(list(itertools.combinations(range(5), 2)))
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])

    def model(ratio):
        return jp.ising(edges, ratio * np.arctanh(1 / 3)).energies

    def ordered(ratio):
        gain = np.tanh(ratio * np.arctanh(1 / 3))
        cavity = brentq(lambda h: 3 * np.arctanh(gain * np.tanh(h)) - h, 1e-6, 9)
        return (1 + np.tanh(4 * cavity / 3)) / 2

    symmetric, above = jp.diffuse(graph, model(1.02), 20), jp.solve(graph, model(0.995))
    for ratio, init in (1.02, symmetric), (1.005, above), (1.002, None):
        found = jp.solve(graph, model(ratio), init=init)
        assert_allclose(found.marginals.max(axis=1), ordered(ratio), atol=1e-3)


@pytest.mark.thorough
def test_the_search_links_variables_across_an_observed_one():
    random, pairs = np.random.default_rng(0), np.array(list(itertools.combinations(range(5), 2)))
    (tables,) = planted(random, [pairs], 10, 2.0)
    scopes = np.insert(pairs, 1, 5, axis=1)
    graph = jp.RegionGraph([scopes], [10] * 5 + [2])
    energies = [np.stack([tables, tables], axis=2)]
    for tol in None, 0.05:
        assert solve(graph, energies, evidence={5: 1}, tol=tol).log_partition >= 0


def test_each_connected_part_has_its_own_phase():
    pairs = np.array(list(itertools.combinations(range(5), 2)))
    couplings = np.repeat([1 / 0.74, 1 / 0.66], len(pairs))
    scopes, states, energies = jp.potts(np.concatenate([pairs, pairs + 5]), couplings, states=10)
    phases = (potts_on_the_bethe_lattice(10, 1 / t, ordered=t < 0.721) for t in (0.74, 0.66))
    found = solve(jp.RegionGraph(scopes, states), energies)
    assert_allclose(found.log_partition, 5 * sum(phases), atol=1e-4)
