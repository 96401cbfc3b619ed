"""Sums of exponentials in which -inf stands for 0, with values and derivatives that are not NaN."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpot._backend.loop_reductions import constant_max


def largest(x: Array, axis: int | tuple[int, ...]) -> Array:
    """A constant above -inf to subtract from `x`: its maximum, along axes that stay."""
    axes = (axis,) if isinstance(axis, int) else axis
    return lax.expand_dims(constant_max(x, axes, float(jnp.finfo(x.dtype).min)), axes)


def logsumexp(x: Array, axis: int) -> Array:
    top = largest(x, axis)
    total = jnp.exp(x - top).sum(axis)
    log = jnp.log(jnp.where(total == 0, 1, total))
    return jnp.where(total == 0, -jnp.inf, top.squeeze(axis) + log)


def reciprocal_sum(weights: Array) -> Array:
    """What normalises `weights` along the first axis, which stays; 1 if they are all 0."""
    total = weights.sum(0, keepdims=True)
    return 1 / jnp.where(total == 0, 1, total)


def softmax_entropy(logits: Array) -> Array:
    """The entropy of the softmax along the first axis."""
    logits -= largest(logits, 0)
    weights = jnp.exp(logits)
    scale = reciprocal_sum(weights)[0]
    return -jnp.log(scale) - scale * (weights * jnp.where(weights == 0, 0, logits)).sum(0)
