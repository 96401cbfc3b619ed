"""Sweeps on a convex free energy, which stop when the beliefs have come to rest.

At strong couplings that energy is nearly flat along messages that circle a rigid loop. They hold
the residual up for thousands of sweeps, and move no belief. With just one minimum there is no
saddle to be trapped on, so the motion of the beliefs is a fair test.

Across a rigid cluster the messages travel as waves, which plain steps amplify. An optimistic step,
as in the solvers of saddle-point problems, damps them.
"""

from typing import NamedTuple, final

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpot._backend.shard_map_compat import while_loop
from jaxpot.inference.pytrees import tree_max
from jaxpot.inference.solvers.convergence import Iterate, Optimism, Problem, accuracy_of, few_sweeps
from jaxpot.inference.solvers.iteration import Solver
from jaxpot.regions.operators import Slots

CONVEX_STEP = 0.7
# The quickest mode is stable while the step and twice the optimism add up to less than 1. Waves
# are damped once the optimism is more than half the step.
STABLE_SUM, MOST_OPTIMISM = 0.95, 0.3
# The beliefs are compared after this many sweeps, or this share of all so far if that is more.
LEAST_WINDOW, WINDOW_SHARE = 15, 8
# They are taken to keep their speed for as many sweeps as they have had, and at least this many.
LEAST_HORIZON = 500
# The step is halved if this many windows bring no new least residual, down to the smallest.
PATIENCE, SMALLEST_STEP = 4, 1 / 16


class _Progress(NamedTuple):
    last_residual: Slots
    speed: Float[Array, ""]
    least_residual: Float[Array, ""]
    windows_since: Int[Array, ""]


@final
class UntilAtRest(Solver):
    """Damped sweeps, until the marginals have less than their accuracy left to move."""

    def init(self, problem: Problem, run: Iterate) -> _Progress:
        unknown = jnp.full_like(run.residual, jnp.inf)
        return _Progress(run.log_residual, unknown, unknown, jnp.int32(0))

    def step(self, problem: Problem, run: Iterate, state: _Progress) -> tuple[Iterate, _Progress]:
        sweep, before, accuracy = problem.sweep, run, accuracy_of(problem.tolerances[0])
        end = run.steps + jnp.maximum(LEAST_WINDOW, run.steps // WINDOW_SHARE)
        weight = jnp.clip((STABLE_SUM - run.step_size) / 2, 0, MOST_OPTIMISM) / run.step_size
        run, optimism = while_loop(
            lambda carry: ~carry[0].failed & (carry[0].steps < end),
            lambda carry: few_sweeps(problem, *carry),
            (run, Optimism(weight, state.last_residual)),
        )
        speed, to_go = _motion(problem, before, run, state.speed)
        enough = jnp.minimum(accuracy / 4, problem.tolerances[1])
        converged = before.is_swept & (run.residual <= enough) & (to_go <= accuracy / 4)
        converged &= problem.may_fade | _rare_states_have_settled(before, run, accuracy)

        gains = run.residual < state.least_residual
        windows = jnp.where(gains | run.below_tolerance, 0, state.windows_since + 1)
        shrinks = (windows >= PATIENCE) & (run.step_size > SMALLEST_STEP)
        run = run._replace(
            flux=sweep.centre(run.flux, sweep.variances(run.log_marginals), rounded=True),
            step_size=jnp.where(shrinks, run.step_size / 2, run.step_size),
            converged=converged,
        )
        least = jnp.where(gains | shrinks, run.residual, state.least_residual)
        return run, _Progress(optimism.last, speed, least, jnp.where(shrinks, 0, windows))


def _motion(
    problem: Problem, before: Iterate, run: Iterate, last_speed: Array
) -> tuple[Array, Array]:
    """How fast the marginals moved in this window, and how far they may have yet to go."""
    steps = run.steps.astype(run.tol.dtype)
    window = jnp.maximum(steps - before.steps.astype(steps.dtype), 1)
    speed = _distance(problem, before.log_below, run.log_below) / window
    # A rigid cluster relaxes in up to about as many sweeps as it has variables.
    variables = sum(block.counting.whole.size for block in problem.sweep.operators.inner)
    relaxation = window / jnp.maximum(jnp.log(last_speed / speed), window / variables)
    horizon = jnp.fmax(jnp.maximum(steps, LEAST_HORIZON / run.step_size), relaxation)
    pairs = zip(before.log_below, run.log_below, strict=True)
    ahead = tuple(_extrapolated(old, new, horizon / window) for old, new in pairs)
    return speed, _distance(problem, run.log_below, ahead)


def _rare_states_have_settled(before: Iterate, run: Iterate, accuracy: Array) -> Array:
    """A loss may read the logarithm of a probability that is too small to be seen moving."""
    pairs = zip(before.log_below, run.log_below, strict=True)
    return tree_max(jnp.abs(new - old) / (4 + jnp.abs(new)) for old, new in pairs) <= accuracy


def _extrapolated(old: Array, new: Array, windows: Array) -> Array:
    """In the logarithms, so that a rare state on its way up is seen in time."""
    rounding = 4 * jnp.finfo(new.dtype).eps * (1 + jnp.abs(new))
    return new + windows * (new - old - jnp.clip(new - old, -rounding, rounding))


def _distance(problem: Problem, log_first: Slots, log_second: Slots) -> Array:
    first, second = map(problem.sweep.probabilities, (log_first, log_second))
    return tree_max(jnp.abs(x - y) for x, y in zip(first, second, strict=True))
