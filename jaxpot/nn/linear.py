"""The loss of a linear layer: its arguments, and the choice between every class and a few."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.shards import may_be_split, with_automatic_axes
from jaxpot._backend.tuning import by_platform
from jaxpot._errors import is_traced, require_all
from jaxpot.checks import check_type
from jaxpot.nn.output_layer import OutputLayer
from jaxpot.nn.shortlist import shortlist_length, shortlisted_losses
from jaxpot.simplex import Potential
from jaxpot.simplex.arguments import as_array, as_float, widened
from jaxpot.simplex.targets import as_labels, as_smoothing, label_range, smoothing_range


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

    Both passes make the scores of one block of rows at a time. On a CPU, the backward pass of a
    sparse Tsallis potential reads only the classes that have a gradient, in each row that has few.

    Args:
        potential: any potential whose parameters are the same for every row.
        inputs: of shape `(*batch, width)`.
        weights: of shape `(classes, width)`, like a table of embeddings.
        labels: integers of shape `(*batch,)`. A negative label is ignored.
        bias: of shape `(classes,)`. A bias of -inf masks its class.
        label_smoothing: one number from 0 to 1; see `Potential.loss`.

    Returns:
        One loss for each row, of shape `(*batch,)`, in float32 at least.

    >>> inputs, weights = jnp.array([[1.0, 0.5], [1.0, 0.5]]), jnp.eye(2)
    >>> print(jp.nn.linear_loss(jp.Tsallis(2.0), inputs, weights, jnp.array([0, -1])))
    [0.0625 0.    ]
    """
    inputs, weights, labels = as_float(inputs), as_float(weights), as_array(labels)
    bias = None if bias is None else widened(as_float(bias))
    _check_shapes(potential, inputs, weights, labels, bias)
    if np.ndim(label_smoothing) != 0:
        raise ValueError(f"`label_smoothing` has shape {np.shape(label_smoothing)}: give a number.")
    labels, smoothing = as_labels(labels), as_smoothing(label_smoothing, float)
    # This raises for what is known to be bad. In the loop over blocks, the rest becomes NaN.
    require_all(None, label_range(labels, weights.shape[0]) + smoothing_range(smoothing))
    losses = _losses(potential, inputs, weights, labels, bias, smoothing)
    if not is_traced(losses) and (failed := jnp.isnan(losses).ravel()).any():
        # Outside the compiled loop, the potential raises if it was the cause.
        row = jnp.unravel_index(failed.argmax(), losses.shape)
        layer = OutputLayer.of(potential, inputs, weights, bias, smoothing)
        layer.loss(layer.scores(inputs[row][None]), jnp.asarray(labels)[row][None])
    return losses


def _check_shapes(
    potential: Potential, inputs: Array, weights: Array, labels: Array, bias: Array | None
) -> None:
    if weights.ndim != 2 or inputs.shape[-1:] != weights.shape[1:] or weights.shape[0] == 0:
        raise ValueError(
            "Need inputs (*batch, width) and weights (classes, width), with at least one class; "
            f"got {inputs.shape} and {weights.shape}. Transpose a kernel of shape (width, classes)."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer) or labels.shape != inputs.shape[:-1]:
        raise ValueError(
            f"`labels` must be integers of shape {inputs.shape[:-1]}; got {labels.dtype} of shape "
            f"{labels.shape}."
        )
    if bias is not None and bias.shape != weights.shape[:1]:
        raise ValueError(f"`bias` must have shape {weights.shape[:1]}, not {bias.shape}.")
    check_type(potential, Potential, "a potential first, such as `jp.Tsallis(1.5)`")
    shape = potential._parameter_shape()
    per_class = shape[-1:] == weights.shape[:1] and not potential._has_one_parameter_per_row
    if len(shape) > 2 or math.prod(shape[:-1] if per_class else shape) != 1:
        raise ValueError(
            f"The potential's parameters have shape {shape}, but `linear_loss` needs the same "
            "potential for every row. Use `jax.vmap` to give each sequence its own."
        )


@eqx.filter_jit
def _losses(
    potential: Potential,
    inputs: Array,
    weights: Array,
    labels: Array,
    bias: Array | None,
    smoothing: Array | None,
) -> Array:
    def of_rows(layer: OutputLayer, inputs: Array, labels: Array) -> Array:
        batch, count = labels.shape, math.prod(labels.shape)
        labels = labels.reshape(count)
        # Padding may hold anything, and 0 times its NaN would spoil the gradient of the weights.
        inputs = jnp.where(labels[:, None] < 0, 0, inputs.reshape(count, inputs.shape[-1]))
        on_one_device = not (may_be_split(inputs) or may_be_split(layer.weights))
        if not (on_one_device and shortlist_length(layer, count)):
            return layer.losses(inputs, labels).reshape(batch)
        # A GPU multiplies matrices faster than it selects and scatters.
        return by_platform(
            cpu=lambda: shortlisted_losses(layer, inputs, labels),
            plain=lambda: layer.losses(inputs, labels),
        ).reshape(batch)

    arguments = OutputLayer.of(potential, inputs, weights, bias, smoothing), inputs, labels
    spec = jax.P(*jax.typeof(inputs).sharding.spec[:-1])
    return with_automatic_axes(of_rows, varying_like(arguments, arguments), spec)
