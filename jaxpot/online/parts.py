"""What a learner is made of: the base classes of its parts, and what they are told.

A part of your own is written for a single run. The built-in ones also accept arrays with further
axes of runs after the arms, which is faster than `vmap`, and say so with `broadcasts`.
"""

import abc
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from jaxpot.online.arms import PerArm, PerRun
from jaxpot.printing import Brief
from jaxpot.simplex import Potential


class Round(Brief):
    """The setting of a round, as the parts of a learner are told it.

    Attributes:
        t: its number, from 1.
        horizon: the number of rounds $T$ that the learner is tuned for, if one was given.
        arms: the number of arms $K$.
        plays: the number of arms $m$ played in a round.
        potential: the learner's potential.
        floor: its least probability, if it has one.
    """

    t: Int[Array, ""]
    horizon: Float[Array, ""] | None
    arms: int = eqx.field(static=True)
    plays: int = eqx.field(static=True)
    potential: Potential
    floor: Float[Array, ""] | None
    # Whether a normaliser takes a fixed number of steps, and is NaN if they do not suffice.
    _fixed_steps: bool = eqx.field(static=True, default=False, repr=False)

    @property
    def cap(self) -> float | None:
        """The most that one probability may be: 1 with several plays, and otherwise no limit."""
        return 1.0 if self.plays > 1 else None

    def mixed(self, probabilities: PerArm, mix: PerRun) -> PerArm:
        """The probabilities with a share `mix` of uniform play."""
        return (1 - mix) * probabilities + mix * (self.plays / self.arms)


class Step(Brief):
    r"""What happened in a round.

    Attributes:
        round: its setting.
        rate: its learning rate $\eta_t$.
        mix: its share $\gamma_t$ of uniform play.
        scores: $y$, of shape (arms,) like all below but the normaliser.
        normalizer: $\lambda$.
        probabilities: $p = \psi(y + \lambda)$, before the mix.
        law: the probabilities $w$ after the mix. Those of the arms played are as they were at the
            draw, however late their losses come.
        observed: whether the learner saw each arm's loss.
        losses: those losses, and 0 for the other arms.
    """

    round: Round
    rate: PerRun
    mix: PerRun
    scores: PerArm
    normalizer: PerRun
    probabilities: PerArm
    law: PerArm
    observed: Bool[Array, "arms *runs"]
    losses: PerArm


class Schedule(Brief):
    """A learning rate or mix, which may adapt to past rounds through a state of its own.

    Write it for one run. This one is the rate of AdaGrad:

    >>> class AdaGradRate(jp.bandits.Schedule):
    ...     def init(self, round):
    ...         return jnp.ones(())
    ...     def value(self, squares, round):
    ...         return squares**-0.5
    ...     def update(self, squares, step, estimate):
    ...         return squares + estimate @ estimate
    >>> learner = jp.bandits.INF(jp.Exponential(), AdaGradRate())
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.7098, 0.2902])
    """

    broadcasts: ClassVar[bool] = False

    def init(self, round: Round) -> Any:
        """The state before the first round."""
        return None

    @abc.abstractmethod
    def value(self, state: Any, round: Round) -> PerRun:
        """The value for this round."""

    def update(self, state: Any, step: Step, estimate: PerArm) -> Any:
        """The state after a round, given its estimate of the losses."""
        return state


class Aggregator(Brief):
    """Turns past estimates of the losses into scores, which the potential makes probabilities.

    Write it for one run: estimates and scores have shape (arms,).

    >>> class Forgetful(jp.bandits.Aggregator):
    ...     def init(self, round):
    ...         return jnp.zeros(round.arms)
    ...     def scores(self, sums, rate):
    ...         return -rate * sums
    ...     def update(self, sums, step, estimate):
    ...         return 0.99 * sums + estimate
    >>> learner = jp.bandits.INF(jp.Exponential(), 0.5, aggregator=Forgetful())
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.7311, 0.2689])
    """

    broadcasts: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, round: Round) -> Any:
        """The state before the first round."""

    @abc.abstractmethod
    def scores(self, state: Any, rate: PerRun) -> PerArm:
        """The scores for a round with this learning rate. Higher is better."""

    @abc.abstractmethod
    def update(self, state: Any, step: Step, estimate: PerArm) -> Any:
        """The state after a round, given its estimate of the losses."""


class Estimator(Brief):
    """Estimates the loss of every arm from those observed: the played ones, unless `sees_all`.

    Write it for one run: the estimate has shape (arms,).

    >>> class Truncated(jp.bandits.Estimator):
    ...     def estimate(self, step):
    ...         return step.losses / jnp.maximum(step.law, 0.01)
    >>> learner = jp.bandits.INF(jp.Exponential(), 0.5, estimator=Truncated())
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.7311, 0.2689])
    """

    broadcasts: ClassVar[bool] = False
    sees_all: ClassVar[bool] = False

    @abc.abstractmethod
    def estimate(self, step: Step) -> PerArm:
        """One estimate for each arm."""
