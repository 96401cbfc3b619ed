"""Stability where the Jacobian is nilpotent in part, or far from normal."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot.equilibria.message_matrix import message_matrix
from jaxpot.equilibria.sparse_spectrum import rightmost_eigenvalue

eq = jp.equilibria


def growth(edges, couplings, clusters="bethe"):
    """At zero field, for regions on which the paramagnet needs no sweep."""
    scopes, states, energies = jp.ising(edges, couplings)
    graph = jp.RegionGraph(scopes, states, clusters)
    return eq.stability(graph, jp.diffuse(graph, energies, 0)).growth


@pytest.mark.parametrize("length", [40, 1000])
@pytest.mark.parametrize("kind", ["cut", "nearly cut", "half weak", "frustrated"])
def test_a_ring_has_the_geometric_mean_of_its_couplings(kind, length):
    couplings = np.full(length, 2.0)
    couplings[: length // 2 if kind in ("half weak", "frustrated") else 1] = 0.01
    couplings[0] = {"cut": 0, "nearly cut": 1e-9, "half weak": 0.01, "frustrated": -0.01}[kind]
    radius = np.prod(np.abs(np.tanh(couplings)) ** (1 / length))
    expected = radius * (np.cos(np.pi / length) if kind == "frustrated" else 1) - 1
    assert_allclose(growth(jp.lattice(length, True), couplings), expected, atol=1e-3)


def test_a_grid_whose_couplings_are_a_comb_is_a_tree():
    edges = jp.lattice((14, 14))
    in_comb = (edges[:, 1] - edges[:, 0] == 14) | (edges[:, 1] < 14)
    assert growth(edges, 2.0 * in_comb) == -1


def test_strong_fields_that_cut_a_grid_into_rows_leave_the_growth_of_the_rows():
    rows, columns = np.divmod(np.arange(20 * 20), 20)
    is_held = (rows % 2 == 0) | (columns % 19 == 0)
    fields = np.where(is_held, np.where(rows % 4 == 0, 20.0, -20.0), 0)
    scopes, states, energies = jp.ising(jp.lattice((20, 20)), 1.0, fields)
    graph = jp.RegionGraph(scopes, states)
    solution = jp.solve(graph, energies, solver=jp.Damped(), starts=1)
    expected = rightmost_eigenvalue(message_matrix(graph, solution, "gbp").matrix, 1e-6).real - 1
    assert_allclose(eq.stability(graph, solution).growth, expected, atol=1e-3)


@pytest.mark.parametrize("length", [30, 100, 2000])
def test_a_flux_given_as_a_function_on_a_chain_is_refused(length):
    scopes, states, energies = jp.ising(jp.lattice(length), 2.0)
    graph = jp.RegionGraph(scopes, states)
    with pytest.raises(jp.ConvergenceError, match="nearly a tree"):
        eq.stability(graph, jp.diffuse(graph, energies, 0), eq.gbp_flux)


@pytest.mark.thorough
def test_a_long_tail_leaves_the_growth_of_plaquettes():
    tail = 8 + jp.lattice(40)
    found = []
    for edges in jp.lattice((3, 3)), np.concatenate([jp.lattice((3, 3)), tail]):
        scopes, states, energies = jp.ising(edges, np.where(edges[:, 1] < 9, 0.3, 2.0))
        graph = jp.RegionGraph(scopes, states, jp.plaquettes((3, 3)))
        solution = jp.solve(graph, energies, perturb=0)
        # A flux that is given as a function takes the linearised sweeps, and no matrix.
        found.append(
            eq.stability(graph, solution, "bethe-kikuchi" if found else eq.bethe_kikuchi_flux)
        )
    assert_allclose(found[1].growth, found[0].growth, atol=1e-3)


@pytest.mark.thorough
def test_a_strip_of_triangles_is_a_junction_tree():
    edges, random = jp.triangular_lattice((2, 20)), np.random.default_rng(0)
    couplings, fields = random.uniform(0.5, 1, len(edges)), random.normal(0, 0.1, 40)
    scopes, states, energies = jp.ising(edges, couplings, fields)
    graph = jp.RegionGraph(scopes, states, jp.triangles((2, 20)))
    assert_allclose(eq.eigenvalues(graph, jp.solve(graph, energies)), -1, atol=1e-3)


def test_the_matrix_has_the_eigenvalues_of_the_linearised_sweeps(float64):
    random, states = np.random.default_rng(0), np.array([2, 3, 2, 2, 3, 2, 3, 2, 2])
    scopes = [edge[None] for edge in jp.lattice((3, 3))]
    energies = [random.normal(size=(1, *states[scope[0]])) for scope in scopes]
    energies[1][0, 0, :] = np.inf
    graph = jp.RegionGraph(scopes, states, jp.plaquettes((3, 3)))
    solution = jp.solve(graph, energies, evidence={3: 1}, tol=1e-13)
    for name, function in ("bethe-kikuchi", eq.bethe_kikuchi_flux), ("gbp", eq.gbp_flux):
        assert message_matrix(graph, solution, name) is not None
        found, expected = (eq.eigenvalues(graph, solution, flux) for flux in (name, function))
        assert_allclose(np.poly(found + 1), np.poly(expected + 1), atol=1e-7)
