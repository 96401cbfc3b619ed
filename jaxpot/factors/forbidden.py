"""The finite number that stands for an infinite energy in a sweep."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool


def forbidden(dtype: DTypeLike) -> float:
    """Stands for +inf. Its weight is exactly 0, yet sums and differences of it are finite."""
    return float(jnp.finfo(dtype).max) * 2.0**-24


def is_forbidden(energy: Array) -> Bool[Array, "..."]:
    return energy > forbidden(energy.dtype) / 2


def times(beta: Array, energy: Array) -> Array:
    """βE, where an infinite energy stays forbidden at any β, and has no derivative."""
    allowed = energy != jnp.inf
    return jnp.where(allowed, beta * jnp.where(allowed, energy, 0), forbidden(energy.dtype))
