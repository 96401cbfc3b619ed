import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from tests.inference import awkward, by_hand

pytestmark = pytest.mark.usefixtures("quick_compilation")

INF = np.inf
STRICT = {"tol": 1e-13, "perturb": 0}


def ising(edges, couplings, fields, clusters="bethe"):
    scopes, states, energies = jp.ising(np.array(edges), couplings, fields)
    return jp.RegionGraph(scopes, states, clusters), energies


def clique(size):
    return list(itertools.combinations(range(size), 2))


def assert_published(found, expected):
    assert_allclose(np.hstack(found), expected, rtol=0, atol=1e-10)


def test_published_tree(float64):
    graph = jp.RegionGraph([[[0, 1]], [[1, 2], [1, 3]]], [2, 3, 2, 2])
    first = [[[0, 1, -0.5], [0.5, -1, 2]]]
    energies = [first, [[[1, 0], [0, 0.5], [-1, 0.25]], [[0, 0.3], [0.7, 0], [-0.2, 0.4]]]]
    found = jp.solve(graph, energies, **STRICT)
    assert_published(
        [found.log_partition, found.energy, found.entropy, found.marginals[1]],
        [
            3.137581284005,
            -0.534477632966,
            2.603103651039,
            0.165980101575,
            0.321939950520,
            0.512079947904,
        ],
    )
    assert_published([jp.solve(graph, energies, 2.0, **STRICT).free_energy], [-4.055424624163 / 2])


def test_published_chain_with_hard_zeros(float64):
    graph = jp.RegionGraph([[[0, 1]], [[1, 2]]], [2, 3, 2])
    found = jp.solve(
        graph, [[[[0, 1, INF], [0.5, INF, INF]]], [[[0, INF], [1, 0], [0, 0]]]], **STRICT
    )
    assert_published(
        [found.log_partition, found.marginals[1]],
        [0.746567269174, 0.761480826930, 0.238519173070, 0],
    )
    assert found.marginals[1, 2] == 0


def test_a_contradiction_around_a_loop_shows_only_to_a_method_that_sees_the_whole_loop():
    """Three bits cannot all differ, although any two can. The manual states this limit."""
    differ = [np.tile([[INF, 0], [0, INF]], (3, 1, 1))]
    graph = jp.RegionGraph([clique(3)], 2)
    # Each edge and each bit has the entropy ln 2, and they count 1 and -1.
    assert_allclose(jp.diffuse(graph, differ, steps=1).log_partition, 0, atol=1e-6)
    with pytest.raises(ValueError, match="no state"):
        jp.exact(graph, differ)
    with pytest.raises(ValueError, match="no state"):
        jp.diffuse(jp.RegionGraph([clique(3)], 2, clusters=jp.loops(3)), differ, steps=1)


@pytest.mark.parametrize(
    ("shape", "advice"), [((2, 2), "Shared"), ((5, 4, 2, 2), "vmap"), ((2, 2, 2, 2), "first axis")]
)
def test_tables_of_the_wrong_shape_get_advice_that_fits(shape, advice):
    with pytest.raises(ValueError, match=advice):
        jp.solve(jp.RegionGraph([jp.lattice((2, 2))], 2), [np.zeros(shape)])


@pytest.mark.parametrize(
    ("clusters", "expected", "hard_core"),
    [
        ("bethe", [7.348761885699, 0.729190661512, -2.467955457121], 4.104531502722),
        (jp.plaquettes((3, 3)), [7.419299521528, 0.696548096918, -2.650480959616], 4.142796792532),
    ],
)
def test_published_grid(float64, clusters, expected, hard_core):
    graph, energies = ising(jp.lattice((3, 3)), 0.4, 0.1, clusters)
    found = jp.solve(graph, energies, **STRICT)
    assert_published([found.log_partition, found.marginals[4, 0], found.energy], expected)
    exclusion = [np.broadcast_to([[0, 0], [0, INF]], (12, 2, 2)), np.zeros((9, 2))]
    assert_published([jp.solve(graph, exclusion, **STRICT).log_partition], [hard_core])


def test_published_loop(float64):
    found = jp.solve(*ising(jp.lattice((4,), periodic=True), 0.8, 0.2), **STRICT)
    assert_published([found.log_partition, found.marginals[0, 0]], [4.265411292955, 0.853061590770])


def test_published_slow_chain(float64):
    graph = jp.RegionGraph([[[1, 0], [1, 2]], [[1]]], 2)
    found = jp.solve(graph, [[[[600.0, 600], [0, 0]]] * 2, [[0.0, 1000]]], **STRICT)
    assert_published([found.log_partition, found.marginals[1, 1]], [-998.613705638880, 1])


def test_published_clique_that_oscillates_at_the_default_step(float64):
    graph, energies = ising(clique(6), -1.0, 0.1)
    assert jp.diffuse(graph, energies, 500).residual > 0.01
    found = jp.solve(graph, energies, **STRICT)
    assert_published(
        [found.log_partition, found.marginals[0, 0]], [10.667363379255, 0.502946877921]
    )


def test_the_default_start_leaves_a_symmetric_saddle(float64):
    graph, energies = ising(jp.lattice((3, 3), True), 1.0, 0.0, jp.plaquettes((3, 3), True))
    saddle = jp.solve(graph, energies, 1 / 2.3, **STRICT)
    ordered = jp.solve(graph, energies, 1 / 2.3, tol=1e-13)
    assert_published(
        [saddle.log_partition / 9, ordered.log_partition / 9, abs(2 * ordered.marginals[0, 0] - 1)],
        [0.917856655252, 0.920462119351, 0.709303818043],
    )
    cooled = jp.solve(graph, energies, 1 / 2.3, init=jp.solve(graph, energies, 1 / 2.6, tol=1e-13))
    assert_allclose(cooled.log_partition, ordered.log_partition, atol=1e-10)


@pytest.mark.parametrize(("field", "sign"), [(0.0, 1), (1e-5, 1), (-1e-5, -1)])
def test_a_large_ferromagnet_orders_as_one_domain_along_the_weakest_field(field, sign):
    found = jp.solve(*ising(jp.lattice((96, 96), True), 0.4, field))
    # On the Bethe lattice, the cavity field is u = 3 artanh(tanh J tanh u).
    cavity = 1.0
    for _ in range(500):
        cavity = 3 * np.arctanh(np.tanh(0.4) * np.tanh(cavity))
    assert_allclose(
        sign * jnp.mean(2 * found.marginals[:, 0] - 1), np.tanh(4 * cavity / 3), atol=2e-4
    )


@pytest.mark.parametrize("seed", range(2))
def test_random_trees_equal_enumeration_however_strong_the_couplings(seed):
    random = np.random.default_rng(seed)
    states = random.integers(2, 4, 8)
    scopes = [(0, 1, 2), *((random.integers(new), new) for new in range(3, 8)), *zip(range(8))]
    scopes, zeros = by_hand.grouped([(scope, np.zeros(states[list(scope)])) for scope in scopes])
    graph = jp.RegionGraph(scopes, states)
    for strength, forbids, _ in itertools.product([1, 10, 300, 1e4, 1e9], [0, 0.1], range(6)):
        energies = [np.float32(strength * random.standard_normal(table.shape)) for table in zeros]
        energies = [
            np.where(random.random(table.shape) < forbids, INF, table) for table in energies
        ]
        evidence, beta = {int(random.integers(8)): 1}, random.choice([1.0, 0.5, -1.0])
        log_partition, joint = by_hand.enumerated(scopes, states, energies, beta, evidence)
        found = jp.solve(graph, energies, beta, evidence, throw=False)
        assert found.converged == np.isfinite(log_partition)
        assert_allclose(found.log_partition, log_partition, rtol=1e-5, atol=1e-5 * strength)
        if found.converged:
            assert_allclose(found.marginals, by_hand.padded_marginals(joint), atol=5e-5)


@pytest.mark.parametrize("clusters", ["bethe", []])
def test_odd_models_equal_enumeration(float64, clusters):
    """Disconnected, with repeated and constant factors, a lone variable and one with one state."""
    random, states = np.random.default_rng(0), np.array([2, 3, 1, 2, 2, 4, 2])
    scopes = [(0, 1), (1, 0), (0, 1), (1, 2), (3, 4, 6), (), (), (2,), (3,), (3,)]
    factors = [(scope, random.standard_normal(states[list(scope)]) + 690) for scope in scopes]
    scopes, energies = by_hand.grouped(factors)
    scopes, energies = [*scopes, np.zeros((0, 2), int)], [*energies, np.zeros((0, 2, 2))]
    log_partition, joint = by_hand.enumerated(scopes, states, energies)
    found = jp.solve(jp.RegionGraph(scopes, states, clusters), energies, tol=1e-12)
    assert log_partition < -5000
    assert_allclose(found.log_partition, log_partition, rtol=1e-13)
    assert_allclose(found.marginals, by_hand.padded_marginals(joint), atol=1e-10)
    assert_allclose(found.entropy, -np.sum(joint * np.log(joint)), atol=1e-10)
    assert_allclose(found.energy, found.entropy - log_partition, atol=1e-7)


@pytest.mark.parametrize(
    ("scopes", "states", "energies", "log_partition"),
    [
        ([], [], [], 0),
        ([], [2, 3], [], np.log(6)),
        ([[[0, 1]]], 2, [[[[0, INF], [INF, 0]]]], np.log(2)),
    ],
)
def test_models_with_nothing_to_diffuse(scopes, states, energies, log_partition):
    graph = jp.RegionGraph(scopes, states, clusters=[])
    value, slope = jax.value_and_grad(lambda beta: jp.solve(graph, energies, beta).entropy)(1.0)
    assert_allclose(
        [jp.solve(graph, energies).log_partition, value, slope],
        [log_partition] * 2 + [0],
        atol=1e-6,
    )


@pytest.mark.thorough
def test_a_balanced_hub_with_thousands_of_neighbours():
    random = np.random.default_rng(0)
    couplings, fields = np.float32(random.normal(0, [[0.3], [1]], (2, 5000)))
    pulls = np.log(2 * np.cosh(fields + np.multiply.outer([1.0, -1.0], couplings))).sum(axis=1)
    own = np.float32((pulls[1] - pulls[0]) / 2 + 0.2)
    weights = pulls + [own, -own]
    edges = [(0, leaf) for leaf in range(1, 5001)]
    found = jp.solve(*ising(edges, couplings, np.append(own, fields)))
    assert_allclose(found.log_partition, np.logaddexp(*weights), rtol=1e-6)
    assert_allclose(found.marginals[0], np.exp(weights - np.logaddexp(*weights)), atol=2e-5)


def test_the_default_step_saves_sweeps_and_gives_way_where_it_is_unstable():
    edges = jp.lattice((6, 6), periodic=True)
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])
    steps = []
    for coupling, field in (0.3, 0.05), (-0.8, 0.3):
        energies = jp.ising(edges, coupling, field).energies
        default, damped = (jp.solve(graph, energies, step_size=s, perturb=0) for s in (None, 0.5))
        assert_allclose(default.marginals, damped.marginals, atol=2e-4)
        steps.append((default.steps, damped.steps))
    assert steps[0][0] < 0.65 * steps[0][1]
    assert not jp.diffuse(graph, energies, 100, step_size=0.9).converged
    assert steps[1][0] < steps[1][1] + 20


@pytest.mark.parametrize("coupling", [pytest.param(0.6, marks=pytest.mark.thorough), 2.0])
def test_beliefs_that_agree_but_flip_in_every_sweep_have_not_converged(coupling):
    edges = np.transpose(np.triu_indices(16, 1))
    graph, energies = ising(edges, -coupling, 0.0)
    paramagnet = 16 * np.log(2) + len(edges) * np.log(np.cosh(coupling))
    assert_allclose(jp.solve(graph, energies).log_partition, paramagnet, rtol=1e-4)
    _, tilted = ising(edges, -coupling, 0.1)
    flipping = jp.diffuse(graph, tilted, 40, step_size=0.9)
    assert flipping.residual < 1e-5 and not flipping.converged


def test_evidence_on_weak_factors_of_several_binary_variables(float64):
    scopes = [3 * np.arange(8)[:, None] + np.arange(4)]
    graph, energies = jp.RegionGraph(scopes, 2), [np.zeros((8, 2, 2, 2, 2))]
    assert_allclose(jp.solve(graph, energies, evidence={1: 1}).log_partition, 24 * np.log(2))


@pytest.mark.thorough
def test_a_long_chain_and_evidence_carried_along_it():
    graph, energies = ising(jp.lattice((10_000,)), 0.7, 0.0)
    exact = np.log(2) + 9999 * np.log(2 * np.cosh(0.7))
    assert_allclose(jp.solve(graph, energies).log_partition, exact, rtol=1e-6)
    assert_allclose(jp.solve(graph, energies, beta=12.0).marginals, 0.5, atol=1e-6)
    copies = [np.where(np.eye(2), energies[0], INF), energies[1]]
    assert (jp.solve(graph, copies, evidence={0: 1}).marginals == np.array([0, 1])).all()


def test_an_equilibrium_on_the_boundary_is_reached():
    ordered = np.broadcast_to([[0, 0], [INF, 0]], (3, 2, 2))
    graph = jp.RegionGraph([[[0, 1], [1, 2], [2, 0]], [[0]]], 2)
    found = jp.solve(graph, [ordered, np.array([[0, 0.5]])])
    assert_allclose(found.marginals[:, 0], 1, atol=1e-3)


@pytest.mark.thorough
def test_the_double_loop_rescues_what_no_step_size_can(float64):
    edges, random = np.array(clique(8)), np.random.default_rng(0)
    graph, energies = ising(edges, 0.5 * random.standard_normal(28), 0.3, jp.loops(3))
    found = jp.solve(graph, energies)
    plain = jp.diffuse(graph, energies, 2000, step_size=1 / 16)
    assert not plain.converged
    # At an equilibrium, and only there, the two forms of the free energy agree.
    assert_allclose(found.log_partition, found.entropy - found.energy, atol=1e-6)
    singles = np.asarray(found.factor_marginals[0]).sum(axis=2)
    assert_allclose(singles, np.asarray(found.marginals)[edges[:, 0]], atol=1e-8)


def test_a_warm_start_gives_the_new_models_answer_in_fewer_steps():
    random, edges = np.random.default_rng(0), jp.lattice((6, 6))
    couplings, fields = 0.5 * random.standard_normal(60), 0.3 * random.standard_normal(36)
    graph, energies = ising(edges, couplings, fields)
    old = jp.solve(graph, energies, evidence={3: 0})
    nudged = {"energies": jp.ising(edges, couplings + 0.002, fields).energies}
    for change in [{"beta": 0.6}, {"evidence": {3: 1, 20: 0}}, nudged]:
        arguments = {"energies": energies, "evidence": {3: 0}, **change}
        cold, warm = jp.solve(graph, **arguments), jp.solve(graph, **arguments, init=old)
        assert np.abs(cold.marginals - old.marginals).max() > 5e-4
        assert_allclose(warm.marginals, cold.marginals, atol=5e-5)
    assert warm.steps < cold.steps
    assert jp.solve(graph, energies, evidence={3: 0}, init=old).steps == 4
    with pytest.raises(ValueError, match="another region graph"):
        jp.solve(*ising([(0, 1)], 1.0, 0.0), init=old)


@pytest.mark.thorough
def test_a_warm_start_from_far_larger_energies_still_converges():
    graph, (edges, fields) = ising(clique(3), 0.5, 0.2)
    old = jp.solve(graph, [edges.at[0, 0].set(1e9), fields])
    warm, cold = jp.solve(graph, [edges, fields], init=old), jp.solve(graph, [edges, fields])
    assert_allclose(warm.marginals, cold.marginals, atol=5e-5)


def test_a_solve_of_constants_can_be_traced():
    (graph, energies), beta = ising(clique(3), 0.5, 0.2), jnp.ones(())
    assert jax.eval_shape(lambda: jp.solve(graph, energies, beta).marginals).shape == (3, 2)


def test_many_groups_are_packed_and_equal_enumeration():
    random, states = np.random.default_rng(0), np.array([2, 3, 4, 5, 2])
    scopes = [(0, 1), (1, 0), (2, 1), (1, 2), (3, 2), (2, 3), (3, 4), (), *zip(range(5))]
    factors = [(scope, random.standard_normal(states[list(scope)]) + 3) for scope in scopes]
    factors[2][1][0, 1] = INF
    model = jp.Model(by_hand.grouped(factors)[0], states, by_hand.grouped(factors)[1], {4: 1})
    graph = awkward.graph_of(model)
    assert graph.terms.pack is not None
    for beta in 0.7, -0.7:
        found = jp.solve(graph, model.energies, beta, model.evidence)
        awkward.assert_solves(found, model, beta, tolerance=1e-4)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_failures_raise_and_name_their_cause(wrap):
    graph, (edges, fields) = ising(clique(3), 0.5, 0.2)

    @wrap
    def solve(edges, evidence, max_steps):
        return jp.solve(graph, [edges, fields], evidence=evidence, max_steps=max_steps).marginals

    free, copies = jnp.full(3, -1), jnp.where(jnp.eye(2), edges, INF)
    for arguments, message in [
        ((edges, free, 3), "did not converge"),
        ((copies, jnp.array([0, 1, -1]), 100), "no state has positive weight"),
        ((edges.at[0, 0, 0].set(jnp.nan), free, 100), "NaN"),
        ((edges.at[0, 0, 0].set(-INF), free, 100), "-inf"),
        ((edges, jnp.array([2, -1, -1]), 100), "observed in"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            jax.block_until_ready(solve(*arguments))
    if wrap is not jax.jit:
        stopped = jp.solve(graph, [edges, fields], evidence=free, max_steps=3, throw=False)
        assert (stopped.converged, stopped.steps) == (False, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"energies": np.zeros((1, 2, 2))}, "must be a list of 2 arrays"),
        ({"energies": [np.zeros((1, 2, 3)), np.zeros((2, 2))]}, r"its scopes need \(1, 2, 2\)"),
        ({"beta": np.ones(2)}, "use jax.vmap"),
        ({"evidence": {5: 0}}, "names variable 5"),
        ({"evidence": {0: 0.5}}, "whole-number states"),
        ({"evidence": [0]}, "be 2 ints"),
        ({"tol": -1}, "tol must be"),
        ({"max_steps": 2.5}, "max_steps must be a whole number"),
        ({"step_size": 0}, "step_size must be"),
        ({"init": 3}, "init must be a solution"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    graph, energies = ising([(0, 1)], 1.0, 0.0)
    with pytest.raises(ValueError, match=message):
        jp.solve(graph, **{"energies": energies, **arguments})


def test_the_likely_first_mistakes_are_named():
    scopes, states, energies = jp.ising(jp.lattice(3), 0.5)
    model = jp.Model(scopes, states, energies)
    for method in jp.solve, jp.diffuse, jp.exact, jp.most_probable, jp.linear_response:
        with pytest.raises(ValueError, match="expected a RegionGraph, not a Model"):
            method(model, energies)
    with pytest.raises(ValueError, match=r"pass \[edges\]"):
        jp.RegionGraph(scopes[0], states)
    with pytest.raises(ValueError, match="under jit or grad"):
        jax.grad(lambda h: jp.infer(jp.Model(scopes, states, h)).log_partition)(energies)
    assert jp.diffuse(jp.RegionGraph(scopes, states, jp.budget(1e1)), energies, 2e0).steps == 2


@pytest.mark.parametrize(
    ("temperature", "magnetisation"), [(0.99, 0.233), (0.998, 0.105), (1.002, 0)]
)
def test_acceleration_finds_the_stable_state_near_the_critical_point(
    float64, temperature, magnetisation
):
    graph, energies = ising(jp.lattice((4, 4), True), 1.0, 0.0)
    found = jp.solve(graph, energies, np.log(2) / 2 / temperature)
    assert_allclose(2 * found.marginals[0, 0] - 1, magnetisation, atol=1e-3)
