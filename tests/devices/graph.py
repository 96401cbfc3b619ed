"""One region graph on several devices gives what one device gives, and moves only its boundary."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpot as jp
from jaxpot.inference.sweeps.tables import TableSweep
from tests.devices.tools import (
    assert_same,
    automatic,
    collectives,
    fetch,
    on_eight_devices,
    processes_only,
    put,
    simulated_only,
)


def random_energies(scopes, states, scale=0.3):
    random = np.random.default_rng(0)
    counts = np.broadcast_to(states, max(group.max(initial=0) for group in scopes) + 1)
    shapes = [(len(group), *counts[group[0]]) for group in scopes]
    return [scale * random.standard_normal(shape, np.float32) for shape in shapes]


# The search for a second start gathers the energies.
ONE_START = functools.partial(jp.solve, starts=1)


def shuffled_grid(side):
    random = np.random.default_rng(0)
    return random.permutation(random.permutation(side**2)[jp.lattice((side, side))])


def first_devices(count):
    return jax.make_mesh((count,), ("devices",), devices=jax.devices()[:count])


def numbers(solution):
    """Every field that does not depend on where the regions are."""
    return dataclasses.replace(solution, flux=None, potential=None, tolerance=None)


def assert_moves_only(compiled, in_loops, outside):
    """No array is gathered, and no message has more entries than these."""
    found = collectives(compiled)
    assert any(each.in_loop and each.kind != "all-reduce" for each in found), found
    for each in found:
        # The largest reduction is Anderson's Gram matrix.
        limit = 16**2 + 16 if each.kind == "all-reduce" else in_loops if each.in_loop else outside
        assert each.kind != "all-gather" and each.entries <= limit, each


@processes_only
def check_solve_and_its_gradient(mesh):
    scopes = [shuffled_grid(64), np.arange(64**2)[:, None]]
    energies = random_energies(scopes, 2)
    evidence = np.where(np.arange(64**2) % 50, -1, 1)

    def loss(energies, beta, graph, evidence, method=ONE_START):
        found = method(graph, energies, beta=beta, evidence=evidence)
        found = dataclasses.replace(numbers(found), steps=None, residual=None, history=None)
        return found.log_partition + jnp.sum(found.marginals**2), found

    gradient = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=4)
    with jax.set_mesh(mesh):
        graph = jp.RegionGraph(scopes, 2, mesh=mesh)
        inputs = put(energies, mesh, "devices"), 0.9, graph, put(evidence, mesh, "devices")
        compiled = gradient.lower(*inputs).compile()
        sharded = (slopes, _), found = compiled(*inputs)
    assert_moves_only(compiled, in_loops=2 * 64, outside=1.25 * energies[0].size / 4)
    for array in (*slopes, found.marginals, *found.factor_marginals, *jax.tree.leaves(graph)):
        assert array.addressable_shards[0].data.size == array.size // 4, array.sharding
    sharded = fetch(sharded)
    if jax.process_index() == 0:
        single = gradient(energies, 0.9, jp.RegionGraph(scopes, 2), evidence, jp.diffuse)
        assert_same(sharded, single, atol=5e-5)
    # Every process raises, so that none is left waiting.
    with pytest.raises(Exception, match="beta is not finite"), jax.set_mesh(mesh):
        jax.block_until_ready(compiled(inputs[0], np.nan, *inputs[2:]))


@pytest.mark.thorough
def check_structured_factors(mesh):
    """Bits in padded checks, and labels beside a flat block, in unequal shares."""
    random, edges = np.random.default_rng(0), jp.lattice((5, 7))
    checks = [np.array([random.permutation(35)[:arity] for _ in range(5)]) for arity in (5, 3)]
    parities = [jp.factors.Parity(random.random(5) < 0.5) for _ in checks]
    pairs = jp.factors.Shared(random.normal(size=(3, 3)), random.uniform(0, 1, len(edges) - 3))
    models = [
        (checks, 2, parities, functools.partial(jp.diffuse, steps=5)),
        ([edges[3:], edges[:3]], 3, [pairs, *random_energies([edges[:3]], 3)], jp.solve),
    ]

    def loss(energies, graph, method):
        found = method(graph, energies, evidence={3: 1})
        return found.log_partition, (found.marginals, found.factor_marginals, found.entropy)

    gradient = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))
    for scopes, states, energies, method in models:
        scopes = [*scopes, np.arange(35)[:, None]]
        energies = [*energies, *random_energies(scopes[-1:], states, 1.0)]
        graphs = jp.RegionGraph(scopes, states, mesh=mesh), jp.RegionGraph(scopes, states)
        sharded = fetch(gradient(energies, graphs[0], method))
        if jax.process_index() == 0:
            assert_same(sharded, gradient(energies, graphs[1], method), atol=1e-4)


@simulated_only
@pytest.mark.thorough
def check_plaquettes_from_the_host_in_unequal_shares(_):
    shape = (13, 11)
    scopes, clusters = [jp.lattice(shape)], jp.plaquettes(shape)
    energies = random_energies(scopes, 2)
    graph = jp.RegionGraph(scopes, 2, clusters, mesh=first_devices(3))
    found = jp.diffuse(graph, energies, 30, evidence={7: 1})
    single = jp.diffuse(jp.RegionGraph(scopes, 2, clusters), energies, 30, evidence={7: 1})
    assert_same(numbers(found), numbers(single), atol=2e-6)


@simulated_only
def check_flat_blocks_with_zeros_against_the_exact_answer(mesh):
    """A ladder's plaquettes form a junction tree."""
    shape, states = (7, 2), np.array([2, 3, 3, 2, 2, 2, 3, 3, 2, 3, 2, 2, 3, 2])
    edges = jp.lattice(shape)
    kinds = states[edges] @ [4, 1]
    scopes = [edges[kinds == kind] for kind in np.unique(kinds)]
    energies = random_energies(scopes, states, 1.0)
    energies[0][0, 1], energies[1][0, 0, 0] = np.inf, np.inf
    graph = jp.RegionGraph(scopes, states, jp.plaquettes(shape), mesh=mesh)

    def loss(energies, method, graph):
        found = method(graph, energies, evidence={4: 0})
        return found.entropy + jnp.sum(found.marginals**2), (found.log_partition, found.marginals)

    # Outside `jit`, so the derivative is a program of its own.
    gradient = jax.grad(loss, has_aux=True)
    exact = gradient(energies, jp.exact, jp.RegionGraph(scopes, states))
    with jax.set_mesh(mesh):
        found = gradient(energies, jp.solve, graph)
    assert_same(found, exact, atol=5e-5)


@simulated_only
def check_a_warm_start_and_what_is_refused(_):
    mesh = jax.make_mesh((2, 2), ("hosts", "devices"))
    # A hub, whose sum is long, and a constant factor.
    spokes = np.stack([np.zeros(2001, int), np.arange(1, 2002)], axis=1)
    scopes = [spokes, np.zeros((1, 0), int)]
    energies = random_energies(scopes, 3, 0.02)
    graph = jp.RegionGraph(scopes, 3, mesh=mesh)
    cold = jp.solve(graph, energies)
    weights = np.exp(-energies[0].astype(float))
    logs = np.log(weights.sum(axis=2)).sum(axis=0) - energies[1]
    assert_same(cold.log_partition, np.logaddexp.reduce(logs))
    assert_same(fetch(cold.marginals)[0], np.exp(logs - np.logaddexp.reduce(logs)), atol=1e-4)
    warm = jp.diffuse(graph, energies, 1, init=cold)
    assert warm.history[0] <= 1e-5
    assert_same(warm.marginals, cold.marginals, atol=1e-5)
    energies[0][-1] = np.inf
    with pytest.raises(ValueError, match="no state has positive weight"):
        jp.solve(graph, energies)
    with pytest.raises(ValueError, match="another region graph"):
        jp.solve(jp.RegionGraph(scopes, 3), energies, init=cold)
    with pytest.raises(ValueError, match="without mesh="):
        jp.equilibria.potential(graph, energies)
    with pytest.raises(ValueError, match="must be a jax.sharding.Mesh"):
        jp.RegionGraph(scopes, 3, mesh=jax.devices())


@simulated_only
def check_other_functions_take_sharded_energies(mesh):
    scopes, states, energies = jp.ising(jp.lattice((4, 4)), 0.2, 0.1)
    graph, single = (jp.RegionGraph(scopes, states, mesh=each) for each in (mesh, None))
    data, shares = np.eye(2, 16, dtype=int), put(energies, mesh, "devices")
    with jax.set_mesh(mesh):
        found = jp.log_weight(graph, shares, data), jp.exact(graph, shares).marginals
        response = jax.eval_shape(
            lambda graph, h: jp.linear_response(graph, h, method=jp.diffuse).covariance(0, 1),
            graph,
            shares,
        )
    assert response.shape == (2, 2)
    assert_same(
        found, (jp.log_weight(single, energies, data), jp.exact(single, energies).marginals)
    )


@on_eight_devices
def check_the_ordered_start(_):
    """Renamed states, and counts that do not split evenly."""
    edges, signs = jp.lattice((5, 5)), np.random.default_rng(0).choice([-1.0, 1.0], 25)
    scopes, states, energies = jp.ising(edges, 3 * signs[edges].prod(axis=1), 0.01 * signs)
    found = jp.solve(jp.RegionGraph(scopes, states, mesh=first_devices(3)), energies)
    assert abs(found.log_partition - (3 * len(edges) + 0.25)) < 1e-3
    assert (np.argmax(found.log_marginals, axis=1) == (signs < 0)).all()


SIDE = 64


@on_eight_devices
def check_memory_follows_its_formula(_):
    scopes, states = [jp.lattice((SIDE, SIDE))], 3
    energies = random_energies(scopes, states)
    tables, slots = energies[0].size + states * SIDE**2, 2 * states * len(scopes[0])
    for count in (2, 8):
        mesh = first_devices(count)
        inputs = jp.RegionGraph(scopes, states, mesh=mesh), put(energies, mesh, "devices")
        compiled = jax.jit(ONE_START).lower(*inputs).compile()
        memory = compiled.memory_analysis()
        used = memory.argument_size_in_bytes + memory.output_size_in_bytes
        used += memory.temp_size_in_bytes
        assert 0.75 < used / (4 * (8 * tables + 28 * slots) / count) < 1.25, (count, used)
        assert_moves_only(compiled, states * SIDE, outside=energies[0].size / count)


@on_eight_devices
def check_traffic_follows_its_formula(_):
    grid, plaquettes = jp.lattice((SIDE, SIDE)), jp.plaquettes((SIDE, SIDE))

    def one_sweep(operators, potential, flux):
        return TableSweep(operators).beliefs(potential, flux).log_residual

    for edges, clusters, exchanges, boundary, counts in [
        (grid, "bethe", 2, 3 * SIDE, (1, 2, 4, 8)),
        (shuffled_grid(SIDE), "bethe", 2, 3 * SIDE, (8,)),
        (grid, plaquettes, 3, (9 + 3) * SIDE, (8,)),
    ]:
        for count in counts:
            mesh = automatic(first_devices(count))
            operators = jp.RegionGraph([edges], 3, clusters, mesh=mesh).operators
            zeros = put((operators.zero_tables("f"), operators.zero_slots("f")), mesh, "devices")
            found = collectives(jax.jit(one_sweep).lower(operators, *zeros).compile())
            sent = sum(each.bytes for each in found)
            assert (count > 1) == (sent > 0) and sent <= 4 * exchanges * 2 * boundary, found
