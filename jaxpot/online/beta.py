"""Beta distributions with whole parameters from 1: draws, and the chance that each is the largest.

Both work with the odds q / (1 - q), which keep their digits near 0 and 1, and neither has a loop.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import finite_log
from jaxpot._backend.short_axes import clipped, larger
from jaxpot.online.arms import Mask, PerArm
from jaxpot.online.confidence import kl_bound

# A normal variable is beyond this with probability 4e-8.
_NORMAL_RANGE = 5.5
# For each power of 1 / shape in the Gamma quantile, how many powers of z / sqrt(shape) it has.
_TERMS = 12, 17, 8, 3, 5
_GRID_POINTS = 256
# A density is taken to end where it is exp(-this) of its peak.
_TAIL = 20.0


def draw_odds(a: PerArm, b: PerArm, first: Int[Array, "..."], second: Int[Array, "..."]) -> PerArm:
    """The odds of a draw from Beta(a, b), given two random words. Its law is right to 1e-6."""
    # They are a ratio of Gamma variables.
    # A CPU overlaps short formulas better than one long one, so each stage is stored.
    a, b, normals = fusion_barrier((a, b, _normal_pair(first, second, a.dtype)))
    above, below = fusion_barrier(tuple(map(_gamma_cube_root, (a, b), normals)))
    return a / b * (above / below) ** 3


def _normal_pair(first: Array, second: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """The Box-Muller transform. One bit picks the half of the circle, in which series are short."""
    first = fusion_barrier(first)
    uniform = ((first & (2**31 - 1)).astype(dtype) + 0.5) * 2.0**-31
    radius = jnp.sqrt(larger(-2 * finite_log(uniform), 0.0))
    radius = jnp.where(first < 0, -radius, radius)
    radius, angle = fusion_barrier((radius, second.astype(dtype) * (math.pi * 2.0**-32)))
    taylor = [(-1) ** (power // 2) / math.factorial(power) for power in range(13)]
    cos, sin = _horner(taylor[::2], angle * angle), angle * _horner(taylor[1::2], angle * angle)
    return radius * cos, radius * sin


def _gamma_cube_root(shape: Array, z: Array) -> Array:
    """(G / shape)^(1/3), for the quantile G of Gamma(shape) at the normal quantile z."""
    root = lax.rsqrt(shape)
    y = root * clipped(z, _NORMAL_RANGE)
    return 1 + _horner([_horner(row, y) for row in _gamma_coefficients()], root * root)


@functools.cache
def _gamma_coefficients() -> list[list[float]]:
    """Wilson and Hilferty's y / 3 - 1 / (9 shape), with further terms fitted by least squares."""
    from scipy import special

    shape = np.r_[1:13, 16, 24, 40, 100, 400, 1e4, 1e5][:, None]
    z = np.linspace(-_NORMAL_RANGE, _NORMAL_RANGE, 111)
    exact = np.cbrt(special.gammaincinv(shape, special.ndtr(z)) / shape) - 1
    # The weight turns an error into one of probability. Its floor keeps the tails in order.
    weight = (np.exp(-(z**2) / 2) + 2.5e-4) * np.sqrt(shape)
    powers = [(j, k) for k, terms in enumerate(_TERMS) for j in range(terms)][1:]
    basis = np.stack([(weight * z**j / shape ** (j / 2 + k)).ravel() for j, k in powers], 1)
    scale = np.linalg.norm(basis, axis=0)
    fitted = np.linalg.lstsq(basis / scale, (weight * exact).ravel())[0] / scale
    return [row.tolist() for row in np.split(np.r_[0, fitted], np.cumsum(_TERMS)[:-1])]


def _horner(coefficients: list, x: Array) -> Array:
    """The polynomial with these coefficients, from the constant up."""
    return functools.reduce(lambda total, term: total * x + term, reversed(coefficients))


def chance_of_largest(a: PerArm, b: PerArm, where: Mask | None) -> PerArm:
    """The chance that each Beta(a, b) draws the largest value of those that `where` marks.

    It is the integral of an arm's density times the others' distribution functions, in log-odds.
    """
    if len(a) * _GRID_POINTS > 2**28:
        raise ValueError(
            f"Thompson sampling has probabilities for at most {2**28 // _GRID_POINTS} arms, not "
            f"{len(a)}. `sample` needs none, nor does `simulate` without `record=True`."
        )
    where = jnp.ones_like(a, bool) if where is None else where
    start, offsets, spacing = _grid(a, b, where)
    from_mode = (start - jnp.log(a / b))[None] + offsets
    mass = fusion_barrier(
        jnp.where(where[None], _density(a[None], b[None], from_mode), 0) * spacing
    )
    # The mass above each point: the trapezoid rule, with its first correction.
    padded = jnp.concatenate([2 * mass[:1] - mass[1:2], mass, 0 * mass[:1]])
    above = lax.cumsum(mass, reverse=True) - mass / 2 + (padded[2:] - padded[:-2]) / 24
    below = jnp.maximum(1 - above, 1e-9)
    chance = (mass / below * below.prod(1, keepdims=True)).sum(0)
    return chance / chance.sum(0, keepdims=True)


def _grid(a: PerArm, b: PerArm, where: Mask) -> tuple[Array, Array, Array]:
    """The first of the log-odds that the largest draw may have, points above it, and their spacing.

    No density starts above the first point, so a narrow one can only lie close to it. A spacing
    that grows geometrically from there suits all of them.
    """
    lower = jnp.where(where, -_highest_log_odds(b, a), -jnp.inf)
    upper = jnp.where(where, _highest_log_odds(a, b), -jnp.inf)
    start = lower.max(0, keepdims=True)
    narrowest = jnp.where(upper > start, upper - lower, jnp.inf).min(0, keepdims=True)[None]
    step = jnp.log1p((upper.max(0, keepdims=True) - start)[None] / narrowest) / (_GRID_POINTS - 1)
    number = jnp.arange(_GRID_POINTS, dtype=a.dtype).reshape(-1, *[1] * a.ndim)
    offsets = narrowest * jnp.expm1(step * number)
    return fusion_barrier((start, offsets, step * (offsets + narrowest)))


def _highest_log_odds(a: PerArm, b: PerArm) -> PerArm:
    """Where the density of the log-odds of Beta(a, b) is taken to end."""
    return jnp.log(jnp.expm1(kl_bound(a, b, _TAIL)))


def _density(a: Array, b: Array, from_mode: Float[Array, "points arms *runs"]) -> Array:
    """The density of the log-odds of Beta(a, b), whose mode is ln(a / b)."""
    n = a + b
    log_peak = jnp.log(a * b / (2 * math.pi * n)) / 2 + _stirling(n) - _stirling(a) - _stirling(b)
    # Seen from the rarer outcome, the divergence from the mode loses the fewest digits.
    p, x = jnp.minimum(a, b) / n, jnp.where(a < b, from_mode, -from_mode)
    variance = p * (1 - p)
    series = variance * x * x * _horner([1 / 2, (1 - 2 * p) / 6, (1 - 6 * variance) / 24], x)
    divergence = jnp.where(abs(x) < 0.03, series, jnp.log1p(p * jnp.expm1(x)) - p * x)
    return jnp.exp(fusion_barrier(log_peak) - n * divergence)


def _stirling(n: Array) -> Array:
    """The error of Stirling's formula for ln Γ(n), at whole numbers from 1."""
    error = _horner([1 / 12, -1 / 360, 1 / 1260], n**-2) / n
    for k in 1, 2, 3:
        exact = math.lgamma(k) - (k - 0.5) * math.log(k) + k - math.log(2 * math.pi) / 2
        error = jnp.where(n == k, exact, error)
    return error
