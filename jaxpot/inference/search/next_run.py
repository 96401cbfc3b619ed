"""The flux and the limits of the next run of a search."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxpot.inference.pytrees import tree_sum, tree_where
from jaxpot.inference.search.starts import LEANING, noise
from jaxpot.inference.search.state import Phase, Search, SearchPlan, least_tolerance
from jaxpot.inference.solvers.convergence import Iterate, Problem
from jaxpot.regions.operators import Slots

ROUGH_TOLERANCE = 1e-2
# The fewest sweeps that a rough run is allowed, and any other run but the first.
ROUGH_SWEEPS, CHECK_SWEEPS = 100, 300
# The size of the noise in a random start.
RANDOM_START = 4.0


def finest_tolerance(plan: SearchPlan) -> Array:
    """No amplification that matters can hide an error behind a residual this small."""
    return jnp.maximum(1e-5 * plan.accuracy, least_tolerance(plan.accuracy))


def set_up(
    problem: Problem,
    plan: SearchPlan,
    search: Search,
    phase: Int[Array, ""],
    must_improve: Bool[Array, ""],
) -> Search:
    """With `must_improve`, the best run so far is no answer, so a start gets all its sweeps."""
    run = tree_where(phase == Phase.FINISH, search.run, search.best)
    is_start, is_check = phase == Phase.ROUGH, (phase == Phase.POLISH) | (phase == Phase.PUSH)

    polished = jnp.minimum(run.residual * plan.accuracy / 8 / search.estimate.error, run.tol / 2)
    polished = jnp.where(
        run.is_accelerated, jnp.minimum(polished, finest_tolerance(plan)), polished
    )
    tol = jnp.where(phase == Phase.POLISH, jnp.maximum(polished, least_tolerance(run.tol)), run.tol)
    tolerances = jnp.where(is_check | (phase == Phase.DONE), tol, problem.tolerances)
    tolerances = jnp.where(is_start, jnp.maximum(tolerances, ROUGH_TOLERANCE), tolerances)
    # A start that is only a guess may take about as long as all the runs before it.
    sweeps = jnp.maximum(
        jnp.where(is_start, ROUGH_SWEEPS, CHECK_SWEEPS), jnp.where(is_check, 0, search.steps)
    )
    max_steps = jnp.where(
        must_improve & ~is_check, problem.max_steps, jnp.minimum(sweeps, problem.max_steps)
    )

    jumps = is_start | (phase == Phase.PUSH)
    run = run._replace(
        flux=_next_flux(problem, plan, search, run, phase),
        is_swept=~jumps,
        residual=jnp.where(jumps, jnp.inf, run.residual),
        previous_residual=jnp.full_like(run.residual, jnp.inf),
        steps=jnp.zeros_like(run.steps),
        tol=tolerances[0],
        converged=phase == Phase.DONE,
        failed=jnp.array(False),
        is_accelerated=run.is_accelerated & ~is_start,
        # Plain sweeps that could not get there would not get back there either.
        stalled=run.is_accelerated & is_check,
    )
    starts_made = search.starts_made + is_start.astype(jnp.int32)
    return search._replace(
        run=run, max_steps=max_steps, tolerances=tolerances, phase=phase, starts_made=starts_made
    )


def _next_flux(
    problem: Problem, plan: SearchPlan, search: Search, run: Iterate, phase: Array
) -> Slots:
    sweep, penalties, is_start = problem.sweep, plan.order.penalties, phase == Phase.ROUGH
    starts_made = search.starts_made

    # The further starts are the ordered one, the plain one, and then random ones.
    is_ordered, is_plain = starts_made == 1, (starts_made == 2) & plan.has_init
    ordering = jnp.where(
        is_ordered, plan.order.strength, jnp.where(is_plain, LEANING * plan.perturb, 0)
    )
    disorder = jnp.where(is_ordered | is_plain, plan.perturb, RANDOM_START)
    random = sweep.encode(
        noise(sweep.operators, run.tol.dtype, jnp.where(is_plain, 0, starts_made))
    )

    # A push goes on the way that the run was going, so that it comes back from the other side.
    side = jnp.where(search.estimate.pushes > 0, -1, 1)
    push = jnp.where(phase == Phase.PUSH, 4 * side * plan.accuracy, 0)
    scale = jnp.maximum(4 * run.residual, jnp.finfo(run.tol.dtype).tiny)
    flow = tuple(jnp.clip(part / scale, -1, 1) for part in run.log_residual)
    weighted = map(jnp.multiply, sweep.variances(run.log_marginals), flow)
    orders = tree_sum(map(jnp.multiply, weighted, penalties)) >= 0
    ordering = jnp.where(is_start, ordering, jnp.where(orders, push, -push))
    disorder = jnp.where(is_start, disorder, push)
    return tuple(
        jnp.where(is_start, 0, flux) + push * moving + ordering * penalty + disorder * jitter
        for flux, moving, penalty, jitter in zip(run.flux, flow, penalties, random, strict=True)
    )
