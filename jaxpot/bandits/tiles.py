"""From a start or a saved state to tiles of runs, and from tiles to a result."""

import dataclasses
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from jaxpot._backend.cpu_tiles import Tiling
from jaxpot._errors import require
from jaxpot.bandits.faults import avoided, unless
from jaxpot.bandits.feedback import Queue
from jaxpot.bandits.problem import Log, Problem, Runs, Tile
from jaxpot.bandits.results import DelayedState, Simulation, SimulationState
from jaxpot.bandits.rounds import Game
from jaxpot.bandits.scenes import RunKey, start_of
from jaxpot.bandits.sharding import REPLICATED, RunSharding
from jaxpot.online import noise
from jaxpot.online.learner import NOT_FINITE


class Start(NamedTuple):
    """Where a call of `simulate` begins.

    Attributes:
        origin: a `SimulationState`, or the state that every run's learner starts from.
        played: how many rounds lie behind it.
        key: decides the runs, or is None to go on with the keys in `origin`.
    """

    origin: Any
    played: Int[ArrayLike, ""]
    key: PRNGKeyArray | None


def to_tiles(x: Array, tiles: int) -> Array:
    """From the shape (runs, ...) to (tiles, ..., width)."""
    return jnp.moveaxis(x.reshape(tiles, len(x) // tiles, *x.shape[1:]), 1, -1)


def from_tiles(x: Array) -> Array:
    """The inverse of `to_tiles`."""
    return jax.lax.collapse(jnp.moveaxis(x, -1, 1), 0, 2)


@eqx.filter_jit
def split(problem: Problem, start: Start, sharding: RunSharding, tiling: Tiling) -> list[Tile]:
    """The runs as one stack of tiles for each thread. Each device builds its own."""
    resumed = isinstance(start.origin, SimulationState)
    runs, tiles = sharding.shape[-1], tiling.threads * tiling.tiles

    def build(problem: Problem, origin: Any, played: Array, key: Any) -> list[Tile]:
        own, keys = sharding.own(tiles * tiling.width), None
        if key is not None:
            # A run's key does not depend on how many runs, instances or devices there are.
            seed = jax.random.bits(key, (2,), jnp.uint32)
            keys = jnp.stack(noise.threefry(seed, *divmod(sharding.numbers(own), runs)), -1)
        if resumed:
            state = jax.tree.map(lambda x: jax.lax.collapse(x, 0, len(sharding.shape))[own], origin)
            lanes, keys = _runs_of(problem, state), state.key if keys is None else keys
        else:
            lanes = jax.vmap(lambda key: started(problem, origin, key))(keys)
        instances = own // sharding.block[-1] if math.prod(sharding.block[:-1]) > 1 else None
        lanes, keys, instances = jax.tree.map(
            lambda x: to_tiles(x, tiles), (lanes, keys, instances)
        )
        stack = Tile(lanes, jnp.full(tiles, played, jnp.int32), keys, instances)
        starts = range(0, tiles, tiling.tiles)
        return [jax.tree.map(lambda x, i=i: x[i : i + tiling.tiles], stack) for i in starts]

    specs = problem_specs(sharding), sharding.by_run if resumed else REPLICATED
    sharded = sharding.on_each_device(build, (*specs, REPLICATED, REPLICATED), sharding.by_tile)
    return sharded(problem, *start)


def problem_specs(sharding: RunSharding) -> Problem:
    """How each field of a `Problem` lies on the devices."""
    specs: list[Any] = [REPLICATED, sharding.by_instance, REPLICATED, REPLICATED]
    return Problem(*specs)


def started(problem: Problem, learner: Any, key: RunKey) -> Runs:
    """One run before its first round, given the state of its learner."""
    arms, rules, zero = problem.environment.arms, problem.rules, jnp.int32(0)
    run = Runs(
        belief=problem.player().belief_of(learner),
        environment=start_of(problem.environment, key),
        queue=None,
        regret=rules.comparator.zeros(arms),
        counts=jnp.zeros(arms, jnp.int32),
        faults=zero,
    )
    if not (rules.delay or rules.drawn_delays):
        return run
    game = Game(problem, Tile(run, zero, key, zero))
    feedback = jax.eval_shape(lambda: game.act(run, zero)[2])
    return dataclasses.replace(run, queue=Queue.empty(feedback, rules.delay, rules.drawn_delays))


def _runs_of(problem: Problem, state: SimulationState) -> Runs:
    belief = problem.player().belief_of(state.learner)
    queue = state.queue if isinstance(state, DelayedState) else None
    faults = jnp.zeros(len(state.key), jnp.int32)
    return Runs(belief, state.environment, queue, state.regret, state.counts, faults)


def _state_of(problem: Problem, runs: Runs, rounds: Array, keys: Array) -> SimulationState:
    assert runs.counts is not None
    learners = jax.vmap(
        lambda belief, _: problem.player().state_of(belief, problem.updates(rounds))
    )
    parts = learners(runs.belief, keys), runs.environment, runs.regret, runs.counts, keys
    return SimulationState(*parts) if runs.queue is None else DelayedState(*parts, runs.queue)


@eqx.filter_jit
def join(
    problem: Problem,
    stacks: list[Tile],
    reports: list[list[Any]],
    places: Int[np.ndarray, " checkpoints"],
    steps: Int[np.ndarray, " rounds"] | None,
    checkpoints: Int[np.ndarray, " checkpoints"],
    sharding: RunSharding,
    traced: bool,
) -> tuple[Simulation, Bool[Array, " faults"]]:
    """The result, and whether it is free of each of the `FAULTS`. If `traced`, a faulty run is NaN.

    `places` says after which of the reported pieces the checkpoints come, and `steps` which of the
    recorded rounds were played.
    """

    def joined(trees: list, axis: int) -> Any:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)

    def assemble(problem: Problem, stacks: list[Tile], reports: list, shared: tuple) -> tuple:
        places, steps, checkpoints = shared
        runs, keys = joined([jax.tree.map(from_tiles, (x.runs, x.key)) for x in stacks], 0)
        regret, log = jax.tree.map(from_tiles, joined([joined(call, 0) for call in reports], 1))
        rounds, regret = stacks[0].rounds[0], regret[:, places]
        state = _state_of(problem, runs, rounds, keys)
        faults = runs.faults | unless(jnp.isfinite(regret).all(1), NOT_FINITE)
        faults |= jax.vmap(lambda state: problem.player().faults_at_end(state.learner))(state)
        by_run = regret, state, _as_reported(log, steps)
        if traced:
            by_run = jax.vmap(lambda run, ok: require(run, ok, NOT_FINITE))(by_run, faults == 0)
        ends = rounds - checkpoints[-1] + checkpoints
        return jax.tree.map(sharding.gathered, by_run), ends, sharding.everywhere(avoided(faults))

    sharded = sharding.on_each_device(
        assemble,
        (problem_specs(sharding), sharding.by_tile, sharding.by_tile, REPLICATED),
        (sharding.by_run, REPLICATED, REPLICATED),
    )
    (regret, state, log), ends, passed = sharded(
        problem, stacks, reports, (places, steps, checkpoints)
    )
    return Simulation(regret, ends, state, *log), passed


def _as_reported(log: Log | None, steps: Any) -> tuple:
    """The fields of a log, from (runs, pieces, rounds in a piece, ...) to (runs, rounds, ...)."""
    if log is None:
        return None, None
    fields: Log = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3)[:, steps], log)
    by_play, by_round = fields[:3], fields[3:]
    if fields.arms.shape[-1] == 1:
        return *jax.tree.map(lambda x: x[..., 0], by_play), *by_round
    order = fields.arms.argsort(-1)
    return *jax.tree.map(lambda x: jnp.take_along_axis(x, order, -1), by_play), *by_round
