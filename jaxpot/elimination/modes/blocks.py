"""Exact maximisation over a block of states, with everything else held."""

import heapq
import math

import numpy as np
from jaxtyping import Bool, Int

from jaxpot.elimination.effort import Effort
from jaxpot.elimination.junction.passes import max_product
from jaxpot.elimination.junction.plan import plan_of
from jaxpot.elimination.junction.tree import tree_of
from jaxpot.elimination.modes.costs import seconds_to_plan, seconds_to_read, seconds_to_run
from jaxpot.elimination.modes.problem import JointState, ModeProblem
from jaxpot.elimination.orders import PrimalGraph
from jaxpot.regions.sets import Family

_SHORT = 0.25  # In seconds.


def best_within(
    problem: ModeProblem,
    state: JointState,
    possible: Bool[np.ndarray, " state"],
    entries: int,
    random: np.random.Generator,
    effort: Effort,
) -> JointState:
    """The best joint state among the `possible` states and those of `state`, whose weight is not 0.

    As many variables are held as it takes to keep the tables to `entries` entries, and the time
    to a small share of the `effort`.
    """
    whole = problem.whole(state)
    block = _keep(problem, whole, possible, effort)
    effort.spend(seconds_to_read(block))
    block = _keep(block, whole, block.gains(block.own(whole)) >= 0, effort)
    if (share := max(effort.left / 8, _SHORT) / seconds_to_plan(block)) < 1:
        band = PrimalGraph.of(block.structure).banded_order()
        free = np.zeros(len(band), bool)
        free[np.roll(band, random.integers(len(band)))[: int(share * len(band))]] = True
        block = _keep(block, whole, free[block.owner], effort)
    order = block.variables[_narrow_order(PrimalGraph.of(block.structure), entries, random, effort)]
    block = _keep(block, whole, np.isin(block.variables, order)[block.owner], effort)
    order = np.searchsorted(block.variables, order).tolist()
    tree = tree_of(PrimalGraph.of(block.structure), order)
    assert tree is not None
    plan = plan_of(block.structure, tree)
    effort.spend(seconds_to_plan(block) + seconds_to_run(plan))
    # A little noise lets the search drift among equally good states.
    noisy, size = block.log_weights.copy(), 1e-13 * block.value(block.own(whole))
    noisy[len(noisy) - len(block.states) :] += size * random.random(len(block.states))
    return problem.own(block.whole(max_product(plan, noisy)[1]))


def ball(
    edges: Family, centre: int, size: int, random: np.random.Generator
) -> Int[np.ndarray, " v"]:
    """Up to `size` variables, breadth first from `centre`."""
    front = inside = np.array([centre])
    while len(front) and len(inside) < size:
        front = random.permutation(np.setdiff1d(edges[front].indices, inside))
        inside = np.append(inside, front)
    return inside[:size]


def _keep(
    problem: ModeProblem, whole: np.ndarray, possible: np.ndarray, effort: Effort
) -> ModeProblem:
    if (possible := possible | problem.agreeing(whole)).all():
        return problem
    effort.spend(seconds_to_read(problem))
    return problem.keep(possible)


def _narrow_order(
    graph: PrimalGraph, entries: int, random: np.random.Generator, effort: Effort
) -> list[int]:
    """Eliminate the smallest table first, and leave a busy variable out of any too large."""
    adjacent, bits = graph.neighbour_sets(), np.log2(graph.states).tolist()
    luck, order = (1 + random.random(len(bits))).tolist(), []

    def priority(variable: int) -> tuple[float, float, int]:
        size = bits[variable] + sum(map(bits.__getitem__, adjacent[variable]))
        return round(size, 6), luck[variable], variable

    latest = {variable: priority(variable) for variable in adjacent}
    heap, visits = sorted(latest.values()), 0
    while heap:
        size, _, variable = heap[0]
        if variable not in adjacent or heap[0] != latest[variable]:
            heapq.heappop(heap)
            continue
        if fits := size <= math.log2(entries):
            order.append(variable)
        else:
            variable = max(
                [variable, *adjacent[variable]], key=lambda v: len(adjacent[v]) * luck[v]
            )
        near = adjacent.pop(variable)
        for other in near:
            if fits:
                adjacent[other] |= near - {other}
            adjacent[other].remove(variable)
            visits += 30 + len(adjacent[other])
            latest[other] = priority(other)
            heapq.heappush(heap, latest[other])
    effort.spend(1e-7 * visits)
    return order
