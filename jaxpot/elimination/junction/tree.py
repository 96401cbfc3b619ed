"""The search for a junction tree that fits in memory."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from jaxpot.elimination.orders import MAX_TABLE, TINY_TABLE, PrimalGraph, min_fill_orders
from jaxpot.regions.structure import Structure

_LARGE_GRAPH = 4096
_MAX_RUNS = 32
_ENTRIES_PER_COST = 1000  # Summing so many entries takes as long as one unit of search.
_MAX_SEARCH_COST = 500_000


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


def check_memory(memory: float) -> None:
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of bytes, not {memory!r}")


def junction_tree(structure: Structure, memory: float) -> JunctionTree:
    """The cheapest tree found, or a `TooWideError` if it needs more than `memory` bytes."""
    check_memory(memory)
    graph = PrimalGraph.of(structure)
    tree = _cheapest_tree(graph, memory)
    if tree is not None and tree.memory <= memory:
        return tree
    bits = _banded_memory_bits(graph) if tree is None else math.log2(tree.memory)
    raise TooWideError(
        f"the model is too wide for exact inference: the best junction tree found needs"
        f" {_bytes(bits)} of memory, and the limit is {_bytes(math.log2(memory))};"
        " use jp.infer or jp.solve, which approximate"
    )


def _cheapest_tree(graph: PrimalGraph, memory: float) -> JunctionTree | None:
    banded = graph.banded_order()
    if len(banded) > 2 * _LARGE_GRAPH:
        # Min-fill meets its large tables last. A part that is too wide shows them much sooner.
        part = np.zeros(len(graph.states), bool)
        part[banded[-max(len(banded) // 16, _LARGE_GRAPH) :]] = True
        tree = _cheapest_tree(graph.within(part), memory)
        if tree is None or tree.memory > memory:
            return None
    best, searched, costs = None, 0, set()
    for run, order in enumerate(min_fill_orders(graph, _MAX_RUNS, shallow=True)):
        trees = [best, tree_of(graph, order)]
        searched += _search_cost(trees[-1]) if trees[-1] else _MAX_SEARCH_COST
        if run == 0 and (not trees[-1] or trees[-1].entries > TINY_TABLE * len(order)):
            trees.append(tree_of(graph, banded.tolist()))
        best = min(filter(None, trees), key=lambda tree: tree.memory, default=None)
        costs.add(trees[1].entries if trees[1] else 0)
        if run == 3 and len(costs) == 1:  # The graph is so regular that ties do not matter.
            break
        # Search for about as long as the sums will take, and not for a tree that is out of reach.
        if (
            not best
            or best.memory > memory * 2 ** (24 / (1 + run) + 4)
            or searched > _MAX_SEARCH_COST
        ):
            break
        if best.memory <= memory and best.entries < searched * _ENTRIES_PER_COST:
            break
    return best


def _search_cost(tree: JunctionTree) -> int:
    """A measure of the time that it took to find a tree."""
    return 1 + sum(len(clique.variables) * clique.summed for clique in tree.cliques)


def tree_of(graph: PrimalGraph, order: list[int]) -> JunctionTree | None:
    """The junction tree of an order, or None if a table has more than `MAX_TABLE` entries."""
    adjacent, states = graph.neighbour_sets(), graph.states.tolist()
    position = {variable: place for place, variable in enumerate(order)}
    cliques: dict[int, Clique] = {}  # By the last variable that each sums.
    widest_child: dict[int, tuple[int, int]] = {}
    message_size: dict[int, int] = {}

    def entries(variables: Iterable[int]) -> int:
        return math.prod(map(states.__getitem__, variables))

    for variable in order:
        later = [a for a in adjacent.pop(variable) if a in adjacent]
        if len(later) > 64 or (size := entries(later)) > MAX_TABLE:
            return None
        message_size[variable] = size
        later.sort(key=position.__getitem__)
        width, child = widest_child.get(variable, (0, -1))
        if width > len(later):  # This clique lies within its child's.
            variables, summed = cliques.pop(child)
            cliques[variable] = Clique(variables, summed + 1)
        else:
            cliques[variable] = Clique((variable, *later), 1)
        if later:
            adjacent[later[0]].update(later[1:])
            widest_child[later[0]] = max(widest_child.get(later[0], (0, 0)), (len(later), variable))
    messages = [message_size[last] for last in cliques]
    tables = [message_size[last] * entries(members[:k]) for last, (members, k) in cliques.items()]
    # At worst every table is kept, beside the messages and the work on the largest table.
    memory = 8 * (sum(tables) + sum(messages) + 3 * max(tables, default=0) // 2)
    return JunctionTree(order, list(cliques.values()), sum(tables), memory)


def _banded_memory_bits(graph: PrimalGraph) -> float:
    """log2 of the memory for the banded order, from its front and without building a tree."""
    order = graph.banded_order()
    edges = graph.edges[order][:, order] + scipy.sparse.eye_array(len(order), dtype=bool)
    # A variable is in the front from the turn of its first neighbour until its own.
    joins = np.minimum.reduceat(edges.indices, edges.indptr[:-1])
    bits = np.log2(graph.states[order])
    fronts = np.cumsum(np.bincount(joins, bits, len(order)) - bits) + bits
    return float(np.logaddexp2.reduce(fronts)) + math.log2(12)


def _bytes(bits: float) -> str:
    if bits >= 70:
        return f"about 10^{bits * math.log10(2):.0f} bytes"
    power = max(0, int(bits // 10))
    unit = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")[power]
    return f"{2 ** (bits - 10 * power):.4g} {unit}"
