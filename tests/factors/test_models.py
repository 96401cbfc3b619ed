"""Structured factors in whole models, against their tables and against enumeration."""

import functools
import itertools
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxpot as jp
from jaxpot.regions import terms
from tests.factors.kinds import Sorted, all_tables

pytestmark = pytest.mark.usefixtures("quick_compilation")
FIELDS = "marginals", "log_partition", "free_energy", "energy", "entropy"


def singles(count):
    return np.arange(count)[:, None]


def random_scopes(random, count, arity, variables):
    return np.array([random.permutation(variables)[:arity] for _ in range(count)])


def binary_model(seed, size=1.0):
    """Loops, checks of two degrees, and three other kinds. The messages are log-odds."""
    shapes, random = np.random.default_rng(0), np.random.default_rng(seed)
    scopes = [random_scopes(shapes, 2, arity, 24) for arity in (5, 3, 4, 6, 4)]
    energies = [
        jp.factors.Parity(random.random(2) < 0.5),
        jp.factors.Parity(True),
        jp.factors.Cardinality(size * random.normal(size=(2, 5))),
        jp.factors.NoisyOr(random.uniform(0.1, 0.9, (2, 5)), 0.05),
        jp.factors.Max(),
        jnp.asarray(size * random.normal(size=(24, 2)), float),
    ]
    return jp.RegionGraph([*scopes, singles(24)], 2), energies


def labelled_model(seed, size=1.0):
    """A grid of labels, with tables and four kinds on its edges and rows."""
    random, edges = np.random.default_rng(seed), jp.lattice((3, 4))
    scopes = [edges[0::4], edges[1::4, ::-1], edges[2::4], edges[3::4], [[0, 5, 10]], singles(12)]
    energies = [
        jp.factors.Potts(size * random.uniform(0, 1, 5)),
        jp.factors.Shared(random.normal(size=(3, 3)), size / 2),
        jp.factors.TruncatedLinear(size * random.normal(size=4) / 2, 1.5),
        jnp.asarray(size * random.normal(size=(4, 3, 3)) / 2, float),
        Sorted(jnp.asarray(size / 3)),
        jnp.asarray(size * random.normal(size=(12, 3)), float),
    ]
    return jp.RegionGraph(scopes, 3), energies


def tree_model(seed, size=1.0):
    """Variables with 2 and 3 states, of which some have no table."""
    random = np.random.default_rng(seed)
    scopes = [[[0, 1, 2]], [[2, 3]], [[3, 4], [5, 3]], [[6, 7, 1]], [[0], [6]], [[4]]]
    energies = [
        jp.factors.NoisyOr(random.uniform(0.1, 0.9, 2), 0.1),
        jp.factors.Shared(random.normal(size=(2, 3)), size),
        jp.factors.TruncatedLinear(size * random.normal(size=2), 1.5),
        jp.factors.Parity(True),
        *(jnp.asarray(size * random.normal(size=shape), float) for shape in ((2, 2), (1, 3))),
    ]
    return jp.RegionGraph(scopes, [2, 2, 2, 3, 3, 3, 2, 2]), energies


def every_state(graph, energies):
    states = np.array(list(itertools.product(*map(range, graph.structure.states))))
    groups = zip(graph.structure.scopes, all_tables(graph, energies), strict=True)
    terms = (
        np.asarray(t, float)[np.arange(len(s)), *np.moveaxis(states[:, s], 2, 0)] for s, t in groups
    )
    return states, sum(each.sum(axis=1) for each in terms)


def assert_trees_close(found, wanted, tolerance=2e-4):
    for first, second in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        assert_allclose(first, second, atol=tolerance, rtol=tolerance)


def assert_same_solution(found, wanted):
    assert_trees_close(*([getattr(each, name) for name in FIELDS] for each in (found, wanted)))
    assert_allclose(found.log_marginals, wanted.log_marginals, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "model", [pytest.param(binary_model, marks=pytest.mark.thorough), labelled_model]
)
def test_solve_equals_the_tables_in_values_and_gradients(model):
    @eqx.filter_jit
    @functools.partial(eqx.filter_grad, has_aux=True)
    def gradient(energies, graph, expands):
        groups = all_tables(graph, energies) if expands else energies
        found = jp.solve(graph, groups, evidence={7: 1}, solver=jp.Damped())
        return found.free_energy + found.marginals[:, 1] @ jnp.cos(
            np.arange(len(found.marginals))
        ), found

    for seed, size in enumerate([0.3, 1.0, 100.0]):
        graph, energies = model(seed, size)
        ours, theirs = (gradient(energies, graph, expands) for expands in (False, True))
        assert_same_solution(ours[1], theirs[1])
        assert_trees_close(ours[0], theirs[0], 1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize("model", [binary_model, labelled_model])
def test_each_step_of_a_batched_diffusion_equals_the_tables(model):
    graph, energies = model(0)

    @eqx.filter_jit
    def run(energies, expands):
        def free_energy(groups, beta):
            found = jp.diffuse(
                graph, all_tables(graph, groups) if expands else groups, 3, beta=beta
            )
            return found.marginals[0, 0], found

        return jax.vmap(eqx.filter_grad(free_energy, has_aux=True), (None, 0))(
            energies, jnp.array([1.5, -0.5])
        )

    ours, theirs = run(energies, False), run(energies, True)
    assert_same_solution(ours[1], theirs[1])
    assert_trees_close(ours[0], theirs[0])


def test_a_tree_is_exact_and_factor_marginals_are_derivatives_of_the_free_energy():
    graph, energies = tree_model(0)
    wanted = eqx.filter_grad(lambda x: jp.exact(graph, all_tables(graph, x)).free_energy)(energies)
    exact, solved = jp.exact(graph, energies), jp.solve(graph, energies)
    assert_same_solution(solved, jp.exact(graph, all_tables(graph, energies)))
    for found in exact, solved:
        assert list(map(type, found.factor_marginals)) == list(map(type, energies))
        assert_trees_close(eqx.filter(found.factor_marginals, eqx.is_inexact_array), wanted)


@pytest.mark.thorough
def test_second_derivatives_equal_enumeration():
    graph, energies = tree_model(1)

    def log_partition(x, method):
        groups = [
            jp.factors.NoisyOr(x[:2], 0.1),
            energies[1],
            jp.factors.TruncatedLinear(x[2], 1.5),
        ]
        found = method(graph, [*groups, *energies[3:]])
        return found.log_partition + found.marginals[0, 0] + found.energy

    hessian = jax.jit(jax.hessian(log_partition), static_argnums=1)
    assert_trees_close(
        *(hessian(jnp.array([0.3, 0.6, -1.0]), x) for x in (jp.solve, jp.exact)), 1e-3
    )


@pytest.mark.thorough
def test_likelihoods_and_linear_response_equal_enumeration():
    graph, energies = tree_model(0)
    states, totals = every_state(graph, energies)
    weights = np.exp(-totals) / np.exp(-totals).sum()
    data = states[[np.argmax(weights), np.argmin(weights), np.flatnonzero(weights)[7]]]
    with np.errstate(divide="ignore"):
        wanted = np.log(weights[np.ravel_multi_index(data.T, graph.structure.states)])
    assert_allclose(jp.log_likelihood(graph, energies, data), wanted, atol=1e-5)

    response = jp.linear_response(graph, energies)
    first, second = (np.eye(graph.structure.states[k])[states[:, k]] for k in (5, 7))
    covariance = (weights * first.T) @ second - np.outer(weights @ first, weights @ second)
    assert_allclose(response.covariance(5, 7), covariance, atol=1e-5)
    finite = np.where(weights > 0, totals, 0)
    assert_allclose(
        response.specific_heat(), weights @ (finite - weights @ finite) ** 2 / 8, rtol=1e-3
    )
    assert_trees_close(
        response.solution.factor_marginals, jp.exact(graph, energies).factor_marginals
    )
    assert_allclose(response.solution.energy, weights @ finite, rtol=1e-4)


def test_a_crf_ignores_whatever_its_padding_holds():
    graph = jp.RegionGraph([jp.lattice((5,)), singles(5)], 3)
    unary, labels = np.random.default_rng(0).normal(size=(5, 3)), np.array([0, 1, 1, 0, 0])

    def loss(weights, structured):
        pairs = (
            jp.factors.Potts(weights) if structured else weights[:, None, None] * (1 - np.eye(3))
        )
        crf = jp.nn.CRF(lambda _: [pairs, unary], graph, jp.solve if structured else jp.exact)
        return crf.loss(None, labels, where=np.arange(5) < 3, hidden=False)

    both = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_trees_close(
        both(jnp.array([1.0, 2.0, np.nan, np.inf]), True), both(jnp.array([1.0, 2, 0, 0]), False)
    )


def test_an_ordered_phase_is_found_without_tables(monkeypatch):
    monkeypatch.setattr(terms, "SMALL_GROUP", 0)
    graph = jp.RegionGraph([jp.lattice((5, 5), periodic=True)], 20)
    # The disordered phase is stable here too, but has the smaller ln Z.
    found, again = (jp.solve(graph, [jp.factors.Potts(weight)]) for weight in (2.0, 1.2))
    assert found.marginals.max(axis=1).min() > 0.9 and found.log_partition > 0
    assert_allclose(
        again.log_partition, 25 * np.log(20) + 50 * np.log((1 + 19 * np.exp(-1.2)) / 20), rtol=1e-4
    )


@pytest.mark.thorough
def test_the_double_loop_takes_structured_factors():
    graph, energies = labelled_model(0)
    found = jp.solve(graph, energies[:], solver=jp.DoubleLoop(), starts=1)
    assert found.steps > 300
    assert_same_solution(found, jp.diffuse(graph, all_tables(graph, energies)))


@pytest.mark.thorough
def test_thousands_of_variables_share_a_factor():
    count, random = 3000, np.random.default_rng(0)
    graph = jp.RegionGraph([[np.arange(count + 1)], singles(count)], 2)
    priors, strengths = random.uniform(0, 1e-3, count), random.uniform(0, 1, count)
    energies = [jp.factors.NoisyOr(strengths, 0.01), -np.log(np.stack([1 - priors, priors], 1))]
    found = jp.solve(graph, energies, evidence={count: 1})
    off = 0.99 * np.prod(1 - priors * strengths)
    wanted = priors * (1 - off * (1 - strengths) / (1 - priors * strengths)) / (1 - off)
    assert_allclose(found.marginals[:count, 1], wanted, rtol=1e-4)
    assert_allclose(found.log_partition, np.log(1 - off), atol=1e-3)
    with pytest.raises(ValueError, match=r"NoisyOr in energies\[0\] is too large .* beta=1"):
        jp.solve(graph, energies, beta=2.0)


def test_factors_in_clusters_or_on_one_scope_are_expanded():
    edges, potts = jp.lattice((2, 2)), jp.factors.Potts([0.5, -1, 2, 1])
    for graph, energies in (
        (jp.RegionGraph([edges], 3, clusters=[[0, 1, 2, 3]]), [potts]),
        (jp.RegionGraph([edges[:1], edges[:1, ::-1]], 3), [jp.factors.Potts(1), Sorted(2.0)]),
    ):
        found, wanted = jp.diffuse(graph, energies), jp.exact(graph, energies)
        assert_same_solution(found, wanted)
        assert_trees_close(found.factor_marginals, wanted.factor_marginals)


def test_checks_of_many_degrees_share_their_code():
    random = np.random.default_rng(0)

    def blocks(degrees):
        graph = jp.RegionGraph(
            [*(random_scopes(random, 20, k, 400) for k in degrees), singles(400)], 2
        )
        energies = [*(jp.factors.Parity() for _ in degrees), jnp.zeros((400, 2))]
        return jax.eval_shape(lambda: jp.diffuse(graph, energies, 5)).flux

    assert len(blocks(range(4, 15))) == 1 and len(blocks(range(4, 33))) <= 4


@pytest.mark.oracle
def test_a_batch_of_words_is_decoded_as_by_the_tanh_rule():
    random, bits, words = np.random.default_rng(0), 40, 5
    groups = [random_scopes(random, 9, arity, bits) for arity in (6, 3)]
    graph = jp.RegionGraph([*groups, singles(bits)], 2)
    priors, odd = random.normal(2, 2, (words, bits)), random.random((words, 2, 9)) < 0.5

    def decode(priors, odd):
        energies = [*map(jp.factors.Parity, odd), jnp.stack([0 * priors, priors], axis=1)]
        found = jp.diffuse(graph, energies, 6, step_size=1.0)
        return found.marginals[:, 1], found.history

    def by_hand(priors, odd):
        messages = [np.zeros(group.shape) for group in groups]
        for _ in range(7):
            totals = priors + sum(
                np.bincount(g.ravel(), m.ravel(), bits)
                for g, m in zip(groups, messages, strict=True)
            )
            halves = [np.tanh((totals[g] - m) / 2) for g, m in zip(groups, messages, strict=True)]
            messages = [
                2 * np.arctanh(((1 - 2 * o) * t.prod(axis=1))[:, None] / t)
                for o, t in zip(odd, halves, strict=True)
            ]
        return 1 / (1 + np.exp(totals))

    found, history = jax.jit(jax.vmap(decode))(priors, odd)
    assert_allclose(found, list(map(by_hand, priors, odd)), atol=2e-5)
    assert_allclose(history[3], jax.jit(decode)(priors[3], odd[3])[1], atol=1e-5)


def test_a_factor_graph_takes_memory_in_proportion_to_its_messages():
    scopes = np.arange(39)[np.r_[:20, 38:18:-1]].reshape(2, 20)
    tracemalloc.start()
    graph = jp.RegionGraph([scopes], 2)
    built = tracemalloc.get_traced_memory()[1]
    tables = np.random.default_rng(0).standard_normal((2, *[2] * 20), np.float32)
    found = jp.diffuse(graph, [tables], 2, step_size=1.0)
    used = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert built < 1e6 and used < 25 * tables.nbytes
    first, second = np.exp(-tables.astype(float)).reshape(2, -1, 2).sum(axis=1)
    assert_allclose(found.log_partition, np.log(first @ second), rtol=1e-6)


def test_decoding_on_the_device_finds_the_best_state_of_a_tree():
    graph = tree_model(0)[0]
    models = [tree_model(seed, 3.0)[1] for seed in range(6)]
    batch = jax.tree.map(lambda *each: jnp.stack(each), *models)
    decode = jax.jit(jax.vmap(lambda x: jp.most_probable(graph, x, {6: 1}, steps=10)))
    found = decode(batch)
    for number, energies in enumerate(models):
        states, totals = every_state(graph, energies)
        assert_allclose(found.energy[number], totals[states[:, 6] == 1].min(), atol=1e-4)
        assert_allclose(
            totals[(states == found.state[number]).all(axis=1)], found.energy[number], atol=1e-4
        )


@pytest.mark.parametrize(
    "clusters", ["bethe", jp.plaquettes((30, 30))], ids=["Bethe", "plaquettes"]
)
def test_decoding_on_the_device_solves_a_wide_gauged_ferromagnet(clusters):
    random, edges = np.random.default_rng(0), jp.lattice((30, 30))
    spins = random.choice([-1, 1], 900)
    scopes, states, energies = jp.ising(
        edges, 0.5 * spins[edges].prod(axis=1), spins * random.normal(0.3, 0.5, 900)
    )
    found = jax.jit(functools.partial(jp.most_probable, steps=50))(
        jp.RegionGraph(scopes, states, clusters), energies
    )
    assert_array_equal(found.state, spins < 0)
    assert not found.exact


def test_decoding_says_when_it_met_no_allowed_state():
    graph = jp.RegionGraph([[[0, 1], [1, 2], [2, 0]]], 2)
    found = jp.most_probable(graph, [jp.factors.Parity(True)], steps=5)
    assert found.energy == np.inf and set(found.state.tolist()) <= {0, 1}
    with pytest.raises(ValueError, match="no state has positive weight"):
        jp.most_probable(graph, [jp.factors.Parity(True)], {0: 0}, steps=5)


WIDE = [np.arange(40)]


@pytest.mark.parametrize(
    "call, message",
    [
        (
            lambda: jp.solve(jp.RegionGraph([[[0, 1]]], 3), [jp.factors.Parity()]),
            r"Parity in energies\[0\] needs binary",
        ),
        (
            lambda: jp.solve(jp.RegionGraph([[[0, 1]]], 3), [jp.factors.Potts([1, 2])]),
            r"Potts .* shape \(2,\)",
        ),
        (
            lambda: jp.solve(jp.RegionGraph([[[0, 1, 2]]], 3), [jp.factors.Potts(1)]),
            "Potts .* needs pairs",
        ),
        (
            lambda: jp.solve(jp.RegionGraph([[[0, 1]]], 3), [jp.factors.Shared(np.eye(2))]),
            r"need one of \(3, 3\)",
        ),
        (
            lambda: jp.solve(jp.RegionGraph([[[0, 1]]], 2), [jp.factors.Cardinality([1])]),
            "each count from 0 to 2",
        ),
        (lambda: jp.solve(jp.RegionGraph([WIDE], 2), [np.zeros((1, 2))]), "a kind from jp.factors"),
        (
            lambda: jp.exact(jp.RegionGraph([WIDE], 2), [jp.factors.Parity()]),
            r"Parity .* 2\^40 entries.* jp.solve",
        ),
        (
            lambda: jp.RegionGraph([WIDE], 2, [[0, 1]]),
            "a factor has 40 variables.* leave out clusters=",
        ),
        (lambda: jp.RegionGraph([WIDE], 2).operators, "the tables need .* jp.factors"),
        (lambda: jp.factors.NoisyOr([0.5, 1.5]), r"NoisyOr: a strength is outside \[0, 1\]"),
        (lambda: jp.factors.TruncatedLinear(1, -1), "a limit is negative"),
        (lambda: jp.factors.Potts(np.nan), "a weight is NaN"),
        (lambda: Sorted(jnp.array([np.inf])), "Sorted: a field is not finite"),
        (lambda: jp.factors.Parity([0, 2]), "modulo 2"),
    ],
)
def test_bad_input_names_the_factor_and_the_fix(call, message):
    with pytest.raises(ValueError, match=message) as error:
        call()
    assert "smaller clusters" not in str(error.value)


def test_a_custom_kind_in_plain_weights_and_an_empty_group_are_right():
    table = np.array([[0.0, 1], [1, -0.5]])

    class InWeights(jp.factors.Custom):
        def log_partition(self, scores, beta):
            return jnp.log(jnp.exp(scores[0]) @ jnp.exp(-beta * table) @ jnp.exp(scores[1]))

    graph = jp.RegionGraph([[[0, 1]], np.zeros((0, 3), int)], 2)
    energies = [InWeights(), jp.factors.Parity()]
    found = jp.diffuse(graph, energies, 1, step_size=1.0)
    assert_allclose(found.marginals[0], np.exp(-table).sum(1) / np.exp(-table).sum(), rtol=1e-5)
    assert jp.most_probable(graph, energies, steps=2).state.tolist() == [1, 1]


def test_a_traced_strength_out_of_range_is_invalid():
    graph = jp.RegionGraph([[[0, 1]]], 2)
    run = jax.jit(
        lambda strength: jp.diffuse(graph, [jp.factors.NoisyOr(strength)], 1, throw=False)
    )
    assert run(1.5).status == jp.Status.INVALID and np.isnan(run(1.5).marginals).all()
    assert np.isfinite(run(0.5).marginals).all()


def test_weak_factors_on_unequal_states_have_the_derivatives_of_enumeration():
    """The gradient through the messages is all rounding error here, which once gave NaN."""
    graph = jp.RegionGraph([[[0, 1], [2, 1]]], [3, 2, 3])

    def solved(table):
        return jp.solve(graph, [jp.factors.Shared(table)], starts=1, throw=False).entropy

    def entropy(table):
        logs = jax.nn.log_softmax(-(table[:, :, None] + table.T[None]).ravel())
        return -jnp.exp(logs) @ logs

    slope = jax.jit(jax.grad(solved))
    for size in 0, 1e-3, 1:
        table = size * jnp.arange(6.0).reshape(3, 2)
        assert_allclose(slope(table), jax.grad(entropy)(table), atol=1e-5)


@pytest.mark.thorough
def test_at_beta_zero_only_the_structured_marginals_have_no_derivative_in_beta():
    graph = jp.RegionGraph([[[0, 1]]], 3)

    def solved(beta):
        found = jp.solve(graph, [jp.factors.Potts(1.0)], beta=beta)
        return jnp.stack([found.log_partition, found.factor_marginals[0].weight])

    slopes, curvatures = jax.jit(lambda: jax.jvp(jax.jacrev(solved), [0.0], [1.0]))()
    assert_allclose(curvatures[0], 2 / 9, rtol=1e-5)
    assert_allclose(slopes[0], -2 / 3, rtol=1e-5)
    assert np.isnan([slopes[1], curvatures[1]]).all()
