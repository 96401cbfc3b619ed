"""The target of a loss: labels or distributions, and their smoothing."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import min_dim
from jaxtyping import Array, ArrayLike

from jaxpot._errors import Requirement
from jaxpot.simplex.arguments import as_array, as_float, broadcasts, per_row, with_rank
from jaxpot.simplex.rows import Entries, PerRow, Rows


class Target(NamedTuple):
    """Integer labels, with the axis of the classes kept at length 1, or distributions."""

    values: Array
    # The share of the target that is spread evenly over the unmasked entries.
    smoothing: PerRow | None = None

    @property
    def is_labels(self) -> bool:
        return jnp.issubdtype(self.values.dtype, jnp.integer)

    def levels(self, rows: Rows) -> tuple[PerRow, PerRow]:
        """The weight of a label, and that of each other unmasked entry."""
        mass = jnp.asarray(rows.mass, rows.y.dtype)
        if self.smoothing is None:
            return mass, jnp.zeros((), mass.dtype)
        count = lax.stop_gradient(rows.sum(rows.unmasked().astype(mass.dtype)))
        other = mass * self.smoothing / jnp.maximum(count, 1)
        return mass * (1 - self.smoothing) + other, other

    def distribution(self, rows: Rows) -> Entries:
        label, other = self.levels(rows)
        if self.smoothing is not None:
            other = jnp.where(rows.unmasked(), other, 0)
        if self.is_labels:
            return jnp.where(rows.positions() == self.values, label, other)
        q = self.values.astype(rows.y.dtype)
        return q if self.smoothing is None else (1 - self.smoothing) * q + other


def checked_target(
    values: ArrayLike, smoothing: ArrayLike, rows: Rows
) -> tuple[Target, list[Requirement]]:
    """Return the target, and what its values must satisfy."""
    values, requirements = _checked_values(values, rows)
    if isinstance(smoothing, int | float) and smoothing == 0:
        return Target(values), requirements
    share = per_row("label_smoothing", as_array(smoothing, rows.y.dtype), rows.y.shape, rows.axis)
    requirements.append(((share >= 0) & (share <= 1), "`label_smoothing` must be from 0 to 1."))
    return Target(values, share), requirements


def _checked_values(target: ArrayLike, rows: Rows) -> tuple[Array, list[Requirement]]:
    """Return labels as integers with the axis of the classes kept, or distributions as floats."""
    target = as_array(target)
    shape, axis = rows.y.shape, rows.axis
    batch, classes = shape[:axis] + shape[axis + 1 :], shape[axis]
    if jnp.issubdtype(target.dtype, jnp.integer) and target.shape in (batch, ()):
        if target.ndim:
            target = target.reshape(*batch[:axis], 1, *batch[axis:])
        # A narrow integer type may be unable to hold the number of classes.
        known = target <= min_dim(rows.length - 1, min(np.iinfo(target.dtype).max, 2**31 - 1))
        message = f"A label is past the last of the {rows.length} classes."
        return target.astype(np.int32), [(known, message)]
    along = axis - len(shape)
    shared = jnp.issubdtype(target.dtype, jnp.floating) and target.ndim == 1 and along == -1
    if shared and target.shape == batch:
        raise ValueError(
            f"A float target of shape {batch} may be labels or one distribution for every row. "
            f"Give labels an integer dtype, or give the distribution the shape {(1, classes)}."
        )
    fits = broadcasts(target.shape, shape) and (target.ndim == len(shape) or shared)
    if not (fits and target.shape[along] == classes):
        raise ValueError(
            f"For scores of shape {shape}, the target must be integer labels of shape {batch} or "
            f"distributions of shape {shape}; got {target.dtype} of shape {target.shape}."
        )
    return with_rank(as_float(target), len(shape)), []
