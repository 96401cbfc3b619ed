"""Where each region's table lives: the split into blocks, and their index tables."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Int

from jaxpot.regions.blocks import Block, DenseBlock, FlatBlock, kept_shape, reduction_plan
from jaxpot.regions.counting import CountingNumbers
from jaxpot.regions.indexing import PaddedSum, ScatteredSum, Segments, indices, sums_by_target
from jaxpot.regions.links import FlatSlots, check_links
from jaxpot.regions.operators import Operators
from jaxpot.regions.poset import Poset
from jaxpot.regions.sets import offsets, ragged

# Dense blocks run several times faster than flat ones, but each adds code to compile. Together they
# may have this many reductions, and each needs enough regions to fill a vector register.
DENSE_REDUCTIONS = 48
DENSE_REGIONS = 8
# With this much work in a sweep, running outweighs compiling, and four times as many are allowed.
LARGE_GRAPH_WORK = 2**25
# A dense block is worth its code only with this much work, and this share of its level's.
DENSE_WORK, DENSE_SHARE = 2**13, 0.02

# The levels: a region has none inside it, or lies between two others, or lies inside none.
LEAF, MIDDLE, TOP = range(3)


class BlockPlan(NamedTuple):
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
        self.plans = sorted(_block_plans(poset), key=lambda plan: plan.level)
        self.block, self.position, self.start, self.stride = np.zeros((4, len(poset)), np.int32)
        for number, (_, regions, slots) in enumerate(self.plans):
            self.block[regions], self.position[regions] = number, np.arange(len(regions))
            flat = slots is None
            self.start[regions] = (
                offsets(poset.entries[regions]) if flat else np.arange(len(regions))
            )
            self.stride[regions] = 1 if flat else len(regions)
        self.sizes = np.array([poset.entries[plan.regions].sum() for plan in self.plans], int)
        self.levels = np.array([plan.level for plan in self.plans], int)

    @functools.cached_property
    def components(self) -> tuple[tuple[np.ndarray, ...], np.ndarray] | None:
        """Each block's `poset.components`, and their sizes. `None` unless several have loops."""
        if np.count_nonzero(self.poset.loops_by_component) < 2:
            return None
        numbers = self.poset.components
        return tuple(numbers[plan.regions] for plan in self.plans), np.bincount(numbers)

    def places(self, regions: np.ndarray, entries: np.ndarray | int) -> np.ndarray:
        """Where these entries of these regions are, in the flattened tables of their blocks."""
        return self.start[regions] + entries * self.stride[regions]

    def joined_places(self, regions: np.ndarray, entries: np.ndarray | int) -> np.ndarray:
        """Where these entries of these regions are, when the tables of all blocks are joined."""
        return offsets(self.sizes).astype(np.int32)[self.block[regions]] + self.places(
            regions, entries
        )

    def by_shape(self) -> Iterator[tuple[Int[np.ndarray, "region arity"], np.ndarray]]:
        """For each table shape, its regions' variables, and their tables as joined places."""
        shapes, shape_of = self.poset.shapes
        for number, shape in enumerate(shapes):
            regions = np.flatnonzero(shape_of == number)
            variables = self.poset.variable_of_rank[self.poset.regions[regions].indices]
            places = self.joined_places(regions[:, None], np.arange(math.prod(shape)))
            yield variables.reshape(len(regions), -1), places.reshape(-1, *shape)

    def operators(self) -> Operators:
        blocks, sources, block_of_pair = [], [], self.block[self.poset.pairs.outer]
        for number, plan in enumerate(self.plans):
            pairs = block_of_pair == number
            build = self._flat_block if plan.slots is None else self._dense_block
            block, source = build(plan, pairs)
            blocks.append(block)
            sources.append(source)
        inner, leaves = blocks[: (self.levels < TOP).sum()], int((self.levels == LEAF).sum())
        inflows, by_region = _inflows(inner, sources)
        return Operators(tuple(blocks), inflows, leaves, odds=_odds(blocks, sources, by_region))

    def _counting(self, plan: BlockPlan) -> CountingNumbers:
        return CountingNumbers.of(self.poset.counting[plan.regions], self.poset.reweighted)

    def _dense_block(self, plan: BlockPlan, pairs: np.ndarray) -> tuple[Block, np.ndarray]:
        shapes, shape_of = self.poset.shapes
        states, slots = shapes[shape_of[plan.regions[0]]], plan.slots or ()
        outer, inner, axes = self.poset.pairs
        lengths = np.array([math.prod(kept_shape(states, slot)) for slot in slots], int)
        check_links(lengths.sum() * len(plan.regions))
        padding = self.sizes[self.levels < TOP].sum()
        source = np.empty((lengths.sum(), len(plan.regions)), np.int32)
        for slot, first, length in zip(slots, offsets(lengths), lengths, strict=True):
            here = np.flatnonzero(pairs & (axes == slot))
            below, position = inner[here], self.position[outer[here]]
            rows, steps = source[first : first + length], np.zeros(len(plan.regions), np.int32)
            rows[0] = padding
            rows[0, position], steps[position] = self.joined_places(below, 0), self.stride[below]
            for earlier, row in itertools.pairwise(rows):
                np.add(earlier, steps, out=row)
        present = None if source.max(initial=-1) < padding else jax.device_put(source < padding)
        return DenseBlock(self._counting(plan), indices(source), present, states, slots), source

    def _flat_block(self, plan: BlockPlan, pairs: np.ndarray) -> tuple[Block, np.ndarray]:
        check_links(self.poset.entries[plan.regions].sum())
        slots = FlatSlots(self.poset, np.flatnonzero(pairs))
        stages, mobius_terms = slots.stages(self.start), slots.mobius_terms()
        slot, slot_entry = ragged(slots.lengths)
        source = self.joined_places(slots.inner[slot], slot_entry)
        block = FlatBlock(
            counting=self._counting(plan),
            source=indices(source),
            region_of_entry=Segments(
                ragged(self.poset.entries[plan.regions])[0], len(plan.regions)
            ),
            region_of_slot_entry=indices(self.position[slots.outer][slot]),
            slot_of_slot_entry=Segments(slot, len(slots.lengths)),
            stages=stages,
            mobius_terms=mobius_terms,
        )
        return block, source

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.poset == other.poset

    def __hash__(self) -> int:
        return hash(self.poset)


Sum = PaddedSum | ScatteredSum


def _inflows(
    inner: Sequence[Block], sources: list[np.ndarray]
) -> tuple[tuple[Sum, ...], list[Sum]]:
    """For each inner block, the sums over the slot entries that read each of its entries.

    The second result has those sums for the first entry of each region alone.
    """
    sizes = np.array([source.size for source in sources], np.int32)
    starts = offsets(sizes).astype(np.int32)
    # The distance from one entry of a slot to the next.
    strides = np.array([source.shape[-1] if source.ndim > 1 else 1 for source in sources], np.int32)

    def readers(first: int, count: int) -> Sum:
        places = [np.flatnonzero((first <= part) & (part < first + count)) for part in sources]
        targets = [part.take(some) - first for part, some in zip(sources, places, strict=True)]
        joined = np.concatenate(list(map(np.add, places, starts)), dtype=np.int32)
        return sums_by_target(joined, np.concatenate(targets), count, int(sizes.sum()))

    def every_entry(block: Block, first: int, by_region: Sum) -> Sum:
        size, regions = math.prod(block.shape), block.shape[-1]
        if size == regions:
            return by_region
        if not isinstance(by_region, PaddedSum):
            return readers(first, size)
        # In a dense block, every entry of a region is read by the slots that read its first.
        rows = np.asarray(by_region.places)
        steps = np.zeros_like(rows)
        for start, stride in zip(starts, strides, strict=True):
            steps[rows >= start] = stride
        places = np.arange(size // regions, dtype=np.int32)[:, None] * steps[:, None]
        places += rows[:, None]
        return PaddedSum(indices(places.reshape(len(rows), size)))

    firsts = offsets(np.array([math.prod(block.shape) for block in inner], int)).tolist()
    by_region = [
        readers(first, block.shape[-1]) for block, first in zip(inner, firsts, strict=True)
    ]
    return tuple(map(every_entry, inner, firsts, by_region)), by_region


def _odds(blocks: list[Block], sources: list[np.ndarray], by_region: list[Sum]) -> Operators | None:
    """The graph with the first state of each variable alone, if it is a binary factor graph."""
    dense = [block for block in blocks if isinstance(block, DenseBlock)]
    if len(dense) < max(2, len(blocks)) or (dense[0].states, dense[0].slots) != ((2,), ()):
        return None
    if not all(
        set(block.states) == {2} and block.holds_factors and not block.is_padded
        for block in dense[1:]
    ):
        return None
    first_states = tuple(
        dataclasses.replace(block, source=indices(source[::2]), states=(1,) * len(block.states))
        for block, source in zip(dense, sources, strict=True)
    )
    # Where the first entry of each slot goes, once the second entries are left out.
    is_first = [np.repeat(np.arange(len(part)) % 2 == 0, part.shape[-1]) for part in sources]
    renumbered = np.append(np.cumsum(np.concatenate(is_first), dtype=np.int32) - 1, np.int32(-1))
    places = indices(renumbered[np.asarray(by_region[0].places)])
    return Operators(
        first_states, (eqx.tree_at(lambda sums: sums.places, by_region[0], places),), 1
    )


def _block_plans(poset: Poset) -> Iterator[BlockPlan]:
    """Dense blocks for the shapes with the most work, and flat ones for all the other regions."""
    shapes, shape_of = poset.shapes
    outer, inner, axes = poset.pairs
    subregions = np.bincount(outer, minlength=len(poset))
    is_inner = np.bincount(inner, minlength=len(poset)) > 0
    level = np.where(subregions == 0, LEAF, np.where(is_inner, MIDDLE, TOP))
    kind = 3 * shape_of + level
    work = np.bincount(kind, poset.entries * (1.0 + subregions))
    flat, reductions = np.ones(len(poset), bool), 0
    allowed = DENSE_REDUCTIONS * (4 if work.sum() > LARGE_GRAPH_WORK else 1)
    for chosen in np.argsort(-work, kind="stable")[:8]:
        regions = np.flatnonzero(kind == chosen)
        level_work = work[chosen % 3 :: 3].sum()
        wanted = min(level_work, max(DENSE_WORK, DENSE_SHARE * level_work))
        if len(regions) < DENSE_REGIONS or work[chosen] < wanted:
            continue
        used = np.sort(axes[(kind == chosen)[outer]])  # Several times faster than `np.unique`.
        slots = tuple(used[np.flatnonzero(np.diff(used, prepend=0))].tolist())
        if len(slots) > allowed or 3 * len(used) < len(slots) * len(regions):
            continue
        shape = shapes[chosen // 3]
        cost = (2 + len(reduction_plan(shape, slots))) * max(1, len(shape) / 4)
        if reductions + cost <= allowed:
            reductions += cost
            flat[regions] = False
            yield BlockPlan(chosen % 3, regions, slots)
    for each in (LEAF, MIDDLE, TOP):
        if (regions := np.flatnonzero(flat & (level == each))).size:
            yield BlockPlan(each, regions, None)
