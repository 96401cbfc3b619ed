"""The loop over rounds as a CPU prefers it: a vector of runs, in one kernel for each piece of time.

A branch costs a CPU little, so each normaliser stops as soon as it has converged.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.fused_loop import in_one_kernel, rows_that_fit
from jaxpot.bandits.environments import is_oblivious
from jaxpot.bandits.problem import Log, Problem, Runs, Tile
from jaxpot.bandits.rounds import Game

T = TypeVar("T")

# A shorter window on the queue would cost more to copy than one kernel saves.
_SHORTEST_WINDOW = 8


class Piece(NamedTuple):
    """The `length` rounds that follow the first `start`.

    A loop of any length serves every piece. Recording and reverse-mode derivatives need a fixed
    one, `longest`, whose surplus rounds are skipped if the pieces are `ragged`.
    """

    start: Int[Array, ""]
    length: Int[Array, ""]
    longest: int | None
    ragged: bool


def play_in_pieces(
    problem: Problem,
    tile: Tile,
    lengths: Int[Array, " pieces"],
    *,
    longest: int | None,
    ragged: bool,
    traced: bool,
) -> tuple[Runs, Float[Array, "pieces runs"], Log | None]:
    """Play pieces of these lengths. Return the runs, their regret after each, and their log."""

    # A gradient then stores the rounds of one piece at a time.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def advance(carry: tuple[Runs, Array], length: Array) -> tuple[tuple[Runs, Array], Any]:
        runs, start = carry
        runs, log = loop(games, runs, Piece(start, length, longest, ragged))
        regret = problem.rules.comparator.regret(games.to_tile(runs.regret), problem.learner.plays)
        return (runs, start + length), (regret, log)

    # In a tile, one number for each run broadcasts against one for each arm and run.
    with jax.numpy_rank_promotion("allow") if problem.takes_runs else contextlib.nullcontext():
        games, loop = Games(problem, tile, traced), _loop_for(problem, tile)
        (runs, _), (regret, log) = lax.scan(advance, (games.tile.runs, tile.rounds), lengths)
    return games.to_tile(runs), regret, log


class Games:
    """The `Game` of a tile, with the runs along the axis that suits the learner."""

    def __init__(self, problem: Problem, tile: Tile, traced: bool) -> None:
        # Code that was written for one run, such as a product of matrices, wants the runs first.
        self.problem, self.axis = problem, -1 if problem.takes_runs else 0
        self.tile = jax.tree.map(lambda x: jnp.moveaxis(x, -1, self.axis) if x.ndim else x, tile)
        # A trace might ask for derivatives, which an idle round has too.
        skip_idle = tile.key.shape[1] == 1 and not traced
        self.game = Game(problem, tile, skip_idle=skip_idle) if problem.takes_runs else None

    def to_tile(self, tree: T) -> T:
        """The tree with its runs along the last axis again."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, self.axis, -1), tree)

    def call(self, method: Callable[..., T], own: tuple, shared: Array) -> T:
        """A method of `Game`, given each run's `own` arguments, which start with the run."""
        if self.game is not None:
            return method(self.game, *own, shared)

        def one_run(own: tuple, key: Array, instance: Array | None) -> T:
            game = Game(self.problem, Tile(own[0], self.tile.rounds, key, instance))
            return method(game, *own, shared)

        return jax.vmap(one_run)(own, self.tile.key, self.tile.instances)


def _loop_for(problem: Problem, tile: Tile) -> Callable[[Games, Runs, Piece], tuple[Runs, Any]]:
    """The fastest way to play a piece that the problem allows. All give the same runs."""
    if problem.rules.drawn_delays and not problem.rules.record:
        return _at_own_pace
    if not _may_fuse(problem, tile):
        return _round_by_round
    queue = tile.runs.queue
    if queue is not None and _SHORTEST_WINDOW <= rows_that_fit(queue) < queue.size:
        return _in_windows
    return _fused


def _may_fuse(problem: Problem, tile: Tile) -> bool:
    """Whether all the code in a round is this library's, or else simple arithmetic."""
    if not (is_oblivious(problem.environment) and problem.takes_runs):
        return False
    belief = jax.tree.map(lambda x: x[..., 0], tile.runs.belief)
    return problem.player().may_fuse(belief, tile.rounds)


def _round_by_round(games: Games, runs: Runs, piece: Piece) -> tuple[Runs, Log | None]:
    def play(runs: Runs, rounds: Array) -> tuple[Runs, Log | None]:
        runs, log = games.call(Game.play, (runs,), rounds)
        return runs, games.to_tile(log) if games.problem.rules.record else None

    if piece.longest is None:
        end = piece.start + piece.length
        return lax.fori_loop(piece.start, end, lambda t, runs: play(runs, t)[0], runs), None

    def skip(runs: Runs, rounds: Array) -> tuple[Runs, Log | None]:
        return runs, jax.tree.map(jnp.zeros_like, jax.eval_shape(play, runs, rounds)[1])

    def step(runs: Runs, index: Array) -> tuple[Runs, Log | None]:
        if piece.ragged:
            return lax.cond(index < piece.length, play, skip, runs, piece.start + index)
        return play(runs, piece.start + index)

    return lax.scan(step, runs, jnp.arange(piece.longest, dtype=jnp.int32))


def _fused(games: Games, runs: Runs, piece: Piece) -> tuple[Runs, Log | None]:
    return in_one_kernel(lambda: _round_by_round(games, runs, piece))


def _in_windows(games: Games, runs: Runs, piece: Piece) -> tuple[Runs, Log | None]:
    """Cut the piece into parts, and give each kernel only the slots of the queue that it uses."""
    span = rows_that_fit(runs.queue) - 1
    longest = piece.longest and min(piece.longest, span)

    def play_part(runs: Runs, offset: Array) -> tuple[Runs, Log | None]:
        assert runs.queue is not None
        length = jnp.clip(piece.length - offset, 0, span)
        part = Piece(piece.start + offset, length, longest, ragged=True)
        window = runs.queue.window(part.start + 1, (longest or span) + 1)
        played, log = _fused(games, replace(runs, queue=window), part)
        assert played.queue is not None
        return replace(played, queue=runs.queue.with_window(played.queue, part.start + 1)), log

    if piece.longest is None:
        parts = -(-piece.length // span)
        return lax.fori_loop(0, parts, lambda i, runs: play_part(runs, i * span)[0], runs), None
    runs, logs = lax.scan(play_part, runs, jnp.arange(0, piece.longest, span, dtype=jnp.int32))
    return runs, jax.tree.map(lambda x: lax.collapse(x, 0, 2)[: piece.longest], logs)


def _at_own_pace(games: Games, runs: Runs, piece: Piece) -> tuple[Runs, None]:
    """With drawn delays, the runs meet only at the end of the piece."""
    end = piece.start + piece.length

    def unfinished(carry: tuple[Runs, Array, Array]) -> Array:
        _, rounds, cursor = carry
        return jnp.any((rounds < end) | (cursor >= 0))

    def step(carry: tuple[Runs, Array, Array]) -> tuple[Runs, Array, Array]:
        return games.call(Game.play_at_own_pace, carry, end)

    first = runs, jnp.full_like(runs.faults, piece.start), jnp.full_like(runs.faults, -1)
    return lax.while_loop(unfinished, step, first)[0], None
