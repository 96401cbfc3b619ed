"""The one loop that runs a solver."""

import abc
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar, cast

import jax
from jaxtyping import Array, Bool, Int

from jaxpot._backend import shard_map_compat
from jaxpot._module import Module
from jaxpot.inference.solvers.convergence import Iterate, Problem

# Called on the host, with the sweeps so far.
Report = Callable[[int], object]


class Progress(Protocol):
    """What the loop reads of a run."""

    @property
    def steps(self) -> Int[Array, ""]: ...

    @property
    def unfinished(self) -> Bool[Array, ""]: ...


P = TypeVar("P")
R = TypeVar("R", bound=Progress)


class Iteration(Module, Generic[P, R]):
    """A way to advance a run on a problem. It keeps what it needs in a state of its own."""

    @abc.abstractmethod
    def init(self, problem: P, run: R) -> Any:
        """The first state."""

    @abc.abstractmethod
    def step(self, problem: P, run: R, state: Any) -> tuple[R, Any]:
        """The next run, and the next state."""


class Solver(Iteration[Problem, Iterate]):
    """A way to steer the sweeps."""

    @abc.abstractmethod
    def step(self, problem: Problem, run: Iterate, state: Any) -> tuple[Iterate, Any]:
        """Call `sweep_and_check`, and adapt. Centre the messages if they are `below_tolerance`."""


def iterate(
    solver: Iteration[P, R], problem: P, run: R, *, is_last: bool, report: Report | None = None
) -> R:
    """Step until the run is finished or, unless this solver `is_last`, until it has stalled.

    With `report`, the loop returns to the host after every step, so nothing may be traced.
    """
    if report is None:
        return _iterate(solver, problem, run, None, None, is_last)[0]
    state = jax.jit(type(solver).init)(solver, problem, run)
    while _goes_on(run, is_last):
        run, state = _iterate(solver, problem, run, state, run.steps, is_last)
        report(int(run.steps))
    return run


@jax.jit(static_argnames="is_last")
def _iterate(
    solver: Iteration[P, R],
    problem: P,
    run: R,
    state: Any,
    pause: Int[Array, ""] | None,
    is_last: bool,
) -> tuple[R, Any]:
    def goes_on(carry: tuple[R, Any]) -> Array:
        return _goes_on(carry[0], is_last) & (pause is None or carry[0].steps <= pause)

    carry = run, solver.init(problem, run) if state is None else state
    run, state = shard_map_compat.while_loop(
        goes_on, lambda carry: solver.step(problem, *carry), carry
    )
    return run, None if pause is None else state


def _goes_on(run: Progress, is_last: bool) -> Array:
    # Only the sweeps have a next solver, so only their runs can stall.
    return run.unfinished if is_last else run.unfinished & ~cast(Iterate, run).stalled
