"""Normalise rows for a Tsallis potential with no prior, floor or cap, in few passes."""

import math

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.row_passes import best_groups, depending_on, split_into_groups
from jaxpot._backend.tuning import by_platform
from jaxpot.simplex.newton import Flags, RootEstimate, bisect, blend_share, evaluate_at_root
from jaxpot.simplex.rows import Entries, PerRow, Rows
from jaxpot.simplex.scaled import Exponent, ScaleEquation, is_smooth

# A guess at the length of a row whose shape is symbolic.
_TYPICAL_LENGTH = 4096


def softmax_rows(rows: Rows) -> tuple[Entries, PerRow, PerRow]:
    """Return the probabilities, the log-probability of the top score, and the top score."""
    y = rows.y if rows.where is None else jnp.where(rows.where, rows.y, -jnp.inf)
    top = rows.top(y)
    p, mass = _normalized(jnp.exp(y - top), rows)
    return p, jnp.log(rows.mass / mass), top


def entmax_rows(alpha: float | Array, rows: Rows) -> tuple[Entries, PerRow, PerRow]:
    """Return the probabilities, the probability of the top score, and the top score."""
    d, fixed = alpha - 1, isinstance(alpha, float)
    if not fixed:
        d = jnp.where(d == 0, jnp.finfo(rows.y.dtype).eps ** 2, d)
    # A sparse potential gives the dtype's minimum no weight by itself.
    is_masked = rows.where is None and isinstance(d, float) and d > 0
    masked = rows if is_masked else rows.replace(y=rows.masked_scores())
    top, start, converged = by_platform(
        cpu=lambda: cheap_start(d, masked), plain=lambda: _cold_start(d, rows, rows.top(masked.y))
    )
    # Where psi leaves 0 with no slope, adjacent floats give the same answer.
    repair = None if fixed and 0.25 <= d <= 0.5 else _blended
    equation, steps = ScaleEquation(d, rows, top, is_masked), _usual_steps(d, rows.length)

    def by_newton() -> tuple[Entries, PerRow]:
        return evaluate_at_root(equation, start, steps, _probabilities, repair, converged=converged)

    def by_bisection() -> tuple[Entries, PerRow]:
        length = rows.length if isinstance(rows.length, int) else math.inf
        root = bisect(equation, start, float(d) * math.log2(length) + 1)
        return _blended(equation, _probabilities(equation, root.value), root)

    # Beyond alpha = 2 Newton's method needs a search, and a GPU would wait at each of its steps.
    p, peak = by_platform(cpu=by_newton, plain=by_bisection) if fixed and d > 1 else by_newton()
    return p, peak, top


def _usual_steps(d: Exponent, length: int) -> int:
    """The number of Newton steps within which nearly every row converges, up to alpha = 2.

    At worst, a step of sparsemax about halves the support. Smaller alphas take fewer steps.
    """
    halvings = math.log2(length if isinstance(length, int) else _TYPICAL_LENGTH)
    return max(8, math.ceil(4 + (min(d, 1) if isinstance(d, float) else 1) * (halvings - 1)))


@eqx.filter_jit
def _probabilities(equation: ScaleEquation, c: PerRow) -> tuple[Entries, PerRow]:
    """The probabilities at the scale c, and that of the top score."""
    d, rows = equation.d, equation.rows
    (r, slope), unit = equation.terms(c), equation.unit(c)
    if is_smooth(d):
        # One more Newton step, taken on the terms themselves, saves a pass with a power in it.
        # With few rows, any arithmetic on one number per row would split the pass in two.
        wanted, found = rows.mass * d ** (-1 / d), rows.sum(r)
        total_slope = rows.positive_sum(slope)
        share = slope / total_slope
        r = jnp.maximum(depending_on(equation.top, 0), r + (share * wanted - share * found))
        unit *= 1 + (wanted - found) * d / c / total_slope
    p, mass = _normalized(r, rows)
    return p, rows.mass * unit / mass


def _blended(
    equation: ScaleEquation, found: tuple[Entries, PerRow], root: RootEstimate
) -> tuple[Entries, PerRow]:
    """Replace the rows whose root lies between two adjacent floats by a mixture of both ends."""
    d, rows = equation.d, equation.rows

    def factor_and_mass(c: PerRow) -> tuple[PerRow, PerRow]:
        mass = rows.positive_sum(equation.terms(c)[0], jnp.finfo(c.dtype).tiny)
        # The top probability is c^(1/d), except that near alpha = 1 this has no digits.
        factor = jnp.where(abs(d) < 0.25, rows.mass / mass, c ** (1 / d) / equation.unit(c))
        return factor, factor * mass

    (low, light), (high, heavy) = map(factor_and_mass, (root.lower, root.upper))
    share = blend_share(light, heavy - light, rows.mass)
    correction = _total(rows) / (light + share * (heavy - light))
    # The terms are computed again, so that no memory is set aside for them.
    *ends, share = fusion_barrier((root.lower, root.upper, share))

    def mended(unblended: Array, lower: ArrayLike, upper: ArrayLike) -> Array:
        mixed = (1 - share) * low * correction * lower + share * high * correction * upper
        return jnp.where(root.converged, unblended, mixed)

    p = mended(found[0], *(equation.terms(c)[0] for c in ends))
    return p, mended(found[1], *map(equation.unit, ends))


def _normalized(r: Entries, rows: Rows) -> tuple[Entries, PerRow]:
    mass = rows.positive_sum(r, jnp.finfo(r.dtype).tiny)
    if rows.total is None and rows.valid is None:
        return r / mass, mass
    return r / mass * _total(rows), mass


def _total(rows: Rows) -> PerRow:
    """The total, or NaN in an invalid row. From here that reaches every entry in no more passes."""
    return rows.nan_if_invalid(jnp.asarray(rows.mass, rows.y.dtype))


# A start is the top score, a first scale, and the rows in which that scale is the root already.


def _cold_start(d: Exponent, rows: Rows, top: PerRow) -> tuple[PerRow, PerRow, Flags]:
    """Start as if the top score took everything."""
    start = jnp.full_like(top, rows.mass**d)
    return top, jnp.where(start > 0, start, 1), jnp.zeros_like(top, bool)


def cheap_start(d: Exponent, rows: Rows) -> tuple[PerRow, PerRow, Flags]:
    """Start from the root of a cheaper equation: on some of the scores, or with a simpler psi."""
    fixed = isinstance(d, float)
    # Few scores are in the support, and most of them are the largest in their group.
    split = split_into_groups(rows.y, rows.axis) if not fixed or 0.2 < d <= 1 else None
    maxima = rows.y
    if split is not None:
        maxima = jnp.concatenate([split[0].max(rows.axis), split[1]], rows.axis)
    top, cold, converged = _cold_start(d, rows, rows.top(maxima))
    length = maxima.shape[rows.axis] * rows.parts
    if split is None and not (
        isinstance(length, int) and fixed and (d in (0.5, 1) or is_smooth(d))
    ):
        return top, cold, converged

    def descend(scores: Entries, c: PerRow, steps: ArrayLike) -> tuple[Flags, PerRow]:
        # The equation is convex and starts above its root, so these steps need no safeguard.
        equation = ScaleEquation(d, rows.replace(y=scores), top, True, is_smooth(d))
        return lax.fori_loop(0, steps, lambda _, state: equation.step(state[1])[1:], (c < 0, c))

    steps = math.ceil(math.log2(length) * 0.8 * d) if fixed else 3
    best = best_groups(split[0], rows.axis) if split is not None and fixed and d == 1 else None
    if split is None or best is None:
        start = descend(maxima, cold, steps)[1]
    else:
        best_maxima, members = best
        start = descend(best_maxima, cold, steps)[1]
        converged, start = descend(jnp.concatenate([members, split[1]], -1), start, 3)
        # These groups hold the whole support if the last of their maxima is outside it.
        converged &= top - rows.max_parts(best_maxima[..., -1:]) > start
        guess = descend(maxima, start, jnp.where(jnp.all(converged), 0, steps))[1]
        start = jnp.where(converged, start, jnp.minimum(start, guess))
    return top, jnp.where(start > 0, start, cold), converged
