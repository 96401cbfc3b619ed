"""What the classical learners share: they tally each arm's losses, and play the best score."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._errors import require_all
from jaxpot.checks import check_type, count
from jaxpot.online import noise
from jaxpot.online.arms import Mask, PerArm, argmax_at_random, indicator
from jaxpot.online.inputs import SEVERAL_RUNS, checked_mask, checked_outcome
from jaxpot.online.interface import Learner
from jaxpot.printing import Brief
from jaxpot.simplex.draws import Words

_UNITS = 2**30


class Tally(Brief):
    """The state of a baseline.

    Attributes:
        updates: how many losses it has seen.
        pulls: how many it has seen of each arm.
        whole: the whole parts of their sums, which stay exact however many there are.
        fraction: the rest of the sums, in units of 2^-30.
        fault: 0, or NaN after traced bad input.
    """

    updates: Int[Array, "*runs"]
    pulls: Int[Array, "arms *runs"]
    whole: Int[Array, "arms *runs"]
    fraction: Int[Array, "arms *runs"]
    fault: Float[Array, "*runs"]

    def losses(self) -> PerArm:
        """The sum of each arm's losses."""
        return self.whole.astype(float) + self.fraction.astype(float) / _UNITS

    def rewards(self) -> PerArm:
        """The sum of 1 - loss for each arm."""
        return (self.pulls - self.whole).astype(float) - self.fraction.astype(float) / _UNITS


class Baseline(Learner):
    """A learner for losses in [0, 1] whose distributions do not change.

    Its private methods also take a vector of runs, along every array's last axis.
    """

    needs_unit_losses: ClassVar[bool] = True

    def init(self, arms: int, horizon: int | None = None) -> Tally:
        """The state before the first round. The `horizon` is not used."""
        arms = count(arms, "arms", most=2**24)
        pulls, whole, fraction = (jnp.zeros(arms, jnp.int32) for _ in range(3))
        return Tally(jnp.int32(0), pulls, whole, fraction, jnp.zeros(()))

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

    def _counted(self, losses: PerArm, seed: Words) -> PerArm:
        """What a loss adds to the tally."""
        return losses

    def _advance(
        self, state: Tally, played: Mask, losses: PerArm, seed: Words, *, coins: bool = False
    ) -> Tally:
        """The losses of `coins` are 0 or 1, which saves a pass over the fractions."""
        pulls = jnp.where(played, state.pulls + 1, state.pulls)
        if coins:
            whole = jnp.where(played, state.whole + losses.astype(jnp.int32), state.whole)
            return Tally(state.updates + 1, pulls, whole, state.fraction, state.fault)
        units = (self._counted(losses, seed) * _UNITS + 0.5).astype(jnp.int32)
        units = jnp.where(played, units, 0)
        # The carry is read off the new fraction, so that both can be updated in place.
        fraction = fusion_barrier((state.fraction + units) & (_UNITS - 1))
        whole = jnp.where(fraction < units, state.whole + 1, state.whole)
        return Tally(state.updates + 1, pulls, whole, fraction, state.fault)


def available(scores: PerArm, where: Mask | None) -> PerArm:
    """The scores, with -inf for the arms that cannot be played."""
    return fusion_barrier(scores if where is None else jnp.where(where, scores, -jnp.inf))


def _arms(state: Tally) -> int:
    check_type(state, Tally, "a `state` from this learner")
    if state.pulls.ndim != 1:
        raise ValueError(SEVERAL_RUNS)
    return len(state.pulls)


def _seed(key: PRNGKeyArray) -> Words:
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    return first, second


@eqx.filter_jit
def _probabilities(learner: Baseline, state: Tally, where: Mask | None) -> PerArm:
    return jnp.where(state.fault == 0, learner._distribution(state, where), jnp.nan)


@eqx.filter_jit
def _sample(learner: Baseline, state: Tally, where: Mask | None, key: PRNGKeyArray) -> Array:
    return jnp.where(state.fault == 0, learner._draw(state, where, _seed(key))[0], -1)


@eqx.filter_jit
def _update(
    learner: Baseline, state: Tally, arm: Array, loss: Array, key: PRNGKeyArray | None
) -> Tally:
    seed = _hash(state, arm, loss) if key is None else _seed(key)
    return learner._advance(state, indicator(arm[None], len(state.pulls)), loss[None], seed)


def _hash(state: Tally, arm: Array, loss: Array) -> Words:
    """Words that differ from one update of a run to the next, and between runs that differ."""
    floats = jnp.stack([state.losses()[arm], loss]).astype(jnp.float32)
    seed = noise.threefry(lax.bitcast_convert_type(floats, jnp.uint32), state.updates, arm)
    return noise.threefry(jnp.stack(seed), state.pulls[arm], 0)
