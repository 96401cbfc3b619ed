"""Index tables that sum the slots into the regions that they are for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxpot.regions.indexing import PaddedSum, ScatteredSum, strided_places, sums_by_target
from jaxpot.regions.sets import offsets, ragged

Sum = PaddedSum | ScatteredSum


class SlotIndex(NamedTuple):
    """Where the slots of one block are, in its flattened array of `size` entries.

    Attributes:
        inner: the region b of each slot.
        first: the place of its first entry.
        stride: the distance from one entry of a slot to the next.
    """

    inner: Int[np.ndarray, " slot"]
    first: Int[np.ndarray, " slot"]
    stride: int
    size: int

    def first_states(self) -> "SlotIndex":
        """The index once the second entries are left out, if every slot has two."""
        row, region = np.divmod(self.first, np.int32(self.stride))
        return self._replace(first=row // 2 * self.stride + region, size=self.size // 2)


class Targets(NamedTuple):
    """The regions of one inner block.

    Attributes:
        position: that of every region in the block, or -1 if it is in another.
        entries: the size of each table in the block; one number if the block is dense.
    """

    position: Int[np.ndarray, " region"]
    regions: int
    entries: Int[np.ndarray, " position"] | int


def inflow(slots: Sequence[SlotIndex], targets: Targets) -> Sum:
    """For each entry of the targets' tables, the sum of the joined slots' entries for it."""
    sizes = np.array([index.size for index in slots], np.int32)
    starts, length = offsets(sizes).astype(np.int32), int(sizes.sum())
    strides = np.array([index.stride for index in slots], np.int32)
    positions = [targets.position[index.inner] for index in slots]
    firsts = (
        start + index.first[position >= 0]
        for start, index, position in zip(starts, slots, positions, strict=True)
    )
    first, position = np.concatenate(list(firsts)), np.concatenate(positions)
    position = position[position >= 0]

    def steps(places: np.ndarray) -> np.ndarray:
        found = np.zeros_like(places)
        for start, stride in zip(starts, strides, strict=True):
            found[places >= start] = stride
        return found

    if isinstance(targets.entries, int):
        by_region = sums_by_target(first, position, targets.regions, length)
        if targets.entries == 1:
            return by_region
        if isinstance(by_region, PaddedSum):
            # Every entry of a region is read by the slots that read its first.
            rows = np.asarray(by_region.places)
            places = strided_places(rows, steps(rows), targets.entries, (len(rows), -1))
            return PaddedSum(places, by_region.is_padded)
        entry = np.arange(targets.entries, dtype=np.int32)[:, None]
        places, written = first + entry * steps(first), position + entry * targets.regions
        return sums_by_target(places.ravel(), written.ravel(), entry.size * targets.regions, length)
    slot, entry = ragged(targets.entries[position])
    places = first[slot] + entry * steps(first)[slot]
    written = offsets(targets.entries)[position[slot]] + entry
    return sums_by_target(places, written, int(targets.entries.sum()), length)
