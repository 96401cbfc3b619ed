"""Normalise rows for a potential that is given by psi, in few passes."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxpot._backend.row_passes import depending_on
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
from jaxpot.simplex.entmax import cheap_start
from jaxpot.simplex.general import solve_general
from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.newton import NewtonStep, search_with_findings
from jaxpot.simplex.rows import Entries, PerRow, Rows, RowSolution
from jaxpot.simplex.scaled import Exponent, measures_from_edge, power
from jaxpot.simplex.shift import guarded


def solve_by_psi(potential: AbstractPotential, rows: Rows) -> RowSolution:
    """Solve rows under any options, for any potential that has a formula for psi."""
    return attempt_first(_attempt_any, potential, rows)


def solve_with_options(potential: Any, rows: Rows) -> RowSolution:
    """Solve rows that are not plain, for a Tsallis potential."""
    # Beyond alpha = 2 the slope is unbounded, and no step is small enough to be taken as linear.
    if potential._steep is True:
        return solve_general(potential, rows)
    return attempt_first(_attempt_tsallis, potential, rows, lean=True)


def _attempt_any(potential: AbstractPotential, rows: Rows, top: PerRow) -> Attempt:
    def psi(y: Entries, shift: PerRow, origin: PerRow) -> tuple[Entries, Entries]:
        unmasked = y > -jnp.inf
        u = jnp.where(unmasked, y - origin, 0) + shift
        z, slope = (x.astype(u.dtype) for x in potential.psi_and_slope(u))
        z, slope = guarded(potential, u, z, slope)
        # A psi that is negative or falls is left to the fallback, which reports it.
        z = jnp.where((z >= 0) & (slope >= 0), z, jnp.nan)
        return jnp.where(unmasked, z, 0), jnp.where(unmasked, slope, 0)

    # An inverse that has no formula would be another search to compile.
    start = jnp.minimum(potential.bound - 1, 0)
    if potential._defines("inverse"):
        start = potential.inverse(first_level(rows))
    return _search(potential, rows, top, psi, start)


def _attempt_tsallis(potential: Any, rows: Rows, top: PerRow) -> Attempt:
    d, start = potential.alpha - 1, potential.inverse(first_level(rows))
    edge, is_steep = 0.0, d > 1
    if measures_from_edge(d):
        edge, start = 1 / d, cheap_start(d, _similar_plain_rows(rows))[1] / d
    elif not isinstance(d, float):
        d = jnp.where(d == 0, jnp.finfo(top.dtype).eps ** 2, d)
    psi = functools.partial(_tsallis_psi, d=d)
    found = _search(potential, rows, top, psi, start, lean=True, edge=edge)
    return found._replace(accepted=jnp.where(is_steep, False, found.accepted))


def _similar_plain_rows(rows: Rows) -> Rows:
    """Rows with no prior, floor or cap, whose shift is about the same."""
    total = jnp.asarray(rows.mass, rows.y.dtype)
    if rows.floor is not None:
        total = jnp.maximum(total - _mean(rows, rows.floor) * rows.length, total / 16)
    if rows.prior is not None:
        total /= _mean(rows, rows.prior)
    return rows.replace(total=total, prior=None, floor=None, cap=None)


def _mean(rows: Rows, option: Array) -> PerRow:
    return option.mean(rows.axis, keepdims=True) if option.ndim else option


def _search(
    potential: AbstractPotential,
    rows: Rows,
    top: PerRow,
    psi: Callable[..., tuple[Entries, Entries]],
    start: Any,
    *,
    lean: bool = False,
    edge: float = 0.0,
) -> Attempt:
    """Find the x, which is the shift plus `edge`, for the entries `psi(y, x, origin)`."""
    skipped, zeros = is_skipped(top), jnp.zeros_like(top)

    def search(origin: PerRow, start: PerRow) -> tuple[PerRow, PerRow, Balance]:
        def evaluate(x: PerRow) -> tuple[NewtonStep, Balance]:
            sums = balance(rows, psi, x, origin, lean=lean)
            stops = sums.is_at_root(x) | skipped | jnp.isnan(sums.mass - sums.wanted)
            following = sums.next_shift(x, potential.newton_step)
            return NewtonStep(sums.mass < sums.wanted, stops, following), sums

        upper = potential.bound if rows.cap is None else jnp.inf
        return origin, *search_with_findings(evaluate, -jnp.inf, upper, start, unknown)

    def is_far(x: PerRow) -> Array:
        return (x - edge > FAR_SHIFT) & ~skipped

    def search_again(state: tuple) -> tuple:
        # Under a cap, the free entries may lie far below the top score. So measure from near them.
        rounds, origin, x, _ = state
        nearer = jnp.where(is_far(x), origin - (x - edge), origin)
        return rounds + 1, *search(nearer, x - (origin - nearer))

    unknown = Balance(zeros, zeros, zeros)
    start = zeros + jnp.where(jnp.isfinite(start), start, 0).astype(top.dtype)
    if rows.cap is None:
        origin, x, sums = search(top, start)
    else:
        _, origin, x, sums = while_loop(
            lambda state: (state[0] == 0) | ((state[0] == 1) & jnp.any(is_far(state[2]))),
            search_again,
            varying_like(rows.y, (jnp.int32(0), top, start, unknown)),
        )
    x = jnp.where(skipped, 0, x)
    p = last_step(rows, *psi(rows.y, x, origin), sums)
    accepted = sums.is_at_root(x) & ~skipped
    accepted &= True if rows.cap is None else ~is_far(x)
    if rows.prior is not None:
        # Only a tiny prior can leave an entry short of the total where psi is held finite.
        most = jnp.finfo(top.dtype).eps ** -3 / 2
        accepted &= (psi(top, x, origin)[0] < most) | rows.all(rows.prior * most > rows.mass)
    return Attempt(p, x - edge + sums.linear_step(), origin, accepted)


def _tsallis_psi(y: Entries, x: PerRow, origin: PerRow, d: Exponent) -> tuple[Entries, Entries]:
    """psi and its slope, which stay finite even past the pole."""
    # Tied to x, the differences are not stored ahead of the search.
    u, info = y - depending_on(x, origin) + x, jnp.finfo(y.dtype)
    if measures_from_edge(d):
        base = jnp.where(u > 0, u * d, 0)
        slope = (u > 0).astype(u.dtype) if d == 1 else power(base, 1 / d - 1)
        return base if d == 1 else slope * base, slope
    if isinstance(d, float) and d == -0.5:
        root = 2 / jnp.maximum(2 - u, info.eps**1.5)
        return root * root, root * root * root
    largest = -3 * jnp.log(info.eps)
    if isinstance(d, float) and d == 0:
        z = jnp.exp(jnp.minimum(u, largest))
        return z, z
    w = jnp.maximum(u * d, -1)
    z = jnp.exp(jnp.minimum(jnp.log1p(w) * (1 / d), largest))
    return z, z / jnp.maximum(1 + w, info.eps)
