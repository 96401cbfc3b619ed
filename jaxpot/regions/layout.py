"""Where each region's table lives: the split into blocks, and their index tables."""

import dataclasses
import functools
import itertools
import math

import jax
import numpy as np

from jaxpot.regions.block_plans import LEAF, TOP, BlockPlan, StructuredGroups, block_plans
from jaxpot.regions.blocks import Block, DenseBlock, FlatBlock, kept_shape
from jaxpot.regions.counting import CountingNumbers
from jaxpot.regions.indexing import Segments, indices, strided_places
from jaxpot.regions.inflows import SlotIndex, Targets, inflow
from jaxpot.regions.links import FlatSlots, check_links
from jaxpot.regions.operators import Operators
from jaxpot.regions.poset import Poset
from jaxpot.regions.sets import offsets, ragged
from jaxpot.regions.structured_block import StructuredBlock


class Layout:
    """The blocks of a poset, on the host.

    Entry x of region a is at `start[a] + x * stride[a]` in the flattened tables of `block[a]`, and
    a is that block's region number `position[a]`.
    """

    def __init__(self, poset: Poset, structured: StructuredGroups = ()) -> None:
        self.poset, self.structured, self.plans = poset, structured, block_plans(poset, structured)
        self.block, self.position, self.start, self.stride = np.zeros((4, len(poset)), np.int32)
        self.sizes = np.zeros(len(self.plans), int)
        for number, (_, regions, slots, groups) in enumerate(self.plans):
            self.block[regions], self.position[regions] = number, np.arange(len(regions))
            entries = np.ones_like(regions) if groups else poset.entries[regions]
            self.start[regions] = offsets(entries) if slots is None else np.arange(len(regions))
            self.stride[regions] = 1 if slots is None else len(regions)
            self.sizes[number] = entries.sum()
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

    def operators(self) -> Operators:
        blocks, slots, block_of_pair = [], [], self.block[self.poset.pairs.outer]
        for number, plan in enumerate(self.plans):
            build = self._flat_block if plan.slots is None else self._dense_block
            block, index = (
                self._structured_block(plan)
                if plan.groups
                else build(plan, block_of_pair == number)
            )
            blocks.append(block)
            slots.append(index)
        inner, leaves = int((self.levels < TOP).sum()), int((self.levels == LEAF).sum())
        targets = list(map(self._targets, range(inner)))
        inflows = tuple(inflow(slots, each) for each in targets)
        return Operators(tuple(blocks), inflows, leaves, odds=_odds(blocks, slots, targets))

    def _targets(self, block: int) -> Targets:
        _, regions, slots, _ = self.plans[block]
        entries = (
            self.poset.entries[regions] if slots is None else int(self.poset.entries[regions[0]])
        )
        return Targets(np.where(self.block == block, self.position, -1), len(regions), entries)

    @property
    def _padding(self) -> int:
        """The place just past the joined tables of the inner regions."""
        return int(self.sizes[self.levels < TOP].sum())

    def _counting(self, plan: BlockPlan) -> CountingNumbers:
        return CountingNumbers.of(self.poset.counting[plan.regions], self.poset.reweighted)

    def _dense_block(self, plan: BlockPlan, pairs: np.ndarray) -> tuple[Block, SlotIndex]:
        shapes, shape_of = self.poset.shapes
        states, slots = shapes[shape_of[plan.regions[0]]], plan.slots or ()
        outer, inner, axes = self.poset.pairs
        lengths = np.array([math.prod(kept_shape(states, slot)) for slot in slots], int)
        check_links(lengths.sum() * len(plan.regions))
        count, padding = len(plan.regions), self._padding
        source, belows, firsts = np.empty((lengths.sum(), count), np.int32), [], []
        for slot, first, length in zip(slots, offsets(lengths).tolist(), lengths, strict=True):
            here = np.flatnonzero(pairs & (axes == slot))
            below, position = inner[here], self.position[outer[here]]
            rows, steps = source[first : first + length], np.zeros(count, np.int32)
            rows[0] = padding
            rows[0, position], steps[position] = self.joined_places(below, 0), self.stride[below]
            for earlier, row in itertools.pairwise(rows):
                np.add(earlier, steps, out=row)
            belows.append(below)
            firsts.append(first * count + position)
        present = None if source.max(initial=-1) < padding else jax.device_put(source < padding)
        block = DenseBlock(self._counting(plan), indices(source), present, states, slots)
        joined = (np.concatenate([np.zeros(0, np.int32), *parts]) for parts in (belows, firsts))
        return block, SlotIndex(next(joined), next(joined), count, source.size)

    def _structured_block(self, plan: BlockPlan) -> tuple[Block, SlotIndex]:
        structure, count = self.poset.structure, len(plan.regions)
        shapes = [structure.table_shapes[group][1:] for group in plan.groups]
        arity, most = max(map(len, shapes)), max(map(max, shapes))
        check_links(arity * most * count)
        scopes = (structure.scopes[group].T.astype(np.int32) for group in plan.groups)
        variables = np.hstack(
            [np.pad(each, [(arity - len(each), 0), (0, 0)], constant_values=-1) for each in scopes]
        )
        # The single variables are the last regions.
        below = len(self.poset) - structure.variables + np.maximum(variables, 0)
        first, step = self.joined_places(below, 0), self.stride[below]
        states = np.where(variables < 0, 0, structure.states[variables])
        places, present = strided_places(first, step, most, (arity * most, count)), None
        if states.min() < most:
            entries = np.arange(most, dtype=np.int32)[:, None]
            is_real = (entries < states[:, None]).reshape(-1, count)
            source = (first[:, None] + entries * step[:, None]).reshape(-1, count)
            places = indices(np.where(is_real, source, self._padding))
            present = jax.device_put(is_real)
        fields = self._counting(plan), places, present, None, tuple(states.max(axis=1).tolist())
        block = StructuredBlock(*fields)  # pyright: ignore[reportCallIssue]
        axis, factor = np.nonzero(states)
        starts = (axis * most * count + factor).astype(np.int32)
        return block, SlotIndex(below[axis, factor], starts, count, arity * most * count)

    def _flat_block(self, plan: BlockPlan, pairs: np.ndarray) -> tuple[Block, SlotIndex]:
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
        return block, SlotIndex(slots.inner, slots.starts.astype(np.int32), 1, len(source))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and (self.poset, self.structured) == (
            other.poset,
            other.structured,
        )

    def __hash__(self) -> int:
        return hash(self.poset)


def _odds(blocks: list[Block], slots: list[SlotIndex], targets: list[Targets]) -> Operators | None:
    """The graph with the first state of each variable alone, if it is a binary factor graph."""

    def first_states(block: Block) -> Block | None:
        if not isinstance(block, DenseBlock | StructuredBlock) or set(block.states) != {2}:
            return None
        source, ones = indices(np.asarray(block.source)[::2]), (1,) * len(block.states)
        if isinstance(block, StructuredBlock):
            present = (
                None if block.present is None else jax.device_put(np.asarray(block.present)[::2])
            )
            return dataclasses.replace(block, places=source, present=present, states=ones)
        fits = block.states == (2,) if block is blocks[0] else block.holds_factors
        return (
            dataclasses.replace(block, source=source, states=ones)
            if fits and not block.is_padded
            else None
        )

    if len(blocks) < 2 or len(targets) != 1:
        return None
    halved = tuple(itertools.takewhile(bool, map(first_states, blocks)))
    if len(halved) < len(blocks):
        return None
    sums = inflow([index.first_states() for index in slots], targets[0]._replace(entries=1))
    return Operators(halved, (sums,), 1)  # pyright: ignore[reportArgumentType]
