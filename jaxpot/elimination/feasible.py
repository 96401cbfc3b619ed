"""One state of positive weight, by conflict-driven clause learning on the zeros of a model."""

import heapq
import itertools
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.inference.status import ConvergenceError
from jaxpot.models.model import total_energy
from jaxpot.regions.structure import Structure

# Boolean variable b has the literals 2b and 2b + 1, so `literal ^ 1` is the negation.
Clause = list[int]

_MOST_CUBES = 2**12  # A table with more partial states gives one clause for each zero.
_CONFLICTS_PER_RESTART = 100
_SECONDS_PER_VISIT = 4e-7


def feasible_state(
    structure: Structure,
    log_weights: Float[np.ndarray, " entry"],
    effort: Effort,
    scores: Float[np.ndarray, " state"] | None = None,
) -> Int[np.ndarray, " variable"] | None:
    """A state of positive weight, or None if there is none.

    The search tries first the states with the highest `scores`, and the variables whose best state
    leads by most. It raises a `ConvergenceError` if it meets a dead end with no `effort` left.
    """
    starts, states = flat.state_starts(structure), structure.states
    own = log_weights[flat.table_starts(structure)[-1] :]
    scores = np.where(own > -np.inf, own if scores is None else scores, -np.inf).clip(-1e30)
    variable = np.repeat(np.arange(len(states)), states)
    ranked = np.lexsort((-scores, variable))
    best, tables = ranked[starts], flat.tables(structure, log_weights)
    if total_energy(structure.scopes, tables, best - starts) + own[best].sum() > -np.inf:
        return best - starts

    # A binary variable is one Boolean. Any other has a Boolean for each state, and takes one of
    # those that are true: the zeros only ever ask for a state to be false.
    is_second = (states == 2)[variable] & (np.arange(len(own)) > starts[variable])
    literals = 2 * (np.cumsum(~is_second) - 1) + is_second
    lead = scores[best] - scores[ranked[starts + (states > 1)]]
    favoured, priority = literals[~is_second] ^ 1, np.zeros(int((~is_second).sum()))
    favoured[literals[best] >> 1] = literals[best]
    priority[literals[best] >> 1] = 2 + lead / (1 + lead)
    # Ruling out the worst states first leaves the best one that is still possible.
    rank = np.argsort(ranked) - starts[variable]
    others = (rank > 0) & (states != 2)[variable]
    priority[literals[others] >> 1] = (rank / states[variable])[others]
    solver = _Solver(favoured.tolist(), (priority * 1e-3).tolist())
    clauses = itertools.chain(
        (literals[starts[v] :][: states[v]].tolist() for v in np.flatnonzero(states != 2)),
        (literals[own == -np.inf, None] ^ 1).tolist(),
        _clauses(structure, log_weights, literals),
    )
    if not all(map(solver.add, clauses)) or not solver.solve(effort):
        return None
    is_true = np.array(solver.is_true)[literals]
    return np.lexsort((-scores, ~is_true, variable))[starts] - starts


def _clauses(
    structure: Structure, log_weights: np.ndarray, literals: Int[np.ndarray, " state"]
) -> Iterator[Clause]:
    starts = flat.state_starts(structure)
    for scopes, tables in zip(structure.scopes, flat.tables(structure, log_weights), strict=True):
        zeros = tables == -np.inf
        if not (hard := zeros.any(tuple(range(1, zeros.ndim)))).any():
            continue
        cubes = np.argwhere(_largest_cubes(zeros[hard]))
        named = cubes[:, 1:] < zeros.shape[1:]
        rows = literals[starts[scopes[hard][cubes[:, 0]]] + cubes[:, 1:] * named] ^ 1
        yield from map(list, map(itertools.compress, rows.tolist(), named.tolist()))


def _largest_cubes(zeros: Bool[np.ndarray, "factor *states"]) -> np.ndarray:
    """The forbidden partial states that name no variable in vain. One more state means "any"."""
    if math.prod(length + 1 for length in zeros.shape[1:]) > _MOST_CUBES:
        return zeros
    for axis in range(1, zeros.ndim):
        zeros = np.concatenate([zeros, zeros.all(axis, keepdims=True)], axis)
    largest = zeros.copy()
    for axis in range(1, zeros.ndim):
        np.moveaxis(largest, axis, 0)[:-1] &= ~zeros.take(-1, axis)
    return largest


class _Solver:
    """Watched literals, first-UIP learning, activities, saved phases and Luby's restarts.

    See Eén and Sörensson, "An extensible SAT-solver", 2003.
    """

    def __init__(self, favoured: list[int], activity: list[float]) -> None:
        self.is_true = [False] * (2 * len(favoured))
        self._favoured, self._activity, self._bump = favoured, activity, 1.0
        self._watches: list[list[Clause]] = [[] for _ in self.is_true]
        self._reason: list[Clause] = [[]] * len(favoured)
        self._level = [0] * len(favoured)
        self._trail: list[int] = []
        self._decisions: list[int] = []  # Their places on the trail.
        self._learnt: list[Clause] = []
        self._propagated = self._visits = 0
        self._sort_queue()

    def add(self, clause: Clause) -> bool:
        """Add a clause before the search, and return False if it is known to fail."""
        self._visits += 2 * len(clause)
        if len(clause) > 1:
            self._watch(clause)
        elif not clause or self.is_true[clause[0] ^ 1]:
            return False
        elif not self.is_true[clause[0]]:
            self._assign(clause[0], clause)
        return True

    def solve(self, effort: Effort) -> bool:
        conflicts, restarts = 0, _luby()
        next_restart, most_learnt = _CONFLICTS_PER_RESTART, 2000
        while True:
            if (conflict := self._propagate()) is None:
                if self._decide():
                    continue
                effort.spend(self._visits * _SECONDS_PER_VISIT)
                return True
            if not self._decisions:
                return False
            self._learn(conflict)
            if (conflicts := conflicts + 1) == next_restart:
                effort.spend(self._visits * _SECONDS_PER_VISIT)
                if effort.left <= 0:
                    raise ConvergenceError(
                        f"the search for a state of positive weight gave up after {conflicts} dead"
                        " ends; there may be none. Allow it more seconds"
                    )
                self._visits = 0
                next_restart += _CONFLICTS_PER_RESTART * next(restarts)
                self._back_to(0)
                self._sort_queue()
                if len(self._learnt) > most_learnt:
                    self._forget()
                    most_learnt += 300

    def _watch(self, clause: Clause) -> None:
        self._watches[clause[0]].append(clause)
        self._watches[clause[1]].append(clause)

    def _assign(self, literal: int, reason: Clause) -> None:
        self.is_true[literal] = True
        self._level[literal >> 1], self._reason[literal >> 1] = len(self._decisions), reason
        self._trail.append(literal)

    def _decide(self) -> bool:
        """Set the most active variable that is free, or return False if none is."""
        while self._queue:
            literal = self._favoured[heapq.heappop(self._queue)[1]]
            if not (self.is_true[literal] or self.is_true[literal ^ 1]):
                self._decisions.append(len(self._trail))
                self._assign(literal, [])
                return True
        return False

    def _propagate(self) -> Clause | None:
        """Set the literals that the clauses force, and return a clause that fails, if one does."""
        is_true, watches, trail = self.is_true, self._watches, self._trail
        while self._propagated < len(trail):
            false = trail[self._propagated] ^ 1
            self._propagated += 1
            self._visits += 6 + len(watches[false])
            clauses = iter(watches[false])
            kept = watches[false] = []
            for clause in clauses:
                if clause[0] == false:
                    clause[0], clause[1] = clause[1], false
                if is_true[first := clause[0]]:
                    kept.append(clause)
                    continue
                for place in range(2, len(clause)):
                    if not is_true[clause[place] ^ 1]:
                        clause[1], clause[place] = clause[place], false
                        watches[clause[1]].append(clause)
                        break
                else:
                    kept.append(clause)
                    if is_true[first ^ 1]:
                        kept.extend(clauses)
                        return clause
                    self._assign(first, clause)
        return None

    def _learn(self, clause: Clause) -> None:
        """Resolve a failed clause until one of its literals is of this level, and back up."""
        level, seen, earlier, pending = self._level, set(), [], 0
        trail = reversed(self._trail)
        while True:
            for literal in clause:
                if (variable := literal >> 1) not in seen and level[variable]:
                    seen.add(variable)
                    self._activity[variable] += self._bump
                    if level[variable] == len(self._decisions):
                        pending += 1
                    else:
                        earlier.append(literal)
            cause = next(literal for literal in trail if literal >> 1 in seen)
            if not (pending := pending - 1):
                break
            clause = self._reason[cause >> 1]

        def is_needed(literal: int) -> bool:
            reason = self._reason[literal >> 1]
            return not reason or any(x >> 1 not in seen and level[x >> 1] for x in reason)

        learnt = [cause ^ 1, *sorted(filter(is_needed, earlier), key=lambda x: -level[x >> 1])]
        self._visits += 8 * len(seen)
        self._back_to(level[learnt[1] >> 1] if len(learnt) > 1 else 0)
        if len(learnt) > 1:
            self._watch(learnt)
            self._learnt.append(learnt)
        self._assign(learnt[0], learnt)
        self._bump /= 0.95
        if self._bump > 1e100:
            self._activity, self._bump = [x / self._bump for x in self._activity], 1.0
            self._sort_queue()

    def _back_to(self, level: int) -> None:
        if level < len(self._decisions):
            self._propagated = self._decisions[level]
            for literal in self._trail[self._propagated :]:
                self.is_true[literal], self._favoured[literal >> 1] = False, literal
                heapq.heappush(self._queue, (-self._activity[literal >> 1], literal >> 1))
            del self._trail[self._propagated :], self._decisions[level:]

    def _sort_queue(self) -> None:
        self._queue = sorted((-activity, b) for b, activity in enumerate(self._activity))
        self._visits += len(self._queue)

    def _forget(self) -> None:
        """Drop the longer half of the learnt clauses."""
        self._learnt.sort(key=len)
        half = len(self._learnt) // 2
        dropped = set(map(id, self._learnt[half:]))
        self._watches = [[c for c in row if id(c) not in dropped] for row in self._watches]
        del self._learnt[half:]


def _luby() -> Iterator[int]:
    """1, 1, 2, 1, 1, 2, 4, ..., by Knuth's reluctant doubling."""
    run, length = 1, 1
    while True:
        yield length
        run, length = (run + 1, 1) if run & -run == length else (run, 2 * length)
