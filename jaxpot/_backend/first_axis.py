"""Operations along axis 0, with further axes that a CPU's vectors run along.

A CPU reduces slowly over a leading or short axis, so its reductions are written out as operations
on whole slices. The order of the terms is then fixed too, whatever the size of the other axes.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.short_axes import UNROLL, is_short
from jaxpot._backend.tuning import by_platform, is_tuned

T = TypeVar("T")

_PLAIN = {
    "sum": lambda x: x.sum(0, x.dtype),
    "max": lambda x: x.max(0),
    "min": lambda x: x.min(0),
}
_COMBINE = {
    "sum": jnp.add,
    # One instruction, where `jnp.maximum` spends several on passing NaN along.
    "max": lambda a, b: jnp.where(a > b, a, b),
    "min": lambda a, b: jnp.where(a < b, a, b),
}


def reduce_first_axis(x: Array, how: Literal["sum", "max", "min"]) -> Array:
    """Reduce over axis 0. A maximum or minimum may pass over a NaN."""

    def written_out(x: Array) -> Array:
        return fusion_barrier(_in_blocks(_COMBINE[how], x))

    if is_short(len(x)):
        return written_out(x)
    return by_platform(x, cpu=written_out, plain=_PLAIN[how])


def argmax_first_axis(
    x: Array, rank: Callable[[Array], Array], unrank: Callable[[Array], Array]
) -> Array:
    """Where `x` is greatest along axis 0. With a NaN in `x`, it is any place.

    A tie goes to the greatest `rank(index)`, a permutation of int32 whose inverse is `unrank`.
    """
    lowest = jnp.array(-jnp.inf, x.dtype), jnp.int32(-(2**31)), jnp.int32(0)

    def in_two_passes(x: Array) -> Array:
        at_top = x == reduce_first_axis(x, "max")[None]
        ranks = jnp.where(at_top, rank(first_axis_index(x.shape)), lowest[1])
        return jnp.clip(unrank(reduce_first_axis(ranks, "max")[None])[0], 0, len(x) - 1)

    # On a GPU each pass would be a kernel, and might round its own copy of `x` differently.
    def in_one_pass(x: Array) -> Array:
        index = first_axis_index(x.shape)
        return lax.reduce((x, rank(index), index), lowest, _greater_entry, (0,))[2]

    return by_platform(x, cpu=in_two_passes, plain=in_one_pass)


def _greater_entry(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    """The (value, rank, index) with the greater value, or else the greater rank."""
    is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
    return tuple(jnp.where(is_first, *pair) for pair in zip(a, b, strict=True))


def block_count(length: int) -> int:
    """Into how many equal blocks to cut an axis, leaving as few entries over as possible."""
    return min(range(UNROLL, 4, -1), key=lambda blocks: length % blocks)


def pairwise(combine: Callable[[T, T], T], terms: Sequence[T]) -> T:
    """Combine the terms in a balanced tree."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(pairwise(combine, terms[:half]), pairwise(combine, terms[half:]))


def _in_blocks(combine: Callable[[Array, Array], Array], x: Array) -> Array:
    # No kernel reads more than UNROLL slices, so compiling stays quick.
    if len(x) <= UNROLL:
        return pairwise(combine, list(x))
    blocks = block_count(len(x))
    size = len(x) // blocks
    folded = pairwise(combine, [x[i * size : (i + 1) * size] for i in range(blocks)])
    return pairwise(combine, [*x[blocks * size :], _in_blocks(combine, fusion_barrier(folded))])


def first_axis_index(shape: tuple[int, ...], dtype: DTypeLike = jnp.int32) -> Array:
    """An array of this shape that counts 0, 1, ... along axis 0."""
    index = lax.broadcasted_iota(dtype, shape, 0)
    # In a column, XLA would count in 64 bits, which halves the width of its vectors.
    return fusion_barrier(index) if _is_long_column(shape) else index


def vectorised(total: Array, term: Array) -> Array:
    """Return `total`, a sum that includes `term`. Otherwise XLA adds a column entry by entry."""
    return jnp.where(jnp.isnan(term), term, total) if _is_long_column(term.shape) else total


def _is_long_column(shape: tuple[int, ...]) -> bool:
    return shape[1:] == (1,) and shape[0] > UNROLL and is_tuned()
