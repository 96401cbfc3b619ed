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
    members, starts = np.concatenate(members), np.cumsum(np.concatenate(counts))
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
    first = np.sort(np.unique(sets @ _keys(sets.shape[1]), return_index=True)[1])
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
    """Every pair in which a set of `outer` holds a non-empty set of `inner`, ordered by `inner`."""
    holders = outer.T.tocsr()
    # Only the sets that hold a set's rarest variable need a look.
    rarity = (sizes(holders)[inner.indices].astype(np.int64) << 32) | inner.indices
    filled = np.flatnonzero(sizes(inner))
    rarest = np.minimum.reduceat(rarity, inner.indptr[filled]) & (2**32 - 1)
    check_pairs(sizes(holders)[rarest].sum())
    candidates = holders[rarest]
    big, small = candidates.indices, np.repeat(filled, sizes(candidates))
    fits = sizes(outer)[big] >= sizes(inner)[small] + strict
    big, small = big[fits], small[fits]
    bits = scipy.sparse.csr_array(
        (1 << ragged(sizes(outer))[1], outer.indices, outer.indptr), shape=outer.shape
    )
    axes = bits[big].multiply(inner[small]) @ np.ones(outer.shape[1], np.int64)
    return Inclusions(big, small, axes).where(np.bitwise_count(axes) == sizes(inner)[small])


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
    signatures, first = np.unique(holders @ keys, return_index=True)
    narrowed = holders[np.sort(first[sizes(holders)[first] > 1])]
    work = 0
    while narrowed.shape[0]:
        known = np.concatenate([known, signatures])
        work += (narrowed @ sizes(generators)).sum()
        check_pairs(work)
        counts = narrowed @ counting
        counts.data = counts.data == np.repeat(sizes(narrowed), sizes(counts))
        counts.eliminate_zeros()
        found.append(counts.sorted_indices())
        options = (narrowed @ keyed).tocoo()
        signatures, first = np.unique(options.data, return_index=True)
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


def _keys(count: int) -> np.ndarray:
    """Random words whose sum names a set. Among 10^7 sets, two share one with odds of 3e-6."""
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
