import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot.equilibria.rightmost import rightmost
from tests.equilibria.models import EDGES, eq, ising


def non_backtracking(name, couplings):
    """The eigenvalues of plain belief propagation at zero field, less 1."""
    edges = np.array(EDGES[name][0])
    tail, head = np.concatenate([edges, edges[:, ::-1]]).T
    follows = (tail[:, None] == head) & (head[:, None] != tail)
    return np.linalg.eigvals(follows * np.tile(np.tanh(couplings), 2)) - 1


@pytest.mark.parametrize("seed", range(4))
def test_arpack_agrees_with_the_non_backtracking_matrix(float64, seed):
    couplings = np.random.default_rng(seed).normal(0.2 * seed, 1, len(EDGES["large"][0]))
    graph, energies = ising("large", couplings)
    solution, expected = jp.solve(graph, energies, perturb=0), non_backtracking("large", couplings)
    assert_allclose(eq.stability(graph, solution).growth, expected.real.max(), atol=1e-7)
    assert_allclose(eq.determinant(graph, solution), np.prod(-expected).real, rtol=1e-8)
    assert (-1) ** eq.morse_index(graph, solution) == np.sign(np.prod(-expected).real)


@pytest.mark.parametrize("others", [[-9.0, -1.0], [-1 + 3j], [-0.21 + 0.9j, -0.5], [-300.0]])
def test_the_rightmost_eigenvalue_need_not_dominate(others):
    random = np.random.default_rng(0)
    values = np.array([-0.2 + 0.1j, *others, *(-1 + 0.5 * np.exp(3j * random.random(50)))])
    matrix = np.kron(np.diag(values.real), np.eye(2))
    matrix += np.kron(np.diag(values.imag), [[0, 1], [-1, 0]])

    @functools.cache
    def power(step, count):
        return np.linalg.matrix_power(np.eye(len(matrix)) + step * matrix, count)

    def product(vector, step, count):
        return power(step, count) @ vector

    assert_allclose(rightmost(product, random.normal(size=len(matrix)), 1e-8), values[0], atol=1e-6)


@pytest.mark.parametrize("coupling", [0.0, 0.02, 0.3])
def test_a_very_stable_equilibrium_is_resolved_in_float32(coupling):
    edges = jp.lattice((4, 4))
    couplings = coupling * np.random.default_rng(0).normal(size=len(edges))
    scopes, states, energies = jp.ising(edges, couplings, 0.1)
    graph = jp.RegionGraph(scopes, states, jp.plaquettes((4, 4)))
    solution = jp.solve(graph, energies)
    expected = eq.eigenvalues(graph, solution)[0].real
    assert_allclose(eq.stability(graph, solution).growth, expected, atol=3e-3)


def test_the_clique_is_stable_but_too_stiff_for_the_default_step(float64):
    graph, energies = ising("clique", -1.0, 0.1)
    solution = jp.solve(graph, energies, tol=1e-13, step_size=0.25)
    values = eq.eigenvalues(graph, solution)
    assert len(values) == 30
    assert_allclose(values[-1], -4.045595163972, atol=1e-10)
    assert eq.stability(graph, solution).stable and eq.morse_index(graph, solution) == 0


def test_the_diffusion_is_minus_the_identity_at_infinite_temperature(float64):
    graph, energies = ising("plaquettes", 0.0)
    assert_allclose(eq.eigenvalues(graph, jp.solve(graph, energies, tol=1e-13)), -np.ones(24))


@pytest.mark.thorough
def test_solve_leaves_the_symmetric_saddle_reproducibly(float64):
    graph, energies = ising("torus plaquettes", 1 / 2.3)
    saddle = jp.solve(graph, energies, tol=1e-13, perturb=0.0)
    found, again = (jp.solve(graph, energies, tol=1e-13) for _ in range(2))
    assert_allclose(saddle.log_partition / 9, 0.917856655252, atol=1e-10)
    assert_allclose(found.log_partition / 9, 0.920462119351, atol=1e-10)
    assert_allclose(abs(found.marginals @ np.array([1, -1])), 0.709303818043, atol=1e-10)
    assert np.array_equal(found.marginals, again.marginals)
    assert [eq.stability(graph, each).stable for each in (saddle, found)] == [False, True]
    assert [eq.morse_index(graph, each) for each in (saddle, found)] == [1, 0]


def test_evidence_cuts_a_loop_in_float32():
    graph, energies = ising("bowtie", 1.0)
    solution = jp.solve(graph, energies, evidence={1: 0})
    assert solution.marginals.dtype == np.float32
    # What is left is one triangle, in the field that the observed spin sends.
    transfer = np.exp([[1, -1], [-1, 1]])
    field = transfer[0] * (transfer @ transfer[0])
    low, high = np.sort(np.linalg.eigvals(field[:, None] * np.linalg.matrix_power(transfer, 3)))
    assert_allclose(eq.stability(graph, solution).growth, (low / high) ** (1 / 3) - 1, atol=1e-4)
    assert eq.morse_index(graph, solution) == 0


def test_only_an_equilibrium_has_a_stability():
    graph, energies = ising("bowtie", 1.0, 0.1)
    with pytest.raises(ValueError, match="not converged"):
        eq.stability(graph, jp.diffuse(graph, energies, 1))
    with pytest.raises(ValueError, match="expected a solution"):
        eq.stability(graph, energies)
    with pytest.raises(ValueError, match="outside jax.jit"):
        jax.jit(eq.stability)(graph, jp.diffuse(graph, energies, 1))


def test_a_long_chain_has_the_eigenvalue_of_a_tree():
    scopes, states, energies = jp.ising(jp.lattice(500), 1.5)
    graph = jp.RegionGraph(scopes, states)
    assert eq.stability(graph, jp.diffuse(graph, energies, 0)).growth == -1


def test_colourings_have_forbidden_entries_and_a_known_eigenvalue():
    scopes, states, energies = jp.potts(jp.lattice((4, 4), True), -np.inf, states=9)
    graph = jp.RegionGraph(scopes, states)
    found = eq.stability(graph, jp.diffuse(graph, energies, 0))
    assert_allclose(found.growth, 3 / 8 - 1, atol=1e-3)


@pytest.mark.parametrize("tail", [20, 200])
def test_a_strong_tail_leaves_the_eigenvalues_of_its_loop(float64, tail):
    edges = [[0, 2], *jp.lattice(3 + tail).tolist()]
    scopes, states, energies = jp.ising(edges, np.repeat([0.3, 2.0], [3, tail]))
    graph = jp.RegionGraph(scopes, states)
    solution = jp.diffuse(graph, energies, 0)
    assert_allclose(eq.stability(graph, solution).growth, np.tanh(0.3) - 1, atol=1e-7)
    radii = np.abs(eq.eigenvalues(graph, solution) + 1)
    assert_allclose(np.sort(radii), np.repeat([0, np.tanh(0.3)], [2 * tail, 6]), atol=1e-10)
