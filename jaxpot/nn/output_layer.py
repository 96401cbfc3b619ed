"""A linear layer with its loss, computed for one block of rows at a time."""

from collections.abc import Callable
from typing import Any, Self, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim
from jaxtyping import Array, Float, Int

from jaxpot._backend.shards import may_be_split
from jaxpot.simplex import Potential

Inputs = Float[Array, "rows width"]
Labels = Int[Array, " rows"]
Losses = Float[Array, " rows"]
T = TypeVar("T")

# So few scores are not worth a loop.
_SMALL_BLOCK = 2**20


@final
class OutputLayer(eqx.Module):
    """What every row shares. The arrays are in float32 at least, since gradients add up in them."""

    potential: Potential
    weights: Float[Array, "classes width"]
    bias: Float[Array, " classes"] | None
    smoothing: Float[Array, ""] | None
    # The dtype in which inputs and weights are multiplied, which may be narrower.
    factor_dtype: Any = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        potential: Potential,
        inputs: Array,
        weights: Array,
        bias: Array | None,
        smoothing: Array | None,
    ) -> Self:
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(inputs, weights)
            wide = jnp.promote_types(dtype, jnp.float32)
        arrays = weights, bias, smoothing
        weights, bias, smoothing = jax.tree.map(lambda x: jnp.asarray(x, wide), arrays)
        potential = jax.tree.map(
            lambda x: x.astype(wide) if eqx.is_inexact_array(x) else x, potential
        )
        return cls(potential, weights, bias, smoothing, dtype)

    def scores(self, inputs: Inputs) -> Float[Array, "rows classes"]:
        factors = (x.astype(self.factor_dtype) for x in (inputs, self.weights))
        scores = jnp.einsum("rw,cw->rc", *factors, preferred_element_type=self.weights.dtype)
        return scores if self.bias is None else scores + self.bias[None]

    def loss(self, scores: Float[Array, "rows classes"], labels: Labels) -> Losses:
        smoothing = 0.0 if self.smoothing is None else self.smoothing
        return self.potential.loss(scores, labels, label_smoothing=smoothing)

    def losses(self, inputs: Inputs, labels: Labels) -> Losses:
        """The loss of each row, from all its scores, which the backward pass makes again."""

        def of_block(inputs: Inputs, labels: Labels) -> Losses:
            return self.loss(self.scores(inputs), labels)

        return map_blocks(of_block, self.block_size(inputs), inputs, labels)

    def block_size(self, inputs: Inputs) -> int:
        """As many rows as repay a pass over the weights, but at most an eighth of a large batch."""
        (rows, width), classes = inputs.shape, self.weights.shape[0]
        size = max(width, 256) if isinstance(width, int) else 256
        if may_be_split(inputs):
            size *= jax.typeof(inputs).sharding.mesh.size
        if isinstance(rows, int):
            size = min(size, max(-(-rows // 8), 32))
        return max(size, _SMALL_BLOCK // classes) if isinstance(classes, int) else size


def map_blocks(function: Callable[..., T], size: int, inputs: Inputs, integers: Array) -> T:
    """Apply `function` to at most `size` rows at a time, and keep nothing for the backward pass.

    The last rows are padded: the inputs with 0, and the integers with -1.
    """
    rows = inputs.shape[0]
    count = max_dim(-(-rows // size), 1)
    size = -(-rows // count) if isinstance(rows, int) else size
    # If devices share the rows, a block takes every `count`-th, so that each has a part of it.
    strided = may_be_split(inputs)

    def cut(x: Array, fill: int) -> Array:
        x = jnp.pad(x, [(0, count * size - rows)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        if strided:
            return x.reshape(size, count, *x.shape[1:]).swapaxes(0, 1)
        return x.reshape(count, size, *x.shape[1:])

    def join(x: Array) -> Array:
        return (x.swapaxes(0, 1) if strided else x).reshape(count * size, *x.shape[2:])[:rows]

    step = jax.checkpoint(lambda block: function(*block))
    return jax.tree.map(join, lax.map(step, (cut(inputs, 0), cut(integers, -1))))
