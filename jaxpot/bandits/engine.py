"""Play tiles of runs through pieces of time, on threads or on devices."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxpot import progress
from jaxpot.bandits.environments import Environment
from jaxpot.bandits.kernel import in_one_kernel
from jaxpot.bandits.rounds import Runs, Tile, regret_of, round_function
from jaxpot.bandits.spread import WHOLE, Spread
from jaxpot.online.learner import INF


@dataclass(frozen=True)
class Mode:
    """What a compiled call depends on, besides shapes.

    A loop of any length serves every number of rounds. Recording and reverse-mode derivatives need
    a fixed `length`, whose surplus rounds are skipped if the pieces are `ragged`.
    """

    on_cpu: bool
    traced: bool
    record: bool
    length: int | None
    ragged: bool
    spread: Spread | None


def _piece(play: Callable, mode: Mode, runs: Runs, rounds: Array, length: Array) -> tuple:
    if mode.length is None:
        return lax.fori_loop(rounds, rounds + length, lambda t, runs: play(runs, t)[0], runs), None

    def step(runs: Runs, index: Array) -> tuple:
        def go(runs: Runs) -> tuple:
            runs, played = play(runs, rounds + index)
            return runs, played if mode.record else None

        def skip(runs: Runs) -> tuple:
            return runs, jax.tree.map(jnp.zeros_like, jax.eval_shape(go, runs)[1])

        return lax.cond(index < length, go, skip, runs) if mode.ragged else go(runs)

    indices = jnp.arange(mode.length, dtype=jnp.int32)
    return lax.scan(step, runs, indices, unroll=1 if mode.on_cpu else 4)


def _play(
    learner: INF,
    environment: Environment,
    horizon: Array | None,
    tiles: Tile,
    lengths: Int[Array | np.ndarray, " pieces"],
    mode: Mode,
) -> tuple[Tile, Any]:
    """The tiles after these pieces, with the regret after each and the plays within each."""

    def through_pieces(tile: Tile) -> tuple[Tile, Any]:
        # A branch pays only on a CPU, and a trace might ask for derivatives.
        play = round_function(learner, environment, horizon, tile, mode.on_cpu and not mode.traced)
        loop = functools.partial(_piece, play, mode)

        # A gradient then stores the rounds of one piece at a time.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def piece(carry: tuple[Runs, Array], length: Array) -> tuple:
            arguments = *carry, length
            runs, played = in_one_kernel(loop, *arguments) if mode.on_cpu else loop(*arguments)
            return (runs, carry[1] + length), (regret_of(runs, environment, learner.plays), played)

        (runs, rounds), report = lax.scan(piece, (tile.runs, tile.rounds), jnp.asarray(lengths))
        return Tile(runs, rounds, tile.key, tile.instances), report

    if axes := jax.sharding.get_abstract_mesh().manual_axes:
        # Under `shard_map`, what a loop carries must differ between devices from the start.
        tiles = jax.tree.map(lambda x: jnp.where(lax.axis_index(axes) < 0, x, x), tiles)
    return lax.map(through_pieces, tiles)


def _call(*arguments: Any, mode: Mode) -> tuple[Tile, Any]:
    play = functools.partial(_play, mode=mode)
    if spread := mode.spread:
        specs = WHOLE, spread.by_instance, WHOLE, spread.by_tile, WHOLE
        play = spread.on_each(play, specs, spread.by_tile)
    return play(*arguments)


_compiled = eqx.filter_jit(_call)
# By default XLA uses half of a 512-bit register. Only an outermost `jit` may say otherwise.
_compiled_wide = eqx.filter_jit(_call, compiler_options={"xla_cpu_prefer_vector_width": 512})  # pyright: ignore


def run(
    problem: tuple[INF, Environment, Array | None],
    shares: list[Tile],
    calls: Int[np.ndarray, "calls pieces"],
    wanted: np.ndarray,
    mode: Mode,
    shown: bool | None,
) -> tuple[list[Tile], list[list[Any]]]:
    """Make the calls on every share. Return the shares, and their reports from `wanted` calls."""
    if mode.traced:
        tiles, report = _compiled(*problem, shares[0], calls[0], mode=mode)
        return [tiles], [[report]]
    compiled = _compiled_wide if mode.on_cpu else _compiled
    x64 = jnp.result_type(float) == np.float64

    def work(lengths: np.ndarray, tiles: Tile) -> tuple[Tile, Any]:
        # A new thread does not inherit JAX's local settings.
        with jax.enable_x64(x64):
            return jax.block_until_ready(compiled(*problem, tiles, lengths, mode=mode))

    reports = []
    bar = progress.bar(int(calls.sum()), " rounds", len(calls) > 1 and shown)
    # XLA does not spread such small operations over cores, but it runs calls side by side.
    with bar, ThreadPoolExecutor(len(shares)) as threads:
        each = threads.map if len(shares) > 1 else map
        for lengths, is_wanted in zip(calls, wanted, strict=True):
            results = list(each(functools.partial(work, lengths), shares))
            shares = [tiles for tiles, _ in results]
            if is_wanted:
                reports.append([report for _, report in results])
            bar.update(int(lengths.sum()))
    return shares, reports
