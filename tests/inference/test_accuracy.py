"""A converged result is accurate: near critical points, on trees, on rare states."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import logsumexp

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")

AGREE = np.float32([[-1, 1], [1, -1]])


def on_the_bethe_lattice(neighbours, coupling, field):
    """The magnetisation, from the largest root of the cavity equation."""

    def message(cavity):
        return np.arctanh(np.tanh(coupling) * np.tanh(cavity))

    cavity = brentq(lambda h: field + (neighbours - 1) * message(h) - h, 1e-12, 9, xtol=1e-15)
    return np.tanh(field + neighbours * message(cavity))


@pytest.mark.oracle
@pytest.mark.thorough
def test_float32_answers_from_one_percent_of_a_critical_point_and_is_never_wrong():
    edges = jp.lattice((3, 3, 3), True)
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])

    @jax.jit
    @jax.value_and_grad
    def magnetisation(field, coupling):
        found = jp.solve(graph, jp.ising(edges, coupling, field).energies, throw=False)
        return jnp.where(found.converged, 2 * found.marginals[:, 0].mean() - 1, jnp.nan)

    for temperature in (
        0.7,
        0.97,
        0.99,
        0.998,
        0.9995,
        0.9999,
        1.0001,
        1.001,
        1.002,
        1.01,
        1.03,
        1.5,
    ):
        for field in 1e-6, 1e-5, 2e-5:
            coupling = np.arctanh(1 / 5) / temperature
            near, far = (on_the_bethe_lattice(6, coupling, field * k) for k in (1, 1.001))
            value, slope = magnetisation(field, coupling)
            may_fail = abs(temperature - 1) < 0.009
            if not (may_fail and np.isnan(value)):
                assert_allclose(value, near, atol=2e-3)
            if not (may_fail and (np.isnan(value) or np.isnan(slope))):
                assert_allclose(slope, (far - near) / (0.001 * field), rtol=0.02)


@pytest.mark.thorough
def test_float32_agrees_with_float64_on_random_models_or_fails():
    """Also along warm starts, whose every step is too small for the residual to show."""
    edges, random = jp.lattice((4, 4), True), np.random.default_rng(0)
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])
    solve = jax.jit(lambda energies, init: jp.solve(graph, energies, init=init, throw=False))
    refine = jax.jit(
        lambda energies, init: jp.solve(graph, energies, 1.0, None, init, 1e-13, 10**5, perturb=0)
    )
    answered = 0
    for mean, spread in [(0.35, 0.02), (0.3, 0.2), (0.0, 0.7), (0.5, 1.0)] * 4:
        couplings, fields = random.normal(mean, spread, len(edges)), random.normal(0, 0.002, 16)
        found = None
        for nudge in 0, 1e-5, 2e-5, 3e-5:
            energies = jp.ising(edges, couplings, fields + nudge).energies
            found = solve(energies, found)
            if found.converged:
                answered += 1
                with jax.enable_x64(True):
                    exact = refine([np.asarray(table, float) for table in energies], found)
                assert_allclose(found.marginals, exact.marginals, atol=1e-3)
    assert answered >= 56


def test_a_nearly_rigid_loop_is_right_or_says_why_not():
    edges = jp.lattice((50,), True)
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])
    found = jp.solve(graph, jp.ising(edges, 2.0, 1e-3).energies)
    assert_allclose(2 * found.marginals[:, 0] - 1, on_the_bethe_lattice(2, 2.0, 1e-3), atol=2e-3)
    assert_allclose(jp.solve(graph, jp.ising(edges, 8.0).energies).marginals, 0.5)
    with pytest.raises(jp.ConvergenceError):
        jp.solve(graph, jp.ising(edges, 8.0, 2e-6).energies)


def chain_log_marginals(pairs, singles):
    """Forward and backward, in float64."""
    forward, backward = [-np.float64(singles[0])], [np.zeros(singles.shape[1])]
    for pair, single in zip(pairs, singles[1:], strict=True):
        forward.append(logsumexp(forward[-1][:, None] - pair, axis=0) - single)
    for pair, single in zip(pairs[::-1], singles[:0:-1], strict=True):
        backward.append(logsumexp(backward[-1] - single - pair, axis=1))
    logs = np.add(forward, backward[::-1])
    return logs - logsumexp(logs, axis=1, keepdims=True)


def test_trees_are_exact_in_the_logarithms_whatever_the_tolerance_or_fail():
    random, length = np.random.default_rng(0), 200
    graph = jp.RegionGraph([jp.lattice((length,)), np.arange(length)[:, None]], 2)
    for coupling, field, disorder in (8, 8e-6, 0), (10, 0.5, 0), (1, 0, 1), (30, 1, 30):
        pairs = np.tile(coupling * AGREE, (length - 1, 1, 1))
        singles = np.float32(field * AGREE[0] + disorder * random.normal(size=(length, 2)))
        found = jp.solve(graph, [pairs, singles], tol=0.1)
        assert_allclose(found.log_marginals, chain_log_marginals(pairs, singles), 1e-5, 1e-4)
    stiff = [np.tile(8 * AGREE, (length - 1, 1, 1)), np.tile(8e-6 * AGREE[0], (length, 1))]
    assert jp.solve(graph, stiff, max_steps=50, throw=False).status == jp.Status.OUT_OF_STEPS


@pytest.mark.parametrize("clusters", ["bethe", jp.plaquettes((2, 3))], ids=["tree", "plaquettes"])
def test_log_marginals_and_their_derivatives_at_1e_60(clusters):
    """Both kinds of regions are exact here, so enumeration is the oracle."""
    edges = jp.lattice((6,) if isinstance(clusters, str) else (2, 3))
    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2], clusters)
    spins = 1.0 - 2 * np.indices((2,) * 6).reshape(6, -1)

    def ours(x):
        return jp.solve(graph, jp.ising(edges, x[6], x[:6]).energies).log_marginals[0, 1]

    def enumerated(x):
        logs = x[:6] @ spins + x[6] * spins[edges].prod(axis=1).sum(axis=0)
        return jax.nn.logsumexp(logs, where=spins[0] < 0) - jax.nn.logsumexp(logs)

    def expansion(function):
        return jax.jit(
            lambda x: jax.jvp(jax.value_and_grad(function), (x,), (jnp.linspace(-1, 1, 7),))
        )

    found = expansion(ours)
    for field in 1.0, 25.0, 70.0:
        point = np.array([field, 0.2, -0.3, 0.4, 0.1, -0.2, 0.5])
        with jax.enable_x64(True):
            expected = np.hstack(jax.tree.leaves(expansion(enumerated)(point)))
        assert_allclose(np.hstack(jax.tree.leaves(found(point))), expected, atol=2e-3)


def test_a_rare_state_on_loops_has_its_cavity_value():
    edges = jp.lattice((3, 3), True)
    found = jp.solve(jp.RegionGraph(*jp.ising(edges, 0.0)[:2]), jp.ising(edges, 15.0, 8.0).energies)
    # Every neighbour is certain, so each sends the whole coupling.
    assert_allclose(found.log_marginals[:, 1], -2 * (8 + 4 * 15), atol=0.02)
