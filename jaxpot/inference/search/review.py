"""What a finished run shows, and which run should follow it."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend import shard_map_compat
from jaxpot._backend.barriers import fusion_barrier
from jaxpot._errors import is_traced
from jaxpot.inference.pytrees import tree_sum, tree_where
from jaxpot.inference.search.components import best_of_each, sum_by_component
from jaxpot.inference.search.forwarding import jit_without_copies
from jaxpot.inference.search.next_run import ROUGH_TOLERANCE, finest_tolerance, set_up
from jaxpot.inference.search.state import Estimate, Phase, Search, SearchPlan, least_tolerance
from jaxpot.inference.solvers.convergence import SWEEPS_PER_CHECK, Iterate, Problem
from jaxpot.inference.status import Status, iteration_status
from jaxpot.inference.sweeps.sweep import advance, rounding_errors

# A rough run that ends this close to the best one is on its way there.
SAME_EQUILIBRIUM = 0.05
# Of two equilibria that are this close and have one ln Z, the less ordered may be a saddle.
NEARBY_EQUILIBRIUM = 0.4
# The error of a run that was accelerated is taken to be this many times its residual.
ASSUMED_AMPLIFICATION = 400
# Beliefs that would move for more sweeps than this, at their last rate, have no known rate.
SLOWEST_KNOWN_RATE = 300
# A run that converges within this many sweeps is far from any critical point.
QUICK_SWEEPS = 40
# A warm start from energies that differ by more than this tells nothing of other equilibria.
LARGE_CHANGE = 1.0


def conclude(problem: Problem, plan: SearchPlan | None, search: Search) -> Search:
    """Take in the run that has been made, and set up the next, unless it is `unfinished`.

    Outside `jit`, the review is compiled only once it turns out to be needed.
    """
    ended, needs_review = _end(plan, search)
    if plan is None:
        return ended
    review = functools.partial(_review, problem, plan, search)
    if is_traced(needs_review):
        return shard_map_compat.cond(needs_review, review, lambda: ended)
    return review() if needs_review else ended


@jit_without_copies
def _end(plan: SearchPlan | None, search: Search) -> tuple[Search, Bool[Array, ""]]:
    """The search if this run is its last, and whether that is in doubt."""
    run = search.run
    ended = search._replace(
        phase=jnp.where(run.unfinished, search.phase, Phase.DONE),
        steps=search.steps + jnp.where(run.unfinished, 0, run.steps),
        status=iteration_status(run.converged, run.residual).astype(jnp.int32),
    )
    if plan is None:
        return ended, jnp.array(False)
    error_bound = plan.degree * run.residual * _sweeps_to_rest(run)
    is_accurate = ~run.is_accelerated & (error_bound < plan.accuracy / 4)
    is_final = jnp.where(
        run.converged,
        plan.order.is_weak & (plan.starts == 1) & is_accurate,
        ~((plan.asked_starts > 1) & jnp.isfinite(run.residual)),
    )
    return ended, ~run.unfinished & ~((search.phase == Phase.FIRST) & is_final)


class _Outcome(NamedTuple):
    """A run, beside the best one before it.

    Attributes:
        converged: whether it ended at an equilibrium, as nearly as rounding allows.
        distance: between their marginals.
        gain: in ln Z.
        rounding: the rounding error of ln Z.
    """

    estimate: Estimate
    converged: Bool[Array, ""]
    distance: Float[Array, ""]
    gain: Float[Array, ""]
    rounding: Float[Array, ""]


@jit_without_copies
def _review(problem: Problem, plan: SearchPlan, search: Search) -> Search:
    run, estimate, rounding = _measure(problem, plan, search)
    search = search._replace(run=run)
    outcome = fusion_barrier(_compare(problem, plan, search, estimate, rounding))
    # If two runs disagree at the least tolerance, nothing more can be done.
    is_unresolved = _push_disagrees(plan, search, outcome) & _is_at_floor(search.best)
    search = _update_best(plan, search, outcome)
    log_partition = search.estimate.log_partition
    error = jnp.maximum(search.estimate.error, search.estimate.least_error)
    is_metastable = log_partition < plan.order.log_weight - outcome.rounding
    phase = _next_phase(problem, plan, search, outcome, is_metastable)
    phase = fusion_barrier(jnp.where(is_unresolved, Phase.DONE, phase))

    status = jnp.where(is_metastable & (plan.starts > 1), Status.METASTABLE, Status.CONVERGED)
    status = jnp.where(error > plan.accuracy, Status.ILL_CONDITIONED, status)
    status = jnp.where(jnp.isfinite(log_partition), status, Status.OUT_OF_STEPS)
    search = search._replace(steps=search.steps + search.run.steps, status=status.astype(jnp.int32))
    return set_up(problem, plan, search, phase, is_metastable | ~jnp.isfinite(log_partition))


def _sweeps_to_rest(run: Iterate) -> Float[Array, ""]:
    """The distance that the beliefs have yet to go, over the distance of the next sweep."""
    rate = jnp.log(run.previous_residual / run.residual) / SWEEPS_PER_CHECK
    # A residual that has stopped falling is rounding noise.
    return jnp.where(rate > 0, jnp.clip(1 / rate, 2, 1000), 100)


def _measure(
    problem: Problem, plan: SearchPlan, search: Search
) -> tuple[Iterate, Estimate, Float[Array, ""]]:
    """The run with the best of each component, its estimate, and the rounding error of ln Z.

    One more sweep gives the speed of the beliefs, and ln Z, which that sweep hardly changes.
    """
    sweep, run, best, old = problem.sweep, search.run, search.best, search.estimate
    flux = advance(
        sweep.operators, run.flux, run.log_residual, run.step_size, problem.largest_energy
    )
    beliefs = sweep.beliefs(problem.potential, flux)
    error = sweep.residual(run.log_below, beliefs.log_below) * _sweeps_to_rest(run)
    log_partition, parts = beliefs.log_partition, None
    roundings = tuple(map(rounding_errors, beliefs.log_partitions))
    if plan.components is not None and old.by_component is not None:
        parts = sum_by_component(plan.components, beliefs.log_partitions)
        loss = jnp.where(search.phase == Phase.FINISH, old.by_component - parts, 0)
        is_worse = loss > sum_by_component(plan.components, roundings)
        run = best_of_each(sweep.operators, plan.components, run, best, is_worse)
        parts = jnp.where(is_worse, old.by_component, parts)
        log_partition += jnp.sum(jnp.where(is_worse, loss, 0))
        error = jnp.where(is_worse.any(), jnp.maximum(error, old.error), error)
    error = jnp.where(run.is_accelerated, ASSUMED_AMPLIFICATION * run.residual, error)
    has_rate = jnp.isfinite(run.previous_residual)
    tolerance = jnp.where(has_rate, _tolerance(plan, run, run.residual, error), old.tolerance)
    is_rate_known = ~run.is_accelerated & (_sweeps_to_rest(run) < SLOWEST_KNOWN_RATE)
    estimate = old._replace(
        log_partition=log_partition,
        by_component=parts,
        error=error,
        tolerance=tolerance,
        is_trusted=is_rate_known,
        pushes=jnp.int32(0),
    )
    return run, estimate, tree_sum(roundings)


def _compare(
    problem: Problem, plan: SearchPlan, search: Search, estimate: Estimate, rounding: Array
) -> _Outcome:
    run, best, old = search.run, search.best, search.estimate
    distance = problem.sweep.residual(best.log_marginals, run.log_marginals)
    # How far a polish has moved the beliefs shows how much they amplify a residual, or rounding.
    is_polished = (search.phase == Phase.POLISH) & (distance < SAME_EQUILIBRIUM)
    amplification = jnp.where(is_polished, distance / jnp.maximum(best.residual, run.tol), 0)
    is_steep = is_polished & (amplification * run.tol < plan.accuracy / 16)
    # Rounding may stop a check short of its small tolerance, and yet near enough to compare.
    is_near = run.residual <= jnp.maximum(best.residual, plan.accuracy / 100)
    return _Outcome(
        estimate._replace(
            least_error=2 * amplification * least_tolerance(run.tol),
            is_flat=(run.is_accelerated | _is_at_floor(run)) & ~is_steep,
        ),
        converged=run.converged | ((search.phase >= Phase.POLISH) & is_near),
        distance=jnp.where(jnp.isfinite(old.log_partition), distance, 1),
        gain=estimate.log_partition - old.log_partition,
        rounding=rounding,
    )


def _tolerance(plan: SearchPlan, run: Iterate, residual: Array, error: Array) -> Float[Array, ""]:
    """The residual that would give the accuracy. One lucky run may loosen it only a little."""
    return jnp.fmin(residual * plan.accuracy / 4 / error, 4 * run.tol)


def _is_at_floor(run: Iterate) -> Bool[Array, ""]:
    return run.tol <= least_tolerance(run.tol)


def _is_ordered_start(search: Search) -> Bool[Array, ""]:
    return (search.starts_made == 2) & (search.phase <= Phase.FINISH)


def _is_same_equilibrium(plan: SearchPlan, search: Search, outcome: _Outcome) -> Bool[Array, ""]:
    finished = jnp.minimum(plan.accuracy / 2, SAME_EQUILIBRIUM)
    return outcome.distance < jnp.where(search.phase == Phase.ROUGH, SAME_EQUILIBRIUM, finished)


def _start_wins(plan: SearchPlan, search: Search, outcome: _Outcome) -> Bool[Array, ""]:
    """Just below a critical point, a saddle has the ln Z of the ordered phase, to rounding."""
    wins_a_tie = _is_ordered_start(search) & (outcome.distance < NEARBY_EQUILIBRIUM)
    is_better = outcome.gain > jnp.where(wins_a_tie, -outcome.rounding, outcome.rounding)
    is_new = ~_is_same_equilibrium(plan, search, outcome)
    return (search.phase == Phase.FINISH) & outcome.converged & is_better & is_new


def _push_measures_error(search: Search, outcome: _Outcome) -> Bool[Array, ""]:
    """A pushed run that fails, or ends somewhere worse, shows only that the sweep is unstable."""
    return (search.phase == Phase.PUSH) & outcome.converged & (outcome.gain >= -outcome.rounding)


def _error_shown(search: Search, outcome: _Outcome) -> Float[Array, ""]:
    """Two runs that stop at random in a range may well be nearer than its width."""
    return jnp.where(search.estimate.is_flat, 2, 1) * outcome.distance


def _push_disagrees(plan: SearchPlan, search: Search, outcome: _Outcome) -> Bool[Array, ""]:
    allowed = jnp.where(_is_at_floor(search.best), plan.accuracy, plan.accuracy / 2)
    return _push_measures_error(search, outcome) & (_error_shown(search, outcome) > allowed)


def _start_confirms(plan: SearchPlan, search: Search, outcome: _Outcome) -> Bool[Array, ""]:
    """The ordered start is itself a push, along the direction that is slow at a transition."""
    comes_back = outcome.converged & _is_same_equilibrium(plan, search, outcome)
    has_rates = outcome.estimate.is_trusted & ~search.best.is_accelerated
    return _is_ordered_start(search) & comes_back & has_rates


def _is_disordered(plan: SearchPlan, search: Search, outcome: _Outcome) -> Bool[Array, ""]:
    """Whether the first run soon ended so far above a frustrated state that no order can win."""
    entropy = outcome.estimate.log_partition - plan.order.log_weight
    is_quick = (search.phase == Phase.FIRST) & (search.run.steps <= QUICK_SWEEPS)
    return is_quick & plan.order.is_frustrated & (entropy > plan.order.most_entropy / 2)


def _is_familiar(plan: SearchPlan, estimate: Estimate) -> Bool[Array, ""]:
    """Whether an earlier search serves for this warm start too, as it must in training.

    It does not if the known state is nearly as good, since its phase may have become the better.
    """
    entropy = estimate.log_partition - plan.order.log_weight
    is_similar = (plan.change < LARGE_CHANGE) & plan.order.is_frustrated
    return is_similar & (entropy >= plan.order.most_entropy / 4)


def _update_best(plan: SearchPlan, search: Search, outcome: _Outcome) -> Search:
    run, best, phase = search.run, search.best, search.phase
    old, new = search.estimate, outcome.estimate
    continues = outcome.converged & ((phase == Phase.FIRST) | (phase == Phase.POLISH))
    replaces = (
        continues | _start_wins(plan, search, outcome) | _push_disagrees(plan, search, outcome)
    )
    replaces = fusion_barrier(replaces)

    is_alone = _is_disordered(plan, search, outcome) | (
        (phase == Phase.FIRST) & _is_familiar(plan, new)
    )
    keeps_trust = continues & (old.is_trusted | is_alone)
    pushes = old.pushes + (phase == Phase.PUSH).astype(jnp.int32)
    is_tested = pushes > old.is_flat.astype(jnp.int32)
    gains_trust = is_tested | _start_confirms(plan, search, outcome)
    estimate = tree_where(
        replaces,
        new._replace(is_trusted=new.is_trusted & keeps_trust),
        old._replace(is_trusted=old.is_trusted | gains_trust, pushes=pushes),
    )
    residual = jnp.maximum(run.residual, best.residual)
    error = jnp.maximum(_error_shown(search, outcome), jnp.where(old.pushes > 0, old.error, 0))
    measured = estimate._replace(error=error, tolerance=_tolerance(plan, run, residual, error))
    estimate = tree_where(_push_measures_error(search, outcome), measured, estimate)

    best = tree_where(replaces | (phase == Phase.FIRST), run, best)
    cannot_polish = (phase == Phase.POLISH) & ~run.converged
    best = best._replace(tol=jnp.where(cannot_polish, least_tolerance(best.tol), best.tol))
    return search._replace(best=best, estimate=estimate)


def _next_phase(
    problem: Problem, plan: SearchPlan, search: Search, outcome: _Outcome, is_metastable: Array
) -> Int[Array, ""]:
    best, estimate, phase = search.best, search.estimate, search.phase
    # ln Z is off by about the square of the residual on each region, but near a transition by more.
    regions = sum(block.counting.whole.size for block in problem.sweep.operators.blocks)
    may_win = (outcome.gain > -regions * ROUGH_TOLERANCE**2) | ~plan.order.is_frustrated
    may_win |= plan.components is not None
    is_new = outcome.converged & ~_is_same_equilibrium(plan, search, outcome)
    leaves_a_saddle = (phase == Phase.PUSH) & ~outcome.converged & (outcome.gain > outcome.rounding)
    is_doubtful = ~estimate.is_trusted & ~_is_familiar(plan, estimate)
    needs_start = (phase <= Phase.FINISH) & (plan.needs_every_start | is_doubtful)

    exists = jnp.isfinite(estimate.log_partition)
    is_confirmed = estimate.is_trusted & (phase == Phase.PUSH)
    # Acceleration stops anywhere along a slow direction, so it has to go as far as it can.
    is_coarse = best.is_accelerated & (best.tol > finest_tolerance(plan))
    needs_polish = (is_coarse | (estimate.error > plan.accuracy / 4)) & ~is_confirmed
    # With one equilibrium, a start that is already there by symmetry is exact.
    is_exact = (plan.starts == 1) & (best.residual == 0)

    in_order_of_priority = {
        Phase.FINISH: leaves_a_saddle
        | ((phase == Phase.ROUGH) & (is_metastable | (is_new & may_win))),
        Phase.ROUGH: (needs_start | is_metastable) & (search.starts_made < plan.starts),
        Phase.POLISH: exists & needs_polish & ~_is_at_floor(best),
        Phase.PUSH: exists & plan.may_push & ~estimate.is_trusted & ~is_exact,
    }
    following = jnp.int32(Phase.DONE)
    for each, applies in reversed(in_order_of_priority.items()):
        following = jnp.where(applies, each, following)
    return following
