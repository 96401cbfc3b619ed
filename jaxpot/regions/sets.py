"""Families of sets of variables, as sparse boolean matrices with one row per set.

Nothing here loops over the sets in Python, and a variable that is in very many of them costs no
more than their number.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Int

# SciPy's annotations do not follow a sparse array through indexing and products.
Family = Any

MAX_PAIRS = 2**27
# Sets are compared this many at a time, which keeps the work in the cache.
BATCH = 2**13


class Inclusions(NamedTuple):
    """Pairs of sets. Bit i of `axes` says that `inner` holds the i-th variable of `outer`."""

    outer: Int[np.ndarray, " pair"]
    inner: Int[np.ndarray, " pair"]
    axes: Int[np.ndarray, " pair"]

    def where(self, keep: np.ndarray) -> "Inclusions":
        return Inclusions(*(column[keep] for column in self))


def family(groups: Sequence[Int[np.ndarray, "count size"]], variables: int) -> Family:
    """The rows of several arrays, one after another."""
    members = [np.zeros(0, int), *(np.sort(group, axis=1).ravel() for group in groups)]
    counts = [[0], *(np.full(len(group), group.shape[1]) for group in groups)]
    members = np.concatenate(members, dtype=np.int32)
    starts = np.cumsum(np.concatenate(counts), dtype=np.int32)
    return scipy.sparse.csr_array(
        (np.ones(len(members), bool), members, starts), shape=(len(starts) - 1, variables)
    )


def stack(*families: Family) -> Family:
    return scipy.sparse.vstack(families, format="csr")


def sizes(sets: Family) -> Int[np.ndarray, " set"]:
    return np.diff(sets.indptr)


def lookup(matrix: Family, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.asarray(matrix[rows, columns]) if len(rows) else np.zeros(0, matrix.dtype)


def distinct(sets: Family) -> Family:
    """Each non-empty set once, in order of first appearance."""
    first = np.sort(_unique(sets @ _keys(sets.shape[1]))[1])
    first = first[sizes(sets)[first] > 0]
    return sets if len(first) == sets.shape[0] else sets[first]


def ragged(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows of these lengths laid end to end, the row and the column of each place."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, np.arange(len(rows)) - offsets(lengths)[rows]


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each row starts, for rows of these lengths laid end to end."""
    return np.cumsum(lengths) - lengths


def inclusions(outer: Family, inner: Family, *, strict: bool) -> Inclusions:
    """Every pair in which a set of `outer` holds a non-empty set of `inner`."""
    outer_sizes, inner_sizes = sizes(outer), sizes(inner)
    found, work = [Inclusions(*np.zeros((3, 0), np.int32))], 0
    for size in np.flatnonzero(np.bincount(inner_sizes)[1:]) + 1:
        smalls = np.flatnonzero(inner_sizes == size).astype(np.int32)
        bigs = np.flatnonzero(outer_sizes >= size + strict).astype(np.int32)
        holders = outer[bigs].T.tocsr()
        members = inner[smalls].indices.reshape(-1, size)
        # Only the sets that hold a set's rarest variable need a look.
        rarest = np.take_along_axis(members, sizes(holders)[members].argmin(1)[:, None], 1)[:, 0]
        work += sizes(holders)[rarest].sum()
        check_pairs(work)
        for first in range(0, len(smalls), BATCH):
            candidates = holders[rarest[first : first + BATCH]]
            which = first + np.repeat(np.arange(candidates.shape[0]), sizes(candidates))
            big = bigs[candidates.indices]
            axes = _axes_of(outer, big, members[which])
            found.append(Inclusions(big, smalls[which], axes).where(np.bitwise_count(axes) == size))
    return Inclusions(*map(np.concatenate, zip(*found, strict=True)))


def _axes_of(sets: Family, rows: np.ndarray, variables: Int[np.ndarray, "row size"]) -> np.ndarray:
    """For each of these sets, the bit mask of its members that are among a row of `variables`."""
    starts, columns = sets.indptr[rows], np.ascontiguousarray(variables.T)
    lengths, axes = sets.indptr[rows + 1] - starts, np.zeros(len(rows), np.int64)
    for axis in range(lengths.max(initial=0)):
        member = sets.indices.take(starts + axis, mode="clip")
        axes |= ((member == columns).any(axis=0) & (axis < lengths)).astype(np.int64) << axis
    return axes


def find(sets: Family, wanted: Family) -> Int[np.ndarray, " wanted"]:
    """The row of `sets` that equals each wanted set, or -1."""
    if not sets.shape[0]:
        return np.full(wanted.shape[0], -1)
    keys = _keys(sets.shape[1])
    names, sought = sets @ keys, wanted @ keys
    order, sought_order = np.argsort(names), np.argsort(sought)
    rows = np.zeros(len(sought), int)
    rows[sought_order] = order.take(
        np.searchsorted(names[order], sought[sought_order]), mode="clip"
    )
    return np.where(names[rows] == sought, rows, -1)


def intersections(generators: Family) -> Family:
    """The distinct `generators`, then every other non-empty intersection of some of them.

    An intersection is known by which generators hold it. The search starts from those that hold
    one variable, and narrows them by one more variable at a time.
    """
    holders = generators.T.tocsr()
    counting = generators.astype(np.int32)
    keys = _keys(generators.shape[0])
    keyed = generators.multiply(keys[:, None]).tocsr()
    found, known = [generators], keys
    signatures, first = _unique(holders @ keys)
    narrowed = holders[np.sort(first[sizes(holders)[first] > 1])]
    work = 0
    while narrowed.shape[0]:
        known = np.concatenate([known, signatures])
        work += (narrowed @ sizes(generators)).sum()
        check_pairs(work)
        counts = narrowed @ counting
        everywhere = counts.data == np.repeat(sizes(narrowed), sizes(counts))
        found.append(_marked(counts, everywhere).sorted_indices())
        # A variable in just one of the generators leads back to that generator.
        options = (
            (narrowed @ keyed).multiply(_marked(counts, ~everywhere & (counts.data > 1))).tocoo()
        )
        signatures, first = _unique(options.data)
        new = np.isin(signatures, known, assume_unique=True, invert=True)
        signatures, first = signatures[new], np.sort(first[new])
        rows, variables = options.row[first], options.col[first]
        check_pairs(sizes(narrowed)[rows].sum() + sizes(holders)[variables].sum())
        narrowed = narrowed[rows].multiply(holders[variables]).tocsr()
    return distinct(stack(*found))


def check_pairs(count: float) -> None:
    if count > MAX_PAIRS:
        raise ValueError(
            f"the regions overlap in more than {MAX_PAIRS} ways; choose fewer or smaller clusters"
        )


def _marked(sets: Family, keep: np.ndarray) -> Family:
    """Only the stored entries where `keep` holds."""
    kept = scipy.sparse.csr_array((keep, sets.indices, sets.indptr), shape=sets.shape, copy=True)
    kept.eliminate_zeros()
    return kept


def _unique(names: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with the first index of each, without its slower stable sort."""
    order = np.argsort(names)
    ordered = names[order]
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1])[: len(names)])
    return ordered[starts], np.minimum.reduceat(order, starts)


def _keys(count: int) -> np.ndarray:
    """Random words whose sum names a set. Among 10^7 sets, two share one with odds of 3e-6."""
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
