"""Blocks whose regions are split between devices."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxpot._backend.short_axes import Reduction
from jaxpot.regions.blocks import Block, DenseBlock, FlatBlock, ReductionStage
from jaxpot.regions.counting import CountingNumbers
from jaxpot.regions.indexing import indices
from jaxpot.regions.sharded.partition import Partition, local_segments, per_device
from jaxpot.regions.structured_block import StructuredBlock

T = TypeVar("T")


@final
class ShardedBlock(Block):
    """An ordinary block on each device.

    Its padding is regions that touch no others. They add 0 to every sum, and have no pairs.

    Attributes:
        is_real: which regions are not padding.
        present: which slot entries are not padding, unless the local blocks mark that themselves.
        places: where each slot entry would be on one device.
    """

    local: Block
    is_real: Bool[Array, " region"]
    present: Bool[Array, " slot_entry"] | None
    places: Int[Array, "*slots"]
    table_shape: tuple[int, ...] = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)

    @property
    def counting(self) -> CountingNumbers:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.local.counting

    @property
    def source(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.local.source

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.mesh.size * self.table_shape[0], *self.table_shape[1:])

    @property
    def is_padded(self) -> bool:
        return self.present is not None or self.local.is_padded

    @property
    def has_tables(self) -> bool:
        return self.local.has_tables

    def total(self, tables: Array, how: Reduction) -> Array:
        return self._zero_on_padding(
            self.on_each_device(lambda block, x: block.total(x, how), tables), how
        )

    def on_tables(self, per_region: Array) -> Array:
        return self.on_each_device(
            lambda block, x: jnp.broadcast_to(block.on_tables(x), block.shape), per_region
        )

    def on_slots(self, per_region: Array) -> Array:
        return self.on_each_device(
            lambda block, x: jnp.broadcast_to(block.on_slots(x), block.source.shape), per_region
        )

    def broadcast_sum(self, slots: Array) -> Array:
        return self.on_each_device(
            lambda block, x: jnp.broadcast_to(block.broadcast_sum(x), block.shape), slots
        )

    def marginals(self, tables: Array, how: Reduction) -> tuple[Array, Array]:
        slots, totals = self.on_each_device(lambda block, x: block.marginals(x, how), tables)
        return slots, self._zero_on_padding(totals, how)

    def slot_sums(self, slots: Array) -> Array:
        return self.on_each_device(type(self.local).slot_sums, slots)

    def fill_slots(self, per_slot: Array) -> Array:
        return self.on_each_device(type(self.local).fill_slots, per_slot)

    def mobius(self, slots: Array) -> Array:
        return self.on_each_device(type(self.local).mobius, slots)

    def slot_mobius(self, dtype: DTypeLike) -> Array:
        return self.pad(self.on_each_device(lambda block: block.slot_mobius(dtype)))

    def pad(self, slots: Array, value: float = 0.0) -> Array:
        slots = self.local.pad(slots, value)
        return slots if self.present is None else jnp.where(self.present, slots, value)

    def entry_numbers(self) -> Int[Array, "*slots"]:
        return self.on_each_device(type(self.local).entry_numbers)

    def without_padding(self, per_region: Array) -> Array:
        return jnp.where(self.is_real, per_region, 0)

    def slot_places(self) -> Int[Array, "*slots"]:
        return self.places

    def total_variation(self, log_first: Array, log_second: Array) -> Array:
        return self.on_each_device(type(self.local).total_variation, log_first, log_second)

    def on_each_device(self, function: Callable[..., T], *arrays: Any) -> T:
        return per_device(self.mesh, function, self.local, *arrays)

    def _zero_on_padding(self, totals: Array, how: Reduction) -> Array:
        return totals if how == "max" else self.without_padding(totals)


class BlockPartition(NamedTuple):
    """Where a block's regions go, and the entries of its flattened tables and slots."""

    regions: Partition
    tables: Partition
    slots: Partition

    @staticmethod
    def by_owner(block: Block, owner: Int[np.ndarray, " region"], devices: int) -> "BlockPartition":
        if not isinstance(block, FlatBlock):
            regions = Partition.by_owner(owner, devices)
            entries = math.prod(block.shape[:-1])
            return BlockPartition(regions, regions.tile(entries), regions.tile(len(block.source)))
        # An index's padding needs somewhere to point, and no padded region may be empty.
        regions = Partition.by_owner(owner, devices, 1)
        tables = Partition.by_owner(owner[block.region_of_entry.segment], devices, regions.padding)
        return BlockPartition(regions, tables, Partition.join(_stages(block, regions), devices))


def shard_block(
    block: Block, partitions: BlockPartition, source: np.ndarray, zero: int, mesh: Mesh
) -> ShardedBlock:
    """`source` is that of each device, as (device, place), and has `zero` on the padding."""
    counting = jax.tree.map(
        lambda x: indices(partitions.regions.split(x, 1).ravel()), block.counting
    )
    size, present = partitions.regions.size, source != zero
    if isinstance(block, DenseBlock):
        source, table_shape = source.reshape(-1, size), (*block.states, size)
        marks = None if present.all() else jnp.asarray(present.reshape(source.shape))
        local = DenseBlock(counting, indices(source), marks, block.states, block.slots)
        present = None
    elif isinstance(block, StructuredBlock):
        source, table_shape = source.reshape(-1, size), (1, size)
        marks = None if present.all() else jnp.asarray(present.reshape(source.shape))
        rows = indices(partitions.regions.split(np.arange(block.shape[-1]), 0).ravel())
        local = StructuredBlock(counting, indices(source), marks, rows, block.states)  # pyright: ignore[reportCallIssue]
        present = None
    else:
        assert isinstance(block, FlatBlock)
        local, table_shape = _flat(block, partitions, counting, source), (partitions.tables.size,)
        present = jnp.asarray(present.ravel())
    places = partitions.slots.split(np.arange(block.source.size), 0).reshape(local.source.shape)
    is_real = jnp.asarray(partitions.regions.is_real.ravel())
    return ShardedBlock(local, is_real, present, indices(places), table_shape, mesh)  # pyright: ignore[reportCallIssue]


def _stages(block: FlatBlock, regions: Partition) -> list[Partition]:
    """The slot entries of each stage."""
    owner = regions.owner[block.region_of_slot_entry]
    ends = np.cumsum([stage.slot_entry.count for stage in block.stages], dtype=int)
    return [Partition.by_owner(part, regions.devices, 1) for part in np.split(owner, ends)[:-1]]


def _flat(
    block: FlatBlock, partitions: BlockPartition, counting: CountingNumbers, source: np.ndarray
) -> FlatBlock:
    regions, tables, slots = partitions
    devices, targets, stages = regions.devices, _stages(block, regions), []
    for number, (stage, target) in enumerate(zip(block.stages, targets, strict=True)):
        links = Partition.by_owner(target.owner[stage.slot_entry.segment], devices, target.padding)
        parents = Partition.join(targets[:number], devices) if number else tables
        stages.append(
            ReductionStage(
                indices(links.pointers(stage.parent_entry, parents).ravel()),
                local_segments(links.pointers(stage.slot_entry.segment, target), target.size),
            )
        )
    # Slots are numbered as they come, with one for the padding after each stage.
    slot = slots.split(block.slot_of_slot_entry.segment, -1)
    slot = np.cumsum(np.diff(slot, axis=1, prepend=-2) != 0, axis=1) - 1
    written, read, coefficients = block.mobius_terms
    terms = Partition.by_owner(slots.owner[written], devices)
    mobius_terms = terms.pointers(written, slots), terms.pointers(read, slots)
    written, read, coefficients = map(np.ravel, (*mobius_terms, terms.split(coefficients, 0)))
    return FlatBlock(
        counting=counting,
        source=indices(source.ravel()),
        region_of_entry=local_segments(
            tables.pointers(block.region_of_entry.segment, regions), regions.size
        ),
        region_of_slot_entry=indices(slots.pointers(block.region_of_slot_entry, regions).ravel()),
        slot_of_slot_entry=local_segments(slot, int(slot.max(initial=0)) + 1),
        stages=tuple(stages),
        mobius_terms=(indices(written), indices(read), indices(coefficients)),
    )
