"""Products of short rows with a vector, in the form that is fast inside a loop."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.first_axis import pairwise
from jaxpot._backend.short_axes import UNROLL
from jaxpot._backend.tuning import by_platform

# How many floats a CPU's widest vector holds.
_LANES = 16


def row_dots(rows: Float[Array, "*rows n"], vector: Float[Array, " n"]) -> Float[Array, "*rows"]:
    """`rows @ vector`, in full precision: a GPU's product of matrices keeps only ten bits."""
    products = rows * jnp.broadcast_to(vector, rows.shape)
    if len(vector) > _LANES * UNROLL:
        return products.sum(-1)
    return by_platform(products, cpu=_sum_in_lanes, plain=lambda x: x.sum(-1))


def _sum_in_lanes(x: Float[Array, "*rows n"]) -> Float[Array, "*rows"]:
    """In a loop that is one kernel, XLA would add up a row one entry at a time."""
    whole = x.shape[-1] - x.shape[-1] % _LANES
    terms = [x[..., i] for i in range(whole, x.shape[-1])]
    if whole:
        blocks = [x[..., i : i + _LANES] for i in range(0, whole, _LANES)]
        lanes = fusion_barrier(pairwise(jnp.add, blocks))
        terms += [lanes[..., i] for i in range(_LANES)]
    return fusion_barrier(pairwise(jnp.add, terms))
