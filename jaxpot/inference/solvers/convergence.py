"""Sweeps with a test for convergence. Every solver is built on `sweep_and_check`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend import shard_map_compat
from jaxpot.inference.pytrees import tree_max, tree_where
from jaxpot.inference.sweeps.sweep import Sweep, advance, largest_move, log_residual
from jaxpot.regions.operators import Slots, Tables

# A check costs about as much as a sweep, and makes a GPU wait for the host. The number is odd, so
# that beliefs which flip in every sweep are seen to have moved.
SWEEPS_PER_CHECK = 5
# A rare state that still falls after this many sweeps is taken to be on its way to 0.
FADING_SWEEPS = 50
# The error of a marginal may be this many times the tolerance, and so may rounding raise that.
ERROR_PER_TOLERANCE = 100


class Problem(NamedTuple):
    """What stays fixed while a solver runs.

    Attributes:
        potential: βh, on the regions.
        largest_energy: its largest entry that is not forbidden.
        start: the first flux, as tables.
        safe_step: the step to fall back to, if a larger first step does not work.
        tolerances: the tolerance may rise from the first to the second, where rounding needs it.
        exact_steps: on a tree, the sweeps before which only rounding may be left; otherwise 0.
        may_fade: whether the equilibrium can give no weight to a state that is allowed.
    """

    sweep: Sweep
    potential: Tables
    largest_energy: Float[Array, ""]
    start: Slots
    safe_step: Float[Array, ""]
    max_steps: Int[Array, ""]
    tolerances: Float[Array, "2"]
    exact_steps: Float[Array, ""]
    may_fade: Bool[Array, ""]


class Iterate(NamedTuple):
    """A flux, and what the last sweep made of it. The slots are in the sweep's encoding.

    Attributes:
        is_swept: false once a solver has replaced the flux, until the next sweep.
        previous_residual: the residual at the check before the last.
        is_accelerated: whether a solver has jumped, so that the residual shows no rate.
        failed: whether the steps have run out, or the residual is no longer finite.
        stalled: set by a solver that is getting nowhere, so that another can take over.
    """

    flux: Slots
    log_below: Slots
    log_marginals: Slots
    is_swept: Bool[Array, ""]
    residual: Float[Array, ""]
    previous_residual: Float[Array, ""]
    steps: Int[Array, ""]
    step_size: Float[Array, ""]
    tol: Float[Array, ""]
    converged: Bool[Array, ""]
    failed: Bool[Array, ""]
    stalled: Bool[Array, ""]
    is_accelerated: Bool[Array, ""]

    @staticmethod
    def at(flux: Slots, step_size: Array, tol: Array, failed: Bool[Array, ""]) -> "Iterate":
        zeros, no = tuple(map(jnp.zeros_like, flux)), jnp.array(False)
        unknown, steps = jnp.full_like(tol, jnp.inf), jnp.int32(0)
        failed = jnp.asarray(failed, bool)  # With a weak type, what reads it would compile twice.
        return Iterate(
            flux, zeros, zeros, no, unknown, unknown, steps, step_size, tol, no, failed, no, no
        )

    @property
    def unfinished(self) -> Bool[Array, ""]:
        return ~self.converged & ~self.failed

    @property
    def below_tolerance(self) -> Bool[Array, ""]:
        return self.residual <= self.tol

    @property
    def log_residual(self) -> Slots:
        return log_residual(self.log_below, self.log_marginals)

    def jump_if(self, jumps: Bool[Array, ""], flux: Slots) -> "Iterate":
        flux = tree_where(jumps, flux, self.flux)
        return self._replace(flux=flux, is_swept=self.is_swept & ~jumps)

    def restart_if(self, restarts: Bool[Array, ""], flux: Slots) -> "Iterate":
        """Jump so far that the last residual says nothing about the new flux."""
        residual = jnp.where(restarts, jnp.inf, self.residual)
        return self.jump_if(restarts, flux)._replace(residual=residual)


class Optimism(NamedTuple):
    """A sweep also moves by `weight` times the change in the log-residual since the `last` one."""

    weight: Float[Array, ""]
    last: Slots


def default_tolerance(dtype: DTypeLike) -> float:
    return 1e-8 if jnp.dtype(dtype) == jnp.float64 else 1e-5


def accuracy_of(tol: Array) -> Float[Array, ""]:
    """The largest error of a marginal to accept."""
    return ERROR_PER_TOLERANCE * jnp.maximum(tol, default_tolerance(tol.dtype))


def sweep_and_check(
    problem: Problem, before: Iterate, goes_on: Callable[[Iterate], Array] | None = None
) -> Iterate:
    """Make a few sweeps, and judge the result.

    With `goes_on`, make more of them for as long as it holds and the residual is above `tol`.
    """

    def repeat(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        run = _sweep(problem, carry[0])
        # A residual that has only just crossed the tolerance gets a few more sweeps, as a margin.
        has_crossed = jnp.isfinite(run.previous_residual) & (run.previous_residual > run.tol)
        is_done = run.residual <= jnp.where(has_crossed, run.tol / 4, run.tol)
        return run, ~run.failed & ~is_done & goes_on(run)  # pyright: ignore[reportOptionalCall]

    if goes_on is None:
        run = _sweep(problem, before)
    else:
        run, _ = shard_map_compat.while_loop(
            lambda carry: carry[1], repeat, (before, jnp.array(True))
        )
    return run._replace(converged=run.below_tolerance & _has_settled(problem, before, run))


def _sweep(problem: Problem, run: Iterate) -> Iterate:
    return few_sweeps(problem, run, None)[0]


@jax.jit  # Each solver calls it, and it is traced once.
def few_sweeps(problem: Problem, run: Iterate, optimism: Optimism | None) -> tuple[Iterate, Any]:
    """The sweeps between two checks, and the residual after them."""
    sweep = problem.sweep
    first = jnp.where(run.is_swept, 0, 1).astype(jnp.int32)
    count = jnp.minimum(SWEEPS_PER_CHECK - first, problem.max_steps - run.steps)

    # Each sweep ends on the beliefs, which the check can then read: the program has only one.
    def one_sweep(number: Array, carry: tuple) -> tuple:
        flux, *logs, optimism = carry
        moves, direction = (first <= number) & (number < first + count), log_residual(*logs)
        if optimism is not None:
            last, optimism = optimism.last, optimism._replace(last=direction)
            direction = tuple(
                x + optimism.weight * (x - y) for x, y in zip(direction, last, strict=True)
            )
        moved = advance(sweep.operators, flux, direction, run.step_size, problem.largest_energy)
        flux = tree_where(moves, moved, flux)
        beliefs = sweep.beliefs(problem.potential, flux)
        return flux, beliefs.log_below, beliefs.log_marginals, optimism

    carry = shard_map_compat.varying_like(
        problem.potential, (run.flux, run.log_below, run.log_marginals, optimism)
    )
    flux, log_below, log_marginals, optimism = lax.fori_loop(
        np.int32(0), np.int32(SWEEPS_PER_CHECK), one_sweep, carry
    )
    residual = sweep.residual(log_below, log_marginals).astype(run.tol.dtype)
    steps = run.steps + count
    run = run._replace(
        flux=flux,
        log_below=log_below,
        log_marginals=log_marginals,
        is_swept=jnp.array(True),
        residual=residual,
        previous_residual=run.residual,
        steps=steps,
        failed=(steps >= problem.max_steps) | ~jnp.isfinite(residual),
    )
    return run, optimism


def agreed_at_last_check(before: Iterate, run: Iterate) -> Bool[Array, ""]:
    """Whether `before` was below the tolerance, and `run` is just one check later."""
    return (before.residual <= run.tol) & (run.steps - before.steps <= SWEEPS_PER_CHECK)


def _has_settled(problem: Problem, before: Iterate, run: Iterate) -> Bool[Array, ""]:
    """Whether the beliefs agree in their logarithms too, or differ only on states that fade out.

    Probabilities alone can agree while an improbable state is on its way up, or while nearly
    certain beliefs all flip in each sweep.
    """
    # Then the solver has centred the messages since.
    agreed_before = agreed_at_last_check(before, run)
    eps, steps = jnp.finfo(run.tol.dtype).eps, run.steps.astype(run.tol.dtype)
    # On a tree a small difference is no small error: it may add up along a stiff chain.
    must_be_exact = steps < problem.exact_steps
    absolute = jnp.where(must_be_exact, 4 * eps, jnp.minimum(100 * run.tol, jnp.sqrt(run.tol) / 2))
    relative = jnp.where(must_be_exact, 4 * eps, jnp.maximum(run.tol, 16 * eps))
    may_fade = (
        agreed_before & problem.may_fade & (problem.exact_steps == 0) & (run.steps >= FADING_SWEEPS)
    )
    limit = largest_move(problem.largest_energy)
    # A large constant in a message would round away the digits that the tolerance needs.
    largest_message = run.tol / eps

    def excess(flux: Array, residual: Array, old: Array, new: Array) -> Array:
        # As a log-probability or as log-odds, the rarer a state is, the further from 0.
        faded = jnp.where(old * new < 0, -jnp.abs(new - old), jnp.abs(new) - jnp.abs(old))
        allowed = absolute + relative * jnp.abs(new) + 4 * eps * jnp.abs(flux)
        gap = jnp.minimum(jnp.abs(residual), limit) - allowed
        fading = jnp.maximum(run.step_size * gap - faded / 2, -faded)
        gap = jnp.where(may_fade, jnp.minimum(gap, fading), gap)
        return jnp.where(agreed_before, gap, jnp.maximum(gap, jnp.abs(flux) - largest_message))

    slots = run.flux, run.log_residual, before.log_marginals, run.log_marginals
    return tree_max(map(excess, *slots)) <= 0
