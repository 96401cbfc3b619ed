"""Pairs of labels whose energy grows with the distance between them."""

import functools
import math
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import exp_of_negative, finite_log
from jaxpot._backend.short_axes import Reduction, reduce_axis
from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import Requirement
from jaxpot.factors.forbidden import forbidden, is_forbidden, times
from jaxpot.factors.kinds.arithmetic import (
    Marginals,
    Scores,
    add,
    differentiated_in_chunks,
    from_messages,
    in_chunks,
    normalised,
    shifted,
    smallest_weight,
)
from jaxpot.factors.kinds.factor import (
    EnergyRange,
    Factor,
    PerFactor,
    States,
    as_floats,
    is_energy,
)

# The kernel is written out for limits up to each of these, and the narrowest that fits is run.
BANDS = 4, 16
_BAD_WEIGHT = "a weight is NaN or -inf; use a number, or +inf to force equal labels"


@final
class Potts(Factor):
    r"""Pairs with the energy $w\,[x \ne y]$. A message takes time linear in the labels.

    >>> graph = jp.RegionGraph([[[0, 1]], [[0], [1]]], 4)
    >>> unary = np.array([[0.0, 1, 2, 3], [3, 2, 0, 1]])
    >>> print(f"{jp.solve(graph, [jp.factors.Potts(1.5), unary]).log_partition:.4f}")
    -0.3081
    """

    weight: Float[Array, "#factor"]

    def __init__(self, weight: ArrayLike) -> None:
        self.weight = as_floats(weight)

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        _check_pair(states)
        return {}

    def _requirements(self) -> list[Requirement]:
        return [(is_energy(self.weight), _BAD_WEIGHT)]

    def _energy(self, state: Array, states: States) -> Array:
        return jnp.where(state[0] == state[1], 0, self.weight)

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        return _range_up_to(self.weight)

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        weight = times(beta, self.weight)
        general = functools.partial(_potts, how=how)
        carefully = functools.partial(in_chunks, general, 16 * scores.shape[1], scores, weight)
        return _by_bands(scores, weight, jnp.ones(1, weight.dtype), [0], how, carefully)

    def _supported(self, scores: Scores) -> Array:
        return _supported(scores, self.weight == jnp.inf)


@final
class TruncatedLinear(Factor):
    r"""Pairs with the energy $w \min(|x - y|, \text{limit})$, as between depths in an image.

    A message takes time linear in the labels for limits up to 16, and otherwise $n \log n$.

    >>> graph = jp.RegionGraph([[[0, 1]], [[0], [1]]], 4)
    >>> unary = np.array([[0.0, 1, 2, 3], [3, 2, 0, 1]])
    >>> pairs = jp.factors.TruncatedLinear(0.8, limit=2)
    >>> print(f"{jp.solve(graph, [pairs, unary]).log_partition:.4f}")
    -0.1658
    """

    weight: Float[Array, "#factor"]
    limit: Float[Array, "#factor"]

    def __init__(self, weight: ArrayLike, limit: ArrayLike) -> None:
        self.weight, self.limit = as_floats(weight), as_floats(limit)

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        _check_pair(states)
        return {}

    def _requirements(self) -> list[Requirement]:
        bad_limit = "a limit is negative or NaN; use a distance of at least 0"
        return [(is_energy(self.weight), _BAD_WEIGHT), (self.limit >= 0, bad_limit)]

    def _energy(self, state: Array, states: States) -> Array:
        distance = jnp.abs(state[0] - state[1]).astype(self.limit.dtype)
        # 0 for equal labels is no tie with a limit of 0.
        distance = jnp.where(distance > 0, jnp.minimum(distance, self.limit), 0)
        is_hard = self.weight == jnp.inf
        energy = jnp.where(is_hard, 0, self.weight) * distance
        return jnp.where(is_hard & (distance > 0), jnp.inf, energy)

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        farthest = jnp.array([[0], [max(states) - 1]], jnp.int32)
        return _range_up_to(self._energy(farthest, states))

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        limit = jnp.where(self.limit > scores.shape[1], scores.shape[1], self.limit)
        # Below a limit of 1, or at an infinite weight, all unequal labels are alike.
        is_potts = (limit < 1) | (self.weight == jnp.inf)
        neighbours = jnp.array([[0], [1]], jnp.int32)
        weight = jnp.where(is_potts, self._energy(neighbours, ()), self.weight)
        arrays = scores, times(beta, weight), jnp.where(is_potts, 1, limit)
        labels, doubling = scores.shape[1], functools.partial(_by_doubling, how=how)
        bands = sorted({min(band, labels - 1) for band in BANDS})
        entries = 24 * labels * labels.bit_length()
        return _by_bands(*arrays, bands, how, lambda: in_chunks(doubling, entries, *arrays))

    def _supported(self, scores: Scores) -> Array:
        return _supported(scores, (self.weight == jnp.inf) & (self.limit > 0))


def _check_pair(states: States) -> None:
    if len(states) != 2:
        raise ValueError(
            f"needs pairs, but its scopes have {len(states)} variables; give it scopes of shape"
            " (factors, 2), or use jp.factors.Shared"
        )


def _range_up_to(farthest: PerFactor) -> EnergyRange:
    finite = jnp.where(farthest == jnp.inf, 0, farthest)
    return EnergyRange(jnp.minimum(finite, 0), jnp.maximum(finite, 0), farthest == jnp.inf)


def _supported(scores: Scores, must_be_equal: Array) -> Array:
    allowed = ~is_forbidden(-scores)
    return allowed & (allowed[::-1] | ~must_be_equal[None, None])


def _by_bands(
    scores: Scores,
    weight: PerFactor,
    limit: PerFactor,
    bands: list[int],
    how: Reduction,
    otherwise: Callable[[], Marginals],
) -> Marginals:
    """By the narrowest of these bands that is right for every factor."""
    if not bands:
        return otherwise()
    (band, *wider), banded = bands, _max_of_band if how == "max" else _sum_of_band
    strongest = math.inf if how == "max" else -math.log(smallest_weight(scores))
    fits = (weight >= 0) & (weight * limit < strongest)
    fits &= (limit < band + 1) | (band in (0, scores.shape[1] - 1))
    entries, arrays = 8 * (band + 2) * scores.shape[1], (scores, weight, limit)
    return cond_on_any(
        ~fits,
        lambda: _by_bands(scores, weight, limit, wider, how, otherwise),
        lambda: differentiated_in_chunks(functools.partial(banded, band=band), entries, *arrays),
    )


def _potts(scores: Scores, weight: PerFactor, how: Reduction) -> Marginals:
    """For any weight. Only the likeliest label cannot be taken back out of the total."""
    is_top = jax.nn.one_hot(jnp.argmax(scores, axis=1), scores.shape[1], dtype=bool, axis=1)
    scores, offset = normalised(scores, how)
    below_top = jnp.where(is_top, -forbidden(scores.dtype), scores)
    others = 0 if how == "max" else jnp.log1p(-jnp.exp(below_top))
    others = jnp.where(is_top, reduce_axis(below_top, 1, how), others)
    messages = add(scores, others - weight[None, None], how)[::-1]
    return from_messages(scores, fusion_barrier(messages), offset, how)


def _band_energies(weight: PerFactor, limit: PerFactor, band: int) -> Float[Array, "distance #f"]:
    distances = lax.broadcasted_iota(weight.dtype, (band + 1, 1), 0)
    return weight[None] * jnp.minimum(distances, limit[None])


def _sum_of_band(scores: Scores, weight: PerFactor, limit: PerFactor, band: int) -> Marginals:
    """The kernel is a constant, plus a few positive terms near the diagonal."""
    tops = fusion_barrier(lax.stop_gradient(reduce_axis(scores, 1, "max")))
    weights = fusion_barrier(exp_of_negative(scores - tops))
    far = jnp.exp(-weight * limit)[None, None]
    far, near = fusion_barrier((far, jnp.exp(-_band_energies(weight, limit, band))[None] - far))
    totals = fusion_barrier(reduce_axis(weights, 1, "sum"))
    others, sums = weights[::-1], far * totals[::-1]
    for distance in range(-band, band + 1):
        sums += near[:, abs(distance), None] * shifted(others, distance, 0)
    sums = fusion_barrier(sums)
    total = fusion_barrier(reduce_axis(weights * sums, 1, "sum"))
    log_total = fusion_barrier(jnp.log(total))
    log_marginals = scores - tops + (finite_log(sums) - log_total)
    return Marginals(log_marginals, (log_total[:1] + tops[:1] + tops[1:])[0, 0])


def _max_of_band(scores: Scores, weight: PerFactor, limit: PerFactor, band: int) -> Marginals:
    scores, offset = fusion_barrier(normalised(scores, "max"))
    near, best = _band_energies(weight, limit, band)[None], -(weight * limit)[None, None]
    for distance in range(-band, band + 1):
        other = shifted(scores[::-1], distance, -forbidden(scores.dtype))
        best = jnp.maximum(best, other - near[:, abs(distance), None])
    return from_messages(scores, fusion_barrier(best), offset, "max")


def _by_doubling(scores: Scores, weight: PerFactor, limit: PerFactor, how: Reduction) -> Marginals:
    """In logarithms and with no subtraction, for any weight and limit."""
    scores, offset = normalised(scores, how)
    others = scores[::-1]
    both_ways = jnp.concatenate([others, others[:, ::-1]])
    below, above = jnp.split(_from_below(both_ways, weight[None, None], limit[None, None], how), 2)
    messages = add(others, add(below, above[:, ::-1], how), how)
    return from_messages(scores, messages, offset, how)


def _from_below(scores: Scores, weight: Array, limit: Array, how: Reduction) -> Scores:
    """What each label gets from all the lower ones.

    That is a window of `floor(limit) - 1` labels and then a tail. The window is put together from
    pieces whose lengths are powers of 2, so each factor may have its own.
    """
    nothing, whole = -forbidden(scores.dtype), jnp.floor(lax.stop_gradient(limit))
    lengths = [2**bit for bit in range(max(scores.shape[1] - 1, 1).bit_length())]

    def joined(near: Array, far: Array, length: int, decay: Array | int) -> Array:
        return fusion_barrier(add(near, shifted(far, length, nothing) - decay * length, how))

    running = functools.reduce(lambda sums, length: joined(sums, sums, length, 0), lengths, scores)
    at_limit = scores - weight * (jnp.minimum(whole, limit) - whole)
    sums, piece = joined(at_limit, running, 1, weight * (limit - whole)), scores
    window = whole.astype(jnp.int32) - 1
    for length in lengths:
        sums = jnp.where(window & length > 0, joined(piece, sums, length, weight), sums)
        piece = joined(piece, piece, length, weight)
    return shifted(sums, 1, nothing) - weight
