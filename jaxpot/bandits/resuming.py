"""Whether a simulation can go on from a state, and the regret when the environment changes."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpot._errors import Requirement, is_traced
from jaxpot.bandits.environments import Environment, Oblivious, has_constant_gaps
from jaxpot.bandits.feedback import shapes_of_queue
from jaxpot.bandits.regret import Comparator, gaps_of
from jaxpot.bandits.rehearsal import Rehearsal
from jaxpot.bandits.results import DelayedState, SimulationState
from jaxpot.bandits.scenes import start_of
from jaxpot.online.arms import Sum
from jaxpot.online.contextual import ContextualState
from jaxpot.online.experts import Exp4
from jaxpot.online.interface import Learner
from jaxpot.online.learner import INF, LearnerState
from jaxpot.online.schedules import Tuned

_OTHER_ENVIRONMENT = (
    "`state` comes from another kind of environment than this one, or from other means. Regret "
    "carries over to new means only from `result.state` as `simulate` returned it, outside `jit`. "
    "Otherwise write one `Environment` that changes with the round."
)


def remember(state: SimulationState, environment: Environment) -> None:
    """Note the means behind a state's one sum of regret.

    The note is no leaf, so that saved states keep their format. A copy of the state loses it.
    """
    if has_constant_gaps(environment):
        object.__setattr__(state, "_played_against", environment)


def check_state(
    learner: Learner,
    environment: Environment,
    state: SimulationState,
    shape: tuple[int, ...],
    rehearsal: Rehearsal,
) -> None:
    """Refuse a state that comes from another kind of simulation."""
    if state.counts.shape != shape:
        raise ValueError(
            f"`state` has the shape {state.counts.shape}, as (*instances, runs, arms), but this "
            f"call asks for {shape}."
        )
    fresh = eqx.filter_eval_shape(learner.init, shape[-1], 1)
    if jax.tree.structure(fresh) != jax.tree.structure(state.learner):
        raise ValueError("`state` comes from a learner with other parts than this one.")
    queue, run_axes = state.queue if isinstance(state, DelayedState) else None, len(shape) - 1
    if type(environment).init is not Environment.init:
        _check_environment(environment, state.environment, run_axes)
    delay = 0 if queue is None else queue.slots.arms.shape[run_axes] - 1
    drawn = queue is not None and queue.links is not None
    if (delay, drawn) != (rehearsal.rules.delay, rehearsal.rules.drawn_delays):
        kind = "drawn delays" if drawn else "a fixed delay"
        raise ValueError(f"`state` comes from a simulation with {kind} and `delay={delay}`.")
    if shapes_of_queue(queue, run_axes) != rehearsal.queue_shapes:
        raise ValueError(
            "The late losses in `state` were kept for another kind of learner, or for an "
            "environment with other contexts or masks of available arms."
        )


def _check_environment(environment: Environment, kept: Any, run_axes: int) -> None:
    fresh = eqx.filter_eval_shape(start_of, environment, jax.ShapeDtypeStruct((2,), jnp.uint32))
    wanted = jax.tree.map(lambda x: list(jnp.shape(x)), fresh)
    given = jax.tree.map(lambda x: list(x.shape[run_axes:]), kept)
    if fresh is not None and wanted != given:
        raise ValueError(
            f"{type(environment).__name__} keeps a state of shape {wanted}, but `state` comes from "
            f"another kind of environment, and holds {given}."
        )


@eqx.filter_jit
def _has_plays(state: SimulationState, plays: int) -> Bool[Array, ""]:
    """Whether an INF's probabilities sum to `plays`. Those of a run that is NaN pass."""
    return ~jnp.any(abs(state.learner.belief.probabilities.sum(-1) - plays) > 0.5)


@eqx.filter_jit
def progress_of(state: SimulationState, plays: int) -> tuple[Int[Array, ""], Any]:
    """The rounds played and an INF's horizon, which all runs share."""
    whole, rest = jnp.divmod(state.counts, plays)
    rounds = whole.sum(-1, whole.dtype) + rest.sum(-1, rest.dtype) // plays
    return jax.tree.map(jnp.max, (rounds, horizon_of(state.learner)))


def horizon_of(state: Any) -> Float[Array, "*runs"] | None:
    """The horizon in the state of an INF, or of the one that weighs EXP4's experts."""
    state = state.fit if isinstance(state, ContextualState) else state
    return state.horizon if isinstance(state, LearnerState) else None


def can_go_on(
    learner: Learner,
    state: SimulationState,
    played: Array,
    tuned_for: Any,
    rounds: int,
    horizon: int | None,
) -> Iterator[Requirement]:
    """What must hold for `rounds` more rounds, after those `played`."""
    yield played < 2**31 - 1 - rounds, "A run has at most 2^31 - 2 rounds."
    if isinstance(learner, INF):
        yield _has_plays(state, learner.plays), "`state` comes from a learner with other `plays`."
    elif isinstance(learner, Exp4):
        learner = learner._forecaster(state.learner.arms)
    else:
        return
    if horizon is not None:
        message = "`horizon` differs from the one that this simulation started with."
        yield tuned_for == float(horizon), message
    elif isinstance(learner.learning_rate, Tuned) or isinstance(learner.mix, Tuned):
        message = (
            "This would run past the horizon that the learner was tuned for. Pass the total "
            "number of rounds as `horizon` in the first call."
        )
        yield (played + rounds).astype(tuned_for.dtype) <= tuned_for, message


def carry_regret_over(
    state: SimulationState, played: Array, environment: Any, comparator: Comparator, plays: int
) -> tuple[SimulationState, Comparator, list[Requirement]]:
    """The state and the comparator with which regret keeps its meaning in this environment."""
    has_sum_for_each_arm = state.regret.value.shape == state.counts.shape
    if comparator is Comparator.BEST_OF_ROUND:
        return state, comparator, [(not has_sum_for_each_arm, _OTHER_ENVIRONMENT)]
    if has_sum_for_each_arm:
        return state, Comparator.BEST_IN_HINDSIGHT, []
    earlier = getattr(state, "_played_against", None)
    if earlier is environment:
        return state, comparator, []
    if earlier is not None:
        same = comparator is Comparator.ALWAYS_BEST and _same_gaps(earlier, environment)
        if not is_traced(same) and not same:
            sums = _against_each_arm(state.regret, played, earlier, plays)
            return dataclasses.replace(state, regret=sums), Comparator.BEST_IN_HINDSIGHT, []
    fits = comparator is Comparator.ALWAYS_BEST and _explains(environment, state, played, plays)
    return state, comparator, [(fits, _OTHER_ENVIRONMENT)]


def _gaps(environment: Oblivious, plays: int) -> Float[Array, "*instances 1 arms"]:
    means = environment.losses(None, jnp.int32(1), jax.random.key(0))[1]
    return jnp.moveaxis(gaps_of(jnp.moveaxis(means, -1, 0), plays), 0, -1)[..., None, :]


@eqx.filter_jit
def _same_gaps(first: Oblivious, second: Oblivious) -> Bool[Array, ""]:
    return jnp.all(_gaps(first, 1) == _gaps(second, 1))


@eqx.filter_jit
def _against_each_arm(regret: Sum, played: Array, environment: Oblivious, plays: int) -> Sum:
    """Turn the one sum against the best arms into a sum against each arm."""
    gaps = _gaps(environment, plays)
    best = jnp.minimum(gaps, 0).sum(-1, keepdims=True) / plays
    value = regret.value[..., None] / plays + played.astype(gaps.dtype) * (best - gaps)
    return Sum(value, jnp.zeros_like(value))


@eqx.filter_jit
def _explains(
    environment: Oblivious, state: SimulationState, played: Array, plays: int
) -> Bool[Array, ""]:
    """Whether these means can have given each run both its counts and its regret.

    The gaps of the arms drawn differ from the regret by a martingale. By Freedman's inequality,
    that passes this bound with a chance below 1e-13.
    """
    gaps, regret = _gaps(environment, plays), state.regret.value
    surplus = state.counts - jnp.where(gaps < 0, played, 0)
    drawn, step = (surplus.astype(gaps.dtype) * gaps).sum(-1), plays * jnp.ptp(gaps, axis=-1)
    rounding = 1e-5 * played.astype(gaps.dtype) * step
    return ~jnp.any(abs(drawn - regret) > jnp.sqrt(64 * step * abs(regret)) + 22 * step + rounding)
