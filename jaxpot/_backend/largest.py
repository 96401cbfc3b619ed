"""Where the k largest entries of each row are."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.shards import may_be_split
from jaxpot._backend.tuning import by_platform, is_at_least

# A CPU's `lax.top_k` takes one row at a time. Within these limits, insertion into all rows at once
# is faster, if there are as many rows as it has steps.
_MOST_KEPT, _LONGEST_ROW = 4, 256


def largest_indices(keys: Float[Array, "..."], k: int, axis: int) -> Int[Array, "..."]:
    """The indices of `lax.top_k`, but -1 for a key of -inf. No key may be NaN or -0."""

    def by_sorting(keys: Array) -> Array:
        largest, indices = lax.top_k(keys, k, axis=axis)
        return jnp.where(largest > -jnp.inf, indices, -1)

    def by_insertion(keys: Array) -> Array:
        return jnp.moveaxis(_insertion(jnp.moveaxis(keys, axis, 0), k), 0, axis)

    length = keys.shape[axis]
    is_long = is_at_least(length, _LONGEST_ROW + 1) or not is_at_least(keys.size, length * length)
    if k > _MOST_KEPT or is_long or may_be_split(keys):
        return by_sorting(keys)
    return by_platform(keys, cpu=by_insertion, plain=by_sorting)


def _insertion(keys: Float[Array, "n *batch"], k: int) -> Int[Array, "k *batch"]:
    def insert(best: tuple[Array, Array], entry: tuple[Array, Array]) -> tuple[tuple, None]:
        (values, indices), key, index = best, entry[0][None], entry[1]
        above = jnp.concatenate([jnp.full_like(key, jnp.inf), values[:-1]])
        shifted = jnp.concatenate([indices[:1], indices[:-1]])
        indices = jnp.where(key > above, shifted, jnp.where(key > values, index, indices))
        return (jnp.maximum(values, jnp.minimum(above, key)), indices), None

    shape = (k, *keys.shape[1:])
    start = jnp.full(shape, -jnp.inf, keys.dtype), jnp.full(shape, -1, jnp.int32)
    entries = keys, jnp.arange(keys.shape[0], dtype=jnp.int32)
    return lax.scan(insert, varying_like(keys, start), entries)[0][1]
