"""Random bits as a pure function of the run's key and the round."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, UInt32

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.first_axis import first_axis_index

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def threefry(
    key: UInt32[Array, "2 *runs"], first: ArrayLike, second: ArrayLike
) -> tuple[Array, Array]:
    """JAX's own hash of a pair of counters. Some versions of JAX run it as a slow loop on CPU."""
    keys = key[0], key[1], key[0] ^ key[1] ^ jnp.uint32(0x1BD11BDA)
    x, y = keys[0] + jnp.uint32(first), keys[1] + jnp.uint32(second)
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[block % 3], y + keys[(block + 1) % 3] + block
    return x, y


def words(key: UInt32[Array, "2 *runs"], t: Array, count: int) -> UInt32[Array, "count *runs"]:
    """Independent random words for round t."""
    return fusion_barrier(
        threefry(key, t, first_axis_index((count, *key.shape[1:]), jnp.uint32))[0]
    )
