import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot.regions.nerve import nerve_of
from tests.equilibria.models import (
    assert_same,
    eq,
    hypergraph,
    ising,
    random_field,
    tables,
    total_energy,
)
from tests.inference import by_hand

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(params=[0, "padded"])
def graph(request):
    if request.param != "padded":
        return hypergraph(request.param)[0]
    graph = jp.RegionGraph([jp.lattice((4, 4))], 2, jp.plaquettes((4, 4)))
    assert any(block.is_padded for block in graph.operators.blocks)
    return graph


@pytest.mark.parametrize("degree", [1, 2])
def test_delta_is_the_alternating_sum_over_faces(graph, degree):
    field = random_field(graph, degree)
    boundary = eq.delta(graph, field)
    expected = {key: np.zeros_like(table) for key, table in tables(boundary).items()}
    for chain, table in tables(field).items():
        for k in range(degree + 1):
            face = chain[:k] + chain[k + 1 :]
            term = (-1) ** k * by_hand.extend(table, chain[-1], face[-1])
            expected[face if degree > 1 else face[0]] += term
    for key, table in tables(boundary).items():
        assert_allclose(table, expected[key], atol=1e-12)
    assert_same(boundary, nerve_of(graph.layout).boundary(degree) @ field.values)


@pytest.mark.parametrize("seed", range(3))
def test_the_boundary_squares_to_zero_in_every_degree(seed):
    random = np.random.default_rng(seed)
    flag = [list(range(size)) for size in range(1, 6)]
    others = [random.permutation(7)[: random.integers(2, 5)].tolist() for _ in range(4)]
    nerve = nerve_of(jp.RegionGraph([], random.integers(1, 4, 7), flag + others).layout)
    for degree in (1, 2, 3):
        assert nerve.boundary(degree + 1).count_nonzero()
        assert not (nerve.boundary(degree) @ nerve.boundary(degree + 1)).count_nonzero()


def test_the_chains_are_all_the_nested_regions(graph):
    regions = graph.regions
    pairs = [(a, b) for a in regions for b in regions if set(a) > set(b)]
    triples = [(a, b, e) for a, b in pairs for e in regions if set(b) > set(e)]
    assert triples
    for degree, expected in enumerate([regions, pairs, triples]):
        assert sorted(eq.Field.zeros(graph, degree)) == sorted(expected)


def test_d_is_the_adjoint_of_delta_and_both_square_to_zero(graph):
    fields = [random_field(graph, degree, seed=degree) for degree in range(3)]
    for q, u in zip(fields, fields[1:], strict=False):
        assert_allclose(eq.pairing(eq.d(graph, q), u), eq.pairing(q, eq.delta(graph, u)))
    assert_same(eq.delta(graph, eq.delta(graph, fields[2])), 0)
    assert_same(eq.d(graph, eq.d(graph, fields[0])), 0)


def test_zeta_mu_their_adjoints_and_lemma_1(graph):
    h, q = random_field(graph), random_field(graph, seed=1)
    local, terms = eq.zeta(graph, h), tables(h)
    for a, table in tables(local).items():
        inside = (by_hand.extend(terms[b], b, a) for b in terms if set(b) <= set(a))
        assert_allclose(table, sum(inside), atol=1e-12)
    assert_same(eq.mu(graph, local), h)
    assert_allclose(eq.pairing(eq.zeta_adjoint(graph, q), h), eq.pairing(q, local))
    assert_same(eq.mu_adjoint(graph, eq.zeta_adjoint(graph, q)), q)
    assert_same(eq.c(graph, h) - eq.mu(graph, h), eq.delta(graph, eq.psi(graph, h)))
    assert_allclose(total_energy(graph, eq.c(graph, local)), total_energy(graph, h), atol=1e-11)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_global_measure_has_the_beliefs_as_marginals(seed):
    graph, energies = hypergraph(seed)
    states = graph.structure.states
    _, joint = by_hand.enumerated(graph.structure.scopes, states, energies, beta=4.0)
    laws = {a: by_hand.marginal(joint, range(6), a) for a in graph.regions}
    p = eq.Field.from_tables(graph, laws)
    assert eq.consistent(graph, p) and not eq.consistent(graph, 2 * p)
    measure = np.asarray(eq.global_measure(graph, p))
    for a, law in laws.items():
        assert_allclose(by_hand.marginal(measure, range(6), a), law, atol=1e-12)
    assert_same(eq.zeta_adjoint(graph, eq.c(graph, p)), p)
    assert_allclose(eq.marginals(graph, p), by_hand.padded_marginals(joint), atol=1e-12)
    with pytest.raises(ValueError, match="only consistent"):
        eq.global_measure(graph, eq.gibbs(graph, random_field(graph)))


def test_a_frustrated_triangle_has_only_signed_extensions():
    graph = jp.RegionGraph([[[0, 1], [1, 2], [0, 2]]], 2)
    laws = {a: (1 - np.eye(2)) / 2 if len(a) == 2 else [0.5, 0.5] for a in graph.regions}
    assert eq.global_measure(graph, eq.Field.from_tables(graph, laws)).min() == -0.25


def test_homology_is_equality_of_the_total_energy(graph):
    h = random_field(graph)
    assert eq.homologous(graph, h, h + eq.delta(graph, random_field(graph, 1)))
    assert eq.homologous(graph, h, eq.c(graph, eq.zeta(graph, h)))
    assert not eq.homologous(graph, h, h + 1e-6 * random_field(graph, seed=1))
    assert not eq.homologous(graph, h, h + 1e-6)


def test_no_constant_passes_between_components():
    graph = jp.RegionGraph([[[0, 1], [2, 3]]], 2)
    within, between = (eq.Field.from_tables(graph, {0: [1, 1], i: [-1, -1]}) for i in (1, 2))
    assert eq.homologous(graph, within, eq.Field.zeros(graph))
    assert not eq.homologous(graph, between, eq.Field.zeros(graph))


@pytest.mark.parametrize(("name", "ranks"), [("grid", (66, 24, 4)), ("plaquettes", (82, 24, 0))])
def test_ranks(name, ranks):
    nerve = nerve_of(ising(name, 1.0)[0].layout)
    first, second = (np.linalg.matrix_rank(nerve.boundary(n).toarray()) for n in (1, 2))
    assert (nerve.size(0), len(nerve.free_slots), nerve.size(1) - first - second) == ranks


def test_the_free_slots_are_a_basis_of_the_boundaries_modulo_constants(graph):
    nerve = nerve_of(graph.layout)
    constants, boundary = np.eye(len(graph.poset))[nerve.owners(0)], nerve.boundary(1).toarray()
    for columns in (boundary, boundary[:, nerve.free_slots]):
        rank = np.linalg.matrix_rank(np.hstack([constants, columns]))
        assert rank == len(graph.poset) + len(nerve.free_slots)


def test_the_potential_has_the_models_total_energy():
    graph, energies = hypergraph(0)
    log_z, joint = by_hand.enumerated(graph.structure.scopes, graph.structure.states, energies, 2)
    total = total_energy(graph, eq.potential(graph, energies, 2.0))
    assert_allclose(total, -np.log(joint) - log_z, atol=1e-12)


def test_tables_follow_the_order_in_which_variables_are_named():
    graph, table = jp.RegionGraph([[[2, 0, 1]]], [4, 2, 3]), np.arange(24.0).reshape(3, 4, 2)
    h = eq.potential(graph, [table[None]])
    assert_allclose(h[2, 0, 1], table)
    assert_allclose(h[{0, 1, 2}], table.transpose(1, 2, 0))
    assert_same(eq.Field.from_tables(graph, {(1, 2, 0): table.transpose(2, 0, 1)}), h)


def test_gibbs_keeps_forbidden_entries_and_large_offsets_apart():
    graph = jp.RegionGraph([[[0]]], 3)
    energies = eq.Field.from_tables(graph, {0: [1e9, 1e9 + 1, np.inf]})
    for beta in (-1.0, 0.0, 1.0):
        expected = np.array([1, np.exp(-beta), 0]) / (1 + np.exp(-beta))
        assert_same(eq.gibbs(graph, energies, beta), expected, atol=1e-14)


def test_fields_are_pytrees_with_arithmetic():
    graph = hypergraph(0)[0]
    h = eq.Field.normal(graph, jax.random.key(0))
    assert_same(
        1 - np.float64(2) * h / 4 + jnp.array(3.0) * h**2, 1 - h.values / 2 + 3 * h.values**2
    )
    assert_same(jax.grad(lambda h: eq.pairing(h, h))(h), 2 * h)
    batch = jax.vmap(lambda scale: scale * h)(jnp.arange(3.0))
    assert_allclose(batch[graph.regions[0]][2], 2 * h[graph.regions[0]])


def test_bad_input_names_its_cause():
    graph, energies = hypergraph(0)
    h, flux, top = random_field(graph), random_field(graph, 1), graph.regions[0]
    overlapping = jp.RegionGraph([[[0, 1, 2], [1, 2, 3]]], 2)
    large = ising("large", 1.0)[0]
    for error, message, call in [
        (KeyError, "not one of", lambda: h[0, 1, 2, 3, 4, 5]),
        (KeyError, "below the one", lambda: flux[top, top]),
        (KeyError, "named by 2 regions", lambda: flux[3]),
        (ValueError, "degree 0, not 1", lambda: h + flux),
        (ValueError, "degree 1 or more", lambda: eq.delta(graph, h)),
        (ValueError, "another region graph", lambda: eq.zeta(hypergraph(1)[0], h)),
        (ValueError, "expected a Field", lambda: eq.zeta(graph, energies)),
        (ValueError, "has shape", lambda: eq.Field.from_tables(graph, {top: [1.0]})),
        (ValueError, "finite potentials", lambda: eq.homologous(graph, h, h + np.inf)),
        (ValueError, "clusters=", lambda: eq.global_measure(overlapping, h)),
        (ValueError, "limits", lambda: eq.global_measure(large, h)),
    ]:
        with pytest.raises(error, match=message):
            call()
