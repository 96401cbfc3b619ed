"""Factors inside regions: energies go into the regions' tables, and marginals come back out."""

import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpot.regions import sets
from jaxpot.regions.layout import Layout
from jaxpot.regions.links import c_strides, check_links, sub_entries
from jaxpot.regions.operators import Tables, join
from jaxpot.regions.reductions import add_at, indices, keep, take

# Factors that sit alike in a dense block move as whole tables, if they fill this many entries.
# The others move entry by entry, in one operation per block.
BULK_ENTRIES = 2**11
BULK_MOVES = 16


@final
class Bulk(eqx.Module):
    """Factors of one group that sit on the same axes of regions of one dense block.

    An index of `None` stands for all of them, in order.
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
class Terms(eqx.Module):
    """The linear map that stores each factor in the smallest region that holds it.

    Its tables are (*states, factor). After the model's own groups comes one more, a table (most
    states, variable), through which evidence goes in and the variables' marginals come out.
    """

    bulk: tuple[Bulk, ...]
    # For each block: places in the joined `loose_groups`, and the places that they are added to.
    loose: tuple[tuple[Int[Array, " term"], Int[Array, " term"]], ...]
    loose_groups: tuple[int, ...] = eqx.field(static=True)
    shapes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    def __init__(self, layout: Layout) -> None:
        poset, structure = layout.poset, layout.poset.structure
        scopes = [*structure.scopes, np.arange(structure.variables)[:, None]]
        most = int(structure.states.max(initial=1))
        check_links(structure.variables * most)
        shapes = (*structure.table_shapes, (structure.variables, most))
        self.shapes = tuple((*shape[1:], shape[0]) for shape in shapes)
        hosts, masks = _smallest_holders(poset.regions, poset.family(scopes))
        dense = np.array([group.slots is not None for group in layout.groups], bool)
        bulk, rest, links = [], {}, 0
        starts = sets.offsets(np.array([len(scope) for scope in scopes]))
        for group, (scope, start) in enumerate(zip(scopes, starts, strict=True)):
            if scope.size == 0:
                continue
            host = hosts[start : start + len(scope)]
            axes = _axes(masks[start : start + len(scope)], poset.rank[scope])
            left = np.ones(len(scope), bool)
            for factors in _alike(layout.block[host], axes, dense[layout.block[host]]):
                if len(bulk) < BULK_MOVES and poset.entries[host[factors]].sum() >= BULK_ENTRIES:
                    bulk.append(_bulk(layout, group, factors, host, axes))
                    left[factors] = False
            if left.any():
                rest[group] = np.flatnonzero(left), host, axes
                links += poset.entries[host[left]].sum()
        check_links(links)
        loose, offset = [[np.zeros((2, 0), np.int32)] for _ in layout.groups], 0
        for group, places in rest.items():
            for block, (read, written) in _loose(layout, self.shapes[group], *places):
                loose[block].append(np.stack([offset + read, written]))
            offset += math.prod(self.shapes[group])
        self.bulk, self.loose_groups = tuple(bulk), tuple(rest)
        joined = (np.concatenate(parts, axis=1) for parts in loose)
        self.loose = tuple((indices(read), indices(written)) for read, written in joined)

    def add_to(self, tables: Tables, terms: Sequence[Array]) -> Tables:
        sums = list(tables)
        for move in self.bulk:
            sums[move.block] = move.add_to(sums[move.block], terms[move.group])
        if self.loose_groups:
            joined = join([terms[group] for group in self.loose_groups])
            for block, (read, written) in enumerate(self.loose):
                if len(read):
                    added = add_at(sums[block].ravel(), written, take(joined, read))
                    sums[block] = added.reshape(sums[block].shape)
        return tuple(sums)

    def marginals(self, beliefs: Tables, like: Sequence[Array]) -> list[Array]:
        """The transpose of `add_to`: the marginal of each factor's region on that factor."""
        zeros = tuple(map(jnp.zeros_like, beliefs))
        return jax.linear_transpose(lambda terms: self.add_to(zeros, terms), list(like))(beliefs)[0]


def factor_last(tables: Float[Array, "factor *states"]) -> Float[Array, "*states factor"]:
    # On its own a transpose is a library call, several times faster than in a fused loop.
    return keep(jnp.moveaxis(keep(tables), 0, -1))


def factor_first(tables: Float[Array, "*states factor"]) -> Float[Array, "factor *states"]:
    return keep(jnp.moveaxis(keep(tables), -1, 0))


def _smallest_holders(regions: sets.Family, factors: sets.Family) -> tuple[np.ndarray, np.ndarray]:
    """The smallest region that holds each factor, and the bit mask of the factor's axes in it."""
    hosts, masks = sets.find(regions, factors), (1 << sets.sizes(factors).astype(int)) - 1
    others = np.flatnonzero(hosts < 0)
    held = sets.inclusions(regions, factors[others], strict=True)
    held = held.where(np.argsort(sets.sizes(regions)[held.outer], kind="stable"))
    held = held.where(np.unique(held.inner, return_index=True)[1])
    hosts[others[held.inner]], masks[others[held.inner]] = held.outer, held.axes
    return hosts, masks


def _axes(masks: np.ndarray, ranks: np.ndarray) -> Int[np.ndarray, "factor arity"]:
    """The axis of its region that each variable of a factor is on."""
    ascending = []
    for _ in range(ranks.shape[1]):
        ascending.append(np.bitwise_count((masks & -masks) - 1))
        masks = masks & (masks - 1)
    order = (ranks[:, :, None] > ranks[:, None, :]).sum(axis=2, dtype=np.int8)
    return np.take_along_axis(np.stack(ascending, axis=1).astype(int), order, axis=1)


def _alike(blocks: np.ndarray, axes: np.ndarray, dense: np.ndarray) -> list[np.ndarray]:
    """The largest sets of factors that share a dense block and their axes in it."""
    # Six bits hold an axis or a block, and a word holds ten of those.
    if axes.shape[1] > 9 or not dense.any():
        return []
    keys = blocks + axes @ 64 ** np.arange(1, axes.shape[1] + 1)
    kinds, counts = np.unique(keys[dense], return_counts=True)
    return [np.flatnonzero(keys == kind) for kind in kinds[np.argsort(-counts)[:BULK_MOVES]]]


def _bulk(
    layout: Layout, group: int, factors: np.ndarray, host: np.ndarray, axes: np.ndarray
) -> Bulk:
    factors = factors[np.argsort(host[factors], kind="stable")]
    block = int(layout.block[host[factors[0]]])

    def unless_all(index: np.ndarray, count: int) -> Array | None:
        return None if np.array_equal(index, np.arange(count)) else indices(index)

    regions = unless_all(layout.position[host[factors]], len(layout.groups[block].regions))
    return Bulk(
        unless_all(factors, len(host)), regions, group, block, tuple(axes[factors[0]].tolist())
    )


def _loose(
    layout: Layout, shape: tuple[int, ...], factors: np.ndarray, host: np.ndarray, axes: np.ndarray
) -> list[tuple[int, tuple[np.ndarray, np.ndarray]]]:
    """By block, the places in one group's energies, and the places that they are added to."""
    shapes, shape_of = layout.poset.shapes
    group_strides = c_strides(np.array([shape]))
    kinds = shape_of[host[factors]] * len(layout.groups) + layout.block[host[factors]]
    moves = []
    for kind in np.unique(kinds):
        number, block = divmod(int(kind), len(layout.groups))
        some = factors[kinds == kind]
        strides = np.zeros((len(some), len(shapes[number])), int)
        np.put_along_axis(strides, axes[some], group_strides[:, :-1], axis=1)
        read = some[:, None] + sub_entries(shapes[number], strides)
        written = layout.places(host[some, None], np.arange(read.shape[1]))
        moves.append((block, (read.ravel(), written.ravel())))
    return moves
