"""Clusters as large as a budget allows: mini-buckets, and the short loops that they miss."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxpot.checks import count
from jaxpot.elimination.buckets import Cluster, split_buckets
from jaxpot.elimination.orders import PrimalGraph, min_fill_orders
from jaxpot.regions.clusters import ClusterRule, chordless_cycles
from jaxpot.regions.structure import Structure

Edge = tuple[int, int]

_FEWEST_ORDERS, _MOST_ORDERS = 24, 96
_MAX_WORK = 100_000  # Variables in the clusters of all the orders tried.
_MAX_LOOPS = 500_000


def budget(entries: int) -> ClusterRule:
    """Clusters for `RegionGraph`, chosen so that no table has more than `entries` entries.

    The variables are eliminated as for a junction tree, and a clique that is too large is split
    into mini-buckets. Triangles and squares are then added where no sum of loops inside clusters
    makes them up. If the junction tree that is found fits, the regions are exact. A factor that
    is larger than the budget remains a region.

    >>> graph = jp.RegionGraph([jp.lattice((4, 4))], 2, clusters=jp.budget(16))
    >>> max(map(len, graph.regions))
    4
    """
    return Budget(count(entries, "a budget", sys.maxsize))


@dataclass(frozen=True)
class Budget:
    """The rule that `budget` gives."""

    entries: int

    def __call__(self, structure: Structure) -> list[list[int]]:
        return next(self.candidates(structure))

    def candidates(self, structure: Structure) -> Iterator[list[list[int]]]:
        """Sets of clusters from several orders, best first. A junction tree is the only one."""
        found, work = [], 0
        for order in min_fill_orders(PrimalGraph.of(structure), _MOST_ORDERS):
            found.append(_mini_buckets(structure, order, self.entries))
            if found[-1].splits == 0:
                yield [sorted(cluster) for cluster in _maximal(found[-1].clusters)]
                return
            work += sum(map(len, found[-1].clusters))
            if work > _MAX_WORK or (len(found) >= _FEWEST_ORDERS and min(found).rings == 0):
                break
        for _, _, clusters in sorted(found):
            clusters = _maximal(clusters)
            clusters = _maximal([*clusters, *_missing_loops(structure, clusters, self.entries)])
            yield [sorted(cluster) for cluster in clusters]


class _Buckets(NamedTuple):
    """Mini-buckets, with their defects first, so that sorting puts the best first.

    Each split loses accuracy. Parts of a bucket that overlap in a ring close a surface, whose
    correlations are counted twice: with strong couplings the diffusion then seldom converges.
    """

    rings: int
    splits: int
    clusters: list[Cluster]


def _mini_buckets(structure: Structure, order: list[int], entries: int) -> _Buckets:
    buckets = split_buckets(structure, order, entries)
    return _Buckets(
        rings=sum(_rings(parts) for parts in buckets.parts if len(parts) > 1),
        splits=buckets.splits,
        clusters=[part for parts in buckets.parts for part in parts if len(part) > 1],
    )


def _rings(parts: list[Cluster]) -> int:
    """How many parts break the running intersection, by maximum cardinality search."""
    seen, rest, rings = parts[:1], parts[1:], 0
    union = parts[0]
    while rest:
        part = rest.pop(max(range(len(rest)), key=lambda number: len(rest[number] & union)))
        rings += not any(map((part & union).issubset, seen))
        seen.append(part)
        union |= part
    return rings


def _maximal(clusters: list[Cluster]) -> list[Cluster]:
    kept, holding = [], defaultdict(list)
    for cluster in sorted(clusters, key=len, reverse=True):
        if not any(cluster <= other for other in min((holding[v] for v in cluster), key=len)):
            kept.append(cluster)
            for variable in cluster:
                holding[variable].append(cluster)
    return kept


def _missing_loops(
    structure: Structure, clusters: list[Cluster], entries: int
) -> Iterator[Cluster]:
    """Loops that are independent over GF(2) of those inside clusters, smallest first.

    Adding every short loop would give large counting numbers, on which the diffusion diverges.
    """
    basis: dict[Edge, set[Edge]] = {}

    def is_new(loop: Sequence[int]) -> bool:
        cycle = {(max(pair), min(pair)) for pair in zip(loop, [*loop[1:], loop[0]], strict=True)}
        while cycle and (pivot := max(cycle)) in basis:
            cycle ^= basis[pivot]
        if cycle:
            basis[max(cycle)] = cycle
        return bool(cycle)

    def fill(cluster: Iterable[int]) -> None:
        """A cluster links all its variables, and the triangles at one of them span its loops."""
        root, *others = sorted(cluster)
        for pair in itertools.combinations(others, 2):
            is_new((root, *pair))

    for cluster in clusters:
        fill(cluster)
    for loop in _short_loops(structure, entries):
        if is_new(loop):
            fill(loop)
            yield frozenset(loop)


def _short_loops(structure: Structure, entries: int) -> Sequence[list[int]]:
    try:
        groups = chordless_cycles(structure, 4)
    except ValueError:  # The graph is so dense that they cannot be listed.
        return []
    loops = []
    for group in groups:
        sizes = structure.states[group].prod(axis=1, dtype=float)
        fit = np.flatnonzero(sizes <= entries)[:_MAX_LOOPS]
        loops += zip(sizes[fit].tolist(), group[fit].tolist(), strict=True)
    return [loop for _, loop in sorted(loops)]
