"""How a computation ended, as a code that travels through compiled functions."""

import enum
from collections.abc import Collection
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxpot._errors import Requirement, is_traced, require_all

T = TypeVar("T")


class ConvergenceError(RuntimeError):
    """An iteration stopped before it reached its answer."""


class Status(enum.IntEnum):
    """The values of `Solution.status`.

    Attributes:
        CONVERGED: inference succeeded.
        OUT_OF_STEPS: the sweeps ran out before the beliefs agreed.
        DIVERGED: the messages overflowed.
        IMPOSSIBLE: no state has positive weight, so Z = 0.
        INVALID: an energy is NaN or -inf, beta is not finite, or the evidence is out of range.
        ILL_CONDITIONED: the beliefs agree, but rounding hides where the fixed point is.
        METASTABLE: every fixed point that was found puts Z below the weight of one known state.
        BOUNDS_ONLY: from `infer`: the bounds hold, but neither sampling nor belief propagation
            settled, so the estimate between them is a guess.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> found = jp.solve(jp.RegionGraph(scopes, states), energies, max_steps=3, throw=False)
    >>> jp.Status(int(found.status)).name
    'OUT_OF_STEPS'
    """

    CONVERGED = 0
    OUT_OF_STEPS = 1
    DIVERGED = 2
    IMPOSSIBLE = 3
    INVALID = 4
    ILL_CONDITIONED = 5
    METASTABLE = 6
    BOUNDS_ONLY = 7


INPUT_FAILURES = Status.IMPOSSIBLE, Status.INVALID
MESSAGES = {
    Status.OUT_OF_STEPS: (
        "belief propagation did not converge within max_steps. Raise max_steps, choose other"
        " clusters, or on a tree use jp.exact; throw=False returns the last beliefs, with"
        " converged=False"
    ),
    Status.DIVERGED: (
        "belief propagation did not converge: its messages overflowed. Lower step_size, or choose"
        " other clusters; throw=False returns the last beliefs, with converged=False"
    ),
    Status.IMPOSSIBLE: "no state has positive weight (with this evidence)",
    Status.INVALID: (
        "an energy is NaN or -inf, beta is not finite, or a variable is observed in a state that it"
        " does not have (+inf forbids an entry, and -1 leaves a variable unobserved)"
    ),
    Status.ILL_CONDITIONED: (
        "the beliefs agree, but they relax too slowly to locate the equilibrium at this precision,"
        " as near a critical (singular) point or on a nearly rigid loop. Use float64, move the"
        " couplings or beta, or pass a larger tol to accept a larger error"
    ),
    Status.METASTABLE: (
        "every equilibrium that was found has a ln Z below the log weight of one single state, so"
        " it is not the right one. Raise starts or max_steps, or choose other clusters; starts=1"
        " accepts a metastable equilibrium"
    ),
}


def input_status(invalid: Bool[ArrayLike, ""], impossible: Bool[ArrayLike, ""]) -> Int[Array, ""]:
    """`CONVERGED` stands for input with nothing wrong."""
    status = jnp.where(impossible, Status.IMPOSSIBLE, Status.CONVERGED)
    return jnp.where(invalid, Status.INVALID, status)


def iteration_status(converged: Bool[Array, ""], residual: Array) -> Int[Array, ""]:
    failure = jnp.where(jnp.isfinite(residual), Status.OUT_OF_STEPS, Status.DIVERGED)
    return jnp.where(converged, Status.CONVERGED, failure)


def first_failure(first: Int[Array, ""], second: Int[Array, ""]) -> Int[Array, ""]:
    return jnp.where(first == Status.CONVERGED, second, first)


def error_of(status: Status) -> Exception:
    kind = ValueError if status in INPUT_FAILURES else ConvergenceError
    return kind(MESSAGES[status])


def require_success(
    value: T, status: Int[ArrayLike, ""], *, only: Collection[Status] = MESSAGES, throw: bool = True
) -> T:
    """Return `value`, or fail as `require_all` does with the error that `status` stands for."""
    if not is_traced(status) and (status := int(np.asarray(status))) not in only:
        return value
    requirements: list[Requirement] = [(status != each, error_of(each)) for each in only]
    return require_all(value, requirements, throw=throw)
