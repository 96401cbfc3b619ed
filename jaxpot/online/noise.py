"""Random bits as a pure function of the run's key and the round."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.first_axis import first_axis_index
from jaxpot.simplex.draws import Words

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
# Odd, so that each has an inverse modulo 2^32: the golden ratio, and the two of MurmurHash3.
_MULTIPLIERS = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35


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


def coin(chance: Float[Array, "..."], bits: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """1 with this chance, and otherwise 0."""
    uniform = (bits >> 1).astype(jnp.int32).astype(chance.dtype) * 2.0**-31
    # In float32 that may round up to 1.
    return (jnp.where(uniform < 1, uniform, 0.5) < chance).astype(chance.dtype)


def shuffled(numbers: Int[Array, "n *runs"], seed: Words) -> Int[Array, "n *runs"]:
    """A random permutation of the 32-bit integers, which spreads a fresh seed over many words.

    It takes a sixth of the operations of `threefry`.
    """
    for multiplier, word in zip(_MULTIPLIERS, _round_keys(seed), strict=True):
        numbers = _folded((numbers ^ word) * _signed(multiplier))
    return numbers


def unshuffled(words: Int[Array, "n *runs"], seed: Words) -> Int[Array, "n *runs"]:
    """The inverse of `shuffled`."""
    for multiplier, word in zip(_MULTIPLIERS[::-1], _round_keys(seed)[::-1], strict=True):
        words = _folded(words) * _signed(pow(multiplier, -1, 2**32)) ^ word
    return words


def _round_keys(seed: Words) -> tuple[Array, Array, Array]:
    first, second = (word.astype(jnp.int32)[None] for word in seed)
    return first, second, first


def _folded(x: Array) -> Array:
    """Mix the high half of the bits into the low one. This is its own inverse."""
    return x ^ lax.shift_right_logical(x, np.int32(16))


def _signed(word: int) -> np.int32:
    return np.uint32(word).view(np.int32)
