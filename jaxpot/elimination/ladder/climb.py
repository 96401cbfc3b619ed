"""The ladder: a cheap answer first, and then each method for as long as it pays."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.ladder.coarse_bounds import mean_field, upper_bound
from jaxpot.elimination.ladder.cutsets import affordable_conditioning, narrowing_conditioning
from jaxpot.elimination.ladder.diffusion import Diffusion, is_impossible
from jaxpot.elimination.ladder.findings import Findings
from jaxpot.elimination.ladder.phases import with_relabelled_phases
from jaxpot.elimination.ladder.runs import GROUPS, SamplingRuns, run_cost
from jaxpot.elimination.ladder.simplified import Simplified, with_fields
from jaxpot.elimination.mini_bucket_sizes import (
    candidate_orders,
    largest_buckets,
    splitting_cost,
    tighten,
)
from jaxpot.elimination.modes.problem import ModeProblem
from jaxpot.elimination.modes.search import best_states
from jaxpot.elimination.particles import Sampler
from jaxpot.elimination.weighted_buckets import WeightedBuckets
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import ConvergenceError

# With a fixed amount of work, sampling stops at these errors of ln Z and the marginals, or count.
_ENOUGH, _MOST_SAMPLES = (2e-3, 6e-4), 2**20
_HOPELESS_SPREAD = 10.0  # In nats. Runs that differ by more would not agree in any time.
_FEWEST_PARTICLES, _MOST_PARTICLES = 32, 2**14
_LEAST_MEMORY_FOR_PARTICLES, _MOST_MEMORY_FOR_PARTICLES = 2**23, 2**28
_MEMORY_FOR_SEARCH = 2**24


class Ladder:
    """The rungs, which add to `findings`. Each returns an exact solution if it comes upon one."""

    def __init__(
        self, problem: Simplified, memory: float, effort: Effort, progress: bool | None
    ) -> None:
        self.problem, self.memory, self.effort, self.progress = problem, memory, effort, progress
        self.findings, self._random = Findings(problem), np.random.default_rng(0)
        self._structure, self._log_weights = (
            problem.narrowed.structure,
            problem.narrowed.log_weights,
        )
        self._orders: list[list[int]] = []

    def first_rungs(self) -> Iterator[Callable[[], Solution | None]]:
        """Those that give bounds and a rough estimate, in a small share of the effort."""
        yield self.coarse_bounds
        yield lambda: self.mini_buckets(self.effort.part(0.02))
        yield self.heavy_state

    def later_rungs(self, diffusion: Diffusion) -> Iterator[Callable[[], Solution | None]]:
        effort = self.effort
        yield self.cutset_conditioning
        # Sampling needs ever more particles as a model grows, and the diffusion does not.
        regions_first = self.findings.runs is None and not self.problem.has_zeros
        if regions_first:
            yield lambda: self.regions(diffusion)
        yield lambda: self.mini_buckets(effort.part(0.6 if regions_first else 0.35))
        yield lambda: self.lower_bounds(effort.part(0.2 if regions_first else 0.06))
        if not (regions_first or self._will_be_accurate()):
            yield lambda: self.regions(diffusion)
        while self._samples_more():
            yield lambda: self.sample(effort.part(min(1, max(2, effort.total / 10) / effort.left)))

    def coarse_bounds(self) -> Solution | None:
        self.findings.upper = upper_bound(self.problem)
        self.findings.guess = self._mean_field(self.findings.guess, self.effort.part(0.005))
        return self._if_impossible()

    def mini_buckets(self, effort: Effort) -> Solution | None:
        """Lower the upper bound, and try the sampler that comes with it."""
        if 6 * splitting_cost(self._structure) > effort.left:
            return None
        buckets = largest_buckets(
            self._structure, self._some_orders(), self.memory, effort.part(0.65)
        )
        if buckets.cost > max(effort.left, self.effort.left / 4):
            return None
        weighted = WeightedBuckets(self._structure, self._log_weights, buckets)
        effort.spend(3 * splitting_cost(self._structure))
        tighten(weighted, effort.part(0.65))
        sampler, findings = Sampler(weighted), self.findings
        effort.spend(weighted.pass_cost / 2)
        findings.upper = min(findings.upper, weighted.bound)
        findings.guess = self.problem.states_of(weighted.marginals)
        del weighted
        if findings.upper > -np.inf:
            self._try(sampler, effort)
        return self._if_impossible()

    def heavy_state(self) -> Solution | None:
        """Search for the most probable state, which shows if sampling has missed the main mode."""
        findings = self.findings
        if not self.problem.has_zeros:
            findings.add_states(self.problem.likeliest(findings.guess)[:, None])
        search = self.effort.part(0.025 if findings.states.size else 0.25)
        improving = search.left - 0.025 * self.effort.left
        if findings.states.size and 10 * splitting_cost(self._structure) > search.left:
            return None
        best, problem = None, ModeProblem.of(self._structure, self._log_weights)
        memory = min(self.memory, _MEMORY_FOR_SEARCH)
        try:
            for answer in best_states(problem, search, memory, None, False) if problem else ():
                best = answer
                if search.left < improving:
                    break
        except ConvergenceError:
            return None
        if best is None:
            findings.upper = -np.inf
        else:
            findings.add_states(best.state[:, None])
            findings.upper = min(findings.upper, best.bound + np.log(self._structure.states).sum())
        return self._if_impossible()

    def cutset_conditioning(self) -> Solution | None:
        if 100 * splitting_cost(self._structure) > self.effort.left:
            return None
        found = affordable_conditioning(
            self._structure, self._some_orders(), self.memory, self.effort
        )
        if found is None:
            return None
        try:
            summed = found.sum(self._log_weights, self.effort, self.progress)
        except TimeoutError:
            return None
        method = f"a junction tree for each state of {len(found.cutset)} variables"
        solution = self.problem.widened(found.sum, *summed)
        return with_fields(solution, method=method) if len(found.cutset) else solution

    def lower_bounds(self, effort: Effort) -> None:
        """From independent variables, and from exact sums around the best states."""
        findings, planning = self.findings, 4 * splitting_cost(self._structure)
        marginals = self._mean_field(findings.guess, effort.part(0.15))
        findings.guess = findings.guess if findings.runs else marginals
        if findings.states.size:
            certain = flat.agreeing(self._structure, findings.states[:, 0])
            self._mean_field(certain.astype(float), effort.part(0.15))
        if findings.states.size and planning < effort.left:
            order = self._some_orders()[0]
            entries = int(min(self.memory / 24, 2e6 * effort.left) / (len(order) + 1))
            conditioning = narrowing_conditioning(self._structure, order, entries, self.memory)
            effort.spend(planning)
            found = conditioning.partial_sum(self._log_weights, findings.states, effort)
            findings.lower = max(findings.lower, found)

    def regions(self, diffusion: Diffusion) -> Solution | None:
        """Generalised belief propagation, which leaves sampling its share if that works at all."""
        is_needed = self.findings.trusted_runs is None
        effort = self.effort.part(0.85 if is_needed else 0.65)
        known = self.findings.states[:, 0] if is_needed and self.findings.states.size else None
        found = diffusion.within(self.problem, effort, is_needed, known)
        if found is not None and is_impossible(found):
            return found
        if found is not None:
            self.findings.diffusion = with_relabelled_phases(self.problem, found)
        return None

    def sample(self, effort: Effort) -> None:
        runs = self.findings.runs
        assert runs is not None
        while True:
            runs.add(self._random)
            effort.spend(runs.cost)
            if effort.left < runs.cost or not self._samples_more():
                return

    def _try(self, sampler: Sampler, effort: Effort) -> None:
        """Make a few runs, and keep them if any particle survives. Otherwise try larger ones."""
        per_particle = run_cost(self.problem, sampler, 1024) / 1024
        room = min(max(self.memory, _LEAST_MEMORY_FOR_PARTICLES), _MOST_MEMORY_FOR_PARTICLES)
        most = max(int(room // sampler.bytes_per_particle), _FEWEST_PARTICLES)
        particles = min(effort.left / GROUPS / per_particle, _MOST_PARTICLES)
        for _ in range(2):
            particles = min(max(int(particles), _FEWEST_PARTICLES), most)
            runs = SamplingRuns(self.problem, sampler, particles, self.findings.guess)
            while runs.count < GROUPS and runs.cost < self.effort.left / 2:
                runs.add(self._random)
                effort.spend(runs.cost)
            if runs.log_partition > -np.inf:
                self.findings.runs = runs
                self.findings.add_states(runs.states)
                return
            particles *= GROUPS

    def _mean_field(self, marginals: np.ndarray, effort: Effort) -> np.ndarray:
        if not self.problem.has_zeros:
            bound, marginals = mean_field(self.problem, marginals, effort)
            self.findings.lower = max(self.findings.lower, bound)
        return marginals

    def _some_orders(self) -> list[list[int]]:
        self._orders = self._orders or candidate_orders(self._structure, self.effort.part(0.06))
        return self._orders

    def _will_be_accurate(self) -> bool:
        """Whether sampling alone will make the marginals as good as is asked."""
        if (runs := self.findings.trusted_runs) is None:
            return False
        more = min(
            1 + max(self.effort.left, 0) / (runs.count * runs.cost), _MOST_SAMPLES / runs.samples
        )
        return runs.marginal_error / np.sqrt(more) < _ENOUGH[1]

    def _samples_more(self) -> bool:
        if (runs := self.findings.runs) is None or runs.cost > self.effort.left:
            return False
        if self.effort.is_timed:
            return True
        if self.findings.diffusion is not None and runs.spread > _HOPELESS_SPREAD:
            return False
        is_rough = runs.standard_error > _ENOUGH[0] or runs.marginal_error > _ENOUGH[1]
        return is_rough and runs.samples < _MOST_SAMPLES

    def _if_impossible(self) -> Solution | None:
        if self.findings.upper > -np.inf:
            return None
        return self.problem.solution(-np.inf, self.problem.log_weights)
