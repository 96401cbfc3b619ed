"""One round of a simulation, for one run or for a vector of runs along every array's last axis."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.first_axis import first_axis_index
from jaxpot._backend.gpu_kernels import end_kernel
from jaxpot._backend.short_axes import UNROLL
from jaxpot.bandits.environments import Source, is_oblivious, tosses_coins
from jaxpot.bandits.faults import DELAY_OUT_OF_RANGE, LOSS_NOT_FINITE, NO_FAULTS, Faults, unless
from jaxpot.bandits.feedback import Cursor, Feedback, Queue
from jaxpot.bandits.problem import Log, Problem, Runs, Tile
from jaxpot.bandits.regret import Comparator, gaps_of, regret_of_round
from jaxpot.bandits.scenes import Scene, Stream, losses_of, scene_of
from jaxpot.online import noise
from jaxpot.online.arms import PerArm, indicator, of_played
from jaxpot.online.inputs import OUTSIDE_UNIT_RANGE, TOO_FEW_AVAILABLE
from jaxpot.simplex.draws import draw


class Game:
    """The rounds of a tile. The options are those of `INF._advance`."""

    def __init__(
        self, problem: Problem, tile: Tile, *, skip_idle: bool = False, fixed_steps: bool = False
    ) -> None:
        self.problem, self.key, self.fixed_steps = problem, tile.key, fixed_steps
        self.learner, self.environment, _, self.rules = problem
        self.player = problem.player(skip_idle=skip_idle, fixed_steps=fixed_steps)
        self.source, self.gaps = None, None
        if is_oblivious(self.environment):
            self.source = self.environment._source(tile.instances, tile.key.ndim - 1)
            if self.rules.comparator is Comparator.ALWAYS_BEST:
                self.gaps = gaps_of(self.source(jnp.int32(1), tile.key[:1])[1], self.learner.plays)

    def play(self, runs: Runs, rounds: Array) -> tuple[Runs, Log]:
        """Play one round, given how many were played before it."""
        runs, scene, feedback, losses, log = self.act(runs, rounds)
        if scene.delay is None:
            belief, queue = self._learn(runs, rounds, feedback, losses)
            return dataclasses.replace(runs, belief=belief, queue=queue), log
        # With drawn delays, the next round waits until every run has learnt all that is due.
        t = jnp.full_like(runs.faults, rounds + 1)
        queue, cursor = self._push(runs, scene, feedback, t, t > 0)
        belief, _ = lax.while_loop(
            lambda carry: (carry[1] >= 0).any(),
            lambda carry: self._learn_next(*carry, queue, t),
            (runs.belief, cursor),
        )
        return dataclasses.replace(runs, belief=belief, queue=queue), log

    def play_at_own_pace(
        self, runs: Runs, rounds: Array, cursor: Cursor, end: Array
    ) -> tuple[Runs, Array, Cursor]:
        """With drawn delays: each run plays a round if nothing is due, and then learns one loss.

        So each run counts its own `rounds`, up to `end`, and none waits while another learns.
        """
        ready = (cursor < 0) & (rounds < end)
        played, scene, feedback, _, _ = self.act(runs, rounds)
        queue, due = self._push(runs, scene, feedback, rounds + 1, ready)
        rounds = jnp.where(ready, rounds + 1, rounds)
        belief, cursor = self._learn_next(runs.belief, jnp.where(ready, due, cursor), queue, rounds)
        rest = _select(
            ready, *(dataclasses.replace(x, belief=None, queue=None) for x in (played, runs))
        )
        return dataclasses.replace(rest, belief=belief, queue=queue), rounds, cursor

    def act(self, runs: Runs, rounds: Array) -> tuple[Runs, Scene, Feedback, PerArm, Log]:
        """All of a round but the learning. The losses returned are those of every arm."""
        player, t = self.player, rounds + 1
        arms, plays = self.environment.arms, self.learner.plays
        scene = self._scene(runs.environment, t)
        chosen, distribution, probabilities, faults = self._choose(runs.belief, rounds, scene)
        faults |= runs.faults | self._faults_of_scene(scene)
        regret = runs.regret
        if self.gaps is not None:
            regret = regret.add(regret_of_round(distribution, self.gaps, plays))
        runs = dataclasses.replace(runs, regret=regret, faults=faults)
        if self.fixed_steps and player.by_scalars and arms <= UNROLL:
            # A round is then two kernels: the update, and the normaliser with the next draw.
            # With more arms, every number stored for a run would cost a kernel of its own.
            kept: Any = distribution if self.gaps is None else ()
            runs, chosen, distribution = end_kernel((runs, chosen, kept))

        played, regret, faults = indicator(chosen, arms), runs.regret, runs.faults
        losses, means = self._losses(runs.environment, t, scene, chosen)
        losses = jnp.broadcast_to(losses, played.shape)
        suffered, reaction = of_played(losses, chosen), runs.environment
        seen = losses if self.learner.sees_all else suffered
        if self.source is None:
            faults |= unless((jnp.isfinite(losses) & jnp.isfinite(means)).all(0), LOSS_NOT_FINITE)
            outcome = (chosen[0], suffered[0]) if plays == 1 else (chosen, suffered)
            reaction = self._each_run(self.environment.update, reaction, *outcome)
        if self.learner.needs_unit_losses and not tosses_coins(self.environment):
            faults |= unless(((seen >= 0) & (seen <= 1)).all(0), OUTSIDE_UNIT_RANGE)
        if self.gaps is None:
            regret = regret.add(self.rules.comparator.term(distribution, means, scene.where, plays))
        counts = None if runs.counts is None else jnp.where(played, runs.counts + 1, runs.counts)

        feedback = Feedback(
            chosen,
            seen,
            probabilities if self._weighs else None,
            scene.context if player.needs("context") else None,
            scene.where if player.needs("where") else None,
        )
        log = Log(chosen)
        if self.rules.record:
            log = Log(chosen, suffered, probabilities, scene.context, scene.where)
        runs = Runs(runs.belief, reaction, runs.queue, regret, counts, faults)
        return runs, scene, feedback, losses, log

    @property
    def _weighs(self) -> bool:
        return self.player.needs("probability") and not self.learner.sees_all

    def _each_run(self, function: Callable, *arguments: Any) -> Any:
        """Call a function of one run. A scalar argument is the same for all runs."""
        if self.key.ndim == 1:
            return function(*arguments)
        axes = jax.tree.map(lambda x: -1 if x.ndim else None, arguments)
        return jax.vmap(function, axes, -1)(*arguments)

    def _scene(self, state: Any, t: Array) -> Scene:
        if self.source is not None:
            return Scene()
        return self._each_run(functools.partial(scene_of, self.environment), state, t, self.key)

    def _faults_of_scene(self, scene: Scene) -> Faults:
        faults = NO_FAULTS
        if scene.where is not None:
            faults |= unless(scene.where.sum(0) >= self.learner.plays, TOO_FEW_AVAILABLE)
        if scene.delay is not None:
            inside = (scene.delay >= 0) & (scene.delay <= self.rules.delay)
            faults |= unless(inside, DELAY_OUT_OF_RANGE)
        return faults

    def _choose(
        self, belief: Any, rounds: Array, scene: Scene
    ) -> tuple[Array, Any, Array | None, Faults]:
        """The arms, the weights that regret is taken with, the arms' chances, and any faults."""
        player, updates = self.player, self.problem.updates(rounds)
        seed = fusion_barrier(Stream.DRAW.seed(self.key, rounds + 1))
        wanted = self.rules.record or self._weighs
        distribution: Any = None
        if player.has_distribution and (wanted or not player.draws_itself):
            distribution = player.distribution(belief, updates, scene)
        if player.draws_itself:
            chosen = player.draw(belief, scene, seed)
            weights = indicator(chosen, player.arms).astype(float)
        else:
            chosen, weights = draw(distribution, self.learner.plays, seed), distribution
        faults = player.faults_of_draw(belief, updates, scene, distribution, chosen)
        if distribution is None or not wanted:
            return chosen, weights, None, faults
        return chosen, weights, of_played(distribution, chosen), faults

    def _losses(self, state: Any, t: Array, scene: Scene, chosen: Array) -> tuple[PerArm, PerArm]:
        """The losses, which are right for the arms that the learner sees, and all means."""
        if self.source is None:
            one_run = functools.partial(losses_of, self.environment)
            return self._each_run(one_run, state, t, self.key, scene)
        sees_all, plays = self.learner.sees_all, self.learner.plays
        # Where only one loss is ever seen, all arms can share one random word.
        words = self.environment.arms if sees_all or plays > 1 else 1
        if words > UNROLL >= plays and not sees_all:
            return _losses_of_chosen(chosen, self.source, self.key, t)
        bits = noise.words(self.key, t, words)
        return self.source(
            t, end_kernel(bits) if self.fixed_steps and 1 < words <= UNROLL else bits
        )

    def _learn(
        self, runs: Runs, rounds: Array, feedback: Feedback, losses: PerArm
    ) -> tuple[Any, Queue | None]:
        """With a fixed delay: the belief after the feedback that is due at this round's end."""
        t, delay, updates = rounds + 1, self.rules.delay, self.problem.updates(rounds)

        def learn(belief: Any, feedback: Feedback, origin: Array, losses: Any = None) -> Any:
            seed = Stream.UPDATE.seed(self.key, origin)
            return self.player.learn(belief, updates, feedback, losses, seed)

        if runs.queue is None:
            return learn(runs.belief, feedback, t, losses), None
        queue, due = runs.queue.exchange(feedback, t)
        if self.fixed_steps:
            # A GPU would wait for the host at a branch.
            return _select(t > delay, learn(runs.belief, due, t - delay), runs.belief), queue
        belief = lax.cond(t > delay, lambda x: learn(x, due, t - delay), lambda x: x, runs.belief)
        return belief, queue

    def _push(
        self, runs: Runs, scene: Scene, feedback: Feedback, t: Array, active: Array
    ) -> tuple[Queue, Cursor]:
        """With drawn delays: queue the feedback. A delay out of range is already a fault."""
        assert runs.queue is not None and scene.delay is not None
        return runs.queue.push(feedback, t, jnp.clip(scene.delay, 0, self.rules.delay), active)

    def _learn_next(
        self, belief: Any, cursor: Cursor, queue: Queue, t: Array
    ) -> tuple[Any, Cursor]:
        """With drawn delays: each run learns the feedback at its cursor, if there is any."""
        feedback, origin, following = queue.read(cursor, t)
        learnt = self.player.learn(belief, t, feedback, None, Stream.UPDATE.seed(self.key, origin))
        return _select(cursor >= 0, learnt, belief), following


def _select(chosen: Bool[Array, "*#runs"], new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: lax.select(jnp.broadcast_to(chosen, a.shape), a, b), new, old)


def _losses_of_chosen(
    chosen: Int[Array, "plays *runs"], source: Source, key: Array, t: Array
) -> tuple[PerArm, PerArm]:
    """The losses of the chosen arms and the means of all, with no random word for the others."""
    drawn = [source(t, word[None]) for word in fusion_barrier(noise.threefry(key, t, chosen)[0])]
    losses, index = jnp.zeros(()), first_axis_index((len(drawn[0][1]), *chosen.shape[1:]))
    for arm, (every, _) in zip(chosen[:, None], drawn, strict=True):
        losses = jnp.where(index == arm, fusion_barrier(of_played(every, arm)), losses)
    return losses, drawn[0][1]
