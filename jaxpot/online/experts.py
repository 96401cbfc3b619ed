"""EXP4: an INF over experts, each of which advises a distribution on the arms."""

from collections.abc import Callable
from typing import Any, ClassVar, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpot._errors import require
from jaxpot.checks import check_type, count
from jaxpot.online.arms import Mask, PerArm
from jaxpot.online.contextual import ContextualLearner, ContextualState, applied, arms_of
from jaxpot.online.learner import INF, LearnerState, is_mixed
from jaxpot.online.presets import hedge
from jaxpot.online.projection import is_sparse
from jaxpot.online.schedules import Anytime

# How far from 1 the sum of an expert's advice may be, which allows for half precision.
_ROUNDING = 1e-2
_SPARSE = (
    "A sparse potential gives some experts probability 0, and the arms that only they advise would "
    "never be seen again. Give the forecaster a `floor` or a `mix`."
)


@final
class Exp4(ContextualLearner):
    """What `exp4` returns. Its `state.fit` is the state of the forecaster."""

    needs_unit_losses: ClassVar[bool] = True
    _not_finite: ClassVar[str] = (
        "Each row of what `advice` returns must be a distribution on the arms, with no NaN or "
        "negative entry and a sum of 1, and an arm that was played must have had a chance."
    )
    advice: Callable[[Any], ArrayLike]
    experts: int = eqx.field(static=True)
    forecaster: INF | None

    def weights(self, state: ContextualState) -> Float[Array, " experts"]:
        """The chance that each expert is followed in the next round."""
        return self._forecaster(arms_of(state)).probabilities(state.fit)

    def update(
        self,
        state: ContextualState,
        arm: ArrayLike,
        loss: ArrayLike,
        probability: ArrayLike | None = None,
        *,
        context: Any = None,
        where: ArrayLike | None = None,
    ) -> ContextualState:
        """The state after learning that `arm` had this `loss`, given the draw's `context`.

        Pass the `probability` that `arm` had at the draw, unless it was drawn from this very state,
        and the mask `where` if the draw had one.
        """
        return self._checked_update(state, arm, loss, context, probability, where)

    def _first_fit(self, arms: int, horizon: int | None) -> LearnerState:
        forecaster = self._forecaster(arms)
        fit = forecaster.init(self.experts, horizon)
        floored = forecaster.floor is not None and forecaster.floor > 0
        dense = jnp.logical_not(is_sparse(forecaster.potential))
        return require(fit, dense | floored | is_mixed(forecaster, fit), _SPARSE)

    def _distribution(self, state: ContextualState, context: Any, where: Mask | None) -> PerArm:
        advice = self._advice(context, state.arms, where)
        return jnp.dot(self.weights(state), advice, precision="highest")

    def _next_fit(
        self,
        state: ContextualState,
        arm: Array,
        loss: Array,
        context: Any,
        probability: Array | None,
        where: Mask | None,
    ) -> LearnerState:
        if probability is None:
            probability = self._distribution(state, context, where)[arm]
        estimates = self._advice(context, state.arms, where)[:, arm] * (loss / probability)
        return self._forecaster(state.arms).update(state.fit, None, estimates)

    def _advice(self, context: Any, arms: int, where: Mask | None) -> Float[Array, "experts arms"]:
        """Each expert's distribution on the available arms: uniform, if it advises none of them."""
        advice = applied(self.advice, "advice", context, (self.experts, arms))
        valid = (advice >= 0).all() & (abs(advice.sum(1) - 1) <= _ROUNDING).all()
        if where is not None:
            available = where[None].astype(float)
            advice = advice * available
            advice = jnp.where(advice.sum(1, keepdims=True) > 0, advice, available)
        return jnp.where(valid, advice / advice.sum(1, keepdims=True), jnp.nan)

    def _forecaster(self, arms: int) -> INF:
        return self.forecaster or hedge(learning_rate=Anytime(arms**-0.5, _rate))


def _rate(experts: int, t: Array) -> Array:
    return jnp.sqrt(jnp.log(experts) / t)


def exp4(
    advice: Callable[[Any], ArrayLike], *, experts: int, forecaster: INF | None = None
) -> Exp4:
    r"""EXP4 (Auer et al. 2002): learn which expert to follow, from losses in [0, 1].

    It draws an arm from a weighted mean $p$ of the experts' advice. An expert that gave the drawn
    arm $i$ the chance $\xi_i$ is charged $\xi_i \ell / p_i$, an unbiased estimate of its loss.

    Args:
        advice: maps a context to one distribution for each expert, of shape (experts, arms).
        experts: their number $N$.
        forecaster: the `INF` that weighs the experts, with full information, such as `adahedge()`.
            By default it is Hedge at the rate $\sqrt{\ln N / (K t)}$, for $K$ arms in round $t$.

    >>> learner = jp.bandits.exp4(lambda x: jnp.stack([x, 1 - x]), experts=2)
    >>> state = learner.update(learner.init(arms=2), arm=1, loss=1.0, context=[1.0, 0.0])
    >>> print(f"{learner.weights(state)[0]:.4f}")
    0.6969
    """
    check_type(advice, Callable, "a function of the context as `advice`")
    check_type(forecaster, INF | None, "an `INF` such as `hedge()` as `forecaster`")
    if forecaster is not None and not (forecaster.sees_all and forecaster.plays == 1):
        raise ValueError("`forecaster` must have full information and one play, as `hedge()` has.")
    return Exp4(advice, count(experts, "experts"), forecaster)
