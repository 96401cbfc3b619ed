"""A maximum along any axes that a CPU finds with one instruction for each entry."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpot._backend.tuning import is_tuned


def constant_max(x: Array, axes: tuple[int, ...], least: float = -np.inf) -> Array:
    """The maximum of `x` and `least`, with no derivative. It may pass over a NaN."""
    x, start = lax.stop_gradient(x), np.asarray(least, x.dtype)
    if not is_tuned():
        return jnp.max(x, axes, initial=start)
    # `lax.max` spends several instructions on passing NaN along.
    return lax.reduce(x, start, lambda a, b: lax.select(lax.gt(a, b), a, b), axes)
