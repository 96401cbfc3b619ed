"""Operations inside regions, on many regions at once.

A block holds a table on each of its regions a, and a *slot* for each pair a ⊃ b, which holds a
table on b. Code that uses blocks does not know which kind it has.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import exp_of_negative
from jaxpot._backend.short_axes import Reduction, reduce_axis
from jaxpot.regions.counting import CountingNumbers
from jaxpot.regions.indexing import Segments, add_at, take

T = TypeVar("T")
# A factor of more variables than this is marginalised by halves, in far fewer reductions.
WIDE_ARITY = 10


class Block(eqx.Module):
    """Regions that are worked on together.

    Attributes:
        counting: the counting number of each region.
        source: for each slot entry, its place in the joined tables of the inner regions. Padding
            points just past their end.
    """

    counting: eqx.AbstractVar[CountingNumbers]
    source: eqx.AbstractVar[Int[Array, "*slots"]]

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that holds the tables."""

    @property
    @abc.abstractmethod
    def is_padded(self) -> bool:
        """Whether some slot entries belong to no pair."""

    @property
    def slots_shape(self) -> tuple[int, ...]:
        """The shape of the array that holds the slots."""
        return self.source.shape

    @property
    def has_tables(self) -> bool:
        """False for structured factors."""
        return True

    def read(self, joined: Array) -> Array:
        """Each slot's table, from the joined tables of the inner regions."""
        # Under `vmap`, XLA gathers by an index of one axis twice as fast as by one of several.
        return fusion_barrier(take(joined, self.source.ravel()).reshape(self.slots_shape))

    def on_each_device(self, function: Callable[..., T], *arrays: Any) -> T:
        """Call `function(block, *arrays)`. A sharded block passes each device its shard."""
        return function(self, *arrays)

    @abc.abstractmethod
    def total(self, tables: Array, how: Reduction) -> Array:
        """Reduce each table to one number."""

    @abc.abstractmethod
    def on_tables(self, per_region: Array) -> Array:
        """One number per region, in a form that broadcasts against the tables."""

    @abc.abstractmethod
    def on_slots(self, per_region: Array) -> Array:
        """One number per region, in a form that broadcasts against the slots."""

    @abc.abstractmethod
    def broadcast_sum(self, slots: Array) -> Array:
        """The sum of each region's slots, in a form that broadcasts against the tables."""

    @abc.abstractmethod
    def marginals(self, tables: Array, how: Reduction) -> tuple[Array, Array]:
        """Each table reduced onto each of its slots, and reduced to one number."""

    @abc.abstractmethod
    def slot_sums(self, slots: Array) -> Array:
        """The sum of each slot's entries."""

    @abc.abstractmethod
    def fill_slots(self, per_slot: Array) -> Array:
        """One number per slot, as `slot_sums` lays them out, repeated over its entries."""

    @abc.abstractmethod
    def mobius(self, slots: Array) -> Array:
        r"""$\sum_{e \subseteq b} \mu(b, e) u_{ae}$ for each slot (a, b)."""

    @abc.abstractmethod
    def pad(self, slots: Array, value: float = 0.0) -> Array:
        """Put `value` in the entries that belong to no pair."""

    @abc.abstractmethod
    def entry_numbers(self) -> Int[Array, "*slots"]:
        """The number of each entry within its slot."""

    @abc.abstractmethod
    def total_variation(self, log_first: Array, log_second: Array) -> Array:
        """The total variation between two distributions on each slot, or the largest by region."""

    def without_padding(self, per_region: Array) -> Array:
        """0 on the regions that only pad a device's shard of a block."""
        return per_region

    def slot_places(self) -> Int[Array, "*slots"]:
        """A number for each slot entry, the same on any number of devices."""
        return lax.iota(jnp.int32, math.prod(self.slots_shape)).reshape(self.slots_shape)

    @abc.abstractmethod
    def slot_mobius(self, dtype: DTypeLike) -> Array:
        r"""$\mu(a, e) = -\sum_{e \subseteq b \subset a} \mu(b, e)$, on every entry of each slot."""


@final
class DenseBlock(Block):
    """Regions of one shape, as tables (*states, region) and slots (entry, region).

    A slot is named by the axes that it keeps, as a bit mask. `present` marks the entries of the
    slots that each region has, and is None if every region has them all.
    """

    counting: CountingNumbers
    source: Int[Array, "entry region"]
    present: Bool[Array, "entry region"] | None
    states: tuple[int, ...] = eqx.field(static=True)
    slots: tuple[int, ...] = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.states, len(self.counting.whole))

    @property
    def is_padded(self) -> bool:
        return self.present is not None

    @property
    def holds_factors(self) -> bool:
        """Whether the slots are the single variables, and all of them."""
        return self.slots == tuple(1 << k for k in range(len(self.states)))

    def total(self, tables: Array, how: Reduction) -> Array:
        return fusion_barrier(reduce_axis(tables.reshape(-1, self.shape[-1]), 0, how)[0])

    def on_tables(self, per_region: Array) -> Array:
        return lax.expand_dims(per_region, range(len(self.states)))

    def on_slots(self, per_region: Array) -> Array:
        return lax.expand_dims(per_region, [0])

    def broadcast_sum(self, slots: Array) -> Array:
        return functools.reduce(jnp.add, self.split(slots))

    def marginals(self, tables: Array, how: Reduction) -> tuple[Array, Array]:
        if self.holds_factors and len(self.states) > WIDE_ARITY:
            slots = single_marginals(tables, self.states, how)
            return self.join(slots), self.total(slots[0], how)
        reduced = {2 ** len(self.states) - 1: tables}
        for parent, axis in reduction_plan(self.states, self.slots):
            reduced[parent & ~(1 << axis)] = fusion_barrier(reduce_axis(reduced[parent], axis, how))
        smallest = min(reduced.values(), key=jnp.size)
        return self.join([reduced[slot] for slot in self.slots]), self.total(smallest, how)

    def slot_sums(self, slots: Array) -> Array:
        return self.join(
            [reduce_axis(slot.reshape(-1, self.shape[-1]), 0, "sum") for slot in self.split(slots)]
        )

    def fill_slots(self, per_slot: Array) -> Array:
        shapes = map(self.slot_shape, self.slots)
        return self.join(list(map(jnp.broadcast_to, fusion_barrier(per_slot), shapes)))

    def mobius(self, slots: Array) -> Array:
        if not any(_inside(low, high) for low in self.slots for high in self.slots):
            return slots
        present = self.split(self.present) if self.present is not None else None
        parts = {}
        # A mask is greater than those inside it, so the inner slots come first.
        for number, (slot, table) in enumerate(zip(self.slots, self.split(slots), strict=True)):
            table -= sum(part for low, part in parts.items() if _inside(low, slot))
            parts[slot] = jnp.where(present[number], table, 0) if present else table
        return self.join(list(parts.values()))

    def slot_mobius(self, dtype: DTypeLike) -> Array:
        ones = self.split(self.pad(jnp.ones(self.source.shape, dtype)))
        values = {}
        for slot, one in reversed(list(zip(self.slots, ones, strict=True))):
            above = sum(value for high, value in values.items() if _inside(slot, high))
            values[slot] = -one.reshape(-1, self.shape[-1])[0] * (1 + above)
        return self.fill_slots(jnp.stack([values[slot] for slot in self.slots]))

    def pad(self, slots: Array, value: float = 0.0) -> Array:
        return slots if self.present is None else jnp.where(self.present, slots, value)

    def entry_numbers(self) -> Int[Array, "entry region"]:
        numbers = [np.arange(math.prod(kept_shape(self.states, slot))) for slot in self.slots]
        return jnp.broadcast_to(np.concatenate(numbers, dtype=np.int32)[:, None], self.source.shape)

    def total_variation(self, log_first: Array, log_second: Array) -> Array:
        def variation(first: Array, second: Array) -> Array:
            first, second = (table.reshape(-1, self.shape[-1]) for table in (first, second))
            # Two distributions on two states differ as much in one as in the other.
            if len(first) == 2:
                return jnp.abs(exp_of_negative(first[0]) - exp_of_negative(second[0]))
            return (
                reduce_axis(jnp.abs(exp_of_negative(first) - exp_of_negative(second)), 0, "sum")[0]
                / 2
            )

        each = map(variation, self.split(log_first), self.split(log_second))
        return fusion_barrier(functools.reduce(jnp.maximum, each))

    def slot_shape(self, slot: int) -> tuple[int, ...]:
        return (*kept_shape(self.states, slot), self.shape[-1])

    def split(self, slots: Array) -> list[Array]:
        """Each slot, in a form that broadcasts against the tables."""
        shapes = list(map(self.slot_shape, self.slots))
        ends = np.cumsum([math.prod(shape[:-1]) for shape in shapes])
        return list(map(jnp.reshape, jnp.split(slots, ends[:-1]), shapes))

    def join(self, tables: list[Array]) -> Array:
        return jnp.concatenate([table.reshape(-1, self.shape[-1]) for table in tables])


class ReductionStage(NamedTuple):
    """One round of marginalising. A link joins a table's entry to the slot entry it adds to."""

    parent_entry: Int[Array, " link"]
    slot_entry: Segments


@final
class FlatBlock(Block):
    """Regions of any shapes, with their tables end to end, and likewise their slots.

    The code that it compiles to does not grow with the number of shapes. The slots are ordered in
    stages: the first are reduced from the tables, and later ones from smaller, earlier slots.
    """

    counting: CountingNumbers
    source: Int[Array, " slot_entry"]
    region_of_entry: Segments
    region_of_slot_entry: Int[Array, " slot_entry"]
    slot_of_slot_entry: Segments
    stages: tuple[ReductionStage, ...]
    # The off-diagonal terms of `mobius`: the entry written, the entry read, and the coefficient.
    mobius_terms: tuple[Int[Array, " term"], Int[Array, " term"], Int[Array, " term"]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region_of_entry.segment.shape

    @property
    def is_padded(self) -> bool:
        return False

    def total(self, tables: Array, how: Reduction) -> Array:
        return self.region_of_entry.reduce(tables, how)

    def on_tables(self, per_region: Array) -> Array:
        return self.region_of_entry.gather(per_region)

    def on_slots(self, per_region: Array) -> Array:
        return take(per_region, self.region_of_slot_entry)

    def broadcast_sum(self, slots: Array) -> Array:
        for parent_entry, slot_entry in self.stages[:0:-1]:
            slots, last = jnp.split(fusion_barrier(slots), [len(slots) - slot_entry.count])
            slots = add_at(slots, parent_entry, slot_entry.gather(last))
        parent_entry, slot_entry = self.stages[0]
        return add_at(
            jnp.zeros(self.shape, slots.dtype),
            parent_entry,
            slot_entry.gather(fusion_barrier(slots)),
        )

    def marginals(self, tables: Array, how: Reduction) -> tuple[Array, Array]:
        reduced, parents = [], (tables := fusion_barrier(tables))
        for parent_entry, slot_entry in self.stages:
            reduced.append(slot_entry.reduce(take(parents, parent_entry), how))
            parents = fusion_barrier(jnp.concatenate(reduced))
        return parents, self.total(tables, how)

    def slot_sums(self, slots: Array) -> Array:
        return self.slot_of_slot_entry.reduce(slots, "sum")

    def fill_slots(self, per_slot: Array) -> Array:
        return self.slot_of_slot_entry.gather(per_slot)

    def mobius(self, slots: Array) -> Array:
        written, read, coefficients = self.mobius_terms
        if not len(written):
            return slots
        slots = fusion_barrier(slots)
        return add_at(slots, written, coefficients.astype(slots.dtype) * take(slots, read))

    def slot_mobius(self, dtype: DTypeLike) -> Array:
        first = (self.entry_numbers() == 0).astype(dtype)
        (sums,) = jax.linear_transpose(self.mobius, first)(first)
        return -self.fill_slots(self.slot_sums(sums))

    def pad(self, slots: Array, value: float = 0.0) -> Array:
        return slots

    def entry_numbers(self) -> Int[Array, " slot_entry"]:
        lengths = self.slot_sums(jnp.ones_like(self.source))
        starts = jnp.cumsum(lengths, dtype=jnp.int32) - lengths
        return jnp.arange(len(self.source), dtype=jnp.int32) - self.fill_slots(starts)

    def total_variation(self, log_first: Array, log_second: Array) -> Array:
        return (
            self.slot_sums(
                fusion_barrier(jnp.abs(exp_of_negative(log_first) - exp_of_negative(log_second)))
            )
            / 2
        )


def kept_shape(states: tuple[int, ...], axes: int) -> tuple[int, ...]:
    """`states`, with 1 on each axis that is not in the bit mask."""
    return tuple(size if axes >> axis & 1 else 1 for axis, size in enumerate(states))


def single_marginals(tables: Array, states: tuple[int, ...], how: Reduction) -> list[Array]:
    """Tables (*states, region) reduced onto each axis, as (states, region)."""
    if len(states) == 1:
        return [tables.reshape(*states, -1)]
    left, right = states[: len(states) // 2], states[len(states) // 2 :]
    tables = tables.reshape(math.prod(left), math.prod(right), -1)
    return [
        *single_marginals(fusion_barrier(reduce_axis(tables, 1, how)), left, how),
        *single_marginals(fusion_barrier(reduce_axis(tables, 0, how)), right, how),
    ]


def reduction_plan(states: tuple[int, ...], slots: tuple[int, ...]) -> list[tuple[int, int]]:
    """Steps (table, axis) that reach every slot, one axis at a time, sharing the work."""

    def below(table: int, wanted: set[int]) -> list[tuple[int, int]]:
        steps, wanted = [], wanted - {table}
        while wanted:
            served = {
                axis: {slot for slot in wanted if not slot >> axis & 1}
                for axis in range(len(states))
                if table >> axis & 1
            }
            axis = max(served, key=lambda axis: len(served[axis]))
            steps += [(table, axis), *below(table & ~(1 << axis), served[axis])]
            wanted -= served[axis]
        return steps

    return below(2 ** len(states) - 1, set(slots))


def _inside(low: int, high: int) -> bool:
    return low != high and low & high == low
