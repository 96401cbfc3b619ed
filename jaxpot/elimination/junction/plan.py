"""The work on a junction tree, as stages that read and write one flat buffer.

The buffer starts with a model's log-weights, laid out as `flat.py` says. Each stage adds some
tables of the buffer, sums the leading variables out, and appends the messages to the buffer.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxpot.elimination import flat
from jaxpot.elimination.junction.tables import Shape
from jaxpot.elimination.junction.terms import Indexer, Strided, Sum
from jaxpot.elimination.junction.tree import Clique, JunctionTree, junction_tree
from jaxpot.regions.structure import Structure

MEMORY = 3 * 2**30
SECONDS_PER_ENTRY = 1.5e-8
_LARGE = 2**12  # From this size on, a table gains nothing from sharing a stage.
_MERGED = 2**14  # Cliques are merged up to this size, which stays in the cache.


class Stage(NamedTuple):
    """Cliques of one shape, with terms on the same axes, and children in earlier stages."""

    variables: Int[np.ndarray, "size cliques"]
    shape: Shape
    summed: int
    terms: Sum
    messages: slice

    @property
    def summed_states(self) -> int:
        return math.prod(self.shape[: self.summed])


class Plan(NamedTuple):
    """The stages in order. The last has no variables, and its message is ln Z."""

    stages: list[Stage]
    variables: int
    memory: int

    def cost(self, batch: int = 1) -> float:
        """The nominal seconds of both passes."""
        entries = sum(math.prod(stage.shape) for stage in self.stages)
        return SECONDS_PER_ENTRY * batch * (entries + self.buffer_size) + 6e-5 * len(self.stages)

    @property
    def buffer_size(self) -> int:
        return self.stages[-1].messages.stop


class Node(NamedTuple):
    """A clique with its place in the tree. Only nodes of one `kind` may share a stage."""

    clique: Clique
    parent: int
    level: int
    tables: list[Strided]
    kind: Any = None


@functools.lru_cache(16)
def plan_for(structure: Structure, memory: float = MEMORY) -> Plan:
    """The plan for the cheapest tree found, or a `TooWideError`."""
    return plan_of(structure, junction_tree(structure, memory))


def plan_of(structure: Structure, tree: JunctionTree) -> Plan:
    cliques = [*_merged(tree, structure.states.tolist()), Clique((), 0)]
    owner = {v: number for number, (members, k) in enumerate(cliques) for v in members[:k]}

    def clique_of(variables: tuple[int, ...]) -> int:
        return owner[variables[0]] if variables else len(cliques) - 1

    inputs: list[list[Strided]] = [[] for _ in cliques]
    for table in model_tables(structure, tree.order):
        inputs[clique_of(table.variables)].append(table)
    nodes, height = [], [0] * len(cliques)
    for number, clique in enumerate(cliques):
        parent = clique_of(clique.variables[clique.summed :])
        nodes.append(Node(clique, parent, height[number], inputs[number]))
        height[parent] = max(height[parent], height[number] + 1)
    stages = [stage for stage, _ in staged(structure, nodes)]
    return Plan(stages, structure.variables, tree.memory + 8 * flat.size(structure))


def _merged(tree: JunctionTree, states: list[int]) -> Iterator[Clique]:
    """The cliques, each merged into its parent where that saves a message and adds no entries."""
    cliques = list(tree.cliques)
    owner = {v: number for number, (members, k) in enumerate(cliques) for v in members[:k]}
    position = {variable: place for place, variable in enumerate(tree.order)}
    sizes = [math.prod(map(states.__getitem__, members)) for members, _ in cliques]
    for number, (members, summed) in enumerate(cliques):
        if summed < len(members):
            parent = owner[members[summed]]
            size = sizes[parent] * math.prod(map(states.__getitem__, members[:summed]))
            if size <= min(sizes[parent] + sizes[number], _MERGED):
                union = sorted(
                    members[:summed] + cliques[parent].variables, key=position.__getitem__
                )
                cliques[parent] = Clique(tuple(union), summed + cliques[parent].summed)
                sizes[parent] = size
                continue
        yield cliques[number]


def staged(structure: Structure, nodes: Sequence[Node]) -> Iterator[tuple[Stage, list[int]]]:
    """The stages, level by level, each with the numbers of its nodes."""
    levels = defaultdict(list)
    for number, node in enumerate(nodes):
        levels[node.level].append(number)
    inputs = [list(node.tables) for node in nodes]
    states, end = structure.states.tolist(), flat.size(structure)
    places: dict[tuple[int, tuple[int, ...]] | None, slice] = {}
    indexer, layout = Indexer(), functools.cache(_message_layout)
    for level in sorted(levels):
        same_form = defaultdict(dict)
        for number in levels[level]:
            members, summed = nodes[number].clique
            shape = tuple(map(states.__getitem__, members))
            placed = sorted([(tuple(map(members.index, t.variables)), t) for t in inputs[number]])
            own_stage = number if math.prod(shape) >= _LARGE else -1
            axes, tables = zip(*placed, strict=True) if placed else ((), ())
            form = shape, summed, axes, own_stage, nodes[number].kind
            same_form[form][number] = tables
        for (shape, summed, axes, _, _), group in same_form.items():
            size, strides = layout(shape[summed:], len(group))
            targets = [(nodes[n].parent, nodes[n].clique.variables[summed:]) for n in group]
            # Large messages on the same variables are added up in one place.
            target = targets[0] if len(group) == 1 and size >= _LARGE else None
            if target is None or target not in places:
                for column, (parent, separator) in enumerate(targets):
                    message = Strided(separator, end + column, strides, len(group) == 1)
                    inputs[parent].append(message)
                places[target] = slice(end, end := end + size)
            variables = np.array([nodes[number].clique.variables for number in group], int).T
            terms = indexer.sum(shape, axes, list(group.values()))
            yield Stage(variables, (*shape, len(group)), summed, terms, places[target]), list(group)


def _message_layout(separator: Shape, cliques: int) -> tuple[int, Shape]:
    """The size and the strides of a stage's messages, whose last axis is for the cliques."""
    return math.prod(separator) * cliques, flat.strides((*separator, cliques))[:-1]


def model_tables(structure: Structure, order: list[int]) -> list[Strided]:
    """The tables of the factors, and then of the variables."""
    position = np.full(structure.variables, structure.variables)
    position[order] = np.arange(len(order))
    tables, start = [], 0
    for scopes, shape in zip(structure.scopes, structure.table_shapes, strict=True):
        size, *strides = flat.strides(shape)
        # Variables with one state sort last, and are left out.
        axes = np.argsort(position[scopes], axis=1)[:, : sum(length > 1 for length in shape[1:])]
        rows = np.take_along_axis(scopes, axes, 1).tolist(), np.array(strides)[axes].tolist()
        in_order = [step for step, length in zip(strides, shape[1:], strict=True) if length > 1]
        for variables, steps in zip(*rows, strict=True):
            tables.append(Strided(tuple(variables), start, tuple(steps), steps == in_order))
            start += size
    for variable, states in enumerate(structure.states.tolist()):
        tables.append(Strided((variable,) * (states > 1), start, (1,) * (states > 1), True))
        start += states
    return tables
