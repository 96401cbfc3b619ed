"""Solve a large batch a block of rows at a time, so that a CPU's passes stay in its cache.

A block's working arrays are used again by the next block. Those of a whole batch would be mapped
afresh in every call, which takes longer than a pass over them.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

T = TypeVar("T")

_BLOCK_SIZE = 2**18
# A lean solver has few working arrays, and its passes are faster on more rows.
_LEAN_FACTOR = 4


def in_row_blocks(solver: Callable[[Any], T], rows: Any, axis: int, *, lean: bool = False) -> T:
    """Return `solver(rows)`, where the solver treats each row along `axis` by itself.

    The first leaf of `rows` is the scores, and the others broadcast to them. Each result has the
    shape of the scores, except along `axis`.
    """
    scores = jax.tree.leaves(rows)[0]
    cut = _cut(scores, axis, _BLOCK_SIZE * (_LEAN_FACTOR if lean else 1))
    if cut is None:
        return solver(rows)
    along, count = cut
    length = scores.shape[along]
    size = math.ceil(length / count)

    def block(first: Any) -> Any:
        def part(x: Array) -> Array:
            is_shared = x.ndim == 0 or x.shape[along] == 1
            return x if is_shared else lax.dynamic_slice_in_dim(x, first, size, along)

        return jax.tree.map(part, rows)

    def room_for(x: Any) -> Array:
        return jnp.zeros((*x.shape[:along], length, *x.shape[along + 1 :]), x.dtype)

    # Under `jit`, the solver is traced once for its shapes and for the loop.
    traced = jax.jit(solver)

    def solve_block(index: Array, results: T) -> T:
        # The last block may overlap the one before it.
        first = jnp.minimum(index * size, length - size)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, first, along),
            results,
            traced(block(first)),
        )

    results = jax.tree.map(room_for, traced.eval_shape(block(0)))
    return lax.fori_loop(0, math.ceil(length / size), solve_block, results)


def _cut(scores: Array, axis: int, block_size: int) -> tuple[int, int] | None:
    """The axis to cut, and into how many blocks; if that pays."""
    if not isinstance(scores.size, int) or not jax.typeof(scores).sharding.mesh.empty:
        return None
    lengths = [1 if i == axis else length for i, length in enumerate(scores.shape)]
    count = min(scores.size // block_size, max(lengths))
    if count < 2:
        return None
    return next(i for i, length in enumerate(lengths) if length >= count), count
