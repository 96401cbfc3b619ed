"""Dot-product attention with any potential in place of softmax."""

import functools
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpot._errors import Requirement, require_all
from jaxpot.simplex import Exponential, Potential
from jaxpot.simplex.arguments import as_float, broadcasts, with_rank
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

    A query with no key to attend to gets zeros.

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
        return_weights: whether to return the weights too, after dropout, shaped like the scores.

    Returns:
        An array of shape `(*batch, queries, heads, out)`.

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
    window = local_window_size
    left, right = window if isinstance(window, tuple | list) else (window, window)
    if is_causal:
        right = 0 if right is None else min(right, 0)
    scale = jnp.asarray(1 / math.sqrt(width) if scale is None else scale)
    potential = Exponential() if potential is None else potential
    kept = None
    if dropout_rate:
        if dropout_key is None:
            raise ValueError("A positive `dropout_rate` needs a `dropout_key`.")
        draws = shape[-2:] if broadcast_dropout else shape
        kept = jax.random.bernoulli(dropout_key, 1 - dropout_rate, draws)
        kept = with_rank(jnp.where(kept, 1 / max(1 - dropout_rate, 1e-9), 0), len(shape))
    result, requirements = _attend(
        potential, query, key, value, bias, mask, scale, lengths, left, right, kept
    )
    require_all(None, requirements)
    return result if return_weights else result[0]


def _fitted(name: str, array: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if array is None:
        return None
    array = jnp.asarray(array)
    if not broadcasts(array.shape, shape):
        raise ValueError(f"`{name}` of shape {array.shape} does not broadcast to {shape}.")
    return with_rank(array, len(shape))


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
    left: int | None,
    right: int | None,
    kept: Array | None,
) -> tuple[tuple[Array, Array], list[Requirement]]:
    *batch, queries, heads, _ = query.shape
    keys, groups = key.shape[-3:-1]
    dtype = jnp.result_type(query, key, value)
    with jax.numpy_dtype_promotion("standard"):
        wide = jnp.promote_types(dtype, jnp.float32)
    key, value = (_repeated(x, heads // groups) for x in (key, value))
    scores = jnp.einsum("...thw,...shw->...hts", query, key, preferred_element_type=wide)
    scores *= with_rank(scale.astype(wide), scores.ndim)

    allowed = [] if mask is None else [mask]
    if bias is not None:
        bias = as_float(bias)
        scores += jnp.where(bias <= jnp.finfo(bias.dtype).min, -jnp.inf, bias.astype(wide))
    t = with_rank(jnp.arange(queries)[:, None], scores.ndim)
    s = with_rank(jnp.arange(keys), scores.ndim)
    if left is not None:
        allowed.append(s >= t - left)
    if right is not None:
        allowed.append(s <= t + right)
    for position, length in zip((t, s), lengths, strict=True):
        if length is not None:
            length = length.reshape(*length.shape, *[1] * (scores.ndim - length.ndim))
            allowed.append(position < length.astype(position.dtype))
    where = functools.reduce(operator.and_, allowed) if allowed else None

    weights, requirements = evaluate(
        probabilities, potential, scores, {"where": where}, reduces=False
    )
    weights = (weights if kept is None else weights * kept).astype(dtype)
    return (jnp.einsum("...hts,...shw->...thw", weights, value), weights), requirements


def _repeated(x: Array, times: int) -> Array:
    """`jnp.repeat` along the groups, which refuses them when they are sharded."""
    *batch, groups, width = x.shape
    copies = jnp.broadcast_to(x[..., None, :], (*batch, groups, times, width))
    return copies.reshape(*batch, groups * times, width)
