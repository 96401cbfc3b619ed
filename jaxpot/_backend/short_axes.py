"""Reductions and rearrangements over short axes, in the forms that XLA runs fast."""

import functools
from collections.abc import Iterable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import exp_of_negative, finite_log, log1p_of_fraction
from jaxpot._backend.tuning import is_at_least, is_tuned

Reduction = Literal["sum", "max", "logsumexp"]

# XLA reduces badly over a short axis, so up to this length the terms are written out.
UNROLL = 16


def is_short(length: int) -> bool:
    """Whether to write out the terms of a reduction of this length."""
    return length <= UNROLL and is_tuned()


def reduce_axis(values: Array, axis: int, how: Reduction) -> Array:
    """Reduce finite values along an axis, which stays, with length 1."""
    length = values.shape[axis]
    if length == 1:
        return values
    if is_short(length):
        terms = list(lax.split(values, [1] * length, axis % values.ndim))
        if how == "logsumexp":
            return logsumexp(terms)
        return functools.reduce(lax.add if how == "sum" else lax.max, terms)
    if how == "logsumexp":
        top = lax.stop_gradient(reduce_axis(values, axis, "max"))
        return top + jnp.log(reduce_axis(jnp.exp(values - top), axis, "sum"))
    return (jnp.sum if how == "sum" else jnp.max)(values, axis, keepdims=True)


def smaller(first: Array, second: ArrayLike) -> Array:
    """`jnp.minimum` in one instruction, where that spends several on passing NaN along."""
    return jnp.where(first < second, first, second)


def larger(first: Array, second: ArrayLike) -> Array:
    """As `smaller`."""
    return jnp.where(first > second, first, second)


def clipped(values: Array, limit: Array | float) -> Array:
    """`jnp.clip` to ±`limit`, in two instructions. NaN stays NaN."""
    values = jnp.where(values > limit, limit, values)
    return jnp.where(values < -limit, -limit, values)


@jax.custom_jvp
def logsumexp(terms: list[Array]) -> Array:
    """ln Σ exp, entry by entry, of two or more finite arrays of one shape."""
    top, others = terms[0], []
    for term in terms[1:]:
        # One instruction, where `maximum` spends several on passing NaN along.
        higher = lax.gt(top, term)
        others.append(lax.select(higher, term, top))
        top = lax.select(higher, top, term)
    ratios = functools.reduce(lax.add, (exp_of_negative(lax.sub(other, top)) for other in others))
    return lax.add(top, log1p_of_fraction(ratios) if len(others) == 1 else finite_log(1 + ratios))


@logsumexp.defjvp
def _logsumexp_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[Array, Array]:
    (terms,), (changes,) = primals, tangents
    # Each share is worked out itself, and none as one less the others: a tiny share may meet the
    # huge tangent of a log-probability.
    top = lax.stop_gradient(functools.reduce(lax.max, terms))
    weights = [lax.exp(lax.sub(term, top)) for term in terms]
    scale = 1 / functools.reduce(lax.add, weights)
    shares = (lax.mul(weight, scale) for weight in weights)
    return logsumexp(terms), functools.reduce(lax.add, map(lax.mul, shares, changes))


def concatenate_rows(rows: list[Array]) -> Array:
    """Join arrays of shape (1, n). XLA would store a concatenation, but it fuses a selection."""
    if not is_short(len(rows)):
        return jnp.concatenate(rows)
    number = lax.broadcasted_iota(jnp.int32, (len(rows), 1), 0)
    return functools.reduce(
        lambda joined, k: jnp.where(number == k, rows[k], joined), range(1, len(rows)), rows[0]
    )


def move_axis(array: Array, source: int, destination: int) -> Array:
    """`jnp.moveaxis`. By itself it is a library call, several times faster than in a fused loop."""
    moved = functools.partial(jnp.moveaxis, source=source, destination=destination)
    if not is_at_least(array.size, 1024):
        return moved(array)
    return fusion_barrier(moved(fusion_barrier(array)))


def any_of(masks: Iterable[Array]) -> Bool[Array, ""]:
    """Whether any entry holds. On a CPU a maximum of floats is one call, and `any` five kernels."""
    tops = (jnp.max(mask.astype(jnp.float32), initial=0) for mask in masks)
    return functools.reduce(jnp.maximum, tops, jnp.float32(0)) > 0
