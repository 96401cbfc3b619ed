"""Sums, maxima and log-sum-exps, in the forms that XLA runs fast."""

import functools
from typing import Literal, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot.regions.sets import offsets

T = TypeVar("T")
Reduction = Literal["sum", "max", "logsumexp"]

# XLA reduces badly over a short axis, so up to this length the terms are written out.
UNROLL = 16
# Longer sums are taken in two stages, which keeps float32 accurate.
RUN = 64

_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS
_LOG1P_OVER_X = (
    np.polynomial.Chebyshev.interpolate(lambda x: np.log1p(x) / x, 8, domain=[0, 1])
    .convert(kind=np.polynomial.Polynomial)
    .coef.tolist()
)

# On CPU, XLA would otherwise compute a shared value again inside each of its consumers.
keep = lax.optimization_barrier


def take(values: Array, index: Int[Array, "..."]) -> Array:
    """`values[index]`, for an index that is known to be in range."""
    return values.at[index].get(mode=_IN_BOUNDS, wrap_negative_indices=False)


def add_at(values: Array, index: Int[Array, "..."], updates: Array) -> Array:
    """`values.at[index].add(updates)`, for an index that is known to be in range."""
    return values.at[index].add(updates, mode=_IN_BOUNDS, wrap_negative_indices=False)


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """`where` on two pytrees of one structure."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)


def indices(array: np.ndarray) -> Int[Array, "..."]:
    return jax.device_put(np.ascontiguousarray(array, np.int32))


@jax.custom_jvp
def logaddexp(first: Array, second: Array) -> Array:
    """For finite arguments. In float32 a polynomial is as accurate as `log1p`, and far cheaper."""
    ratio = jnp.exp(-jnp.abs(first - second))
    if ratio.dtype != jnp.float32:
        return jnp.maximum(first, second) + jnp.log(1 + ratio)
    series = functools.reduce(lambda total, term: total * ratio + term, _LOG1P_OVER_X[::-1])
    return jnp.maximum(first, second) + ratio * series


@logaddexp.defjvp
def _logaddexp_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    # Not one minus the other: a tiny share may meet the huge tangent of a log-probability.
    first, second = (jax.nn.sigmoid(sign * (primals[0] - primals[1])) for sign in (1, -1))
    return logaddexp(*primals), first * tangents[0] + second * tangents[1]


def reduce_axis(values: Array, axis: int, how: Reduction) -> Array:
    """Reduce finite values along an axis, which stays, with length 1."""
    length = values.shape[axis]
    if length == 1:
        return values
    if how == "logsumexp" and length > 2:
        top = lax.stop_gradient(reduce_axis(values, axis, "max"))
        if length > UNROLL:
            return top + jnp.log(reduce_axis(jnp.exp(values - top), axis, "sum"))
        first, *rest = (jnp.exp(term - top) for term in jnp.split(values, length, axis))
        return top + jnp.log(sum(rest, first))
    if length > UNROLL:
        return (jnp.sum if how == "sum" else jnp.max)(values, axis, keepdims=True)
    combine = {"sum": jnp.add, "max": jnp.maximum, "logsumexp": logaddexp}[how]
    return functools.reduce(combine, jnp.split(values, length, axis))


@final
class Segments(eqx.Module):
    """A split of a vector's places into segments of any lengths."""

    segment: Int[Array, " place"]
    # With long segments: the run that each place is added to, and the segment of each run.
    runs: tuple[Int[Array, " place"], Int[Array, " run"]] | None
    count: int = eqx.field(static=True)

    def __init__(self, segment: Int[np.ndarray, " place"], count: int) -> None:
        self.segment, self.count, self.runs = indices(segment), count, None
        runs = np.bincount(segment, minlength=count) // RUN + 1
        if runs.max(initial=0) > 4:
            draws = np.random.default_rng(0).integers(2**31, size=len(segment), dtype=np.int32)
            run = offsets(runs)[segment] + draws % runs[segment]
            self.runs = indices(run), indices(np.repeat(np.arange(count), runs))

    def spread(self, values: Float[Array, " segment"]) -> Float[Array, " place"]:
        return take(values, self.segment)

    def reduce(self, values: Float[Array, " place"], how: Reduction) -> Float[Array, " segment"]:
        zeros = jnp.zeros(self.count, values.dtype)
        if how == "logsumexp":
            top = self.reduce(lax.stop_gradient(values), "max")
            return top + jnp.log(self.reduce(keep(jnp.exp(values - self.spread(top))), "sum"))
        if how == "max":
            lowest = (zeros - jnp.inf).at[self.segment]
            return lowest.max(values, mode=_IN_BOUNDS, wrap_negative_indices=False)
        if self.runs is None:
            return add_at(zeros, self.segment, values)
        run, segment = self.runs
        return add_at(zeros, segment, add_at(jnp.zeros(len(segment), values.dtype), run, values))


@final
class PaddedSum(eqx.Module):
    """Sums of chosen places, as gathers, for sums of few terms. Padding has the index -1."""

    places: Int[Array, "width sum"]

    def __call__(self, values: Float[Array, " place"]) -> Float[Array, " sum"]:
        # A product, since XLA does not vectorise a gather under `where`.
        terms = (
            (row >= 0).astype(values.dtype) * take(values, jnp.abs(row)) for row in self.places
        )
        return functools.reduce(jnp.add, terms)


@final
class ScatteredSum(eqx.Module):
    """Sums of chosen places, or of all of them, for sums of any numbers of terms."""

    places: Int[Array, " term"] | None
    segments: Segments

    def __call__(self, values: Float[Array, " place"]) -> Float[Array, " sum"]:
        terms = values if self.places is None else keep(take(values, self.places))
        return self.segments.reduce(terms, "sum")


def sums_by_target(target: Int[np.ndarray, " place"], count: int) -> PaddedSum | ScatteredSum:
    """The faster way to add each place to its target. Targets outside `range(count)` are skipped."""
    places = np.flatnonzero((target >= 0) & (target < count))
    chosen = target[places]
    lengths = np.bincount(chosen, minlength=count)
    width = lengths.max(initial=0)
    if not 0 < width <= UNROLL or width * count > 1.5 * len(chosen):
        everywhere = len(places) == len(target)
        return ScatteredSum(None if everywhere else indices(places), Segments(chosen, count))
    order, starts = places[np.argsort(chosen, kind="stable")], offsets(lengths)
    rows = [np.where(k < lengths, order.take(starts + k, mode="clip"), -1) for k in range(width)]
    return PaddedSum(indices(np.stack(rows)))
