"""Reductions for the body of a long loop, where the cost of a call counts."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpot._backend.tuning import is_at_least, is_tuned

# With fewer multiplications than this, calling a library takes longer than making them.
_WORTH_A_LIBRARY = 2048


def constant_max(x: Array, axes: tuple[int, ...], least: float = -np.inf) -> Array:
    """The maximum of `x` and `least`, with no derivative. It may pass over a NaN."""
    x, start = lax.stop_gradient(x), np.asarray(least, x.dtype)
    if not is_tuned():
        return jnp.max(x, axes, initial=start)
    # `lax.max` spends several instructions on passing NaN along.
    return lax.reduce(x, start, lambda a, b: lax.select(lax.gt(a, b), a, b), axes)


def matrix_product(left: Array, right: Array) -> Array:
    """The product of two matrices, at the highest precision."""
    if is_at_least(left.size * right.shape[1], _WORTH_A_LIBRARY) or not is_tuned():
        return jnp.matmul(left, right, precision="highest")
    terms = left.T[:, :, None] * right[:, None]
    # XLA would hand a plain `sum` to the library too.
    return lax.reduce(terms, np.zeros((), terms.dtype), lambda a, b: lax.add(a, b), (0,))
