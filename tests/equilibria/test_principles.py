import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot.regions.nerve import nerve_of
from tests.equilibria.models import BOWTIE, assert_same, eq, hypergraph, ising, total_energy

pytestmark = pytest.mark.usefixtures("float64")


def tangents(graph):
    """A basis of the consistent densities of mass 0."""
    nerve = nerve_of(graph.layout)
    masses = np.eye(len(graph.poset))[nerve.owners(0)]
    return scipy.linalg.null_space(np.hstack([nerve.boundary(1).toarray(), masses]).T)


@pytest.mark.parametrize("beta", [pytest.param(1.3, marks=pytest.mark.thorough), -0.7])
def test_the_three_principles_agree(beta):
    graph, energies = hypergraph(0)
    h, basis = eq.potential(graph, energies), tangents(graph)
    local = eq.zeta(graph, h)

    p = eq.solve_variational(graph, energies, beta, tol=1e-13)
    assert eq.consistent(graph, p, 1e-12)
    slope = jax.grad(eq.variational_free_energy, 1)(graph, p, local, beta)
    assert_allclose(slope.values @ basis, 0, atol=1e-9)
    gap = total_energy(graph, eq.mu(graph, -p.map(np.log)) / beta - h)
    assert np.ptp(gap) < 1e-9

    energy = eq.pairing(p, h)
    second = eq.solve_entropy(graph, energies, energy)
    assert_allclose(second.beta, beta, atol=1e-9)
    assert_same(second.beliefs, p)
    slope = jax.grad(eq.entropy, 1)(graph, second.beliefs) - second.beta * h
    assert_allclose(slope.values @ basis, 0, atol=1e-9)

    third = eq.solve_free_energy(graph, energies, beta, tol=1e-13)
    assert_allclose(total_energy(graph, eq.mu(graph, third) - h), 0, atol=1e-9)
    slope = jax.grad(eq.free_energy, 1)(graph, third, beta)
    assert_same(slope, eq.c(graph, p))
    assert_same(eq.d(graph, eq.zeta_adjoint(graph, slope)), 0)

    free_energy = eq.free_energy(graph, third, beta)
    assert_allclose(eq.mean_energy(graph, p, local), energy)
    assert_allclose(free_energy, eq.variational_free_energy(graph, p, local, beta))
    assert_allclose(free_energy, energy - eq.entropy(graph, second.beliefs) / beta)


@pytest.mark.parametrize(
    ("energy", "beta", "entropy"),
    [(-3.0, 0.501166742623, 2.714523175452), (1.0, -0.167413276825, 3.382498306735)],
)
def test_known_entropies_and_their_slope(energy, beta, entropy):
    graph, energies = ising("bowtie", 1.0, 0.1)
    found = jax.value_and_grad(
        lambda energy: eq.entropy(graph, eq.solve_entropy(graph, energies, energy).beliefs)
    )(energy)
    assert_allclose(eq.solve_entropy(graph, energies, energy).beta, beta, atol=1e-10)
    assert_allclose(found, (entropy, beta), atol=1e-7)


@pytest.mark.thorough
def test_the_energy_is_the_slope_of_beta_times_the_free_energy():
    graph, energies = ising("bowtie", 1.0, 0.1)

    def scaled(beta):
        return beta * eq.free_energy(graph, eq.solve_free_energy(graph, energies, beta), beta)

    assert_allclose(jax.grad(scaled)(0.501166742623), -3, atol=1e-6)


def test_the_multiplier_is_differentiable_on_an_unstable_branch():
    graph, energies = ising("bowtie", 1.5, 0.1)
    saddle = eq.spectrum(graph, energies)[-1]
    assert not saddle.stable

    def beta(point):
        energies = jp.ising(BOWTIE, point[0], 0.1).energies
        return eq.solve_entropy(graph, energies, point[1], init=saddle).beta

    point = np.array([1.5, saddle.energy])
    assert_allclose(beta(point), 1, atol=1e-9)
    differences = [(beta(point + step) - beta(point - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert_allclose(jax.grad(beta)(point), differences, rtol=1e-5)


@pytest.mark.parametrize("offset", [-1e-3, 1e-3])
def test_the_slope_of_the_multiplier_changes_sign_at_a_fold(offset):
    graph, energies = ising("bowtie", 1.243932376695, 0.1)
    init, energy = eq.spectrum(graph, energies, 1.1, branches=0)[1], -6.461024133 + offset

    def beta(energy):
        return eq.solve_entropy(graph, energies, energy, init=init).beta

    slope = jax.grad(beta)(energy)
    assert_allclose(slope, (beta(energy + 1e-5) - beta(energy - 1e-5)) / 2e-5, atol=1e-6)
    assert np.sign(slope) == np.sign(offset)


def test_an_energy_off_the_branch_is_refused():
    graph, energies = ising("bowtie", 1.0, 0.1)
    with pytest.raises(ValueError, match="not on the branch.*from -6.5 to"):
        eq.solve_entropy(graph, energies, -6.6)
    energies = ising("bowtie", 1.5, 0.1)[1]
    with pytest.raises(ValueError, match="not on the branch through beta = 1"):
        eq.solve_entropy(graph, energies, -3.0, init=eq.spectrum(graph, energies)[1])
    with pytest.raises(ValueError, match="outside jax.jit"):
        jax.jit(lambda energy: eq.solve_entropy(graph, energies, energy))(-3.0)


@pytest.mark.thorough
def test_the_retraction_restores_a_region_that_the_free_energy_cannot_see():
    graph, energies = ising("strip", 0.5, 0.2)
    assert dict(zip(graph.regions, graph.counting_numbers, strict=True))[(2,)] == 0
    solved = eq.solve_free_energy(graph, energies, 2.0, tol=1e-13)
    weak = solved + eq.Field.from_tables(graph, {2: [1.0, -1.0]})
    restored = eq.retract(graph, weak, 2.0)
    for local, belief in [(weak, 0.472748454120), (restored, 0.979981673387)]:
        assert eq.weakly_consistent(graph, local, 2.0)
        assert eq.consistent(graph, eq.gibbs(graph, local, 2.0)) == (local is restored)
        assert_allclose(eq.gibbs(graph, local, 2.0)[2][0], belief, atol=1e-10)
        assert_allclose(eq.free_energy(graph, local, 2.0), -4.519975013028, atol=1e-10)
        assert eq.homologous(graph, eq.mu(graph, local), eq.potential(graph, energies), 1e-10)
    assert_same(eq.retract(graph, restored, 2.0), restored)
    with pytest.raises(ValueError, match="not weakly consistent"):
        eq.retract(graph, eq.zeta(graph, eq.potential(graph, energies)), 2.0)
