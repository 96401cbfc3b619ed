"""The loss of a linear layer, a block of rows at a time."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpot._errors import require_all
from jaxpot.simplex import Potential
from jaxpot.simplex.arguments import as_array, as_float, widened


def linear_loss(
    potential: Potential,
    inputs: Float[ArrayLike, "*batch width"],
    weights: Float[ArrayLike, "classes width"],
    labels: Int[ArrayLike, "*batch"],
    *,
    bias: Float[ArrayLike, " classes"] | None = None,
    label_smoothing: ArrayLike = 0.0,
) -> Float[Array, "*batch"]:
    """`potential.loss(inputs @ weights.T + bias, labels)`, without ever holding all the scores.

    >>> inputs, weights = jnp.array([[1.0, 0.5], [1.0, 0.5]]), jnp.eye(2)
    >>> print(jp.nn.linear_loss(jp.Tsallis(2.0), inputs, weights, jnp.array([0, -1])))
    [0.0625 0.    ]
    """
    inputs, weights, labels = as_float(inputs), as_float(weights), as_array(labels)
    message = f"A label is past the last of the {len(weights)} classes."
    require_all(None, [(labels.astype("int32") < len(weights), message)])
    return _in_blocks(potential, inputs, weights, labels, bias, label_smoothing)


@eqx.filter_jit
def _in_blocks(potential, inputs, weights, labels, bias, smoothing) -> Array:  # noqa: ANN001
    wide = jnp.promote_types(inputs.dtype, inputs.dtype) if inputs.itemsize > 2 else jnp.float32

    @jax.checkpoint
    def block(rows: tuple[Array, Array]) -> Array:
        scores = jnp.einsum("nw,cw->nc", rows[0], weights, preferred_element_type=wide)
        scores = scores if bias is None else scores + widened(as_float(bias))[None]
        return potential.loss(scores, rows[1], label_smoothing=smoothing)

    n, size = math.prod(labels.shape), min(256, max(labels.size, 1))
    x = jnp.pad(inputs.reshape(n, -1), ((0, -n % size), (0, 0)))
    t = jnp.pad(labels.reshape(n).astype("int32"), (0, -n % size), constant_values=-1)
    losses = lax.map(block, (x.reshape(-1, size, x.shape[1]), t.reshape(-1, size)))
    return losses.reshape(-1)[:n].reshape(labels.shape)
