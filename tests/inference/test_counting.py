"""Counting numbers of one's own, convex ones, and the CRF that trains with them."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot.regions import forests

pytestmark = pytest.mark.usefixtures("quick_compilation")
TRIANGLE = jp.ising(
    np.array([[0, 1], [1, 2], [0, 2]]), np.array([1, -0.5, 0.8]), np.array([0.3, 0, -0.6])
)
EDGES = jp.lattice((3, 3), periodic=True)
SCOPES = [EDGES, np.arange(9)[:, None]]


def by_optimiser(edges, pairs, unary, weights):
    """ln Z and P(x = 1) of a binary model, from a general optimiser on the free energy itself."""
    variables = len(unary)
    counting = 1 - np.bincount(edges.ravel(), np.repeat(weights, 2), variables)

    def free_energy(logits):
        ones = jax.nn.sigmoid(logits[:variables])
        first, second = ones[edges].T
        low, high = jnp.maximum(first + second - 1, 0), jnp.minimum(first, second)
        both = low + (high - low) * jax.nn.sigmoid(logits[variables:])
        joint = jnp.stack([1 - first - second + both, second - both, first - both, both], axis=1)
        single = jnp.stack([1 - ones, ones], axis=1)
        energy = jnp.sum(joint * pairs.reshape(-1, 4)) + jnp.sum(single * unary)
        entropies = (jax.scipy.special.entr(p).sum(axis=1) for p in (joint, single))
        return energy - weights @ next(entropies) - counting @ next(entropies)

    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(free_energy))
        start = np.linspace(-0.1, 0.2, variables + len(edges))
        found = scipy.optimize.minimize(both, start, jac=True, method="BFGS", tol=1e-10)
    return -found.fun, scipy.special.expit(found.x[:variables])


@pytest.mark.oracle
@pytest.mark.thorough
def test_counting_numbers_give_the_minimum_of_their_free_energy_and_its_derivatives():
    edges, (pairs, unary) = TRIANGLE.scopes[0], map(np.asarray, TRIANGLE.energies)
    weights, step = np.array([0.5, 0.9, 0.6]), np.zeros((3, 2))
    graph, step[2, 1] = jp.RegionGraph(TRIANGLE.scopes, 2, counting=[weights, None]), 1e-2

    def first_marginal(unary):
        found = jp.solve(graph, [pairs, unary], solver=jp.Damped())
        return found.marginals[0, 1], found

    slopes, found = jax.jit(jax.grad(first_marginal, has_aux=True))(unary)
    wanted, above, below = (
        by_optimiser(edges, pairs, unary + k * step, weights) for k in (0, 1, -1)
    )
    assert_allclose(found.log_partition, wanted[0], atol=1e-5)
    assert_allclose(found.marginals[:, 1], wanted[1], atol=1e-4)
    assert_allclose(found.entropy, found.log_partition + found.energy, atol=1e-4)
    assert_allclose(slopes[2, 1], (above[1][0] - below[1][0]) / 2e-2, rtol=5e-3)


def test_convex_counting_gives_one_minimum_and_an_upper_bound_on_frustrated_models():
    graph, random = jp.RegionGraph(SCOPES, 2, counting="convex"), np.random.default_rng(0)
    states = np.array(list(itertools.product(range(2), repeat=9)))
    solve = jax.jit(lambda energies, init: jp.solve(graph, energies, init=init))
    blank = jp.diffuse(graph, jp.ising(EDGES, 0.0, np.zeros(9)).energies, 0)
    for size in 0.5, 1, 3, 10, 30:
        model = jp.Model(*jp.ising(EDGES, size * random.normal(size=18), random.normal(size=9)))
        flux = tuple(
            random.normal(0, 5 * size, part.shape).astype(np.float32) for part in blank.flux
        )
        starts = blank, eqx.tree_at(lambda start: start.flux, blank, flux)
        first, second = (solve(model.energies, start) for start in starts)
        assert_allclose(first.marginals, second.marginals, atol=1e-3)
        assert first.log_partition >= scipy.special.logsumexp([-model.energy(x) for x in states])
        if size == 0.5:
            wanted = by_optimiser(
                EDGES, *map(np.asarray, model.energies), graph.counting_numbers[:18]
            )
            assert_allclose(first.marginals[:, 1], wanted[1], atol=1e-3)


@pytest.mark.thorough
def test_a_rigid_grid_is_followed_to_its_end_in_a_faint_field():
    edges = jp.lattice((40, 40))
    scopes, states, energies = jp.ising(edges, 6.0, 1e-5)
    graph = jp.RegionGraph(scopes, states, counting="convex")
    # It moves as one spin, and every forest spans it, so the entropy is that of one spin.
    assert_allclose(
        jp.solve(graph, energies).marginals[:, 0], scipy.special.expit(0.032), atol=1e-3
    )


@pytest.mark.parametrize("work", [forests.WORK, 0], ids=["grown", "closed form"])
@pytest.mark.parametrize("arities", [(2,), (2, 3, 4)])
def test_convex_counting_numbers_are_a_mix_of_forests(arities, work, monkeypatch):
    monkeypatch.setattr(forests, "WORK", work)
    monkeypatch.setattr(forests, "LEAST_FORESTS", 1)
    random = np.random.default_rng(0)
    scopes = [
        np.unique([np.sort(random.permutation(7)[:k]) for _ in range(9 // len(arities))], axis=0)
        for k in arities
    ]
    graph, factors = (
        jp.RegionGraph(scopes, [2] * 7, counting="convex"),
        [x for s in scopes for x in s],
    )

    def is_forest(chosen):
        links = [
            np.eye(7)[x[0]] - np.eye(7)[k]
            for x in itertools.compress(factors, chosen)
            for k in x[1:]
        ]
        return not links or np.linalg.matrix_rank(np.array(links)) == len(links)

    every = np.array(list(filter(is_forest, itertools.product((0, 1), repeat=len(factors)))))
    weights = graph.counting_numbers[: len(factors)]
    least = scipy.optimize.linprog(np.ones(len(every)), -every.T, -weights)
    assert weights.min() > 0 and least.fun <= 1 + 1e-6


def test_convex_counting_is_a_half_on_a_square_lattice_and_one_on_a_tree():
    grid, tree = (
        jp.RegionGraph([jp.lattice(shape)], 2, counting="convex") for shape in ((30, 30), 9)
    )
    assert np.median(
        grid.counting_numbers[:1740]
    ) == 0.5 and grid.counting_numbers.sum() == pytest.approx(1)
    assert (tree.counting_numbers[:8] == 1).all()


def test_structured_factors_take_counting_numbers_as_their_tables_do():
    random, rows = np.random.default_rng(0), np.arange(9).reshape(3, 3)
    graph = jp.RegionGraph([rows, *SCOPES], 2, counting="convex")
    energies = [
        jp.factors.Cardinality([0, 1, -1, np.inf]),
        jp.factors.Potts(random.normal(size=18)),
        random.normal(size=(9, 2)),
    ]
    found, wanted = (
        jp.diffuse(graph, each, 7) for each in (energies, jp.factors.expand(graph, energies))
    )
    for name in "marginals", "log_partition", "energy", "entropy":
        assert_allclose(getattr(found, name), getattr(wanted, name), atol=1e-4)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"counting": "trw"}, "counting must be 'mobius', 'convex'"),
        ({"counting": 0}, "must be positive"),
        ({"counting": [0.5]}, "1 entries for 2 groups"),
        ({"counting": [np.ones(3), 1]}, "each of its 18 factors"),
        ({"counting": "convex", "clusters": [[0, 1, 3, 4]]}, "with clusters"),
    ],
)
def test_bad_counting_numbers_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jp.RegionGraph(SCOPES, 2, **options)


def test_equilibria_refuse_other_counting_numbers():
    graph, energies = jp.RegionGraph(TRIANGLE.scopes, 2, counting=0.5), TRIANGLE.energies
    solution = jp.diffuse(graph, energies, 0)
    for name, arguments in {
        "potential": [energies],
        "solve_variational": [energies],
        "solve_free_energy": [energies],
        "solve_entropy": [energies, -1.0],
        "continuation": [energies, 0.1, 1.0],
        "stability": [solution],
    }.items():
        with pytest.raises(ValueError, match="Möbius counting"):
            getattr(jp.equilibria, name)(graph, *arguments)


def test_a_crf_is_convex_on_loops_unless_it_is_told_otherwise():
    def weights(graph, **options):
        return jp.nn.CRF(lambda x: x, graph, **options).graph.counting_numbers[:3]

    plain = jp.RegionGraph(TRIANGLE.scopes, 2)
    assert weights(plain).sum() == pytest.approx(2)
    assert (weights(plain, counting="mobius") == 1).all()
    assert (weights(jp.RegionGraph(TRIANGLE.scopes, 2, counting=0.25)) == 0.25).all()
    assert weights(jp.RegionGraph(TRIANGLE.scopes, 2, [[0, 1, 2]])).tolist() == [1]


def test_a_crf_with_steps_is_differentiated_through_them():
    graph, labels = jp.RegionGraph(TRIANGLE.scopes, 2), np.array([0, 1, 0])
    crf = jp.nn.CRF(lambda scale: [scale * x for x in TRIANGLE.energies], graph, steps=2)
    loss = jax.jit(jax.value_and_grad(lambda scale: crf.loss(scale, labels)))
    (value, slope), above, below = loss(1.0), loss(1.01)[0], loss(0.99)[0]
    assert_allclose(value, crf(1.0).log_partition + jp.Model(*TRIANGLE).energy(labels), rtol=1e-5)
    assert_allclose(slope, (above - below) / 0.02, rtol=2e-3)


def test_traced_labels_with_nothing_hidden_cost_no_second_run():
    graph, runs = jp.RegionGraph(TRIANGLE.scopes, 2), []

    def counted(graph, energies, evidence=None, **options):
        if evidence is not None:
            jax.debug.callback(runs.append, evidence)
        return jp.exact(graph, energies, evidence=evidence, **options)

    crf = jp.nn.CRF(lambda _: TRIANGLE.energies, graph, counted)
    losses = jax.jit(jax.vmap(lambda labels: crf.loss(None, labels)))
    whole = np.exp(-losses(np.array([[0, 1, 0], [0, 1, 1]])))
    assert not runs
    assert_allclose(
        np.exp(-losses(np.array([[0, 1, -1], [0, 1, 1]]))), [whole.sum(), whole[1]], rtol=1e-5
    )
    assert runs
