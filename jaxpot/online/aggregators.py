"""Follow the regularised leader, and mirror descent."""

from typing import ClassVar, NamedTuple, final

import jax.numpy as jnp

from jaxpot.online.arms import PerArm, PerRun, Sum, greatest, least
from jaxpot.online.parts import Aggregator, Round, Step
from jaxpot.online.projection import lowest_score


class RelativeSums(NamedTuple):
    """Sums that matter only up to a constant, and the `anchor` that they are measured from.

    The anchor is the leading sum, so the arms that matter keep their digits however long the run.
    With several plays it is the last of the arms that are likely to be played.
    """

    sums: Sum
    anchor: PerRun

    @classmethod
    def zeros(cls, arms: int) -> "RelativeSums":
        return cls(Sum.zeros((arms,)), jnp.zeros(()))

    @property
    def gaps(self) -> PerArm:
        return self.sums.value - self.anchor

    @property
    def unmoved(self) -> "RelativeSums":
        """The sums of an arm that was at the last anchor, and has had no loss since."""
        return RelativeSums(Sum.zeros(), self.anchor)

    def subtract(self, amount: PerArm, step: Step) -> "RelativeSums":
        sums = self.sums.add(-amount - self.anchor)
        anchor = greatest(sums.value)
        if step.round.plays > 1:
            likely = jnp.where(step.probabilities >= 0.5, sums.value, jnp.inf)
            anchor = jnp.minimum(least(likely), anchor)
        return RelativeSums(sums, anchor)


@final
class FTRL(Aggregator):
    r"""Follow the regularised leader: the scores are $-\eta_t \sum_{s<t} \hat\ell_s$.

    >>> learner = jp.bandits.INF(jp.Exponential(), 0.5, aggregator=jp.bandits.FTRL())
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.7311, 0.2689])
    """

    broadcasts: ClassVar[bool] = True

    def init(self, round: Round) -> RelativeSums:
        return RelativeSums.zeros(round.arms)

    def scores(self, state: RelativeSums, rate: PerRun) -> PerArm:
        return rate * state.gaps

    def update(self, state: RelativeSums, step: Step, estimate: PerArm) -> RelativeSums:
        return state.subtract(estimate, step)


@final
class OMD(Aggregator):
    r"""Online mirror descent: the scores are $\psi^{-1}(p_t) - \eta_t \hat\ell_t$.

    With `lazy=True` they are $-\sum_{s<t} \eta_s \hat\ell_s$. The two differ only where a
    probability is clipped: at a floor, at 1 with several plays, or at 0 by a sparse potential.

    >>> learner = jp.bandits.INF(jp.Exponential(), 0.5, aggregator=jp.bandits.OMD(), floor=0.3)
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.7, 0.3])
    """

    broadcasts: ClassVar[bool] = True
    lazy: bool = False

    def init(self, round: Round) -> RelativeSums:
        return RelativeSums.zeros(round.arms)

    def scores(self, state: RelativeSums, rate: PerRun) -> PerArm:
        return state.gaps

    def update(self, state: RelativeSums, step: Step, estimate: PerArm) -> RelativeSums:
        if not self.lazy:
            state = _clipped(state, step)
        return state.subtract(step.rate * estimate, step)


def _clipped(state: RelativeSums, step: Step) -> RelativeSums:
    """Move the scores of clipped arms to the edge at which they were clipped."""
    potential, floor, cap = step.round.potential, step.round.floor, step.round.cap
    low = lowest_score(potential) if floor is None else potential.inverse(floor)
    high = None if cap is None else potential.inverse(jnp.asarray(cap))
    if low is None and high is None:
        return state
    low, high = (None if u is None else u - step.normalizer + state.anchor for u in (low, high))
    value = jnp.clip(state.sums.value, low, high)
    error = jnp.where(value == state.sums.value, state.sums.error, 0)
    return RelativeSums(Sum(value, error), state.anchor)
