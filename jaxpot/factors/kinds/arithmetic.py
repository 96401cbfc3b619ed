"""Sums and products of weights that are held as logarithms, for sum-product and max-product."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.short_axes import Reduction, logsumexp, reduce_axis
from jaxpot.factors.forbidden import is_forbidden

T = TypeVar("T")
# A log-weight for each state of each variable of each factor. A forbidden one is huge, but finite.
Scores = Float[Array, "arity state factor"]
# ln(weight of 1) - ln(weight of 0), for each bit of each factor.
Odds = Float[Array, "arity factor"]

# `in_chunks` works on about this many numbers at a time.
CHUNK_ENTRIES = 2**21
# `fold` writes out this many terms in one kernel.
FOLDED_TERMS = 32


class Marginals(NamedTuple):
    """Of the weights exp(Σ scores - βE): the marginal on each variable, and the normaliser."""

    log_marginals: Scores
    log_partitions: Float[Array, " factor"]

    @property
    def allowed(self) -> Bool[Array, "arity state factor"]:
        return ~is_forbidden(-self.log_marginals) & ~is_forbidden(-self.log_partitions)[None, None]


class FastOdds(NamedTuple):
    """The message to each bit, and whether some had too few digits. None says that none can."""

    messages: Odds
    underflows: Bool[Array, "..."] | None = None


def add(first: Array, second: Array, how: Reduction) -> Array:
    """The sum of two weights, or the larger under max-product."""
    if how == "max":
        return jnp.maximum(first, second)
    return logsumexp(list(jnp.broadcast_arrays(first, second)))


def normalised(scores: Scores, how: Reduction) -> tuple[Scores, Float[Array, " factor"]]:
    """Scores that add up to 1 on each variable, and the log of all that was divided out."""
    totals = fusion_barrier(reduce_axis(scores, 1, how))
    return scores - totals, reduce_axis(totals, 0, "sum")[0, 0]


def from_messages(scores: Scores, messages: Scores, offset: Array, how: Reduction) -> Marginals:
    """From the message to each variable. `offset` is what was taken out of ln Z."""
    joint = scores + messages
    totals = fusion_barrier(reduce_axis(joint, 1, how))
    return Marginals(joint - totals, totals[-1, 0] + offset)


def smallest_weight(like: Array) -> float:
    """A weight that is no smaller can be squared, as a second derivative of its log does."""
    return math.exp(-0.45 * math.log(jnp.finfo(like.dtype).max))


def shifted(values: Array, distance: int, fill: float) -> Array:
    """Move (..., state, factor) up by `distance` states, or down if that is negative."""
    distance = max(-values.shape[-2], min(distance, values.shape[-2]))
    widths = [(0, 0, 0)] * (values.ndim - 2) + [(distance, -distance, 0), (0, 0, 0)]
    return lax.pad(values, jnp.asarray(fill, values.dtype), widths)


def all_but_one(combine: Callable[[T, T], T], identity: T, items: T) -> tuple[T, T]:
    """For each item along the first axis, all the others combined; and all of them combined.

    No item is taken back out of a total, which would lose the digits of the small ones. A tree
    keeps the depth logarithmic. `combine` must be commutative, and `identity` has one item's shape.
    """
    count, each = len(jax.tree.leaves(items)[0]), jax.tree.map
    if count == 1:
        return identity, items
    half = -(-count // 2)
    left, right = each(lambda x: x[:half], items), each(lambda x: x[half:], items)
    if count % 2:
        right = each(lambda x, one: jnp.concatenate([x, one]), right, identity)
    pairs = fusion_barrier(combine(left, right))
    outside, total = all_but_one(combine, identity, pairs)
    if count > 2:
        right, left = combine(outside, right), combine(outside, left)
    others = each(lambda first, second: jnp.concatenate([first, second])[:count], right, left)
    return fusion_barrier(others), total


def fold(
    combine: Callable[[T, T], T], term: Callable[..., T], neutral: Sequence[float], *arrays: Array
) -> T:
    """Combine `term(*rows)` over the first axis of the arrays, which stays.

    Rows of the `neutral` values must change nothing. They pad a long axis, which is halved first.
    """
    count = len(arrays[0])
    length = 1 if count <= FOLDED_TERMS else 2 ** math.ceil(math.log2(count / FOLDED_TERMS))
    parts = -(-count // length)

    def split(array: Array, fill: float) -> Sequence[Array]:
        last = array[(parts - 1) * length :]
        widths = [(0, length - len(last))] + [(0, 0)] * (array.ndim - 1)
        whole = (array[k * length : (k + 1) * length] for k in range(parts - 1))
        return [*whole, jnp.pad(last, widths, constant_values=fill)]

    folded = functools.reduce(combine, map(term, *map(split, arrays, neutral)))
    while (length := length // 2) > 0:
        stored = fusion_barrier(folded)
        halves = (
            jax.tree.map(operator.itemgetter(slice(k, k + length)), stored) for k in (0, length)
        )
        folded = combine(*halves)
    return folded


def differentiated_in_chunks(function: Callable[..., T], entries: int, *arrays: Array) -> T:
    """`function(*arrays)`, whose derivatives alone need that much memory, and go `in_chunks`."""
    whole = jax.custom_jvp(function)
    whole.defjvp(functools.partial(jax.jvp, functools.partial(in_chunks, function, entries)))
    return whole(*arrays)


def in_chunks(function: Callable[..., T], entries: int, *arrays: Array) -> T:
    """`function(*arrays)` on a few factors at a time, if it needs that many `entries` for each.

    The last axis of every array is the factor, or has length 1. A derivative repeats the work, and
    so takes no more memory either.
    """
    count, function = max(array.shape[-1] for array in arrays), jax.checkpoint(function)
    chunks = -(-count // max(1, CHUNK_ENTRIES // entries))
    if chunks == 1:
        return function(*arrays)
    size = -(-count // chunks)

    def split(array: Array) -> Array | None:
        if array.shape[-1] == 1:
            return None
        array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, chunks * size - count)], "edge")
        return jnp.moveaxis(array.reshape(*array.shape[:-1], chunks, size), -2, 0)

    def on_chunk(parts: list[Array | None]) -> T:
        return function(
            *(x if part is None else part for x, part in zip(arrays, parts, strict=True))
        )

    def join(array: Array) -> Array:
        return jnp.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], -1)[..., :count]

    return jax.tree.map(join, lax.map(on_chunk, list(map(split, arrays))))
