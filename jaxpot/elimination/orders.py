"""Orders in which to sum the variables out."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Int
from scipy.sparse.csgraph import reverse_cuthill_mckee

from jaxpot.regions.clusters import neighbours
from jaxpot.regions.structure import Structure

MAX_TABLE = 2**64  # No order is followed past a table of this size.
TINY_TABLE = 64  # A table that costs less to sum than to visit.


class PrimalGraph(NamedTuple):
    """An edge joins two variables that share a factor. A variable with one state has none."""

    edges: scipy.sparse.csr_array
    states: Int[np.ndarray, " variable"]

    @classmethod
    def of(cls, structure: Structure) -> "PrimalGraph":
        return cls(neighbours(structure), structure.states).within(structure.states > 1)

    def within(self, kept: np.ndarray) -> "PrimalGraph":
        """The same graph, with the other variables cut off and given one state."""
        if kept.all():
            return self
        mask = scipy.sparse.diags_array(kept, dtype=bool)
        return PrimalGraph((mask @ self.edges @ mask).tocsr(), np.where(kept, self.states, 1))

    def neighbour_sets(self) -> dict[int, set[int]]:
        flat, ends = self.edges.indices.tolist(), self.edges.indptr
        free = np.flatnonzero(self.states > 1)
        spans = zip(free.tolist(), ends[free].tolist(), ends[free + 1].tolist(), strict=True)
        return {variable: set(flat[start:end]) for variable, start, end in spans}

    def banded_order(self) -> Int[np.ndarray, " free"]:
        if not len(self.states):
            return np.zeros(0, int)
        order = reverse_cuthill_mckee(self.edges, symmetric_mode=True)
        return order[self.states[order] > 1]


def min_fill_orders(
    graph: PrimalGraph, runs: int, shallow: bool = False, last: np.ndarray | None = None
) -> Iterator[list[int]]:
    """Randomised min-fill orders of the variables that have several states.

    Ties go to the lowest index in the first run, and then at random. Odd runs weigh each variable
    by its states. The variables that are flagged in `last` come after all the others.
    """
    variables = len(graph.states)
    late = [False] * variables if last is None else last.tolist()
    weights = (np.ones(variables), np.round(4 * np.log2(graph.states)))
    for run in range(runs):
        ties = np.random.default_rng(run).permutation(variables) if run else np.arange(variables)
        yield _min_fill(graph, weights[run % 2].astype(int).tolist(), ties.tolist(), late, shallow)


def min_fill_cost(graph: PrimalGraph) -> float:
    """The nominal seconds of one order, on a graph that is too wide for exact inference."""
    return 1e-4 * np.count_nonzero(graph.states > 1) + 1e-5 * graph.edges.nnz


def _min_fill(
    graph: PrimalGraph, weights: list[int], ties: list[int], late: list[bool], shallow: bool
) -> list[int]:
    """Always eliminate the variable whose neighbours lack the fewest edges between them.

    With `shallow`, tiny tables come first, in rounds of variables that are not neighbours. A chain
    then gives a tree of logarithmic depth, whose rounds can each be summed at once.
    """
    adjacent, states = graph.neighbour_sets(), graph.states.tolist()

    def by_degree() -> list[int]:
        return sorted(adjacent, key=lambda variable: (late[variable], len(adjacent[variable])))

    if graph.edges.nnz > 2 * math.log2(MAX_TABLE) * len(adjacent):
        return by_degree()

    def weight_of(variables: set[int]) -> int:
        return sum(map(weights.__getitem__, variables))

    weigh = len if set(weights) == {1} else weight_of

    # Twice the weight of the missing edges, kept up to date as edges come and go.
    total = {variable: weigh(near) for variable, near in adjacent.items()}
    fill = {
        variable: sum(
            weights[a] * (total[variable] - weights[a] - weigh(near & adjacent[a])) for a in near
        )
        for variable, near in adjacent.items()
    }
    depth = dict.fromkeys(adjacent, 0)

    def table(variable: int) -> int:
        return states[variable] * math.prod(map(states.__getitem__, adjacent[variable]))

    def priority(variable: int) -> tuple[bool, int, int, int, int]:
        if shallow and len(adjacent[variable]) <= 2 and table(variable) <= TINY_TABLE:
            return late[variable], -1, depth[variable], ties[variable], variable
        return late[variable], fill[variable], 0, ties[variable], variable

    current = {variable: priority(variable) for variable in adjacent}
    heap = sorted(current.values())
    order = []
    while adjacent:
        popped = heapq.heappop(heap)
        variable = popped[-1]
        if current.get(variable) is not popped:
            continue
        if table(variable) > MAX_TABLE:
            break
        near = adjacent[variable]
        touched = set(near)
        for a in near:
            for b in near - adjacent[a] - {a}:
                common = adjacent[a] & adjacent[b]
                shared, weight_a, weight_b = weigh(common), weights[a], weights[b]
                edge = 2 * weight_a * weight_b
                for c in common:
                    fill[c] -= edge
                touched |= common
                fill[a] += 2 * weight_b * (total[a] - shared)
                fill[b] += 2 * weight_a * (total[b] - shared)
                total[a] += weight_b
                total[b] += weight_a
                adjacent[a].add(b)
                adjacent[b].add(a)
        for a in near:
            adjacent[a].remove(variable)
            total[a] -= weights[variable]
            fill[a] -= 2 * weights[variable] * (total[a] - total[variable] + weights[a])
            depth[a] = max(depth[a], depth[variable] + 1)
        del adjacent[variable], current[variable]
        order.append(variable)
        for a in touched - {variable}:
            current[a] = priority(a)
            heapq.heappush(heap, current[a])
    return order + by_degree()
