"""A batch of models under `shard_map`: each device solves its own, and waits for no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxpot as jp
from tests.devices.tools import assert_same, collectives, fetch, processes_only, put, simulated_only


def compare(mesh, method, count):
    """With enumeration on a chain, for a loss's gradient in each model and in a shared beta."""
    graph = jp.RegionGraph([jp.lattice(9)], count)
    couplings = np.random.default_rng(0).standard_normal((8, 8, count, count), np.float32)
    states = np.indices((count,) * 9).reshape(9, -1)

    def by_method(energies, beta):
        found = method(graph, [energies], beta=beta)
        return found.log_partition + jnp.sum(found.marginals[:, 1] ** 2)

    def by_enumeration(energies, beta):
        logs = -beta * energies[np.arange(8)[:, None], states[:-1], states[1:]].sum(axis=0)
        return jax.nn.logsumexp(logs) + jnp.sum(((states == 1) @ jax.nn.softmax(logs)) ** 2)

    def gradient(losses):
        return jax.jit(jax.value_and_grad(lambda *inputs: losses(*inputs).sum(), (0, 1)))

    spec = PartitionSpec("devices")
    losses = jax.shard_map(
        jax.vmap(by_method, (0, None)), mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec
    )
    with jax.set_mesh(mesh):
        inputs = put(couplings, mesh, "devices"), 0.8
        compiled = gradient(losses).lower(*inputs).compile()
        found = fetch(compiled(*inputs))
    for each in collectives(compiled):
        assert each.kind == "all-reduce" and each.entries <= 2 and not each.in_loop, each
    assert_same(found, gradient(jax.vmap(by_enumeration, (0, None)))(couplings, 0.8), atol=5e-5)


@simulated_only
def check_a_batch_of_solves(mesh):
    compare(mesh, jp.solve, 3)


@processes_only
@pytest.mark.thorough
def check_a_batch_of_diffusions(mesh):
    compare(mesh, jp.diffuse, 2)
