"""A beam search that weighted mini-buckets guide, as large as the time and the memory allow."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpot.elimination.buckets import Buckets
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.junction.tree import tree_of
from jaxpot.elimination.mini_bucket_sizes import buckets_within
from jaxpot.elimination.modes.costs import seconds_to_plan
from jaxpot.elimination.modes.problem import ModeProblem
from jaxpot.elimination.orders import PrimalGraph, min_fill_orders
from jaxpot.elimination.weighted_buckets import BYTES_PER_ENTRY, Choice, WeightedBuckets

_SECONDS_PER_ENTRY = 3e-8
_FEWEST_PASSES, _MOST_PASSES = 8, 40
_MOST_ORDERS = 16
_WIDEST_BEAM = 2**14
_ALWAYS_AFFORDABLE = 0.5  # In seconds.


class Candidates(NamedTuple):
    """States of the maximised variables, with a bound on the log-weight of each, highest first.

    Attributes:
        states: joint states, in which the summed variables are 0.
        others: a bound for all the states that are not listed, which is at least the `floor`.
        is_exact: whether each of the `bounds` is its state's log-weight.
    """

    states: Int[np.ndarray, "candidate variable"]
    bounds: Float[np.ndarray, " candidate"]
    others: float
    is_exact: bool

    def bound_from(self, first: int) -> float:
        """A bound for every state but the candidates before `first`."""
        return float(self.bounds[first:].max(initial=self.others))


def candidates(
    problem: ModeProblem,
    maximised: Bool[np.ndarray, " variable"],
    floor: float,
    softness: float,
    seconds: float,
    memory: float,
    effort: Effort,
) -> Candidates:
    """The states that may best beat a log-weight of `floor`, with the other variables summed."""
    can_plan = 4 * seconds_to_plan(problem) < max(effort.left, _ALWAYS_AFFORDABLE)
    buckets = _buckets(problem, maximised, seconds, memory, effort) if can_plan else None
    if buckets is None or buckets.cost > max(effort.left, _ALWAYS_AFFORDABLE):
        bound = problem.upper_bound() + np.log(problem.structure.states[~maximised]).sum()
        return Candidates(np.zeros((0, len(maximised)), int), np.zeros(0), max(bound, floor), False)
    relaxed = WeightedBuckets(problem.structure, problem.log_weights, buckets, maximised)
    passes = min(int(0.7 * seconds / relaxed.pass_cost), _MOST_PASSES) if buckets.splits else 0
    for softer in np.geomspace(1, 0.05, passes):
        if effort.left > 2 * relaxed.pass_cost:
            relaxed.tighten(softness * softer)
            effort.spend(relaxed.pass_cost)
    bound, choices = relaxed.choices()
    count = len(maximised)
    per_state = 1e-9 * (count * (len(choices) + 100) + 60 * len(problem.states) + 1)
    width = min(0.3 * seconds / per_state, memory / 16 / (count + 1), _WIDEST_BEAM)
    width = max(int(width), 1) if buckets.splits else 1
    effort.spend(relaxed.pass_cost + width * per_state + 3e-5 * count)
    found = _beam_search(choices, maximised, bound + problem.constant, floor, width)
    return Candidates(*found, is_exact=not buckets.splits)


def _buckets(
    problem: ModeProblem, maximised: np.ndarray, seconds: float, memory: float, effort: Effort
) -> Buckets:
    graph, planning = PrimalGraph.of(problem.structure), 2 * seconds_to_plan(problem)
    runs = int(np.clip(seconds / 4 / planning, 1, _MOST_ORDERS))
    trees = (
        (tree_of(graph, order), order) for order in min_fill_orders(graph, runs, last=maximised)
    )
    tree, order = min(trees, key=lambda pair: pair[0].entries if pair[0] else math.inf)
    effort.spend((1 + runs) * planning)
    room, in_one_pass = memory / BYTES_PER_ENTRY, seconds / _SECONDS_PER_ENTRY
    # A tree counts only its maximal cliques, and the buckets inside them add as much again.
    is_exact = tree is not None and 2 * tree.entries <= min(room, in_one_pass)
    entries = min(room, in_one_pass if is_exact else in_one_pass / _FEWEST_PASSES)
    return buckets_within(problem.structure, order, entries, effort, planning / 4)


def _beam_search(
    choices: list[Choice], maximised: np.ndarray, bound: float, floor: float, width: int
) -> tuple[np.ndarray, np.ndarray, float]:
    """Extend the partial states one variable at a time, and keep the `width` best."""
    states, bounds, others = np.zeros((len(maximised), 1), np.int32), np.array([bound]), floor
    for choice in choices:
        if not (rows := np.flatnonzero(maximised[choice.variables])).size or not len(bounds):
            continue
        scores, origin, steps = choice.scores(states), np.arange(len(bounds)), []
        for row in rows:
            extended = (bounds + scores[:, row, origin]).ravel()
            kept = np.flatnonzero(extended > floor)
            if len(kept) > width:
                kept = kept[np.argpartition(-extended[kept], width)]
                others, kept = max(others, float(extended[kept[width]])), kept[:width]
            state, parent = np.divmod(kept, max(len(bounds), 1))
            bounds, origin = extended[kept], origin[parent]
            steps.append((choice.variables[row], state, parent))
        states, line = states.take(origin, axis=1), np.arange(len(bounds))
        for variable, state, parent in reversed(steps):
            states[variable], line = state[line], parent[line]
    order = np.argsort(-bounds, kind="stable")
    return states.T[order], bounds[order], others
