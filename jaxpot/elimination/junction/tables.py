"""Sums over tables with many short axes.

NumPy's inner loop runs over the last axis, and is slow when that holds a few states. So the last
axes of a large table are flattened into one, along which the smaller operand is repeated.
"""

import functools
import math

import numpy as np

Shape = tuple[int, ...]

_SMALL = 2**10
_INNER_LOOP = 32


def add(left: np.ndarray, right: np.ndarray, overwrite: bool) -> np.ndarray:
    """`left + right`, for arrays with as many axes. With `overwrite`, `left` may be reused."""
    shape = _broadcast(left.shape, right.shape)
    in_place = overwrite and left.shape == shape
    if (split := _tail_start(shape)) is None:
        return np.add(left, right, out=left if in_place else None)
    left, right = _along_tail(left, shape, split), _along_tail(right, shape, split)
    return np.add(left, right, out=left if in_place else None).reshape(shape)


def marginal(table: np.ndarray, shape: Shape) -> np.ndarray:
    """The sum of a table over the axes on which `shape` is 1."""
    if table.shape == shape:
        return table
    split = _tail_start(table.shape)
    if split is None:
        return np.add.reduce(table, _summed_axes(table.shape, shape), keepdims=True)
    head, tail = table.shape[:split], table.shape[split:]
    table = table.reshape(*head, -1)
    if head != shape[:split]:
        table = np.add.reduce(table, _summed_axes(head, shape[:split]))
    if tail != shape[split:]:
        table = table.reshape(-1, math.prod(tail)) @ _summing_matrix(shape[split:], tail)
    return table.reshape(shape)


@functools.lru_cache(4096)
def _broadcast(left: Shape, right: Shape) -> Shape:
    return tuple(map(max, left, right))


@functools.lru_cache(4096)
def _tail_start(shape: Shape) -> int | None:
    """The first of the axes to flatten, or None where NumPy does as well by itself."""
    if math.prod(shape) < _SMALL or shape[-1] >= _INNER_LOOP:
        return None
    split = len(shape) - 1
    while math.prod(shape[split:]) < _INNER_LOOP:
        split -= 1
    return split if math.prod(shape[split:]) <= _INNER_LOOP**2 else None


def _along_tail(table: np.ndarray, shape: Shape, split: int) -> np.ndarray:
    flat = table.reshape(*table.shape[:split], -1)
    if flat.shape[-1] in (1, math.prod(shape[split:])):
        return flat
    return flat.take(_repeats(table.shape[split:], shape[split:]), axis=-1, mode="clip")


@functools.lru_cache(4096)
def _summed_axes(large: Shape, small: Shape) -> Shape:
    return tuple(axis for axis, length in enumerate(small) if length != large[axis])


@functools.lru_cache(1024)
def _repeats(small: Shape, large: Shape) -> np.ndarray:
    """For each entry of a large table, the entry of a small one that is broadcast to it."""
    return np.broadcast_to(np.arange(math.prod(small)).reshape(small), large).ravel()


@functools.lru_cache(32)
def _summing_matrix(small: Shape, large: Shape) -> np.ndarray:
    return (_repeats(small, large)[:, None] == np.arange(math.prod(small))).astype(np.float64)
