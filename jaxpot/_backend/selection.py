"""Select the largest entries of long rows."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.barriers import fusion_barrier


def top_k_of_long_rows(scores: Float[Array, "rows n"], k: int) -> Int[Array, "rows k"]:
    """The indices of the `k` largest scores of each row, in order. Ties fall either way.

    A CPU takes maxima with whole vectors, but selects entry by entry. So it first selects the `k`
    groups with the largest maxima, which hold the `k` largest scores.
    """
    rows, n = scores.shape
    size = max(math.isqrt(n // k), 1)
    size = next((s for s in range(size, size // 2, -1) if n % s == 0), size)
    groups = n // size
    maxima = scores[:, : size * groups].reshape(rows, size, groups).max(1)
    members = _top_k(maxima, k)[:, :, None] + groups * jnp.arange(size, dtype=jnp.int32)[None, None]
    left_over = jnp.broadcast_to(jnp.arange(size * groups, n, dtype=jnp.int32), (rows, n % size))
    members = jnp.concatenate([members.reshape(rows, -1), left_over], 1)
    best = _top_k(jnp.take_along_axis(scores, members, 1, mode="promise_in_bounds"), k)
    return jnp.take_along_axis(members, best, 1, mode="promise_in_bounds")


def _top_k(scores: Array, k: int) -> Array:
    # Without a barrier, XLA merges a later slice into the selection, and then sorts instead.
    return fusion_barrier(lax.top_k(scores, k)[1])
