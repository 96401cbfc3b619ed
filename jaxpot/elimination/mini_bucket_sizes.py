"""The largest weighted mini-buckets that a given effort and memory allow."""

from jaxpot.elimination.buckets import Buckets, split_buckets
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.orders import PrimalGraph, min_fill_cost, min_fill_orders
from jaxpot.elimination.weighted_buckets import BYTES_PER_ENTRY, SECONDS_PER_ENTRY, WeightedBuckets
from jaxpot.regions.structure import Structure

_MOST_ORDERS = 12
_PASSES, _MOST_PASSES = 6, 30


def candidate_orders(structure: Structure, effort: Effort) -> list[list[int]]:
    """Min-fill orders for as long as the effort lasts, and a banded one."""
    graph = PrimalGraph.of(structure)
    orders, cost = [], min_fill_cost(graph)
    found = min_fill_orders(graph, _MOST_ORDERS, shallow=True)
    while cost < effort.left and (order := next(found, None)) is not None:
        orders.append(order)
        effort.spend(cost)
    return [*orders, graph.banded_order().tolist()]


def splitting_cost(structure: Structure) -> float:
    """The nominal seconds of `split_buckets`. Planning their sums takes three times as long."""
    return 2e-5 * structure.variables + 8e-6 * sum(map(len, structure.scopes))


def largest_buckets(
    structure: Structure, orders: list[list[int]], memory: float, effort: Effort
) -> Buckets:
    """Those with the fewest splits that can be tightened with the effort that is left."""
    most = max(min(memory / BYTES_PER_ENTRY, effort.left / (_PASSES * SECONDS_PER_ENTRY)), 1)
    search, cost = effort.part(0.25), splitting_cost(structure)
    best = buckets_within(structure, orders[0], most, search, cost)
    for order in orders[1:]:
        if best.splits and search.left > 0:
            found = split_buckets(structure, order, best.limit)
            search.spend(cost)
            if found.splits < best.splits and found.entries <= max(most, best.entries):
                best = found
    return best


def buckets_within(
    structure: Structure, order: list[int], entries: float, effort: Effort, cost: float
) -> Buckets:
    """Buckets of at most so many entries in all, or else the smallest. Each try has that `cost`."""
    limit = entries
    while True:
        buckets = split_buckets(structure, order, int(limit))
        effort.spend(cost)
        if buckets.entries <= entries or limit < 2:
            return buckets
        limit /= max(2, buckets.entries / entries)


def tighten(buckets: WeightedBuckets, effort: Effort) -> None:
    """Make passes until they gain little or the effort is spent, but at least one."""
    step = 0.8
    for _ in range(_MOST_PASSES):
        before = buckets.bound
        gain = before - buckets.tighten(step=step) if before > -float("inf") else 0
        effort.spend(buckets.pass_cost)
        if effort.left < buckets.pass_cost or 0 < gain < 1e-3 or step < 0.2:
            break
        if not gain > 0:  # Zeros can make the matching overshoot.
            step /= 2
