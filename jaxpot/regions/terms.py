"""Factors inside regions: energies go into the regions' tables, and marginals come back out."""

import dataclasses
import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.short_axes import move_axis
from jaxpot.regions import sets
from jaxpot.regions.indexing import Segments, add_at, indices, take
from jaxpot.regions.layout import Layout
from jaxpot.regions.links import c_strides, check_links, sub_entries
from jaxpot.regions.operators import Tables, join
from jaxpot.regions.structure import Structure

# Factors that sit alike in a dense block move as whole tables, if they fill the block or
# this many entries. The others move entry by entry, in one operation per block.
BULK_ENTRIES = 2**11
BULK_MOVES = 16
# With more groups than this, each of which would add code, the ones with no bulk move are packed.
UNPACKED_GROUPS = 8
# Structured factors are `listed` if each has so few entries, or their whole group has.
SMALL_TABLE, SMALL_GROUP = 2**8, 2**18


@final
class BulkMove(eqx.Module):
    """Factors of one group that sit on the same axes of regions of one dense block.

    An index of `None` stands for every factor of the group, or every region of the block, in order.
    """

    factors: Int[Array, " factor"] | None
    regions: Int[Array, " factor"] | None
    group: int = eqx.field(static=True)
    block: int = eqx.field(static=True)
    axes: tuple[int, ...] = eqx.field(static=True)

    def add_to(self, tables: Array, terms: Array) -> Array:
        # The table of variables is padded to the most states.
        terms = terms[tuple(slice(tables.shape[axis]) for axis in self.axes)]
        if self.factors is not None:
            terms = terms.at[..., self.factors].get(mode="promise_in_bounds")
        terms = terms.transpose(*np.argsort(self.axes), -1)
        terms = jnp.expand_dims(terms, sorted(set(range(tables.ndim - 1)) - set(self.axes)))
        if self.regions is None:
            return tables + terms
        return tables.at[..., self.regions].add(terms, mode="promise_in_bounds")


@final
class PackedGroups(eqx.Module):
    """Groups whose energies lie end to end in one vector, each as (factor, *states).

    Attributes:
        factors: the factor of each entry.
    """

    factors: Segments
    groups: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, structure: Structure, groups: Sequence[int]) -> None:
        shapes = [structure.table_shapes[group] for group in groups]
        lengths = np.repeat([math.prod(s[1:]) for s in shapes], [s[0] for s in shapes])
        self.factors, self.groups = Segments(sets.ragged(lengths)[0], len(lengths)), tuple(groups)


class Terms(eqx.Module):
    """The linear map that stores each factor in the smallest region that holds it.

    It reads a table (*states, factor) for each group in `unpacked`, then the vector of `pack`, if
    there is one. Last comes a table (most states, variable), through which evidence goes in and the
    variables' marginals come out. `shapes` lists them all. Structured factors are left out.
    """

    bulk: tuple[BulkMove, ...]
    # For each block: places in the joined `scattered_tables`, and where they are added.
    scattered: tuple[tuple[Int[Array, " term"], Int[Array, " term"]], ...]
    pack: PackedGroups | None
    unpacked: tuple[int, ...] = eqx.field(static=True)
    scattered_tables: tuple[int, ...] = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    # For each block of structured factors: its groups, and the shapes of their missing tables.
    structured: tuple[tuple[tuple[int, tuple[int, ...]], ...], ...] = eqx.field(static=True)
    # Whether each variable is a region of its own.
    has_every_variable: bool = eqx.field(static=True)

    def __init__(self, layout: Layout, packs: bool = True) -> None:
        structure = layout.poset.structure
        most, last = int(structure.states.max(initial=1)), len(structure.scopes)
        check_links(structure.variables * most)
        given = (*structure.table_shapes, (structure.variables, most))
        bulk, rest = _moves(layout)
        packed = sorted(set(rest) - {move.group for move in bulk} - {last})
        packed = packed if packs and len(packed) > UNPACKED_GROUPS else []
        self.unpacked = tuple(sorted(set(range(last)).difference(packed, *layout.structured)))
        self.pack = PackedGroups(structure, packed) if packed else None
        shapes = [(*given[group][1:], given[group][0]) for group in (*self.unpacked, last)]
        if self.pack is not None:
            shapes.insert(-1, (len(self.pack.factors.segment),))
        table_of = dict.fromkeys(packed, len(self.unpacked)) | {last: len(shapes) - 1}
        table_of |= {group: table for table, group in enumerate(self.unpacked)}
        scattered, offset = [[np.zeros((2, 0), np.int32)] for _ in layout.plans], 0
        for group in sorted(rest, key=lambda group: table_of[group]):
            strides = c_strides(np.array([given[group]]))[0]
            if group not in packed:
                strides = np.roll(c_strides(np.array([shapes[table_of[group]]]))[0], 1)
            for block, (read, written) in _scattered(layout, strides, *rest[group]):
                scattered[block].append(np.stack([offset + read, written]))
            offset += math.prod(given[group])
        self.shapes = tuple(shapes)
        self.structured = tuple(
            tuple((k, given[k]) for k in groups) for groups in layout.structured
        )
        self.has_every_variable = (
            int((sets.sizes(layout.poset.regions) == 1).sum()) == structure.variables
        )
        self.bulk = tuple(dataclasses.replace(move, group=table_of[move.group]) for move in bulk)
        self.scattered_tables = tuple(sorted({table_of[group] for group in rest}))
        joined = (np.concatenate(parts, axis=1) for parts in scattered)
        self.scattered = tuple((indices(read), indices(written)) for read, written in joined)

    @property
    def listed(self) -> list[int]:
        """The blocks of structured factors that a search for a joint state reads as tables."""
        return [
            block
            for block, ((_, (count, *states)), *others) in enumerate(self.structured)
            if not others and math.prod(states) <= max(SMALL_TABLE, SMALL_GROUP // count)
        ]

    @property
    def unlisted(self) -> list[int]:
        return sorted(set(range(len(self.structured))) - set(self.listed))

    def arrange(self, energies: Sequence[Array]) -> list[Array]:
        """Lay the model's groups out as `add_to` reads them, without the table of variables."""
        tables = [move_axis(energies[group], 0, -1) for group in self.unpacked]
        if self.pack is not None:
            tables.append(fusion_barrier(join([energies[group] for group in self.pack.groups])))
        return tables

    def as_groups(self, tables: Sequence[Array], like: Sequence[Array]) -> list[Array]:
        """The inverse of `arrange`. A group that it left out stays as in `like`."""
        groups = dict(
            zip(self.unpacked, (move_axis(table, -1, 0) for table in tables), strict=False)
        )
        if self.pack is not None:
            ends = np.cumsum([like[group].size for group in self.pack.groups])
            parts = zip(
                self.pack.groups, jnp.split(fusion_barrier(tables[-1]), ends[:-1]), strict=True
            )
            groups |= {group: part.reshape(like[group].shape) for group, part in parts}
        return [groups.get(group, given) for group, given in enumerate(like)]

    def add_to(self, tables: Tables, terms: Sequence[Array]) -> Tables:
        sums = list(tables)
        for move in self.bulk:
            sums[move.block] = move.add_to(sums[move.block], terms[move.group])
        if self.scattered_tables:
            joined = join([terms[table] for table in self.scattered_tables])
            for block, (read, written) in enumerate(self.scattered):
                if len(read):
                    added = add_at(sums[block].ravel(), written, take(joined, read))
                    sums[block] = added.reshape(sums[block].shape)
        return tuple(sums)

    def marginals(self, beliefs: Tables, like: Sequence[Array]) -> list[Array]:
        """The transpose of `add_to`: the marginal of each factor's region on that factor."""
        zeros = tuple(map(jnp.zeros_like, beliefs))
        # Otherwise, under `shard_map`, the transpose would sum over the devices.
        like = varying_like(beliefs, list(like))
        return jax.linear_transpose(lambda terms: self.add_to(zeros, terms), like)(beliefs)[0]


def _moves(layout: Layout) -> tuple[list[BulkMove], dict[int, tuple[np.ndarray, ...]]]:
    """Split the factors into bulk moves and the rest.

    The rest is by group: which factors are left, and the region and axes of all of the group's.
    """
    poset, structure = layout.poset, layout.poset.structure
    scopes = [*structure.scopes, np.arange(structure.variables)[:, None]]
    smallest, masks = poset.smallest_regions()
    dense = np.array([plan.slots is not None for plan in layout.plans], bool)
    bulk, rest, links = [], {}, 0
    starts = sets.offsets(np.array([len(scope) for scope in scopes]))
    for group, (scope, start) in enumerate(zip(scopes, starts, strict=True)):
        if scope.size == 0 or any(group in groups for groups in layout.structured):
            continue
        region = smallest[start : start + len(scope)]
        axes = _axes(masks[start : start + len(scope)], poset.rank[scope])
        left = np.ones(len(scope), bool)
        for factors in _placed_alike(layout.block[region], axes, dense[layout.block[region]]):
            is_large = poset.entries[region[factors]].sum() >= BULK_ENTRIES
            if not is_large and len(factors) < len(scope):
                continue
            move = _bulk(layout, group, factors, region, axes)
            if len(bulk) < BULK_MOVES and (is_large or move.regions is None):
                bulk.append(move)
                left[factors] = False
        if left.any():
            rest[group] = np.flatnonzero(left), region, axes
            links += poset.entries[region[left]].sum()
    check_links(links)
    return bulk, rest


def _axes(masks: np.ndarray, ranks: np.ndarray) -> Int[np.ndarray, "factor arity"]:
    """The axis of its region that each variable of a factor is on."""
    ascending = []
    for _ in range(ranks.shape[1]):
        ascending.append(np.bitwise_count((masks & -masks) - 1))
        masks = masks & (masks - 1)
    axes = np.stack(ascending, axis=1)
    if sets.sorted_rows(ranks) is not ranks:
        order = (ranks[:, :, None] > ranks[:, None, :]).sum(axis=2, dtype=np.int8)
        axes = np.take_along_axis(axes, order, axis=1)
    return axes


def _placed_alike(blocks: np.ndarray, axes: np.ndarray, dense: np.ndarray) -> list[np.ndarray]:
    """The largest sets of factors that share a dense block and their axes in it."""
    # Six bits hold an axis or a block, and a word holds ten of those.
    if axes.shape[1] > 9 or not dense.any():
        return []
    if (blocks == blocks[0]).all() and all((each == each[0]).all() for each in axes.T):
        return [np.arange(len(blocks))]
    keys = blocks + axes @ 64 ** np.arange(1, axes.shape[1] + 1)
    kinds, counts = np.unique(keys[dense], return_counts=True)
    return [np.flatnonzero(keys == kind) for kind in kinds[np.argsort(-counts)[:BULK_MOVES]]]


def _bulk(
    layout: Layout, group: int, factors: np.ndarray, region: np.ndarray, axes: np.ndarray
) -> BulkMove:
    factors = factors[np.argsort(region[factors], kind="stable")]
    block = int(layout.block[region[factors[0]]])

    def unless_all(index: np.ndarray, count: int) -> Array | None:
        return None if np.array_equal(index, np.arange(count)) else indices(index)

    regions = unless_all(layout.position[region[factors]], len(layout.plans[block].regions))
    return BulkMove(
        unless_all(factors, len(region)), regions, group, block, tuple(axes[factors[0]].tolist())
    )


def _scattered(
    layout: Layout,
    group_strides: np.ndarray,
    factors: np.ndarray,
    region: np.ndarray,
    axes: np.ndarray,
) -> list[tuple[int, tuple[np.ndarray, np.ndarray]]]:
    """By block, the places in one group's energies, and the places that they are added to.

    `group_strides` are those of the factor and then of its variables.
    """
    shapes, shape_of = layout.poset.shapes
    kinds = shape_of[region[factors]] * len(layout.plans) + layout.block[region[factors]]
    moves = []
    for kind in np.unique(kinds):
        number, block = divmod(int(kind), len(layout.plans))
        some = factors[kinds == kind]
        strides = np.zeros((len(some), len(shapes[number])), int)
        np.put_along_axis(strides, axes[some], group_strides[None, 1:], axis=1)
        read = some[:, None] * group_strides[0] + sub_entries(shapes[number], strides)
        written = layout.places(region[some, None], np.arange(read.shape[1]))
        moves.append((block, (read.ravel(), written.ravel())))
    return moves
