"""A batch of rows to normalise, with reductions over them, and its solution."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.row_passes import folded_sums, row_sums
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.shards import may_be_split, split_like
from jaxpot._backend.tuning import by_platform
from jaxpot._errors import require

Entries = Float[Array, "*shape"]
# One number per row, with the normalised axis kept at length 1.
PerRow = Float[Array, "*#shape"]
# What a method on rows returns: its result, and `RowSolution.failed`.
Outcome = tuple[Any, Bool[Array, "*#shape"] | None]
T = TypeVar("T")


class Rows(eqx.Module):
    """Scores (or probabilities) in the working precision, with options that broadcast to them."""

    y: Entries
    where: Bool[Array, "*#shape"] | None
    prior: Float[Array, "*#shape"] | None
    total: PerRow | None
    floor: Float[Array, "*#shape"] | None
    cap: Float[Array, "*#shape"] | None
    axis: int = eqx.field(static=True)
    # The axes of the mesh that split each row, when `y` is one device's part of it.
    axis_names: tuple[Hashable, ...] = eqx.field(static=True, default=())
    # False in the rows for which a traced argument is bad. Their results are NaN.
    valid: Bool[Array, "*#shape"] | None = None

    @property
    def length(self) -> int:
        """The number of entries in a whole row."""
        return self.y.shape[self.axis] * self.parts

    @property
    def parts(self) -> int:
        return math.prod(map(lax.axis_size, self.axis_names))

    @property
    def shared(self) -> bool:
        """Whether other devices may hold some of these rows, or parts of them."""
        return bool(self.axis_names) or may_be_split(self.y)

    @property
    def clips(self) -> bool:
        return self.floor is not None or self.cap is not None

    @property
    def plain(self) -> bool:
        """Whether there is no prior, floor or cap."""
        return not self.clips and self.prior is None

    @property
    def masks_whole_rows(self) -> bool:
        """Whether `where` is one flag for each row, as it is for ignored labels."""
        return self.where is not None and (self.where.ndim == 0 or self.is_per_row(self.where))

    @property
    def weights(self) -> Array | float:
        """The prior, with 1 where it is 0, since those entries are masked."""
        return 1.0 if self.prior is None else jnp.where(self.prior == 0, 1, self.prior)

    @property
    def mass(self) -> Array | float:
        return 1.0 if self.total is None else self.total

    def replace(self, **changes: Any) -> "Rows":
        return dataclasses.replace(self, **changes)

    def positions(self) -> Int[Array, "*shape"]:
        """The index of each entry in its whole row."""
        first = lax.axis_index(self.axis_names) * self.y.shape[self.axis] if self.axis_names else 0
        return split_like(self.y, lax.broadcasted_iota(jnp.int32, self.y.shape, self.axis)) + first

    def unmasked(self) -> Bool[Array, "*shape"]:
        """The entries that are not masked. A NaN score is one of them."""
        unmasked = ~(self.y <= jnp.finfo(self.y.dtype).min)
        unmasked = unmasked if self.where is None else unmasked & self.where
        return unmasked if self.prior is None else unmasked & (self.prior != 0)

    def count_unmasked(self) -> PerRow:
        def ones(y: Entries, where: Array | None, prior: Array | None) -> list[Entries]:
            return [self.replace(y=y, where=where, prior=prior).unmasked().astype(y.dtype)]

        def plain(*arrays: Any) -> PerRow:
            return self.sum(*ones(*arrays))

        def folded(*arrays: Any) -> PerRow:
            return folded_sums(ones, *arrays, axis=self.axis)[0]

        arrays = self.y, self.where, self.prior
        return plain(*arrays) if self.shared else by_platform(*arrays, cpu=folded, plain=plain)

    def masked_scores(self) -> Entries:
        return jnp.where(self.unmasked(), self.y, -jnp.inf)

    def scores_masked_by_entry(self) -> Entries:
        """Scores that are at most the dtype's minimum where masked, but for `masks_whole_rows`."""
        by_entry = self.prior is not None or not (self.where is None or self.masks_whole_rows)
        return self.masked_scores() if by_entry else self.y

    def limits(self) -> tuple[Entries, Entries]:
        """The floor and the cap of every entry, which are both 0 if it is masked."""
        floor = 0 if self.floor is None else self.floor
        cap = jnp.inf if self.cap is None else self.cap
        unmasked, zero = self.unmasked(), jnp.zeros((), self.y.dtype)
        return jnp.where(unmasked, floor, zero), jnp.where(unmasked, cap, zero)

    def sum(self, entries: Array) -> Array:
        return self.sum_parts(self._full(entries).sum(self.axis, keepdims=True))

    def sums(
        self, terms: Callable[..., Sequence[Array]], scores: Entries, *others: Any
    ) -> tuple[PerRow, ...]:
        """Sum each array of `terms(scores, *others)`, in one pass if the rows are not shared."""
        if self.shared:
            return tuple(map(self.sum, terms(scores, *others)))
        return row_sums(terms, scores, *others, axis=self.axis)

    def any(self, flags: Bool[Array, "*#shape"]) -> Bool[Array, "*#shape"]:
        return self.sum(flags) > 0

    def all(self, flags: Bool[Array, "*#shape"]) -> Bool[Array, "*#shape"]:
        """Whether the flags hold along each row. It makes no pass if there is one for each row."""
        return flags if self.is_per_row(flags) else ~self.any(~flags)

    def positive_sum(self, terms: Entries, least: Any = None) -> PerRow:
        """A sum that starts above 0, so that dividing a masked row by it needs no selection.

        By default it starts high enough for the quotient to have finite derivatives.
        """
        least = jnp.finfo(terms.dtype).tiny ** 0.45 if least is None else least
        return self.sum_parts(_sum_from(float(least), self.axis, terms))

    def max(self, entries: Array, where: Array) -> PerRow:
        entries = self._full(jnp.where(where, entries, -jnp.inf))
        return self.max_parts(entries.max(self.axis, keepdims=True, initial=-jnp.inf))

    def top(self, scores: Entries) -> PerRow:
        """The largest score; `least_score` in a wholly masked row."""
        largest = lax.reduce(scores, least_score(scores.dtype), lax.max, (self.axis,))
        return self.max_parts(jnp.expand_dims(largest, self.axis))

    def at_largest(self, keys: Entries, values: Entries) -> PerRow:
        """The value of an entry whose key, which is not negative, is at least half the largest."""

        def by_comparison() -> PerRow:
            return self.max(values, keys >= self.top(keys) / 2)

        def by_index() -> PerRow:
            index = jnp.argmax(keys, self.axis, keepdims=True)
            return jnp.take_along_axis(values, index, self.axis)

        # On a CPU an index needs less memory, but it would gather a row that is split.
        return by_comparison() if self.shared else by_platform(cpu=by_index, plain=by_comparison)

    def nan_if_invalid(self, values: PerRow) -> PerRow:
        return values if self.valid is None else require(values, self.valid, "A row is invalid.")

    def sum_parts(self, sums: T) -> T:
        """Add up what each device found for its part of the rows."""
        return varying_like(self.y, lax.psum(sums, self.axis_names)) if self.axis_names else sums

    def max_parts(self, maxima: PerRow) -> PerRow:
        return (
            varying_like(self.y, lax.pmax(maxima, self.axis_names)) if self.axis_names else maxima
        )

    def agreed(self, values: PerRow) -> PerRow:
        """Values that all parts of a row share, typed so that `shard_map` knows it."""
        if not self.axis_names:
            return values
        return lax.psum(jnp.where(lax.axis_index(self.axis_names) == 0, values, 0), self.axis_names)

    def is_per_row(self, x: Array) -> bool:
        """Whether the shape of `x` shows that it is the same all along each row."""
        if x.ndim == 0:
            return True
        return x.shape[self.axis] == 1 and not (self.axis_names and self.y.shape[self.axis] == 1)

    def runs_along(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape, once broadcast, has a value for each entry of a row."""
        return ((1,) * self.y.ndim + shape)[self.axis - self.y.ndim] != 1

    def _full(self, entries: Array) -> Array:
        return split_like(self.y, jnp.broadcast_to(entries, self.y.shape))


class RowSolution(NamedTuple):
    """The normaliser is `shift - origin`: two numbers, as one would round away against 1e8.

    In a wholly masked row, `origin` is `least_score`.
    """

    p: Entries
    shift: PerRow
    origin: PerRow
    floored: Bool[Array, "*shape"] | None = None
    capped: Bool[Array, "*shape"] | None = None
    # The rows in which a user's psi has no root. They are NaN.
    failed: Bool[Array, "*#shape"] | None = None

    def has_entries(self) -> Bool[Array, "*#shape"]:
        return self.origin != least_score(self.origin.dtype)

    def free(self) -> Bool[Array, "*shape"]:
        """The entries that move with their scores."""
        if self.floored is None or self.capped is None:
            return self.p != 0
        return (self.p != 0) & ~self.floored & ~self.capped


def least_score(dtype: Any) -> np.floating:
    """The least score that is not masked. Subtracting it from -inf gives no NaN."""
    return np.nextafter(jnp.finfo(dtype).min, 0, dtype=dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _sum_from(start: float, axis: int, terms: Entries) -> PerRow:
    """JAX's own derivative of this reduction would gather a sharded row."""
    return jnp.expand_dims(
        lax.reduce(terms, np.asarray(start, terms.dtype), lax.add, (axis,)), axis
    )


_sum_from.defjvp(
    lambda start, axis, x, d_x: (_sum_from(start, axis, *x), d_x[0].sum(axis, keepdims=True))
)
