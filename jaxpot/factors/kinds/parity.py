"""Parity checks."""

import math
from typing import final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import exp_of_negative, finite_log
from jaxpot._backend.short_axes import Reduction, larger, reduce_axis, smaller
from jaxpot._errors import is_traced
from jaxpot.factors.forbidden import forbidden, is_forbidden
from jaxpot.factors.kinds.arithmetic import (
    FastOdds,
    Marginals,
    Odds,
    Scores,
    add,
    all_but_one,
    fold,
    from_messages,
    normalised,
)
from jaxpot.factors.kinds.factor import (
    EnergyRange,
    Factor,
    PerFactor,
    States,
    check_binary,
    constraint_range,
)

Pair = tuple[Array, Array]


@final
class Parity(Factor):
    """Checks that the sum of some bits is odd where `odd` is true, and even elsewhere.

    A message takes time linear in the number of bits. `odd` may be a syndrome.

    >>> graph = jp.RegionGraph([[[0, 1, 2, 3]], np.arange(4)[:, None]], 2)
    >>> unary = np.array([[0, 0.5], [0, -1], [0, 2], [0, 0.25]])
    >>> print(f"{jp.solve(graph, [jp.factors.Parity(True), unary]).log_partition:.4f}")
    1.8077
    """

    odd: Bool[Array, "#factor"]

    def __init__(self, odd: ArrayLike = False) -> None:
        if not is_traced(odd) and np.asarray(odd).dtype != bool and not np.isin(odd, (0, 1)).all():
            raise ValueError("Parity: odd must hold booleans, or 0 and 1; take a syndrome modulo 2")
        self.odd = jnp.asarray(odd).astype(bool)

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        check_binary(states)
        return {}

    @property
    def _pads(self) -> bool:
        return True

    def _energy(self, state: Array, states: States) -> Array:
        return jnp.where((jnp.sum(state, axis=0) % 2 == 1) == self.odd, 0, jnp.inf)

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        return constraint_range(like)

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        scores, offset = normalised(scores, how)
        return from_messages(scores, _messages(scores, self.odd, how), offset, how)

    @property
    def _forbids_alone(self) -> bool:
        return False

    def _supported(self, scores: Scores) -> Array:
        allowed = ~is_forbidden(-scores)
        is_free, is_one = allowed[:, 0] & allowed[:, 1], ~allowed[:, 0]
        free, ones = (reduce_axis(x.astype(jnp.int32), 0, "sum") for x in (is_free, is_one))
        wanted = (ones % 2 == 1) ^ is_one ^ self.odd[None]
        return allowed & (
            (free > is_free.astype(jnp.int32))[:, None] | jnp.stack([~wanted, wanted], 1)
        )

    def _fast_odds(self, incoming: Odds) -> FastOdds:
        return FastOdds(_odds_messages(incoming, self.odd))


def _messages(scores: Scores, odd: Array, how: Reduction) -> Scores:
    def combine(first: Pair, second: Pair) -> Pair:
        """The weights of an even and of an odd sum."""
        same = add(first[0] + second[0], first[1] + second[1], how)
        return same, add(first[0] + second[1], first[1] + second[0], how)

    zero = jnp.zeros_like(scores[:1, 0])
    identity = zero, zero - forbidden(zero.dtype)
    others = jnp.stack(all_but_one(combine, identity, (scores[:, 0], scores[:, 1]))[0], axis=1)
    return jnp.where(odd[None, None], others[:, ::-1], others)


def _odds_messages(incoming: Odds, odd: Array) -> Odds:
    """The tanh rule, on the probability that a bit's likelier value is wrong.

    tanh itself would round to 1 beyond log-odds of 17. A group is wrong if an odd number of its
    bits are. Only the least certain bit cannot be taken back out of the whole, so it is kept apart.
    """
    info = jnp.finfo(incoming.dtype)
    least, second = fusion_barrier(
        fold(
            _two_least,
            lambda x: (jnp.abs(x), jnp.full_like(x, info.max)),
            [float(info.max)],
            incoming,
        )
    )
    # Beyond this gap only differences matter, so larger ones are closed, and nothing underflows.
    gap = 3 - math.log(info.eps)
    closed = larger(second - 2 * gap, 0)

    def near(size: Array) -> Array:
        return larger(size - closed, smaller(size, gap))

    def chance(size: Array) -> Array:
        ratio = exp_of_negative(-smaller(near(size), 4 * gap))
        return smaller(ratio / (1 + ratio), 0.5 - info.eps)

    # Negative for a bit that is likely 1. The product of the signs travels with the sum.
    wrong = fusion_barrier(
        jnp.where(incoming > 0, -1, 1).astype(least.dtype) * chance(jnp.abs(incoming))
    )
    _, rest, sign = fold(
        _worst_and_rest,
        lambda x: (jnp.abs(x), jnp.zeros_like(x), jnp.where(x > 0, 1, -1).astype(x.dtype)),
        [float(info.tiny)],
        wrong,
    )
    rest, worst = fusion_barrier((jnp.where(odd[None], sign, -sign) * rest, chance(least)))

    # The odds that all the other bits are right, in a form that has only positive terms.
    is_worst, bias = jnp.abs(incoming) <= least, 1 - 2 * worst
    lead = jnp.where(is_worst, 0, larger(worst - jnp.abs(wrong), 0))
    odds = (lead + bias * (1 - jnp.abs(rest))) / (lead + bias * jnp.abs(rest))
    size = finite_log(odds) + jnp.where(is_worst, closed, least - near(least))
    return jnp.where((rest > 0) == (wrong > 0), size, -size)


def _two_least(first: Pair, second: Pair) -> Pair:
    runner_up = smaller(larger(first[0], second[0]), smaller(first[1], second[1]))
    return smaller(first[0], second[0]), runner_up


def _worst_and_rest(first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, ...]:
    """The largest chance, that of an odd number of the other bits being wrong, and the sign."""

    def either(p: Array, q: Array) -> Array:
        return p + q * (1 - 2 * p)

    rest = either(first[1], either(second[1], smaller(first[0], second[0])))
    return larger(first[0], second[0]), rest, first[2] * second[2]
