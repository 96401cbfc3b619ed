"""The most probable state of some variables, the query, with the others summed out.

Weighted mini-buckets that maximise the query last give a bound and a state, and are exact once no
bucket is split. Between ever larger ones, blocks of the query are chosen anew with the rest held.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool

from jaxpot.elimination.effort import Effort
from jaxpot.elimination.feasible import feasible_state
from jaxpot.elimination.junction.passes import sum_product
from jaxpot.elimination.junction.plan import plan_for
from jaxpot.elimination.junction.tree import TooWideError, check_memory
from jaxpot.elimination.modes import blocks
from jaxpot.elimination.modes.problem import ROUNDING, Answer, JointState, Problem
from jaxpot.elimination.modes.relaxation import relax
from jaxpot.elimination.simplify import restrict
from jaxpot.inference.status import ConvergenceError
from jaxpot.regions.clusters import neighbours

_FIRST_TURN = 0.1  # In seconds.


def best_queries(
    problem: Problem, query: Bool[np.ndarray, " variable"], effort: Effort, memory: float
) -> Iterator[Answer]:
    """The best answer after each step. There is none if no state has positive weight."""
    check_memory(memory)
    search = _Search(problem, query, effort, memory)
    for _ in search.steps():
        if search.state is not None:
            margin = ROUNDING * abs(search.bound)
            is_proved = search.bound <= search.value + margin
            bound = search.value if is_proved else search.bound + margin
            yield Answer(problem.whole(search.state), search.value, bound)
            if is_proved or effort.left <= 0:
                return


class _Search:
    """The best state of the query so far, within a joint state, and a bound.

    Attributes:
        value: the logarithm of the state's summed weight, or NaN if that sum is too wide.
    """

    def __init__(self, problem: Problem, query: np.ndarray, effort: Effort, memory: float) -> None:
        self._problem, self._query, self._effort, self._memory = problem, query, effort, memory
        self._random, self._block_size = np.random.default_rng(0), 4.0
        self.state: JointState | None = None
        self.value, self.bound = math.nan, math.inf
        self._tried: set[bytes] = set()
        self._plan, self._sum_seconds = None, math.inf

    def steps(self) -> Iterator[None]:
        problem, effort = self._problem, self._effort
        self._relax(_FIRST_TURN)
        if self.bound == -np.inf:
            return
        if self.state is None and not self._find_feasible():
            return
        yield
        candidates = np.log2(problem.structure.states[self._query]).sum()
        for number in itertools.count(1):
            turn = min(_FIRST_TURN * 3**number, max(effort.left / 2, _FIRST_TURN))
            if candidates < math.log2(2 * turn / min(self._sum_seconds, 1e9)):
                yield from self._enumerate()
            yield self._relax(turn)
            if self._plan is None and 3**number * _FIRST_TURN > 1e-8 * self._memory:
                return  # Larger tables would not fit, and no two states can be compared.
            stop = effort.left - turn
            while self._plan is not None and effort.left > stop:
                yield self._improve_block(turn / 16)

    def _relax(self, seconds: float) -> None:
        share = (self.bound - self.value) / max(self._query.sum(), 1)
        softness = max(float(np.fmin(share, 0.3)), 1e-3)
        bound, state, is_exact = relax(
            self._problem, self._query, softness, seconds, self._memory, self._effort
        )
        if is_exact:
            self.state, self.value, self.bound = state, bound, bound
            return
        if self.bound == math.inf:
            self._plan_the_sum(state)
        is_lower, self.bound = bound < self.bound, min(self.bound, bound)
        if self._plan is not None:
            self._offer(state)
        elif is_lower or self.state is None:
            with contextlib.suppress(ConvergenceError):
                self._find_feasible(state)

    def _plan_the_sum(self, state: JointState) -> None:
        """Every state of the query leaves a sum of the same structure."""
        given = restrict(self._problem.structure, self._given(state, self._query))
        self._effort.spend(4 * blocks.seconds_to_plan(self._problem))
        with contextlib.suppress(TooWideError):
            plan = plan_for(given.structure, self._memory)
            seconds = 3 * blocks.seconds_to_run(plan) + blocks.seconds_to_read(self._problem)
            if not self._effort.is_timed or seconds < max(self._effort.left, 1):
                self._plan, self._sum_seconds = plan, seconds

    def _find_feasible(self, guide: JointState | None = None) -> bool:
        problem = self._problem
        scores = None if guide is None else 1.0 * problem.agreeing(problem.whole(guide))
        state = feasible_state(problem.structure, problem.log_weights, self._effort, scores)
        if state is not None and self._plan is not None:
            self._offer(state)
        elif state is not None:
            self.state = state
        return state is not None

    def _enumerate(self) -> Iterator[None]:
        state = np.zeros(len(self._query), int)
        for chosen in np.ndindex(*self._problem.structure.states[self._query]):
            state[self._query] = chosen
            yield self._offer(state.copy())
        self.bound = self.value
        yield

    def _improve_block(self, seconds: float) -> None:
        """Free some neighbours in the query: more of them for as long as that stays exact."""
        problem, random, state = self._problem, self._random, self.state
        assert state is not None
        centre = int(random.choice(np.flatnonzero(self._query)))
        near = blocks.ball(neighbours(problem.structure), centre, len(state), random)
        held = self._query.copy()
        held[near[self._query[near]][: math.ceil(self._block_size)]] = False
        block = problem.keep(self._given(state, held))
        self._effort.spend(2 * blocks.seconds_to_read(problem))
        free = np.isin(block.variables, problem.variables[self._query])
        _, found, is_exact = relax(block, free, 0.1, seconds, self._memory, self._effort)
        size = self._block_size * (1.5 if is_exact else 0.8)
        self._block_size = min(max(size, 2), self._query.sum())
        self._offer(problem.own(block.whole(found)))

    def _offer(self, state: JointState) -> None:
        assert self._plan is not None
        if (key := state[self._query].astype(int).tobytes()) in self._tried:
            return
        self._tried.add(key)
        problem = self._problem
        entries = restrict(problem.structure, self._given(state, self._query)).entries
        value = sum_product(self._plan, problem.log_weights[entries, None])[0][0] + problem.constant
        self._effort.spend(self._sum_seconds)
        if value > (-np.inf if self.state is None else self.value):
            self.state, self.value = state, float(value)

    def _given(self, state: JointState, held: np.ndarray) -> Bool[np.ndarray, " state"]:
        problem = self._problem
        return problem.agreeing(problem.whole(state)) | ~held[problem.owner]
