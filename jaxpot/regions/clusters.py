"""Ways to choose the clusters of a Kikuchi approximation."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from jaxtyping import Int

from jaxpot.checks import count
from jaxpot.regions.sets import lookup
from jaxpot.regions.structure import Structure

Clusters = Sequence[Sequence[int] | np.ndarray] | np.ndarray
ClusterRule = Callable[[Structure], Clusters]

MAX_PATHS = 2**26


def plaquettes(
    shape: Sequence[int], periodic: bool | Sequence[bool] = False
) -> Int[np.ndarray, "square 4"]:
    """The unit squares of a lattice in any dimension, whose sites are numbered in C order.

    `periodic` is one flag, or one per axis. A periodic side of 1 or 2 adds no square.

    >>> jp.plaquettes((2, 3)).tolist()
    [[0, 1, 3, 4], [1, 2, 4, 5]]
    """
    if np.ndim(shape) != 1 or min(shape, default=0) < 1:
        raise ValueError(f"shape must list the lattice's sides, each at least 1, not {shape}")
    wraps = np.broadcast_to(periodic, len(shape))
    sites = np.arange(math.prod(shape)).reshape(shape)
    squares: list[np.ndarray] = [np.empty((0, 4), int)]
    for first, second in itertools.combinations(range(len(shape)), 2):
        shifts = ((0, 0), (0, -1), (-1, 0), (-1, -1))
        corners = np.stack([np.roll(sites, shift, (first, second)) for shift in shifts], axis=-1)
        for axis in (first, second):
            if not (wraps[axis] and shape[axis] > 2):
                corners = np.delete(corners, -1, axis)
        squares.append(corners.reshape(-1, 4))
    return np.concatenate(squares)


def loops(length: int) -> ClusterRule:
    """Clusters for `RegionGraph`: every chordless cycle of at most `length` variables.

    Two variables are neighbours when they share a factor.

    >>> square = np.array([[0, 1], [1, 2], [2, 3], [3, 0]])
    >>> jp.RegionGraph([square], 2, clusters=jp.loops(4)).regions
    [(0, 1, 2, 3)]
    """
    return Loops(count(length, "the length of a loop", least=3))


@dataclass(frozen=True)
class Loops:
    """The rule that `loops` gives."""

    length: int

    def __call__(self, structure: Structure) -> Clusters:
        return chordless_cycles(structure, self.length)


def chordless_cycles(structure: Structure, length: int) -> list[Int[np.ndarray, "cycle _size"]]:
    """The chordless cycles of 3 to `length` variables, an array per size, each in cyclic order."""
    adjacent = neighbours(structure)
    # Paths leave their best-connected variable, so that a hub is never passed through.
    order = np.argsort(-np.diff(adjacent.indptr), kind="stable")
    adjacent = adjacent[order][:, order].tocsr()
    adjacent.sort_indices()
    paths = np.stack(scipy.sparse.triu(adjacent).nonzero(), axis=1)
    cycles = []
    while len(paths) and paths.shape[1] < length:
        if np.diff(adjacent.indptr)[paths[:, -1]].sum() > MAX_PATHS:
            raise ValueError(
                f"the graph has too many paths to list its loops of up to {length} variables"
                f" (the limit is {MAX_PATHS}); use shorter loops, or a budget"
            )
        path, end = adjacent[paths[:, -1]].nonzero()
        onward = (end > paths[path, 0]) & (end != paths[path, -2])
        paths = np.column_stack([paths[path[onward]], end[onward]])
        for inside in range(1, paths.shape[1] - 2):
            paths = paths[~lookup(adjacent, paths[:, inside], paths[:, -1])]
        closes = lookup(adjacent, paths[:, 0], paths[:, -1])
        cycles.append(order[paths[closes & (paths[:, 1] < paths[:, -1])]])
        paths = paths[~closes]
    return cycles


def neighbours(structure: Structure) -> scipy.sparse.csr_array:
    """The symmetric boolean matrix of the pairs of variables that share a factor."""
    pairs = [
        group[:, pair]
        for group in structure.scopes
        for pair in itertools.permutations(range(group.shape[1]), 2)
    ]
    first, second = np.concatenate([np.empty((0, 2), int), *pairs]).T
    shape = (structure.variables,) * 2
    return scipy.sparse.csr_array((np.ones(len(first), bool), (first, second)), shape=shape)
