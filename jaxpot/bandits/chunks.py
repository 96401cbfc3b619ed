"""The loop over rounds: one run under `vmap`, in chunks that hold no loop of unknown length.

A GPU waits for the host at every branch. So in a chunk each normaliser takes a fixed number of
Newton steps, and leaves a NaN if they do not suffice. One check follows the chunk. If it fails, the
chunk is played again from its start, with normalisers that search until they converge.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.scalars import UNROLLED_STEPS, scan_small_arrays
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.shortcuts import attempt
from jaxpot.bandits.problem import Log, Problem, Runs, Tile
from jaxpot.bandits.rounds import Game

# The runs after a chunk, and the regret and the log of each of its rounds.
Chunk = tuple[Runs, tuple[Array, Log]]


def play_in_chunks(
    problem: Problem, batch: Tile, rounds: int, ends: Int[Array, " ends"]
) -> tuple[Runs, Float[Array, "ends runs"], Log | None]:
    """Play a batch, whose runs lie along the first axis of every array.

    Returns:
        The runs, their regret after each of `ends` rounds, and if they are recorded, their log,
        whose arrays start with (rounds, runs).
    """
    unconverged = problem.player().unconverged()
    failed = None if unconverged is None else lambda chunk: unconverged(chunk[0].belief)

    # A gradient then stores the rounds of one chunk at a time.
    @functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
    def play_and_check(scan: Callable, runs: Runs, indices: Array) -> Chunk:
        tile = dataclasses.replace(batch, runs=runs)
        play = functools.partial(_play_chunk, problem, tile, indices)
        return attempt(
            lambda: play(scan, fixed_steps=True),
            failed,
            lambda: play(lax.scan, fixed_steps=False),
        )

    def step(scan: Callable, length: int, carry: tuple, first: Array) -> tuple[tuple, Any]:
        runs, counts, regret = carry
        indices = first + jnp.arange(length, dtype=jnp.int32)
        runs, (regrets, log) = play_and_check(scan, runs, indices)
        counts = counts.at[jnp.arange(len(counts), dtype=jnp.int32)[None, :, None], log.arms].add(1)
        place = jnp.searchsorted(ends, indices + 1, method="compare_all")
        place = jnp.where(ends[place] == indices + 1, place, len(ends))
        regret = regret.at[place].add(regrets, mode="drop")
        return (runs, counts, regret), log if problem.rules.record else None

    # The plays are counted once for a chunk, which leaves less for every round to read and write.
    regret = jnp.zeros((len(ends), len(batch.key)))
    carry = varying_like(
        batch, (dataclasses.replace(batch.runs, counts=None), batch.runs.counts, regret)
    )
    length, played = _chunk_length(rounds, len(batch.key)), []
    chunks, left = divmod(rounds, length)
    if chunks:
        firsts = length * jnp.arange(chunks, dtype=jnp.int32)
        scan = functools.partial(scan_small_arrays, split=problem.player().by_scalars)
        carry, plays = lax.scan(functools.partial(step, scan, length), carry, firsts)
        played.append(jax.tree.map(lambda x: lax.collapse(x, 0, 2), plays))
    if left:
        carry, plays = step(lax.scan, left, carry, jnp.int32(rounds - left))
        played.append(plays)
    runs, counts, regret = carry
    played = jax.tree.map(lambda *parts: jnp.concatenate(parts), *played)
    return dataclasses.replace(runs, counts=counts), regret, played


def _chunk_length(rounds: int, runs: int) -> int:
    """A length that gives few chunks, and leaves few rounds over for a last, slower one."""
    # A chunk holds a few numbers for each round of each run.
    longest = min(max(2**25 // runs, 128), 512)
    lengths = range(UNROLLED_STEPS, longest + 1, UNROLLED_STEPS)
    return min(lengths, key=lambda length: sum(divmod(rounds, length)))


def _play_chunk(
    problem: Problem, batch: Tile, indices: Array, scan: Callable, fixed_steps: bool
) -> Chunk:
    def one_run(run: Runs, key: Array, instance: Array | None) -> Chunk:
        game = Game(problem, Tile(run, batch.rounds, key, instance), fixed_steps=fixed_steps)

        def step(run: Runs, index: Array) -> Chunk:
            run, log = game.play(run, batch.rounds + index)
            return run, (problem.rules.comparator.regret(run.regret, problem.learner.plays), log)

        return scan(step, run, indices)

    return jax.vmap(one_run, out_axes=(0, 1))(batch.runs, batch.key, batch.instances)
