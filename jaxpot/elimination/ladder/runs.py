"""Estimates from independent runs of a sampler, with their errors."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxpot.elimination.ladder.simplified import Simplified
from jaxpot.elimination.particles import Particles, Sampler

GROUPS = 8
_CHUNK = 2**18


class SamplingRuns:
    """Runs of one size, each weighted by its estimate of Z.

    They are dealt into a few groups, and the errors come from leaving out one group at a time.

    Attributes:
        states: some of the last particles that had weight.
    """

    def __init__(
        self,
        problem: Simplified,
        sampler: Sampler,
        particles: int,
        guess: Float[np.ndarray, " state"],
    ) -> None:
        self.problem, self.sampler, self.particles, self.guess = problem, sampler, particles, guess
        self.count, self.states = 0, np.zeros((problem.structure.variables, 0), int)
        self._normalisers: Sequence[float] = ()
        self._marginals = np.zeros_like(problem.log_weights)
        self._group_logs = np.full(GROUPS, -np.inf)
        self._group_marginals = np.zeros((GROUPS, len(guess)))

    @property
    def samples(self) -> int:
        return self.count * self.particles

    @property
    def cost(self) -> float:
        """The nominal seconds of one run."""
        return run_cost(self.problem, self.sampler, self.particles)

    def add(self, random: np.random.Generator) -> None:
        particles = self.sampler.draw(self.particles, random)
        group, self.count = self.count % GROUPS, self.count + 1
        if (log := particles.log_partition) == -np.inf:
            return
        found, self._normalisers = self._frequencies(particles), particles.normalisers
        _, self._marginals = _pooled(self._total, self._marginals, log, found)
        self._group_logs[group], self._group_marginals[group] = _pooled(
            self._group_logs[group],
            self._group_marginals[group],
            log,
            self.problem.states_of(found),
        )
        kept = min(1024, 1 + 2**22 // len(self.problem.selector.starts))
        alive = np.flatnonzero(particles.log_weights > -np.inf)
        self.states = particles.states[:, random.permutation(alive)[:kept]]

    @property
    def log_partition(self) -> float:
        return self._total - np.log(max(self.count, 1))

    @property
    def marginals(self) -> Float[np.ndarray, " entry"]:
        """An entry that no particle met is not impossible, so it gets a little of the guess."""
        unseen = np.minimum(self.problem.independent(self.guess), 0.1 / self.samples)
        return self.problem.selector.normalised(np.where(self._marginals, self._marginals, unseen))

    @property
    def standard_error(self) -> float:
        """Of ln Z. It is inf if one group has most of the weight, since more may be unseen."""
        if self.count < GROUPS or self._total == -np.inf or self._shares.max() > 0.5:
            return np.inf
        runs_left = self.count - np.bincount(np.arange(self.count) % GROUPS)
        return float(np.sqrt(_jackknife(np.log((1 - self._shares) / runs_left))))

    @property
    def marginal_error(self) -> float:
        """The typical standard error of a variable's marginal."""
        if self.standard_error == np.inf:
            return np.inf
        shares = self._shares[:, None]
        without = (self.problem.states_of(self._marginals) - shares * self._group_marginals) / (
            1 - shares
        )
        return self._typical(_jackknife(without))

    @property
    def spread(self) -> float:
        """By how much the best group's ln Z exceeds the median."""
        return float(self._group_logs.max() - np.sort(self._group_logs)[GROUPS // 2])

    def can_reach(self, states: Int[np.ndarray, "variable count"]) -> bool:
        """Whether a run could draw each of these states as often as its weight asks."""
        with np.errstate(invalid="ignore"):
            neglect = self.sampler.neglect(states, self._normalisers)
        return bool((neglect < np.log(self.samples)).all())

    def distance(self, marginals: Float[np.ndarray, " state"]) -> float:
        """As `marginal_error`, from other marginals."""
        return self._typical((marginals - self.problem.states_of(self._marginals)) ** 2)

    @property
    def _total(self) -> float:
        return float(np.logaddexp.reduce(self._group_logs))

    @property
    def _shares(self) -> np.ndarray:
        return np.exp(self._group_logs - self._total)

    def _typical(self, squares: Float[np.ndarray, " state"]) -> float:
        """A root mean square over the variables. Each error shows in two states."""
        free = np.count_nonzero(self.problem.structure.states > 1)
        return float(np.sqrt(squares.sum() / max(2 * free, 1)))

    def _frequencies(self, particles: Particles) -> Float[np.ndarray, " entry"]:
        selector, total = self.problem.selector, np.zeros_like(self._marginals)
        weights = np.exp(particles.log_weights - particles.log_weights.max())
        step = max(_CHUNK, 4 * len(total)) // len(selector.starts) + 1
        for start in range(0, len(weights), step):
            entries = selector.entries(particles.states[:, start : start + step])
            each = np.broadcast_to(weights[start : start + step], entries.shape)
            total += np.bincount(entries.ravel(), each.ravel(), len(total))
        return total / weights.sum()


def run_cost(problem: Simplified, sampler: Sampler, particles: int) -> float:
    tables = len(problem.selector.starts)
    return sampler.cost(particles) + 6e-9 * particles * tables + 2e-8 * len(problem.log_weights)


def _pooled(
    log: float, mean: np.ndarray, other_log: float, other: np.ndarray
) -> tuple[float, np.ndarray]:
    """The log of the total of two weights, and the weighted mean."""
    total = np.logaddexp(log, other_log)
    return total, mean * np.exp(log - total) + other * np.exp(other_log - total)


def _jackknife(estimates: np.ndarray) -> np.ndarray:
    """The variance of an estimate, from its values without each group."""
    return (GROUPS - 1) * estimates.var(axis=0)
