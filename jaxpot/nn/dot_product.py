"""Dot-product attention with any potential in place of softmax."""

import functools
import math
import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.score_blocks import shards_along, with_block_limits
from jaxpot._backend.shards import may_be_split
from jaxpot._errors import is_traced, require_all
from jaxpot.checks import check_type
from jaxpot.nn.attention_blocks import Attended, Operands, in_blocks, plan_blocks
from jaxpot.nn.weight_dropout import Dropout, checked_dropout
from jaxpot.simplex import Exponential, Potential
from jaxpot.simplex.arguments import as_float, broadcasts, checked_rows, with_rank
from jaxpot.simplex.potential import evaluate
from jaxpot.simplex.probabilities import probabilities


def attention(
    query: Float[ArrayLike, "*batch queries heads width"],
    key: Float[ArrayLike, "*batch keys groups width"],
    value: Float[ArrayLike, "*batch keys groups out"],
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    potential: Potential | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PRNGKeyArray | None = None,
    broadcast_dropout: bool = False,
    return_weights: bool = False,
) -> Any:
    r"""$P(s\, Q K^\top + \mathrm{bias})\, V$, with the arguments of `jax.nn.dot_product_attention`.

    Long sequences go in blocks, so memory is linear in their length in both passes. A query with no
    key to attend to gets zeros. NaN in a masked key or value reaches no output and no gradient.

    Args:
        query: $Q$, of shape `(*batch, queries, heads, width)`.
        key: $K$, of shape `(*batch, keys, groups, width)`. `groups` divides `heads`, and
            neighbouring heads share a group.
        value: $V$, of shape `(*batch, keys, groups, out)`.
        bias: it broadcasts to the scores, `(*batch, heads, queries, keys)`.
        mask: booleans that broadcast to the scores, true where attention is allowed.
        potential: `Exponential()` by default. Its parameters broadcast to the scores too, so one
            alpha per head has the shape `(heads, 1, 1)`.
        scale: $s$, by default `1 / sqrt(width)`.
        is_causal: whether query i sees only the keys up to i.
        query_seq_lengths: the number of queries before the padding, of shape `batch`.
        key_value_seq_lengths: likewise for the keys and values.
        local_window_size: how many keys a query sees to its left and to its right.
        dropout_rate: the chance that a weight is set to zero. The others are scaled up to match.
        dropout_key: a random key, needed if `dropout_rate` is positive.
        broadcast_dropout: whether the whole batch and all heads drop the same weights.
        return_weights: whether to return the weights too, after dropout. That holds all the scores.

    Returns:
        An array of shape `(*batch, queries, heads, out)`. With `return_weights`, that array and the
        weights, of shape `(*batch, heads, queries, keys)`.

    >>> x = 3 * jnp.eye(2)[:, None, :]  # Two tokens, one head.
    >>> print(jp.nn.attention(x, x, x, potential=jp.Tsallis(2.0))[:, 0])
    [[3. 0.]
     [0. 3.]]
    """
    query, key, value = as_float(query), as_float(key), as_float(value)
    if not (
        query.ndim == key.ndim >= 3
        and key.shape[:-1] == value.shape[:-1]
        and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
        and key.shape[-2] > 0
        and query.shape[-2] % key.shape[-2] == 0
    ):
        raise ValueError(
            "Need query (*batch, queries, heads, width), key (*batch, keys, groups, width) and "
            "value (*batch, keys, groups, out), where groups divides heads; got "
            f"{query.shape}, {key.shape} and {value.shape}."
        )
    *batch, queries, heads, width = query.shape
    shape = (*batch, heads, queries, key.shape[-3])
    bias = _fitted("bias", bias, shape)
    mask = _fitted("mask", mask, shape)
    if mask is not None and mask.dtype != bool:
        raise ValueError(
            f"`mask` must be boolean, got {mask.dtype}. Pass additive masks as `bias`."
        )
    lengths = (
        _fitted("query_seq_lengths", query_seq_lengths, tuple(batch) or (1,)),
        _fitted("key_value_seq_lengths", key_value_seq_lengths, tuple(batch) or (1,)),
    )
    window = _checked_window(local_window_size, is_causal)
    scale = _fitted("scale", 1 / math.sqrt(width) if scale is None else scale, shape)
    assert scale is not None
    potential = Exponential() if potential is None else potential
    check_type(potential, Potential, "a potential, such as `jp.Tsallis(1.5)`")
    dropout = checked_dropout(dropout_rate, dropout_key, shape, broadcast_dropout)
    result, holds = _attend(
        potential, query, key, value, bias, mask, scale, lengths, window, dropout, return_weights
    )
    require_all(None, [(flag, message) for message, flag in holds.items()])
    return result


def _checked_window(size: Any, is_causal: bool) -> tuple[Any, Any]:
    """How far a query sees to its left and to its right. `None` is no limit."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or any(map(np.ndim, sides)):
        raise ValueError(f"`local_window_size` must be a number or a pair of numbers, not {size}.")
    left, right = (int(n) if isinstance(n, np.integer) else n for n in sides)
    if is_causal:
        right = 0 if right is None else (jnp.minimum if is_traced(right) else min)(right, 0)
    return left, right


def _fitted(name: str, array: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if array is None:
        return None
    array = jnp.asarray(array)
    if not broadcasts(array.shape, shape):
        raise ValueError(f"`{name}` of shape {array.shape} does not broadcast to {shape}.")
    return with_rank(array, len(shape))


class _PerScore(NamedTuple):
    """What turns the products of queries and keys into weights. It broadcasts to the scores."""

    scale: Array
    bias: Array | None
    mask: Bool[Array, "..."] | None
    # Pairs of positions. A query sees a key only if `low <= high` in each pair.
    limits: list[tuple[Int[Array, "..."], Int[Array, "..."]]]
    # NaN for each key whose value is not finite, and 0 for the others.
    spoiled: Array | None
    dropout: Dropout | None
    # Here only if its parameters can be cut into blocks.
    potential: Potential | None


@eqx.filter_jit
def _attend(
    potential: Potential,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    scale: Array,
    lengths: tuple[Array | None, Array | None],
    window: tuple[Any, Any],
    dropout: Dropout | None,
    return_weights: bool,
) -> tuple[Any, dict[Any, Array]]:
    """Return the result, and whether each requirement held, by its message."""
    dtype = jnp.result_type(query, key, value)
    wide = _widened(dtype)
    *batch, queries, heads, _ = query.shape
    shape = (*batch, heads, queries, key.shape[-3])
    limits, spoiled = _position_limits(shape, window, lengths), None
    if limits or mask is not None or bias is not None:
        value, spoiled = _move_nans_to_scores(value, heads)
    query, key, value = (x.astype(dtype).swapaxes(-3, -2) for x in (query, key, value))
    if (shards := shards_along(query, -3)) > 1 and key.shape[-3] > 1:
        # Each device needs whole groups for its heads.
        copies = shards // math.gcd(shards, key.shape[-3])
        key, value = _repeated(key, copies), _repeated(value, copies)

    potential = potential._prepared(checked_rows(jnp.zeros(shape, wide), {})[0])
    cut = potential if potential._has_one_parameter_per_row else None
    per_score = _PerScore(scale.astype(wide), bias, mask, limits, spoiled, dropout, cut)
    operands = Operands(query, key, value, per_score)

    def attend(operands: Operands) -> Attended:
        weights, holds = _weights(potential, operands)
        return _weighted_values(weights, operands.value), holds

    if return_weights:
        weights, holds = _weights(potential, operands)
        return (_weighted_values(weights, value).swapaxes(-3, -2), weights), holds
    # The axes along which the scores must stay whole, as the potential or the devices differ.
    varies = [] if cut is not None else [n != 1 for n in potential._parameter_shape()]
    if any(varies[-2:]) or shards_along(query, -2) > 1:
        output, holds = attend(operands)
    else:
        left, right = (n if isinstance(n, int) else None for n in window)
        splits_heads = not (any(varies) or any(map(may_be_split, jax.tree.leaves(operands))))
        output, holds = with_block_limits(
            functools.partial(plan_blocks, operands, left, right, splits_heads),
            functools.partial(in_blocks, attend, operands),
        )
    return output.swapaxes(-3, -2), holds


def _weights(potential: Potential, operands: Operands) -> tuple[Array, dict[Any, Array]]:
    """Return a block's weights, and whether each requirement held, by its message."""
    query, key, _, (scale, bias, mask, limits, spoiled, dropout, cut) = operands
    if spoiled is None:
        scores = _products(query, key, scale)
    else:
        scores = _maskable_products(query, key, scale) + spoiled.astype(scale.dtype)
    allowed = [low <= high for low, high in limits] + ([] if mask is None else [mask])
    if bias is not None:
        bias = as_float(bias)
        scores += bias.astype(scores.dtype)
        allowed.append(~(bias <= jnp.finfo(bias.dtype).min))
    if allowed:
        scores = _masked(scores, functools.reduce(operator.and_, allowed))

    potential = potential if cut is None else cut
    weights, requirements = evaluate(probabilities, potential, scores, {}, reduces=False)
    holds = {}
    for flag, message in requirements:
        holds[message] = flag & holds.get(message, True)
    return (weights if dropout is None else dropout(weights)).astype(query.dtype), holds


def _products(query: Array, key: Array, scale: Array) -> Array:
    """The scaled products of the queries and the keys, in the dtype of `scale`."""
    # Scaling the queries saves a pass over the scores, but would round them in half precision.
    early = query.dtype == scale.dtype and scale.shape[-1:] in ((), (1,))
    grouped = _grouped(query * scale if early else query, key.shape[-3])
    products = jnp.einsum(
        "...gntw,...gsw->...gnts", grouped, key, preferred_element_type=scale.dtype
    )
    return _ungrouped(products) if early else _ungrouped(products) * scale


_maskable_products = eqx.filter_custom_jvp(_products)


@_maskable_products.def_jvp
def _maskable_products_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Differentiate at finite vectors: a masked score's cotangent is 0, and 0 times NaN is NaN."""
    query, key, scale = primals
    _, tangent = eqx.filter_jvp(_products, (_finite(query), _finite(key), scale), tangents)
    return _maskable_products(*primals), tangent


@jax.custom_jvp
def _masked(scores: Array, allowed: Array) -> Array:
    return jnp.where(allowed, scores, -jnp.inf)


# The normaliser's rule ignores the tangent of a masked score, so this saves a pass.
_masked.defjvp(lambda primals, tangents: (_masked(*primals), tangents[0]))


def _weighted_values(weights: Array, value: Array) -> Array:
    grouped = _grouped(weights, value.shape[-3])
    return _ungrouped(jnp.einsum("...gnts,...gsw->...gntw", grouped, value))


def _position_limits(
    shape: tuple[int, ...], window: tuple[Any, Any], lengths: tuple[Array | None, Array | None]
) -> list[tuple[Array, Array]]:
    """Return the window and the lengths as pairs `(low, high)`, in memory linear in the length."""
    t = with_rank(jnp.arange(shape[-2])[:, None], len(shape))
    s = with_rank(jnp.arange(shape[-1]), len(shape))
    (left, right), limits = window, []
    if left is not None:
        limits.append((t - left, s))
    if right is not None:
        limits.append((s - right, t))
    for position, length in zip((t, s), lengths, strict=True):
        if length is not None:
            length = length.reshape(*length.shape, *[1] * (len(shape) - length.ndim))
            limits.append((position + 1, length.astype(position.dtype)))
    return limits


def _move_nans_to_scores(value: Array, heads: int) -> tuple[Array, Array]:
    """Return finite values, and a term for the scores that is NaN where a value was not finite.

    A weight of 0 times NaN is NaN, but a masked score is replaced. So only a query that sees such
    a value gets NaN.
    """
    nans = jax.lax.stop_gradient(value - value).sum(-1, keepdims=True).swapaxes(-3, -2)
    return _finite(value), _repeated(fusion_barrier(nans), heads // value.shape[-2]).mT


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _widened(dtype: Any) -> Any:
    """The dtype of the scores."""
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def _grouped(x: Array, groups: int) -> Array:
    """Split the heads into `(groups, heads in a group)`."""
    *batch, heads, tokens, last = x.shape
    return x.reshape(*batch, groups, heads // groups, tokens, last)


def _ungrouped(x: Array) -> Array:
    *batch, groups, members, tokens, last = x.shape
    return x.reshape(*batch, groups * members, tokens, last)


def _repeated(x: Array, times: int) -> Array:
    """`jnp.repeat` along the groups, which refuses them when they are sharded."""
    *batch, groups, tokens, last = x.shape
    return _ungrouped(jnp.broadcast_to(x[..., None, :, :], (*batch, groups, times, tokens, last)))
