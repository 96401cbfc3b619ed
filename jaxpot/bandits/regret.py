"""The running sums behind the pseudo-regret, and what they compare a learner with."""

import enum

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxpot.online.arms import Mask, PerArm, PerRun, Sum, greatest, least, total


class Comparator(enum.Enum):
    """The arms that regret is taken against."""

    # The same arms are best in every round, and one sum is kept.
    ALWAYS_BEST = enum.auto()
    # The arms that turn out best. Each arm has a sum: the regret, per play, against that arm.
    BEST_IN_HINDSIGHT = enum.auto()
    # The best available arms for each round's context, in one sum.
    BEST_OF_ROUND = enum.auto()

    def zeros(self, arms: int) -> Sum:
        return Sum.zeros((arms,) if self is Comparator.BEST_IN_HINDSIGHT else ())

    def term(self, distribution: PerArm, means: PerArm, where: Mask | None, plays: int) -> Array:
        """What a round adds to the sums."""
        if self is Comparator.BEST_IN_HINDSIGHT:
            gaps = means - least(means)
            return total(distribution * gaps) / plays - gaps
        return regret_of_round(distribution, gaps_of(means, plays, where), plays)

    def regret(self, sums: Sum, plays: int) -> PerRun:
        if self is not Comparator.BEST_IN_HINDSIGHT:
            return sums.value
        return greatest(sums.value) if plays == 1 else lax.top_k(sums.value.T, plays)[0].sum(-1)


def gaps_of(means: Float[Array, "arms *#runs"], plays: int, where: Mask | None = None) -> PerArm:
    """How far each mean is above the last of the best `plays`. An unavailable arm has 0."""
    means = means if where is None else jnp.where(where, means, jnp.inf)
    last = means.min(0, keepdims=True) if plays == 1 else jnp.sort(means, axis=0)[plays - 1 : plays]
    return means - last if where is None else jnp.where(where, means - last, 0)


def regret_of_round(distribution: PerArm, gaps: PerArm, plays: int) -> PerRun:
    """No term of this sum is negative, so it loses no digits."""
    if plays == 1:
        return total(distribution * gaps)
    return total((distribution - (gaps < 0).astype(gaps.dtype)) * gaps)
