"""Draw arms, or the entries of a row, at exactly their probabilities, however small.

A running sum of floats swallows a small probability, so each arm gets an integer weight instead,
out of about 2^30. The weight is rounded at random, which keeps its mean right down to 2^-54, and an
arm of probability 0 has weight 0.
"""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.first_axis import first_axis_index, reduce_first_axis
from jaxpot._backend.weighted_search import locate

PerArm = Float[Array, "arms *runs"]
Words = tuple[UInt32[Array, "*runs"], UInt32[Array, "*runs"]]
_TOTAL_WEIGHT = 2**30


def draw(distribution: PerArm, plays: int, bits: Words) -> Int[Array, "plays *runs"]:
    """Draw distinct arms, with inclusion probabilities that sum to `plays`.

    This is systematic sampling: each arm has an arc of a circle, as long as its weight, and the
    points drawn on the circle are evenly spaced.
    """
    dither = _fraction(bits[1] >> 8, 24)
    if plays == 1:
        weights = _rounded(distribution * _TOTAL_WEIGHT, dither)
    else:
        weights = _weights_within_spacing(distribution, plays, dither)

    def points(length: Array) -> Array:
        first = _uniform_below(length, (bits[0][None], bits[1][None]))
        if plays == 1:
            return first
        spaced = first - first_axis_index((plays, *length.shape[1:])) * (length // plays)
        return jnp.where(spaced < 0, spaced + length, spaced)

    return locate(fusion_barrier(weights), points)


def _fraction(bits: Array, width: int) -> Array:
    return bits.astype(jnp.int32).astype(jnp.float32) * 2.0**-width


def _rounded(weights: PerArm, dither: Array) -> Array:
    return (weights + dither.astype(weights.dtype)).astype(jnp.int32)


def _weights_within_spacing(distribution: PerArm, plays: int, dither: Array) -> Array:
    """Integer weights of which none is over 1/plays of their sum, so that no arm is drawn twice."""
    unit, arms = _TOTAL_WEIGHT / plays, len(distribution)
    total = functools.partial(reduce_first_axis, how="sum")
    # Enough to make up for a sum that falls short and for every rounding.
    margin = jnp.maximum(plays - total(distribution), 0) + (arms + plays) / unit + plays * 2.0**-21
    raised = distribution * (1 + margin)
    weights = fusion_barrier(jnp.where(raised < 1, _rounded(raised * unit, dither), -1))
    certain = weights < 0
    left = plays - total(certain.astype(jnp.int32))
    spacing = total(jnp.maximum(weights, 0)) // jnp.maximum(left, 1)
    spacing = jnp.where(left > 0, spacing, math.ceil(unit * (1 + 2.0**-22)) + 1)
    return jnp.where(certain, fusion_barrier(spacing), weights)


def _uniform_below(length: Array, bits: Words) -> Array:
    """Stretch a uniform integer below 2^30 to one below `length`, which is close to 2^30."""
    whole = bits[0] >> 2
    part = _fraction((bits[0] & 3) << 8 | bits[1] & 255, 10)
    stretch = _fraction(whole, 30) * (length - _TOTAL_WEIGHT).astype(jnp.float32)
    point = whole.astype(jnp.int32) + jnp.floor(part + stretch).astype(jnp.int32)
    return fusion_barrier(jnp.clip(point, 0, length - 1))
