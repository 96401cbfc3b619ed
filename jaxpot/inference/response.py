"""Derivatives of an equilibrium in the potential, without going back through the sweeps."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot.inference import anderson, sweep
from jaxpot.inference.iteration import STRIDE
from jaxpot.regions.operators import Operators, Slots, Tables
from jaxpot.regions.reductions import choose

SINGULAR = (
    "the beliefs have no reliable derivative here: the equilibrium is singular, or so nearly that"
    " its linear response did not converge. Move the couplings or beta away from the critical"
    " point, raise max_steps, or use float64; throw=False gives NaN instead"
)

NEWTON_STEPS = 3


class Equilibrium(NamedTuple):
    """Where a solve ended, and the settings that its derivatives inherit."""

    operators: Operators
    flux: Slots
    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    tol: Float[Array, ""]
    step_size: Float[Array, ""]
    max_steps: Int[Array, ""]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def implicit(potential: Tables, at: Equilibrium, throw: bool) -> tuple[Float[Array, ""], Tables]:
    """ln Z and the beliefs."""
    return sweep.readout(sweep.beliefs(at.operators, potential, at.flux))


@implicit.defjvp
def _implicit_jvp(throw: bool, primals: tuple[Tables, Equilibrium], tangents: tuple) -> tuple:
    (potential, at), change = primals, tangents[0]
    log_partition, beliefs = implicit(potential, at, throw)

    def curvature(motion: Tables) -> Tables:
        """-c ṗ / p. States too rare to square are left out; they move nothing."""
        rare = float(jnp.finfo(log_partition.dtype).tiny) ** 0.4
        return tuple(
            jnp.where(p > rare, -block.on_tables(block.counting).astype(p.dtype) * moved, 0)
            / jnp.where(p > rare, p, 1)
            for block, p, moved in zip(at.operators.blocks, beliefs, motion, strict=True)
        )

    def solve(_: object, change: Tables) -> Tables:
        motion, reliable = _response(lax.stop_gradient(potential), at, change)
        motion = tuple(jnp.where(reliable, part, jnp.nan) for part in motion)
        return eqx.error_if(motion, at.converged & ~reliable, SINGULAR) if throw else motion

    # The response R inverts M = `curvature` only on consistent motions. That subspace is fixed,
    # so dR = -R dM R still holds, which is all that higher derivatives use. R is symmetric.
    motion = lax.custom_linear_solve(curvature, change, solve, symmetric=True) if change else ()
    slope = -sweep.total(map(jnp.multiply, beliefs, change)).astype(log_partition.dtype)
    return (log_partition, beliefs), (slope, motion)


@jax.custom_jvp
def differentiable_if(value: Array, sound: Bool[Array, ""]) -> Array:
    """`value`. Unless `sound`, its derivative is NaN, except that 0 stays 0."""
    return value


@differentiable_if.defjvp
def _differentiable_if_jvp(primals: tuple[Array, Array], tangents: tuple) -> tuple:
    value, sound = primals

    def spoil(_: object, change: Array) -> Array:
        return jnp.where(sound | (change == 0), change, jnp.nan)

    # Not linear, so JAX cannot transpose it; as a solve, it runs the same way in both directions.
    spoiled = lax.custom_linear_solve(lambda x: x, tangents[0], spoil, symmetric=True)
    return differentiable_if(value, sound), spoiled


class _Solved(NamedTuple):
    flux_change: Slots
    motion: Tables
    amplification: Float[Array, ""]
    converged: Bool[Array, ""]


def _response(potential: Tables, at: Equilibrium, change: Tables) -> tuple[Tables, Bool[Array, ""]]:
    """The motion of the beliefs under a change of the potential, and whether to trust it.

    A residual r, amplified by κ, leaves the flux off by κr and the motion by a share κ²r. Where
    that could matter, Newton steps refine the flux until the motion stops changing. At a singular
    point it never does.
    """
    eps = float(jnp.finfo(at.tol.dtype).eps)
    size = sweep.largest(map(jnp.abs, change))
    unit = jnp.where(size > 0, size, 1)
    change = tuple(part / unit for part in change)

    def phase(carry: tuple) -> tuple:
        number, flux, motion, _, _ = carry
        newton = number % 2 == 1
        solved = _linear_solve(potential, at._replace(flux=flux), change, newton)
        moved = sweep.largest(
            jnp.abs(new - old) for new, old in zip(solved.motion, motion, strict=True)
        )
        steady = moved <= 0.01 * sweep.largest(map(jnp.abs, solved.motion))
        harmless = solved.amplification**2 * at.residual <= 0.01
        reliable = ~newton & jnp.where(number == 0, harmless, steady)
        possible = solved.converged & (solved.amplification < 4 / eps**0.5)
        flux = jax.tree.map(
            lambda old, step: old + jnp.where(newton, step, 0), flux, solved.flux_change
        )
        motion = choose(newton, motion, solved.motion)
        goes_on = possible & ~reliable & (number < 2 * NEWTON_STEPS)
        return number + 1, flux, motion, reliable & possible, goes_on

    zeros = tuple(map(jnp.zeros_like, change))
    start = jnp.zeros((), jnp.int32), at.flux, zeros, size == 0, at.converged & (size > 0)
    _, _, motion, reliable, _ = lax.while_loop(lambda carry: carry[-1], phase, start)
    # A NaN that came in goes on as NaN; it is no sign of a singular point.
    return tuple(part * unit for part in motion), reliable | ~jnp.isfinite(size)


def _linear_solve(
    potential: Tables, at: Equilibrium, change: Tables, newton: Bool[Array, ""]
) -> _Solved:
    """Run the linearised diffusion until it cancels `change`, or for `newton` the residual."""
    operators, eps = at.operators, float(jnp.finfo(at.tol.dtype).eps)

    def observe(potential: Tables, flux: Slots) -> tuple[Slots, Slots, Tables]:
        state = sweep.beliefs(operators, potential, flux)
        return state.log_residual, state.log_marginals, state.log_tables

    (residual, log_marginals, log_tables), linear = jax.linearize(observe, potential, at.flux)
    marginals, beliefs = tuple(map(jnp.exp, log_marginals)), tuple(map(jnp.exp, log_tables))
    change = tuple(jnp.where(newton, 0, part) for part in change)

    def linear_residual(flux: Slots) -> Slots:
        moved = linear(change, flux)[0]
        return tuple(
            part + jnp.where(newton, own, 0) for part, own in zip(moved, residual, strict=True)
        )

    def advance(flux: Slots, residual: Slots) -> Slots:
        return sweep.advance(operators, flux, residual, at.step_size, jnp.inf)

    def size(weights: Slots, parts: Slots) -> Array:
        return sweep.largest(
            weight * jnp.abs(part) for weight, part in zip(weights, parts, strict=True)
        ).astype(at.tol.dtype)

    forcing = size(beliefs, change)
    share = jnp.where(newton, 0.01, 10 * jnp.maximum(at.tol, 4 * eps))

    def stride(carry: tuple) -> tuple:
        steps, flux, history, first, _ = carry
        untested = jnp.where(steps > 0, STRIDE - 1, 0)
        flux = lax.fori_loop(
            0, untested, lambda _, flux: advance(flux, linear_residual(flux)), flux
        )
        left = linear_residual(flux)
        error = size(marginals, left)
        first = jnp.where(steps > 0, first, error)
        converged = error <= share * first + 8 * eps * (forcing + newton + size(marginals, flux))
        weighted = tuple(
            jnp.sqrt(weight) * part for weight, part in zip(marginals, left, strict=True)
        )
        if flux:
            mixed, history = anderson.extrapolate(history, advance(flux, left), weighted)
            flux = choose(converged, flux, mixed)
        return steps + untested + 1, flux, history, first, converged

    zeros = operators.zero_slots(at.tol.dtype)
    _, flux, _, first, converged = lax.while_loop(
        lambda carry: ~carry[-1] & (carry[0] <= at.max_steps),
        stride,
        (
            jnp.zeros((), jnp.int32),
            zeros,
            anderson.empty_history(zeros),
            jnp.zeros_like(at.tol),
            jnp.array(False),
        ),
    )
    _, moved_marginals, moved_tables = linear(change, flux)
    amplification = size(marginals, moved_marginals) / jnp.maximum(
        jnp.maximum(first, forcing), jnp.finfo(at.tol.dtype).tiny
    )
    return _Solved(flux, tuple(map(jnp.multiply, beliefs, moved_tables)), amplification, converged)
