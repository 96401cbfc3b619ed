"""Where each region's table lives: the split into blocks, and their index tables."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxpot.regions import sets
from jaxpot.regions.blocks import Block, DenseBlock, FlatBlock, kept_shape, reduction_plan
from jaxpot.regions.operators import Operators
from jaxpot.regions.poset import Poset
from jaxpot.regions.reductions import Segments, indices, sums_by_target
from jaxpot.regions.sets import offsets, ragged

# Dense blocks run several times faster than flat ones, but each adds code to compile. They get
# this many reductions in all, and need enough regions to fill a vector register.
DENSE_REDUCTIONS = 48
DENSE_REGIONS = 8
# Beside others of its level, a block is worth its code only with this much work, and this share.
DENSE_WORK, DENSE_SHARE = 2**13, 0.02
MAX_LINKS = 2**28

LEAF, MIDDLE, TOP = range(3)


class Group(NamedTuple):
    """The regions of one block. `slots` are those of a dense block, and `None` for a flat one."""

    level: int
    regions: Int[np.ndarray, " region"]
    slots: tuple[int, ...] | None


class Layout:
    """The blocks of a poset, on the host.

    Entry x of region a is at `start[a] + x * stride[a]` in the flattened tables of `block[a]`, and
    a is that block's region number `position[a]`.
    """

    def __init__(self, poset: Poset) -> None:
        self.poset = poset
        self.groups = sorted(_groups(poset), key=lambda group: group.level)
        self.block, self.position, self.start, self.stride = np.zeros((4, len(poset)), np.int32)
        for number, (_, regions, slots) in enumerate(self.groups):
            self.block[regions], self.position[regions] = number, np.arange(len(regions))
            flat = slots is None
            self.start[regions] = (
                offsets(poset.entries[regions]) if flat else np.arange(len(regions))
            )
            self.stride[regions] = 1 if flat else len(regions)
        self.sizes = np.array([poset.entries[group.regions].sum() for group in self.groups], int)
        self.levels = np.array([group.level for group in self.groups], int)

    def places(self, regions: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Where these entries of these regions are, in the flattened tables of their blocks."""
        return self.start[regions] + entries * self.stride[regions]

    def joined_places(self, regions: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Where they are when the tables of all blocks are joined."""
        return offsets(self.sizes)[self.block[regions]] + self.places(regions, entries)

    def by_shape(self) -> Iterator[tuple[Int[np.ndarray, "region arity"], np.ndarray]]:
        """For each table shape, its regions' variables, and their tables as joined places."""
        shapes, shape_of = self.poset.shapes
        for number, shape in enumerate(shapes):
            regions = np.flatnonzero(shape_of == number)
            variables = self.poset.variable_of_rank[self.poset.regions[regions].indices]
            places = self.joined_places(regions[:, None], np.arange(math.prod(shape)))
            yield variables.reshape(len(regions), -1), places.reshape(-1, *shape)

    def restrictions(self, regions: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, ...]:
        """For every entry of each region: which item it is from, itself, and its part on `axes`."""
        check_links(self.poset.entries[regions].sum())
        shapes, shape_of = self.poset.shapes
        columns = [np.zeros((3, 0), np.int32)]
        for number in np.unique(shape_of[regions]):
            shape, items = shapes[number], np.flatnonzero(shape_of[regions] == number)
            kept = axes[items, None] >> np.arange(len(shape)) & 1
            parts = sub_entries(shape, kept * c_strides(np.where(kept, shape, 1)))
            grid = np.broadcast_arrays(items[:, None], np.arange(parts.shape[1]), parts)
            columns.append(np.stack(grid, dtype=np.int32).reshape(3, -1))
        return tuple(np.concatenate(columns, axis=1))

    def operators(self) -> Operators:
        blocks, targets = [], [np.zeros(0, np.int32)]
        for number, group in enumerate(self.groups):
            pairs = np.flatnonzero(self.block[self.poset.pairs.outer] == number)
            build = self._flat_block if group.slots is None else self._dense_block
            block, source = build(group, pairs)
            blocks.append(block)
            targets.append(source.ravel())
        target, inner = np.concatenate(targets), self.sizes[self.levels < TOP]
        inflows = (
            sums_by_target(target - int(start), int(size))
            for start, size in zip(offsets(inner), inner, strict=True)
        )
        return Operators(tuple(blocks), tuple(inflows), int((self.levels == LEAF).sum()))

    def _dense_block(self, group: Group, pairs: np.ndarray) -> tuple[Block, np.ndarray]:
        shapes, shape_of = self.poset.shapes
        states, slots = shapes[shape_of[group.regions[0]]], group.slots or ()
        outer, inner, axes = self.poset.pairs.where(pairs)
        lengths = np.array([math.prod(kept_shape(states, slot)) for slot in slots], int)
        padding = self.sizes[self.levels < TOP].sum()
        source = np.full((lengths.sum(), len(group.regions)), padding, np.int32)
        for slot, first, length in zip(slots, offsets(lengths), lengths, strict=True):
            here = axes == slot
            places = self.joined_places(inner[here], np.arange(length)[:, None])
            source[first : first + length, self.position[outer[here]]] = places
        present = None if (source < padding).all() else jax.device_put(source < padding)
        counting = indices(self.poset.counting[group.regions])
        return DenseBlock(counting, indices(source), present, states, slots), source

    def _flat_block(self, group: Group, pairs: np.ndarray) -> tuple[Block, np.ndarray]:
        entries = self.poset.entries
        outer, inner, axes = self.poset.pairs.where(pairs)
        link_slot, link_entry, link_part = self.restrictions(outer, axes)
        slot, slot_entry = ragged(entries[inner])
        source = self.joined_places(inner[slot], slot_entry)
        block = FlatBlock(
            counting=indices(self.poset.counting[group.regions]),
            source=indices(source),
            region_of_entry=Segments(ragged(entries[group.regions])[0], len(group.regions)),
            region_of_slot_entry=indices(self.position[outer][slot]),
            slot_of_slot_entry=Segments(slot, len(pairs)),
            entry_of_link=indices(self.start[outer][link_slot] + link_entry),
            slot_entry_of_link=Segments(offsets(entries[inner])[link_slot] + link_part, len(slot)),
            mobius_terms=self._mobius_terms(pairs),
        )
        return block, source

    def _mobius_terms(self, pairs: np.ndarray) -> tuple[jax.Array, jax.Array, jax.Array]:
        """One term for each entry of b, for each chain a ⊃ b ⊃ e with μ(b, e) ≠ 0."""
        poset = self.poset
        outer, inner, _ = poset.pairs.where(pairs)
        starts = offsets(poset.entries[inner])
        numbers = poset.matrix(np.where(poset.mobius != 0, np.arange(len(poset.mobius)) + 1, 0))
        numbers.eliminate_zeros()
        sets.check_pairs(sets.sizes(numbers)[inner].sum())
        chains = numbers[inner].tocoo()
        slot, lower = chains.row, chains.data - 1
        start_of_pair = np.zeros(len(poset.mobius), int)
        start_of_pair[pairs] = starts
        read_start = sets.lookup(poset.matrix(start_of_pair), outer[slot], chains.col)
        chain, entry, part = self.restrictions(inner[slot], poset.pairs.axes[lower])
        return (
            indices(starts[slot][chain] + entry),
            indices(read_start[chain] + part),
            indices(poset.mobius[lower][chain]),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.poset == other.poset

    def __hash__(self) -> int:
        return hash(self.poset)


def c_strides(shapes: Int[np.ndarray, "item axis"]) -> Int[np.ndarray, "item axis"]:
    return np.cumprod(shapes[:, ::-1], axis=1)[:, ::-1] // shapes


def sub_entries(shape: tuple[int, ...], strides: np.ndarray) -> Int[np.ndarray, "item entry"]:
    """For each row of strides, the sum of stride times index at every entry of a table."""
    places = np.zeros((len(strides), 1), np.int32)
    for size, stride in zip(shape, strides.T.astype(np.int32), strict=True):
        steps = stride[:, None, None] * np.arange(size, dtype=np.int32)
        places = (places[:, :, None] + steps).reshape(len(strides), -1)
    return places


def check_links(count: int) -> None:
    if count > MAX_LINKS:
        raise ValueError(
            f"these regions need an index of {count} entries; the limit is {MAX_LINKS}."
            " Choose fewer or smaller clusters"
        )


def _groups(poset: Poset) -> Iterator[Group]:
    """Dense blocks for the shapes with the most work, and flat ones for all the other regions."""
    shapes, shape_of = poset.shapes
    outer, inner, axes = poset.pairs
    subregions = np.bincount(outer, minlength=len(poset))
    is_inner = np.bincount(inner, minlength=len(poset)) > 0
    level = np.where(subregions == 0, LEAF, np.where(is_inner, MIDDLE, TOP))
    kind = 3 * shape_of + level
    work = np.bincount(kind, poset.entries * (1.0 + subregions))
    flat, reductions = np.ones(len(poset), bool), 0
    for chosen in np.argsort(-work, kind="stable")[:8]:
        regions = np.flatnonzero(kind == chosen)
        level_work = work[chosen % 3 :: 3].sum()
        wanted = min(level_work, max(DENSE_WORK, DENSE_SHARE * level_work))
        if len(regions) < DENSE_REGIONS or work[chosen] < wanted:
            continue
        used = axes[kind[outer] == chosen]
        slots = tuple(np.unique(used).tolist())
        if len(slots) > DENSE_REDUCTIONS or 3 * len(used) < len(slots) * len(regions):
            continue
        cost = 2 + len(reduction_plan(shapes[chosen // 3], slots))
        if reductions + cost <= DENSE_REDUCTIONS:
            reductions += cost
            flat[regions] = False
            yield Group(chosen % 3, regions, slots)
    for each in (LEAF, MIDDLE, TOP):
        if (regions := np.flatnonzero(flat & (level == each))).size:
            yield Group(each, regions, None)
