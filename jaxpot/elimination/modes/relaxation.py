"""Upper bounds from weighted mini-buckets, as large as the time and the memory allow."""

import math

import numpy as np
from jaxtyping import Bool

from jaxpot.elimination.buckets import Buckets, split_buckets
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.junction.tree import tree_of
from jaxpot.elimination.modes.blocks import seconds_to_plan
from jaxpot.elimination.modes.problem import JointState, Problem
from jaxpot.elimination.orders import PrimalGraph, min_fill_orders
from jaxpot.elimination.weighted_buckets import BYTES_PER_ENTRY, WeightedBuckets

_SECONDS_PER_ENTRY = 3e-8
_FEWEST_PASSES, _MOST_PASSES = 8, 40
_MOST_ORDERS = 16


def relax(
    problem: Problem,
    maximised: Bool[np.ndarray, " variable"],
    softness: float,
    seconds: float,
    memory: float,
    effort: Effort,
) -> tuple[float, JointState, bool]:
    """A bound, the state that it favours, and whether both are exact. The others are summed."""
    structure, planning = problem.structure, 2 * seconds_to_plan(problem)
    runs = int(np.clip(seconds / 4 / planning, 1, _MOST_ORDERS))
    graph = PrimalGraph.of(structure)
    trees = [
        (tree_of(graph, order), order) for order in min_fill_orders(graph, runs, last=maximised)
    ]
    tree, order = min(trees, key=lambda pair: pair[0].entries if pair[0] else math.inf)
    effort.spend((1 + runs) * planning)
    room, in_one_pass = memory / BYTES_PER_ENTRY, seconds / _SECONDS_PER_ENTRY
    # A tree counts only its maximal cliques, and the buckets inside them add as much again.
    is_exact = tree is not None and 2 * tree.entries <= min(room, in_one_pass)
    entries = min(room, in_one_pass if is_exact else in_one_pass / _FEWEST_PASSES)
    buckets = _within(problem, order, entries, effort)
    relaxed = WeightedBuckets(structure, problem.log_weights, buckets, maximised)
    passes = min(int(seconds / relaxed.pass_cost), _MOST_PASSES) if buckets.splits else 0
    for softer in np.geomspace(1, 0.05, passes):
        if effort.left > 0:
            relaxed.tighten(softness * softer)
            effort.spend(relaxed.pass_cost)
    state = relaxed.decode()
    effort.spend(relaxed.pass_cost)
    return relaxed.bound + problem.constant, state, not buckets.splits


def _within(problem: Problem, order: list[int], entries: float, effort: Effort) -> Buckets:
    """Buckets of about so many entries in all, or else the smallest."""
    table = entries
    while True:
        buckets = split_buckets(problem.structure, order, int(table))
        effort.spend(seconds_to_plan(problem) / 2)
        if buckets.entries <= entries or table < 2:
            return buckets
        table /= max(2, buckets.entries / entries)
