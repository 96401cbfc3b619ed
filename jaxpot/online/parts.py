"""What a learner is made of: the base classes of its parts, and what they are told.

A part of your own is written for a single run. The built-in ones also accept arrays with further
axes of runs after the arms, which is faster than `vmap`, and say so with `broadcasts`.
"""

import abc
from typing import Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from jaxpot.online.arms import PerArm, PerRun
from jaxpot.simplex import Potential


class Round(eqx.Module):
    """The setting of a round: its number `t`, from 1, and the `horizon`, if one was given."""

    t: Int[Array, ""]
    horizon: Float[Array, ""] | None
    arms: int = eqx.field(static=True)
    plays: int = eqx.field(static=True)
    potential: Potential
    floor: Float[Array, ""] | None

    @property
    def cap(self) -> float | None:
        return 1.0 if self.plays > 1 else None


class Step(eqx.Module):
    """What happened in a round.

    Attributes:
        round: its setting.
        rate, mix: its learning rate and its share of uniform exploration.
        scores, normalizer, probabilities: y, lambda and p = psi(y + lambda), before the mix.
        law: the probabilities after the mix, with which the arms were drawn.
        observed: the arms whose loss the learner saw.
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


class Schedule(eqx.Module):
    """A learning rate or mix, which may adapt to past rounds through a state of its own."""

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


class Aggregator(eqx.Module):
    """Turns past estimates of the losses into scores, which the potential makes probabilities."""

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


class Estimator(eqx.Module):
    """Estimates the loss of every arm from those observed: the played ones, unless `sees_all`."""

    broadcasts: ClassVar[bool] = False
    sees_all: ClassVar[bool] = False

    @abc.abstractmethod
    def estimate(self, step: Step) -> PerArm:
        """One estimate for each arm."""
