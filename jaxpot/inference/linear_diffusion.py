"""The diffusion, linearised at an equilibrium and run until the beliefs agree again.

It moves only the flux, so the total energy is conserved. Differentiating the fixed point of the
update in V instead would be wrong: every consistent V is one, whatever the energies.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot.inference import anderson, sweep
from jaxpot.inference.iteration import STRIDE
from jaxpot.regions.operators import Operators, Slots, Tables
from jaxpot.regions.reductions import choose


class Equilibrium(NamedTuple):
    """Where a solve ended, and the settings that its derivatives inherit."""

    operators: Operators
    flux: Slots
    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    tol: Float[Array, ""]
    step_size: Float[Array, ""]
    max_steps: Int[Array, ""]


class Solved(NamedTuple):
    """The change of the flux and of the beliefs, and their size over that of their cause."""

    flux_change: Slots
    motion: Tables
    amplification: Float[Array, ""]
    converged: Bool[Array, ""]


class _Iterate(NamedTuple):
    steps: Int[Array, ""]
    flux: Slots
    history: anderson.History
    first_error: Float[Array, ""]
    error: Float[Array, ""]
    converged: Bool[Array, ""]


def solve(potential: Tables, at: Equilibrium, change: Tables, newton: Bool[Array, ""]) -> Solved:
    """Cancel the effect of `change` on D, or for `newton` D itself, to first order."""
    operators, dtype = at.operators, at.tol.dtype
    eps = float(jnp.finfo(dtype).eps)

    def observe(potential: Tables, flux: Slots) -> tuple[Slots, Slots, Tables]:
        state = sweep.beliefs(operators, potential, flux)
        return state.log_residual, state.log_marginals, state.log_tables

    (residual, log_marginals, log_tables), linear = jax.linearize(observe, potential, at.flux)
    marginals, beliefs = tuple(map(jnp.exp, log_marginals)), tuple(map(jnp.exp, log_tables))
    change = tuple(jnp.where(newton, 0, part) for part in change)
    offset = tuple(jnp.where(newton, part, 0) for part in residual)

    def linear_residual(flux: Slots) -> Slots:
        return tuple(map(jnp.add, linear(change, flux)[0], offset))

    def advance(flux: Slots, left: Slots) -> Slots:
        return sweep.advance(operators, flux, left, at.step_size, jnp.inf)

    def size(weights: Slots, parts: Slots) -> Array:
        return sweep.largest(map(jnp.abs, map(jnp.multiply, weights, parts))).astype(dtype)

    forcing = size(beliefs, change)
    share = jnp.where(newton, 1e-3, jnp.maximum(at.tol, 4 * eps))

    def stride(last: _Iterate) -> _Iterate:
        untested = jnp.where(last.steps > 0, STRIDE - 1, 0)
        flux = lax.fori_loop(
            0, untested, lambda _, flux: advance(flux, linear_residual(flux)), last.flux
        )
        left = linear_residual(flux)
        error = size(marginals, left)
        first_error = jnp.where(last.steps > 0, last.first_error, error)
        # The beliefs' own residual, and rounding, put a floor under the error.
        floor = 30 * share * first_error + 8 * eps * (forcing + newton + size(marginals, flux))
        converged = (error <= share * first_error) | ((error <= floor) & (error > 0.9 * last.error))
        weighted = tuple(map(jnp.multiply, map(jnp.sqrt, marginals), left))
        mixed, history = anderson.extrapolate(last.history, advance(flux, left), weighted)
        flux = choose(converged, flux, mixed)
        return _Iterate(last.steps + untested + 1, flux, history, first_error, error, converged)

    zeros, zero = operators.zero_slots(dtype), jnp.zeros((), dtype)
    start = _Iterate(
        jnp.int32(0), zeros, anderson.empty_history(zeros), zero, zero, jnp.array(False)
    )
    end = lax.while_loop(lambda last: ~last.converged & (last.steps <= at.max_steps), stride, start)
    _, moved_marginals, moved_tables = linear(change, end.flux)
    cause = jnp.maximum(jnp.maximum(end.first_error, forcing), jnp.finfo(dtype).tiny)
    motion = tuple(map(jnp.multiply, beliefs, moved_tables))
    return Solved(end.flux, motion, size(marginals, moved_marginals) / cause, end.converged)
