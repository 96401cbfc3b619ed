"""Which regions share a block, and of which kind it is."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxpot.regions.blocks import reduction_plan
from jaxpot.regions.links import TooLargeError
from jaxpot.regions.poset import Poset

MAX_ENTRIES = 2**31 - 1
# Dense blocks run several times faster than flat ones, but each adds code to compile. Together they
# may have this many reductions, and each needs enough regions to fill a vector register.
DENSE_REDUCTIONS = 48
DENSE_REGIONS = 8
# With this much work in a sweep, running outweighs compiling, and four times as many are allowed.
LARGE_GRAPH_WORK = 2**25
# A dense block is worth its code only with this much work, and this share of its level's.
DENSE_WORK, DENSE_SHARE = 2**13, 0.02
# Factors with tables of this size, and this much work, are dense however few they are, since a flat
# block's index would be many times their tables.
HUGE_TABLE, HUGE_WORK = 2**14, 2**22
# A graph's index tables are built at once if they are this small, or this many times its messages.
SMALL_INDEX, INDEX_PER_MESSAGE = 2**20, 32

# The levels: a region has none inside it, or lies between two others, or lies inside none.
LEAF, MIDDLE, TOP = range(3)

# For each block of structured factors, the groups of scopes that are in it.
StructuredGroups = tuple[tuple[int, ...], ...]


class BlockPlan(NamedTuple):
    """The regions of one block.

    Attributes:
        slots: those of a dense block, and `None` for any other.
        groups: those of a block of structured factors, and empty for any other.
    """

    level: int
    regions: Int[np.ndarray, " region"]
    slots: tuple[int, ...] | None = None
    groups: tuple[int, ...] = ()


def block_plans(poset: Poset, structured: StructuredGroups) -> list[BlockPlan]:
    """By level, with the structured factors last."""
    last = [
        BlockPlan(TOP, np.concatenate([poset.own_regions[group] for group in groups]), None, groups)
        for groups in structured
    ]
    has_table = np.ones(len(poset), bool)
    for plan in last:
        has_table[plan.regions] = False
    if (entries := poset.entries.sum(where=has_table)) > MAX_ENTRIES:
        raise TooLargeError(f"the tables need {entries} entries; the limit is {MAX_ENTRIES}")
    return [*sorted(_table_plans(poset, has_table), key=lambda plan: plan.level), *last]


def has_costly_tables(poset: Poset) -> bool:
    """Whether to index a factor graph's tables would take far more memory than its messages."""
    if poset.closed:
        return False

    def index_size(count: int, states: Sequence[int]) -> int:
        size = math.prod(states) * len(states)
        is_dense = len(states) <= 3 and count >= DENSE_REGIONS
        return 0 if is_dense or size <= INDEX_PER_MESSAGE * sum(states) else count * size

    sizes = (index_size(count, states) for count, *states in poset.structure.table_shapes)
    return sum(sizes) > SMALL_INDEX or poset.entries.sum() > MAX_ENTRIES


def _table_plans(poset: Poset, has_table: np.ndarray) -> Iterator[BlockPlan]:
    """Dense blocks for the shapes with the most work, and flat ones for all the other regions."""
    shapes, shape_of = poset.shapes
    outer, inner, axes = poset.pairs
    subregions = np.bincount(outer, minlength=len(poset))
    is_inner = np.bincount(inner, minlength=len(poset)) > 0
    level = np.where(subregions == 0, LEAF, np.where(is_inner, MIDDLE, TOP))
    kind = 3 * shape_of + level
    work = np.bincount(kind, has_table * poset.entries * (1.0 + subregions))
    flat, reductions = has_table.copy(), 0
    allowed = DENSE_REDUCTIONS * (4 if work.sum() > LARGE_GRAPH_WORK else 1)
    for chosen in np.argsort(-work, kind="stable")[:8]:
        is_chosen, shape = (kind == chosen) & has_table, shapes[chosen // 3]
        regions, level_work = np.flatnonzero(is_chosen), work[chosen % 3 :: 3].sum()
        is_huge = not poset.closed and math.prod(shape) >= HUGE_TABLE and work[chosen] >= HUGE_WORK
        wanted = min(level_work, max(DENSE_WORK, DENSE_SHARE * level_work))
        if not is_huge and (len(regions) < DENSE_REGIONS or work[chosen] < wanted):
            continue
        used = np.sort(axes[is_chosen[outer]])  # Several times faster than `np.unique`.
        slots = tuple(used[np.flatnonzero(np.diff(used, prepend=0))].tolist())
        if len(slots) > allowed or 3 * len(used) < len(slots) * len(regions):
            continue
        cost = 0 if is_huge else (2 + len(reduction_plan(shape, slots))) * max(1, len(shape) / 4)
        if reductions + cost <= allowed:
            reductions += cost
            flat[regions] = False
            yield BlockPlan(chosen % 3, regions, slots)
    for each in (LEAF, MIDDLE, TOP):
        if (regions := np.flatnonzero(flat & (level == each))).size:
            yield BlockPlan(each, regions)
