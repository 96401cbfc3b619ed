"""Many independent runs of a learner against an environment."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxpot.bandits import engine, noise, plan
from jaxpot.bandits.environments import Environment, Oblivious, Replay
from jaxpot.bandits.rounds import Runs, Tile, as_key, instance_shape, is_steady, run_keys
from jaxpot.online.arms import Sum
from jaxpot.online.checks import count, is_traced
from jaxpot.online.learner import INF, NOT_FINITE, LearnerState, is_sound
from jaxpot.online.schedules import Tuned
from jaxpot.simplex.rows import require

# The most entries in any one array of a result: 8 GiB in float32.
_MOST_ENTRIES = 2**31 - 1


class SimulationState(eqx.Module):
    """Where a simulation stopped. Every leaf is an array that starts with (*instances, runs)."""

    learner: LearnerState
    environment: Any
    regret: Sum
    counts: Int[Array, "*instances runs arms"]
    key: UInt32[Array, "*instances runs 2"]


class Simulation(eqx.Module):
    """The result of `simulate`.

    Attributes:
        regret: the pseudo-regret of each run at each checkpoint.
        checkpoints: those rounds. The last is the last round played.
        counts: how often each arm was played.
        state: pass it back as `state=` to go on.
        arms, losses: with `record=True`, the arms played in each round of this call, and their
            losses. With several plays they have a last axis for those.
    """

    regret: Float[Array, "*instances runs checkpoints"]
    checkpoints: Int[Array, " checkpoints"]
    state: SimulationState
    arms: Int[Array, "..."] | None
    losses: Float[Array, "..."] | None

    @property
    def counts(self) -> Int[Array, "*instances runs arms"]:
        return self.state.counts


def simulate(
    learner: INF,
    environment: Environment,
    rounds: int,
    runs: int | None = None,
    *,
    key: PRNGKeyArray | None = None,
    checkpoints: int | ArrayLike = 100,
    record: bool = False,
    horizon: int | None = None,
    state: SimulationState | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Simulation:
    r"""Play independent runs, and report their pseudo-regret.

    That is $\sum_t \langle w_t, \mu_t \rangle - \min_i \sum_t \mu_{t,i}$, for the sampling laws w
    and the mean losses $\mu$. With m plays, the comparison is with the best m arms. It works under
    `jit` and `vmap`, and with full information under `grad`.

    Args:
        learner: a preset such as `tsallis_inf()`, or any `INF`.
        environment: the source of losses. A batch of instances adds leading axes to the result.
        rounds: how many rounds to play in this call.
        runs: how many runs to play on each instance; 1 by default.
        key: decides every run. A run's random numbers do not depend on how many others there are.
        checkpoints: how many evenly spaced rounds to report at, or a list of rounds, counted from
            the start of this call. The last round is always reported.
        record: whether to keep the arms and losses of every round.
        horizon: the number of rounds that the learner is tuned for; `rounds` by default.
        state: `result.state` of an earlier call, to go on as if it had not stopped.
        mesh: devices to spread the runs over.
        progress: whether a long call shows a bar; by default, on a terminal.

    >>> arms = jp.bandits.Bernoulli([0.2, 0.8])
    >>> result = jp.bandits.simulate(jp.bandits.exp3(), arms, 500, 32, key=jax.random.key(0))
    >>> result.regret.shape, int(result.checkpoints[-1]), int(result.counts.sum(0).argmax())
    ((32, 100), 500, 0)
    """
    if not isinstance(learner, INF) or not isinstance(environment, Environment):
        raise ValueError(
            "`simulate` takes a learner such as `tsallis_inf()`, then an environment such as "
            f"`Bernoulli(means)`, not {type(learner).__name__} and {type(environment).__name__}."
        )
    if not isinstance(state, SimulationState | None):
        raise ValueError(
            f"`state` must be an earlier `result.state`, not a {type(state).__name__}."
        )
    rounds, arms = count(rounds, "rounds", most=2**31 - 2), count(environment.arms, "arms")
    if runs is None:
        runs = 1 if state is None else state.counts.shape[-2]
    shape = (*instance_shape(environment), count(runs, "runs"))
    marks = plan.checkpoints_for(checkpoints, rounds)
    lanes = math.prod(shape)
    if lanes * max(arms, len(marks), record * rounds * learner.plays) > _MOST_ENTRIES:
        raise ValueError(
            f"The result would hold an array of over {_MOST_ENTRIES} entries. Use fewer runs or "
            "checkpoints, or with `record=True` fewer rounds in each call."
        )
    if state is None:
        if key is None:
            raise ValueError("Pass a `key` to start a simulation, or a `state` to resume one.")
        origin = learner.init(arms, rounds if horizon is None else horizon)
        played = 0
    else:
        origin = _resumable(learner, environment, state, (*shape, arms), rounds, horizon)
        played = _first(state.learner.rounds)
    if isinstance(environment, Replay):
        environment = environment.within(played + rounds)

    # A trace may be hiding in a closure, but then it shows in what a compiled function returns.
    trial = (
        None
        if state is None and isinstance(environment, Oblivious)
        else _probe(learner, environment)
    )
    traced = is_traced((learner, environment, origin, key, trial))
    on_cpu = (jax.default_backend() if mesh is None else mesh.devices.flat[0].platform) == "cpu"
    threads = min(plan.cores(), lanes) if on_cpu and mesh is None and not traced else 1
    layout = plan.layout_for(lanes, arms, threads if mesh is None else mesh.size, on_cpu)
    work = None if traced else layout.tiles * (layout.width * arms + 64)
    calls = plan.pieces_for(marks, work, on_cpu)
    length = int(calls.max()) if traced or record else None
    if mesh is not None:
        mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    ragged = length is not None and bool(calls.min() < length)
    mode = engine.Mode(on_cpu, bool(record), length, ragged, mesh)

    # Only the calls that hold a checkpoint are kept, so that memory does not grow with the rounds.
    ends = np.isin(calls.cumsum().reshape(calls.shape), marks) & (calls > 0)
    wanted = np.asarray(ends.any(1) | record)
    places = np.flatnonzero(ends[wanted])
    steps = np.flatnonzero(np.arange(length or 0) < calls[..., None]) if record else None

    shares, tuned_for = _split(environment, origin, key, shape, layout, threads)
    problem = learner, environment, tuned_for
    shares, reports = engine.run(problem, shares, calls, wanted, mode, traced, progress)
    result, finite, sound = _join(learner, tuned_for, shares, reports, places, steps, marks, shape)
    result = require(result, finite, "The environment gave a loss or mean that is NaN or infinite.")
    return require(result, sound, NOT_FINITE)


@jax.jit
def _first(shared: Array) -> Array:
    """A value that all runs have in common."""
    return shared.max()


def _resumable(
    learner: INF,
    environment: Environment,
    state: SimulationState,
    shape: tuple[int, ...],
    rounds: int,
    horizon: int | None,
) -> SimulationState:
    if state.counts.shape != shape:
        raise ValueError(
            f"`state` has the shape {state.counts.shape}, as (*instances, runs, arms), but this "
            f"call asks for {shape}."
        )
    if state.regret.value.shape != (shape[:-1] if is_steady(environment) else shape):
        raise ValueError("`state` comes from another kind of environment than this one.")
    fresh = eqx.filter_eval_shape(learner.init, shape[-1], 1)
    if jax.tree.structure(fresh) != jax.tree.structure(state.learner):
        raise ValueError("`state` comes from a learner with other parts than this one.")
    played, tuned_for = _first(state.learner.rounds), _first(state.learner.horizon)
    state = require(state, played < 2**31 - 1 - rounds, "A run has at most 2^31 - 2 rounds.")
    if horizon is not None:
        message = "`horizon` differs from the one that this simulation started with."
        return require(state, tuned_for == float(horizon), message)
    if isinstance(learner.learning_rate, Tuned) or isinstance(learner.mix, Tuned):
        message = (
            "This would run past the horizon that the learner was tuned for. Pass the total "
            "number of rounds as `horizon` in the first call."
        )
        return require(state, played + rounds <= tuned_for, message)
    return state


@eqx.filter_jit
def _probe(learner: INF, environment: Environment) -> Any:
    key = jax.random.key(0)
    first = environment.losses(environment.init(key), jnp.int32(1), key)
    return first, learner.init(environment.arms, 1)


@eqx.filter_jit
def _split(
    environment: Environment,
    origin: LearnerState | SimulationState,
    key: PRNGKeyArray | None,
    shape: tuple[int, ...],
    layout: plan.Layout,
    threads: int,
) -> tuple[list[Tile], Array | None]:
    """The runs as one stack of tiles for each thread, and the horizon."""
    lanes = math.prod(shape)
    keys = None if key is None else run_keys(key, environment, shape[-1]).T
    if isinstance(origin, LearnerState):
        state = _started(environment, origin, keys)  # pyright: ignore
    else:
        state = jax.tree.map(lambda x: x.reshape(lanes, *x.shape[len(shape) :]), origin)
    finite = jnp.ones(lanes, bool)
    runs = Runs(state.learner.belief, state.environment, state.regret, state.counts, finite)
    instances = jnp.arange(lanes) // shape[-1] if lanes > shape[-1] else None
    tile = Tile(runs, state.learner.rounds, state.key if keys is None else keys, instances)
    tiles = layout.shares * layout.tiles

    def tiled(x: Array) -> Array:
        # Spare lanes repeat the last run, and are dropped at the end.
        spare = jnp.broadcast_to(x[-1], (tiles * layout.width - lanes, *x.shape[1:]))
        x = jnp.concatenate([x, spare]).reshape(tiles, layout.width, *x.shape[1:])
        return jnp.moveaxis(x, 1, -1)

    stack = eqx.tree_at(lambda tile: tile.rounds, jax.tree.map(tiled, tile), replace_fn=_of_tile)
    size = tiles // threads
    shares = [jax.tree.map(lambda x, i=i: x[i : i + size], stack) for i in range(0, tiles, size)]
    return shares, jax.tree.map(lambda x: x[0], state.learner.horizon)


def _of_tile(shared: Array) -> Array:
    return shared[:, 0]


def _started(
    environment: Environment, learner: LearnerState, keys: UInt32[Array, "lanes 2"]
) -> SimulationState:
    def start(key: Array) -> SimulationState:
        world = environment.init(as_key(noise.words(key, jnp.int32(0), 2)))
        regret = Sum.zeros(() if is_steady(environment) else (learner.arms,))
        return SimulationState(learner, world, regret, jnp.zeros(learner.arms, jnp.int32), key)

    return jax.vmap(start)(keys)


@eqx.filter_jit
def _join(
    learner: INF,
    horizon: Any,
    shares: list[Tile],
    reports: list[list[Any]],
    places: Int[np.ndarray, " checkpoints"],
    steps: Int[np.ndarray, " rounds"] | None,
    marks: Int[np.ndarray, " checkpoints"],
    shape: tuple[int, ...],
) -> tuple[Simulation, Bool[Array, ""], Bool[Array, ""]]:
    """The result, whether every loss was finite, and whether every learner is sound."""
    lanes = math.prod(shape)

    def joined(trees: list, axis: int) -> Any:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis), *trees)

    def by_run(x: Array) -> Array:
        x = jnp.moveaxis(x, -1, 1)
        return x.reshape(-1, *x.shape[2:])[:lanes]

    tiles = joined(shares, 0)
    runs, keys = jax.tree.map(by_run, (tiles.runs, tiles.key))
    regret, played = jax.tree.map(by_run, joined([joined(call, 0) for call in reports], 1))
    arms = losses = None
    if played is not None:
        arms, losses = (x.reshape(lanes, -1, learner.plays)[:, steps] for x in played)
        if learner.plays == 1:
            arms, losses = arms[..., 0], losses[..., 0]
        else:
            arms, losses = jax.lax.sort_key_val(arms, losses)
    rounds = tiles.rounds[0]
    learners = LearnerState(jnp.full(lanes, rounds), jnp.full(lanes, horizon), runs.belief)
    state = SimulationState(learners, runs.environment, runs.regret, runs.counts, keys)
    regret, state, arms, losses = jax.tree.map(
        lambda x: x.reshape(*shape, *x.shape[1:]), (regret[:, places], state, arms, losses)
    )
    sound = jax.vmap(lambda state: is_sound(learner, state))(learners).all()
    result = Simulation(regret, rounds - marks[-1] + marks, state, arms, losses)
    return result, runs.losses_finite.all(), sound & jnp.isfinite(regret).all()
