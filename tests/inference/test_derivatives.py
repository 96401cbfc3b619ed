import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")

FIELDS = ("free_energy", "log_partition", "energy", "entropy", "marginals", "factor_marginals")
BOWTIE = np.array([[0, 1], [0, 2], [1, 2], [0, 3], [0, 4], [3, 4]])
PITCHFORK = float(np.arctanh(3 ** (-1 / 3)))


def grid(clusters):
    scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    return jp.RegionGraph(scopes, states, clusters), energies


@pytest.mark.parametrize(
    "clusters",
    ["bethe", pytest.param(jp.plaquettes((3, 3)), marks=pytest.mark.thorough)],
    ids=["bethe", "plaquettes"],
)
def test_every_field_matches_finite_differences_to_second_order(float64, clusters):
    """With evidence and forbidden entries. The Hessian is forward over reverse."""
    random = np.random.default_rng(0)
    graph, energies = grid(clusters)
    point, unravel = ravel_pytree((energies, 0.8))
    point, direction = (
        point + 0.3 * random.standard_normal(len(point)),
        random.standard_normal(len(point)),
    )
    weights = random.standard_normal(4 + 18 + 48 + 18)

    def value(point):
        (edges, fields), beta = unravel(point)
        energies = [edges.at[(2, 7), 1, 0].set(jnp.inf), fields]
        found = jp.solve(graph, energies, beta, {8: 1}, tol=1e-13)
        return weights @ ravel_pytree([getattr(found, name) for name in FIELDS])[0]

    expand = jax.jit(lambda point: jax.jvp(jax.value_and_grad(value), (point,), (direction,)))
    (_, gradient), (slope, curvature) = expand(point)
    ahead, behind = (expand(point + step * direction)[0] for step in (1e-5, -1e-5))
    assert_allclose([slope, gradient @ direction], (ahead[0] - behind[0]) / 2e-5, rtol=1e-7)
    assert_allclose(curvature, (ahead[1] - behind[1]) / 2e-5, rtol=1e-5, atol=1e-6)


def test_the_gradient_of_ln_z_is_the_marginals_and_takes_no_further_loop():
    scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    graph = jp.RegionGraph([*scopes, np.zeros((1, 0), int)], states, jp.plaquettes((3, 3)))
    energies = [*energies, jnp.ones(1)]

    def log_partition(energies):
        found = jp.solve(graph, energies, beta=0.7)
        return found.log_partition, found.factor_marginals

    with_gradient = jax.jit(jax.grad(log_partition, has_aux=True)).lower(energies)
    for slope, marginal in zip(*with_gradient.compile()(energies), strict=True):
        assert_allclose(slope, -0.7 * marginal, atol=1e-6)
    alone = jax.jit(log_partition).lower(energies)
    assert with_gradient.as_text().count("stablehlo.while") == alone.as_text().count(
        "stablehlo.while"
    )


@pytest.mark.parametrize(
    ("clusters", "expected"),
    [
        pytest.param("bethe", 0.263198598498, marks=pytest.mark.thorough),
        (jp.plaquettes((3, 3)), 0.255572991980),
    ],
)
def test_published_response_in_float32(clusters, expected):
    covariance = jp.linear_response(*grid(clusters)).covariance(4, 0)
    assert_allclose(4 * covariance[0, 0], expected, rtol=1e-4)


def test_a_failed_member_of_a_batch_can_be_masked_out():
    graph, (edges, fields) = grid("bethe")
    evidence = (
        jnp.full((4, 9), -1)
        .at[1, graph.structure.scopes[0][0]]
        .set(jnp.array([0, 1]))
        .at[3, 4]
        .set(1)
    )
    max_steps, betas = jnp.array([500, 500, 2, 500]), jnp.array([1.0, 1.0, 1.0, 0.5])

    @jax.jit
    @jax.value_and_grad
    def total(scale, counted):
        def loss(evidence, max_steps, beta):
            energies = [(scale * edges).at[0, (0, 1), (1, 0)].set(jnp.inf), fields]
            found = jp.solve(
                graph, energies, scale * beta, evidence, max_steps=max_steps, throw=False
            )
            return found.free_energy + found.energy + found.entropy + found.marginals[8, 0]

        return jnp.sum(jnp.where(counted, jax.vmap(loss)(evidence, max_steps, betas), 0))

    sound = jnp.array([True, False, False, True])
    difference = (total(1.01, sound)[0] - total(0.99, sound)[0]) / 0.02
    assert_allclose(total(1.0, sound)[1], difference, rtol=2e-3)
    assert np.isnan(total(1.0, sound.at[2].set(True))[1])
    assert not np.isfinite(total(1.0, sound.at[1].set(True))[0])


def test_a_gradient_alone_still_raises_when_the_solve_fails():
    graph, energies = grid("bethe")
    gradient = jax.jit(
        jax.grad(lambda beta: jp.solve(graph, energies, beta, max_steps=2).log_partition)
    )
    with pytest.raises((RuntimeError, ValueError), match="did not converge"):
        gradient(1.0).block_until_ready()


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_response_diverges_towards_a_singular_point_and_is_refused_there(x64):
    graph = jp.RegionGraph(*jp.ising(BOWTIE, 0.0)[:2])

    @jax.jit
    @jax.value_and_grad
    def spin(field, coupling, perturb):
        energies = jp.ising(BOWTIE, coupling, jnp.zeros(5).at[0].set(field)).energies
        return 2 * jp.solve(graph, energies, perturb=perturb, throw=x64).marginals[0, 0] - 1

    with jax.enable_x64(x64):
        for perturb in 0.0, 0.01:
            # Along the symmetric branch the response is known in closed form.
            t = np.tanh(PITCHFORK - 0.005) ** 3
            assert_allclose(
                spin(0.0, PITCHFORK - 0.005, perturb)[1], (1 + t) / (1 - 3 * t), rtol=5e-3
            )
            if x64:
                with pytest.raises((RuntimeError, ValueError), match="singular"):
                    jax.block_until_ready(spin(0.0, PITCHFORK, perturb))
            else:
                assert np.isnan(spin(0.0, PITCHFORK, perturb)[1])


def test_memory_does_not_grow_with_the_steps_and_strong_couplings_stay_finite():
    graph, energies = grid("bethe")

    def loss(beta):
        found = jp.solve(graph, energies, beta, max_steps=10**9)
        return found.entropy + found.marginals[0, 0]

    curvature = jax.jit(jax.grad(jax.grad(loss))).lower(1.0).compile()
    assert curvature.memory_analysis().temp_size_in_bytes < 10**6
    for beta in 20.0, 60.0, 500.0:
        assert_allclose(curvature(beta), 0, atol=1e-5)


def test_the_gradient_of_a_very_small_log_marginal_is_accurate():
    edges = jp.lattice((3,))
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])

    def log_marginal(fields):
        return jnp.log(jp.solve(graph, jp.ising(edges, 0.5, fields).energies).marginals[0, 1])

    for field in 5.0, 20.0, 41.0:
        spins = 1 - 2 * np.indices((2, 2, 2)).reshape(3, 8)
        weights = np.exp(0.5 * spins[1] * (spins[0] + spins[2]) + field * spins[0])
        expected = np.average(spins, 1, weights * (spins[0] < 0)) - np.average(spins, 1, weights)
        assert_allclose(jax.grad(log_marginal)(jnp.array([field, 0, 0])), expected, atol=1e-4)


@pytest.mark.thorough
def test_gradients_with_a_huge_mask_and_at_a_minimum_that_repels_the_diffusion():
    random, edges, spin = np.random.default_rng(1), jp.lattice((10, 10)), np.array([1.0, -1.0])
    couplings, fields = random.normal(0, 1.5, 180), random.normal(0, 0.3, 100)
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])

    def loss(fields, couplings, mask, share):
        pairs, singles = jp.ising(edges, couplings, fields).energies
        found = jp.solve(graph, [pairs.at[0, 0, 1].add(mask), singles], max_steps=4000)
        return jnp.sum(found.marginals @ spin) + share * found.energy, found

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    huge, infinite = (gradient(fields, couplings / 5, mask, 1.0)[0] for mask in (3e38, np.inf))
    assert_allclose(huge, infinite, atol=1e-4)

    slope, found = gradient(fields, couplings, 0.0, 0.0)
    # The response is the inverse of the Bethe Hessian in the mean spins.
    variances = 4 * np.prod(np.asarray(found.marginals, float), axis=1)
    hessian = np.diag((1 - np.bincount(edges.ravel())) / variances)
    for edge, table in zip(edges, np.asarray(found.factor_marginals[0], float), strict=True):
        covariance = np.cov([[1, 1, -1, -1], [1, -1, 1, -1]], aweights=table.ravel(), bias=True)
        hessian[np.ix_(edge, edge)] += np.linalg.inv(covariance)
    expected = np.linalg.solve(hessian, np.ones(100))
    assert found.steps > 1000
    assert_allclose(slope, expected, atol=0.01 * np.abs(expected).max())


def test_at_beta_zero_the_gradient_of_the_free_energy_is_the_uniform_law():
    graph, energies = grid("bethe")
    edges, fields = jax.grad(lambda energies: jp.diffuse(graph, energies, 0, beta=0.0).free_energy)(
        energies
    )
    assert_allclose(edges, 1 / 4, atol=1e-6)
    assert_allclose(fields, 1 / 2, atol=1e-6)


@pytest.mark.parametrize("clusters", ["bethe", jp.plaquettes((2, 70))], ids=["bethe", "plaquettes"])
@pytest.mark.thorough
def test_a_model_large_enough_for_firm_barriers(float64, clusters):
    # On this ladder the plaquettes are exact, and belief propagation nearly so.
    edges = jp.lattice((2, 70))
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2], clusters)

    def slopes(method):
        def belief(coupling):
            return method(graph, jp.ising(edges, coupling, 0.3).energies).marginals[5, 0]

        return jax.jit(jax.vmap(jax.grad(belief)))(jnp.array([0.02, 0.05]))

    expected = slopes(jp.exact)
    assert_allclose(slopes(jp.diffuse), expected, rtol=1e-2)
    assert_allclose(slopes(jp.solve), expected, rtol=1e-2)
