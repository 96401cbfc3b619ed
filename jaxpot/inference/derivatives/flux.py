"""The implicit rule for log-beliefs, which keeps its digits however rare a state is.

The rule for the beliefs is symmetric, and so runs one fast sweep in both modes. But the slope of
ln p is 1 / p, which overflows. Here the flux itself is differentiated, and reverse mode runs the
transposed sweep. That needs no tables, so it gives every derivative of a structured model too.
"""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpot._backend.barriers import opaque
from jaxpot._errors import require
from jaxpot.inference.derivatives.implicit import SINGULAR, largest_amplification
from jaxpot.inference.derivatives.linear_solve import (
    FixedPoint,
    LinearSystem,
    solve_linear,
    weighted_size,
)
from jaxpot.inference.sweeps.sweep import Beliefs, Sweep, bethe_kikuchi_flux
from jaxpot.regions.operators import Slots, Tables

# Where the logarithms still differ by this much, a state is fading out, and has no derivative.
FADING = 1e-2


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def equilibrium_flux(potential: Tables, at: FixedPoint, throw: bool) -> Slots:
    """The flux, as a function of the potential and of the sweep's structured factors."""
    return at.flux


@equilibrium_flux.defjvp
def _flux_jvp(throw: bool, primals: tuple[Tables, FixedPoint], tangents: tuple) -> tuple:
    potential, at = primals
    flux = equilibrium_flux(potential, at, throw)
    if not flux:
        return flux, flux
    energies, change = _energies(potential, at.sweep), _energies(tangents[0], tangents[1].sweep)

    def log_residual(energies: tuple, flux: Slots) -> Slots:
        return _beliefs(at.sweep, energies, flux).log_residual

    _, linear = jax.linearize(log_residual, energies, flux)
    still = jax.tree.map(jnp.zeros_like, energies)
    effect = opaque(linear(change, tuple(map(jnp.zeros_like, flux))))

    def solve(matvec: Callable[[Slots], Slots], target: Slots, transposed: bool) -> Slots:
        found, reliable = _solve(*lax.stop_gradient((potential, at)), matvec, target, transposed)
        found = tuple(jnp.where(reliable, part, jnp.nan) for part in found)
        return (
            require(found, reliable | ~at.converged, RuntimeError(SINGULAR), throw=True)
            if throw
            else found
        )

    def matvec(change: Slots) -> Slots:
        return tuple(-part for part in linear(still, change))

    forward, backward = (functools.partial(solve, transposed=each) for each in (False, True))
    return flux, lax.custom_linear_solve(matvec, effect, forward, backward)


@jax.custom_jvp
def stationary_log_partition(potential: Tables, sweep: Sweep, flux: Slots) -> Array:
    """ln Z at an equilibrium, where the flux does not move it to first order."""
    return sweep.beliefs(potential, flux).log_partition


@stationary_log_partition.defjvp
def _log_partition_jvp(primals: tuple[Tables, Sweep, Slots], tangents: tuple) -> tuple:
    potential, sweep, flux = primals
    _, slope = jax.jvp(
        lambda energies: _beliefs(sweep, energies, flux).log_partition,
        (_energies(potential, sweep),),
        (_energies(*tangents[:2]),),
    )
    return stationary_log_partition(*primals), slope


def _energies(potential: Tables, sweep: Sweep) -> tuple:
    """All the floats that the beliefs depend on, but for the flux."""
    return potential, eqx.filter(sweep.factors, eqx.is_inexact_array)


def _beliefs(sweep: Sweep, energies: tuple, flux: Slots) -> Beliefs:
    potential, floats = energies
    return dataclasses.replace(sweep, factors=eqx.combine(floats, sweep.factors)).beliefs(
        potential, flux
    )


def _solve(
    potential: Tables,
    at: FixedPoint,
    matvec: Callable[[Slots], Slots],
    target: Slots,
    transposed: bool,
) -> tuple[Slots, Array]:
    """Solve `matvec(x) = target`, and say whether to trust x."""
    sweep, eps = at.sweep, float(jnp.finfo(at.tol.dtype).eps)
    beliefs = sweep.beliefs(potential, at.flux)
    variances = sweep.variances(beliefs.log_marginals)
    weights = tuple((jnp.abs(part) < FADING).astype(part.dtype) for part in beliefs.log_residual)
    direction = functools.partial(bethe_kikuchi_flux, sweep.operators)
    centre = functools.partial(sweep.centre, variances=variances)
    size = weighted_size(weights, target)
    if transposed:
        # Each slot of a cotangent sums to 0 but for rounding, which no sweep could remove.
        (target,) = jax.linear_transpose(centre, target)(target)
        # A cotangent already carries the probability of its state, and constants change nothing.
        transpose = jax.linear_transpose(direction, target)
        direction, centre = lambda left: transpose(left)[0], lambda slots: slots

    # A NaN that came in goes on as NaN; it is no sign of a singular point.
    is_trivial = (size == 0) | ~jnp.isfinite(size)
    offset = tuple(jnp.where(is_trivial | ~at.converged, 0, part / size) for part in target)
    accuracy = jnp.maximum(at.tol / 2, 4 * eps)
    noise = 32 * eps + 8 * weighted_size(weights, beliefs.log_residual)

    def linear(flux: Slots) -> Slots:
        return tuple(-part for part in matvec(flux))

    system = LinearSystem(
        linear, offset, direction, centre, weights, accuracy, 60 * accuracy, noise
    )
    solved = solve_linear(system, at, weighted_size(weights, offset))
    # A residual r, amplified by κ, leaves the response off by a share κ²r, except on a tree.
    is_accurate = (at.error == 0) | (solved.size**2 * jnp.maximum(at.residual, 2 * eps) <= 0.02)
    reliable = (
        at.converged
        & is_accurate
        & solved.converged
        & (solved.size < largest_amplification(size.dtype))
    )
    return tuple(part * size for part in solved.flux), reliable | is_trivial
