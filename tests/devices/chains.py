"""A batch of chains, split between devices explicitly and under `shard_map`."""

import jax
import numpy as np
from jax.sharding import PartitionSpec

import jaxpot as jp
from tests.devices.tools import assert_same, fetch, put, simulated_only


@simulated_only
def check_a_batch_of_chains(mesh):
    random = np.random.default_rng(0)
    scores, transitions = (random.standard_normal(x, np.float32) for x in [(8, 5, 3), (3, 3)])
    lengths, labels = random.integers(6, size=8), random.integers(-1, 3, size=(8, 5))

    def losses(transitions, scores, lengths, labels):
        return jp.nn.Chain(scores, transitions, lengths).loss(labels)

    def gradient(losses):
        return jax.jit(jax.value_and_grad(lambda *inputs: losses(*inputs).sum(), (0, 1)))

    expected, spec = (
        gradient(losses)(transitions, scores, lengths, labels),
        PartitionSpec("devices"),
    )
    specs = PartitionSpec(), spec, spec, spec
    with jax.set_mesh(mesh):
        batch = [put(x, mesh, "devices") for x in (scores, lengths, labels)]
        for split in losses, jax.shard_map(losses, mesh=mesh, in_specs=specs, out_specs=spec):
            assert_same(fetch(gradient(split)(transitions, *batch)), expected, atol=1e-5)
