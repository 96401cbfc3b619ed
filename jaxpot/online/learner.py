"""The generalised INF: one learner, made of parts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.gpu_kernels import end_kernel
from jaxpot._errors import is_traced, require_all
from jaxpot.checks import WrongType, count
from jaxpot.online.aggregators import FTRL, RelativeSums
from jaxpot.online.arms import Mask, PerArm, PerRun, by_arm, indicator, total
from jaxpot.online.estimators import FullInformation, ImplicitExploration, ImportanceWeighted
from jaxpot.online.inputs import (
    SEVERAL_RUNS,
    as_floats,
    checked_mask,
    checked_outcome,
    impossible_arm,
)
from jaxpot.online.interface import Learner, overrides
from jaxpot.online.parts import Aggregator, Estimator, Round, Schedule, Step
from jaxpot.online.projection import is_smooth, is_sparse, project, project_on_available
from jaxpot.online.schedules import Anytime, ScheduleLike, as_schedule
from jaxpot.printing import Brief
from jaxpot.simplex import Potential

# With more than this, arms times plays, integer weights out of 2^30 are too coarse.
_MOST_PAIRS = 2**22

NOT_FINITE = (
    "The learner's probabilities are not finite. Either a schedule gave a learning rate below 0, "
    "a mix outside [0, 1] or NaN, or the losses are so large that their estimates overflow."
)
SPARSE = (
    "A sparse potential gives some arms probability 0, and with bandit feedback they would never "
    "be seen again. Explore with a `floor` or a `mix` that stays above 0 in every round, or use "
    "`estimator=FullInformation()`."
)


class Belief(eqx.Module):
    """All that differs between the runs of a learner."""

    aggregator: Any
    learning_rate: Any
    mix: Any
    probabilities: PerArm
    normalizer: PerRun


class LearnerState(Brief):
    """What a learner has learnt. Every leaf is an array, so equinox can save it.

    Attributes:
        rounds: how many rounds it has played.
        horizon: how many it is tuned for, if that was given.
        belief: the states of its parts, and its probabilities before the mix.

    >>> jp.bandits.exp3().init(arms=4)
    LearnerState(rounds=0, probabilities=[0.25, 0.25, 0.25, 0.25])
    """

    rounds: Int[Array, ""]
    horizon: Float[Array, ""] | None
    belief: Belief

    @property
    def arms(self) -> int:
        """The number of arms of one run's state."""
        return len(self.belief.probabilities)

    def _shown(self) -> dict[str, Any]:
        return {"rounds": self.rounds, "probabilities": self.belief.probabilities}


@final
class INF(Learner):
    r"""The implicitly normalised forecaster, for any potential.

    In round $t$ the aggregator gives scores $y$, the potential gives $p = \psi(y + \lambda)$, arms
    are drawn from $w = (1 - \gamma_t) p + \gamma_t m / K$, and the estimator turns what was seen
    into the losses that the aggregator takes in.

    Args:
        potential: any `Potential`.
        learning_rate: a number, an optax schedule (which sees $t - 1$), or a `Schedule`.
        aggregator: `FTRL()`, the default, `OMD()`, `OMD(lazy=True)` or your own `Aggregator`.
        estimator: `ImportanceWeighted()`, the default, or another `Estimator`.
        mix: the share $\gamma_t$ of uniform play, in any form that `learning_rate` takes.
        plays: the number $m$ of distinct arms played in a round.
        floor: a least value for every $p_i$.

    >>> learner = jp.bandits.INF(jp.Exponential(), learning_rate=0.5)
    >>> state = learner.update(learner.init(arms=2), arm=1, loss=1.0)
    >>> print(f"{learner.probabilities(state)[0]:.4f}")
    0.7311
    """

    potential: Potential
    learning_rate: Schedule
    aggregator: Aggregator
    estimator: Estimator
    mix: Schedule | None
    plays: int = eqx.field(static=True, default=1)
    floor: Array | None = None

    def __init__(
        self,
        potential: Potential,
        learning_rate: ScheduleLike,
        *,
        aggregator: Aggregator | None = None,
        estimator: Estimator | None = None,
        mix: ScheduleLike | None = None,
        plays: int = 1,
        floor: ArrayLike | None = None,
    ) -> None:
        self.potential = _part(potential, Potential)
        self.learning_rate = as_schedule(learning_rate, "learning_rate")
        self.aggregator = _part(FTRL() if aggregator is None else aggregator, Aggregator)
        self.estimator = _part(ImportanceWeighted() if estimator is None else estimator, Estimator)
        self.mix = None if mix is None else as_schedule(mix, "mix", most=1)
        self.plays = count(plays, "plays")
        self.floor = None if floor is None else as_floats(floor)

    def init(self, arms: int, horizon: int | None = None) -> LearnerState:
        """The state before the first round. Some rates need the `horizon`, the number of rounds."""
        arms = count(arms, "arms", most=2**24)
        if self.plays > arms:
            raise ValueError(f"Cannot play {self.plays} distinct arms out of {arms}.")
        if self.plays > 1 and self.plays * arms > _MOST_PAIRS:
            raise ValueError(f"With several plays, arms times plays may be at most {_MOST_PAIRS}.")
        if horizon is not None and not is_traced(horizon):
            horizon = count(horizon, "horizon")
        fits = self.floor is None or (
            self.floor.ndim == 0 and (self.floor >= 0) & (self.floor <= self.plays / arms)
        )
        learner = require_all(self, [(fits, "`floor` must be one number from 0 to plays / arms.")])
        horizon_array = None if horizon is None else as_floats(horizon)
        state, explored, finite = _init(learner, arms, horizon_array)
        return require_all(state, [(explored, SPARSE), (finite, NOT_FINITE)])

    @property
    def sees_all(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Whether the estimator takes the loss of every arm."""
        return self.estimator.sees_all

    def probabilities(
        self, state: LearnerState, *, where: ArrayLike | None = None
    ) -> Float[Array, " arms"]:
        """The chance that each arm is played in the next round, with the mix. They sum to $m$.

        Only the arms in the mask `where` can be played.
        """
        if where is None and self.mix is None:
            return state.belief.probabilities
        mask, requirements = checked_mask(where, _single(state).arms, self.plays)
        return require_all(_compiled_distribution(self, state, mask), requirements)

    def update(
        self,
        state: LearnerState,
        arm: ArrayLike | None,
        loss: ArrayLike,
        probability: ArrayLike | None = None,
        *,
        where: ArrayLike | None = None,
    ) -> LearnerState:
        """The state after playing `arm` and suffering `loss`, both shaped as `sample` returns.

        Bad input raises, or makes the state NaN if it is traced.

        Args:
            state: the present state.
            arm: what was played. With full information it may be None.
            loss: its loss, or with full information that of every arm.
            probability: the chance that `arm` had when it was drawn. Pass it unless `arm` was
                drawn from this very state.
            where: the arms that could be played at that draw. The others are charged the
                learner's own loss, so that absence neither helps nor harms them.
        """
        seen = checked_outcome(self, _single(state).arms, arm, loss, probability, where)
        state, valid = _update(self, state, seen.arm, seen.loss, seen.probability, seen.where)
        # In this order, because each fault brings on those after it.
        messages = impossible_arm(state.arms), SPARSE, NOT_FINITE
        checks = zip(valid if is_traced(valid) else np.asarray(valid), messages, strict=True)
        return require_all(state, [*seen.requirements, *checks])

    @property
    def _broadcasts(self) -> bool:
        """Whether the private methods take a belief that has axes of runs after its own."""
        return all(
            part.broadcasts and (overrides(part, "broadcasts") or _is_built_in(part))
            for part in self._parts
        )

    @property
    def _parts(self) -> list[Schedule | Aggregator | Estimator]:
        parts = self.learning_rate, self.aggregator, self.estimator, self.mix
        return [part for part in parts if part is not None]

    def _distribution(self, state: LearnerState, where: Mask | None = None) -> PerArm:
        """`probabilities`, for use in a compiled loop."""
        belief, round = state.belief, self._round(state.rounds, state.horizon, state.arms)
        if where is None:
            p = belief.probabilities
            return p if self.mix is None else round.mixed(p, self._mix(belief.mix, round))
        scores = self.aggregator.scores(belief.aggregator, self._rate(belief.learning_rate, round))
        p, mix = project_on_available(round, scores, where), self._mix(belief.mix, round)
        available = where.astype(p.dtype)
        return (1 - mix) * p + mix * self.plays * available / total(available)

    def _advance(
        self,
        state: LearnerState,
        played: Mask,
        losses: PerArm,
        drawn_with: PerArm | None = None,
        where: Mask | None = None,
        *,
        skip_idle: bool = False,
        fixed_steps: bool = False,
    ) -> LearnerState:
        """`update` without its checks, given which arms were played and the losses of all.

        `drawn_with` holds the probabilities that the played arms had, if not the present ones.
        With `skip_idle`, a round that changes no score costs nothing, but derivatives are wrong.
        With `fixed_steps`, there is no loop, and a normaliser that has not converged leaves a NaN
        in the state, which no later round removes.
        """
        belief, round = (
            state.belief,
            self._round(state.rounds, state.horizon, state.arms, fixed_steps),
        )
        next_round = self._round(state.rounds + 1, state.horizon, state.arms, fixed_steps)
        rate = self._rate(belief.learning_rate, round)
        observed = (jnp.ones_like(played) if where is None else where) if self.sees_all else played
        law = self._distribution(state, where if drawn_with is None else None)
        step = Step(
            round=round,
            rate=rate,
            mix=self._mix(belief.mix, round),
            scores=self.aggregator.scores(belief.aggregator, rate),
            normalizer=belief.normalizer,
            probabilities=belief.probabilities,
            law=law if drawn_with is None else jnp.where(played, drawn_with, law),
            observed=observed,
            losses=jnp.where(observed, losses, 0),
        )

        def learn() -> Belief:
            estimate = self.estimator.estimate(step)
            if where is not None:
                own_loss = total(step.losses * step.law if self.sees_all else step.losses)
                estimate = jnp.where(where, estimate, own_loss / self.plays)
            sums = self.aggregator.update(belief.aggregator, step, estimate)
            parts = (
                end_kernel(sums) if fixed_steps else sums,
                self.learning_rate.update(belief.learning_rate, step, estimate),
                None if self.mix is None else self.mix.update(belief.mix, step, estimate),
            )
            return self._belief(next_round, parts, belief.normalizer)

        if not (skip_idle and self._ignores_zero_losses):
            return LearnerState(round.t, state.horizon, learn())
        next_rate = self._rate(belief.learning_rate, next_round)
        idle = jnp.all((total(abs(step.losses)) == 0) & (next_rate == rate))
        return LearnerState(round.t, state.horizon, jax.lax.cond(idle, lambda: belief, learn))

    def _calls_of_user_code(self, state: LearnerState) -> Iterator[Callable[[], Any]]:
        """The calls in one run's round that may reach a user's code, with stand-in arguments."""
        belief, round = state.belief, self._round(state.rounds, state.horizon, state.arms)
        row, number = belief.probabilities, belief.normalizer
        step = Step(round, number, number, row, number, row, row, row > 0, row)
        for schedule, own in (self.learning_rate, belief.learning_rate), (self.mix, belief.mix):
            if schedule is not None:
                yield functools.partial(schedule.value, own, round)
            if schedule is not None and not _is_built_in(schedule):
                yield functools.partial(schedule.update, own, step, row)
        if not _is_built_in(self.aggregator):
            yield functools.partial(self.aggregator.scores, belief.aggregator, number)
            yield functools.partial(self.aggregator.update, belief.aggregator, step, row)
        yield functools.partial(self.estimator.estimate, step)

    @property
    def _ignores_zero_losses(self) -> bool:
        """Whether losses of 0 change nothing, in a round after which the rate stays."""
        return (
            all(map(_is_built_in, self._parts))
            and isinstance(
                self.estimator, ImportanceWeighted | ImplicitExploration | FullInformation
            )
            and not isinstance(self.learning_rate, Anytime)
        )

    def _belief(self, round: Round, parts: tuple, start: PerRun) -> Belief:
        """Add this round's probabilities to the states of the aggregator, the rate and the mix."""
        rate = self._rate(parts[1], round)
        # Only these sums say where the scores stand beside those of the last round.
        warm = isinstance(parts[0], RelativeSums)
        if warm and self.plays > 1:
            start -= self.aggregator.scores(parts[0].unmoved, rate)
        scores = self.aggregator.scores(parts[0], rate)
        p, normalizer = project(round, scores, start if warm else None)
        return Belief(parts[0], parts[1], parts[2], p, normalizer)

    def _round(
        self, rounds: Array, horizon: Array | None, arms: int, fixed_steps: bool = False
    ) -> Round:
        return Round(rounds + 1, horizon, arms, self.plays, self.potential, self.floor, fixed_steps)

    def _rate(self, state: Any, round: Round) -> PerRun:
        return _within(self.learning_rate.value(state, round), jnp.inf)

    def _mix(self, state: Any, round: Round) -> PerRun:
        return jnp.zeros(()) if self.mix is None else _within(self.mix.value(state, round), 1)


def _is_built_in(part: Schedule | Aggregator | Estimator) -> bool:
    """Whether it runs only this library's methods, as a subclass of a built-in part may not."""
    return not overrides(part, "init", "value", "scores", "estimate", "update")


def _within(value: ArrayLike, most: float) -> PerRun:
    """NaN for a value out of range, which is reported once the loop has ended."""
    value = jnp.asarray(value, float)
    return fusion_barrier(jnp.where((value >= 0) & (value <= most), value, jnp.nan))


def _part(part: Any, kind: type) -> Any:
    if not isinstance(part, kind):
        hint = f" Write {part.__name__}()." if isinstance(part, type) else ""
        raise WrongType(f"Expected an instance of {kind.__name__}, not {part!r}.{hint}")
    return part


def _single(state: LearnerState) -> LearnerState:
    if state.belief.probabilities.ndim != 1:
        raise ValueError(SEVERAL_RUNS)
    return state


@eqx.filter_jit
def _init(learner: INF, arms: int, horizon: Array | None) -> tuple[LearnerState, Array, Array]:
    if not is_smooth(learner.potential) and learner.potential.psi(jnp.array(-1.0)).ndim:
        raise ValueError(
            "A learner's potential takes scalar parameters. Use `jax.vmap` for several."
        )
    rounds = jnp.zeros((), jnp.int32)
    round = learner._round(rounds, horizon, arms)
    parts = learner.aggregator, learner.learning_rate, learner.mix
    parts = tuple(None if part is None else part.init(round) for part in parts)
    # Arrays of a definite type, so that the state's type is the same after every round.
    parts = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), parts)
    state = LearnerState(rounds, horizon, learner._belief(round, parts, jnp.zeros(())))
    return (
        state,
        explores(learner, is_mixed(learner, state)),
        jnp.isfinite(learner._distribution(state)).all(),
    )


_compiled_distribution = eqx.filter_jit(INF._distribution)


@eqx.filter_jit
def _update(
    learner: INF,
    state: LearnerState,
    arm: Array,
    loss: Array,
    probability: Array | None,
    where: Mask | None,
) -> tuple[LearnerState, Array]:
    played, possible = jnp.ones(state.arms, bool), True
    if not learner.sees_all:
        arm = arm.reshape(-1)
        played = indicator(arm, state.arms)
        loss, probability = jax.tree.map(
            lambda x: by_arm(x.reshape(-1), arm, state.arms), (loss, probability)
        )
        law = learner._distribution(state, where) if probability is None else probability
        drawable = (law > 0) & (True if where is None else where)
        possible = jnp.sum(played & drawable) == learner.plays
    explored = explores(learner, is_mixed(learner, state))
    state = learner._advance(state, played, loss, probability, where)
    return state, jnp.array([possible, explored, has_no_nan(learner, state)])


def is_mixed(learner: INF, state: LearnerState) -> Bool[Array, "*#runs"]:
    """Whether the next round has any uniform play."""
    round = learner._round(state.rounds, state.horizon, state.arms)
    return learner._mix(state.belief.mix, round) != 0


def explores(learner: INF, mixed: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether the learner can see the loss of every arm."""
    floor = 0 if learner.floor is None else learner.floor
    dense = jnp.logical_not(is_sparse(learner.potential))
    return mixed | learner.estimator.sees_all | (floor > 0) | dense


def has_no_nan(learner: INF, state: LearnerState) -> Bool[Array, ""]:
    """Whether one run's probabilities, and the sums behind them, are still numbers."""
    leaves = [learner._distribution(state), *jax.tree.leaves(state.belief)]
    return ~jnp.array([jnp.isnan(leaf).any() for leaf in leaves]).any()
