"""Index tables that join each entry of a table to its restriction on fewer variables."""

import numpy as np
from jaxtyping import Array, Int

from jaxpot.regions import sets
from jaxpot.regions.blocks import ReductionStage
from jaxpot.regions.indexing import Segments, indices
from jaxpot.regions.poset import Poset

MAX_LINKS = 2**28
# More stages save links, but each adds code. Below this many links, one is best.
STAGES, STAGED_LINKS = 3, 2**17


class FlatSlots:
    """The slots of a flat block, ordered by stage, and the chains a ⊃ b ⊃ e among them.

    Attributes:
        outer, inner, axes: the pair of each slot.
        high, low, step: for each chain, the slots (a, b) and (a, e), and the poset's pair (b, e).
    """

    def __init__(self, poset: Poset, pairs: Int[np.ndarray, " slot"]) -> None:
        self.poset = poset
        outer, inner, _ = poset.pairs.where(pairs)
        # Counted from 1, since a sparse matrix drops zeros.
        numbers = poset.matrix(np.arange(len(poset.pairs.outer)) + 1)
        sets.check_pairs(sets.sizes(numbers)[inner].sum())
        chains = numbers[inner].tocoo()
        slot_of_pair = np.zeros(len(poset.pairs.outer), int)
        slot_of_pair[pairs] = np.arange(len(pairs))
        high, self.step = chains.row, chains.data - 1
        low = slot_of_pair[sets.lookup(numbers, outer[high], chains.col) - 1]
        stage = np.zeros(len(pairs), int)
        for number in range(1, STAGES if poset.entries[outer].sum() > STAGED_LINKS else 1):
            stage[low[stage[high] == number - 1]] = number
        order = np.argsort(stage, kind="stable")
        place = np.argsort(order)
        self.stage, self.high, self.low = stage[order], place[high], place[low]
        self.outer, self.inner, self.axes = poset.pairs.where(pairs[order])
        self.lengths = poset.entries[self.inner]
        self.starts = sets.offsets(self.lengths)

    def stages(self, table_starts: Int[np.ndarray, " region"]) -> tuple[ReductionStage, ...]:
        parents, axes, parent_starts = self.outer.copy(), self.axes.copy(), table_starts[self.outer]
        # Each later slot is reduced from the smallest slot above it in an earlier stage.
        usable = np.flatnonzero(self.stage[self.high] < self.stage[self.low])
        usable = usable[np.argsort(self.lengths[self.high[usable]], kind="stable")]
        later, first = np.unique(self.low[usable], return_index=True)
        high, step = self.high[usable[first]], self.step[usable[first]]
        parents[later], parent_starts[later] = self.inner[high], self.starts[high]
        axes[later] = self.poset.pairs.axes[step]
        stages = []
        for number in np.unique(self.stage):
            here = np.flatnonzero(self.stage == number)
            slot, entry, part = restrictions(self.poset, parents[here], axes[here])
            lengths = self.lengths[here]
            targets = Segments(sets.offsets(lengths)[slot] + part, int(lengths.sum()))
            stages.append(ReductionStage(indices(parent_starts[here][slot] + entry), targets))
        return tuple(stages)

    def mobius_terms(self) -> tuple[Array, Array, Array]:
        """One term for each entry of b, for each chain with μ(b, e) ≠ 0."""
        counts = self.poset.mobius[self.step] != 0
        high, low, step = self.high[counts], self.low[counts], self.step[counts]
        chain, entry, part = restrictions(self.poset, self.inner[high], self.poset.pairs.axes[step])
        written, read = self.starts[high][chain] + entry, self.starts[low][chain] + part
        return indices(written), indices(read), indices(self.poset.mobius[step][chain])


def restrictions(poset: Poset, regions: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, ...]:
    """For every entry of these regions: its region's number, itself, and its part on `axes`."""
    check_links(poset.entries[regions].sum())
    shapes, shape_of = poset.shapes
    columns: list[np.ndarray] = [np.zeros((3, 0), np.int32)]
    for number in np.unique(shape_of[regions]):
        shape, items = shapes[number], np.flatnonzero(shape_of[regions] == number)
        kept = axes[items, None] >> np.arange(len(shape)) & 1
        parts = sub_entries(shape, kept * c_strides(np.where(kept, shape, 1)))
        grid = np.broadcast_arrays(items[:, None], np.arange(parts.shape[1]), parts)
        columns.append(np.stack(grid, dtype=np.int32).reshape(3, -1))
    return tuple(np.concatenate(columns, axis=1))


def c_strides(shapes: Int[np.ndarray, "item axis"]) -> Int[np.ndarray, "item axis"]:
    return np.cumprod(shapes[:, ::-1], axis=1)[:, ::-1] // shapes


def sub_entries(shape: tuple[int, ...], strides: np.ndarray) -> Int[np.ndarray, "item entry"]:
    """For each row of strides, the sum of stride times index at every entry of a table."""
    places = np.zeros((len(strides), 1), np.int32)
    for size, stride in zip(shape, strides.T.astype(np.int32), strict=True):
        steps = stride[:, None, None] * np.arange(size, dtype=np.int32)
        places = (places[:, :, None] + steps).reshape(len(strides), -1)
    return places


class TooLargeError(ValueError):
    """Regions whose tables or index tables would pass a limit."""


def check_links(count: int) -> None:
    if count > MAX_LINKS:
        raise TooLargeError(
            f"these regions need an index of {count} entries; the limit is {MAX_LINKS}"
        )
