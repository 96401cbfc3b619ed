"""The most probable state of a model that is too wide, or too slow, for a junction tree.

Four methods take turns, which grow longer in each round, and fastest for those that paid. The dual
of the linear relaxation and a beam search on mini-buckets lower the bound and suggest states.
Annealing and exact maximisation over blocks improve the state. States that the bound shows to be
worse than the best one found are ruled out, and what is left often fits in a junction tree.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxpot.elimination.effort import Effort
from jaxpot.elimination.feasible import feasible_state
from jaxpot.elimination.junction.passes import max_product
from jaxpot.elimination.junction.plan import plan_for, plan_of
from jaxpot.elimination.junction.tree import TooWideError, check_memory, junction_tree
from jaxpot.elimination.modes import blocks, costs
from jaxpot.elimination.modes.annealing import Annealer
from jaxpot.elimination.modes.dual import DualDecomposition, short_loops
from jaxpot.elimination.modes.problem import (
    ROUNDING,
    BoundedState,
    JointState,
    ModeProblem,
    PerState,
)
from jaxpot.elimination.modes.relaxation import candidates
from jaxpot.inference.status import ConvergenceError
from jaxpot.regions.clusters import neighbours

_FIRST_TURN, _QUICK = 0.25, 1.0  # In seconds.
_TEMPERATURES, _MOST_SWEEPS = 8, 1000
_REPLICAS, _FEWEST_SWEEPS = 16, 60
_FEW_STATES = 4
_BLOCK_TABLE = 2**14
_BLOCK_SIZE = 2000


def best_states(
    problem: ModeProblem,
    effort: Effort,
    memory: float,
    clusters: Sequence[np.ndarray] | None,
    progress: bool | None,
) -> Iterator[BoundedState]:
    """The best answer after each step. There is none if no state has positive weight."""
    check_memory(memory)
    plan, cost = None, math.inf
    if clusters is None:
        with contextlib.suppress(TooWideError):
            plan = plan_for(problem.structure, memory)
            cost = costs.seconds_to_run(plan)
        effort.spend(costs.seconds_to_seek_a_tree(problem))
    if effort.is_timed and cost > max(effort.left, _QUICK):
        plan = None
    if plan is None or cost > _QUICK:
        # A slow tree waits for a short search, which answers sooner and often proves its answer.
        stop = -math.inf if plan is None else max(effort.left - cost / 4, cost * effort.is_timed)
        try:
            first = feasible_state(problem.structure, problem.log_weights, effort)
        except ConvergenceError:
            if plan is None:
                raise
        else:
            if first is None:
                return
            for answer in _Search(problem, first, effort, memory, clusters).answers():
                yield answer
                if answer.is_proved:
                    return
                if effort.left < stop:
                    break
    if plan is not None:
        value, state = max_product(plan, problem.log_weights, progress=progress)
        if (value := value + problem.constant) > -np.inf:
            yield BoundedState(problem.whole(state), value, value)


class _Search:
    """The best state so far, and a bound on every state's log-weight.

    Args:
        clusters: the regions of the dual, as rows of the whole model's variables. By default they
            are the factors, and from the second round on the short loops too.
    """

    def __init__(
        self,
        problem: ModeProblem,
        first: JointState,
        effort: Effort,
        memory: float,
        clusters: Sequence[np.ndarray] | None,
    ) -> None:
        self._problem = problem.centred()
        self._offset = problem.upper_bound()
        self._state, self._value, self._bound = first, self._problem.value(first), 0.0
        self._effort, self._memory, self._clusters = effort, memory, clusters
        # The tables as the dual left them, and the most by which rounding has changed their sum.
        self._relaxed, self._margin = self._problem, 0.0
        self._random = np.random.default_rng(0)
        self._table = int(min(_BLOCK_TABLE, max(memory / 2**10, 2)))
        self._states_when_too_wide, self._round = len(problem.states), 0

    def answers(self) -> Iterator[BoundedState]:
        """The best answer after each step, until it is proved or the effort is spent."""
        for _ in itertools.chain([None], self._steps()):
            value, state = self._value + self._offset, self._problem.whole(self._state)
            yield BoundedState(state, value, self._bound + self._offset if self._gap else value)
            if not self._gap or self._effort.left <= 0:
                return

    @property
    def _gap(self) -> float:
        gap = self._bound - self._value
        return gap if gap > 4 * ROUNDING * abs(self._value) else 0.0

    def _steps(self) -> Iterator[None]:
        """Each `yield`, here and in the methods, is a point at which to report or to stop."""
        methods = self._descend, self._anneal, self._improve_blocks, self._search_beam
        first = min(20 * costs.seconds_to_read(self._problem), self._effort.left / 4)
        turns = [max(first, _FIRST_TURN)] * len(methods)
        while True:
            for number, method in enumerate(methods):
                value, gap = self._value, self._gap
                yield from method(min(turns[number], max(self._effort.left / 2, _FIRST_TURN)))
                has_paid = self._value > value + 1e-6 * gap or self._gap < 0.95 * gap
                # Mini-buckets pay only once they are large enough.
                turns[number] *= 3.3 if method == self._search_beam else 2 if has_paid else 1.5
            self._round += 1

    def _descend(self, seconds: float) -> Iterator[None]:
        """Lower the dual at falling temperatures, decode it, and rule states out."""
        # No table has a positive entry, so one that is below the best total is in no better state.
        weights = self._problem.log_weights
        weights = np.where(weights < self._value * (1 + ROUNDING), -np.inf, weights)
        self._problem = dataclasses.replace(self._problem, log_weights=weights)
        self._margin = ROUNDING * abs(self._value)
        if self._clusters is not None:
            clusters = self._problem.own_rows(self._clusters)
        else:
            clusters = short_loops(self._problem, seconds, self._memory) if self._round else []
        dual, temperature = DualDecomposition(self._problem, clusters), math.inf
        self._effort.spend(dual.seconds_to_build)
        phases = int(np.clip(seconds / dual.seconds / 4, 2, _TEMPERATURES))
        for phases_left in reversed(range(phases)):
            regions = sum(map(len, dual.problem.structure.scopes)) + len(dual.problem.variables)
            temperature = min(temperature / 2.5, self._gap / regions)
            for _ in range(min(int(seconds / phases / dual.seconds), _MOST_SWEEPS)):
                if self._effort.left > dual.seconds:
                    dual.sweep(temperature)
                    self._effort.spend(dual.seconds)
            dual.sweep(0)
            self._effort.spend(dual.seconds)
            self._relaxed = dual.problem
            bound, losses = dual.problem.upper_bound() + self._margin, dual.problem.losses()
            self._effort.spend(costs.seconds_to_read(dual.problem))
            self._bound = min(self._bound, bound)
            yield self._offer(self._problem.best(-losses))
            if phases_left % 4 == 0:
                yield from self._decode(losses, seconds)
            possible = (bound - losses >= self._value) | self._agreeing(self._state)
            if possible.mean() < (0.8 if phases_left else 0.99):
                yield self._keep(possible)
                self._relaxed = dual.problem.keep(possible)
                if phases_left:
                    dual = DualDecomposition(self._relaxed)
                    self._effort.spend(dual.seconds_to_build)
        yield self._finish(max(min(4 * seconds, self._effort.left), _FIRST_TURN))

    def _decode(self, losses: PerState, seconds: float) -> Iterator[None]:
        """Maximise over the states that the dual likes best, and then over more of them."""
        problem, attempt = self._problem, Effort(None, seconds / 8)
        with contextlib.suppress(ConvergenceError):
            self._offer(feasible_state(problem.structure, problem.log_weights, attempt, -losses))
        self._effort.spend(attempt.total - attempt.left)
        is_best, stop = self._agreeing(problem.best(-losses)), self._effort.left - seconds / 4
        for loss in np.quantile(losses[~is_best], [0.03, 0.15, 0.4], method="lower"):
            yield self._improve(is_best | (losses <= loss))
            if self._effort.left < stop:
                return

    def _finish(self, seconds: float) -> None:
        """Solve what is left exactly, if it has shrunk enough."""
        problem = self._problem
        is_small = costs.seconds_to_plan(problem) < seconds
        if not is_small or len(problem.states) > 0.9 * self._states_when_too_wide:
            return
        self._effort.spend(costs.seconds_to_seek_a_tree(problem))
        try:
            tree = junction_tree(problem.structure, min(self._memory, 1e9 * seconds))
        except TooWideError:
            self._states_when_too_wide = len(problem.states)
            return
        self._offer(max_product(plan_of(problem.structure, tree), problem.log_weights)[1])
        self._bound = self._value

    def _anneal(self, seconds: float) -> Iterator[None]:
        """Cool some states, and cross each exactly with the best."""
        problem, annealer = self._problem, Annealer(self._problem)
        self._effort.spend(3 * costs.seconds_to_read(problem) + annealer.seconds(30))
        # The temperatures follow the least that it costs each variable to change its state.
        changes = np.abs(annealer.scores(self._state))
        barriers = -problem.largest(
            np.where(changes > 1e-6 * self._gap / len(changes), -changes, -np.inf)
        )
        if not len(barriers := barriers[barriers < np.inf]):
            return
        count = _REPLICAS
        while count > 1 and _FEWEST_SWEEPS * annealer.seconds(count) > seconds:
            count //= 2
        replicas = np.repeat(self._state[:, None], count, axis=1)
        coldest, hottest = np.quantile(barriers, [0.05, 0.5]) * [0.2, 0.5]
        sweeps = int(0.7 * min(seconds, max(self._effort.left, 0)) / annealer.seconds(count))
        # Most sweeps are warm, where the largest terms are settled.
        cooling = np.linspace(0, 1, sweeps) ** 2
        for temperature in [*hottest * (coldest / hottest) ** cooling, 0, 0]:
            annealer.sweep(replicas, temperature, self._random)
            self._effort.spend(annealer.seconds(count))
            if self._effort.left <= 0:
                break
        stop = self._effort.left - 0.3 * seconds
        for state in sorted(replicas.T, key=problem.value, reverse=True):
            yield self._offer(state)
            yield self._improve(self._agreeing(state))
            if self._effort.left < stop:
                return

    def _improve_blocks(self, seconds: float) -> Iterator[None]:
        problem, random, stop = self._problem, self._random, self._effort.left - seconds
        edges, count = neighbours(problem.structure), problem.structure.variables
        while self._effort.left > stop:
            size = math.ceil(min(count, _BLOCK_SIZE + count // 20) * 8 ** -random.random())
            free = np.zeros(count, bool)
            free[blocks.ball(edges, int(random.integers(count)), size, random)] = True
            possible = free[problem.owner]
            if problem.structure.states.max() > _FEW_STATES and random.random() < 0.7:
                # Far more variables fit if each may only stay, or move to one label.
                possible &= problem.states == random.choice(problem.states[possible])
            yield self._improve(possible)

    def _search_beam(self, seconds: float) -> Iterator[None]:
        problem, every = self._relaxed, np.ones(self._problem.structure.variables, bool)
        if not self._round or 8 * costs.seconds_to_plan(problem) > self._effort.left:
            return
        softness = self._gap / len(every)
        found = candidates(
            problem, every, self._value, softness, seconds, self._memory, self._effort
        )
        self._bound = min(self._bound, found.bound_from(0) + self._margin)
        for state in found.states[:1]:
            yield self._offer(state)
        yield

    def _improve(self, possible: np.ndarray) -> None:
        self._offer(
            blocks.best_within(
                self._problem, self._state, possible, self._table, self._random, self._effort
            )
        )

    def _offer(self, state: JointState | None) -> None:
        if state is not None and (value := self._problem.value(state)) >= self._value:
            self._state, self._value = state, value
        self._effort.spend(costs.seconds_to_read(self._problem) / 10)

    def _agreeing(self, state: JointState) -> np.ndarray:
        return self._problem.agreeing(self._problem.whole(state))

    def _keep(self, possible: np.ndarray) -> None:
        self._effort.spend(costs.seconds_to_read(self._problem))
        whole, self._problem = self._problem.whole(self._state), self._problem.keep(possible)
        self._state = self._problem.own(whole)
        if not len(self._state):
            self._bound = self._value
