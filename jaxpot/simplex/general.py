"""Normalise rows for any potential under any options, by the shift equation."""

import jax.numpy as jnp
from jax import lax

from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.newton import RootEstimate, blend, find_root
from jaxpot.simplex.rows import PerRow, Rows, RowSolution, least_score
from jaxpot.simplex.shift import ShiftEquation


def solve_general(potential: AbstractPotential, rows: Rows) -> RowSolution:
    """Find the shift at which the clipped, weighted entries of each row sum to its total."""
    y, unmasked, total, weights = rows.y, rows.unmasked(), rows.mass, rows.weights
    eps = jnp.finfo(y.dtype).eps
    floor, cap = rows.limits()
    top, bottom = rows.max(y, unmasked), -rows.max(-y, unmasked)
    undefined = rows.any(unmasked & ~jnp.isfinite(y))
    if rows.valid is not None:
        undefined |= ~rows.valid
    skipped = undefined | (top == -jnp.inf)
    top, bottom = jnp.where(skipped, 0, top), jnp.where(skipped, 0, bottom)

    def equation(origin: PerRow, lower: PerRow, upper: PerRow) -> ShiftEquation:
        return ShiftEquation(
            potential,
            y,
            origin,
            total,
            lower,
            upper,
            rows.sum,
            weights=weights,
            limits=(floor, cap) if rows.clips else None,
            unmasked=unmasked,
            skipped=skipped,
        )

    # The root lies between the least and the greatest shift that give some feasible point.
    room = jnp.minimum(cap, total) - floor if rows.clips else jnp.where(unmasked, weights, floor)
    spare = total - rows.sum(floor) if rows.clips else total
    ratios = (floor + room * jnp.maximum(spare, 0) / jnp.maximum(rows.sum(room), eps**4)) / weights
    least, most = -rows.max(-ratios, unmasked), rows.max(ratios, unmasked)
    levels = jnp.stack([least, most, total / rows.max(jnp.asarray(weights, y.dtype), unmasked)])
    low, high, full = potential.inverse(jnp.where(skipped, 0.5, levels)).astype(y.dtype)
    if not rows.is_per_row(low):
        # Each entry has a psi of its own, and the bracket must serve them all.
        ends = -rows.max(-low, unmasked), rows.max(high, unmasked), -rows.max(-full, unmasked)
        low, high, full = (jnp.where(skipped, 0, end) for end in ends)
    lower = _widened(jnp.where(jnp.isfinite(low), low, -jnp.inf), -1)
    upper = _widened(jnp.where(jnp.isnan(high), jnp.inf, high) + (top - bottom), 1)
    start = jnp.where(jnp.isfinite(full) & (rows.cap is None), full, low)
    start = jnp.where(jnp.isfinite(start), start, jnp.zeros_like(top))

    if rows.cap is None:
        origin, root = top, find_root(equation(top, lower, upper), start)
    else:
        # The free entries may lie far below the top score, or be tiny beside it. So solve from 0
        # to find the largest of them, and again from there.
        def refine(_: int, state: tuple) -> tuple[PerRow, PerRow, RootEstimate]:
            origin, root = state[1:]
            moved = top - origin
            centred = equation(origin, _widened(lower - moved, -1), _widened(upper - moved, 1))
            root = find_root(centred, root.value)
            below_cap = unmasked & (centred.entries(root.lower)[0] < cap)
            better = jnp.where(skipped, 0, jnp.maximum(rows.max(y, below_cap), bottom))
            return origin, better, root._replace(value=root.value + (better - origin))

        zeros = jnp.zeros_like(top)
        first = RootEstimate(start - top, zeros, zeros, zeros > 0)
        origin, better, root = lax.fori_loop(0, 2, refine, (zeros, zeros, first))
        root = root._replace(value=jnp.where(better == origin, root.value, root.lower))

    entries = equation(origin, lower, upper).entries
    (light, slope), (heavy, _) = entries(root.lower), entries(root.upper)
    p = blend(jnp.clip(light, floor, cap), jnp.clip(heavy, floor, cap), total, rows.sum)
    failed = None
    if not potential._known_to_increase:
        rising = ~rows.any((slope < 0) | (light < 0))
        reached = jnp.abs(rows.sum(p) - total) <= 64 * eps * total
        bracketed = jnp.isfinite(root.lower) & jnp.isfinite(root.upper)
        failed = ~(skipped | (rising & reached & bracketed))
        undefined |= failed
    shift = jnp.where(undefined, jnp.nan, jnp.where(skipped, 0, root.value))
    p = jnp.where(undefined, jnp.nan, p)
    origin = jnp.where(undefined, jnp.nan, jnp.where(skipped, least_score(y.dtype), origin))
    if not rows.clips:
        return RowSolution(p, shift, origin, failed=failed)

    # A row whose entries all sit at a bound, to rounding, does not move with its scores.
    full, empty = p >= cap * (1 - 8 * eps), p <= floor * (1 + 8 * eps)
    rigid = ~rows.any(~full & ~empty)
    capped = jnp.where(rigid, full, light >= cap) & unmasked & ~undefined
    floored = jnp.where(rigid, empty, heavy <= floor) & unmasked & ~undefined & ~capped
    return RowSolution(p, shift, origin, floored, capped, failed)


def _widened(end: PerRow, direction: int) -> PerRow:
    """Move an end of a bracket outwards by more than its rounding error."""
    return end + direction * 1e-3 * (1 + jnp.abs(end))
