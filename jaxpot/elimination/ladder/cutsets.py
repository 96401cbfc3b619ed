"""Cutset conditioning: fix some variables, sum exactly over the rest, and repeat.

All the cutset's joint states give Z exactly, in less memory and more time than one junction tree.
Some of them give a lower bound.
"""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import logsumexp

from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.junction.passes import sum_product, total_weight
from jaxpot.elimination.junction.plan import SECONDS_PER_ENTRY, plan_of
from jaxpot.elimination.junction.tree import JunctionTree, tree_of
from jaxpot.elimination.orders import PrimalGraph, min_fill_cost, min_fill_orders
from jaxpot.elimination.simplify import restrict
from jaxpot.progress import bar
from jaxpot.regions.structure import Structure

_BATCH_MEMORY = 2**25


class Conditioning:
    """A cutset, with a junction tree for the other variables."""

    def __init__(
        self,
        structure: Structure,
        cutset: Bool[np.ndarray, " variable"],
        tree: JunctionTree,
        memory: float,
    ) -> None:
        rest = restrict(structure, flat.agreeing(structure, np.where(cutset, 0, -1)))
        self._entries, self._selector = rest.entries, flat.Selector(structure)
        self._plan, self._variables = plan_of(rest.structure, tree), structure.variables
        self._batch = int(max(min(memory, _BATCH_MEMORY) // self._plan.memory, 1))
        self.cutset, self._states = np.flatnonzero(cutset), structure.states[cutset].tolist()

    def cost(self, joint_states: int | None = None) -> float:
        """The nominal seconds for so many joint states of the cutset, by default all."""
        count = math.prod(self._states) if joint_states is None else joint_states
        batch = min(count, self._batch)
        return -(-count // batch) * (self._plan.cost(batch) + 3e-8 * batch * len(self._entries))

    def sum(
        self, log_weights: np.ndarray, effort: Effort | None = None, progress: bool | None = False
    ) -> tuple[float, np.ndarray]:
        """ln Z and the marginals, or a `TimeoutError` once it is clear that time will run out."""
        log_partition, marginals = -np.inf, np.zeros_like(log_weights)
        count, allowed = math.prod(self._states), 0.0 if effort is None else effort.left
        with bar(count, " states", progress) as shown:
            for start in range(0, count, self._batch):
                if effort is not None and effort.is_timed:
                    spent = allowed - effort.left
                    if spent > allowed / 10 and spent * count > allowed * start:
                        raise TimeoutError
                numbers = np.arange(start, min(start + self._batch, count))
                entries = self._given(np.array(np.unravel_index(numbers, (1, *self._states)))[1:])
                logs, given = sum_product(self._plan, log_weights[entries])
                if (total := np.logaddexp.reduce(logs, initial=log_partition)) > -np.inf:
                    given *= np.exp(logs - total)
                    marginals *= np.exp(log_partition - total)
                    marginals += np.bincount(entries.ravel(), given.ravel(), len(marginals))
                    log_partition = float(total)
                shown.update(len(numbers))
        return log_partition, marginals

    def partial_sum(
        self, log_weights: np.ndarray, states: Int[np.ndarray, "variable count"], effort: Effort
    ) -> float:
        """The log of the weight of all that agrees on the cutset with one of the first `states`."""
        logs = []
        for batch in self._distinct(states[self.cutset]):
            logs.append(total_weight(self._plan, log_weights[self._given(batch)]))
            effort.spend(0.6 * self.cost(batch.shape[1]))
            if effort.left <= 0:
                break
        return float(np.asarray(logsumexp(np.concatenate(logs))))

    def _distinct(self, states: np.ndarray) -> Iterator[np.ndarray]:
        firsts = list({row.tobytes(): row for row in states.T}.values())
        for start in range(0, len(firsts), self._batch):
            yield np.array(firsts[start : start + self._batch]).T

    def _given(self, fixed: Int[np.ndarray, "cutset count"]) -> Int[np.ndarray, "entry count"]:
        """Where the other variables' model lies in the whole, for each state of the cutset."""
        states = np.zeros((self._variables, fixed.shape[1]), int)
        states[self.cutset] = fixed
        offsets = self._selector.offsets(states)[self._selector.table_of[self._entries]]
        return offsets + self._entries[:, None]


def affordable_conditioning(
    structure: Structure, orders: list[list[int]], memory: float, effort: Effort
) -> Conditioning | None:
    """One whose whole sum takes less than the effort left, if a greedy search finds it.

    Each step fixes the variable that adds least to the total work for the memory that it saves.
    """
    graph, cutset = PrimalGraph.of(structure), np.zeros(structure.variables, bool)
    copies, search = 1, effort.part(0.15)
    while True:
        trees = filter(None, (tree_of(graph, order) for order in orders))
        tree = min(trees, key=lambda tree: tree.memory, default=None)
        search.spend(2 * min_fill_cost(graph))
        if (
            tree is None
            or search.left < 0
            or copies * tree.entries * SECONDS_PER_ENTRY > effort.left
        ):
            return None
        if tree.memory <= memory:
            found = Conditioning(structure, cutset, tree, memory)
            return found if found.cost() < 0.9 * effort.left else None
        if len(tree.order) <= 2:
            return None
        variable = _best_to_fix(tree, graph.states)
        cutset[variable], copies = True, copies * int(graph.states[variable])
        graph = graph.within(~cutset)
        orders = [[v for v in tree.order if v != variable], graph.banded_order().tolist()]
        orders += min_fill_orders(graph, 2, shallow=True)


def narrowing_conditioning(
    structure: Structure, order: list[int], entries: int, memory: float
) -> Conditioning:
    """One in which no clique has more than `entries`, however many variables that fixes."""
    graph, cutset = PrimalGraph.of(structure), np.zeros(structure.variables, bool)
    adjacent, states = graph.neighbour_sets(), structure.states.tolist()
    position = {variable: place for place, variable in enumerate(order)}
    for variable in order:
        if variable not in adjacent:
            continue
        later = sorted(
            filter(adjacent.__contains__, adjacent.pop(variable)), key=position.__getitem__
        )
        size = states[variable] * math.prod(map(states.__getitem__, later))
        while size > entries and later:
            # The variable that leaves last would widen the most cliques.
            size //= states[fixed := later.pop()]
            cutset[fixed] = True
            del adjacent[fixed]
        if later:
            adjacent[later[0]].update(later[1:])
    tree = tree_of(graph.within(~cutset), [v for v in order if not cutset[v]])
    assert tree is not None
    return Conditioning(structure, cutset, tree, memory)


def _best_to_fix(tree: JunctionTree, states: Int[np.ndarray, " variable"]) -> int:
    held: Float[np.ndarray, " variable"] = np.zeros(len(states))
    for members, _ in tree.cliques:
        held[list(members)] += states[list(members)].prod(dtype=float)
    left = 1 - held / tree.entries * (1 - 1 / states)
    return int(np.argmin(np.log(left) / np.log(np.maximum(states, 2))))
