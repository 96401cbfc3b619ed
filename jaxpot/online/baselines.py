"""The classical learners for losses in [0, 1] whose distributions do not change."""

import abc
from typing import Any, ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._errors import require_all
from jaxpot.checks import count
from jaxpot.online.arms import Mask, PerArm, Sum, greatest, indicator, total
from jaxpot.online.inputs import SEVERAL_RUNS, checked_mask, checked_outcome
from jaxpot.online.interface import Learner
from jaxpot.printing import Brief
from jaxpot.simplex.draws import Words


class Tally(Brief):
    """The state of a baseline.

    Attributes:
        pulls: how many losses it has seen of each arm.
        losses: their sums.
    """

    pulls: Int[Array, "arms *runs"]
    losses: Sum


class Baseline(Learner):
    """A learner whose private methods also take a vector of runs, along every array's last axis.

    One that overrides `sample` also has `_draw(state, where, seed)`, of shape (1, *runs).
    """

    needs_unit_losses: ClassVar[bool] = True

    def init(self, arms: int, horizon: int | None = None) -> Tally:
        arms = count(arms, "arms", most=2**24)
        return Tally(jnp.zeros(arms, jnp.int32), Sum.zeros((arms,)))

    def probabilities(
        self, state: Tally, *, where: ArrayLike | None = None
    ) -> Float[Array, " arms"]:
        mask, requirements = checked_mask(where, _arms(state))
        return require_all(_distribution(self, state, mask), requirements)

    def update(
        self,
        state: Tally,
        arm: ArrayLike,
        loss: ArrayLike,
        probability: ArrayLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Tally:
        outcome = checked_outcome(self, _arms(state), arm, loss, probability)
        return require_all(
            _update(self, state, outcome.arm, outcome.loss, key), outcome.requirements
        )

    @abc.abstractmethod
    def _distribution(self, state: Tally, where: Mask | None) -> PerArm: ...

    def _advance(self, state: Tally, played: Mask, losses: PerArm, seed: Words) -> Tally:
        pulls = jnp.where(played, state.pulls + 1, state.pulls)
        return Tally(pulls, state.losses.add(jnp.where(played, losses, 0)))


def _arms(state: Tally) -> int:
    if state.pulls.ndim != 1:
        raise ValueError(SEVERAL_RUNS)
    return len(state.pulls)


@eqx.filter_jit
def _distribution(learner: Baseline, state: Tally, where: Mask | None) -> PerArm:
    return learner._distribution(state, where)


@eqx.filter_jit
def _update(learner: Baseline, state: Tally, arm: Array, loss: Array, key: Any) -> Tally:
    first, second = jax.random.bits(jax.random.key(0) if key is None else key, (2,), jnp.uint32)
    return learner._advance(state, indicator(arm[None], len(state.pulls)), loss, (first, second))


@final
class UCB(Baseline):
    def _distribution(self, state: Tally, where: Mask | None) -> PerArm:
        pulls = state.pulls.astype(float)
        log_t = fusion_barrier(jnp.log(total(pulls) + 1))
        index = jnp.where(
            pulls > 0, (jnp.sqrt(2 * log_t * pulls) - state.losses.value) / pulls, 1e9
        )
        index = fusion_barrier(index if where is None else jnp.where(where, index, -jnp.inf))
        best = (index == greatest(index)).astype(float)
        return best / total(best)


def ucb() -> UCB:
    """UCB."""
    return UCB()
