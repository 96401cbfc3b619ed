"""One round of a simulation, for one run or for a vector of runs along every array's last axis."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.first_axis import first_axis_index
from jaxpot._backend.gpu_kernels import end_kernel
from jaxpot._backend.short_axes import UNROLL
from jaxpot.bandits import noise
from jaxpot.bandits.environments import Environment, Instances, Oblivious, Source
from jaxpot.online.arms import PerArm, PerRun, Sum, greatest, indicator, least, total
from jaxpot.online.learner import INF, Belief, LearnerState, is_mixed
from jaxpot.online.projection import is_smooth
from jaxpot.simplex.draws import draw


class Problem(NamedTuple):
    """What all runs share."""

    learner: INF
    environment: Environment
    horizon: Float[Array, ""] | None


class Runs(eqx.Module):
    """All that differs between runs.

    `regret` is one sum where the best arms are known beforehand. Otherwise it is one for each arm:
    the regret, per play, against that arm. With no `counts`, a round does not count its plays.
    """

    belief: Belief
    environment: Any
    regret: Sum
    counts: Int[Array, "arms *runs"] | None
    losses_finite: Bool[Array, "*runs"]
    always_mixed: Bool[Array, "*runs"]


class Tile(eqx.Module):
    """Runs that have played `rounds` rounds, with the key and problem instance of each."""

    runs: Runs
    rounds: Int[Array, ""]
    key: UInt32[Array, "2 *runs"]
    instances: Instances


# The arms played in a round and their losses, each of shape (plays, *runs).
Played = tuple[Array, Array]


def instance_shape(environment: Environment) -> tuple[int, ...]:
    return environment.shape[:-1] if isinstance(environment, Oblivious) else ()


def has_constant_gaps(environment: Environment) -> bool:
    return isinstance(environment, Oblivious) and environment._constant_gaps


def as_key(words: UInt32[Array, " 2"]) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def regret_of(runs: Runs, environment: Environment, plays: int) -> PerRun:
    if has_constant_gaps(environment):
        return runs.regret.value
    if plays == 1:
        return greatest(runs.regret.value)
    return lax.top_k(runs.regret.value.T, plays)[0].sum(-1)


def round_function(
    problem: Problem, tile: Tile, *, skip_idle: bool = False, fixed_steps: bool = False
) -> Callable[[Runs, Array], tuple[Runs, Played]]:
    """The function that plays one round, given how many were played before it.

    The options are those of `INF._advance`.
    """
    learner, environment, horizon = problem
    arms, plays, run_axes = environment.arms, learner.plays, tile.key.ndim - 1

    def each_run(function: Callable) -> Callable:
        return jax.vmap(function, in_axes=-1, out_axes=-1) if run_axes else function

    def each_belief(function: Callable) -> Callable:
        return function if learner._broadcasts else each_run(function)

    source, costs = None, None
    if isinstance(environment, Oblivious):
        source = environment._source(tile.instances, run_axes)
        if has_constant_gaps(environment):
            costs = _regret_by_arm(source(jnp.int32(1), tile.key[:1])[1], plays)
    # Where only one loss is ever seen, all arms can share one random word.
    words = arms if learner.estimator.sees_all or plays > 1 else 1
    options = {"skip_idle": skip_idle and learner._broadcasts, "fixed_steps": fixed_steps}

    def play(runs: Runs, rounds: Array) -> tuple[Runs, Played]:
        t, finite, mixed = rounds + 1, runs.losses_finite, runs.always_mixed

        def state(belief: Belief) -> LearnerState:
            return LearnerState(rounds, horizon, belief)

        def distribution_of(runs: Runs) -> PerArm:
            return each_belief(lambda belief: learner._distribution(state(belief)))(runs.belief)

        if not is_smooth(learner.potential):
            mixed &= each_belief(lambda belief: is_mixed(learner, state(belief)))(runs.belief)
        bits = fusion_barrier(noise.threefry(tile.key, t, 2**31))
        chosen = draw(distribution_of(runs), plays, bits)
        if costs is not None:
            regret = total(costs(distribution_of(runs)))
            runs = dataclasses.replace(runs, regret=runs.regret.add(regret))
        if fixed_steps and arms <= UNROLL:
            # A round is then two kernels: the update, and the normaliser with the next draw.
            # With more arms, every number stored for a run would cost a kernel of its own.
            runs, chosen = end_kernel((runs, chosen))
        played = indicator(chosen, arms)
        if source is None:
            losses, means = each_run(lambda state, bits: _losses(environment, state, t, bits))(
                runs.environment, noise.words(tile.key, t, 2)
            )
            finite &= jnp.all(jnp.isfinite(losses) & jnp.isfinite(means), axis=0)
        elif words > UNROLL >= plays and not learner.estimator.sees_all:
            losses, means = _losses_of_chosen(chosen, source, tile.key, t)
        else:
            bits = noise.words(tile.key, t, words)
            if fixed_steps and 1 < words <= UNROLL:
                bits = end_kernel(bits)
            losses, means = source(t, bits)
        losses = jnp.broadcast_to(losses, played.shape)
        belief = each_belief(
            lambda belief, *seen: learner._advance(state(belief), *seen, **options).belief
        )(runs.belief, played, losses)
        sums = runs.regret
        if costs is None:
            gaps = means - least(means)
            sums = sums.add(total(distribution_of(runs) * gaps) / plays - gaps)
        suffered = jnp.take_along_axis(losses, chosen, axis=0, mode="promise_in_bounds")
        reaction = runs.environment
        if source is None:
            seen = (chosen[0], suffered[0]) if plays == 1 else (chosen, suffered)
            reaction = each_run(environment.update)(reaction, *seen)
        counts = None if runs.counts is None else jnp.where(played, runs.counts + 1, runs.counts)
        runs = Runs(belief, reaction, sums, counts, finite, mixed)
        return runs, (chosen, suffered)

    return play


def _losses(environment: Environment, state: Any, t: Array, bits: Array) -> tuple[Array, Array]:
    pair = environment.losses(state, t, as_key(bits))
    shapes = [jnp.shape(part) for part in pair] if isinstance(pair, tuple) else jnp.shape(pair)
    if shapes != [(environment.arms,)] * 2:
        raise ValueError(
            f"An environment's `losses` must return (losses, means), each of shape "
            f"({environment.arms},), but this one gave {shapes}."
        )
    return jnp.asarray(pair[0], float), jnp.asarray(pair[1], float)


def _losses_of_chosen(
    chosen: Int[Array, "plays *runs"], source: Source, key: Array, t: Array
) -> tuple[PerArm, PerArm]:
    """The losses of the chosen arms and the means of all, with no random word for the others."""
    drawn = [source(t, word[None]) for word in fusion_barrier(noise.threefry(key, t, chosen)[0])]
    losses, index = jnp.zeros(()), first_axis_index((len(drawn[0][1]), *chosen.shape[1:]))
    for arm, (every, _) in zip(chosen[:, None], drawn, strict=True):
        every = jnp.broadcast_to(every, index.shape)
        loss = fusion_barrier(jnp.take_along_axis(every, arm, axis=0, mode="promise_in_bounds"))
        losses = jnp.where(index == arm, loss, losses)
    return losses, drawn[0][1]


def _regret_by_arm(means: Float[Array, "arms *#runs"], plays: int) -> Callable[[PerArm], PerArm]:
    """Each arm's share of a round's regret. None is negative, so their sum loses no digits."""
    if plays == 1:
        gaps = means - means.min(0)
        return lambda distribution: distribution * gaps
    gaps = means - jnp.sort(means, axis=0)[plays - 1]
    best = (gaps < 0).astype(gaps.dtype)
    return lambda distribution: (distribution - best) * gaps
