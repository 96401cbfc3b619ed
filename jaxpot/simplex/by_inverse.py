"""Normalise rows for a potential that is given by its inverse, with no solve inside the solve.

Each round moves every entry z one step towards inverse(z) = y + shift, and then the shift one step
towards the total. Both steps take the inverse to be a + b z^k, with k from its curvature. That is
exact for a Tsallis potential and for the log barrier, and a sum of them is never far from it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import finite_log
from jaxpot._backend.shard_map_compat import varying_like, while_loop
from jaxpot.simplex.attempt import (
    FAR_SHIFT,
    Attempt,
    Balance,
    attempt_first,
    balance,
    first_level,
    is_skipped,
    last_step,
)
from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.newton import Flags
from jaxpot.simplex.rows import Entries, PerRow, Rows, RowSolution

_MOST_ROUNDS = 32
# For this many rounds the shift moves without waiting for the entries.
_BOLD_ROUNDS = 3
# In ln z. A step beyond this could land where the slope of the inverse overflows.
_LONGEST_STEP = 16.0


class _Iterate(NamedTuple):
    z: Entries
    shift: PerRow
    sums: Balance
    converged: Flags
    rounds: Array


def solve_by_inverse(potential: AbstractPotential, rows: Rows) -> RowSolution:
    return attempt_first(_attempt, potential, rows)


def _attempt(potential: AbstractPotential, rows: Rows, top: PerRow) -> Attempt:
    info, zeros = jnp.finfo(top.dtype), jnp.zeros_like(top)
    least = 4 * info.tiny
    edge = potential.inverse(jnp.asarray(least, top.dtype))
    # An entry beyond this is over its cap or the total, however far it goes.
    most = 2 * (rows.mass if rows.cap is None else jnp.minimum(rows.cap, rows.mass)) / rows.weights
    most = jnp.maximum(most, info.eps)
    length = jnp.asarray(rows.length).astype(top.dtype)
    weight = length if rows.prior is None else rows.sum(rows.prior)
    # The last step leaves about the cube of its length, unless a user's inverse has a kink.
    tolerance = info.eps**0.4 if potential._known_to_increase else 32 * info.eps

    def newton_gaps(z: Entries, shift: PerRow) -> Entries:
        """Newton's step in ln z, or 0 where there is no better z."""
        u, (at, slope) = rows.y - top + shift, _with_log_slope(potential, z)
        gap = (u - at) / slope
        is_noise = (jnp.abs(u - at) <= 2 * info.eps * jnp.abs(u)) & ~(jnp.abs(gap) <= tolerance)
        return jnp.where(~(u > edge) | ((z >= most) & (u > at)) | is_noise, 0, gap)

    def entries(z: Entries, shift: PerRow) -> tuple[Entries, Entries]:
        inside, slope = rows.y - top + shift > edge, z / _with_log_slope(potential, z)[1]
        return jnp.where(inside, z, 0), jnp.where(inside, slope, 0)

    def newton_step(mass: PerRow, slope: PerRow, wanted: PerRow) -> PerRow:
        k, log = _exponent(potential, mass / weight), jnp.log(wanted / mass)
        return -jnp.where(k == 0, log, jnp.expm1(k * log) / k) * mass / slope

    def advance(state: _Iterate) -> _Iterate:
        gap = fusion_barrier(jnp.where(state.converged, 0, newton_gaps(state.z, state.shift)))
        z = state.z * jnp.exp(_log_step(gap, _exponent(potential, state.z)))
        z = fusion_barrier(jnp.clip(z, least, most))
        terms = fusion_barrier(entries(z, state.shift))
        sums = balance(rows, lambda _: terms)
        longest = rows.top(jnp.abs(gap))
        # Each entry carries the rounding error of the inverse.
        at_root = sums.is_at_root(state.shift, ulps=4)
        converged = state.converged | ((longest <= tolerance) & at_root)
        # Entries that are far from their own roots say little about the shift.
        stays = converged | ((longest > 1) & (state.rounds >= _BOLD_ROUNDS)) | at_root
        shift = jnp.where(stays, state.shift, sums.next_shift(state.shift, newton_step))
        return _Iterate(z, shift, sums, converged, state.rounds + 1)

    def goes_on(state: _Iterate) -> Array:
        return (state.rounds < _MOST_ROUNDS) & jnp.any(~state.converged & jnp.isfinite(state.shift))

    level = zeros + first_level(rows)
    z = jnp.clip(jnp.zeros_like(rows.y) + level * length**-0.5, least, most)
    start = z, potential.inverse(level), Balance(zeros, zeros, zeros), is_skipped(top), jnp.int32(0)
    z, shift, sums, converged, _ = while_loop(
        goes_on, advance, varying_like(rows.y, _Iterate(*start))
    )
    p = last_step(rows, *entries(z, shift), sums)
    if rows.cap is not None:
        converged &= shift <= FAR_SHIFT
    return Attempt(p, shift + sums.linear_step(), top, converged)


def _with_log_slope(potential: AbstractPotential, z: Entries) -> tuple[Entries, Entries]:
    """The inverse, and its derivative in ln z."""
    return jax.jvp(potential.inverse, (z,), (z,))


def _exponent(potential: AbstractPotential, z: Entries) -> Entries:
    """The k for which a + b z^k has the slope and the curvature of the inverse at z."""
    slope, curvature = jax.jvp(lambda z: _with_log_slope(potential, z)[1], (z,), (z,))
    k = curvature / slope
    return jnp.where(jnp.abs(k) < 16, k, 0)


def _log_step(gap: Entries, k: Entries) -> Entries:
    """The change of ln z along the power law, given Newton's step `gap`."""
    bend = k * gap
    # A sum of power laws bends less than the one that fits it here, which may never get there.
    far = jnp.where(bend > -0.8, finite_log(1 + bend) / k, 2 * gap)
    step = jnp.where(jnp.abs(bend) < 0.02, gap * (1 - bend * (1 / 2 - bend / 3)), far)
    return jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP)
