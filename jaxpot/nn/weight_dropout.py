"""Dropout on attention's weights, whose mask does not depend on how they are cut into blocks."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from jaxpot._errors import is_traced, require
from jaxpot.simplex.arguments import as_array, with_rank


class Dropout(eqx.Module):
    """A random number for each row and each column. A weight's fate is a hash of its two."""

    rate: Float[Array, ""]
    rows: UInt32[Array, "*#batch #heads queries 1"]
    columns: UInt32[Array, "*#batch 1 1 keys"]

    def __call__(self, weights: Array) -> Array:
        uniform = (_mixed(self.rows ^ self.columns) >> 8).astype(jnp.float32) * 2.0**-24
        gain = 1 / jnp.where(self.rate == 1, 1, 1 - self.rate)
        return weights * ((uniform >= self.rate).astype(jnp.float32) * gain).astype(weights.dtype)


def checked_dropout(
    rate: ArrayLike, key: PRNGKeyArray | None, shape: tuple[int, ...], shared: bool
) -> Dropout | None:
    """Return the dropout for scores of this shape, or `None` if the rate is known to be 0."""
    rate = as_array(rate, np.float32)
    if rate.ndim:
        raise ValueError(f"`dropout_rate` must be one number, not of shape {rate.shape}.")
    rate = require(rate, (rate >= 0) & (rate <= 1), "`dropout_rate` must be between 0 and 1.")
    if not is_traced(rate) and rate == 0:
        return None
    if key is None:
        raise ValueError("A `dropout_rate` other than 0 needs a `dropout_key`.")
    return _drawn(rate, key, shape, shared)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _drawn(rate: Array, key: PRNGKeyArray, shape: tuple[int, ...], shared: bool) -> Dropout:
    shapes = (*shape[-2 if shared else 0 : -1], 1), shape[-1:]
    rows, columns = (
        with_rank(jax.random.bits(key, shape_, jnp.uint32), len(shape))
        for key, shape_ in zip(jax.random.split(key), shapes, strict=True)
    )
    return Dropout(rate, rows, columns)


def _mixed(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each bit of `x` flips each bit of the result half of the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
