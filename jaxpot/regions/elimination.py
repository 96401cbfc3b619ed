"""Orders in which to sum the variables out, and the junction trees that they give."""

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

_HOPELESS = 2**64  # No order is followed past a table of this size.
_TINY = 64  # A table that costs less to sum than to visit.
_LARGE_GRAPH = 4096
_MAX_RUNS = 32
_ENTRIES_PER_LINK = 1000  # Summing so many entries takes as long as ordering one link.
_MAX_LINKS = 500_000


class Clique(NamedTuple):
    """Its variables in the order of elimination. The first `summed` occur in no later clique."""

    variables: tuple[int, ...]
    summed: int


class JunctionTree(NamedTuple):
    """Maximal cliques, children first. Variables with one state are in none.

    A set of variables that lies in a clique lies in the one that sums the earliest of them.
    `entries` counts all the tables, and `memory` bounds the bytes that inference holds at once.
    """

    order: list[int]
    cliques: list[Clique]
    entries: int
    memory: int


class TooWideError(ValueError):
    """Exact inference would need more memory than it may take."""


class _Graph(NamedTuple):
    links: scipy.sparse.csr_array
    states: Int[np.ndarray, " variable"]

    @classmethod
    def of(cls, structure: Structure) -> "_Graph":
        return cls(neighbours(structure), structure.states).within(structure.states > 1)

    def within(self, kept: np.ndarray) -> "_Graph":
        """The same graph, with the other variables cut off and given one state."""
        if kept.all():
            return self
        mask = scipy.sparse.diags_array(kept, dtype=bool)
        return _Graph((mask @ self.links @ mask).tocsr(), np.where(kept, self.states, 1))

    def neighbour_sets(self) -> dict[int, set[int]]:
        flat, ends = self.links.indices.tolist(), self.links.indptr
        free = np.flatnonzero(self.states > 1)
        spans = zip(free.tolist(), ends[free].tolist(), ends[free + 1].tolist(), strict=True)
        return {variable: set(flat[start:end]) for variable, start, end in spans}

    def banded_order(self) -> Int[np.ndarray, " free"]:
        if not len(self.states):
            return np.zeros(0, int)
        order = reverse_cuthill_mckee(self.links, symmetric_mode=True)
        return order[self.states[order] > 1]


def junction_tree(structure: Structure, memory: float) -> JunctionTree:
    """The cheapest tree found, or a `TooWideError` if it needs more than `memory` bytes."""
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of bytes, not {memory!r}")
    graph = _Graph.of(structure)
    tree = _cheapest_tree(graph, memory)
    if tree is not None and tree.memory <= memory:
        return tree
    bits = _banded_memory_bits(graph) if tree is None else math.log2(tree.memory)
    raise TooWideError(
        f"the model is too wide for exact inference: the best junction tree found needs"
        f" {_bytes(bits)} of memory, and the limit is {_bytes(math.log2(memory))};"
        " use jp.infer or jp.solve, which approximate"
    )


def min_fill_orders(structure: Structure, runs: int) -> Iterator[list[int]]:
    """Randomised min-fill orders of the variables that have several states."""
    return _min_fill_orders(_Graph.of(structure), runs, shallow=False)


def _cheapest_tree(graph: _Graph, memory: float) -> JunctionTree | None:
    banded = graph.banded_order()
    if len(banded) > 2 * _LARGE_GRAPH:
        # Min-fill meets its large tables last. A part that is too wide shows them much sooner.
        part = np.zeros(len(graph.states), bool)
        part[banded[-max(len(banded) // 16, _LARGE_GRAPH) :]] = True
        tree = _cheapest_tree(graph.within(part), memory)
        if tree is None or tree.memory > memory:
            return None
    best, links, costs = None, 0, set()
    for run, order in enumerate(_min_fill_orders(graph, _MAX_RUNS, shallow=True)):
        trees = [best, _tree(graph, order)]
        links += _links(trees[-1]) if trees[-1] else _MAX_LINKS
        if run == 0 and (not trees[-1] or trees[-1].entries > _TINY * len(order)):
            trees.append(_tree(graph, banded.tolist()))
        best = min(filter(None, trees), key=lambda tree: tree.memory, default=None)
        costs.add(trees[1].entries if trees[1] else 0)
        if run == 3 and len(costs) == 1:  # The graph is so regular that ties do not matter.
            break
        # Search for about as long as the sums will take, and not for a tree that is out of reach.
        if not best or best.memory > memory * 2 ** (24 / (1 + run) + 4) or links > _MAX_LINKS:
            break
        if best.memory <= memory and best.entries < links * _ENTRIES_PER_LINK:
            break
    return best


def _links(tree: JunctionTree) -> int:
    """A measure of the time that it took to find a tree."""
    return 1 + sum(len(clique.variables) * clique.summed for clique in tree.cliques)


def _min_fill_orders(graph: _Graph, runs: int, shallow: bool) -> Iterator[list[int]]:
    """Ties go to the lowest index at first, then at random; odd runs weigh by the states."""
    variables = len(graph.states)
    weights = (np.ones(variables), np.round(4 * np.log2(graph.states)))
    for run in range(runs):
        ties = np.random.default_rng(run).permutation(variables) if run else np.arange(variables)
        yield _min_fill(graph, weights[run % 2].astype(int).tolist(), ties.tolist(), shallow)


def _min_fill(graph: _Graph, weights: list[int], ties: list[int], shallow: bool) -> list[int]:
    """Always eliminate the variable whose neighbours lack the fewest links between them.

    With `shallow`, tiny tables come first, in rounds of variables that are not neighbours. A chain
    then gives a tree of logarithmic depth, whose rounds can each be summed at once.
    """
    around, states = graph.neighbour_sets(), graph.states.tolist()
    if graph.links.nnz > 2 * math.log2(_HOPELESS) * len(around):
        return sorted(around, key=lambda variable: len(around[variable]))

    def weigh(variables: set[int]) -> int:
        return sum(map(weights.__getitem__, variables))

    # Twice the weight of the missing links, kept up to date as links come and go.
    total = {variable: weigh(near) for variable, near in around.items()}
    fill = {
        variable: sum(
            weights[a] * (total[variable] - weights[a] - weigh(near & around[a])) for a in near
        )
        for variable, near in around.items()
    }
    depth = dict.fromkeys(around, 0)

    def table(variable: int) -> int:
        return states[variable] * math.prod(map(states.__getitem__, around[variable]))

    def priority(variable: int) -> tuple[int, int, int, int]:
        if shallow and len(around[variable]) <= 2 and table(variable) <= _TINY:
            return -1, depth[variable], ties[variable], variable
        return fill[variable], 0, ties[variable], variable

    heap = sorted(map(priority, around))
    order = []
    while heap:
        *_, variable = popped = heapq.heappop(heap)
        if variable not in around or popped != priority(variable):
            continue
        if table(variable) > _HOPELESS:
            break
        near = around[variable]
        touched = set(near)
        for a in near:
            for b in near - around[a] - {a}:
                common = around[a] & around[b]
                shared = weigh(common)
                for c in common:
                    fill[c] -= 2 * weights[a] * weights[b]
                touched |= common
                for one, other in ((a, b), (b, a)):
                    fill[one] += 2 * weights[other] * (total[one] - shared)
                    total[one] += weights[other]
                    around[one].add(other)
        for a in near:
            around[a].remove(variable)
            total[a] -= weights[variable]
            fill[a] -= 2 * weights[variable] * (total[a] - total[variable] + weights[a])
            depth[a] = max(depth[a], depth[variable] + 1)
        del around[variable]
        order.append(variable)
        for a in touched - {variable}:
            heapq.heappush(heap, priority(a))
    return order + sorted(around, key=lambda variable: len(around[variable]))


def _tree(graph: _Graph, order: list[int]) -> JunctionTree | None:
    """The junction tree of an order, or None if a table is hopelessly large."""
    around, states = graph.neighbour_sets(), graph.states.tolist()
    position = {variable: place for place, variable in enumerate(order)}
    cliques: dict[int, Clique] = {}  # By the last variable that each sums.
    widest_child: dict[int, tuple[int, int]] = {}
    for variable in order:
        later = [a for a in around.pop(variable) if a in around]
        if len(later) > 64 or math.prod(states[a] for a in later) > _HOPELESS:
            return None
        later.sort(key=position.__getitem__)
        width, child = widest_child.get(variable, (0, -1))
        if width > len(later):  # This clique lies within its child's.
            variables, summed = cliques.pop(child)
            cliques[variable] = Clique(variables, summed + 1)
        else:
            cliques[variable] = Clique((variable, *later), 1)
        if later:
            around[later[0]].update(later[1:])
            widest_child[later[0]] = max(widest_child.get(later[0], (0, 0)), (len(later), variable))
    tables = [math.prod(states[a] for a in variables) for variables, _ in cliques.values()]
    messages = [math.prod(states[a] for a in members[k:]) for members, k in cliques.values()]
    # At worst every table is kept, beside the messages and the work on the largest table.
    memory = 8 * (sum(tables) + sum(messages) + 3 * max(tables, default=0) // 2)
    return JunctionTree(order, list(cliques.values()), sum(tables), memory)


def _banded_memory_bits(graph: _Graph) -> float:
    """log2 of the memory for the banded order, from its front and without building a tree."""
    order = graph.banded_order()
    links = graph.links[order][:, order] + scipy.sparse.eye_array(len(order), dtype=bool)
    # A variable is in the front from the turn of its first neighbour until its own.
    joins = np.minimum.reduceat(links.indices, links.indptr[:-1])
    bits = np.log2(graph.states[order])
    fronts = np.cumsum(np.bincount(joins, bits, len(order)) - bits) + bits
    return float(np.logaddexp2.reduce(fronts)) + math.log2(12)


def _bytes(bits: float) -> str:
    if bits >= 70:
        return f"about 10^{bits * math.log10(2):.0f} bytes"
    power = max(0, int(bits // 10))
    unit = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")[power]
    return f"{2 ** (bits - 10 * power):.4g} {unit}"
