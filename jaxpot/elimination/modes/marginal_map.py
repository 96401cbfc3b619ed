"""The most probable state of some variables, the query, with the others summed out.

Weighted mini-buckets that maximise the query last are exact if no bucket is split. Otherwise they
bound the weight of each candidate of a beam search, and the candidates are summed exactly in turn,
which lowers the bound. Between ever larger mini-buckets, blocks of the query are chosen anew.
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
from jaxpot.elimination.modes import blocks, costs
from jaxpot.elimination.modes.problem import ROUNDING, BoundedState, JointState, ModeProblem
from jaxpot.elimination.modes.relaxation import candidates
from jaxpot.elimination.modes.search import best_states
from jaxpot.elimination.simplify import restrict
from jaxpot.inference.status import ConvergenceError
from jaxpot.regions.clusters import neighbours

_FIRST_TURN = 0.1  # In seconds.
_SECONDS_PER_BYTE = 1e-8  # A turn of so long for each byte fills the memory.
_TRIED_IN_A_BLOCK = 3
_SOFTNESS = 0.5  # In nats.


def best_queries(
    problem: ModeProblem, query: Bool[np.ndarray, " variable"], effort: Effort, memory: float
) -> Iterator[BoundedState]:
    """The best answer after each step. There is none if no state has positive weight."""
    check_memory(memory)
    # Constants in the tables would round away the differences between states.
    search, offset = _Search(problem.centred(), query, effort, memory), problem.upper_bound()
    for _ in search.steps():
        if search.state is not None:
            margin = ROUNDING * abs(search.bound)
            is_proved = search.bound <= search.value + margin
            value, bound = search.value + offset, search.bound + margin + offset
            bound = value if is_proved else np.nextafter(bound, np.inf)
            yield BoundedState(problem.whole(search.state), value, bound)
            if is_proved or effort.left <= 0:
                return


class _Search:
    """The best state of the query so far, within a joint state, and a bound.

    Attributes:
        value: the logarithm of the state's summed weight, or NaN if that sum is too wide.
    """

    def __init__(
        self, problem: ModeProblem, query: np.ndarray, effort: Effort, memory: float
    ) -> None:
        self._problem, self._query, self._effort, self._memory = problem, query, effort, memory
        self._random, self._block_size = np.random.default_rng(0), 4.0
        self.state: JointState | None = None
        self.value, self.bound = math.nan, math.inf
        self._tried: set[bytes] = set()
        self._plan, self._sum_seconds = None, math.inf

    def steps(self) -> Iterator[None]:
        """Each `yield` is a point at which to report or to stop."""
        for number in itertools.count():
            turn = min(_FIRST_TURN * 3**number, max(self._effort.left / 2, _FIRST_TURN))
            yield from self._search_beam(turn)
            if self.state is None:
                return
            if self._plan is None and _FIRST_TURN * 3**number > _SECONDS_PER_BYTE * self._memory:
                return  # Larger tables would not fit, and no two states can be compared.
            if self._plan is not None and number == 2:
                yield self._try_the_joint_mode(2 * turn)
            stop = self._effort.left - turn / 2
            while self._plan is not None and self._effort.left > stop:
                yield self._improve_block(turn / 16)

    def _search_beam(self, seconds: float) -> Iterator[None]:
        floor = float(np.fmax(self.value, -np.inf))
        found = candidates(
            self._problem, self._query, floor, _SOFTNESS, seconds, self._memory, self._effort
        )
        is_first, is_lower = self.state is None, found.bound_from(0) < self.bound
        self.bound = min(self.bound, found.bound_from(0))
        if self.bound == -np.inf:
            return
        if found.is_exact and len(found.states):
            self.state, self.value = found.states[0], float(found.bounds[0])
            self.bound = self.value
            yield
        if is_first:
            self._plan_the_sum()
        if self._plan is None:
            if is_lower:
                self._find_feasible(found.states[0] if len(found.states) else None)
            yield
            return
        stop = self._effort.left - seconds
        for number, state in enumerate(found.states):
            self._offer(state)
            self.bound = min(self.bound, float(np.fmax(self.value, found.bound_from(number + 1))))
            yield
            if self._effort.left < stop or found.bounds[number] <= self.value:
                break
        if self.state is None:
            self._find_feasible(None)
        yield

    def _plan_the_sum(self) -> None:
        """Every state of the query leaves a sum of the same structure."""
        problem = self._problem
        given = restrict(problem.structure, self._given(np.zeros_like(problem.starts), self._query))
        self._effort.spend(costs.seconds_to_seek_a_tree(problem))
        with contextlib.suppress(TooWideError):
            plan = plan_for(given.structure, self._memory)
            seconds = 3 * costs.seconds_to_run(plan) + costs.seconds_to_read(problem)
            if not self._effort.is_timed or seconds < max(self._effort.left, 1):
                self._plan, self._sum_seconds = plan, seconds

    def _find_feasible(self, guide: JointState | None) -> None:
        problem = self._problem
        scores = None if guide is None else 1.0 * self._given(guide, self._query)
        try:
            state = feasible_state(problem.structure, problem.log_weights, self._effort, scores)
        except ConvergenceError:
            if self.state is None:
                raise
            return
        if state is not None and self._plan is not None:
            self._offer(state)
        else:
            self.state = state

    def _try_the_joint_mode(self, seconds: float) -> None:
        """Where there are many zeros, the beam finds few states that are as good."""
        attempt = Effort(seconds if self._effort.is_timed else None, seconds)
        with contextlib.suppress(ConvergenceError):
            *_, last = best_states(self._problem, attempt, min(self._memory, 2**26), None, False)
            self._offer(self._problem.own(last.state))
        self._effort.spend(attempt.total - attempt.left)

    def _improve_block(self, seconds: float) -> None:
        """Free some neighbours in the query: more of them for as long as that stays exact."""
        problem, random, state = self._problem, self._random, self.state
        assert state is not None
        centre = int(random.choice(np.flatnonzero(self._query)))
        near = blocks.ball(neighbours(problem.structure), centre, len(state), random)
        held = self._query.copy()
        held[near[self._query[near]][: math.ceil(self._block_size)]] = False
        block = problem.keep(self._given(state, held))
        self._effort.spend(2 * costs.seconds_to_read(problem))
        free = np.isin(block.variables, problem.variables[self._query])
        found = candidates(block, free, self.value, _SOFTNESS, seconds, self._memory, self._effort)
        size = self._block_size * (1.5 if found.is_exact else 0.8)
        self._block_size = min(max(size, 2), self._query.sum())
        for state in found.states[:_TRIED_IN_A_BLOCK]:
            self._offer(problem.own(block.whole(state)))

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
