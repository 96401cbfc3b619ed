"""Newton's method inside a bracket: the one root finder of the potentials and the learners."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

Batch = Float[Array, "*batch"]
Flags = Bool[Array, "*batch"]

# After this many steps, every other step halves the number of floats in the bracket.
_PATIENCE = 24


class Root(NamedTuple):
    """A root, and where the function was evaluated around it.

    Where `converged` is true, `lower` and `upper` both hold the last point evaluated, and `value`
    is one Newton step further. Elsewhere no float is close enough: they are adjacent floats on
    either side of the root, or NaN because an input was.
    """

    value: Batch
    lower: Batch
    upper: Batch
    converged: Flags


def find_root(
    probe: Callable[[Batch], tuple[Flags, Flags, Batch]],
    lower: ArrayLike,
    upper: ArrayLike,
    start: Batch,
    *,
    unrolled: int = 0,
    hopeful: int = 0,
    settled: Flags | bool = False,
) -> Root:
    """Follow Newton's iterates while they stay in the bracket, and bisect when they do not.

    `probe(x)` says whether `x` is below the root and whether it is close enough, and gives the
    next iterate. The search always ends, at a close point or at two adjacent floats.

    Up to `hopeful` steps come first that do not narrow the bracket, and so cost much less. An entry
    that converges in them has its `value` as both ends, as does one whose start is `settled`.
    """
    lower, upper = (jnp.full_like(start, end) for end in (lower, upper))

    def advance(state: tuple) -> tuple:
        (x, lower, upper, _), done, count = state
        below, close, newton = probe(x)
        low, high = jnp.where(below, x, lower), jnp.where(below, upper, x)
        # A step too small to move x would stall; the next float makes the bracket close instead.
        moved = jnp.where(newton == x, _from_rank(_rank(x) + jnp.where(below, 1, -1)), newton)
        halve = (count >= _PATIENCE) & (count % 2 == 1)
        middle = _middle(low, high, by_rank=halve)
        following = jnp.where((low < moved) & (moved < high) & ~halve, moved, middle)
        stop = close | ~((low < middle) & (middle < high))
        last = jnp.where((low <= newton) & (newton <= high), newton, x)
        ends = (jnp.where(close, x, end) for end in (low, high))
        root = jnp.where(stop, last, following), *ends, close
        # Finished entries stay as they are, so that a result does not depend on its batch.
        kept = (jnp.where(done, old, new) for old, new in zip(state[0], root, strict=True))
        return Root(*kept), done | stop, count + 1

    def hope(state: tuple) -> tuple:
        x, done, count = state
        _, close, newton = probe(x)
        return (
            jnp.where(~done & (lower <= newton) & (newton <= upper), newton, x),
            done | close,
            count + 1,
        )

    x, done, zero = (
        jnp.clip(start, lower, upper),
        jnp.zeros_like(start, bool) | settled,
        jnp.int32(0),
    )
    if hopeful:
        x, done, _ = lax.while_loop(
            lambda s: ~jnp.all(s[1]) & (s[2] < hopeful), hope, (x, done, zero)
        )
    state = Root(x, jnp.where(done, x, lower), jnp.where(done, x, upper), done), done, zero
    for _ in range(unrolled):
        state = advance(state)
    return lax.while_loop(lambda state: ~jnp.all(state[1]), advance, state)[0]


def plain_step(mass: Batch, slope: Batch, total: ArrayLike) -> Batch:
    """What Newton's method on `mass = total` subtracts from its iterate."""
    return (mass - total) / slope


def bracketed_newton(
    mass_and_slope: Callable[[Batch], tuple[Batch, Batch]],
    lower: ArrayLike,
    upper: ArrayLike,
    start: Batch,
    *,
    total: ArrayLike = 1.0,
    step: Callable[[Batch, Batch, ArrayLike], Batch] = plain_step,
    tolerance: ArrayLike | None = None,
    unrolled: int = 0,
    hopeful: int = 0,
) -> Root:
    """Solve `mass(x) = total` for an increasing `mass`, entry by entry over a batch.

    It knows nothing of how the terms of the mass are laid out, and has no derivative of its own.

    Args:
        mass_and_slope: gives the mass and its derivative at `x`. A NaN mass counts as too large.
        lower, upper: a bracket of the root. Either end may be infinite.
        start: the first iterate, which has the shape and dtype of the result.
        total: the mass wanted.
        step: what to subtract from `x`, given the mass, slope and total. For a normaliser, pass
            `potential.newton_step`, which needs fewer steps.
        tolerance: stop at `|mass - total| <= tolerance`; by default 4 eps times the total. One more
            step is applied after that, with no further evaluation.
        unrolled: how many steps to take before the loop, with no test for convergence.
        hopeful: how many cheap steps to try first; see `find_root`.

    >>> from jaxpot.simplex.newton import bracketed_newton
    >>> root = bracketed_newton(lambda x: (x * x, 2 * x), 0.0, 9.0, jnp.ones(()), total=4.0)
    >>> print(root.value)
    2.0
    """
    enough = 4 * jnp.finfo(start.dtype).eps * jnp.abs(total) if tolerance is None else tolerance

    def probe(x: Batch) -> tuple[Flags, Flags, Batch]:
        mass, slope = mass_and_slope(x)
        return mass < total, jnp.abs(mass - total) <= enough, x - step(mass, slope, total)

    return find_root(probe, lower, upper, start, unrolled=unrolled, hopeful=hopeful)


def _middle(low: Batch, high: Batch, by_rank: Flags) -> Batch:
    """A float strictly between the two, if there is one."""
    mean = low / 2 + high / 2
    a, b = _rank(low), _rank(high)
    median = _from_rank((a >> 1) + (b >> 1) + (a & b & 1))
    # Across zero, the median float would be a needlessly tiny one.
    by_value = (low <= 0) & (high >= 0) & (low < mean) & (mean < high) & ~by_rank
    return jnp.where(by_value, mean, median)


def _rank(x: Batch) -> Array:
    """Number the floats in order, with 0 at zero."""
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)


def _from_rank(rank: Array) -> Batch:
    bits = jnp.where(rank < 0, jnp.iinfo(rank.dtype).min - rank, rank)
    return lax.bitcast_convert_type(bits, f"float{8 * rank.dtype.itemsize}")
