"""The most probable state of a model that is too wide, or too slow, for a junction tree.

Four methods take turns, each for twice as long as in the round before. The dual of the linear
relaxation and weighted mini-buckets lower the bound and suggest states. Annealing and exact
maximisation over blocks improve the state. States that the bound shows to be worse than the best
one found are ruled out, and what is left often fits in a junction tree.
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
from jaxpot.elimination.modes import blocks
from jaxpot.elimination.modes.annealing import Annealer
from jaxpot.elimination.modes.dual import Dual, short_loops
from jaxpot.elimination.modes.problem import ROUNDING, Answer, JointState, PerState, Problem
from jaxpot.elimination.modes.relaxation import relax
from jaxpot.inference.status import ConvergenceError
from jaxpot.regions.clusters import neighbours

_FIRST_TURN, _QUICK = 0.25, 1.0  # In seconds.
_TEMPERATURES = 8
_REPLICAS = 16
_BLOCK_TABLE = 2**14
_LARGEST_BLOCK = 2000


def best_states(
    problem: Problem,
    effort: Effort,
    memory: float,
    clusters: Sequence[np.ndarray] | None,
    progress: bool | None,
) -> Iterator[Answer]:
    """The best answer after each step. There is none if no state has positive weight."""
    check_memory(memory)
    plan, cost = None, math.inf
    if clusters is None:
        with contextlib.suppress(TooWideError):
            plan = plan_for(problem.structure, memory)
            cost = blocks.seconds_to_run(plan)
        effort.spend(4 * blocks.seconds_to_plan(problem))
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
            yield Answer(problem.whole(state), value, value)


class _Search:
    """The best state so far, and a bound on every state's log-weight.

    Args:
        clusters: the regions of the dual, as rows of the whole model's variables. By default they
            are the factors, and from the second round on the short loops too.
    """

    def __init__(
        self,
        problem: Problem,
        first: JointState,
        effort: Effort,
        memory: float,
        clusters: Sequence[np.ndarray] | None,
    ) -> None:
        self._problem = problem.centred()
        self._offset = problem.upper_bound()
        self._state, self._value, self._bound = first, self._problem.value(first), 0.0
        self._effort, self._memory, self._clusters = effort, memory, clusters
        self._random = np.random.default_rng(0)
        self._table = int(min(_BLOCK_TABLE, max(memory / 2**10, 2)))
        self._states_when_too_wide = len(problem.states)

    def answers(self) -> Iterator[Answer]:
        """The best answer after each step, until it is proved or the effort is spent."""
        for _ in itertools.chain([None], self._steps()):
            value, state = self._value + self._offset, self._problem.whole(self._state)
            yield Answer(state, value, self._bound + self._offset if self._gap else value)
            if not self._gap or self._effort.left <= 0:
                return

    @property
    def _gap(self) -> float:
        gap = self._bound - self._value
        return gap if gap > 4 * ROUNDING * abs(self._value) else 0.0

    def _steps(self) -> Iterator[None]:
        for number in itertools.count():
            turn = min(_FIRST_TURN * 2**number, max(self._effort.left / 4, _FIRST_TURN))
            yield from self._descend(turn, with_loops=number > 0)
            yield self._finish(4 * turn)
            yield from self._anneal(turn)
            yield from self._improve_blocks(turn)
            if number:
                yield self._relax(turn)

    def _descend(self, seconds: float, with_loops: bool) -> Iterator[None]:
        """Lower the dual at falling temperatures, decode it, and rule states out."""
        # No table has a positive entry, so one that is below the best total is in no better state.
        weights = self._problem.log_weights
        weights = np.where(weights < self._value * (1 + ROUNDING), -np.inf, weights)
        self._problem = dataclasses.replace(self._problem, log_weights=weights)
        margin = ROUNDING * abs(self._value)
        if self._clusters is not None:
            clusters = self._problem.own_rows(self._clusters)
        else:
            clusters = short_loops(self._problem, seconds, self._memory) if with_loops else []
        dual, temperature = Dual(self._problem, clusters), math.inf
        self._effort.spend(dual.seconds_to_build)
        for phase in range(_TEMPERATURES):
            regions = sum(map(len, dual.problem.structure.scopes)) + len(dual.problem.variables)
            temperature = min(temperature / 2.5, self._gap / regions)
            sweeps = math.ceil(seconds / _TEMPERATURES / dual.seconds)
            for sweep in range(min(sweeps, 1000) + 1):
                dual.sweep(temperature if sweep < min(sweeps, 1000) else 0)
                self._effort.spend(dual.seconds)
            bound, losses = dual.problem.upper_bound() + margin, dual.problem.losses()
            self._effort.spend(blocks.seconds_to_read(dual.problem))
            self._bound = min(self._bound, bound)
            yield self._decode(-losses, seconds, thoroughly=phase % 4 == 3)
            possible = (bound - losses >= self._value) | self._agreeing(self._state)
            if possible.mean() < 0.8 or (phase == _TEMPERATURES - 1 and not possible.all()):
                self._keep(possible)
                yield
                dual = Dual(dual.problem.keep(possible))
                self._effort.spend(dual.seconds_to_build)

    def _decode(self, scores: PerState, seconds: float, thoroughly: bool) -> None:
        problem = self._problem
        ranks = problem.ranks(scores)
        self._offer(state := np.flatnonzero(ranks == 0) - problem.starts)
        if not thoroughly:
            return
        if problem.value(state) == -np.inf:
            attempt = Effort(None, seconds / 4)
            with contextlib.suppress(ConvergenceError):
                self._offer(feasible_state(problem.structure, problem.log_weights, attempt, scores))
            self._effort.spend(attempt.total - attempt.left)
        self._improve(ranks == 0)

    def _finish(self, seconds: float) -> None:
        """Solve what is left exactly, if it has shrunk enough."""
        problem = self._problem
        if len(problem.states) > 0.9 * self._states_when_too_wide:
            return
        self._effort.spend(4 * blocks.seconds_to_plan(problem))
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
        self._effort.spend(5 * blocks.seconds_to_read(problem) + annealer.seconds(50))
        changes = np.abs(annealer.scores(self._state))
        changes = changes[changes > 1e-6 * self._gap / len(changes)]
        sweeps = int(0.7 * seconds / annealer.seconds(_REPLICAS))
        if not len(changes) or sweeps < 10:
            return
        replicas = np.repeat(self._state[:, None], _REPLICAS, axis=1)
        coldest, hottest = np.quantile(changes, [0.05, 0.5]) * [0.2, 0.5]
        for temperature in [*np.geomspace(hottest, coldest, sweeps), 0, 0]:
            annealer.sweep(replicas, temperature, self._random)
            self._effort.spend(annealer.seconds(_REPLICAS))
            if self._effort.left <= 0:
                break
        stop = self._effort.left - 0.3 * seconds
        for state in sorted(replicas.T, key=problem.value, reverse=True):
            self._offer(state)
            yield self._improve(self._agreeing(state))
            if self._effort.left < stop:
                return

    def _improve_blocks(self, seconds: float) -> Iterator[None]:
        problem, random, stop = self._problem, self._random, self._effort.left - seconds
        edges, count = neighbours(problem.structure), problem.structure.variables
        while self._effort.left > stop:
            size = math.ceil(min(count, _LARGEST_BLOCK) * 8 ** -random.random())
            free = np.zeros(count, bool)
            free[blocks.ball(edges, int(random.integers(count)), size, random)] = True
            possible = free[problem.owner]
            if problem.structure.states.max() > 4 and random.random() < 0.7:
                # Many variables with few states each: those in one state, or in the best few.
                label = problem.states == random.choice(problem.states)
                possible &= label | (problem.ranks(random.random(len(possible))) == 0) * (
                    random.random() < 0.3
                )
            yield self._improve(possible)

    def _relax(self, seconds: float) -> None:
        problem, every = self._problem, np.ones(self._problem.structure.variables, bool)
        if 8 * blocks.seconds_to_plan(problem) < self._effort.left:
            softness = self._gap / len(every)
            bound, state, _ = relax(problem, every, softness, seconds, self._memory, self._effort)
            self._bound = min(self._bound, bound + ROUNDING * abs(self._value))
            self._offer(state)
            self._improve(self._agreeing(state))

    def _improve(self, possible: np.ndarray) -> None:
        self._offer(
            blocks.best_within(
                self._problem, self._state, possible, self._table, self._random, self._effort
            )
        )

    def _offer(self, state: JointState | None) -> None:
        if state is not None and (value := self._problem.value(state)) >= self._value:
            self._state, self._value = state, value
        self._effort.spend(blocks.seconds_to_read(self._problem) / 10)

    def _agreeing(self, state: JointState) -> np.ndarray:
        return self._problem.agreeing(self._problem.whole(state))

    def _keep(self, possible: np.ndarray) -> None:
        self._effort.spend(blocks.seconds_to_read(self._problem))
        whole, self._problem = self._problem.whole(self._state), self._problem.keep(possible)
        self._state = self._problem.own(whole)
        if not len(self._state):
            self._bound = self._value
