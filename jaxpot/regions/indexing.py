"""Gathers, and reductions over entries that index tables choose."""

import functools
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.barriers import fusion_barrier, opaque
from jaxpot._backend.short_axes import Reduction, is_short
from jaxpot.regions.sets import offsets

# Longer sums are taken in chunks of about this length, which keeps float32 accurate.
CHUNK = 64
# A sum of more terms than this is scattered, and not gathered.
MAX_GATHERED_TERMS = 1024
# If this share of the values are terms, it is faster to scatter the rest too than to gather first.
MOSTLY_READ = 0.7
# With this many places to a run, computing them is as fast as reading them, and saves their memory.
COMPUTED_RUN = 32

_IN_BOUNDS = "promise_in_bounds"


def take(values: Array, index: Int[Array, "..."] | tuple) -> Array:
    """`values[index]`, for an index that is known to be in range."""
    return values.at[index].get(mode=_IN_BOUNDS, wrap_negative_indices=False)


def add_at(values: Array, index: Int[Array, "..."], updates: Array) -> Array:
    """`values.at[index].add(updates)`, for an index that is known to be in range."""
    return values.at[index].add(updates, mode=_IN_BOUNDS, wrap_negative_indices=False)


def max_at(values: Array, index: Int[Array, "..."], updates: Array) -> Array:
    """`values.at[index].max(updates)`, for an index that is known to be in range."""
    return values.at[index].max(updates, mode=_IN_BOUNDS, wrap_negative_indices=False)


def indices(array: np.ndarray) -> Int[Array, "..."]:
    return jax.device_put(np.ascontiguousarray(array, np.int32))


@final
class StridedPlaces(eqx.Module):
    """The index `first + k * step`, for k up to `count` along the middle axis, in a `shape`."""

    first: Int[Array, "row 1 column"]
    step: Int[Array, "row 1 column"]
    count: int = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)

    def expanded(self, values: Array | None = None) -> Int[Array, "..."]:
        """Tied to the `values` that it indexes, or XLA would store it outside a loop."""
        first, step = self.first, self.step
        if values is not None:
            first, step, _ = opaque((first, step, lax.stop_gradient(values)))
        numbers = lax.broadcasted_iota(jnp.int32, (1, self.count, 1), 1)
        return (first + numbers * step).reshape(self.shape)


def strided_places(
    first: Int[np.ndarray, "row column"], step: np.ndarray, count: int, shape: tuple[int, int]
) -> Array | StridedPlaces:
    """`StridedPlaces`, or the index itself if the runs are short. One size may be -1."""
    first, step = first[:, None], step[:, None]
    if count < COMPUTED_RUN:
        places = np.arange(count, dtype=np.int32)[:, None] * step
        places += first
        return indices(places.reshape(shape))
    rest = first.size * count // max(shape)
    sizes = tuple(rest if size < 0 else size for size in shape)
    return StridedPlaces(indices(first), indices(step), count, sizes)


@final
class Segments(eqx.Module):
    """A split of a vector's places into segments of any lengths."""

    segment: Int[Array, " place"]
    # With long segments: the chunk that each place is added to, and the segment of each chunk.
    chunks: tuple[Int[Array, " place"], Int[Array, " chunk"]] | None
    count: int = eqx.field(static=True)

    def __init__(self, segment: Int[np.ndarray, " place"], count: int) -> None:
        self.segment, self.count, self.chunks = indices(segment), count, None
        chunks = np.bincount(segment, minlength=count) // CHUNK + 1
        if chunks.max(initial=0) > 4:
            draws = np.random.default_rng(0).integers(2**31, size=len(segment), dtype=np.int32)
            chunk = offsets(chunks)[segment] + draws % chunks[segment]
            self.chunks = indices(chunk), indices(np.repeat(np.arange(count), chunks))

    def gather(self, values: Float[Array, " segment"]) -> Float[Array, " place"]:
        """The value of each place's segment."""
        return take(values, self.segment)

    def reduce(self, values: Float[Array, " place"], how: Reduction) -> Float[Array, " segment"]:
        zeros = jnp.zeros((self.count, *values.shape[1:]), values.dtype)
        if how == "logsumexp":
            top = self.reduce(lax.stop_gradient(values), "max")
            return top + jnp.log(
                self.reduce(fusion_barrier(jnp.exp(values - self.gather(top))), "sum")
            )
        if how == "max":
            return max_at(zeros - jnp.inf, self.segment, values)
        if self.chunks is None:
            return add_at(zeros, self.segment, values)
        chunk, segment = self.chunks
        return add_at(
            zeros,
            segment,
            add_at(jnp.zeros((len(segment), *values.shape[1:]), values.dtype), chunk, values),
        )


@final
class PaddedSum(eqx.Module):
    """Sums that have about equally many terms, as gathers. Padding has the index -1."""

    places: Int[Array, "width sum"] | StridedPlaces
    is_padded: bool = eqx.field(static=True, default=True)

    def __call__(self, values: Float[Array, " place"]) -> Float[Array, " sum"]:
        def terms(places: Array, is_term: Array) -> Array:
            if not self.is_padded:
                return take(values, places)
            # A product, since XLA does not vectorise a gather under `where`.
            taken = values.at[places].get(mode="clip", wrap_negative_indices=False)
            return (
                jnp.expand_dims(is_term, range(is_term.ndim, taken.ndim)).astype(taken.dtype)
                * taken
            )

        places = (
            self.places.expanded(values) if isinstance(self.places, StridedPlaces) else self.places
        )
        if not is_short(len(places)):
            return jnp.sum(terms(places, places >= 0), axis=0)
        return functools.reduce(jnp.add, map(terms, places, places >= 0))


@final
class ScatteredSum(eqx.Module):
    """Sums of any numbers of terms, as a scatter. `places` is None if every value is a term.

    Segments past the first `count` take the values that belong to no sum.
    """

    places: Int[Array, " term"] | None
    segments: Segments
    count: int | None = eqx.field(static=True, default=None)

    def __call__(self, values: Float[Array, " place"]) -> Float[Array, " sum"]:
        terms = values if self.places is None else fusion_barrier(take(values, self.places))
        return self.segments.reduce(terms, "sum")[: self.count]


def sums_by_target(
    places: Int[np.ndarray, " term"], targets: Int[np.ndarray, " term"], count: int, length: int
) -> PaddedSum | ScatteredSum:
    """Choose the faster way to add these places of a vector of `length` to `count` targets."""
    # Building a sparse matrix is a counting sort.
    ones = np.ones(len(places), bool)
    by_target: Any = scipy.sparse.csr_array((ones, (targets, places)), shape=(count, length + 1))
    starts, lengths = by_target.indptr[:-1], np.diff(by_target.indptr)
    width = lengths.max(initial=0)
    if not 0 < width <= MAX_GATHERED_TERMS or width * count > 1.5 * len(places):
        if len(places) < MOSTLY_READ * length:
            order = np.argsort(places, kind="stable")
            return ScatteredSum(indices(places[order]), Segments(targets[order], count))
        spare = -(-(length - len(places)) // CHUNK)
        every = np.full(length, -1, np.int32)
        every[places] = targets
        every[every < 0] = count + np.arange(length - len(places)) // CHUNK
        return ScatteredSum(None, Segments(every, count + spare), count)
    rows = np.empty((width, count), np.int32)
    for k, row in enumerate(rows):
        row[:] = np.where(k < lengths, by_target.indices.take(starts + k, mode="clip"), -1)
    return PaddedSum(indices(rows), is_padded=bool(lengths.min() < width))
