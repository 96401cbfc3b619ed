"""Structured factors as tables, where nothing else will do."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from jaxpot.factors.kinds.factor import Factor, checked_factor, name_of
from jaxpot.regions.graph import RegionGraph, checked_structure

MAX_EXPANDED = 2**26


def expand(graph: RegionGraph, energies: Sequence[ArrayLike | Factor]) -> list[ArrayLike]:
    """The same energies, with tables (factors, *states) in place of every structured factor.

    It is differentiable. A group of more than 2^26 entries is refused.

    >>> jp.factors.expand(jp.RegionGraph([[[0, 1]]], 2), [jp.factors.Parity(True)])[0].tolist()
    [[[inf, 0.0], [0.0, inf]]]
    """
    return all_expanded(graph, energies, "jp.solve and jp.diffuse take it as it is")


def all_expanded(graph: RegionGraph, energies: Sequence[Any], advice: str) -> list[Any]:
    structure = checked_structure(graph)
    structure.check_group_count(energies)
    return [
        expanded(group, number, shape, advice) if isinstance(group, Factor) else group
        for number, (group, shape) in enumerate(zip(energies, structure.table_shapes, strict=True))
    ]


def expanded(factor: Factor, number: int, shape: tuple[int, ...], advice: str) -> Array:
    """The tables of group `number`, or an error that gives their size and then the `advice`."""
    factor = checked_factor(factor, number, shape)
    if math.prod(shape) > MAX_EXPANDED:
        bits = sum(map(math.log2, shape))
        raise ValueError(
            f"{name_of(factor, number)} is too large to expand: {shape[0]} tables on"
            f" {len(shape) - 1} variables have 2^{bits:.0f} entries; the limit is 2^26. {advice}"
        )
    return tables_of(factor, shape, factor._dtype)


@functools.partial(jax.jit, static_argnums=(1, 2))
def tables_of(
    factor: Factor, shape: tuple[int, ...], dtype: DTypeLike
) -> Float[Array, "factor *states"]:
    """NaN if a field is invalid."""
    count, states = shape[0], shape[1:]
    if not count:
        return jnp.zeros(shape, dtype)
    arranged = factor._as_type(dtype)._arranged(count, states)

    def energies(entry: Array) -> Array:
        state = jnp.stack(jnp.unravel_index(entry, states)).astype(jnp.int32)
        return arranged._energy(jnp.broadcast_to(state[:, None], (len(states), count)), states)

    tables = jax.vmap(energies, out_axes=1)(lax.iota(jnp.int32, math.prod(states)))
    return jnp.where(arranged._is_valid(), tables.astype(dtype), jnp.nan).reshape(shape)


@jax.jit
def from_marginals(factor: Factor, marginals: Float[Array, "factor *states"]) -> Factor:
    """The mean derivative of the energy in each float field, which is that of the free energy."""

    def mean_energy(factor: Factor) -> Array:
        tables = tables_of(factor, marginals.shape, marginals.dtype)
        return jnp.sum(marginals * jnp.where(tables == jnp.inf, 0, tables))

    return eqx.combine(eqx.filter_grad(mean_energy)(factor), factor)
