"""Learners that predict each arm's loss from the context: SquareCB, greedy play and LinUCB."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpot._errors import require, require_all
from jaxpot.checks import WrongType, check_type, count
from jaxpot.online.arms import Mask, PerArm, total
from jaxpot.online.contextual import (
    ContextualLearner,
    ContextualState,
    arms_of,
    check_fit,
    checked_context,
    checked_floats,
)
from jaxpot.online.regressors import GradientDescent, LeastMeanSquares, Regressor, Ridge
from jaxpot.printing import brief
from jaxpot.simplex import LogBarrier, Potential

_DIVERGED = (
    "The regressor has diverged: its predictions are not finite. Lower the optimiser's learning "
    "rate, or scale the contexts and the losses down."
)


class RegressionLearner(ContextualLearner):
    """A learner that fits a regression of the loss, and needs no importance weights."""

    _not_finite: ClassVar[str] = _DIVERGED
    regressor: eqx.AbstractVar[Regressor]

    def predict(self, state: ContextualState, context: Any) -> Float[Array, " arms"]:
        """The loss that it expects of each arm in this context."""
        arms_of(state)
        context, requirements = checked_context(context)
        losses = require_all(_predict(self, state, context), requirements)
        return self._if_finite(losses, jnp.isfinite(losses).all())

    def update(
        self,
        state: ContextualState,
        arm: ArrayLike,
        loss: ArrayLike,
        probability: ArrayLike | None = None,
        *,
        context: Any = None,
    ) -> ContextualState:
        """The state after learning that `arm` had this `loss` in this `context`.

        The `probability` is not used. Bad input raises, or makes the state NaN if it is traced.
        """
        return self._checked_update(state, arm, loss, context, probability)

    def _first_fit(self, arms: int, horizon: int | None) -> Any:
        return self.regressor.init(arms)

    def _next_fit(
        self, state: ContextualState, arm: Array, loss: Array, context: Any, *_: Any
    ) -> Any:
        return self.regressor.update(state, arm, loss, context)


@eqx.filter_jit
def _predict(learner: RegressionLearner, state: ContextualState, context: Any) -> PerArm:
    check_fit(learner, state)
    return learner.regressor.predict(state, context)


@final
class SquareCB(RegressionLearner):
    """What `square_cb` returns."""

    _not_finite: ClassVar[str] = f"{_DIVERGED} A `gamma` below 0 or NaN has the same effect."
    regressor: Regressor
    potential: Potential
    gamma: Array | Callable[[Array], ArrayLike] | None

    def _distribution(self, state: ContextualState, context: Any, where: Mask | None) -> PerArm:
        scores = -self._gamma(state) * _gaps(self.regressor.predict(state, context), where)
        if isinstance(self.potential, LogBarrier):
            return _log_barrier(scores if where is None else jnp.where(where, scores, -jnp.inf))
        return self.potential.probabilities(scores, where=where)

    def _gamma(self, state: ContextualState) -> Float[Array, ""]:
        if self.gamma is None:
            return 10 * jnp.sqrt(state.arms * (state.updates + 1).astype(float))
        if not callable(self.gamma):
            return self.gamma
        gamma = jnp.asarray(self.gamma(state.updates), float)
        if gamma.ndim:
            raise ValueError(f"`gamma` must return one number, not shape {gamma.shape}.")
        return jnp.where(gamma >= 0, gamma, jnp.nan)


@final
class Greedy(RegressionLearner):
    """What `greedy` returns."""

    regressor: Regressor

    def _distribution(self, state: ContextualState, context: Any, where: Mask | None) -> PerArm:
        return _uniform_on_least(self.regressor.predict(state, context), where)


@final
class LinUCB(RegressionLearner):
    """What `lin_ucb` returns."""

    _not_finite: ClassVar[str] = "The ridge regression overflowed. Scale the contexts down."
    regressor: Ridge  # pyright: ignore[reportIncompatibleVariableOverride]
    alpha: Array

    def _distribution(self, state: ContextualState, context: Any, where: Mask | None) -> PerArm:
        bonus = self.alpha * self.regressor.widths(state, context)
        return _uniform_on_least(self.regressor.predict(state, context) - bonus, where)


def _gaps(losses: PerArm, where: Mask | None) -> PerArm:
    """How far each loss is above the least that is available. All are NaN if one is not finite."""
    least = jnp.min(losses, where=where, initial=jnp.inf)
    return jnp.where(jnp.isfinite(losses).all(), losses - least, jnp.nan)


def _log_barrier(scores: PerArm) -> PerArm:
    """`LogBarrier().probabilities` of scores whose greatest is 0, with no loop and no branch.

    Under `vmap`, a solver's rare fallback would be entered in every round. None is needed here:
    from -1, Newton's steps never overshoot, and at worst they double the shift until it nears √K.
    """
    potential, shift = LogBarrier(), -1.0
    for _ in range(math.ceil(math.log2(len(scores)) / 2) + jnp.finfo(scores.dtype).bits // 16):
        p, slopes = potential.psi_and_slope(scores + shift)
        shift -= potential.newton_step(total(p), total(slopes), 1.0)
    p = potential.psi(scores + shift)
    return p / total(p)


def _uniform_on_least(losses: PerArm, where: Mask | None) -> PerArm:
    gaps = _gaps(losses, where)
    available = True if where is None else where
    # XLA may compute the losses twice and round them differently, so that no gap is exactly 0.
    first = jnp.argmin(jnp.where(available, losses, jnp.inf))
    best = ((gaps == 0) | (jnp.arange(len(gaps), dtype=first.dtype) == first)) & available
    return jnp.where(jnp.isnan(gaps), jnp.nan, jnp.where(best, 1 / best.sum(dtype=float), 0))


def square_cb(
    *,
    features: int | None = None,
    model: Any = None,
    optimizer: Any = None,
    potential: Potential | None = None,
    gamma: ArrayLike | Callable[[Array], ArrayLike] | None = None,
) -> SquareCB:
    r"""SquareCB (Foster and Rakhlin 2020): play an arm less, the more loss is predicted for it.

    For predicted losses $\hat y$ it plays `potential.probabilities` of $-\gamma \hat y$. With the
    log barrier, that is $p_i = 1 / (\lambda + \gamma \hat y_i)$. Pass either `features`, or a
    `model` and an `optimizer`.

    Args:
        features: the length of a context, for a linear model that needs no tuning or scaling.
        model: an equinox model that maps one context to the losses of all arms, shape (arms,).
        optimizer: an optax optimiser. It takes one step on the squared error of each loss.
        potential: the link from predictions to probabilities; `LogBarrier()` by default.
        gamma: how greedy the play is: a number, or an optax schedule of the count of updates.
            The default, $10 \sqrt{K t}$ for $K$ arms in round $t$, suits losses of about unit size.

    >>> learner = jp.bandits.square_cb(features=2, gamma=3.0)
    >>> state = learner.update(learner.init(arms=2), arm=0, loss=0.0, context=[0.5, 2.0])
    >>> state = learner.update(state, arm=1, loss=1.0, context=[0.5, 2.0])
    >>> print(f"{learner.probabilities(state, context=[0.5, 2.0])[1]:.4f}")
    0.2324
    """
    potential = LogBarrier() if potential is None else potential
    check_type(potential, Potential, "a potential such as `LogBarrier()`")
    if not (gamma is None or callable(gamma)):
        gamma = _size(gamma, "gamma")
    return SquareCB(_regressor(features, model, optimizer), potential, gamma)


def greedy(*, features: int | None = None, model: Any = None, optimizer: Any = None) -> Greedy:
    """Play the arm of least predicted loss, and break ties at random. It never explores.

    The arguments are those of `square_cb`.

    >>> learner = jp.bandits.greedy(features=2)
    >>> state = learner.update(learner.init(arms=3), arm=0, loss=0.0, context=[0.5, 2.0])
    >>> state = learner.update(state, arm=1, loss=1.0, context=[0.5, 2.0])
    >>> print(learner.probabilities(state, context=[0.5, 2.0]))
    [0.5 0.  0.5]
    """
    return Greedy(_regressor(features, model, optimizer))


def lin_ucb(*, features: int, alpha: ArrayLike = 1.0, regularization: ArrayLike = 1.0) -> LinUCB:
    r"""LinUCB (Li et al. 2010): play the least $\theta_i^\top x - \alpha \sqrt{x^\top A_i^{-1} x}$.

    Here $x$ is the context with a 1 appended, $\theta_i$ the ridge regression of arm $i$'s losses,
    and $A_i = \lambda I + \sum x x^\top$ over its rounds. A round costs arms × features².

    Args:
        features: the length of a context.
        alpha: how much it explores. About the standard deviation of a loss is usually best.
        regularization: the ridge penalty $\lambda$.

    >>> learner = jp.bandits.lin_ucb(features=2)
    >>> state = learner.update(learner.init(arms=2), arm=1, loss=1.0, context=[1.0, 1.0])
    >>> print(f"{learner.predict(state, [1.0, 1.0])[1]:.2f}")
    0.75
    """
    penalty = _size(regularization, "regularization")
    penalty = require(penalty, penalty > 0, "`regularization` must be above 0.")
    return LinUCB(Ridge(count(features, "features"), penalty), _size(alpha, "alpha"))


def _size(value: ArrayLike, name: str) -> Array:
    size = checked_floats(value, name)
    valid = size.ndim == 0 and (size >= 0) & (size < jnp.inf)
    return require(size, valid, f"`{name}` must be one finite number, at least 0.")


def _regressor(features: int | None, model: Any, optimizer: Any) -> Regressor:
    if features is not None and model is None and optimizer is None:
        return LeastMeanSquares(count(features, "features"))
    if features is not None or model is None or optimizer is None:
        raise ValueError(
            "Pass either `features`, for a linear model, or both a `model` and an `optimizer`."
        )
    if not (callable(model) and any(map(eqx.is_inexact_array, jax.tree.leaves(model)))):
        raise WrongType(f"`model` must be an equinox model with weights, not {brief(model)}.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise WrongType(f"`optimizer` must be like `optax.adam(1e-3)`, not {brief(optimizer)}.")
    return GradientDescent(model, optimizer)
