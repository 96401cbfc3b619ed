"""The work on a junction tree, as stages that read and write one flat buffer.

The buffer starts with a model's log-weights, laid out as `flat.py` says. Each stage adds some
tables of the buffer, sums the leading variables out, and appends the messages to the buffer.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxpot.elimination import flat
from jaxpot.elimination.junction.tables import Shape
from jaxpot.elimination.junction.tree import Clique, JunctionTree, junction_tree
from jaxpot.regions.structure import Structure

MEMORY = 3 * 2**30
SECONDS_PER_ENTRY = 1.5e-8
_LARGE = 2**12  # From this size on, a table gains nothing from sharing a stage.


class Term(NamedTuple):
    """Tables of the buffer that a stage adds, all on the same axes of its cliques.

    `shape` is that of the cliques, with 1 on the other axes, and then the number of cliques.
    `where` has the shape (tables, *shape), or is a slice for a single large message.
    """

    shape: Shape
    where: Int[np.ndarray, "tables *shape"] | slice


class Sum(NamedTuple):
    """Terms, or sums of them, that are added in this order."""

    shape: Shape
    parts: "Sequence[Term | Sum]"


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


class Strided(NamedTuple):
    """A strided table of the buffer, with its variables in the order of elimination."""

    variables: tuple[int, ...]
    start: int
    strides: tuple[int, ...]
    is_message: bool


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
    cliques = [*tree.cliques, Clique((), 0)]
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


def staged(structure: Structure, nodes: Sequence[Node]) -> Iterator[tuple[Stage, list[int]]]:
    """The stages, level by level, each with the numbers of its nodes."""
    levels = defaultdict(list)
    for number, node in enumerate(nodes):
        levels[node.level].append(number)
    inputs = [list(node.tables) for node in nodes]
    states, end = structure.states.tolist(), flat.size(structure)
    places: dict[tuple[int, tuple[int, ...]] | None, slice] = {}
    for level in sorted(levels):
        same_form = defaultdict(dict)
        for number in levels[level]:
            members, summed = nodes[number].clique
            shape = tuple(map(states.__getitem__, members))
            placed = sorted((tuple(map(members.index, t.variables)), t) for t in inputs[number])
            own_stage = number if math.prod(shape) >= _LARGE else -1
            axes = tuple(axes for axes, _ in placed)
            form = shape, summed, axes, own_stage, nodes[number].kind
            same_form[form][number] = [table for _, table in placed]
        for (shape, summed, axes, _, _), group in same_form.items():
            size, *strides = flat.strides((1, *shape[summed:], len(group)))[:-1]
            targets = [(nodes[n].parent, nodes[n].clique.variables[summed:]) for n in group]
            # Large messages on the same variables are added up in one place.
            target = targets[0] if len(group) == 1 and size >= _LARGE else None
            if target is None or target not in places:
                for column, (parent, separator) in enumerate(targets):
                    inputs[parent].append(Strided(separator, end + column, tuple(strides), True))
                places[target] = slice(end, end := end + size)
            variables = np.array([nodes[number].clique.variables for number in group], int).T
            terms = _terms(shape, axes, list(group.values()))
            yield Stage(variables, (*shape, len(group)), summed, terms, places[target]), list(group)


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
        for variables, steps in zip(*rows, strict=True):
            tables.append(Strided(tuple(variables), start, tuple(steps), False))
            start += size
    for variable, states in enumerate(structure.states.tolist()):
        tables.append(Strided((variable,) * (states > 1), start, (1,) * (states > 1), False))
        start += states
    return tables


def _terms(shape: Shape, axes: tuple[Shape, ...], cliques: list[list[Strided]]) -> Sum:
    terms, columns = [], defaultdict(list)
    for column, tables in zip(axes, zip(*cliques, strict=True), strict=True):
        columns[column].append(tables)
    for column, rows in columns.items():
        lengths = [length if axis in column else 1 for axis, length in enumerate(shape)]
        size, term_shape = math.prod(lengths), (*lengths, len(cliques))
        if size >= _LARGE:
            starts = [table.start for (table,) in rows if table.is_message]
            terms += [Term(term_shape, slice(start, start + size)) for start in starts]
            rows = [row for row in rows if not row[0].is_message]
        if rows:
            where = np.array([[table.start for table in row] for row in rows])[:, None]
            strides = np.array([[table.strides for table in row] for row in rows])
            for place, axis in enumerate(column):
                steps = np.arange(shape[axis])[:, None] * strides[:, None, None, :, place]
                where = (where[:, :, None] + steps).reshape(len(rows), -1, len(cliques))
            terms.append(Term(term_shape, where.reshape(-1, *term_shape)))
    if math.prod(full := (*shape, len(cliques))) < _LARGE:
        return Sum(full, terms)
    return _sum_of(terms, np.array([term.shape for term in terms]))


def _sum_of(terms: list[Term], shapes: np.ndarray) -> Sum:
    """Nest the additions, so that small terms meet each other before they meet a large one."""
    shape = tuple(shapes.max(axis=0).tolist())
    if len(terms) <= 2 or math.prod(shape) < _LARGE or (shapes == shape).all():
        return Sum(shape, sorted(terms, key=lambda term: math.prod(term.shape)))

    def cost(has_axis: np.ndarray) -> int:
        return shapes[has_axis].max(axis=0).prod() + shapes[~has_axis].max(axis=0).prod()

    has_axis = min((column for column in (shapes == shape).T if not column.all()), key=cost)
    sides = [
        (list(itertools.compress(terms, side)), shapes[side]) for side in (has_axis, ~has_axis)
    ]
    return Sum(shape, [_sum_of(*side) if len(side[0]) > 1 else side[0][0] for side in sides])
