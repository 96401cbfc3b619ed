"""The normaliser of any potential under any options. Its derivative is in `implicit`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpot.simplex.newton import Root, find_root
from jaxpot.simplex.rows import Entries, PerRow, Rows, Solved

if TYPE_CHECKING:
    from jaxpot.simplex.potential import Potential


def blend(light: Entries, heavy: Entries, total: Array | float, add_up: Callable) -> Entries:
    """Mix the entries at two adjacent normalisers so that they sum to the total."""
    return light + blend_share(add_up(light), add_up(heavy - light), total) * (heavy - light)


def blend_share(mass: PerRow, gap: PerRow, total: Array | float) -> PerRow:
    """How much of the gap brings the mass to the total."""
    return jnp.clip((total - mass) / jnp.where(gap == 0, 1, gap), 0, 1)


def solve_rows(potential: "Potential", rows: Rows) -> Solved:
    """Find the shift at which the clipped, weighted entries sum to the total."""
    y, live, total, weights = rows.y, rows.live(), rows.mass, rows.weights
    eps = jnp.finfo(y.dtype).eps
    floor = jnp.where(live, 0 if rows.floor is None else rows.floor, 0).astype(y.dtype)
    cap = jnp.where(live, jnp.inf if rows.cap is None else rows.cap, 0).astype(y.dtype)
    top, bottom = rows.max(y, live), -rows.max(-y, live)
    undefined = rows.sum(live & ~jnp.isfinite(y)) > 0
    idle = undefined | (top == -jnp.inf)
    top, bottom = jnp.where(idle, 0, top), jnp.where(idle, 0, bottom)

    def entries(origin: PerRow, shift: PerRow) -> tuple[Entries, Entries]:
        u = jnp.where(live, y - origin, 0) + shift
        z, slope = (x.astype(u.dtype) for x in potential.psi_and_slope(u))
        # Past its bound, psi's formula may fall again. A finite stand-in can still be blended.
        z = jnp.minimum(jnp.where(u >= potential.bound, jnp.inf, z), eps**-3)
        return jnp.where(live, weights * z, 0), jnp.where(live & (z > 0), weights * slope, 0)

    def search(origin: PerRow, lower: PerRow, upper: PerRow, start: PerRow) -> Root:
        def probe(shift: PerRow) -> tuple[Array, Array, PerRow]:
            p, slope = entries(origin, shift)
            wanted = total
            if rows.clips:
                # Summed apart, the clipped entries cost the free ones no digits.
                free = (floor < p) & (p < cap)
                wanted = total - rows.sum(jnp.where(free, 0, jnp.clip(p, floor, cap)))
                p, slope = jnp.where(free, p, 0), jnp.where(free, slope, 0)
            mass, slope = rows.sum(p), rows.sum(slope)
            close = jnp.abs(mass - wanted) <= 2 * eps * jnp.where(mass == 0, total, wanted)
            step = potential.newton_step(mass, slope, wanted)
            step = jnp.where(wanted > 0, step, 2 * (mass - wanted) / slope)
            return mass < wanted, close | idle, shift - step

        return find_root(probe, lower, upper, start)

    # The root lies between the least and the greatest shift that give some feasible point.
    room = jnp.minimum(cap, total) - floor if rows.clips else jnp.where(live, weights, 0)
    spare = total - rows.sum(floor) if rows.clips else total
    ratios = (floor + room * jnp.maximum(spare, 0) / jnp.maximum(rows.sum(room), eps**4)) / weights
    least, most = -rows.max(-ratios, live), rows.max(ratios, live)
    levels = jnp.stack([least, most, total / rows.max(jnp.asarray(weights, y.dtype), live)])
    low, high, full = potential.inverse(jnp.where(idle, 0.5, levels)).astype(y.dtype)
    lower = _widened(jnp.where(jnp.isfinite(low), low, -jnp.inf), -1)
    upper = _widened(jnp.where(jnp.isnan(high), jnp.inf, high) + (top - bottom), 1)
    start = jnp.where(jnp.isfinite(full) & (rows.cap is None), full, low)
    start = jnp.where(jnp.isfinite(start), start, jnp.zeros_like(top))

    if rows.cap is None:
        origin, root = top, search(top, lower, upper, start)
    else:
        # The free entries may lie far below the top score, or be tiny beside it. So solve from 0
        # to find the largest of them, and again from there.
        def refine(_: int, state: tuple[PerRow, PerRow, Root]) -> tuple[PerRow, PerRow, Root]:
            origin, root = state[1:]
            moved = top - origin
            root = search(origin, _widened(lower - moved, -1), _widened(upper - moved, 1), root[0])
            better = jnp.maximum(rows.max(y, live & (entries(origin, root.lower)[0] < cap)), bottom)
            better = jnp.where(idle, 0, better)
            return origin, better, root._replace(value=root.value + (better - origin))

        zeros = jnp.zeros_like(top)
        first = Root(start - top, zeros, zeros, zeros > 0)
        origin, better, root = lax.fori_loop(0, 2, refine, (zeros, zeros, first))
        root = root._replace(value=jnp.where(better == origin, root.value, root.lower))

    (light, slope), (heavy, _) = entries(origin, root.lower), entries(origin, root.upper)
    p = blend(jnp.clip(light, floor, cap), jnp.clip(heavy, floor, cap), total, rows.sum)
    failed = None
    if not potential._known_to_increase:
        rising = rows.sum((slope < 0) | (light < 0)) == 0
        reached = jnp.abs(rows.sum(p) - total) <= 64 * eps * total
        bracketed = jnp.isfinite(root.lower) & jnp.isfinite(root.upper)
        failed = ~(idle | (rising & reached & bracketed))
    shift = jnp.where(undefined, jnp.nan, jnp.where(idle, 0, root.value))
    p = jnp.where(undefined, jnp.nan, p)
    if not rows.clips:
        return Solved(p, shift, origin, failed=failed)

    # A row whose entries all sit at a bound, to rounding, does not move with its scores.
    full, empty = p >= cap * (1 - 8 * eps), p <= floor * (1 + 8 * eps)
    stuck = rows.sum(~full & ~empty) == 0
    capped = jnp.where(stuck, full, light >= cap) & live & ~undefined
    floored = jnp.where(stuck, empty, heavy <= floor) & live & ~undefined & ~capped
    return Solved(p, shift, origin, floored, capped, failed)


def _widened(end: PerRow, direction: int) -> PerRow:
    """Move an end of a bracket outwards by more than its rounding error."""
    return end + direction * 1e-3 * (1 + jnp.abs(end))
