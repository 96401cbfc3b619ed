"""Where in the buffer a stage finds its tables, and in which order it adds them."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxpot.elimination.junction.tables import Shape

_NESTED = 2**10  # From this size on, the order of additions matters.
_LONG_SLICE = 2**8  # Shorter tables on the same axes are gathered at once.
_BUNDLED_ENTRIES, _BUNDLED_TABLES = 32, 32


class Strided(NamedTuple):
    """A strided table of the buffer, with its variables in the order of elimination."""

    variables: tuple[int, ...]
    start: int
    strides: tuple[int, ...]
    is_contiguous: bool


Row = tuple[Shape, tuple[Strided, ...]]  # Some axes, and a table on them for each clique.


class Term(NamedTuple):
    """Tables of the buffer that a stage adds, all on the same axes of its cliques.

    `shape` is that of the cliques, with 1 on the other axes, and then the number of cliques.
    `where` has the shape (tables, *shape), or is a slice for a single contiguous table.
    """

    shape: Shape
    where: Int[np.ndarray, "tables *shape"] | slice


class Bundle(NamedTuple):
    """Tiny tables of one clique, each repeated over the axes of all, so that one call reads them.

    `summing` takes a distribution on those axes to each table's marginal, repeated likewise.
    """

    shape: Shape
    where: Int[np.ndarray, "tables entry"]
    summing: Bool[np.ndarray, "tables entry entry"]


class Sum(NamedTuple):
    """Terms, or sums of them, that are added in this order."""

    shape: Shape
    parts: "Sequence[Term | Bundle | Sum]"


class Indexer:
    """Turns tables into terms. Most tables of a plan differ only in where they start."""

    def __init__(self) -> None:
        self._offsets, self._pattern = functools.cache(_offsets), functools.cache(_pattern)

    def sum(self, shape: Shape, axes: tuple[Shape, ...], cliques: list[tuple[Strided, ...]]) -> Sum:
        """The sum of the tables of some cliques, each of which has one table for each of `axes`."""
        rows = list(zip(axes, zip(*cliques, strict=True), strict=True))
        terms, by_axes = [], defaultdict(list)
        if len(cliques) == 1 and len(rows) <= _BUNDLED_TABLES:
            bundled, spanned, rows = _tiny_tables(shape, rows)
            terms += [self._bundle(shape, spanned, bundled)] if bundled else []
        for own_axes, tables in rows:
            by_axes[own_axes].append(tables)
        for own_axes, alike in by_axes.items():
            terms += self._terms(shape, own_axes, alike)
        return _sum_of(terms, (*shape, len(cliques)))

    def _terms(self, shape: Shape, axes: Shape, rows: list[tuple[Strided, ...]]) -> list[Term]:
        lengths, cliques = tuple(map(shape.__getitem__, axes)), len(rows[0])
        size, padded = math.prod(lengths), _padded(shape, axes, cliques)
        may_slice = cliques == 1 and (size >= _LONG_SLICE or len(rows) == 1)
        terms, gathered = [], []
        for row in rows:
            if may_slice and row[0].is_contiguous:
                terms.append(Term(padded, slice(row[0].start, row[0].start + size)))
            else:
                gathered += row
        if gathered:
            where = np.array([self._offsets(lengths, table.strides) for table in gathered])
            where += np.array([table.start for table in gathered])[:, None]
            where = np.ascontiguousarray(where.reshape(-1, cliques, size).swapaxes(1, 2))
            terms.append(Term(padded, where.reshape(-1, *padded)))
        return terms

    def _bundle(self, shape: Shape, axes: list[int], rows: list[Row]) -> Bundle:
        layouts = tuple([(tuple(map(axes.index, own)), table.strides) for own, (table,) in rows])
        offsets, summing = self._pattern(tuple(map(shape.__getitem__, axes)), layouts)
        where = offsets + np.array([table.start for _, (table,) in rows])[:, None]
        return Bundle(_padded(shape, axes, 1), where, summing)


def _tiny_tables(shape: Shape, rows: list[Row]) -> tuple[list[Row], list[int], list[Row]]:
    """The tables that go into a bundle, the axes that they span, and the other tables."""
    bundled, spanned, entries, others = [], set(), 1, []
    for row in rows:
        wider = entries
        for axis in row[0]:
            if axis not in spanned:
                wider *= shape[axis]
        if wider <= _BUNDLED_ENTRIES:
            bundled.append(row)
            spanned.update(row[0])
            entries = wider
        else:
            others.append(row)
    return (bundled, sorted(spanned), others) if len(bundled) > 1 else ([], [], rows)


def _padded(shape: Shape, axes: Sequence[int], cliques: int) -> Shape:
    padded = [1] * len(shape)
    for axis in axes:
        padded[axis] = shape[axis]
    return *padded, cliques


def _offsets(lengths: Shape, strides: Sequence[int]) -> Int[np.ndarray, " entry"]:
    """How far each entry of a strided table is from its start."""
    offsets = np.zeros(1, int)
    for length, stride in zip(lengths[::-1], strides[::-1], strict=True):
        offsets = (stride * np.arange(length)[:, None] + offsets).ravel()
    return offsets


def _pattern(
    lengths: Shape, layouts: tuple[tuple[Shape, Shape], ...]
) -> tuple[Int[np.ndarray, "tables entry"], Bool[np.ndarray, "tables entry entry"]]:
    """The offsets and the summing matrices of a bundle, from each table's axes and strides."""
    strides = [[0] * len(lengths) for _ in layouts]
    for row, layout in zip(strides, layouts, strict=True):
        for axis, stride in zip(*layout, strict=True):
            row[axis] = stride
    offsets = np.array(strides, int) @ _joint_states(lengths)
    return offsets, offsets[:, :, None] == offsets[:, None]


@functools.cache  # Few shapes are small enough for a bundle.
def _joint_states(lengths: Shape) -> Int[np.ndarray, "axis entry"]:
    return np.indices(lengths).reshape(-1, math.prod(lengths))


def _sum_of(terms: Sequence[Term | Bundle], shape: Shape) -> Sum:
    """Nest the additions, so that small terms meet each other before they meet a large one."""
    if len(terms) <= 2 or math.prod(shape) < _NESTED:
        return Sum(shape, sorted(terms, key=lambda term: math.prod(term.shape)))
    # Sets of terms are bit masks. The axes that the same terms have count as one.
    lengths = zip(*(term.shape for term in terms), strict=True)
    entries = defaultdict(lambda: 1)
    for column, length in zip(lengths, shape, strict=True):
        entries[sum(1 << k for k, own in enumerate(column) if own > 1)] *= length
    everyone = (1 << len(terms)) - 1

    def cost(side: int) -> int:
        """The size of the sum of some terms. A single term is there for nothing."""
        size = math.prod([length for owners, length in entries.items() if owners & side])
        return size if side.bit_count() > 1 else 0

    splits = [owners for owners in entries if 0 < owners < everyone]
    if not splits:
        return Sum(shape, terms)
    best, parts = min(splits, key=lambda owners: cost(owners) + cost(everyone - owners)), []
    for side in best, everyone - best:
        chosen = [term for k, term in enumerate(terms) if side >> k & 1]
        if len(chosen) == 1:
            parts += chosen
        else:
            parts.append(_sum_of(chosen, tuple(map(max, *(term.shape for term in chosen)))))
    return Sum(shape, parts)
