import numpy as np
import pytest

import jaxpot as jp

ROOT3 = np.sqrt(3)
SIXTY = np.array([[1, 0], [-0.5, ROOT3 / 2]])
FACES = np.array([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2
# The cell's axes, its sites, the length of an edge, and a cluster's size and diameter.
GEOMETRY = {
    (jp.triangular_lattice, jp.triangles): (SIXTY, [[0, 0]], 1, 3, 1),
    (jp.honeycomb_lattice, jp.hexagons): (SIXTY, [[0, 0], [1 / 3, 2 / 3]], 1 / ROOT3, 6, 2 / ROOT3),
    (jp.bcc_lattice, jp.bcc_tetrahedra): (np.eye(3), [[0] * 3, [0.5] * 3], ROOT3 / 2, 4, 1),
    (jp.fcc_lattice, jp.fcc_tetrahedra): (np.eye(3), FACES, 0.5**0.5, 4, 0.5**0.5),
    (jp.lattice, jp.cubes): (np.eye(3), [[0] * 3], 1, 8, ROOT3),
}


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("builders", GEOMETRY, ids=lambda builders: builders[1].__name__)
def test_edges_and_clusters_are_those_of_the_geometry(builders, wraps):
    axes, basis, edge, size, diameter = GEOMETRY[builders]
    shape, periodic = (5, 3, 2)[: len(axes)], (wraps, False, False)[: len(axes)]
    sites = np.array([np.add(cell, site) for cell in np.ndindex(shape) for site in basis], float)
    steps = sites[:, None] - sites
    steps -= np.round(steps / shape) * shape * periodic
    distances = np.linalg.norm(steps @ axes, axis=-1)
    edges, clusters = (sorted(np.sort(build(shape, periodic)).tolist()) for build in builders)
    assert edges == np.argwhere(np.triu(np.isclose(distances, edge))).tolist()
    near, cliques = distances < diameter + 1e-9, [[site] for site in range(len(sites))]
    for _ in range(size - 1):
        cliques = [
            [*clique, site]
            for clique in cliques
            for site in np.flatnonzero(near[clique].all(axis=0))
            if site > clique[-1]
        ]
    assert clusters == cliques


def test_bad_shapes_are_refused():
    for shape, periodic, message in [
        ((4,), False, "2 whole numbers"),
        ((4, 0), False, "at least 1"),
        ((4, 2.5), False, "whole numbers"),
        ((4, 2), True, "periodic side must be at least 3"),
        ((4, 4), [True] * 3, "each of the 2 axes"),
        ((2**40, 2**40), False, "the limit is"),
    ]:
        with pytest.raises(ValueError, match=message):
            jp.triangles(shape, periodic)
    assert jp.cubes((2, 2, 3), periodic=True).shape == (3, 8)
    assert all(build((1, 1, 1)).size == 0 for build in (jp.cubes, jp.bcc_tetrahedra))


@pytest.mark.parametrize(
    ("edges", "clusters", "shape", "temperature"),
    [
        (jp.triangular_lattice, jp.triangles, (3, 3), "3.9152"),
        (jp.lattice, jp.plaquettes, (3, 3, 3), "4.6097"),
        pytest.param(jp.lattice, jp.cubes, (3, 3, 3), "4.5810", marks=pytest.mark.thorough),
        pytest.param(
            jp.fcc_lattice, jp.fcc_tetrahedra, (2, 2, 2), "10.025", marks=pytest.mark.thorough
        ),
    ],
)
def test_ising_critical_temperatures(
    quick_compilation, float64, edges, clusters, shape, temperature
):
    scopes, states, energies = jp.ising(edges(shape, True), 1.0)
    graph = jp.RegionGraph(scopes, states, clusters(shape, True))
    last_digit = 10.0 ** -len(temperature.partition(".")[2])
    for side in 1, -1:
        beta = 1 / (float(temperature) + side * last_digit)
        paramagnet = jp.solve(graph, energies, beta, perturb=0)
        assert jp.equilibria.stability(graph, paramagnet, tol=1e-6).stable == (side > 0)
