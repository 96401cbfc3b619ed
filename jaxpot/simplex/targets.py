"""The target of a loss: labels or distributions, and their smoothing."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxpot._backend.row_passes import depending_on
from jaxpot._errors import Requirement
from jaxpot.simplex.arguments import as_array, as_float, broadcasts, per_row, with_rank
from jaxpot.simplex.rows import Entries, PerRow, Rows

# Keeps a sum of huge scores finite. In `Rows.sums`, its overflow would spoil the count too.
_SUM_SCALE = 2.0**-32


class Target(NamedTuple):
    """Integer labels, with the axis of the classes kept at length 1, or distributions."""

    values: Array
    # The share of the target that is spread evenly over the unmasked entries.
    smoothing: PerRow | None = None

    @property
    def is_labels(self) -> bool:
        return jnp.issubdtype(self.values.dtype, jnp.integer)

    def levels(self, rows: Rows, origin: PerRow) -> tuple[PerRow, PerRow]:
        """The weight of a label, and that of each other unmasked entry."""
        mass = jnp.asarray(rows.mass, rows.y.dtype)
        if self.smoothing is None:
            return mass, jnp.zeros((), mass.dtype)
        count = count_and_sum(rows, origin)[0]
        # An ignored row may hold NaN, and then so does its count.
        other = mass * self.smoothing / jnp.where(count > 0, count, 1)
        return mass * (1 - self.smoothing) + other, other

    def at_labels(self, rows: Rows, entries: Entries) -> PerRow:
        """The entry at the label of each row. It is arbitrary if there is no such class."""
        if rows.shared:  # An index would gather a row that is split.
            return rows.sum(jnp.where(rows.positions() == self.values, entries, 0))
        index = jnp.broadcast_to(self.values, rows.sum(entries).shape)
        return jnp.take_along_axis(entries, index, rows.axis, mode="clip")

    def distribution(self, rows: Rows, origin: PerRow) -> Entries:
        label, other = self.levels(rows, origin)
        if self.smoothing is not None:
            other = jnp.where(rows.unmasked(), other, 0)
        if self.is_labels:
            return jnp.where(rows.positions() == self.values, label, other)
        q = self.values.astype(rows.y.dtype)
        return q if self.smoothing is None else (1 - self.smoothing) * q + other


def count_and_sum(rows: Rows, origin: PerRow) -> tuple[PerRow, PerRow]:
    """The number of unmasked entries and their sum of y - origin, with no derivatives."""

    def terms(y: Entries, origin: PerRow) -> tuple[Entries, Entries]:
        # With no comparison or selection, a CPU streams both sums.
        least = depending_on(origin, jnp.finfo(y.dtype).min)
        y = jnp.maximum(least, y)
        unmasked = jnp.minimum(depending_on(origin, 1), y - least)
        weight = unmasked * _SUM_SCALE
        return unmasked, y * weight - origin * weight

    y, origin = lax.stop_gradient((rows.scores_masked_by_entry(), origin))
    count, total = rows.sums(terms, y, origin)
    return count, total / _SUM_SCALE


def checked_target(
    values: ArrayLike, smoothing: ArrayLike, rows: Rows
) -> tuple[Target, list[Requirement]]:
    """Return the target, and what its values must satisfy."""
    values, requirements = _checked_values(values, rows)
    share = as_smoothing(smoothing, rows.y.dtype)
    if share is not None:
        share = per_row("label_smoothing", share, rows.y.shape, rows.axis)
    return Target(values, share), requirements + smoothing_range(share)


def as_smoothing(share: ArrayLike, dtype: Any) -> Array | None:
    """Convert `label_smoothing`. A Python 0 gives `None`, and costs nothing."""
    return None if isinstance(share, int | float) and share == 0 else as_array(share, dtype)


def smoothing_range(share: Array | None) -> list[Requirement]:
    message = "`label_smoothing` must be from 0 to 1."
    return [] if share is None else [((share >= 0) & (share <= 1), message)]


def as_labels(integers: Array) -> Array:
    """Convert to int32. A label that does not fit stays negative, or past the last class."""
    if not np.can_cast(integers.dtype, np.int32):
        integers = integers.clip(max(np.iinfo(integers.dtype).min, -1), 2**31 - 1)
    return as_array(integers, np.int32)


def label_range(labels: Array, classes: int) -> list[Requirement]:
    return [(labels < classes, f"A label is past the last of the {classes} classes.")]


def _checked_values(target: ArrayLike, rows: Rows) -> tuple[Array, list[Requirement]]:
    """Return labels as integers with the axis of the classes kept, or distributions as floats."""
    target = as_array(target)
    shape, axis = rows.y.shape, rows.axis
    batch, classes = shape[:axis] + shape[axis + 1 :], shape[axis]
    if jnp.issubdtype(target.dtype, jnp.integer) and target.shape in (batch, ()):
        if target.ndim:
            target = target.reshape(*batch[:axis], 1, *batch[axis:])
        labels = as_labels(target)
        return labels, label_range(labels, rows.length)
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
