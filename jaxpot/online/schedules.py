"""Learning rates and mixes."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._errors import require
from jaxpot.online.arms import PerArm, PerRun, Sum, greatest, least, total
from jaxpot.online.inputs import as_floats, checked_delay
from jaxpot.online.parts import Round, Schedule, Step
from jaxpot.online.projection import project
from jaxpot.printing import brief
from jaxpot.simplex import Exponential, LogBarrier

ScheduleLike = ArrayLike | Callable[[Array], ArrayLike] | Schedule


def as_schedule(schedule: ScheduleLike, name: str, most: float = jnp.inf) -> Schedule:
    """A number is a constant, and a function is an optax schedule."""
    if isinstance(schedule, Schedule):
        return schedule
    if callable(schedule):
        return _OfCount(schedule)
    value = as_floats(schedule)
    if value.ndim:
        raise ValueError(f"`{name}` must be one number. Use `jax.vmap` to try several.")
    valid = (value >= 0) & (value <= most) & (value < jnp.inf)
    return _Constant(require(value, valid, f"`{name}` must be a finite number from 0 to {most}."))


def _of_each_run(function: Callable[[Array], Any], t: Array) -> PerRun:
    """A user's function of one round. With drawn delays, each run is in a round of its own."""
    return jax.vmap(function)(t) if jnp.ndim(t) else function(t)


class BuiltInSchedule(Schedule):
    """One that takes axes of runs, and whose state an estimate of 0 leaves as it is."""

    broadcasts: ClassVar[bool] = True


@final
class _Constant(BuiltInSchedule):
    constant: Array

    def value(self, state: None, round: Round) -> PerRun:
        return self.constant

    def __repr__(self) -> str:
        return brief(self.constant)


@final
class _OfCount(BuiltInSchedule):
    function: Callable

    def value(self, state: None, round: Round) -> PerRun:
        return _of_each_run(self.function, round.t - 1)

    def __repr__(self) -> str:
        return brief(self.function)


@final
class Anytime(BuiltInSchedule):
    r"""`scale * formula(arms, t)`, for the round $t$ from 1. The default formula is $1 / \sqrt{t}$.

    If each loss comes `delay` rounds late, that many are outstanding in every round. They are then
    added to $t$, divided by the number of arms $K$, which makes it $t (1 + \text{delay} / K)$.

    >>> learner = jp.bandits.INF(jp.Exponential(), jp.bandits.Anytime(2.0))
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.9442, 0.05581])
    """

    scale: Any = eqx.field(default=1.0, converter=as_floats)
    formula: Callable[[int, Array], Array] | None = None
    delay: int = eqx.field(default=0, static=True, kw_only=True, converter=checked_delay)

    def value(self, state: None, round: Round) -> PerRun:
        t = round.t.astype(float) * (1 + self.delay / round.arms)
        if self.formula is None:
            return self.scale * (1 / jnp.sqrt(t))
        return self.scale * _of_each_run(functools.partial(self.formula, round.arms), t)


@final
class Tuned(BuiltInSchedule):
    """The constant `formula(arms, horizon)`, for a learner that knows how long it will play.

    >>> rate = jp.bandits.Tuned(lambda arms, horizon: jnp.sqrt(arms / horizon))
    >>> learner = jp.bandits.INF(jp.Exponential(), rate)
    >>> learner.update(learner.init(arms=2, horizon=100), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.5702, 0.4298])
    """

    formula: Callable[[int, Array], Array]

    def value(self, state: None, round: Round) -> PerRun:
        if round.horizon is None:
            raise ValueError("This learner's rate depends on the number of rounds: pass `horizon`.")
        return self.formula(round.arms, round.horizon)


def _require_potential(round: Round, kind: type, name: str) -> None:
    if not isinstance(round.potential, kind) or round.plays > 1 or round.floor is not None:
        raise ValueError(f"{name} needs the {kind.__name__} potential, one play and no floor.")


@final
class AdaHedgeRate(BuiltInSchedule):
    r"""$\ln K / D$, where $D$ sums $\langle p, \ell \rangle + \ln(\sum p e^{-\eta \ell}) / \eta$.

    While $D$ is 0, all arms are tied, and the rate has no effect. It needs `Exponential`.

    >>> jp.bandits.adahedge().learning_rate
    AdaHedgeRate()
    """

    def init(self, round: Round) -> Sum:
        _require_potential(round, Exponential, "AdaHedgeRate")
        return Sum.zeros()

    def value(self, state: Sum, round: Round) -> PerRun:
        return jnp.log(round.arms) / jnp.where(state.value > 0, state.value, 1)

    def update(self, state: Sum, step: Step, estimate: PerArm) -> Sum:
        p, excess = step.probabilities, estimate - least(estimate)
        mean = total(p * excess)
        x = step.rate * (mean - excess)
        # From the scores, since a probability that has underflowed may matter again.
        exponent = step.scores + step.normalizer + x
        peak = greatest(exponent)
        large = peak > 1
        terms = jnp.exp(exponent - jnp.where(large, peak, 0))
        # The sum of p e^x is 1 plus second-order terms, which must not drown in rounding.
        series = x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))
        curved = jnp.where(abs(x) < _series_limit(x), p * series, terms - p * (1 + x))
        mass = total(fusion_barrier(jnp.where(large, terms, curved)))
        gap = (jnp.where(large, peak, 0) + jnp.log1p(jnp.where(large, mass - 1, mass))) / step.rate
        return state.add(fusion_barrier(jnp.where(state.value > 0, jnp.maximum(gap, 0), mean)))


def _series_limit(x: Array) -> float:
    """Where the error of a series up to x^5 meets that of the cancellation that it avoids."""
    return float(jnp.finfo(x.dtype).eps) ** (1 / 6)


@final
class ScaleFreeRate(BuiltInSchedule):
    r"""Putta and Agrawal's $K / (1 + S)$, for the log barrier.

    $S$ adds up the divergence, over $\eta$, from $p$ to where a mirror step would take it.

    >>> jp.bandits.putta_agrawal().learning_rate
    ScaleFreeRate()
    """

    def init(self, round: Round) -> Sum:
        _require_potential(round, LogBarrier, "ScaleFreeRate")
        return Sum.zeros()

    def value(self, state: Sum, round: Round) -> PerRun:
        return round.arms / (1 + state.value)

    def update(self, state: Sum, step: Step, estimate: PerArm) -> Sum:
        scores = fusion_barrier(step.scores - step.rate * estimate)
        moved, _ = project(step.round, scores - greatest(scores), step.normalizer)
        ratio = step.probabilities / moved
        z = ratio - 1
        series = z * z * (1 / 2 - z * (1 / 3 - z * (1 / 4 - z / 5)))
        terms = jnp.where(abs(z) < _series_limit(z), series, z - jnp.log(ratio))
        return state.add(total(fusion_barrier(terms)) / step.rate)


@final
class ScaleFreeMix(BuiltInSchedule):
    r"""Putta and Agrawal's $K / (2K + G)$, where $G$ adds up $\gamma_t |\hat\ell_t|$.

    >>> jp.bandits.putta_agrawal(option=2).mix
    ScaleFreeMix()
    """

    def init(self, round: Round) -> Sum:
        return Sum.zeros()

    def value(self, state: Sum, round: Round) -> PerRun:
        return round.arms / (2 * round.arms + state.value)

    def update(self, state: Sum, step: Step, estimate: PerArm) -> Sum:
        return state.add(step.mix * total(abs(estimate)))
