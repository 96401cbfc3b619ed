"""The equation for the normaliser of any potential under any options."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import final

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxpot._backend.barriers import fusion_barrier
from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.newton import AbstractEquation, NewtonStep
from jaxpot.simplex.rows import Entries, PerRow


def guarded(
    potential: AbstractPotential,
    u: Entries,
    z: Entries,
    slope: Entries,
    weights: Entries | float = 1.0,
) -> tuple[Entries, Entries]:
    """Make z = psi(u) and its slope safe to add up, whatever a user's formula does."""
    # Past its bound, psi's formula may fall again. A finite stand-in can still be blended.
    z = jnp.where(u >= potential.bound, jnp.inf, z)
    info = jnp.finfo(u.dtype)
    return jnp.minimum(z, jnp.minimum(info.eps**-3 / weights, info.max)), jnp.where(z > 0, slope, 0)


@final
class ShiftEquation(AbstractEquation):
    """sum_i clip(w_i psi(y_i - origin + shift), floor_i, cap_i) = total, in the shift.

    `row_sum` adds up the entries of each row, in a shape that broadcasts against the scores.
    """

    potential: AbstractPotential
    y: Entries
    origin: PerRow | float
    total: PerRow | float
    lower: ArrayLike
    upper: ArrayLike
    row_sum: Callable[[Entries], PerRow]
    _: KW_ONLY
    weights: Entries | float = 1.0
    # The floors and the caps, which are 0 where masked.
    limits: tuple[Entries, Entries] | None = None
    unmasked: Bool[Array, "*shape"] | bool = True
    # The rows that have nothing to solve.
    skipped: Bool[Array, "*#shape"] | bool = False
    # The error in the mass, given its slope, that counts as converged. By default, rounding error.
    tolerance: Callable[[PerRow], ArrayLike] | None = None
    # Whether psi is known to be positive, and infinite past its bound, so that it needs no guard.
    well_behaved: bool = False
    # Whether psi may level off, so that the mass can be nearly flat even with no limits.
    may_saturate: bool = True

    def bracket(self) -> tuple[ArrayLike, ArrayLike]:
        return self.lower, self.upper

    def entries(self, shift: PerRow) -> tuple[Entries, Entries]:
        """Return the weighted entries before clipping, and their slopes."""
        u = jnp.where(self.unmasked, self.y - self.origin, 0) + shift
        z, slope = (x.astype(u.dtype) for x in self.potential.psi_and_slope(u))
        if not self.well_behaved:
            z, slope = guarded(self.potential, u, z, slope, self.weights)
        slope = jnp.where(self.unmasked, self.weights * slope, 0)
        return jnp.where(self.unmasked, self.weights * z, 0), slope

    def step(self, x: PerRow) -> NewtonStep:
        (p, slope), wanted = self.entries(x), self.total
        if self.limits is not None:
            # Summed apart, the clipped entries cost the free entries no digits.
            floor, cap = self.limits
            clipped = jnp.where(p >= cap, cap, jnp.where(p <= floor, floor, 0))
            wanted, free = self.total - self.row_sum(clipped), ~((p >= cap) | (p <= floor))
            p, slope = jnp.where(free, p, 0), jnp.where(free, slope, 0)
        mass, slope = self.row_sum(p), self.row_sum(slope)
        tolerance = 2 * jnp.finfo(x.dtype).eps * jnp.where(mass == 0, self.total, wanted)
        if self.tolerance is not None:
            tolerance = self.tolerance(slope)
        step = self.potential.newton_step(mass, slope, wanted)
        step = jnp.where(wanted > 0, step, 2 * (mass - wanted) / slope)
        converged = (jnp.abs(mass - wanted) <= tolerance) | self.skipped
        if self.limits is not None:
            # Where the mass is nearly flat, even a last step could carry an entry past its limit.
            step = jnp.where(converged, 0, step)
        elif self.may_saturate:
            # A long last step is rounding error over a tiny slope, and may leave the flat stretch.
            step = jnp.where(converged & (jnp.abs(step) > 0.01), 0, step)
        return NewtonStep(mass < wanted, converged, x - fusion_barrier(step))
