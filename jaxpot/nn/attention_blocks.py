"""Cut attention into blocks of queries, each with all the keys that its queries may see.

A block holds whole rows of scores, so it is normalised by itself, for any potential. The backward
pass computes each block again. Every loop has a known length, and none needs a derivative rule.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxpot._backend.score_blocks import BlockLimits

# Up to this many queries or keys, the scores take about as much memory as the inputs.
_SHORT = 256
# Up to this many blocks' worth of scores, keeping them is faster than computing them again.
_FEW_BLOCKS = 4
# With fewer queries than this, a block would spend its time reading the keys.
_FEWEST_QUERIES = 64
# Each band is compiled by itself. Four skip 3/8 of a causal mask's scores, of the 1/2 possible.
_BANDS = 4


class Operands(NamedTuple):
    """All that a block reads. Every array has the rank of the scores, or is a scalar."""

    query: Float[Array, "*batch heads queries width"]
    key: Float[Array, "*batch groups keys width"]
    value: Float[Array, "*batch groups keys out"]
    # A pytree of arrays that broadcast to the scores.
    per_score: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the scores, `(*batch, heads, queries, keys)`."""
        return (*self.query.shape[:-1], self.key.shape[-2])


# The output, and whether each requirement held, by its message.
Attended = tuple[Float[Array, "*batch heads queries out"], dict[Any, Bool[Array, ""]]]
Attend = Callable[[Operands], Attended]


class Plan(NamedTuple):
    """How to cut the scores."""

    # Into how many parts to cut each axis of `(*batch, heads)`.
    parts: tuple[int, ...]
    # The most queries in a block.
    queries: int
    # How far a query sees to its left and to its right, or `None` for no limit.
    left: int | None
    right: int | None


def plan_blocks(
    operands: Operands, left: int | None, right: int | None, splits_heads: bool, limits: BlockLimits
) -> Plan | None:
    """Return a plan whose blocks are within the limits, or `None` to hold all the scores."""
    *leading, queries, keys = operands.shape
    if not (isinstance(queries, int) and isinstance(keys, int)) or min(queries, keys) <= _SHORT:
        return None
    leading = [n if isinstance(n, int) else 1 for n in leading]
    if math.prod(leading) * queries * keys <= _FEW_BLOCKS * limits.scores:
        return None
    reach = keys if left is None or right is None else max(left + right, 0)

    def scores_per_head(size: int) -> int:
        return size * min(keys, size + reach)

    size, parts = min(queries, limits.queries or queries), [1] * len(leading)
    groups = operands.key.shape[-3]
    if splits_heads and limits.splits_heads and isinstance(groups, int):
        # The heads of a group stay together, unless there is only one group.
        for axis, length in enumerate([*leading[:-1], groups if groups > 1 else leading[-1]]):
            wanted = math.prod(leading) // math.prod(parts) * scores_per_head(size) / limits.scores
            parts[axis] = next(
                (n for n in range(1, length) if n >= wanted and not length % n), length
            )
    heads = math.prod(leading) // math.prod(parts)
    while size >= 2 * _FEWEST_QUERIES and heads * scores_per_head(size) > limits.scores:
        size = math.ceil(size / 2)
    return Plan(tuple(parts), size, left, right)


def in_blocks(attend: Attend, operands: Operands, plan: Plan | None) -> Attended:
    """`attend(operands)`, block by block. `attend` must itself mask all outside the window."""
    if plan is None:
        return attend(operands)

    def by_queries(operands: Operands) -> Attended:
        blocks = math.ceil(operands.shape[-2] / plan.queries)
        return _in_parts(attend, -2, blocks, operands)

    run = functools.partial(_skipping_keys, by_queries, plan)
    for axis, parts in enumerate(reversed(plan.parts)):
        run = functools.partial(_in_parts, run, -3 - axis, parts)
    return run(operands)


def _skipping_keys(attend: Attend, plan: Plan, operands: Operands) -> Attended:
    """Give each run of queries only the keys that are in the window of one of them."""
    left, right = plan.left, plan.right
    if left is None and right is None:
        return attend(operands)
    if left is not None and right is not None:
        # Runs overlap in their keys. At this length, no key is copied more than five times.
        size = max(plan.queries, (left + right) // 4)
        span = size + max(left + right, 0)
        if 2 * span <= operands.shape[-1]:
            return _sliding(attend, size, span, left, operands)
    return _in_bands(attend, left, right, operands)


def _in_bands(attend: Attend, left: int | None, right: int | None, operands: Operands) -> Attended:
    """Attend in a few runs of queries, each with its own number of keys."""
    queries, keys = operands.shape[-2:]

    def band(start: int, stop: int) -> Attended:
        first = 0 if left is None else min(max(start - left, 0), keys - 1)
        last = keys if right is None else min(max(stop + right, first + 1), keys)
        rows = _map_axis(lambda x, i: lax.slice_in_dim(x, start, stop, axis=i), -2, operands)
        return attend(_map_axis(lambda x, i: lax.slice_in_dim(x, first, last, axis=i), -1, rows))

    edges = [queries * i // _BANDS for i in range(_BANDS + 1)]
    outputs, holds = zip(*map(band, edges, edges[1:]), strict=True)
    return jnp.concatenate(outputs, -2), jax.tree.map(lambda *x: jnp.stack(x).all(), *holds)


def _sliding(attend: Attend, size: int, span: int, left: int, operands: Operands) -> Attended:
    """Attend in a loop over runs of at most `size` queries, each with `span` keys."""
    queries, keys = operands.shape[-2:]
    runs = math.ceil(queries / size)
    firsts = jnp.clip(math.ceil(queries / runs) * jnp.arange(runs) - left, 0, keys - span)

    def windows(x: Array, axis: int) -> Array:
        window = functools.partial(lax.dynamic_slice_in_dim, slice_size=span, axis=axis)
        return jax.vmap(window, (0 if x.ndim > operands.query.ndim else None, 0))(x, firsts)

    # Inside the loop, each window would add a gradient as long as all the keys.
    stacks = _map_axis(windows, -1, _stacked(operands, -2, runs))
    return _loop(attend, stacks, -2, operands.shape)


def _in_parts(attend: Attend, axis: int, parts: int, operands: Operands) -> Attended:
    """Attend in a loop over equal parts of one axis of the scores, other than the keys."""
    if parts == 1:
        return attend(operands)
    return _loop(attend, _stacked(operands, axis, parts), axis, operands.shape)


def _map_axis(function: Callable[[Array, int], Array], axis: int, operands: Operands) -> Operands:
    """Apply `function(x, i)` to each array whose axis `i` runs along this axis of the scores."""

    def along(i: int | None, tree: Any) -> Any:
        if i is None:
            return tree
        return jax.tree.map(lambda x: function(x, i) if x.ndim and x.shape[i] != 1 else x, tree)

    query_axis, key_axis = {-1: (None, -2), -2: (-2, None)}.get(axis, (axis, axis))
    return Operands(*map(along, (query_axis, key_axis, key_axis, axis), operands))


def _stacked(operands: Operands, axis: int, parts: int) -> Operands:
    """Cut an axis of the scores into parts. The arrays that run along it get a new first axis."""

    def stack(x: Array, axis: int) -> Array:
        axis += x.ndim
        if extra := -x.shape[axis] % parts:
            # Copies of the last query fail no check that it passes.
            last = lax.slice_in_dim(x, -1, None, axis=axis)
            copies = jnp.broadcast_to(last, (*x.shape[:axis], extra, *x.shape[axis + 1 :]))
            x = jnp.concatenate([x, copies], axis)
        shape = (*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])
        return jnp.moveaxis(x.reshape(shape), axis, 0)

    return _map_axis(stack, axis, operands)


def _loop(attend: Attend, stacks: Operands, axis: int, shape: tuple[int, ...]) -> Attended:
    """Attend for each of the stacked parts, and join the outputs along `axis` of the scores."""
    stacked, shared = eqx.partition(stacks, lambda x: x.ndim > len(shape))
    step = jax.checkpoint(lambda part: attend(eqx.combine(part, shared)), prevent_cse=False)
    outputs, holds = lax.map(step, stacked)
    axis += len(shape)
    output = lax.collapse(jnp.moveaxis(outputs, 0, axis), axis, axis + 2)
    return lax.slice_in_dim(output, 0, shape[axis], axis=axis), jax.tree.map(jnp.all, holds)
