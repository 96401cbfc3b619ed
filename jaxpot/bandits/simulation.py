"""Many independent runs of a learner against an environment."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, PRNGKeyArray

from jaxpot._backend.cpu_tiles import Tiling, batch_tiling, cores, cpu_tiling, is_cpu, work_per_call
from jaxpot._backend.tuning import is_tuned
from jaxpot._errors import Requirement, is_traced, require_all
from jaxpot.bandits import engine, gradients, plan, resuming, tiles
from jaxpot.bandits.environments import Environment, Replay, instance_shape
from jaxpot.bandits.faults import messages_for
from jaxpot.bandits.problem import Problem
from jaxpot.bandits.rehearsal import rehearse
from jaxpot.bandits.results import Simulation, SimulationState
from jaxpot.bandits.sharding import REPLICATED, RunSharding, sharding_for
from jaxpot.checks import WrongType, check_type, count
from jaxpot.online.inputs import checked_delay
from jaxpot.online.interface import Learner, defines

# The most entries that one device holds of any array of a result: 8 GiB in float32.
_MOST_ENTRIES = 2**31 - 1


def simulate(
    learner: Learner,
    environment: Environment,
    rounds: int,
    runs: int | None = None,
    *,
    key: PRNGKeyArray | None = None,
    delay: int = 0,
    checkpoints: int | ArrayLike = 100,
    record: bool = False,
    horizon: int | None = None,
    state: SimulationState | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Simulation:
    r"""Play independent runs, and report their pseudo-regret.

    That is $\sum_t \langle w_t, \mu_t \rangle - \min_i \sum_t \mu_{t,i}$, for the sampling
    distributions $w$ and the mean losses $\mu$. With $m$ plays, the comparison is with the best $m$
    arms. If the environment shows contexts or says which arms are available, it is with the best
    available arm of each round. A learner with a `sample` of its own is charged the arm it drew.

    It works under `jit` and `vmap`, and with full information under `grad`. A run that goes wrong
    raises an error, or in a traced call is NaN.

    Args:
        learner: a preset such as `tsallis_inf()` or `ucb()`, or any `Learner`.
        environment: the source of losses. A batch of instances adds leading axes to the result.
        rounds: how many rounds to play in this call.
        runs: how many runs to play on each instance; 1 by default.
        key: decides every run. A run's random numbers do not depend on how many others there are.
        delay: the learner is given the loss of round $t$ after round $t$ + `delay`. If the
            environment draws the delays, the longest that it may draw.
        checkpoints: how many evenly spaced rounds to report at, or a list of rounds, counted from
            the start of this call. The last round is always reported.
        record: whether to keep a log of every round: arms, losses and probabilities.
        horizon: the number of rounds that the learner is tuned for; `rounds` by default.
        state: `result.state` of an earlier call, to go on as if it had not stopped.
        mesh: devices to share the runs between. By default those that hold `state`, or for a
            call that is not traced, those of `jax.set_mesh`.
        progress: whether a long call shows a bar; by default, on a terminal.

    Returns:
        A `Simulation`, whose `regret` has shape (*instances, runs, checkpoints).

    >>> arms = jp.bandits.Bernoulli([0.2, 0.8])
    >>> result = jp.bandits.simulate(jp.bandits.exp3(), arms, 500, 32, key=jax.random.key(0))
    >>> result.regret.shape, int(result.checkpoints[-1]), int(result.counts.sum(0).argmax())
    ((32, 100), 500, 0)
    """
    _check_types(learner, environment, state)
    rounds, arms = count(rounds, "rounds", most=2**31 - 2), count(environment.arms, "arms")
    if runs is None:
        runs = 1 if state is None else state.counts.shape[-2]
    shape = (*instance_shape(environment), count(runs, "runs"))
    reported = plan.checkpoints_for(checkpoints, rounds)
    if state is None and key is None:
        raise ValueError("Pass a `key` to start a simulation, or a `state` to resume one.")
    origin: Any = state or _first_state(learner, arms, rounds if horizon is None else horizon)
    rehearsal = rehearse(learner, environment, origin, checked_delay(delay), bool(record))
    rules, traced = rehearsal.rules, is_traced((learner, environment, origin, key, rehearsal))
    sharding = sharding_for(shape, mesh, (state, environment), traced)
    largest = max(rehearsal.largest_array, len(reported), rounds * rehearsal.logged_entries)
    if max(math.prod(sharding.block) * largest, math.prod(shape)) > _MOST_ENTRIES:
        raise ValueError(
            f"The result would hold an array of over {_MOST_ENTRIES} entries. Use fewer runs or "
            "checkpoints, a shorter delay, or with `record=True` fewer rounds in each call."
        )

    requirements: list[Requirement] = []
    if state is None:
        played, tuned_for = np.int32(0), resuming.horizon_of(origin)
    else:
        resuming.check_state(learner, environment, state, (*shape, arms), rehearsal)
        played, tuned_for = resuming.progress_of(state, learner.plays)
        origin, comparator, requirements = resuming.carry_regret_over(
            state, played, environment, rules.comparator, learner.plays
        )
        requirements[:0] = resuming.can_go_on(learner, state, played, tuned_for, rounds, horizon)
        origin = sharding.place(origin, sharding.by_run)
        rules = dataclasses.replace(rules, comparator=comparator)
    if isinstance(environment, Replay):
        requirements.append(environment._has_round(played + rounds))
    origin = require_all(origin, requirements)

    placed = sharding.place(environment, sharding.by_instance)
    placed = gradients.guard_environment(placed) if traced else placed
    learner, key, played, tuned_for = sharding.place((learner, key, played, tuned_for), REPLICATED)
    problem = Problem(learner, placed, tuned_for, rules)
    start = tiles.Start(origin, played, key)
    result, passed = _play(problem, start, reported, sharding, rehearsal.entries, traced, progress)
    if traced:
        return gradients.guard_result(result, learner, environment, (origin, rehearsal.witness))
    result = require_all(result, list(zip(np.asarray(passed), messages_for(learner), strict=True)))
    resuming.remember(result.state, environment)
    return result


def _check_types(learner: Any, environment: Any, state: Any) -> None:
    order = "`simulate` takes a learner, and then an environment."
    check_type(learner, Learner, "a learner such as `tsallis_inf()`", order)
    check_type(environment, Environment, "an environment such as `Bernoulli(means)`", order)
    check_type(state, SimulationState | None, "an earlier `result.state` as `state`")
    if not (defines(learner, "probabilities") or defines(learner, "sample")):
        raise WrongType(f"{type(learner).__name__} must define `probabilities` or `sample`.")


def _first_state(learner: Learner, arms: int, horizon: int) -> Any:
    """The learner's first state, in arrays of the definite types that a loop keeps."""

    def as_array(leaf: Any) -> Any:
        if not eqx.is_array_like(leaf):
            raise WrongType(
                f"A learner's state may hold only arrays, not {leaf!r}. Keep that in the learner."
            )
        is_definite = isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type
        return leaf if is_definite else jnp.asarray(leaf, jnp.result_type(leaf))

    return jax.tree.map(as_array, learner.init(arms, horizon))


def _play(
    problem: Problem,
    start: tiles.Start,
    reported: np.ndarray,
    sharding: RunSharding,
    entries: int,
    traced: bool,
    progress: bool | None,
) -> tuple[Simulation, Any]:
    """Cut the runs into tiles and the rounds into calls, and play them all."""
    runs, rounds, record = math.prod(sharding.shape), int(reported[-1]), problem.rules.record
    # A traced call is cut into tiles in case it is compiled for a CPU. Other platforms join them.
    on_cpu = traced or is_cpu(jax.tree.leaves((problem.horizon, problem, start)))
    tiled = on_cpu and is_tuned()
    tiling = Tiling(1, 1, math.ceil(runs / sharding.devices))
    if tiled:
        threads = 1 if traced or sharding.mesh else cores()
        choose = cpu_tiling if problem.takes_runs else batch_tiling
        tiling = choose(runs, entries, sharding.devices, threads)
    # Besides its entries, a tile's round has a fixed cost that is worth about 64 more.
    work = tiling.tiles * (tiling.width * entries + 64)
    per_call = rounds if traced else max(work_per_call(on_cpu) // work, 1)
    calls = (plan.pieces_for if tiled or traced or record else plan.equal_calls)(reported, per_call)
    longest = int(calls.max()) if traced or record else None
    options = engine.Options(
        traced=traced,
        longest_piece=longest,
        ragged=longest is not None and bool(calls.min() < longest),
        tiled=tiled and not traced,
        sharding=sharding if sharding.mesh else None,
    )

    # Only the calls that hold a checkpoint are kept, so that memory does not grow with the rounds.
    ends = np.isin(calls.cumsum().reshape(calls.shape), reported) & (calls > 0)
    wanted = np.asarray(ends.any(1) | record)
    places = np.flatnonzero(ends[wanted])
    steps = np.flatnonzero(np.arange(longest or 0) < calls[..., None]) if record else None

    stacks = tiles.split(problem, start, sharding, tiling)
    stacks, reports = engine.run(problem, stacks, calls, wanted, options, progress)
    checkpoints = reported.astype(np.int32)
    return tiles.join(problem, stacks, reports, places, steps, checkpoints, sharding, traced)
