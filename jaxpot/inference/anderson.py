"""Anderson acceleration of a fixed-point iteration."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot.regions.operators import Slots

MEMORY = 6


class History(NamedTuple):
    """The last few iterates, and the residuals that they came from, in a ring."""

    iterates: tuple[Float[Array, "memory ..."], ...]
    residuals: tuple[Float[Array, "memory ..."], ...]
    stored: Int[Array, ""]


def empty_history(like: Slots) -> History:
    ring = tuple(jnp.zeros((MEMORY, *part.shape), part.dtype) for part in like)
    return History(ring, ring, jnp.zeros((), jnp.int32))


def extrapolate(history: History, iterate: Slots, residual: Slots) -> tuple[Slots, History]:
    """The affine mix of this iterate and the stored ones whose residuals mix to the least norm."""
    if not iterate:
        return iterate, history
    differences = [
        (ring - new).reshape(MEMORY, -1)
        for ring, new in zip(history.residuals, residual, strict=True)
    ]
    highest = lax.Precision.HIGHEST
    gram = sum(jnp.matmul(rows, rows.T, precision=highest) for rows in differences)
    pull = sum(
        jnp.matmul(rows, new.ravel(), precision=highest)
        for rows, new in zip(differences, residual, strict=True)
    )
    norms = jnp.sqrt(jnp.diagonal(gram))
    scale = jnp.where((jnp.arange(MEMORY) < history.stored) & (norms > 0), 1 / norms, 0)
    ridge = 16 * jnp.finfo(norms.dtype).eps * jnp.eye(MEMORY, dtype=norms.dtype)
    weights = scale * jnp.linalg.solve(scale[:, None] * gram * scale + ridge, -scale * pull)
    weights = jnp.where(jnp.isfinite(weights).all(), weights, 0)
    mixed = tuple(
        new + sum(weight * (old - new) for weight, old in zip(weights, ring, strict=True))
        for ring, new in zip(history.iterates, iterate, strict=True)
    )

    def store(rings: tuple[Array, ...], parts: Slots) -> tuple[Array, ...]:
        place = history.stored % MEMORY
        return tuple(ring.at[place].set(part) for ring, part in zip(rings, parts, strict=True))

    rings = store(history.iterates, iterate), store(history.residuals, residual)
    return mixed, History(*rings, history.stored + 1)
