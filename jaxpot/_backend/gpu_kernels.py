"""Tell a GPU's compiler where its kernels should begin and end."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpot._backend.barriers import opaque
from jaxpot._backend.short_axes import UNROLL
from jaxpot._backend.tuning import is_tuned

T = TypeVar("T")

# The name by which `scan_small_arrays` knows a call of `in_row_kernel` on a short axis.
ROW_CALL = "on_short_row"


def end_kernel(tree: T) -> T:
    """Store `tree`. Later kernels would otherwise read its inputs, and a kernel takes only 96."""
    return opaque(tree) if is_tuned() else tree


def in_row_kernel(function: Callable[[Array], T], x: Array) -> T:
    """`function(x)`, for a chain of reductions over axis 0, in one kernel.

    On a long axis, XLA starts such a kernel only where an array meets its own reduction, as in a
    softmax. It then takes in the operations that follow.
    """

    def on_short_row(x: Array) -> T:
        return function(x)

    if not is_tuned():
        return function(x)
    if len(x) <= UNROLL:
        return jax.jit(on_short_row)(x)
    return end_kernel(function(jnp.minimum(x, x.max(0, keepdims=True))))
