"""Mini-buckets: elimination in which no table may grow past a limit.

A variable's bucket holds the tables that it is the first to leave. Where their product would be too
large, the bucket is split into parts, and the variable is eliminated from each part separately.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from jaxpot.regions.structure import Structure

Cluster = frozenset[int]

_PARTS_TRIED = 16  # In a dense model, trying every part for every table would take quadratic time.


class Buckets(NamedTuple):
    """The parts of each bucket, in the order of elimination.

    `part_of` says which part of its bucket takes a factor or a message, given its variables.
    `entries` counts all the tables, and `limit` was that on each.
    """

    order: list[int]
    parts: list[list[Cluster]]
    part_of: dict[Cluster, int]
    entries: int
    limit: int

    @property
    def splits(self) -> int:
        return sum(map(len, self.parts)) - len(self.parts)

    @property
    def cost(self) -> float:
        """The nominal seconds to plan their sums and make two passes, but for the entries."""
        return 6e-5 * len(self.parts) + 4e-4 * self.splits


def split_buckets(structure: Structure, order: list[int], entries: int) -> Buckets:
    """Put each table, largest first, into the part that it enlarges least within `entries`."""
    states = structure.states.tolist()
    position = {variable: place for place, variable in enumerate(order)}
    waiting: dict[int, dict[Cluster, None]] = defaultdict(dict)

    def size(scope: Cluster) -> int:
        return math.prod(map(states.__getitem__, scope))

    def place(scope: Cluster) -> None:
        if scope:
            waiting[min(scope, key=position.__getitem__)][scope] = None

    for scopes in structure.scopes:
        for scope in scopes.tolist():
            place(frozenset(variable for variable in scope if variable in position))
    buckets, part_of, total = [], {}, 0
    for variable in order:
        place(frozenset([variable]))
        parts: list[Cluster] = []
        sizes: list[int] = []
        for scope in sorted(waiting.pop(variable), key=size, reverse=True):
            recent = range(max(len(parts) - _PARTS_TRIED, 0), len(parts))
            growths = ((size(scope - parts[number]), number) for number in recent)
            fits = [
                (by, number) for by, number in growths if by == 1 or by * sizes[number] <= entries
            ]
            by, number = min(fits, default=(size(scope), len(parts)))
            if not fits:
                parts.append(scope)
                sizes.append(1)
            parts[number] |= scope
            sizes[number] *= by
            part_of[scope] = number
        for part in parts:
            place(part - {variable})
        buckets.append(parts)
        total += sum(sizes)
    return Buckets(order, buckets, part_of, total, entries)
