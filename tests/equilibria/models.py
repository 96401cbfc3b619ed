"""Graphs that the tests share, so that they share compiled code too."""

import functools
import itertools

import numpy as np

import jaxpot as jp
from tests.inference import by_hand

eq = jp.equilibria

BOWTIE = [[0, 1], [0, 2], [1, 2], [0, 3], [0, 4], [3, 4]]
STRIP = [[0, 1], [0, 2], [1, 2], [1, 3], [2, 3], [2, 4], [3, 4]]
EDGES = {
    "bowtie": (BOWTIE, "bethe"),
    "strip": (STRIP, [[0, 1, 2], [1, 2, 3], [2, 3, 4]]),
    "clique": (list(itertools.combinations(range(6), 2)), "bethe"),
    "grid": (jp.lattice((3, 3)), "bethe"),
    "plaquettes": (jp.lattice((3, 3)), jp.plaquettes((3, 3))),
    "torus": (jp.lattice((3, 3), True), "bethe"),
    "torus plaquettes": (jp.lattice((3, 3), True), jp.plaquettes((3, 3), True)),
    "large": (jp.lattice((7, 7)), "bethe"),
}


def ising(name, coupling, field=0.0):
    edges, clusters = EDGES[name]
    scopes, states, energies = jp.ising(edges, coupling, field)
    return jp.RegionGraph(scopes, states, clusters), energies


@functools.cache
def hypergraph(seed):
    """Random factors of 2 to 4 variables with 2 or 3 states, closed under intersection."""
    random = np.random.default_rng(seed)
    states = random.integers(2, 4, 6).tolist()
    scopes = [random.permutation(6)[:size].tolist() for size in (4, 4, 4, 3, 3, 2)]
    factors = [(scope, 0.3 * random.normal(size=[states[i] for i in scope])) for scope in scopes]
    scopes, energies = by_hand.grouped(factors)
    return jp.RegionGraph(scopes, states, clusters=[]), energies


def random_field(graph, degree=0, seed=0):
    zeros = eq.Field.zeros(graph, degree)
    return zeros.map(lambda values: np.random.default_rng(seed).normal(size=values.shape))


def tables(field):
    """The tables by key, cut in NumPy, which compiles nothing."""
    return dict(field.map(np.asarray))


def total_energy(graph, field):
    states = graph.structure.states
    terms = (by_hand.extend(t, a, range(len(states))) for a, t in tables(field).items())
    return sum(terms, np.zeros(states))


def assert_same(first, second, atol=1e-10):
    np.testing.assert_allclose(first.values, getattr(second, "values", second), atol=atol, rtol=0)
