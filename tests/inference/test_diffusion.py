import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot._backend.short_axes import logsumexp
from jaxpot._backend.tuning import is_tuned
from jaxpot.inference.across_devices import graph_inputs
from jaxpot.inference.scaling import scale
from jaxpot.inference.sweeps.fastest import factor_weights, fastest_sweep
from jaxpot.regions import block_plans, links, terms
from jaxpot.regions.blocks import DenseBlock, FlatBlock
from tests.inference import by_hand

pytestmark = pytest.mark.usefixtures("quick_compilation")


def assert_follows_the_closed_form(graph, states, factors):
    """Three steps, so that any slip in an operator shows, even one that convergence would hide."""
    scopes, energies = by_hand.grouped(factors)
    found = jp.diffuse(graph, energies, 3, step_size=0.3)
    log_partition, beliefs = by_hand.diffused(graph.regions, states, factors, 3, 0.3)

    def marginal(scope):
        region = min((region for region in beliefs if set(scope) <= set(region)), key=len)
        return by_hand.marginal(beliefs[region], region, scope)

    assert_allclose(found.log_partition, log_partition, rtol=1e-12)
    for group, tables in zip(scopes, found.factor_marginals, strict=True):
        assert_allclose(tables, [marginal(scope) for scope in group], atol=1e-12)
    for variable, row in enumerate(np.asarray(found.marginals)):
        assert_allclose(
            row, np.pad(marginal([variable]), (0, len(row) - states[variable])), atol=1e-12
        )


@pytest.mark.parametrize("seed", range(3))
def test_flat_blocks_on_random_hypergraphs(float64, monkeypatch, seed):
    monkeypatch.setattr(links, "STAGED_LINKS", 0 if seed else np.inf)
    random = np.random.default_rng(seed)
    states = random.integers(1, 4, 8)
    scopes = [random.choice(7, size, replace=False) for size in (1, 2, 3, 3, 4, 4, 5, 5, 5)]
    factors = [(scope, random.standard_normal(states[scope])) for scope in [*scopes, scopes[1]]]
    graph = jp.RegionGraph(by_hand.grouped(factors)[0], states, clusters=[])
    assert all(isinstance(block, FlatBlock) for block in graph.operators.blocks)
    assert len(graph.operators.blocks[-1].stages) == (3 if seed else 1)
    assert_follows_the_closed_form(graph, states, factors)


@pytest.mark.parametrize(
    ("shape", "periodic", "counts", "kikuchi"),
    [
        pytest.param((4, 5), False, [2], True, marks=pytest.mark.thorough),
        ((3, 6), True, [3, 2], True),
        ((4, 4), True, [18, 3], False),
    ],
)
def test_dense_blocks_on_lattices(float64, monkeypatch, shape, periodic, counts, kikuchi):
    monkeypatch.setattr(block_plans, "DENSE_WORK", 1)
    monkeypatch.setattr(terms, "BULK_ENTRIES", 16)
    random = np.random.default_rng(0)
    states, edges = np.resize(counts, np.prod(shape)), jp.lattice(shape, periodic)
    scopes = [*random.permuted(edges, axis=1), edges[0], *([site] for site in range(len(states)))]
    factors = [(scope, random.standard_normal(states[scope])) for scope in scopes]
    clusters = jp.plaquettes(shape, periodic) if kikuchi else "bethe"
    graph = jp.RegionGraph(by_hand.grouped(factors)[0], states, clusters)
    assert isinstance(graph.operators.blocks[-1], DenseBlock)
    assert graph.terms.bulk
    assert_follows_the_closed_form(graph, states, factors)


def binary_factors():
    """Enough pairs and triples of binary variables for dense blocks."""
    random = np.random.default_rng(0)
    scopes = [np.add(k, shape) % 13 for k in range(13) for shape in ([0], [0, 1], [2, 0, 5])]
    return [(scope, random.standard_normal([2] * len(scope))) for scope in scopes]


def test_log_odds_on_a_binary_factor_graph(float64, monkeypatch):
    monkeypatch.setattr(block_plans, "DENSE_WORK", 1)
    factors = binary_factors()
    graph = jp.RegionGraph(by_hand.grouped(factors)[0], 2)
    assert graph.operators.odds is not None
    assert_follows_the_closed_form(graph, np.full(13, 2), factors)


@pytest.mark.thorough
def test_log_odds_keep_their_digits_beside_zeros_and_huge_fields(monkeypatch):
    scopes, energies = by_hand.grouped(binary_factors())
    energies[0][[0, 3], [0, 1]] = 3e4
    energies[1][4, 0, 1] = energies[1][7, 0] = energies[2][5, 1, 0, 1] = np.inf

    def run(regions):
        monkeypatch.setattr(block_plans, "DENSE_WORK", 1)
        monkeypatch.setattr(block_plans, "DENSE_REGIONS", regions)
        graph = jp.RegionGraph(scopes, 2)

        def loss(energies):
            found = jp.solve(graph, energies, evidence={9: 0})
            return jnp.sum(found.marginals[:, 0] ** 2), (found.log_partition, found.marginals)

        return graph.operators.odds, jax.grad(loss, has_aux=True)(list(map(jnp.asarray, energies)))

    odds, found = run(8)
    with jax.enable_x64(True):
        no_odds, expected = run(100)
    assert odds is not None and no_odds is None
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("states", [2, 3])
def test_sums_of_products_give_way_to_logarithms_before_they_underflow(monkeypatch, states):
    monkeypatch.setattr(block_plans, "DENSE_WORK", 1)
    random, scopes = np.random.default_rng(0), [np.add.outer(np.arange(13), [2, 0, 5]) % 13]
    scopes.append(np.arange(13)[:, None])
    graph = jp.RegionGraph(scopes, states)
    tables, fields = random.random((13, *[states] * 3)), random.random((13, states))
    # Fields that overrule the couplings make the least weights matter.
    scales = np.array([1.0, 60.0, 400.0])
    batch = [np.multiply.outer(scales, part) for part in (tables, fields)]

    def marginals(energies):
        return jp.diffuse(graph, energies, 3, step_size=0.3).marginals

    batched = jax.vmap(marginals)(batch)
    for number in range(len(scales)):
        energies = [part[number] for part in batch]
        with jax.enable_x64(True):
            expected = np.asarray(marginals(energies))
        assert_allclose(marginals(energies), expected, rtol=1e-3, atol=1e-30)
        assert_allclose(batched[number], expected, rtol=1e-3, atol=1e-30)


def test_one_step_has_the_published_values(float64):
    scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    graph = jp.RegionGraph(scopes, states, jp.plaquettes((3, 3)))
    start, after = (jp.diffuse(graph, energies, steps) for steps in (0, 1))
    assert_allclose(
        [start.marginals[4, 0], start.log_partition], [0.549833997312, 7.375406696730], atol=1e-10
    )
    assert_allclose(
        [after.marginals[4, 0], after.log_partition], [0.622171062115, 7.406605839503], atol=1e-10
    )
    assert_allclose(after.history, [start.residual])
    assert not after.converged


def test_a_state_on_its_way_up_is_not_convergence(float64):
    costly = np.array([[[600.0, 600], [0, 0]]] * 2)
    graph = jp.RegionGraph([[[1, 0], [1, 2]], [[1]]], 2)
    energies = [costly, np.array([[0.0, 1000]])]
    early, late = (jp.diffuse(graph, energies, steps, step_size=0.1) for steps in (2, 200))
    assert early.residual < 1e-6
    assert not early.converged
    assert late.converged
    assert_allclose(late.marginals[1], [0, 1], atol=1e-6)


def test_a_truncated_run_resumes_and_is_differentiable_through_its_steps(float64):
    edges = np.array(list(itertools.combinations(range(4), 2)))
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])

    @jax.jit
    def belief(coupling):
        return jp.diffuse(graph, jp.ising(edges, coupling, 0.3).energies, 4).marginals[0, 0]

    slope = (belief(0.5 + 1e-6) - belief(0.5 - 1e-6)) / 2e-6
    assert_allclose(jax.grad(belief)(0.5), slope, rtol=1e-7)
    energies = jp.ising(edges, 0.5, 0.3).energies
    resumed = jp.diffuse(graph, energies, 2, init=jp.diffuse(graph, energies, 2))
    assert_allclose(resumed.marginals[0, 0], belief(0.5), rtol=1e-12)


@pytest.mark.oracle
@pytest.mark.parametrize("count", [2, 3, 16])
def test_the_polynomial_logsumexp_is_accurate_in_float32(count):
    random = np.random.default_rng(0)
    terms = np.float32(random.standard_normal((count, 50_000)) * np.geomspace(1e-8, 300, 50_000))
    terms[0, ::7] = -1e31
    terms -= terms.max(axis=0)
    found = jax.jit(logsumexp)(list(jnp.asarray(terms)))
    assert_allclose(found, np.logaddexp.reduce(terms.astype(float)), rtol=2e-7, atol=2e-7)


@pytest.mark.oracle
@pytest.mark.parametrize(("states", "kind"), [(2, "LogOddsProducts"), (3, "WeightProducts")])
@pytest.mark.thorough
def test_the_float32_sweep_and_its_gradient_follow_the_closed_form(states, kind):
    """Large enough for the polynomials, with factors that take the products' path on a CPU."""
    random = np.random.default_rng(0)
    scopes = np.add.outer(np.arange(70), [2, 0, 5]) % 70
    tables, direction = random.standard_normal((2, 70, *[states] * 3))
    graph = jp.RegionGraph([scopes], states)
    scaled = jax.eval_shape(scale, *graph_inputs(graph, [tables], 1.0, None))
    weights = jax.eval_shape(factor_weights, graph.operators, scaled)
    assert type(fastest_sweep(graph.operators, (), weights).factors[0]).__name__ == kind

    def closed_form(step):
        factors = list(zip(scopes, tables + step * direction, strict=True))
        return by_hand.diffused(graph.regions, np.full(70, states), factors, 2, 0.5)[0]

    def log_partition(tables):
        return jp.diffuse(graph, [tables], 2).log_partition

    function = jax.jit(log_partition).lower(tables).compile()
    # The branch between products and logarithms is there only when tuned.
    assert ("conditional" in function.as_text()) == is_tuned()
    assert_allclose(function(tables), closed_form(0), rtol=2e-6)
    slope = np.sum(jax.jit(jax.grad(log_partition))(tables) * direction)
    assert_allclose(slope, (closed_form(1e-5) - closed_form(-1e-5)) / 2e-5, rtol=1e-4)
