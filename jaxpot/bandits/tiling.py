"""From a start or a saved state to tiles of runs, and from tiles to a result."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray, UInt32

from jaxpot.bandits import noise
from jaxpot.bandits.environments import Environment
from jaxpot.bandits.plan import Layout
from jaxpot.bandits.results import Simulation, SimulationState
from jaxpot.bandits.rounds import Runs, Tile, as_key, is_steady
from jaxpot.bandits.spread import WHOLE, Spread
from jaxpot.online.arms import Sum
from jaxpot.online.learner import INF, NOT_FINITE, SPARSE, LearnerState, explores, is_sound

# What `join` checks. In this order, because each fault may bring on those after it.
FAULTS = "The environment gave a loss or mean that is NaN or infinite.", SPARSE, NOT_FINITE


@eqx.filter_jit
def split(
    environment: Environment,
    origin: LearnerState | SimulationState,
    played: Int[ArrayLike, ""],
    key: PRNGKeyArray | None,
    spread: Spread,
    layout: Layout,
) -> list[Tile]:
    """The runs as one stack of tiles for each thread. Each device builds its own."""
    runs, tiles = spread.shape[-1], layout.threads * layout.tiles

    def tiled(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(tiles, layout.width, *x.shape[1:]), 1, -1)

    def build(environment: Environment, origin: Any, played: Array, key: Any) -> list[Tile]:
        own, keys = spread.own(tiles * layout.width), None
        if key is not None:
            # A run's key does not depend on how many runs, instances or devices there are.
            seed = jax.random.bits(key, (2,), jnp.uint32)
            keys = jnp.stack(noise.threefry(seed, *divmod(spread.numbers(own), runs)), -1)
        if isinstance(origin, LearnerState):
            state = jax.vmap(lambda key: _started(environment, origin, key))(keys)
        else:
            state = jax.tree.map(lambda x: jax.lax.collapse(x, 0, len(spread.shape))[own], origin)
        ok = jnp.ones(len(own), bool)
        lanes = Runs(state.learner.belief, state.environment, state.regret, state.counts, ok, ok)
        instances = own // spread.block[-1] if math.prod(spread.block[:-1]) > 1 else None
        lanes, keys, instances = jax.tree.map(
            tiled, (lanes, state.key if keys is None else keys, instances)
        )
        stack = Tile(lanes, jnp.full(tiles, played, jnp.int32), keys, instances)
        starts = range(0, tiles, layout.tiles)
        return [jax.tree.map(lambda x, i=i: x[i : i + layout.tiles], stack) for i in starts]

    held = WHOLE if isinstance(origin, LearnerState) else spread.by_run
    on_each = spread.on_each(build, (spread.by_instance, held, WHOLE, WHOLE), spread.by_tile)
    return on_each(environment, origin, played, key)


def _started(
    environment: Environment, learner: LearnerState, key: UInt32[Array, " 2"]
) -> SimulationState:
    world = environment.init(as_key(noise.words(key, jnp.int32(0), 2)))
    regret = Sum.zeros(() if is_steady(environment) else (learner.arms,))
    return SimulationState(learner, world, regret, jnp.zeros(learner.arms, jnp.int32), key)


@eqx.filter_jit
def join(
    learner: INF,
    horizon: Any,
    shares: list[Tile],
    reports: list[list[Any]],
    places: Int[np.ndarray, " checkpoints"],
    steps: Int[np.ndarray, " rounds"] | None,
    marks: Int[np.ndarray, " checkpoints"],
    spread: Spread,
) -> tuple[Simulation, Bool[Array, " faults"]]:
    """The result, and whether it is free of each of the `FAULTS`."""

    def joined(trees: list, axis: int) -> Any:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)

    def by_lane(x: Array) -> Array:
        return jax.lax.collapse(jnp.moveaxis(x, -1, 1), 0, 2)

    def assemble(shares: list[Tile], reports: list[list[Any]], shared: tuple) -> tuple:
        learner, horizon, places, steps, marks = shared
        tiles = joined(shares, 0)
        runs, keys = jax.tree.map(by_lane, (tiles.runs, tiles.key))
        regret, played = jax.tree.map(by_lane, joined([joined(call, 0) for call in reports], 1))
        lanes, rounds, regret = len(keys), tiles.rounds[0], regret[:, places]
        arms = losses = None
        if played is not None:
            arms, losses = (x.reshape(lanes, -1, learner.plays)[:, steps] for x in played)
            if learner.plays == 1:
                arms, losses = arms[..., 0], losses[..., 0]
            else:
                arms, losses = jax.lax.sort_key_val(arms, losses)
        learners = LearnerState(jnp.full(lanes, rounds), jnp.full(lanes, horizon), runs.belief)
        state = SimulationState(learners, runs.environment, runs.regret, runs.counts, keys)
        sound = jax.vmap(lambda state: is_sound(learner, state))(learners).all()
        sound &= jnp.isfinite(regret).all()
        explored = explores(learner, runs.always_mixed.all())
        verdicts = jnp.stack([runs.losses_finite.all(), explored, sound])
        regret, *rest = jax.tree.map(spread.gathered, (regret, state, arms, losses))
        return Simulation(regret, rounds - marks[-1] + marks, *rest), spread.everywhere(verdicts)

    on_each = spread.on_each(
        assemble, (spread.by_tile, spread.by_tile, WHOLE), (result_specs(spread), WHOLE)
    )
    return on_each(shares, reports, (learner, horizon, places, steps, marks))


def result_specs(spread: Spread) -> Simulation:
    specs: list[Any] = [spread.by_run, WHOLE, spread.by_run, spread.by_run, spread.by_run]
    return Simulation(*specs)
