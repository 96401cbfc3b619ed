"""Passes over rows of scores, in the forms that XLA's CPU compiler streams.

That compiler fuses a sum with its terms only if they are plain arithmetic, with no comparison or
selection. Otherwise it stores the terms, and the pass takes several times as long.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.shards import partly_automatic
from jaxpot._backend.tuning import by_platform, with_cpu_lowering
from jaxpot._backend.unrolling import repair_if

# XLA's CPU library fuses no operation on fewer numbers than this.
_FUSED_SIZE = 4096
# The longest row for which it streams two sums of the same terms.
_LONGEST_STREAMED_ROW = 32768
# From this length, a pass over the maxima of groups costs much less than a pass over the row.
_GROUPED_ROW = 512
# From this length, `top_k` of those maxima costs less than the passes that it saves.
_GATHERED_ROW = 16384
_GATHERED_GROUPS = 24
_FOLDS = 4
# Up to this length, starting a streamed pass on a row costs more than storing its folded terms.
_FOLDED_ROW = 128


def depending_on(variable: Array, value: ArrayLike) -> Array:
    """Return `value`, in a form that XLA takes to change with the finite `variable`.

    Work on it is then not stored ahead of a loop over `variable`. And it stays the first argument
    of a `maximum`, where a constant would become the second: jax 0.10 keeps a NaN only there.
    """
    return jnp.add(value, 0 * variable)


def minimum_keeping_nan(limit: float, x: Array) -> Array:
    """`jnp.minimum`, which keeps a NaN of `x` on jax 0.10 too; see `depending_on`."""
    return _by_lowering(limit)(x)[0]


def is_positive(x: Array) -> Array:
    """Return 1 where x > 0, 0 where x = 0, and NaN where it is NaN."""
    return minimum_keeping_nan(1.0, x * jnp.finfo(x.dtype).max)


@functools.cache
def _by_lowering(limit: float) -> Callable:
    def _minimum(x: Array) -> list[Array]:
        return [jnp.minimum(fusion_barrier(jnp.asarray(limit, x.dtype)), x)]

    return with_cpu_lowering(lambda x: [jnp.where(x > limit, limit, x)], _minimum)


def row_sums(
    terms: Callable[..., Sequence[Array]],
    scores: Array,
    *others: Any,
    axis: int,
    is_cheap: bool = False,
) -> tuple[Array, ...]:
    """Sum each array of `terms(scores, *others)` along `axis`, which stays, with length 1.

    `others` are numbers, or have one number for each row. Terms are cheap if they are polynomials.
    """

    def plain() -> tuple[Array, ...]:
        return tuple(x.sum(axis, keepdims=True) for x in terms(_whole_rows(scores, axis), *others))

    def streamed() -> tuple[Array, ...]:
        if is_cheap and _has_short_rows(scores, axis):
            return folded_sums(terms, scores, *others, axis=axis)
        pieces = _pieces(scores, axis)
        if pieces == 1:
            return _side_by_side(terms(scores, *others), axis)
        cut = scores.reshape(*scores.shape[:-1], pieces, -1)
        widened = (x if isinstance(x, float) else x[..., None] for x in others)
        sums = _side_by_side(terms(cut, *widened), axis + 1)
        return tuple(x.sum(axis) for x in sums)

    return by_platform(cpu=streamed, plain=plain)


def folded_sums(
    terms: Callable[..., Sequence[Array]], scores: Array, *others: Any, axis: int
) -> tuple[Array, ...]:
    """As `row_sums` on a CPU, for terms with comparisons, and `others` that broadcast in any way.

    XLA stores such terms. Adding up several slices of each row first leaves it less to store.
    """
    length = scores.shape[axis]
    if not _may_reshape(scores, axis) or length < 2 * _FOLDS:
        return tuple(x.sum(axis, keepdims=True) for x in terms(scores, *others))
    width = length // _FOLDS

    def between(first: int, last: int) -> Sequence[Array]:
        def part(x: Any) -> Any:
            is_per_row = np.ndim(x) == 0 or x.shape[axis] == 1
            return x if is_per_row else lax.slice_in_dim(x, first, last, axis=axis)

        return terms(*map(part, (scores, *others)))

    slices = zip(*(between(i * width, (i + 1) * width) for i in range(_FOLDS)), strict=True)
    folded = (fusion_barrier(functools.reduce(jnp.add, parts)) for parts in slices)
    sums = [x.sum(axis, keepdims=True) for x in folded]
    if length % _FOLDS:
        rest = between(_FOLDS * width, length)
        sums = [x + more.sum(axis, keepdims=True) for x, more in zip(sums, rest, strict=True)]
    return tuple(sums)


def _has_short_rows(scores: Array, axis: int) -> bool:
    is_known = axis == scores.ndim - 1 and isinstance(scores.size, int)
    return is_known and scores.size >= _FUSED_SIZE and 32 <= scores.shape[axis] <= _FOLDED_ROW


def _whole_rows(scores: Array, axis: int) -> Array:
    """Return the scores, by a detour that makes a GPU hold each row in one kernel's registers.

    XLA builds such a kernel only around softmax's pattern: a row combined with its own reduction.
    It then adds the sums that follow, so that all unrolled steps read the scores once.
    """
    return jnp.minimum(scores.max(axis, keepdims=True), scores)


def _side_by_side(terms: Sequence[Array], axis: int) -> tuple[Array, ...]:
    """Several sums in one pass. A fused pass has one output, so they lie side by side in it."""
    count, like = len(terms), terms[0]
    rows = math.prod(like.shape[:axis] + like.shape[axis + 1 :])
    width = max(count, math.ceil(_FUSED_SIZE / rows)) if isinstance(rows, int) else count
    shape = [width if i == axis else 1 for i in range(like.ndim)]
    places = np.minimum(np.arange(width), count - 1).reshape(shape)
    placed = [
        x.sum(axis, keepdims=True) * (places == i).astype(x.dtype) for i, x in enumerate(terms)
    ]
    together = functools.reduce(jnp.add, placed)
    return tuple(lax.slice_in_dim(together, i, i + 1, axis=axis) for i in range(count))


def _pieces(scores: Array, axis: int) -> int:
    """Into how many equal pieces to cut each row, so that XLA does not store a pass's terms."""
    n = scores.shape[axis]
    if axis < scores.ndim - 1 or not _may_reshape(scores, axis):
        return 1
    counts = range(math.ceil(n / _LONGEST_STREAMED_ROW), n // 256)
    return next((k for k in counts if n % k == 0), 1)


def _may_reshape(scores: Array, axis: int) -> bool:
    return isinstance(scores.shape[axis], int) and not partly_automatic(scores)


def split_into_groups(scores: Array, axis: int) -> tuple[Array, Array] | None:
    """Return groups, whose members run along `axis`, and the scores left over; if that pays.

    The groups are strided, since neighbouring scores are often high together.
    """
    n = scores.shape[axis]
    if not _may_reshape(scores, axis) or n < _GROUPED_ROW:
        return None
    size = 16 if n < 16 * _GROUPED_ROW else 32
    size = next((k for k in range(size, size // 2, -1) if n % k == 0), size)
    body, rest = jnp.split(scores, [n - n % size], axis)
    return body.reshape(*scores.shape[:axis], size, n // size, *scores.shape[axis + 1 :]), rest


def best_groups(groups: Array, axis: int) -> tuple[Array, Array] | None:
    """Return the largest maxima of the groups, in order, and their members; if that pays."""
    has_fast_top_k = axis == groups.ndim - 2 and groups.dtype == jnp.float32
    if not has_fast_top_k or math.prod(groups.shape[-2:]) < _GATHERED_ROW:
        return None
    maxima, index = lax.top_k(groups.max(axis), _GATHERED_GROUPS)
    members = jnp.take_along_axis(groups, index[..., None, :], -1)
    # Without a barrier, XLA would sort. Around both results, it would abort on a sharded program.
    return fusion_barrier(maxima), members.reshape(*groups.shape[:-2], -1)


def mask_if_needed(
    function: Callable[[Array, Array], Array],
    mask: Callable[[Array, Array], Array],
    x: Array,
    p: Array,
    *,
    axis: int,
    needed: Bool[ArrayLike, "..."],
) -> Array:
    """Return `function(mask(x, p), p)`. A CPU first tries without the mask, which costs a pass.

    Unless it is `needed`, the mask must matter only for infinities and NaNs, and `function` must
    spread those along their rows.
    """

    def check_afterwards() -> Array:
        result = function(x, p)
        failed = jnp.any(~jnp.isfinite(lax.slice_in_dim(result, 0, 1, axis=axis)) | needed)
        # In two steps, the repair needs no memory of its own.
        result = repair_if(failed, lambda _, x, p: mask(x, p), result, x, p)
        return repair_if(failed, function, result, p)

    return by_platform(cpu=check_afterwards, plain=lambda: function(mask(x, p), p))
