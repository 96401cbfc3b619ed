"""The published learners, as choices of parts. K is the number of arms, and T the horizon.

Losses are in [0, 1] unless stated. Each preset with a formula for its rate takes `learning_rate`
to replace it.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxpot.online.aggregators import OMD
from jaxpot.online.estimators import FullInformation, ImplicitExploration, ReducedVariance
from jaxpot.online.learner import INF
from jaxpot.online.parts import Schedule
from jaxpot.online.schedules import (
    AdaHedgeRate,
    Anytime,
    ScaleFreeMix,
    ScaleFreeRate,
    ScheduleLike,
    Tuned,
)
from jaxpot.online.semibandit import SemiBanditHybrid
from jaxpot.simplex import Exponential, LogBarrier, Tsallis


def _given(rate: ScheduleLike | None, default: Schedule) -> ScheduleLike:
    return default if rate is None else rate


# Named functions, not lambdas, so that two calls of a preset share one compiled program.
def _hedge_rate(arms: int, horizon: Array) -> Array:
    return jnp.sqrt(8 * jnp.log(arms) / horizon)


def _exp3_rate(arms: int, t: Array) -> Array:
    return jnp.sqrt(jnp.log(arms) / (arms * t))


def _exp3_ix_rate(arms: int, horizon: Array) -> Array:
    return jnp.sqrt(2 * jnp.log(arms + 1) / (arms * horizon))


def _poly_rate(arms: int, horizon: Array) -> Array:
    return jnp.sqrt(8 / horizon)


def _log_barrier_rate(arms: int, horizon: Array) -> Array:
    return jnp.sqrt(2 * arms * jnp.log(horizon) / horizon)


def _scale_free_mix(arms: int, t: Array) -> Array:
    return jnp.sqrt(arms / jnp.maximum(t - 1, 4 * arms))


def hedge(*, learning_rate: ScheduleLike | None = None) -> INF:
    r"""Exponential weights with full information, at the rate $\sqrt{8 \ln K / T}$.

    In every preset, $K$ is the number of arms, $T$ the horizon and $t$ the round, and
    `learning_rate` replaces the formula.

    >>> learner = jp.bandits.hedge()
    >>> learner.update(learner.init(arms=2, horizon=100), arm=None, loss=[0.0, 1.0])
    LearnerState(rounds=1, probabilities=[0.5586, 0.4414])
    """
    rate = _given(learning_rate, Tuned(_hedge_rate))
    return INF(Exponential(), rate, estimator=FullInformation())


def adahedge() -> INF:
    """Hedge that tunes itself, for any real losses (de Rooij et al. 2014).

    >>> learner = jp.bandits.adahedge()
    >>> learner.update(learner.init(arms=2), arm=None, loss=[0.0, 1.0])
    LearnerState(rounds=1, probabilities=[0.8, 0.2])
    """
    return INF(Exponential(), AdaHedgeRate(), estimator=FullInformation())


def exp3(*, learning_rate: ScheduleLike | None = None, delay: int = 0) -> INF:
    r"""Exponential weights with bandit feedback, at the rate $\sqrt{\ln K / (K t)}$.

    For losses that come `delay` rounds late, the rate is $\sqrt{\ln K / ((K + \text{delay}) t)}$.

    >>> learner = jp.bandits.exp3()
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.6969, 0.3031])
    """
    return INF(Exponential(), _given(learning_rate, Anytime(formula=_exp3_rate, delay=delay)))


def exp3_ix(*, learning_rate: ScheduleLike | None = None) -> INF:
    r"""Exp3 with implicit exploration (Neu 2015), at the rate $\sqrt{2 \ln(K + 1) / (K T)}$.

    >>> learner = jp.bandits.exp3_ix()
    >>> learner.update(learner.init(arms=2, horizon=100), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.5473, 0.4527])
    """
    rate = _given(learning_rate, Tuned(_exp3_ix_rate))
    return INF(Exponential(), rate, estimator=ImplicitExploration())


def poly_inf(*, learning_rate: ScheduleLike | None = None) -> INF:
    r"""Poly-INF with exponent 2 (Audibert, Bubeck and Lugosi 2011), at the rate $\sqrt{8 / T}$.

    >>> learner = jp.bandits.poly_inf()
    >>> learner.update(learner.init(arms=2, horizon=100), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.5976, 0.4024])
    """
    return INF(Tsallis(0.5), _given(learning_rate, Tuned(_poly_rate)))


def tsallis_inf(
    *, reduced_variance: bool = False, learning_rate: ScheduleLike | None = None, delay: int = 0
) -> INF:
    r"""Tsallis-INF (Zimmert and Seldin 2021), for stochastic and adversarial losses alike.

    The rate is $2 / \sqrt{t}$, or $4 / \sqrt{t}$ with the reduced-variance estimator. `delay`
    lowers it for late feedback, as in `Anytime`.

    >>> learner = jp.bandits.tsallis_inf()
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.8406, 0.1594])
    """
    rate = _given(learning_rate, Anytime(4.0 if reduced_variance else 2.0, delay=delay))
    return INF(Tsallis(0.5), rate, estimator=ReducedVariance() if reduced_variance else None)


def log_barrier(*, learning_rate: ScheduleLike | None = None) -> INF:
    r"""Mirror descent with the log barrier, at the rate $\sqrt{2 K \ln T / T}$.

    >>> learner = jp.bandits.log_barrier()
    >>> learner.update(learner.init(arms=2, horizon=100), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.6028, 0.3972])
    """
    return INF(LogBarrier(), _given(learning_rate, Tuned(_log_barrier_rate)), aggregator=OMD())


def putta_agrawal(option: int = 1) -> INF:
    r"""The scale-free learner of Putta and Agrawal (2022), for any real losses.

    Option 1 mixes in $\min(1/2, \sqrt{K / (t - 1)})$ of uniform play; option 2 adapts the mix.

    >>> learner = jp.bandits.putta_agrawal()
    >>> learner.update(learner.init(arms=2), arm=1, loss=1.0)
    LearnerState(rounds=1, probabilities=[0.7628, 0.2372])
    """
    if option not in (1, 2):
        raise ValueError(f"`option` must be 1 or 2, not {option!r}.")
    mix = Anytime(formula=_scale_free_mix) if option == 1 else ScaleFreeMix()
    return INF(LogBarrier(), ScaleFreeRate(), mix=mix)


def osmd(plays: int, *, lazy: bool = False, learning_rate: ScheduleLike | None = None) -> INF:
    r"""Mirror descent on `plays` arms at once (Audibert et al. 2014), at rate $\sqrt{8 / T}$.

    `lazy` is that of `OMD`.

    >>> learner = jp.bandits.osmd(plays=2)
    >>> learner.update(learner.init(arms=3, horizon=100), arm=[0, 1], loss=[0.0, 1.0])
    LearnerState(rounds=1, probabilities=[0.7365, 0.5271, 0.7365])
    """
    rate = _given(learning_rate, Tuned(_poly_rate))
    return INF(Tsallis(0.5), rate, aggregator=OMD(lazy), plays=plays)


def hybrid(
    plays: int, *, weight: ArrayLike = 1.0, learning_rate: ScheduleLike | None = None
) -> INF:
    r"""The semi-bandit learner of Zimmert, Luo and Wei (2019), at the rate $2 / \sqrt{t}$.

    `weight` is that of `SemiBanditHybrid`. The default suits `plays` up to half the arms.

    >>> learner = jp.bandits.hybrid(plays=2)
    >>> learner.update(learner.init(arms=4), arm=[0, 1], loss=[0.0, 1.0])
    LearnerState(rounds=1, probabilities=[0.6526, 0.04222, 0.6526, 0.6526])
    """
    return INF(SemiBanditHybrid(weight), _given(learning_rate, Anytime(2.0)), plays=plays)
