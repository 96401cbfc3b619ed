"""Play stacks of tiles through calls of a compiled loop, on threads or on devices."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot import progress
from jaxpot._backend.cpu_tiles import jit_with_wide_vectors, side_by_side
from jaxpot._backend.eager_vmap import batch_on_cores
from jaxpot._backend.tuning import by_platform
from jaxpot.bandits.chunks import play_in_chunks
from jaxpot.bandits.pieces import play_in_pieces
from jaxpot.bandits.problem import Log, Problem, Runs, Tile
from jaxpot.bandits.sharding import REPLICATED, RunSharding
from jaxpot.bandits.tiles import from_tiles, problem_specs, to_tiles

# The regret after each piece of a call, and the log of each.
Report = tuple[Float[Array, "tiles pieces width"], Log | None]


@dataclass(frozen=True)
class Options:
    """What a compiled call depends on, besides shapes.

    Attributes:
        traced: whether it is part of the caller's program, whose platform is not yet known.
        longest_piece: the most rounds in a piece, if the call is traced or records.
        ragged: whether some piece is shorter than that.
        tiled: whether it is known to use the CPU's loop, which takes any number of rounds.
        sharding: which device holds which runs, if there is a mesh.
        rounds: the number of rounds in the call, unless it is `tiled`.
    """

    traced: bool
    longest_piece: int | None
    ragged: bool
    tiled: bool
    sharding: RunSharding | None
    rounds: int = 0


class Call(NamedTuple):
    """What a compiled call plays on a stack of tiles: pieces of time of these `lengths`."""

    problem: Problem
    lengths: Int[Any, " pieces"]
    options: Options


def run(
    problem: Problem,
    stacks: list[Tile],
    calls: Int[np.ndarray, "calls pieces"],
    wanted: Bool[np.ndarray, " calls"],
    options: Options,
    shown: bool | None,
) -> tuple[list[Tile], list[list[Report]]]:
    """Make the calls on every stack. Return the stacks, and their reports from `wanted` calls."""

    def arguments(lengths: np.ndarray) -> list[tuple[Call, Tile]]:
        rounds = 0 if options.tiled else int(lengths.sum())
        call = Call(problem, lengths, replace(options, rounds=rounds))
        return [(call, tiles) for tiles in stacks]

    if options.traced:
        (only,) = arguments(calls[0])
        tiles, report = _compiled(*only) if options.sharding else batch_on_cores(_compiled, *only)
        return [tiles], [[report]]
    compiled = jit_with_wide_vectors(play) if options.tiled else _compiled
    reports = []
    with (
        side_by_side(compiled, arguments(calls[0])) as on_threads,
        progress.bar(int(calls.sum()), " rounds", shown) as bar,
    ):
        for lengths, is_wanted in zip(calls, wanted, strict=True):
            results = on_threads(arguments(lengths))
            stacks = [tiles for tiles, _ in results]
            if is_wanted:
                reports.append([report for _, report in results])
            bar.update(int(lengths.sum()))
    return stacks, reports


def play(call: Call, tiles: Tile) -> tuple[Tile, Report]:
    """Play a stack of tiles, on each device if there is a mesh."""
    on_device = functools.partial(_play_on_device, call.options)
    if sharding := call.options.sharding:
        specs = problem_specs(sharding), sharding.by_tile, REPLICATED
        on_device = sharding.on_each_device(on_device, specs, sharding.by_tile)
    return on_device(call.problem, tiles, jnp.asarray(call.lengths))


_compiled = eqx.filter_jit(play)


def _play_on_device(
    options: Options, problem: Problem, tiles: Tile, lengths: Array
) -> tuple[Tile, Report]:
    if axes := jax.sharding.get_abstract_mesh().manual_axes:
        # Under `shard_map`, what a loop carries must differ between devices from the start.
        tiles = jax.tree.map(lambda x: jnp.where(lax.axis_index(axes) < 0, x, x), tiles)
    by_tile = functools.partial(_tile_by_tile, options, problem)
    at_once = functools.partial(_all_at_once, options, problem)
    if options.traced:
        runs, regret, log = by_platform(tiles, lengths, cpu=by_tile, plain=at_once)
    else:
        runs, regret, log = (by_tile if options.tiled else at_once)(tiles, lengths)
    rounds = tiles.rounds + lengths.sum(dtype=lengths.dtype)
    return Tile(runs, rounds, tiles.key, tiles.instances), (regret, log)


def _tile_by_tile(
    options: Options, problem: Problem, tiles: Tile, lengths: Array
) -> tuple[Runs, Array, Log | None]:
    """A CPU's way: one tile after another."""
    settings = {"longest": options.longest_piece, "ragged": options.ragged}

    # In place, since a long queue would otherwise be allocated twice.
    def play_tile(runs: Runs, index: Array) -> tuple[Runs, tuple[Array, Log | None]]:
        stack = replace(tiles, runs=runs)
        tile = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), stack)
        new, regret, log = play_in_pieces(problem, tile, lengths, traced=options.traced, **settings)
        runs = jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y, index, 0), runs, new)
        return runs, (regret, log)

    runs, (regret, log) = lax.scan(play_tile, tiles.runs, jnp.arange(len(tiles.key)))
    return runs, regret, log


def _all_at_once(
    options: Options, problem: Problem, tiles: Tile, lengths: Array
) -> tuple[Runs, Array, Log | None]:
    """The plain way: the tiles as one batch."""
    runs, key, instances = jax.tree.map(from_tiles, (tiles.runs, tiles.key, tiles.instances))
    batch, ends = Tile(runs, tiles.rounds[0], key, instances), lengths.cumsum(dtype=lengths.dtype)
    runs, regret, log = play_in_chunks(problem, batch, options.rounds, ends)
    offsets = jnp.arange(options.longest_piece or 0, dtype=ends.dtype)
    rounds_of_pieces = (ends - lengths)[:, None] + offsets[None]
    log = jax.tree.map(lambda x: jnp.moveaxis(x[rounds_of_pieces], 2, 0), log)
    return jax.tree.map(lambda x: to_tiles(x, len(tiles.key)), (runs, regret.T, log))
