"""Find the few entries of long rows that are above a threshold, without sorting.

A CPU takes maxima and compares with whole vectors, but its `top_k` goes entry by entry.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.barriers import fusion_barrier

Scores = Float[Array, "rows n"]
Maxima = Float[Array, "rows groups"]
Indices = Int[Array, "rows k"]
_WORD_BITS = 32


def group_maxima(scores: Scores, k: int) -> Maxima:
    """The maxima of strided groups, of the size that suits a search for `k` entries.

    The scores that are left over are in no group.
    """
    rows, n = scores.shape
    size = max(math.isqrt(n // k), 1)
    size = next((s for s in range(size, size // 2, -1) if n % s == 0), size)
    return scores[:, : n - n % size].reshape(rows, size, -1).max(1)


def indices_above(
    scores: Scores, maxima: Maxima, threshold: Float[Array, "rows 1"], k: int
) -> tuple[Indices, Bool[Array, " rows"]]:
    """Up to `k` indices of scores above the threshold, filled with -1, and whether they are all."""
    (rows, n), groups = scores.shape, maxima.shape[1]
    size = n // groups
    chosen, all_groups = _indices_of_true(maxima > threshold, k)
    members = chosen[:, None] + groups * jnp.arange(size, dtype=jnp.int32)[None, :, None]
    members = jnp.where(chosen[:, None] < 0, -1, members).reshape(rows, -1)
    left_over = jnp.arange(size * groups, n, dtype=jnp.int32)
    members = jnp.concatenate([members, jnp.broadcast_to(left_over, (rows, len(left_over)))], 1)
    places, all_members = _indices_of_true((members >= 0) & (take(scores, members) > threshold), k)
    return jnp.where(places < 0, -1, take(members, places)), all_groups & all_members


def take(entries: Array, indices: Indices) -> Array:
    """The entries of each row at its indices, which are clipped."""
    return jnp.take_along_axis(entries, indices, 1, mode="clip", wrap_negative_indices=False)


def _indices_of_true(flags: Bool[Array, "rows n"], k: int) -> tuple[Indices, Bool[Array, " rows"]]:
    """Pack the flags into words, and bisect for the word of each index, and then for its bit."""
    flags = jnp.pad(fusion_barrier(flags), [(0, 0), (0, -flags.shape[1] % _WORD_BITS)])
    flags = flags.reshape(len(flags), _WORD_BITS, -1).astype(jnp.int32)
    words = fusion_barrier(sum((flags[:, i] << i for i in range(1, _WORD_BITS)), flags[:, 0]))
    counts, length = lax.population_count(words), words.shape[1]
    ends, rank = jnp.cumsum(counts, 1, jnp.int32), jnp.arange(k, dtype=jnp.int32)[None]

    def halve(step: Array, place: Indices) -> Indices:
        further = place + (1 << (steps - 1 - step))
        return jnp.where(take(ends, further - 1) <= rank, further, place)

    steps, start = (length - 1).bit_length(), jnp.zeros_like(ends, shape=(len(ends), k))
    place = lax.fori_loop(jnp.int32(0), jnp.int32(steps), halve, start)
    word, rank_in_word = fusion_barrier((take(words, place), rank - take(ends - counts, place)))
    bit = start
    for step in 16, 8, 4, 2, 1:
        below = lax.population_count(word & ~(-1 << (bit + step)))
        bit = jnp.where(below <= rank_in_word, bit + step, bit)
    indices = jnp.where(rank < ends[:, -1:], bit * length + place, -1)
    return fusion_barrier(indices), ends[:, -1] <= k
