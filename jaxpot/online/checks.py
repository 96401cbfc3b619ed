"""Numbers from the user, whether or not they are being traced."""

from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpot.checks import is_traced


def floats(value: Any) -> Array:
    """As an array of the default float type. Concrete values stay so, to be checked at once."""
    stays = is_traced(value) or (isinstance(value, jax.Array) and not value.is_fully_replicated)
    library: Any = jnp if stays else np
    return library.asarray(value, jnp.result_type(float))


def count(value: Any, name: str, most: int = 2**31 - 1) -> int:
    """A size given by the user, who may write it as 1e6."""
    number: Any = value if isinstance(value, Real) else None
    if isinstance(value, jax.Array | np.ndarray) and not is_traced(value) and value.ndim == 0:
        number = value.item() if jnp.issubdtype(value.dtype, jnp.number) else None
    if number is None or not (1 <= number <= most and number == int(number)):
        raise ValueError(f"`{name}` must be a whole number from 1 to {most}, not {value!r}.")
    return int(number)
