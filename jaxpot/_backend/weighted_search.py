"""Find where points fall among integer weights that are laid end to end.

Every variant gives the same result. The weights are laid out in an order that lets a CPU search
groups of them with whole vectors; up to `UNROLL` weights, that is their own order.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.first_axis import (
    block_count,
    first_axis_index,
    reduce_first_axis,
)
from jaxpot._backend.gpu_kernels import in_row_kernel
from jaxpot._backend.short_axes import UNROLL, is_short
from jaxpot._backend.tuning import by_platform, is_tuned

Weights = Int[Array, "n *batch"]
Indices = Int[Array, "points *batch"]
# Given the sum of the weights, once or for each point, the points from 0 up to that sum.
Points = Callable[[Int[Array, "#points *batch"]], Indices]


def locate(weights: Weights, points: Points) -> Indices:
    """Return the index of the weight that covers each point."""

    def by_groups(weights: Weights) -> Indices:
        return _by_groups(weights, points)[0]

    if is_short(len(weights)):
        return by_groups(weights)
    return by_platform(weights, cpu=by_groups, plain=functools.partial(_plain, points=points))


@functools.cache
def _order(n: int) -> Int[np.ndarray, " n"]:
    """The indices of the weights, in the order in which `_by_groups` lays them out."""
    if n <= UNROLL:
        return np.arange(n, dtype=np.int32)
    blocks = block_count(n)
    groups = np.arange(n + -n % blocks, dtype=np.int32).reshape(blocks, -1)
    order = groups[:, _order(groups.shape[1])].T.ravel()
    return order[order < n]


def _plain(weights: Weights, points: Points) -> Indices:
    at, order = points(weights.sum(0, weights.dtype, keepdims=True)), _order(len(weights))
    if is_tuned() and len(at) <= UNROLL:
        # Each point has a row of its own, so that one kernel finds them all.
        rows = jnp.broadcast_to(weights[:, None], (len(weights), *at.shape))
        return in_row_kernel(lambda rows: _bisect(points(rows.sum(0, rows.dtype)), rows), rows)
    search = jnp.vectorize(
        functools.partial(jnp.searchsorted, side="right"), signature="(n),(m)->(m)"
    )
    return jnp.asarray(order)[search(weights[order].cumsum(0, weights.dtype).T, at.T).T]


def _bisect(point: Int[Array, "*batch"], weights: Weights) -> Int[Array, "*batch"]:
    """Search by masked sums, which a GPU does in one kernel. A running sum would take several."""
    n, dtype = len(weights), weights.dtype
    rank = np.argsort(_order(n)).astype(dtype).reshape(n, *[1] * point.ndim)
    found = jnp.zeros_like(point)
    for bit in reversed(range((n - 1).bit_length())):
        before = jnp.where(rank < found[None] + 2**bit, weights, 0).sum(0, dtype)
        found = jnp.where(before <= point, found + 2**bit, found)
    return jnp.where(rank == found[None], first_axis_index(weights.shape), 0).sum(0, dtype)


def _by_groups(weights: Weights, points: Points) -> tuple[Indices, Indices]:
    """The index at each point, and how far into that weight the point lies."""
    if len(weights) <= UNROLL:
        return _linear_search(weights, points(reduce_first_axis(weights, "sum")[None]))
    # Find a group first, and then the weight within it.
    blocks, batch = block_count(len(weights)), weights.shape[1:]
    padding = [(0, -len(weights) % blocks)] + [(0, 0)] * len(batch)
    groups = jnp.pad(weights, padding).reshape(blocks, -1, *batch)
    group, offset = _by_groups(reduce_first_axis(groups, "sum"), points)
    members = jnp.take_along_axis(groups, group[None], axis=1, mode="promise_in_bounds")
    block, offset = _linear_search(fusion_barrier(members), offset)
    return fusion_barrier(block * groups.shape[1] + group), offset


def _linear_search(weights: Array, point: Indices) -> tuple[Indices, Indices]:
    index, offset = jnp.zeros_like(point), point
    for weight in weights[:-1]:
        point = point - weight
        beyond = point >= 0
        index, offset = index + beyond.astype(index.dtype), jnp.where(beyond, point, offset)
    return fusion_barrier(index), fusion_barrier(offset)
