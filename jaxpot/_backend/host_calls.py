"""Calling NumPy from a JAX program, in any precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array


def call_on_host(function: Callable[..., Any], result: Any, *operands: Array) -> Any:
    """Call a NumPy function whose result has the shape and type of `result`, or a tree of them."""
    if not any(isinstance(operand, Tracer) for operand in operands):
        answer = function(*map(np.asarray, operands))
        return jax.tree.map(lambda like, x: jnp.asarray(x.astype(like.dtype)), result, answer)

    # A local `jax.enable_x64` does not reach the thread of a callback, where float64 would be
    # rounded to float32. So every array travels as 32-bit words.
    def in_words(like: Any) -> jax.ShapeDtypeStruct:
        words = (2,) if like.dtype.itemsize == 8 else ()
        return jax.ShapeDtypeStruct((*like.shape, *words), np.uint32)

    def packed(like: Any, array: np.ndarray) -> np.ndarray:
        return array.astype(like.dtype).ravel().view(np.uint32).reshape(in_words(like).shape)

    types = [(operand.dtype, operand.shape) for operand in operands]

    def on_words(*arrays: Array) -> Any:
        pairs = zip(arrays, types, strict=True)
        answer = function(*(np.ravel(np.asarray(a)).view(t).reshape(s) for a, (t, s) in pairs))
        return jax.tree.map(packed, result, answer)

    arrays = [jax.lax.bitcast_convert_type(operand, np.uint32) for operand in operands]
    shapes = jax.tree.map(in_words, result)
    answer = jax.pure_callback(on_words, shapes, *arrays, vmap_method="sequential")
    return jax.tree.map(lambda like, x: jax.lax.bitcast_convert_type(x, like.dtype), result, answer)
