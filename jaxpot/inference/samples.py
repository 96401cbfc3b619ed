"""Data for a likelihood: a state of each variable, or a negative number if it is hidden."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import is_traced, require
from jaxpot.regions.structure import Structure

T = TypeVar("T")
Rows = Int[Array, "sample variable"]


class Samples(NamedTuple):
    """Checked data, with -1 for a hidden variable. A row that is not `in_range` holds zeros.

    Attributes:
        hidden: whether any variable is, or None if that is not known until the program runs.
    """

    rows: Rows
    in_range: Bool[Array, "*sample"]
    hidden: bool | None

    def shaped(self, values: Float[Array, " sample"]) -> Float[Array, "*sample"]:
        return require(values.reshape(self.in_range.shape), self.in_range, "data is out of range")


def checked_samples(structure: Structure, data: Any, hidden: bool | None, throw: bool) -> Samples:
    xp = jnp if is_traced(data) else np
    data = xp.asarray(data)
    if data.shape[-1:] != (structure.variables,) or data.dtype.kind not in "iu":
        raise ValueError(
            f"data must be ints of shape (..., {structure.variables}),"
            f" not {data.dtype} {data.shape}"
        )
    if hidden is None and not is_traced(data):
        hidden = bool((data < 0).any())
    may_hide = hidden is not False
    highest = np.minimum(structure.states - 1, np.iinfo(data.dtype).max).astype(data.dtype)
    in_range = (((data >= 0) | may_hide) & (data <= highest[(None,) * (data.ndim - 1)])).all(
        axis=-1
    )
    message = "data holds a state that its variable does not have; states count from 0"
    message += ", and -1 is hidden" if may_hide else ", and hidden=False allows no -1"
    in_range = require(in_range, in_range, message, throw=throw)
    rows = xp.where(in_range[..., None], xp.where(data < 0, -1, data.astype(np.int32)), 0)
    return Samples(jnp.asarray(rows, jnp.int32).reshape(-1, structure.variables), in_range, hidden)


def by_hiding(
    hidden: bool | None, rows: Rows, if_hidden: Callable[[], T], if_whole: Callable[[], T]
) -> T:
    """Only one of the two runs, under `jit` and `vmap` too."""
    if hidden is None:
        return cond_on_any(rows < 0, if_hidden, if_whole)
    return if_hidden() if hidden else if_whole()
