"""Estimates of the losses. Arm i is drawn with probability w_i, and 1_i says whether it was."""

from typing import ClassVar, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxpot._errors import require
from jaxpot.online.arms import PerArm
from jaxpot.online.inputs import as_floats
from jaxpot.online.parts import Estimator, Step


def _weighted(step: Step, losses: PerArm, weights: PerArm) -> PerArm:
    # An arm that was not drawn may have probability 0.
    return jnp.where(step.observed, losses, 0) / jnp.where(step.observed, weights, 1)


def _ratio(value: ArrayLike) -> Array:
    ratio = as_floats(value)
    return require(ratio, ratio.ndim == 0 and ratio >= 0, "`ratio` must be one number, at least 0.")


@final
class FullInformation(Estimator):
    r"""The learner sees the loss of every arm: $\hat\ell = \ell$.

    >>> learner = jp.bandits.INF(jp.Exponential(), 0.5, estimator=jp.bandits.FullInformation())
    >>> learner.update(learner.init(arms=2), arm=None, loss=[0.0, 1.0])
    LearnerState(rounds=1, probabilities=[0.6225, 0.3775])
    """

    broadcasts: ClassVar[bool] = True
    sees_all: ClassVar[bool] = True

    def estimate(self, step: Step) -> PerArm:
        return step.losses


@final
class ImportanceWeighted(Estimator):
    r"""The unbiased estimate $1_i \ell_i / w_i$, the default.

    Here $w$ is the sampling distribution, and $1_i$ says whether arm $i$ was drawn.

    >>> learner = jp.bandits.INF(jp.Exponential(), 0.5, estimator=jp.bandits.ImportanceWeighted())
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.7311, 0.2689])
    """

    broadcasts: ClassVar[bool] = True

    def estimate(self, step: Step) -> PerArm:
        return _weighted(step, step.losses, step.law)


@final
class ImplicitExploration(Estimator):
    r"""The estimate $1_i \ell_i / (w_i + \beta_t)$, where $\beta_t$ is `ratio` times the rate.

    >>> learner = jp.bandits.INF(jp.Exponential(), 0.5, estimator=jp.bandits.ImplicitExploration())
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.6608, 0.3392])
    """

    broadcasts: ClassVar[bool] = True
    ratio: ArrayLike = eqx.field(default=0.5, converter=_ratio)

    def estimate(self, step: Step) -> PerArm:
        return _weighted(step, step.losses, step.law + self.ratio * step.rate)


@final
class ReducedVariance(Estimator):
    r"""The unbiased estimate $b_i + 1_i (\ell_i - b_i) / w_i$, for losses in [0, 1].

    The baseline $b_i$ is 1/2 where $w_i \ge \eta_t^2$, and 0 elsewhere.

    >>> learner = jp.bandits.INF(jp.Exponential(), 0.5, estimator=jp.bandits.ReducedVariance())
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.6225, 0.3775])
    """

    broadcasts: ClassVar[bool] = True

    def estimate(self, step: Step) -> PerArm:
        # With late feedback `law` depends on the arm drawn, which would bias the estimate.
        law = step.round.mixed(step.probabilities, step.mix)
        baseline = jnp.where(law >= step.rate**2, 0.5, 0.0)
        return baseline + _weighted(step, step.losses - baseline, step.law)
