"""The loop over rounds as a CPU prefers it: a vector of runs, in one kernel for each piece of time.

A branch costs a CPU little, so each normaliser stops as soon as it has converged.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.fused_loop import in_one_kernel
from jaxpot.bandits.environments import Oblivious
from jaxpot.bandits.problem import Log, Problem, Runs, Tile
from jaxpot.bandits.rounds import Game


def play_in_pieces(
    problem: Problem,
    tile: Tile,
    lengths: Int[Array, " pieces"],
    *,
    longest: int | None,
    ragged: bool,
    traced: bool,
) -> tuple[Runs, Float[Array, "pieces runs"], Log | None]:
    """Play pieces of these lengths. Return the runs, their regret after each, and their log.

    A loop of any length serves every number of rounds. Recording and reverse-mode derivatives need
    a fixed one, `longest`, whose surplus rounds are skipped if the pieces are `ragged`.
    """
    if problem.takes_runs:
        # A trace might ask for derivatives, which an idle round has too.
        skip_idle = tile.key.shape[1] == 1 and not traced
        # In a tile, one number for each run broadcasts against one for each arm and run.
        with jax.numpy_rank_promotion("allow"):
            play = Game(problem, tile, skip_idle=skip_idle).play
            return _play(problem, tile, play, -1, lengths, longest, ragged)

    # Code that was written for one run, such as a product of matrices, is fastest with runs first.
    runs, key, instances = jax.tree.map(
        lambda x: jnp.moveaxis(x, -1, 0), (tile.runs, tile.key, tile.instances)
    )

    def play_each(runs: Runs, rounds: Array) -> tuple[Runs, Log]:
        def one_run(run: Runs, key: Array, instance: Array | None) -> tuple[Runs, Log]:
            return Game(problem, Tile(run, rounds, key, instance)).play(run, rounds)

        return jax.vmap(one_run, out_axes=(0, -1))(runs, key, instances)

    batch = Tile(runs, tile.rounds, key, instances)
    runs, regret, log = _play(problem, batch, play_each, 0, lengths, longest, ragged)
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), runs), regret, log


def _play(
    problem: Problem,
    tile: Tile,
    play: Callable[[Runs, Array], tuple[Runs, Log]],
    run_axis: int,
    lengths: Array,
    longest: int | None,
    ragged: bool,
) -> tuple[Runs, Array, Log | None]:
    def any_length(runs: Runs, rounds: Array, length: Array) -> tuple[Runs, None]:
        return lax.fori_loop(rounds, rounds + length, lambda t, runs: play(runs, t)[0], runs), None

    def fixed_length(runs: Runs, rounds: Array, length: Array) -> tuple[Runs, Any]:
        def step(runs: Runs, index: Array) -> tuple[Runs, Any]:
            def go(runs: Runs) -> tuple[Runs, Any]:
                runs, log = play(runs, rounds + index)
                return runs, log if problem.rules.record else None

            def skip(runs: Runs) -> tuple[Runs, Any]:
                return runs, jax.tree.map(jnp.zeros_like, jax.eval_shape(go, runs)[1])

            return lax.cond(index < length, go, skip, runs) if ragged else go(runs)

        return lax.scan(step, runs, jnp.arange(longest, dtype=jnp.int32))

    # A gradient then stores the rounds of one piece at a time.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def piece(carry: tuple[Runs, Array], length: Array) -> tuple[tuple[Runs, Array], Any]:
        loop = functools.partial(fixed_length if longest else any_length, *carry, length)
        runs, log = in_one_kernel(loop) if _may_fuse(problem, tile) else loop()
        sums = jax.tree.map(lambda x: jnp.moveaxis(x, run_axis, -1), runs.regret)
        regret = problem.rules.comparator.regret(sums, problem.learner.plays)
        return (runs, carry[1] + length), (regret, log)

    (runs, _), (regret, log) = lax.scan(piece, (tile.runs, tile.rounds), lengths)
    return runs, regret, log


def _may_fuse(problem: Problem, tile: Tile) -> bool:
    """Whether all the code in a round is this library's, or else simple arithmetic."""
    if not (isinstance(problem.environment, Oblivious) and problem.takes_runs):
        return False
    belief = jax.tree.map(lambda x: x[..., 0], tile.runs.belief)
    return problem.player().may_fuse(belief, tile.rounds)
