"""How `solve` reaches an equilibrium: plain diffusion, and what it tries when that fails."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpot.inference import anderson, double_loop, sweep
from jaxpot.inference.iteration import Problem, Run, allow_for_rounding, stride, sweeps_to_go
from jaxpot.regions.operators import Slots

ROUND = 64
SMALLEST_STEP = 1 / 16
ACCELERATED_SWEEPS = 200
DESCENT_SWEEPS = 300
TRAVEL = 0.1
RESTART = 3


def diffuse_while_it_helps(problem: Problem, run: Run) -> Run:
    """Rounds of plain sweeps, with the step halved after each round that only oscillates."""

    def one_round(carry: tuple[Run, Array]) -> tuple[Run, Array]:
        before = carry[0]
        run = lax.while_loop(
            lambda run: run.unfinished & (run.steps < before.steps + ROUND),
            lambda run: stride(problem, run, sweeps_to_go(run))[0],
            before,
        )
        return lax.cond(run.unfinished, review, lambda _, run: (run, jnp.array(False)), before, run)

    def review(before: Run, run: Run) -> tuple[Run, Array]:
        state = sweep.beliefs(problem.operators, problem.scaled.potential, run.flux)
        # A front that crosses the graph keeps the residual high too, but it gets somewhere.
        moved = _distance(before.log_marginals, run.log_marginals)
        effort = ROUND * run.step_size * _distance(state.log_below, state.log_marginals)
        stuck = (
            (run.residual > before.residual / 2)
            & (moved < TRAVEL * effort)
            & (run.residual > run.tol)
        )
        halve = stuck & (run.step_size > SMALLEST_STEP)
        run = run._replace(step_size=jnp.where(halve, run.step_size / 2, run.step_size))
        hopeful = (halve | ~stuck) & (2 * run.steps < problem.max_steps)
        return allow_for_rounding(problem, run), hopeful

    return lax.while_loop(lambda carry: carry[1], one_round, (run, run.unfinished))[0]


def recover(problem: Problem, run: Run, start: Slots) -> Run:
    """Acceleration, and then in turn the double loop and acceleration from where that has got to."""
    operators, potential = problem.operators, problem.scaled.potential

    def attempt(
        carry: tuple[Run, double_loop.Bound, Array],
    ) -> tuple[Run, double_loop.Bound, Array]:
        run, bound, descends = carry
        sweeps = jnp.where(
            descends, jnp.minimum(DESCENT_SWEEPS, (problem.max_steps - run.steps) // 2), 0
        )
        bound = double_loop.descend(operators, potential, bound, sweeps)
        descended = run._replace(
            flux=double_loop.as_flux(operators, bound),
            residual=jnp.full_like(run.residual, jnp.inf),
            steps=run.steps + sweeps,
        )
        run = jax.tree.map(lambda new, old: jnp.where(sweeps > 0, new, old), descended, run)
        return _accelerate(problem, run), bound, jnp.array(True)

    bound = double_loop.first_bound(operators, potential, start)
    return lax.while_loop(
        lambda carry: carry[0].unfinished, attempt, (run, bound, jnp.array(False))
    )[0]


def _accelerate(problem: Problem, start: Run) -> Run:
    def step(
        carry: tuple[Run, anderson.History, Array, Array],
    ) -> tuple[Run, anderson.History, Array, Array]:
        run, history, best, deadline = carry
        before = run.residual
        run, state = stride(problem, run)
        weighted = tuple(
            jnp.exp(jnp.maximum(below, marginal) / 2) * jnp.clip(residual, -4, 4)
            for below, marginal, residual in zip(
                state.log_below, state.log_marginals, state.log_residual, strict=True
            )
        )
        history = history._replace(
            count=jnp.where(run.residual > RESTART * before, 0, history.count)
        )
        mixed, history = anderson.extrapolate(history, run.flux, weighted)
        # Convergence is judged on plain sweeps.
        leaps = run.unfinished & (run.residual > run.tol)
        flux = jax.tree.map(lambda new, old: jnp.where(leaps, new, old), mixed, run.flux)
        gained = run.residual < best / 2
        deadline = jnp.where(
            gained | (run.residual <= run.tol), run.steps + ACCELERATED_SWEEPS, deadline
        )
        return run._replace(flux=flux), history, jnp.where(gained, run.residual, best), deadline

    carry = (
        start,
        anderson.empty_history(start.flux),
        jnp.full_like(start.residual, jnp.inf),
        start.steps + ACCELERATED_SWEEPS,
    )
    return lax.while_loop(
        lambda carry: carry[0].unfinished & (carry[0].steps < carry[3]), step, carry
    )[0]


def _distance(first: Slots, second: Slots) -> Array:
    return sweep.total(jnp.abs(jnp.exp(a) - jnp.exp(b)) for a, b in zip(first, second, strict=True))
