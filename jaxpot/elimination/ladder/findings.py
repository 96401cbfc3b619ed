"""What is known of a model so far, and the best answer that follows from it."""

import numpy as np
from jaxtyping import Float, Int

from jaxpot.elimination.ladder.runs import SamplingRuns
from jaxpot.elimination.ladder.simplified import Simplified, with_fields
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import Status

# By Markov's inequality, sampling overshoots ln Z by so much once in a thousand times at most.
_MOST_OVERSHOOT = 7.0
_STATES_CHECKED = 8
_SAMPLING_ROUNDING = 1e-6  # For each variable. The samplers work in float32.


class Findings:
    """Bounds that are certain, and estimates that are not.

    Attributes:
        guess: rough marginals of the variables, for want of better ones.
        states: joint states of positive weight.
        runs: those of the best sampler.
        diffusion: a solution that has converged.
    """

    def __init__(self, problem: Simplified) -> None:
        states = problem.structure.states
        self.problem, self.lower, self.upper = problem, -np.inf, np.inf
        self.guess: Float[np.ndarray, " state"] = np.repeat(1 / states, states)
        self.states: Int[np.ndarray, "variable count"] = np.zeros((len(states), 0), int)
        self.runs: SamplingRuns | None = None
        self.diffusion: Solution | None = None

    def add_states(self, states: Int[np.ndarray, "variable count"]) -> None:
        """Keep the heaviest of these and the earlier ones first. Each is a lower bound."""
        states = np.concatenate([self.states, states], axis=1, dtype=np.int32)
        logs = self.problem.log_weights[self.problem.selector.entries(states)].sum(axis=0)
        self.states = states[:, np.argsort(-logs)[: np.isfinite(logs).sum()]]
        self.lower = max(self.lower, float(logs.max(initial=-np.inf)))

    @property
    def bounds(self) -> tuple[float, float]:
        """With room for the rounding of the sums behind them."""
        logs = np.where(self.problem.log_weights > -np.inf, self.problem.log_weights, 0)
        scale = -np.minimum.reduceat(logs, self.problem.selector.starts).sum()
        slack = 1e-12 * (1 + len(logs) + scale)
        return float(self.lower - slack), float(self.upper + slack)

    @property
    def trusted_runs(self) -> SamplingRuns | None:
        """The runs, if they agree with each other and nothing shows that they miss a mode."""
        runs, states = self.runs, self.problem.structure.states
        if runs is None or (error := runs.standard_error) == np.inf:
            return None
        room = 4 * error + _SAMPLING_ROUNDING * (1 + len(states))
        if not self.lower - room <= runs.log_partition <= self.upper + room:
            return None
        # So loose a bound guides worse than chance would, and every run goes the same wrong way.
        if self.upper - runs.log_partition > 2 * np.log(states).sum() + room:
            return None
        return runs if runs.can_reach(self.states[:, :_STATES_CHECKED]) else None

    def answer(self) -> Solution:
        bounds, runs, diffusion = self.bounds, self.trusted_runs, self.diffusion
        if diffusion is not None and not self._is_plausible(float(diffusion.log_partition)):
            diffusion = None
        if runs is None:
            return with_fields(self._guess() if diffusion is None else diffusion, bounds=bounds)
        estimate, error = np.clip(runs.log_partition, *bounds), runs.standard_error
        method = f"{runs.samples} weighted samples"
        if diffusion is None or not self._confirms(runs, diffusion):
            found = with_fields(self.problem.solution(estimate, runs.marginals), method=method)
        elif abs(change := estimate - diffusion.log_partition) < 2 * error:
            found = with_fields(diffusion, method=f"{diffusion.method}, checked by {method}")
            error = float(np.hypot(error, change))
        else:
            found = with_fields(
                diffusion,
                log_partition=estimate,
                free_energy=-estimate,
                entropy=diffusion.entropy + change,
                method=f"{method}, with the marginals of {diffusion.method}",
            )
        return with_fields(found, exact=False, bounds=bounds, standard_error=error)

    def _guess(self) -> Solution:
        (lower, upper), runs = self.bounds, self.runs
        marginals = self.problem.independent(self.guess)
        estimate = upper if lower == -np.inf else lower  # The lower bound is usually the nearer.
        if runs is not None:
            estimate = float(np.clip(runs.log_partition, lower, upper))
            marginals = (marginals + runs.marginals) / 2
        found, status = self.problem.solution(estimate, marginals), np.asarray(Status.BOUNDS_ONLY)
        return with_fields(found, exact=False, status=status, method="bounds alone")

    def _is_plausible(self, log_partition: float) -> bool:
        lower, upper = self.bounds
        sampled = -np.inf if self.runs is None else self.runs.log_partition
        return max(lower, sampled - _MOST_OVERSHOOT) <= log_partition <= upper

    def _confirms(self, runs: SamplingRuns, diffusion: Solution) -> bool:
        """Whether the diffusion's marginals are about as near the truth as the samples', or nearer.

        Their squared distance is the sum of the two squared errors.
        """
        distance = runs.distance(self.problem.states_of(self.problem.marginals_of(diffusion)))
        return distance**2 < 3 * runs.marginal_error**2
