"""Keep the k largest scores of each row, and normalise those."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxpot._backend.largest import largest_indices
from jaxpot._backend.short_axes import is_short
from jaxpot.checks import count
from jaxpot.simplex.arguments import Options, as_float, checked_rows
from jaxpot.simplex.rows import Rows


def top_k(potential: Any, y: ArrayLike, k: int, options: Options) -> tuple[Array, Array]:
    if options.get("prior") is not None:
        raise ValueError("`top_k` ranks by score, so it takes no `prior`. Bias the scores.")
    if options.get("axis_name"):
        raise ValueError("`top_k` takes no `axis_name`. Give each device whole rows.")
    y = as_float(y)
    # The values of the options are checked below, against the entries that are kept.
    rows, _ = checked_rows(y, options)
    k = count(k, "`k`", rows.length) if isinstance(rows.length, int) else count(k, "`k`")
    parameter_shape = potential._prepared(rows)._parameter_shape()
    # A short axis is reduced faster if it is first. Parameters with axes tie it to its place.
    axis = 0 if is_short(k) and parameter_shape == () else rows.axis
    scores, indices = _largest(rows, k, axis)
    if rows.runs_along(parameter_shape):
        return _weights_in_place(potential, y, indices, rows.axis, options), indices

    def of_kept(option: Any) -> Any:
        if option is None or option.ndim == 0:
            return option
        if option.shape[rows.axis] > 1:
            option = jnp.take_along_axis(option, jnp.maximum(indices, 0), rows.axis)
        return (np if isinstance(option, np.ndarray) else jnp).moveaxis(option, rows.axis, axis)

    total, floor, cap = map(of_kept, (rows.total, rows.floor, rows.cap))
    weights = potential.probabilities(scores, axis=axis, total=total, floor=floor, cap=cap)
    return jnp.moveaxis(weights, axis, rows.axis).astype(y.dtype), indices


def _weights_in_place(
    potential: Any, y: Array, indices: Array, axis: int, options: Options
) -> Array:
    """Normalise the kept scores where they stand, for a potential that differs between entries."""
    # The index -1 does no harm: it comes only in a row that keeps every unmasked entry.
    kept = jnp.put_along_axis(jnp.zeros_like(y, bool), indices, True, axis, inplace=False)
    p = potential.probabilities(jnp.where(kept, y, -jnp.inf), **options)
    return jnp.where(indices < 0, 0, jnp.take_along_axis(p, indices, axis))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _largest(rows: Rows, k: int, axis: int) -> tuple[Array, Array]:
    """The k largest scores, moved to `axis`, and their indices. -inf and -1 fill a short row."""
    scores = rows.masked_scores()
    # A NaN is kept, so that it spoils its row. The two zeros are a tie.
    keys = jnp.where(jnp.isnan(scores), jnp.inf, jnp.where(scores == 0, 0, scores))
    indices = largest_indices(lax.stop_gradient(keys), k, rows.axis)
    kept = jnp.take_along_axis(scores, jnp.maximum(indices, 0), rows.axis)
    return jnp.moveaxis(jnp.where(indices < 0, -jnp.inf, kept), rows.axis, axis), indices
