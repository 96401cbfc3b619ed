"""Families of sets of variables, as sparse boolean matrices with one row per set.

Nothing here loops over the sets in Python, and a variable that is in very many of them costs no
more than their number.
"""

import itertools
from collections.abc import Iterator, Sequence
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
    members = [np.zeros(0, np.int32), *(sorted_rows(group).ravel() for group in groups)]
    counts = [[0], *(np.full(len(group), group.shape[1], np.int32) for group in groups)]
    members = np.concatenate(members, dtype=np.int32)
    starts = np.cumsum(np.concatenate(counts, dtype=np.int32), dtype=np.int32)
    return scipy.sparse.csr_array(
        (np.ones(len(members), bool), members, starts), shape=(len(starts) - 1, variables)
    )


def sorted_rows(rows: Int[np.ndarray, "count size"]) -> Int[np.ndarray, "count size"]:
    # Sorting many short rows is slow, and they are often in order already.
    in_order = all((low < high).all() for low, high in itertools.pairwise(rows.T))
    return rows if in_order else np.sort(rows, axis=1)


def stack(*families: Family) -> Family:
    return scipy.sparse.vstack(families, format="csr")


def sizes(sets: Family) -> Int[np.ndarray, " set"]:
    return np.diff(sets.indptr)


def lookup(matrix: Family, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.asarray(matrix[rows, columns]) if len(rows) else np.zeros(0, matrix.dtype)


def distinct(sets: Family) -> Family:
    """Each non-empty set once, in order of first appearance."""
    is_kept = (first_equal(sets) == np.arange(sets.shape[0])) & (sizes(sets) > 0)
    return sets if is_kept.all() else sets[is_kept]


def first_equal(sets: Family) -> Int[np.ndarray, " set"]:
    """For each set, the first row that equals it."""
    hashes = sets @ _keys(sets.shape[1])
    ordered = np.sort(hashes)
    if (ordered[1:] != ordered[:-1]).all():
        return np.arange(len(hashes), dtype=np.int32)
    kinds, first = _unique(hashes)
    return first[np.searchsorted(kinds, hashes)]


def ragged(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows of these lengths laid end to end, the row and the column of each place."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, np.arange(len(rows)) - offsets(lengths)[rows]


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each row starts, for rows of these lengths laid end to end."""
    return np.cumsum(lengths) - lengths


def inclusions(outer: Family, inner: Family, *, strict: bool) -> Inclusions:
    """Every pair in which a set of `outer` holds a non-empty set of `inner`."""
    found = [Inclusions(*np.zeros((3, 0), np.int32)), *_inclusions(outer, inner, strict)]
    return Inclusions(*map(np.concatenate, zip(*found, strict=True)))


def outside(inner: Family, outer: Family, *, strict: bool) -> Family:
    """The sets of `inner` that no set of `outer` holds."""
    free = np.ones(inner.shape[0], bool)
    for pairs in _inclusions(outer, inner, strict):
        free[pairs.inner] = False
    return inner[free]


def _inclusions(outer: Family, inner: Family, strict: bool) -> Iterator[Inclusions]:
    outer_sizes, inner_sizes, work = sizes(outer), sizes(inner), 0
    for size in np.flatnonzero(np.bincount(inner_sizes)[1:]) + 1:
        smalls = np.flatnonzero(inner_sizes == size).astype(np.int32)
        bigs = np.flatnonzero(outer_sizes >= size + strict).astype(np.int32)
        if not len(bigs):
            break
        holders = (outer if len(bigs) == len(outer_sizes) else outer[bigs]).T.tocsr()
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
            yield Inclusions(big, smalls[which], axes).where(np.bitwise_count(axes) == size)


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
    hashes, sought = sets @ keys, wanted @ keys
    (hashes, first), (sought, order) = _unique(hashes), _sorted(sought)
    places = np.searchsorted(hashes[:-1], sought)
    rows = np.empty(len(sought), np.int32)
    rows[order] = np.where(hashes[places] == sought, first[places], -1)
    return rows


def intersections(generators: Family) -> Family:
    """The distinct `generators`, then every other non-empty intersection of some of them.

    An intersection is known by which generators hold it. The search starts from those that hold
    one variable, and narrows them by one more variable at a time.
    """
    holders = generators.T.tocsr()
    counting = generators.astype(np.int32)
    keys = _keys(generators.shape[0])
    keyed = _with_values(generators, np.repeat(keys, sizes(generators)))
    found, known = [generators], keys
    signatures, first = _unique(holders @ keys)
    narrowed = holders[np.sort(first[sizes(holders)[first] > 1])]
    work = 0
    while narrowed.shape[0]:
        work += (narrowed @ sizes(generators)).sum()
        check_pairs(work)
        counts = narrowed @ counting
        everywhere = counts.data == np.repeat(sizes(narrowed), sizes(counts))
        found.append(_marked(counts, everywhere).sorted_indices())
        # A variable in just one of the generators leads back to that generator.
        options = np.flatnonzero(~everywhere & (counts.data > 1))
        if not len(options):
            break
        known = np.sort(np.concatenate([known, signatures]))
        # This product has the entries of `counts`, in the same order.
        signatures, first = _unique((narrowed @ keyed).data[options])
        new = known[np.searchsorted(known[:-1], signatures)] != signatures
        signatures, options = signatures[new], options[np.sort(first[new])]
        rows = np.searchsorted(counts.indptr, options, side="right") - 1
        variables = counts.indices[options]
        check_pairs(sizes(narrowed)[rows].sum() + sizes(holders)[variables].sum())
        narrowed = narrowed[rows].multiply(holders[variables]).tocsr()
    return distinct(stack(*found))


def check_pairs(count: float) -> None:
    if count > MAX_PAIRS:
        raise ValueError(
            f"the regions overlap in more than {MAX_PAIRS} ways; choose fewer or smaller clusters"
        )


def _with_values(sets: Family, values: np.ndarray) -> Family:
    return scipy.sparse.csr_array((values, sets.indices, sets.indptr), shape=sets.shape)


def _marked(sets: Family, keep: np.ndarray) -> Family:
    """Only the stored entries where `keep` holds."""
    kept = _with_values(sets, keep).copy()
    kept.eliminate_zeros()
    return kept


def _unique(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique`, with the first index of each."""
    ordered, order = _sorted(hashes)
    first = np.append(True, ordered[1:] != ordered[:-1])[: len(hashes)]
    return ordered[first], order[first]


def _sorted(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hashes in order and their stable `argsort`, both from the much faster `sort`."""
    low = np.uint64(2 ** len(hashes).bit_length() - 1)
    tagged = hashes & ~low
    tagged |= np.arange(len(hashes), dtype=np.uint64)
    tagged.sort()
    order = (tagged & low).astype(np.int32)
    ordered = hashes[order]
    if (ordered[1:] < ordered[:-1]).any():  # A few differ only in the bits that held the index.
        repair = np.argsort(ordered, kind="stable")
        return ordered[repair], order[repair]
    return ordered, order


def _keys(count: int) -> np.ndarray:
    """Random words whose sum is a set's hash. Among 10^7 sets, the odds of a clash are 3e-6."""
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
