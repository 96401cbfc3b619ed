"""Weighted mini-buckets (Liu and Ihler, 2011): an upper bound, and a guide to likely states.

The parts of a split bucket have weights w that sum to 1, and each eliminates the variable from its
table t by w ln Σ exp(t / w). By Hölder's inequality the result is at least ln Z, for any weights,
and for any shifts of the parts' tables that sum to zero. Both are tuned to lower it. A weight of 0
takes the maximum, which bounds the most probable state and marginal MAP in the same way.

The parts form a tree, so they are planned and summed as a junction tree's cliques are.
"""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpot.elimination.buckets import Buckets, Cluster
from jaxpot.elimination.junction.passes import (
    LOWEST,
    assemble,
    distribute,
    message_entries,
    normalise,
)
from jaxpot.elimination.junction.plan import Node, Stage, model_tables, staged
from jaxpot.elimination.junction.tables import add, marginal
from jaxpot.elimination.junction.tree import Clique
from jaxpot.regions.structure import Structure

BYTES_PER_ENTRY, SECONDS_PER_ENTRY = 32, 4.5e-8
_LEAST_BELIEF = 1e-300
_WEIGHT_STEP = 3.0
_LEAST_SHARE = 1e-3


class _Kind(NamedTuple):
    """What the parts of a stage have in common. By `number`, no two are of one bucket."""

    number: int
    is_maximised: bool
    shared_axes: tuple[bool, ...]


class _Stage(NamedTuple):
    """A stage of parts. If they are split, `shifts` has an entry for each state that is matched."""

    stage: Stage
    parts: Int[np.ndarray, " cliques"]
    shifts: Float[np.ndarray, "*shared cliques"] | None


class _Level(NamedTuple):
    """Stages that hold every part of their variables.

    Attributes:
        shifts: those of the stages, end to end.
        owner: the part that each shift belongs to.
        match: a number for each shift. Shifts of one number must sum to zero.
    """

    stages: list[_Stage]
    shifts: Float[np.ndarray, " shift"]
    owner: Int[np.ndarray, " shift"]
    match: Int[np.ndarray, " shift"]


class Choice(NamedTuple):
    """Variables with one number of states that can be chosen at once, given the earlier choices.

    `tables` holds t - m for each of their parts, where m is the message, and `rows` says which of
    the variables each clique of a stage has.
    """

    variables: Int[np.ndarray, " variable"]
    stages: list[Stage]
    tables: list[Float[np.ndarray, "state entry"]]
    rows: list[Int[np.ndarray, " cliques"] | slice]

    def scores(self, states: Int[np.ndarray, "all count"]) -> np.ndarray:
        """The log-weights (state, variable, count) of the next choice, for several joint states."""
        shape = len(self.tables[0]), len(self.variables), states.shape[1]
        total = np.zeros(shape, self.tables[0].dtype)
        for stage, table, rows in zip(self.stages, self.tables, self.rows, strict=True):
            found = table.take(message_entries(stage, states), axis=1, mode="clip")
            total[:, rows] += found
        return total


class WeightedBuckets:
    """The bound of one model on one set of mini-buckets. Call `tighten` at least once.

    Variables that are `maximised` must come last in the order. The others are summed.

    Attributes:
        bound: the lowest upper bound met so far.
        entries: the size of all the tables.
        marginals: the beliefs of the last `tighten`, as a flat vector. Tables that lie in
            different parts need not agree.
    """

    def __init__(
        self,
        structure: Structure,
        log_weights: Float[np.ndarray, " entry"],
        buckets: Buckets,
        maximised: Bool[np.ndarray, " variable"] | None = None,
    ) -> None:
        maximised = np.zeros(structure.variables, bool) if maximised is None else maximised
        nodes = _nodes(structure, buckets, maximised.tolist())
        stages = list(staged(structure, nodes))
        by_level = itertools.groupby(stages, lambda pair: nodes[pair[1][0]].level)
        self._levels = [_level(nodes, list(group)) for _, group in by_level]
        self.structure, self.log_weights, self.entries = structure, log_weights, buckets.entries
        self.stages = [stage for stage, _ in stages]
        self.bound, self.marginals = math.inf, np.zeros_like(log_weights)
        # The last node adds up the roots, and is given a variable of its own.
        self._variable = np.array([(*n.clique.variables, structure.variables)[0] for n in nodes])
        self._shares = 1 / np.bincount(self._variable)[self._variable]
        self._maximised = np.append(maximised, False)[self._variable]
        self._backward: list[np.ndarray | float] = [0.0] * len(stages)

    @property
    def pass_cost(self) -> float:
        """The nominal seconds of one `tighten`."""
        return SECONDS_PER_ENTRY * self.entries + 1.3e-4 * len(self.stages)

    def tighten(self, softness: float = 0.05, step: float = 1.0) -> float:
        """Make the parts of each bucket agree, in a pass up and a pass down. Return the bound.

        Maximised variables get the weight `softness`, in nats, which smooths the problem and adds
        up to `softness` ln(states) for each to the bound. `choices` takes that off again.
        """
        buffer, sent = self._buffer(), []
        scale = np.where(self._maximised, softness, 1.0)
        for level in self._levels:
            tables = [assemble(each.stage, buffer) for each in level.stages]
            if len(level.shifts):
                self._match(level, tables, self._backward[len(sent) :], scale, step)
            for each, table in zip(level.stages, tables, strict=True):
                weights = self._shares[each.parts] * scale[each.parts]
                table = _shifted(each, table)
                message = _power_sum(table, weights)
                buffer[each.stage.messages] += message.reshape(-1, 1)
                sent.append((each.stage, weights, table, message))
        self.bound = min(self.bound, float(buffer[-1, 0]))
        buffer[-1] = 1
        while sent:
            stage, weights, conditional, message = sent.pop()
            belief = buffer[stage.messages].reshape(message.shape)
            logs = weights * np.log(np.maximum(belief, _LEAST_BELIEF))
            self._backward[len(sent)] = logs - np.where(message > -np.inf, message, 0)
            conditional *= belief
            distribute(stage.terms, conditional.reshape(*stage.shape, 1), buffer)
        self.marginals = buffer[: len(self.log_weights), 0].copy()
        return self.bound

    def choices(self, dtype: type = np.float64) -> tuple[float, list[Choice]]:
        """The bound as it stands, with true maxima, and the steps that build a joint state.

        The scores of all the steps add up to the state's log-weight less that bound.
        """
        buffer, choices = self._buffer(), []
        for level in self._levels:
            by_states = defaultdict(list)
            for each in level.stages:
                table = _shifted(each, assemble(each.stage, buffer))
                if self._maximised[each.parts[0]]:
                    message = table.max(axis=0)
                else:
                    message = _power_sum(table.copy(), self._shares[each.parts])
                buffer[each.stage.messages] += message.reshape(-1, 1)
                table -= np.where(message > -np.inf, message, 0)
                if each.stage.summed:
                    with np.errstate(over="ignore"):
                        table = table.reshape(len(table), -1).astype(dtype, copy=False)
                    by_states[len(table)].append((each.stage, table))
            choices += map(_choice, by_states.values())
        self.bound = min(self.bound, float(buffer[-1, 0]))
        return float(buffer[-1, 0]), choices[::-1]

    def decode(self) -> Int[np.ndarray, " variable"]:
        """Give each variable in turn the state that the bound favours. It may have no weight."""
        states = np.zeros((self.structure.variables, 1), np.int32)
        for choice in self.choices()[1]:
            states[choice.variables] = choice.scores(states).argmax(axis=0)
        return states[:, 0]

    def _buffer(self) -> np.ndarray:
        buffer = np.zeros((self.stages[-1].messages.stop, 1))
        buffer[: len(self.log_weights), 0] = self.log_weights
        return buffer

    def _match(
        self,
        level: _Level,
        tables: list[np.ndarray],
        backward: list,
        scale: np.ndarray,
        step: float,
    ) -> None:
        """Move the parts' beliefs on their shared variables to their weighted geometric mean.

        The weights take a step too. The bound's slope in each is its part's conditional entropy.
        """
        beliefs, parts, entropies = [], [], []
        for each, table, message in zip(level.stages, tables, backward, strict=False):
            if each.shifts is not None:
                joint = _shifted(each, table, overwrite=False)
                joint += message
                joint, entropy = _belief(joint, self._shares[each.parts] * scale[each.parts])
                beliefs.append(marginal(joint.reshape(each.stage.shape), each.shifts.shape).ravel())
                parts.append(each.parts)
                entropies.append(entropy)
        logs = np.log(np.maximum(np.concatenate(beliefs), _LEAST_BELIEF))
        shares = self._shares[level.owner]
        mean = np.bincount(level.match, shares * logs)[level.match]
        level.shifts[:] += step * shares * scale[level.owner] * (mean - logs)

        parts, entropy = np.concatenate(parts), np.concatenate(entropies)
        bucket = np.unique(self._variable[parts], return_inverse=True)[1]
        shares = self._shares[parts]
        slope = entropy - np.bincount(bucket, shares * entropy)[bucket]
        shares = np.maximum(shares * np.exp(-_WEIGHT_STEP * step * shares * slope), _LEAST_SHARE)
        self._shares[parts] = shares / np.bincount(bucket, shares)[bucket]


def _shifted(each: _Stage, table: np.ndarray, overwrite: bool = True) -> np.ndarray:
    """A stage's table with its shifts, as (state, rest, cliques)."""
    table = table.reshape(each.stage.shape)
    if each.shifts is not None:
        table = add(table, each.shifts, overwrite)
    return table.reshape(each.stage.summed_states, -1, len(each.parts))


def _power_sum(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """w ln Σ exp(t / w) over the first axis. The table becomes the conditional distributions."""
    with np.errstate(over="ignore", divide="ignore"):
        if (weights != 1).any():
            table *= 1 / weights
        peak, total = normalise(table)
        return weights * (peak + np.log(total))


def _belief(table: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """exp(t / w) normalised in each clique, and the entropy of its first axis given the rest."""
    with np.errstate(over="ignore"):
        table -= table.max(axis=(0, 1), initial=LOWEST)
        table *= 1 / weights
    np.maximum(table, math.log(_LEAST_BELIEF), out=table)
    joint = np.exp(table)
    rest = joint.sum(axis=0)
    total = rest.sum(axis=0)
    entropy = np.einsum("rc,rc->c", rest, np.log(rest)) - np.einsum("src,src->c", joint, table)
    joint *= 1 / total
    return joint, entropy / total


def _nodes(structure: Structure, buckets: Buckets, maximised: list[bool]) -> list[Node]:
    """A node for each part, and one for the root."""
    position = {variable: place for place, variable in enumerate(buckets.order)}
    firsts = list(itertools.accumulate(map(len, buckets.parts), initial=0))
    root = firsts[-1]

    def node_of(variables: tuple[int, ...]) -> int:
        if not variables:
            return root
        return firsts[position[variables[0]]] + buckets.part_of[Cluster(variables)]

    tables = [[] for _ in range(root + 1)]
    for table in model_tables(structure, buckets.order):
        tables[node_of(table.variables)].append(table)
    nodes, height = [], [0] * (root + 1)
    for parts, first in zip(buckets.parts, firsts, strict=False):
        level, shared = max(height[first : first + len(parts)]), Cluster.intersection(*parts)
        for number, part in enumerate(parts):
            members = tuple(sorted(part, key=position.__getitem__))
            parent = node_of(members[1:])
            height[parent] = max(height[parent], level + 1)
            axes = tuple(v in shared for v in members) if len(parts) > 1 else ()
            kind = _Kind(number, maximised[members[0]], axes)
            nodes.append(Node(Clique(members, 1), parent, level, tables[first + number], kind))
    return [*nodes, Node(Clique((), 0), root, height[root], tables[root], _Kind(0, False, ()))]


def _level(nodes: list[Node], stages: list[tuple[Stage, list[int]]]) -> _Level:
    shapes = {}
    for number, (stage, parts) in enumerate(stages):
        if shared := nodes[parts[0]].kind.shared_axes:
            shapes[number] = (*np.where(shared, stage.shape[:-1], 1).tolist(), len(parts))
    ends = list(itertools.accumulate(map(math.prod, shapes.values()), initial=0))
    shifts, views = np.zeros(ends[-1]), {}
    owner, match = np.zeros((2, ends[-1]), np.int32)
    first_match, matches = {}, 0
    for (number, shape), (start, end) in zip(shapes.items(), itertools.pairwise(ends), strict=True):
        stage, parts = stages[number]
        views[number], size = shifts[start:end].reshape(shape), math.prod(shape[:-1])
        for variable in stage.variables[0].tolist():
            if first_match.setdefault(variable, matches) == matches:
                matches += size
        starts = [first_match[variable] for variable in stage.variables[0].tolist()]
        owner[start:end] = np.tile(parts, size)
        match[start:end] = np.add.outer(np.arange(size), starts).ravel()
    found = [
        _Stage(stage, np.array(parts), views.get(n)) for n, (stage, parts) in enumerate(stages)
    ]
    return _Level(found, shifts, owner, match)


def _choice(parts: list[tuple[Stage, np.ndarray]]) -> Choice:
    stages, tables = map(list, zip(*parts, strict=True))
    variables = np.unique(np.concatenate([stage.variables[0] for stage in stages]))
    rows = [np.searchsorted(variables, stage.variables[0]) for stage in stages]
    # A slice is much faster to add into than an index.
    rows = [slice(r[0], r[-1] + 1) if (np.diff(r) == 1).all() else r for r in rows]
    return Choice(variables, stages, tables, rows)
