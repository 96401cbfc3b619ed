"""`solve` on a simplified model: on the clusters that were asked for, or on affordable ones."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.ladder.simplified import Simplified, impossible
from jaxpot.elimination.mini_buckets import Budget
from jaxpot.inference.solution import Solution
from jaxpot.inference.solvers.damped import Damped
from jaxpot.inference.solving import solve
from jaxpot.inference.status import Status
from jaxpot.regions.clusters import ClusterRule, Clusters
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.structure import Structure

Choice = Literal["bethe"] | Clusters | ClusterRule | None

BUDGET = 2**12
_SMALLEST_BUDGET = 64
_ENTRIES_IN_ALL = 2**23
_LEAST_SWEEPS_PER_ATTEMPT = 666
_BUILDING_COST, _COMPILE_COST = 1.0, 5.0
_RUNS = 3  # A solve may start so many times, and `max_steps` limits each.
_FEWEST_SWEEPS = 30


class Diffusion(NamedTuple):
    """The options of `solve`, and the ways to call it."""

    tol: float | None
    max_steps: int
    progress: bool | None

    def on_clusters(self, problem: Simplified, clusters: Choice) -> Solution:
        attempts = []
        for rule, choice, steps in _attempts(problem.structure, clusters, self.max_steps):
            attempts.append(self._solve(problem, _graph(problem, choice), rule, steps))
            if is_impossible(attempts[-1]):
                return attempts[-1]
            if attempts[-1].converged:
                break
        found = attempts[-1] if attempts[-1].converged else attempts[0]
        if found.method != attempts[0].method:
            method = f"{found.method}, after no convergence on {attempts[0].method}"
            warnings.warn(f"the result comes from {method}", stacklevel=3)
            found = dataclasses.replace(found, method=method)
        return found

    def within(
        self, problem: Simplified, effort: Effort, is_needed: bool, known_state: np.ndarray | None
    ) -> Solution | None:
        """A solution that has converged or that proves Z = 0, if the effort is enough for one.

        If it `is_needed`, belief propagation is tried too, and may exceed a fixed amount of work.
        """
        joins, insists = _joins(problem.structure), is_needed and not effort.is_timed
        entries = min(BUDGET, _ENTRIES_IN_ALL // max(joins, 1))
        rules: list[tuple[Any, float]] = []
        if entries >= _SMALLEST_BUDGET:
            rules.append((Budget(entries), _BUILDING_COST + 2.5e-4 * joins))
        if is_needed or not rules:
            rules.append(("bethe", 4e-6 * joins))
        for rule, building in rules:
            must_run = insists and rule == "bethe"
            if building + _COMPILE_COST > 0.7 * effort.left and not must_run:
                continue
            graph = _graph(problem, rule)
            effort.spend(building)
            # A sweep reads each of the graph's index tables about once.
            sweep = 1e-4 + (4e-9 if rule == "bethe" else 1.2e-9) * _size(graph, problem)
            steps = int((effort.left - _COMPILE_COST) / (_RUNS * sweep))
            steps = min(max(steps, 300) if must_run else steps, self.max_steps)
            if steps >= min(_FEWEST_SWEEPS, self.max_steps):
                # The later solvers take long to compile, so they are only for the last resort.
                can_wait = effort.left > 6 * _COMPILE_COST or (must_run and not problem.has_zeros)
                solver = None if is_needed and can_wait else Damped()
                found = self._solve(problem, graph, rule, steps, solver, known_state)
                effort.spend(_COMPILE_COST + sweep * int(found.steps))
                if found.converged or is_impossible(found):
                    return found
        return None

    def _solve(
        self,
        problem: Simplified,
        graph: RegionGraph,
        rule: Any,
        steps: int,
        solver: Damped | None = None,
        known_state: np.ndarray | None = None,
    ) -> Solution:
        reduced = problem.reduced
        with jax.enable_x64(True):
            found = solve(
                graph,
                reduced.energies,
                tol=self.tol,
                max_steps=steps,
                throw=False,
                known_state=known_state,
                solver=solver,
                progress=self.progress,
            )
            found = dataclasses.replace(found, flux=None, potential=None, tolerance=None)
            found = jax.device_get(found)
        if is_impossible(found):
            return impossible(problem.model, reduced.whole)
        exists = flat.has_state(reduced.structure)
        states = found.marginals[exists]
        whole = np.concatenate([*map(np.ravel, found.factor_marginals), states])
        whole = reduced.whole_marginals(whole)
        logs = np.full(len(whole), -np.inf)
        logs[problem.states_of(reduced.restriction.entries)] = found.log_marginals[exists]
        logs = logs[flat.table_starts(reduced.whole)[-1] :]
        return dataclasses.replace(
            found,
            log_marginals=flat.padded_logs(np, reduced.whole, logs),
            marginals=flat.padded_states(reduced.whole, whole),
            factor_marginals=flat.shaped_like(problem.model.energies, whole),
            energy=found.energy - problem.offset,
            method=_describe(rule),
            names=problem.model.names,
        )


def is_impossible(solution: Solution) -> bool:
    return bool(solution.status == Status.IMPOSSIBLE)


def _graph(problem: Simplified, clusters: Any) -> RegionGraph:
    with jax.enable_x64(True):
        return RegionGraph(problem.structure.scopes, problem.structure.states, clusters)


def _size(graph: RegionGraph, problem: Simplified) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(graph)) + len(problem.log_weights)


def _joins(structure: Structure) -> int:
    return sum(len(scopes) * max(scopes.shape[1] - 1, 0) for scopes in structure.scopes)


def _attempts(structure: Structure, rule: Any, max_steps: int) -> Iterator[tuple[Any, Any, int]]:
    """Rules to try in turn, each with its clusters and its sweeps.

    Where `solve` does not converge soon on one set of clusters, it often does on another.
    """
    if not isinstance(rule, Budget):
        yield rule, rule, max_steps
        return
    share = max(max_steps // 3, min(max_steps, _LEAST_SWEEPS_PER_ATTEMPT))
    for candidate in itertools.islice(rule.candidates(structure), 2):
        yield rule, candidate, share
    if (smaller := rule.entries // 16) >= _SMALLEST_BUDGET:
        yield Budget(smaller), Budget(smaller), share
    yield "bethe", "bethe", max_steps


def _describe(rule: Any) -> str:
    if isinstance(rule, Budget):
        return f"clusters of at most {rule.entries} entries"
    return "belief propagation" if isinstance(rule, str) else "the given clusters"
