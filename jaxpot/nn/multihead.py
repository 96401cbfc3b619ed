"""Multi-head attention as an equinox layer."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxpot._module import Module
from jaxpot.checks import check_type, count
from jaxpot.nn.dot_product import attention
from jaxpot.simplex import Exponential, Potential


@final
class MultiheadAttention(Module):
    """`eqx.nn.MultiheadAttention` with any potential, and with grouped keys and values.

    It takes the same arguments, and from the same key it draws the same projections. Like any
    equinox layer it takes one example; use `jax.vmap` for a batch.

    Args:
        num_heads: the number of heads.
        query_size: the width of the queries, and the default of the next three sizes.
        key_size: the width of the keys.
        value_size: the width of the values.
        output_size: the width of the result.
        qk_size: the width of one head's queries and keys, by default `query_size // num_heads`.
        vo_size: the width of one head's values, with the same default.
        dropout_p: the chance that an attention weight is set to zero.
        inference: whether dropout is off. `eqx.nn.inference_mode` sets it too.
        dtype: that of the projections.
        potential: `Exponential()` by default. Its arrays are parameters of the layer. One alpha
            per head has the shape `(num_heads, 1, 1)`.
        num_kv_heads: the number of heads of keys and values, which divides `num_heads`.
        key: a random key for the projections.

    >>> learned = jp.LearnedTsallis(jnp.full((4, 1, 1), 1.5))
    >>> layer = jp.nn.MultiheadAttention(4, 8, potential=learned, key=jax.random.key(0))
    >>> x = jnp.ones((5, 8))
    >>> layer(x, x, x, is_causal=True).shape
    (5, 8)
    """

    query_proj: eqx.nn.Linear
    key_proj: eqx.nn.Linear
    value_proj: eqx.nn.Linear
    output_proj: eqx.nn.Linear
    potential: Potential
    inference: bool
    dropout_p: float = eqx.field(static=True)
    num_heads: int = eqx.field(static=True)
    num_kv_heads: int = eqx.field(static=True)

    def __init__(
        self,
        num_heads: int,
        query_size: int,
        key_size: int | None = None,
        value_size: int | None = None,
        output_size: int | None = None,
        qk_size: int | None = None,
        vo_size: int | None = None,
        use_query_bias: bool = False,
        use_key_bias: bool = False,
        use_value_bias: bool = False,
        use_output_bias: bool = False,
        dropout_p: float = 0.0,
        inference: bool = False,
        dtype: Any = None,
        *,
        potential: Potential | None = None,
        num_kv_heads: int | None = None,
        key: PRNGKeyArray,
    ) -> None:
        def size(value: int | None, name: str, default: int) -> int:
            return count(default if value is None else value, f"`{name}`")

        heads, query_size = count(num_heads, "`num_heads`"), count(query_size, "`query_size`")
        groups = size(num_kv_heads, "num_kv_heads", heads)
        if heads % groups:
            raise ValueError(f"`num_kv_heads` must divide `num_heads`, got {groups} and {heads}.")
        if not 0 <= dropout_p < 1:
            raise ValueError(f"`dropout_p` must be at least 0 and below 1, got {dropout_p}.")
        self.potential = Exponential() if potential is None else potential
        check_type(self.potential, Potential, "a potential, such as `jp.Tsallis(1.5)`")
        qk_size = size(qk_size, "qk_size", query_size // heads)
        vo_size = size(vo_size, "vo_size", query_size // heads)
        projections = (
            (query_size, heads * qk_size, use_query_bias),
            (size(key_size, "key_size", query_size), groups * qk_size, use_key_bias),
            (size(value_size, "value_size", query_size), groups * vo_size, use_value_bias),
            (heads * vo_size, size(output_size, "output_size", query_size), use_output_bias),
        )
        self.query_proj, self.key_proj, self.value_proj, self.output_proj = (
            eqx.nn.Linear(*arguments, dtype=dtype, key=subkey)
            for arguments, subkey in zip(projections, jax.random.split(key, 4), strict=True)
        )
        self.inference, self.dropout_p = inference, float(dropout_p)
        self.num_heads, self.num_kv_heads = heads, groups

    def __call__(
        self,
        query: Float[Array, "queries query_size"],
        key_: Float[Array, "keys key_size"],
        value: Float[Array, "keys value_size"],
        mask: Bool[ArrayLike, "*#heads queries keys"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
        inference: bool | None = None,
        process_heads: Callable[[Array, Array, Array], tuple[Array, Array, Array]] | None = None,
        return_weights: bool = False,
        **options: Any,
    ) -> Any:
        """The output, of shape `(queries, output_size)`.

        Args:
            query: the inputs from which the queries are projected.
            key_: likewise for the keys.
            value: likewise for the values.
            mask: true where attention is allowed, for all heads or for each.
            key: a random key, needed for dropout.
            inference: whether dropout is off, in place of the layer's own setting.
            process_heads: a function of the projected queries, keys and values, each of shape
                `(tokens, heads, width)`, that returns new ones. Use it for rotary embeddings, or
                to put cached keys and values in front.
            return_weights: whether to return the weights too, of shape `(heads, queries, keys)`.
            options: those of `jp.nn.attention`, such as `is_causal` and `bias`.
        """
        heads = (
            _project("query", self.query_proj, query, self.num_heads),
            _project("key_", self.key_proj, key_, self.num_kv_heads),
            _project("value", self.value_proj, value, self.num_kv_heads),
        )
        inference = self.inference if inference is None else inference
        rate = self.dropout_p if self.dropout_p and not inference else 0.0
        if rate and key is None:
            raise ValueError("Dropout needs a `key`. Pass one, or `inference=True`.")
        result = attention(
            *(heads if process_heads is None else process_heads(*heads)),
            mask=mask,
            potential=self.potential,
            dropout_rate=rate,
            dropout_key=key,
            return_weights=return_weights,
            **options,
        )
        attended, weights = result if return_weights else (result, None)
        output = jax.vmap(self.output_proj)(jax.lax.collapse(attended, 1))
        return (output, weights) if return_weights else output


def _project(name: str, linear: eqx.nn.Linear, x: Array, heads: int) -> Array:
    if x.ndim != 2 or x.shape[1] != linear.in_features:
        raise ValueError(
            f"`{name}` must have the shape (tokens, {linear.in_features}), got {x.shape}. "
            "Use `jax.vmap` for a batch."
        )
    projected = jax.vmap(linear)(x)
    return projected.reshape(x.shape[0], heads, projected.shape[1] // heads)
