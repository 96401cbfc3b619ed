"""What the classical learners share: they tally each arm's losses, and play the best score."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._errors import require_all
from jaxpot.checks import count
from jaxpot.online import noise
from jaxpot.online.arms import Mask, PerArm, Sum, argmax_at_random, indicator
from jaxpot.online.inputs import SEVERAL_RUNS, checked_mask, checked_outcome
from jaxpot.online.interface import Learner
from jaxpot.printing import Brief
from jaxpot.simplex.draws import Words


class Tally(Brief):
    """The state of a baseline.

    Attributes:
        updates: how many losses it has seen.
        pulls: how many it has seen of each arm.
        losses: their sums.
    """

    updates: Int[Array, "*runs"]
    pulls: Int[Array, "arms *runs"]
    losses: Sum

    def rewards(self) -> PerArm:
        """The sums of 1 - loss, which keep their digits when they are far below `pulls`."""
        value, error = self.losses
        whole = value.astype(jnp.int32)
        fraction = value - whole.astype(value.dtype)
        return (self.pulls - whole).astype(value.dtype) - fraction - error

    def has_no_nan(self) -> Bool[Array, ""]:
        return ~jnp.isnan(self.losses.value).any()


class Baseline(Learner):
    """A learner for losses in [0, 1] whose distributions do not change.

    Its private methods also take a vector of runs, along every array's last axis.
    """

    needs_unit_losses: ClassVar[bool] = True

    def init(self, arms: int, horizon: int | None = None) -> Tally:
        """The state before the first round. The `horizon` is not used."""
        arms = count(arms, "arms", most=2**24)
        return Tally(jnp.int32(0), jnp.zeros(arms, jnp.int32), Sum.zeros((arms,)))

    def probabilities(
        self, state: Tally, *, where: ArrayLike | None = None
    ) -> Float[Array, " arms"]:
        """The chance that each arm is played next, if `where` marks the available ones."""
        mask, requirements = checked_mask(where, _arms(state))
        return require_all(_probabilities(self, state, mask), requirements)

    def sample(
        self,
        state: Tally,
        key: PRNGKeyArray,
        *,
        where: ArrayLike | None = None,
        context: Any = None,
    ) -> Int[Array, ""]:
        """The arm to play, among those that `where` marks. After traced bad input it is -1."""
        mask, requirements = checked_mask(where, _arms(state))
        return _sample(self, require_all(state, requirements), mask, key)

    def update(
        self,
        state: Tally,
        arm: ArrayLike,
        loss: ArrayLike,
        probability: ArrayLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Tally:
        """The state after learning that `arm` had this `loss`. The `probability` is not used.

        Only Thompson sampling reads the `key`, to round a fractional loss to 0 or 1. Without one,
        it hashes the state, the arm and the loss.
        """
        outcome = checked_outcome(self, _arms(state), arm, loss, probability)
        state = _update(self, state, outcome.arm, outcome.loss, key)
        return require_all(state, outcome.requirements)

    @abc.abstractmethod
    def _scores(self, state: Tally, seed: Words) -> PerArm:
        """The arm of the greatest score is played. None is -inf."""

    @abc.abstractmethod
    def _distribution(self, state: Tally, where: Mask | None) -> PerArm:
        """The chance that `_draw` gives each arm."""

    def _draw(self, state: Tally, where: Mask | None, seed: Words) -> Int[Array, "1 *runs"]:
        return argmax_at_random(available(self._scores(state, seed), where), seed)[None]

    def _counted(self, loss: Float[Array, "1 *runs"], seed: Words) -> Float[Array, "1 *runs"]:
        """What a loss adds to the tally."""
        return loss

    def _advance(self, state: Tally, arm: Int[Array, "1 *runs"], loss: Array, seed: Words) -> Tally:
        played, loss = indicator(arm, len(state.pulls)), fusion_barrier(self._counted(loss, seed))
        pulls = jnp.where(played, state.pulls + 1, state.pulls)
        return Tally(state.updates + 1, pulls, state.losses.add(jnp.where(played, loss, 0)))


def available(scores: PerArm, where: Mask | None) -> PerArm:
    """The scores, with -inf for the arms that cannot be played."""
    return fusion_barrier(scores if where is None else jnp.where(where, scores, -jnp.inf))


def _arms(state: Tally) -> int:
    if not isinstance(state, Tally):
        raise ValueError(f"`state` must come from this learner, not be a {type(state).__name__}.")
    if state.pulls.ndim != 1:
        raise ValueError(SEVERAL_RUNS)
    return len(state.pulls)


def _seed(key: PRNGKeyArray) -> Words:
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    return first, second


@eqx.filter_jit
def _probabilities(learner: Baseline, state: Tally, where: Mask | None) -> PerArm:
    return jnp.where(state.has_no_nan(), learner._distribution(state, where), jnp.nan)


@eqx.filter_jit
def _sample(learner: Baseline, state: Tally, where: Mask | None, key: PRNGKeyArray) -> Array:
    return jnp.where(state.has_no_nan(), learner._draw(state, where, _seed(key))[0], -1)


@eqx.filter_jit
def _update(
    learner: Baseline, state: Tally, arm: Array, loss: Array, key: PRNGKeyArray | None
) -> Tally:
    seed = _hash(state, arm, loss) if key is None else _seed(key)
    return learner._advance(state, arm[None], loss[None], seed)


def _hash(state: Tally, arm: Array, loss: Array) -> Words:
    """Words that differ from one update of a run to the next, and between runs that differ."""
    floats = jnp.stack([state.losses.value[arm], loss]).astype(jnp.float32)
    seed = noise.threefry(lax.bitcast_convert_type(floats, jnp.uint32), state.updates, arm)
    return noise.threefry(jnp.stack(seed), state.pulls[arm], 0)
