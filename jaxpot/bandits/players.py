"""A learner as the simulator drives it.

The built-in learners have private methods that skip the checks and take a vector of runs along
every array's last axis. Any other is driven through its public methods, one run at a time.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.fused_loop import is_arithmetic
from jaxpot.bandits.faults import IMPOSSIBLE_ARM, NO_DISTRIBUTION, NO_FAULTS, Faults, unless
from jaxpot.bandits.feedback import Feedback
from jaxpot.bandits.scenes import Scene, as_key
from jaxpot.checks import WrongType
from jaxpot.online.arms import PerArm, by_arm, indicator
from jaxpot.online.baselines import Baseline
from jaxpot.online.interface import Learner, call, call_in_round, defines, overrides, takes
from jaxpot.online.learner import (
    INF,
    NOT_FINITE,
    SPARSE,
    Belief,
    LearnerState,
    explores,
    has_no_nan,
    is_mixed,
)
from jaxpot.online.projection import is_smooth, takes_newton_steps
from jaxpot.simplex.draws import Words


class Player(abc.ABC):
    """The calls that a round makes of one kind of learner.

    A *belief* is the part of the learner's state that differs between runs. Where a method takes
    `updates`, that is how many losses each run has been given so far.
    """

    # Whether the methods take a vector of runs.
    takes_runs = True
    # Whether a GPU should hold a few arms as scalars, with one thread for each run.
    by_scalars = True

    def __init__(self, learner: Any, arms: int) -> None:
        self.learner, self.arms = learner, arms
        self.has_distribution = defines(learner, "probabilities")
        self.draws_itself = defines(learner, "sample")

    def belief_of(self, state: Any) -> Any:
        return state

    def state_of(self, belief: Any, updates: Array) -> Any:
        return belief

    def needs(self, part: str) -> bool:
        """Whether the feedback must hold its `probability`, `context` or `where`."""
        return takes(self.learner.update, part)

    @abc.abstractmethod
    def distribution(self, belief: Any, updates: Array, scene: Scene) -> PerArm:
        """The chance of each arm, if the learner `has_distribution`."""

    def draw(self, belief: Any, scene: Scene, seed: Words) -> Int[Array, "plays *runs"]:
        """The arms to play, if the learner `draws_itself`."""
        raise NotImplementedError

    @abc.abstractmethod
    def learn(
        self, belief: Any, updates: Array, feedback: Feedback, losses: PerArm | None, seed: Words
    ) -> Any:
        """The next belief. Feedback that is not late comes with the `losses` of all arms too."""

    def faults_of_draw(
        self, belief: Any, updates: Array, scene: Scene, distribution: Any, chosen: Array
    ) -> Faults:
        return NO_FAULTS

    def faults_at_end(self, state: Any) -> Faults:
        """The faults that show in one run's last state."""
        return NO_FAULTS

    def may_fuse(self, belief: Any, updates: Array) -> bool:
        """Whether one run's round is this library's code, or else simple arithmetic."""
        return False

    def unconverged(self) -> Callable[[Any], Bool[Array, "..."]] | None:
        """If a normaliser takes a fixed number of steps, the test of whether they fell short."""
        return None

    def _losses_by_arm(self, feedback: Feedback, losses: PerArm | None) -> PerArm:
        if self.learner.sees_all:
            return feedback.losses
        return by_arm(feedback.losses, feedback.arms, self.arms) if losses is None else losses


class InfPlayer(Player):
    """Drives an `INF`. The options are those of `INF._advance`."""

    learner: INF

    def __init__(
        self, learner: INF, arms: int, horizon: Float[Array, ""] | None, **options: bool
    ) -> None:
        super().__init__(learner, arms)
        self.horizon, self.options = horizon, options
        if not learner._broadcasts:
            self.options["skip_idle"] = False

    def belief_of(self, state: LearnerState) -> Belief:
        return state.belief

    def state_of(self, belief: Belief, updates: Array) -> LearnerState:
        return LearnerState(updates, self.horizon, belief)

    def distribution(self, belief: Belief, updates: Array, scene: Scene) -> PerArm:
        return self._each_run(self.learner._distribution, belief, updates, scene.where)

    def learn(
        self, belief: Belief, updates: Array, feedback: Feedback, losses: PerArm | None, seed: Words
    ) -> Belief:
        def advance(state: LearnerState, *seen: Any) -> Belief:
            return self.belief_of(self.learner._advance(state, *seen, **self.options))

        played, drawn_with = indicator(feedback.arms, self.arms), None
        if feedback.probabilities is not None and (losses is None or feedback.where is not None):
            drawn_with = by_arm(feedback.probabilities, feedback.arms, self.arms)
        seen = played, self._losses_by_arm(feedback, losses), drawn_with, feedback.where
        return self._each_run(advance, belief, updates, *seen)

    def faults_of_draw(
        self, belief: Belief, updates: Array, scene: Scene, distribution: Any, chosen: Array
    ) -> Faults:
        faults = NO_FAULTS
        if not is_smooth(self.learner.potential):
            mixed = self._each_run(functools.partial(is_mixed, self.learner), belief, updates)
            faults |= unless(explores(self.learner, mixed), SPARSE)
        if scene.where is not None:
            faults |= unless(~jnp.isnan(distribution).any(0), NOT_FINITE)
        return faults

    def faults_at_end(self, state: LearnerState) -> Faults:
        return unless(has_no_nan(self.learner, state), NOT_FINITE)

    def may_fuse(self, belief: Belief, updates: Array) -> bool:
        calls = self.learner._calls_of_user_code(self.state_of(belief, updates))
        return is_smooth(self.learner.potential) and all(map(is_arithmetic, calls))

    def unconverged(self) -> Callable[[Belief], Bool[Array, " leaves"]] | None:
        def has_nan(belief: Belief) -> Bool[Array, " leaves"]:
            belief = self.state_of(belief, jnp.int32(0)).belief
            # A schedule may solve for a normaliser of its own.
            solved = jax.tree.leaves((belief.normalizer, belief.learning_rate, belief.mix))
            return jnp.stack([jnp.isnan(leaf).any() for leaf in solved])

        round = self.learner._round(jnp.int32(0), self.horizon, self.arms)
        return has_nan if takes_newton_steps(round) else None

    def _each_run(self, function: Callable, belief: Belief, updates: Array, *rest: Any) -> Any:
        def of_belief(belief: Belief, *rest: Any) -> Any:
            return function(self.state_of(belief, updates), *rest)

        if self.learner._broadcasts or self.state_of(belief, updates).belief.normalizer.ndim == 0:
            return of_belief(belief, *rest)
        return jax.vmap(of_belief, in_axes=-1, out_axes=-1)(belief, *rest)


class CountingInfPlayer(InfPlayer):
    """With drawn delays each run has its own number of updates, which joins its belief."""

    def belief_of(self, state: LearnerState) -> Any:
        return state.belief, state.rounds

    def state_of(self, belief: Any, updates: Array) -> LearnerState:
        return super().state_of(*belief)


class BaselinePlayer(Player):
    learner: Baseline
    # Each arm has a long formula of its own, which would be compiled once for every arm.
    by_scalars = False

    def __init__(self, learner: Baseline, arms: int, coins: bool) -> None:
        super().__init__(learner, arms)
        self.coins = coins

    def needs(self, part: str) -> bool:
        return False

    def distribution(self, belief: Any, updates: Array, scene: Scene) -> PerArm:
        return self.learner._distribution(belief, scene.where)

    def draw(self, belief: Any, scene: Scene, seed: Words) -> Int[Array, "plays *runs"]:
        return self.learner._draw(belief, scene.where, seed)

    def learn(
        self, belief: Any, updates: Array, feedback: Feedback, losses: PerArm | None, seed: Words
    ) -> Any:
        played, seen = indicator(feedback.arms, self.arms), self._losses_by_arm(feedback, losses)
        return self.learner._advance(belief, played, seen, seed, coins=self.coins)

    def faults_at_end(self, state: Any) -> Faults:
        return unless(state.fault == 0, NOT_FINITE)

    def may_fuse(self, belief: Any, updates: Array) -> bool:
        return True


class PublicPlayer(Player):
    """Drives any learner through its public methods, and checks what they return."""

    learner: Learner
    takes_runs = False

    def distribution(self, belief: Any, updates: Array, scene: Scene) -> PerArm:
        method = self.learner.probabilities
        p = jnp.asarray(call_in_round(method, belief, where=scene.where, context=scene.context))
        if p.shape != (self.arms,):
            raise ValueError(f"`probabilities` must have shape ({self.arms},), not {p.shape}.")
        return p.astype(float)

    def draw(self, belief: Any, scene: Scene, seed: Words) -> Int[Array, " plays"]:
        method, plays = self.learner.sample, self.learner.plays
        arms = call_in_round(method, belief, as_key(seed), where=scene.where, context=scene.context)
        arms, shape = jnp.asarray(arms), () if plays == 1 else (plays,)
        if arms.shape != shape or arms.dtype.kind not in "iu":
            raise (ValueError if arms.dtype.kind in "iu" else WrongType)(
                f"`sample` must return integers of shape {shape}, not {arms.dtype} of shape "
                f"{arms.shape}."
            )
        return arms.reshape(-1).astype(jnp.int32)

    def learn(
        self, belief: Any, updates: Array, feedback: Feedback, losses: PerArm | None, seed: Words
    ) -> Any:
        def as_played(x: Any) -> Any:
            return x[0] if x is not None and self.learner.plays == 1 else x

        loss = feedback.losses if self.learner.sees_all else as_played(feedback.losses)
        state = call(
            self.learner.update,
            belief,
            as_played(feedback.arms),
            loss,
            probability=as_played(feedback.probabilities),
            where=feedback.where,
            context=feedback.context,
            key=as_key(seed),
        )
        before, after = (jax.tree.map(_type_of, x) for x in (belief, state))
        if before != after:
            raise ValueError(
                f"`update` must keep the types of the state, {before}, but it gave {after}."
            )
        return state

    def faults_of_draw(
        self, belief: Any, updates: Array, scene: Scene, distribution: Any, chosen: Array
    ) -> Faults:
        where, plays = True if scene.where is None else scene.where, self.learner.plays
        if self.draws_itself:
            return unless(jnp.sum(indicator(chosen, self.arms) & where) == plays, IMPOSSIBLE_ARM)
        # One sum finds every fault, since a wrong entry makes it NaN.
        allowed = (distribution >= 0) & (distribution <= jnp.where(where, 1 + 1e-5, 0))
        mass = jnp.where(allowed, distribution, jnp.nan).sum()
        return unless(abs(mass - plays) <= 1e-3 * plays, NO_DISTRIBUTION)


def _type_of(x: Any) -> str:
    return f"{jnp.result_type(x)}{list(jnp.shape(x))}"


def player_for(
    learner: Learner, arms: int, horizon: Any, drawn_delays: bool, coins: bool, **options: bool
) -> Player:
    """The learner's player. With `coins`, every loss that it is given is 0 or 1."""
    if overrides(learner, "probabilities", "sample", "update"):
        return PublicPlayer(learner, arms)
    if isinstance(learner, INF):
        return (CountingInfPlayer if drawn_delays else InfPlayer)(learner, arms, horizon, **options)
    if isinstance(learner, Baseline):
        return BaselinePlayer(learner, arms, coins)
    return PublicPlayer(learner, arms)
