"""From a layout on the host to each device's shard of its index tables."""

import contextlib

import jax
import numpy as np
from jax.sharding import Mesh, get_abstract_mesh

from jaxpot.regions.factor_index import FactorIndex
from jaxpot.regions.layout import Layout
from jaxpot.regions.sharded.blocks import BlockPartition
from jaxpot.regions.sharded.operators import ShardedOperators, shard_operators
from jaxpot.regions.sharded.owners import owners
from jaxpot.regions.sharded.terms import ShardedTerms
from jaxpot.regions.terms import Terms


def shard(layout: Layout, mesh: Mesh) -> tuple[ShardedTerms, ShardedOperators, FactorIndex]:
    """The devices' shards end to end, still in the host's memory."""
    off_the_mesh = contextlib.nullcontext() if get_abstract_mesh().empty else jax.set_mesh(None)
    with off_the_mesh, jax.default_device(jax.local_devices(backend="cpu")[0]):
        whole = Terms(layout, packs=False), layout.operators()
        terms, operators = jax.tree.map(np.asarray, whole)
        owner = owners(layout, mesh.size)
        partitions = [
            BlockPartition.by_owner(block, owner[plan.regions], mesh.size)
            for block, plan in zip(operators.blocks, layout.plans, strict=True)
        ]
        parts = ShardedTerms(terms, partitions, mesh), shard_operators(operators, partitions, mesh)
        index = FactorIndex(layout.poset.structure, terms, mesh.size)
    return *parts, index
