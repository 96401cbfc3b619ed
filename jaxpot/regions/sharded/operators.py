"""δ, d and ζ across devices: only the tables on the boundary of a shard are exchanged."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import equinox as eqx
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from jaxpot._backend.barriers import fusion_barrier
from jaxpot.regions import sets
from jaxpot.regions.blocks import DenseBlock, FlatBlock
from jaxpot.regions.indexing import PaddedSum, ScatteredSum, take
from jaxpot.regions.operators import Operators, Slots, Tables, join
from jaxpot.regions.sharded.blocks import BlockPartition, ShardedBlock, shard_block
from jaxpot.regions.sharded.halo import HaloExchange, plan_exchange
from jaxpot.regions.sharded.partition import Partition, local_sums, per_device

T = TypeVar("T")


@final
class ShardedOperators(Operators):
    """A pair a ⊃ b lives with a. If b is elsewhere, its table is in the halo of a's device.

    Attributes:
        outflow: the sums of a device's slots over its halo, which go back to their owners.
    """

    blocks: tuple[ShardedBlock, ...]  # pyright: ignore[reportIncompatibleVariableOverride]
    halo: HaloExchange
    outflow: PaddedSum | ScatteredSum
    mesh: Mesh = eqx.field(static=True)

    @property
    def dense_outer(self) -> tuple[DenseBlock | None, ...]:
        local = (block.local for block in self.blocks[self.first_outer :])
        return tuple(x if isinstance(x, DenseBlock) and not self._has_flat else None for x in local)

    @property
    def _has_flat(self) -> bool:
        # To other blocks, a padded region is one with no energy and no neighbours. A flat block
        # does not know its padding, so with one of those, operations go to the devices one by one.
        return any(isinstance(block.local, FlatBlock) for block in self.blocks[self.first_outer :])

    def on_each_device(self, function: Callable[..., T], *arrays: Any) -> T:
        if self._has_flat:
            return function(self, *arrays)
        local = dataclasses.replace(self, blocks=tuple(block.local for block in self.blocks))
        return per_device(self.mesh, function, local, *arrays)

    def below(self, tables: Sequence[Array]) -> Slots:
        def read(halo: HaloExchange, sources: list[Array], inner: Sequence[Array]) -> Slots:
            joined = fusion_barrier(halo.extend(join(inner)))
            return tuple(fusion_barrier(take(joined, source)) for source in sources)

        if not self.outer:
            return ()
        sources = [block.source for block in self.outer]
        return per_device(self.mesh, read, self.halo, sources, tables[: self.inner_count])

    def add_inflow(self, tables: Tables, slots: Slots) -> Tables:
        def add(own: ShardedOperators, inner: Tables, slots: Slots) -> Tables:
            joined, places, sums = fusion_barrier(join(slots)), own.halo.sent, []
            outflow = own.outflow(joined)[: len(places)]
            returned = own.halo.exchange(outflow, backwards=True) if len(places) else outflow
            for table, inflow in zip(inner, own.inflows, strict=True):
                near = table.ravel() + inflow(joined)[: table.size]
                whole = near.at[places].add(returned, mode="drop", wrap_negative_indices=False)
                sums.append(fusion_barrier(whole).reshape(table.shape))
                places = places - table.size
            return tuple(sums)

        if not slots:
            return tables
        sums = per_device(self.mesh, add, self, tables[: self.inner_count], slots)
        return (*sums, *tables[self.inner_count :])


def shard_operators(
    operators: Operators, partitions: Sequence[BlockPartition], mesh: Mesh
) -> ShardedOperators:
    odds = operators.odds
    if odds is not None:
        first_states = zip(odds.blocks, partitions, strict=True)
        odds = shard_operators(
            odds,
            [BlockPartition.by_owner(b, own.regions.owner, mesh.size) for b, own in first_states],
            mesh,
        )
    inner_tables = [block.tables for block in partitions[: operators.inner_count]]
    inner = Partition.join(inner_tables, mesh.size)
    slots = Partition.join([block.slots for block in partitions], mesh.size)
    source = np.concatenate(
        [np.zeros(0, np.int32), *(np.ravel(b.source) for b in operators.blocks)]
    )
    present = source < len(inner.owner)
    halo, places, halo_size = plan_exchange(
        inner, source[present], slots.owner[present], mesh.axis_names
    )
    zero = inner.size + halo_size
    source[present], source[~present] = places, zero
    source = slots.split(source, zero)
    parts = np.split(
        source, np.cumsum([block.slots.size for block in partitions], dtype=int), axis=1
    )
    blocks = (
        shard_block(*items, zero, mesh)
        for items in zip(operators.blocks, partitions, parts[:-1], strict=True)
    )
    sizes = np.array([*(tables.size for tables in inner_tables), halo_size])
    *inflows, outflow = (
        local_sums(source - start, size)
        for start, size in zip(sets.offsets(sizes).tolist(), sizes.tolist(), strict=True)
    )
    return ShardedOperators(
        blocks=tuple(blocks),
        inflows=tuple(inflows),
        first_outer=operators.first_outer,
        odds=odds,
        halo=halo,
        outflow=outflow,
        mesh=mesh,
    )
