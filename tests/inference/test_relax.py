"""`relax`, against a general optimiser on the primal problem, and finite differences."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")

TRIANGLE = np.array([[0, 1], [1, 2], [0, 2]])
NOTHING = np.full(4, -1)


def tsallis(alpha):
    """An array, so that every alpha runs the same program."""
    return jp.Tsallis(jnp.array(alpha, float))


def mixed_model(clusters="bethe"):
    """Loops, three table shapes, a scope out of order, and a forbidden entry."""
    scopes = [np.array(group) for group in ([[0, 1], [2, 1]], [[0, 2, 3]], [[0], [3]])]
    graph, rng = jp.RegionGraph(scopes, [2, 3, 2, 2], clusters), np.random.default_rng(0)
    energies = [rng.standard_normal(shape) for shape in graph.structure.table_shapes]
    energies[0][1, 0, 2] = np.inf
    return graph, energies


def grid(side, states):
    edges, rng = jp.lattice((side, side)), np.random.default_rng(0)
    graph = jp.RegionGraph([edges, np.arange(side**2)[:, None]], states)
    return graph, [rng.standard_normal(shape) for shape in graph.structure.table_shapes]


def primal_problem(graph, energies, evidence=None):
    """The cost of each allowed entry of each region, constraints A p = b, and marginals M p."""
    states, regions = graph.structure.states, graph.regions
    entries = [
        (region, dict(zip(region, values, strict=True)))
        for region in regions
        for values in itertools.product(*(range(states[i]) for i in region))
    ]

    def indicator(region, variables, values):
        return np.array(
            [a == region and [x[i] for i in variables] == [*values] for a, x in entries]
        )

    def home(variables):
        return min((a for a in regions if set(variables) <= set(a)), key=len)

    costs = np.zeros(len(entries))
    for scopes, tables in zip(graph.structure.scopes, energies, strict=True):
        for scope, table in zip(scopes, tables, strict=True):
            for values in np.ndindex(table.shape):
                costs[indicator(home(scope), scope, values)] += table[values]
    allowed = np.isfinite(costs)
    allowed &= [all(x.get(i, k) == k for i, k in (evidence or {}).items()) for _, x in entries]
    rows = [1.0 * indicator(a, (), ()) for a in regions]
    rows += [
        1.0 * indicator(a, b, x.values()) - indicator(b, b, x.values())
        for a in regions
        for b, x in entries
        if set(b) < set(a)
    ]
    totals = 1.0 * (np.arange(len(rows)) < len(regions))
    marginals = [
        [indicator(home([i]), [i], [k]) for k in range(states.max())] for i in range(len(states))
    ]
    return costs[allowed], np.array(rows)[:, allowed], totals, np.array(marginals)[..., allowed]


def by_slsqp(graph, energies, f, beta=1.0, evidence=None):
    """The maximum without its constant, and the marginals."""
    costs, rows, totals, marginals = primal_problem(graph, energies, evidence)
    # SLSQP needs a start in the interior, and independent constraints.
    vertices = [scipy.optimize.linprog(-x, A_eq=rows, b_eq=totals).x for x in np.eye(len(costs))]
    start = np.mean(vertices, axis=0)
    used = start > 1e-9
    costs, rows, marginals = costs[used], rows[:, used], marginals[..., used]
    basis = scipy.linalg.orth(rows).T
    found = scipy.optimize.minimize(
        lambda p: beta * costs @ p + f(p).sum(),
        start[used],
        jac=lambda p: beta * costs + f(p + 1e-30j).imag * 1e30,
        method="SLSQP",
        bounds=[(1e-12, None)] * len(costs),
        constraints=scipy.optimize.LinearConstraint(basis @ rows, *[basis @ totals] * 2),
        options={"ftol": 1e-12, "maxiter": 1000},
    )
    assert found.success, found.message
    return -found.fun, marginals @ found.x


def tsallis_entropy(alpha):
    """f(p) - p f(1), whose sum over a region is F(p) - F(one-hot)."""
    return lambda p: p * np.log(p) if alpha == 1 else (p**alpha - p) / (alpha * (alpha - 1))


def check(found, expected, atol=1e-4):
    assert found.converged
    assert_allclose(found.log_partition, expected[0], atol=atol)
    assert_allclose(found.marginals, expected[1], atol=atol)


@pytest.mark.parametrize("alpha", [0.5, 1, 1.5, 2])
@pytest.mark.parametrize(("beta", "evidence"), [(1.0, {}), (-0.7, {3: 1}), (0.0, {})])
def test_it_agrees_with_a_general_optimiser(alpha, beta, evidence):
    graph, energies = mixed_model()
    found = jp.relax(graph, energies, tsallis(alpha), beta=beta, evidence=evidence or NOTHING)
    check(found, by_slsqp(graph, energies, tsallis_entropy(alpha), beta, evidence))
    assert found.factor_marginals[0][1, 0, 2] == 0
    assert_allclose(found.factor_marginals[0][1].sum(0), found.marginals[1], atol=2e-5)
    assert_allclose(np.exp(found.log_marginals), found.marginals, atol=1e-6)
    assert_allclose(found.entropy - beta * found.energy, found.log_partition, atol=1e-4)


@pytest.mark.thorough
def test_the_log_barrier_has_no_constant():
    graph, energies = mixed_model()
    found = jp.relax(graph, energies, jp.LogBarrier())
    check(found, by_slsqp(graph, energies, lambda p: -np.log(p)), 2e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("clusters", [[[0, 1, 2], [0, 2, 3], [1, 2, 3]], [[0, 1, 2, 3]]])
def test_every_cluster_and_intersection_counts_once(clusters):
    graph, energies = mixed_model(clusters)
    found = jp.relax(graph, energies, jp.Tsallis(1.5), evidence={3: 0})
    check(found, by_slsqp(graph, energies, tsallis_entropy(1.5), evidence={3: 0}))
    assert_allclose(np.exp(found.log_marginals), found.marginals, atol=1e-6)


@pytest.mark.thorough
def test_known_values_on_a_triangle():
    model = jp.ising(TRIANGLE, np.array([1, -0.5, 0.8]), np.array([0.3, 0, -0.6]))
    graph = jp.RegionGraph(model.scopes, model.states)
    for alpha, value, up in (1.5, 4.680376, [0.50231, 0.50231, 0.4358]), (2, 3.8, [0.5] * 3):
        expected = value, np.stack([up, 1 - np.array(up)], 1)
        check(jp.relax(graph, model.energies, tsallis(alpha)), expected, 2e-5)
        assert_allclose(by_slsqp(graph, model.energies, tsallis_entropy(alpha))[0], value, 1e-6)


@pytest.mark.thorough
def test_one_variable_gets_the_probabilities_of_the_potential():
    energies, potential = np.array([[0.0, 0.5, 4.0]]), jp.Tsallis(1.5)
    found = jp.relax(jp.RegionGraph([[[0]]], 3), [energies], potential, beta=2.0)
    assert_allclose(found.marginals, potential.probabilities(-2 * energies), 1e-6)
    assert found.steps == 1


def test_a_large_beta_gives_the_linear_relaxation():
    graph, energies = mixed_model()
    costs, rows, totals, marginals = primal_problem(graph, energies)
    best = scipy.optimize.linprog(costs, A_eq=rows, b_eq=totals)
    found = jp.relax(graph, energies, tsallis(1.5), beta=1000.0, evidence=NOTHING)
    assert_allclose(found.free_energy, best.fun, atol=1e-5)
    assert_array_equal(found.marginals, marginals @ best.x)
    assert found.entropy == 0


def test_the_fenchel_young_loss_is_never_negative_and_reaches_zero():
    graph, energies = mixed_model()
    labellings = np.array(list(np.ndindex(2, 3, 2, 2)))
    best = jp.log_weight(graph, energies, labellings).max()

    def loss(beta, **options):
        found = jp.relax(graph, energies, tsallis(1.5), beta=beta, evidence=NOTHING, **options)
        return found.log_partition - beta * best

    assert loss(1.0, max_steps=2, throw=False) > loss(1.0) > 0.1  # Any iterate is a bound.
    assert_allclose(loss(100.0), 0, atol=1e-4)


def test_grids_take_few_evaluations_and_warm_starts_fewer():
    graph, energies = grid(12, 3)
    for alpha in 1, 1.5, 2:
        found = jp.relax(graph, energies, tsallis(alpha), tol=1e-4)
        assert found.steps < 100
        assert (found.factor_marginals[0] == 0).any() == (alpha > 1)
        edges = graph.structure.scopes[0]
        assert_allclose(found.factor_marginals[0].sum(2), found.marginals[edges[:, 0]], atol=1e-4)
    assert jp.relax(graph, energies, tsallis(2), tol=1e-4, init=found).steps == 1


def test_failures_are_reported():
    graph, energies = mixed_model()
    relax = functools.partial(jp.relax, graph, potential=tsallis(1.5), evidence=NOTHING)
    invalid = [energies[0], energies[1] * np.nan, energies[2]]
    cases = [
        (energies, {"max_steps": 3}, jp.ConvergenceError, "max_steps", jp.Status.OUT_OF_STEPS),
        (energies, {"evidence": {1: 2, 2: 0}}, ValueError, "no state", jp.Status.IMPOSSIBLE),
        (invalid, {}, ValueError, "NaN", jp.Status.INVALID),
    ]
    for given, options, error, message, status in cases:
        assert relax(given, throw=False, **options).status == status
        with pytest.raises(error, match=message):
            relax(given, **options)
    with pytest.raises(ValueError, match="a potential"):
        relax(energies, potential=2.0)
    with pytest.raises(ValueError, match="one potential"):
        relax(energies, potential=tsallis([1.5, 2.0]))
    mesh = jax.make_mesh((1,), ("x",))
    with pytest.raises(ValueError, match="without mesh="):
        jp.relax(jp.RegionGraph([TRIANGLE], 2, mesh=mesh), [np.zeros((3, 2, 2))], tsallis(2))


@pytest.mark.thorough
def test_constraints_that_no_beliefs_meet_are_impossible():
    """Variable 0 must be on half of the time, and also a third of the time."""
    graph = jp.RegionGraph([[[0, 1], [1, 2], [0, 3], [3, 4], [4, 0]], [[0, 1, 2]]], 2)
    equal = np.where(np.eye(2), 0, np.inf)
    energies = [
        np.stack([equal] * 4 + [equal[::-1]]),
        np.where(np.indices((1, 2, 2, 2)).sum(0) == 1, 0, np.inf),
    ]
    for alpha in 1, 2:
        found = jp.relax(graph, energies, tsallis(alpha), throw=False)
        assert found.status == jp.Status.IMPOSSIBLE
        assert found.log_partition == -np.inf


def differences(function, arguments, direction, step):
    def at(size):
        return function(jax.tree.map(lambda x, d: x + size * d, arguments, direction))

    return (at(step) - at(-step)) / (2 * step)


def random_like(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: jnp.asarray(rng.standard_normal(np.shape(x))), tree)


def inner(first, second):
    return sum(map(np.vdot, jax.tree.leaves(first), jax.tree.leaves(second)))


def summary(graph, arguments, **options):
    """One number that reads every differentiable field."""
    given = dict(zip(("energies", "potential", "beta"), arguments, strict=False))
    found = jp.relax(graph, **given, **options)
    tables = [found.marginals, *found.factor_marginals, found.log_marginals[0].max()]
    scalars = [found.log_partition, found.free_energy, found.energy, found.entropy]
    weights = random_like(tables + scalars)
    return sum(jnp.sum(w * x) for w, x in zip(weights, tables + scalars, strict=True))


def test_gradients_in_the_energies_alpha_and_beta(float64):
    graph, energies = mixed_model()
    function = jax.jit(jax.value_and_grad(functools.partial(summary, graph, tol=1e-12)))
    for alpha in 0.7, 1.5, 2.0:
        arguments = energies, jp.LearnedTsallis(alpha, 0.5, 2.5), np.float64(1.3)
        direction = random_like(arguments)
        expected = differences(lambda x: function(x)[0], arguments, direction, 1e-5)
        assert_allclose(inner(function(arguments)[1], direction), expected, 1e-6)


class Softplus(jp.Potential):
    scale: jax.Array

    def psi(self, u):
        return jax.nn.softplus(self.scale * u)


@pytest.mark.thorough
def test_gradients_in_a_potential_that_defines_only_psi(float64):
    graph, energies = grid(3, 3)

    @jax.value_and_grad
    def function(scale):
        found = jp.relax(graph, energies, Softplus(scale), tol=1e-12)
        return found.marginals[4, 0] + 0.01 * found.log_partition

    expected = differences(lambda x: function(x)[0], jnp.array(1.5), 1, 1e-5)
    assert_allclose(function(jnp.array(1.5))[1], expected, 1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["Tsallis", "Hybrid"])
def test_second_derivatives_on_a_grid(float64, kind):
    graph, energies = grid(3, 3)
    potential = {
        "Tsallis": jp.LearnedTsallis(1.6),
        "Hybrid": jp.Hybrid([jp.Exponential(), jp.Tsallis(2.0)], [0.3, 1.0]),
    }[kind]
    arguments = energies, potential, np.float64(1.3)
    direction = random_like(arguments)

    @jax.jit
    def derivatives(arguments):
        function = jax.value_and_grad(functools.partial(summary, graph, tol=1e-12))
        (value, gradient), (first, second) = jax.jvp(function, (arguments,), (direction,))
        return jnp.stack([value, gradient[0][1][4, 0]]), jnp.stack([first, second[0][1][4, 0]])

    expected = differences(lambda x: derivatives(x)[0], arguments, direction, 1e-5)
    assert_allclose(derivatives(arguments)[1], expected, 1e-5)


@pytest.mark.thorough
def test_float32_gradients_are_accurate_or_nan():
    graph, energies = grid(12, 3)

    @jax.jit
    def gradient(energies, max_steps, init=None):
        options = {"max_steps": max_steps, "init": init, "throw": False}
        return jax.grad(lambda x: summary(graph, (x, tsallis(1.5)), **options))(energies)[1]

    found = jp.relax(graph, energies, tsallis(1.5))
    with jax.enable_x64(True):
        expected = np.asarray(gradient(energies, 1000))
    assert_allclose(gradient(energies, 1000, found), expected, atol=5e-3)
    # The warm start has converged, but the linear solve has not.
    assert np.isnan(gradient(energies, 2, found)).all()


def test_the_gradient_of_the_maximum_takes_no_linear_solve_and_no_callback():
    graph, energies = grid(3, 3)

    def value(beta, energies, max_steps):
        found = jp.relax(
            graph, energies, jp.Tsallis(2.0), beta=beta, max_steps=max_steps, throw=False
        )
        return found.log_partition, found.factor_marginals

    batch = jax.jit(jax.vmap(jax.grad(value, 1, has_aux=True), (0, None, 0)))
    arguments = np.array([0.5, 2.0, 2.0]), energies, np.array([500, 500, 2])
    program = batch.lower(*arguments).as_text()
    assert "callback" not in program and "_response" not in program
    for gradient, marginals in zip(*batch(*arguments), strict=True):
        assert_allclose(gradient[0], -0.5 * marginals[0], atol=1e-6)
        assert_allclose(gradient[1], -2 * marginals[1], atol=1e-6)
        assert np.isnan(gradient[2]).all()


@pytest.mark.thorough
def test_a_failure_that_is_masked_out_leaves_the_gradient_finite():
    graph, energies = mixed_model()

    def total(energies, evidence):
        found = jp.relax(graph, energies, jp.Tsallis(1.5), evidence=evidence, throw=False)
        return jnp.where(found.converged, found.marginals[0, 0] + found.log_partition, 0)

    evidence = np.array([NOTHING, [-1, 2, 0, -1]])
    for possible, impossible in jax.vmap(jax.grad(total), (None, 0))(energies, evidence):
        assert np.isfinite(possible).all() and possible.any()
        assert_array_equal(impossible, 0)


def test_structured_factors_are_expanded():
    graph, (pairs, singles) = grid(12, 3)
    factor = jp.factors.Shared(pairs[0], 0.7)
    found = jp.relax(graph, [factor, singles], tsallis(1.5))
    expected = jp.relax(
        graph, [np.broadcast_to(0.7 * pairs[0], pairs.shape), singles], tsallis(1.5)
    )
    assert_allclose(found.marginals, expected.marginals, atol=1e-4)
    slopes = 0.7 * expected.factor_marginals[0].sum(0)
    assert_allclose(found.factor_marginals[0].table, slopes, 1e-4)


def test_a_crf_has_the_fenchel_young_loss_whatever_its_counting_numbers():
    graph, energies = mixed_model()
    labels, potential = np.array([0, 1, 1, 0]), tsallis(1.5)
    graph = jp.RegionGraph(graph.structure.scopes, graph.structure.states, counting=0.4)
    crf = jp.nn.CRF(lambda given: given, graph, functools.partial(jp.relax, potential=potential))
    whole = by_slsqp(graph, energies, tsallis_entropy(1.5))[0]
    expected = whole - jp.log_weight(graph, energies, labels)
    assert_allclose(crf.loss(energies, labels), expected, atol=1e-4)


@pytest.mark.thorough
def test_a_crf_takes_a_learned_potential_and_hidden_labels_under_jit():
    graph, energies = mixed_model()
    crf = jp.nn.CRF(lambda given: given, graph, jp.relax)

    @jax.jit
    @jax.value_and_grad
    def loss(potential, labels):
        return crf.loss(energies, labels, potential=potential)

    def expected(logit):
        entropy = tsallis_entropy(1 + scipy.special.expit(logit))
        clamped = by_slsqp(graph, energies, entropy, evidence={0: 0, 2: 1})[0]
        return by_slsqp(graph, energies, entropy)[0] - clamped

    value, gradient = loss(jp.LearnedTsallis(1.5), np.array([0, -1, 1, -1]))
    assert_allclose(value, expected(0), atol=1e-4)
    assert_allclose(gradient.logit, differences(expected, 0.0, 1.0, 1e-3), atol=1e-3)


def test_a_log_marginal_is_right_or_nan():
    """With no coupling, each variable's entropy counts twice: once alone, and once in the pair."""
    graph, fields = jp.RegionGraph([[[0, 1]], [[0], [1]]], 3), np.array([[0.0, 1, 9], [0, 2, 70]])
    found = jp.relax(graph, [np.zeros((1, 3, 3)), fields], jp.Exponential()).log_marginals
    is_known, wanted = ~np.isnan(found), scipy.special.log_softmax(-fields / 2, axis=1)
    assert is_known.sum() == 5
    assert_allclose(found[is_known], wanted[is_known], atol=0.01)


def test_padding_leaves_the_model_of_the_other_variables():
    """A padded factor's regulariser once pulled the marginals of its real variable to uniform."""
    potential, where = tsallis(2), np.array([True, True, True, False])
    graph, energies = mixed_model()
    small = jp.RegionGraph([graph.structure.scopes[0], [[0]]], [2, 3, 2])
    kept = [energies[0] / 4, energies[2][:1] / 4]

    def network(scale):
        unary = jnp.stack([scale * kept[1][0], jnp.full(2, jnp.nan)])
        return [kept[0], jp.factors.Cardinality(jnp.arange(4.0)), unary]

    def expected(scale):
        return by_slsqp(small, [kept[0], scale * kept[1]], tsallis_entropy(2))

    crf = jp.nn.CRF(network, graph, functools.partial(jp.relax, potential=potential))
    found, slope = jax.jvp(lambda scale: crf(scale, where=where), [1.0], [1.0])
    log_partition, marginals = expected(1)
    assert_allclose(found.log_partition, log_partition, atol=1e-4)
    assert_allclose(found.marginals[:3], marginals, atol=1e-4)
    assert_allclose(slope.marginals[:3], (expected(1.1)[1] - expected(0.9)[1]) / 0.2, atol=1e-3)
    assert isinstance(found.factor_marginals[1], jp.factors.Cardinality)
    loss = crf.loss(1.0, np.array([0, 1, 1, 9]), where=where)
    energy = kept[0][0, 0, 1] + kept[0][1, 1, 1] + kept[1][0, 0]
    assert_allclose(loss, log_partition + energy, atol=1e-4)
    with pytest.raises(ValueError, match="only on a factor graph"):
        jp.relax(*mixed_model(clusters=[]), potential, where=where)
