"""Trace one round without playing it, to learn what kind of simulation this is."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpot._errors import is_traced
from jaxpot.bandits.environments import Bernoulli, Environment, has_constant_gaps, is_oblivious
from jaxpot.bandits.feedback import shapes_of_queue
from jaxpot.bandits.problem import Problem, Rules, Tile
from jaxpot.bandits.regret import Comparator
from jaxpot.bandits.results import SimulationState
from jaxpot.bandits.rounds import Game
from jaxpot.bandits.scenes import Scene, scene_of, start_of
from jaxpot.bandits.tiles import started
from jaxpot.online.interface import Learner
from jaxpot.online.learner import INF, LearnerState


class Rehearsal(NamedTuple):
    """The rules of a simulation, and the sizes of one run.

    Attributes:
        rules: what its program depends on.
        entries: about how many array entries a round of one run works on.
        largest_array: the most entries in any array that a run carries.
        logged_entries: the most that a round adds to any array of the log.
        queue_shapes: those of one run's queue, as `feedback.shapes_of_queue` gives them.
        witness: holds a tracer if a learner or an environment hides one in a closure.
    """

    rules: Rules
    entries: int
    largest_array: int
    logged_entries: int
    queue_shapes: Any
    witness: Any


def rehearse(
    learner: Learner, environment: Environment, origin: Any, delay: int, record: bool
) -> Rehearsal:
    """`origin` is the `SimulationState` to go on from, or the learner's first state."""
    arms = environment.arms
    if not is_oblivious(environment):
        return _trace_round(learner, environment, delay, record)
    rules = _rules(environment, Scene(), delay, record)
    if type(learner) is INF and not delay:
        # Tracing a round would only slow the first call, and `init` shows a hidden tracer.
        witness = _first_state(learner, arms) if isinstance(origin, SimulationState) else None
        return Rehearsal(rules, arms, arms, record * learner.plays, shapes_of_queue(None), witness)
    # One instance on one device stands for a batch, which may be sharded.
    return _trace_round(learner, _coins(arms), delay, record)._replace(rules=rules)


@eqx.filter_jit
def _coins(arms: int) -> Bernoulli:
    return Bernoulli(jnp.zeros(arms))


@eqx.filter_jit
def _first_state(learner: Learner, arms: int) -> Any:
    return learner.init(arms, 1)


@eqx.filter_jit
def _trace_round(learner: Learner, environment: Environment, delay: int, record: bool) -> Rehearsal:
    program, _, found = eqx.filter_make_jaxpr(_one_round)(learner, environment, delay, record)
    return Rehearsal(*found, witness=[x for x in program.consts if is_traced(x)])


def _one_round(
    learner: Learner, environment: Environment, delay: int, record: bool
) -> tuple[Rules, int, int, int, Any]:
    key, zero = jnp.zeros(2, jnp.uint32), jnp.int32(0)
    scene = scene_of(environment, start_of(environment, key), zero + 1, key)
    state = jax.tree.map(jnp.asarray, learner.init(environment.arms, 1))
    horizon = state.horizon if isinstance(state, LearnerState) else None
    problem = Problem(learner, environment, horizon, _rules(environment, scene, delay, record))
    run = started(problem, state, key)
    run, log = Game(problem, Tile(run, zero, key, zero)).play(run, zero)
    entries = environment.arms if problem.takes_runs else sum(_sizes((run.belief, run.counts)))
    return (
        problem.rules,
        entries,
        max(_sizes(run)),
        record * max(_sizes(log)),
        shapes_of_queue(run.queue),
    )


def _rules(environment: Environment, scene: Scene, delay: int, record: bool) -> Rules:
    comparator = Comparator.BEST_IN_HINDSIGHT
    if has_constant_gaps(environment):
        comparator = Comparator.ALWAYS_BEST
    elif scene.context is not None or scene.where is not None:
        comparator = Comparator.BEST_OF_ROUND
    return Rules(comparator, delay, scene.delay is not None, record)


def _sizes(tree: Any) -> list[int]:
    return [leaf.size for leaf in jax.tree.leaves(tree)]
