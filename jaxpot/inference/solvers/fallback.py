"""Solvers in turn, each going on from where the last one stalled."""

import functools
from typing import final

import jax.numpy as jnp

from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import is_traced
from jaxpot._module import Module
from jaxpot.checks import WrongType
from jaxpot.inference.solvers.convergence import Iterate, Problem
from jaxpot.inference.solvers.damped import Damped
from jaxpot.inference.solvers.double_loop import DoubleLoop
from jaxpot.inference.solvers.iteration import Report, Solver, iterate
from jaxpot.inference.sweeps.fastest import fastest_sweep

_KINDS = "jp.Damped(), jp.Anderson(), jp.DoubleLoop() or a jp.Fallback of those"


@final
class Fallback(Module):
    """Try solvers in turn. Each goes on from where the last one stalled.

    With none given, this is the default of `solve`: `Damped`, then `Anderson`, then `DoubleLoop`.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> solver = jp.Fallback(jp.Damped(), jp.Anderson(memory=10))
    >>> found = jp.solve(jp.RegionGraph(scopes, states), energies, solver=solver)
    >>> print(f"{found.log_partition:.4f}")
    7.3488
    """

    solvers: tuple[Solver, ...]

    def __init__(self, *solvers: "Solver | Fallback") -> None:
        flat: list[Solver] = []
        for solver in solvers or (Damped(), DoubleLoop(accelerate_first=True)):
            if not isinstance(solver, Solver | Fallback):
                raise WrongType(f"solver must be {_KINDS}, not {solver!r}")
            flat += solver.solvers if isinstance(solver, Fallback) else [solver]
        self.solvers = tuple(flat)


def run_first(
    fallback: Fallback, problem: Problem, run: Iterate, report: Report | None = None
) -> Iterate:
    first, *later = fallback.solvers
    return iterate(first, problem, run, is_last=not later, report=report)


def run_later(
    fallback: Fallback, problem: Problem, run: Iterate, report: Report | None = None
) -> Iterate:
    """Outside `jit`, a solver is compiled only once it turns out to be needed."""
    later = fallback.solvers[1:]
    for number, solver in enumerate(later, start=1):
        resume = functools.partial(_resume, solver, problem, run, number == len(later), report)
        if is_traced(run.converged):
            run = cond_on_any(run.unfinished, resume, lambda run=run: run)
        elif run.unfinished:
            run = resume()
    return run


def _resume(
    solver: Solver, problem: Problem, run: Iterate, is_last: bool, report: Report | None
) -> Iterate:
    # What is seldom needed does without the second path of the products, to compile sooner.
    problem = problem._replace(
        sweep=fastest_sweep(problem.sweep.operators, problem.sweep.structured)
    )
    return iterate(
        solver, problem, run._replace(stalled=jnp.array(False)), is_last=is_last, report=report
    )
