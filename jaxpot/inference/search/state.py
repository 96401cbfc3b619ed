"""The runs of one solve: from each start, and then as many as it takes to trust the best.

A residual is not an error. Near a critical point the beliefs relax so slowly that they agree long
before they arrive. So a slow run is *polished*, at a smaller tolerance. A run whose rate is not
known is *pushed* past its end, to see whether it comes back to the same beliefs.
"""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpot.inference.search.components import Components
from jaxpot.inference.search.starts import Order
from jaxpot.inference.solvers.convergence import Iterate, Problem
from jaxpot.inference.status import Status


class Phase(enum.IntEnum):
    """What a run is for. A further start is `ROUGH` first, and is finished only if it may win."""

    FIRST = 0
    ROUGH = 1
    FINISH = 2
    POLISH = 3
    PUSH = 4
    DONE = 5


class SearchPlan(NamedTuple):
    """What stays fixed over the runs.

    Attributes:
        order: with its `penalties` in the sweep's encoding.
        starts: how many to make, at most.
        asked_starts: how many the caller asked for, or 0.
        has_init: whether the caller gave the first start. The usual one is then the third.
        change: how far the energies are from those of a warm start, or inf.
        accuracy: the largest error of a marginal to accept.
        may_push: false if a saddle is wanted, which a push would leave.
        degree: the most messages that reach a region.
    """

    order: Order
    components: Components | None
    starts: Int[Array, ""]
    asked_starts: Int[Array, ""]
    has_init: Bool[Array, ""]
    change: Float[Array, ""]
    perturb: Float[Array, ""]
    accuracy: Float[Array, ""]
    may_push: Bool[Array, ""]
    degree: Float[Array, ""]

    @property
    def needs_every_start(self) -> Bool[Array, ""]:
        """Otherwise, those after the first are made only when it looks doubtful."""
        return (self.asked_starts > 0) | ~self.order.is_frustrated


class Estimate(NamedTuple):
    """What is known of the end of a run.

    Attributes:
        by_component: the terms of `log_partition`, if the plan has components.
        error: of its marginals.
        tolerance: one that gives the accuracy, for a warm start to inherit.
        is_trusted: whether `error` needs no push to confirm it.
        least_error: what rounding may add unseen, alike in every run.
        is_flat: whether the beliefs may have stopped on either side of a wide range in which they
            agree. Then a push is repeated from the other side.
        pushes: how many have been made from there.
    """

    log_partition: Float[Array, ""]
    by_component: Float[Array, " component"] | None
    error: Float[Array, ""]
    tolerance: Float[Array, ""]
    is_trusted: Bool[Array, ""]
    least_error: Float[Array, ""]
    is_flat: Bool[Array, ""]
    pushes: Int[Array, ""]


class Search(NamedTuple):
    """The next run with its limits, and the best run so far. In the end, `run` is the result."""

    run: Iterate
    max_steps: Int[Array, ""]
    tolerances: Float[Array, "2"]
    phase: Int[Array, ""]
    best: Iterate
    estimate: Estimate
    starts_made: Int[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]

    @staticmethod
    def begin(problem: Problem, plan: SearchPlan | None, run: Iterate) -> "Search":
        nothing, zero = jnp.full_like(run.tol, -jnp.inf), jnp.zeros_like(run.tol)
        components = plan and plan.components
        estimate = Estimate(
            nothing,
            jnp.broadcast_to(nothing, jnp.shape(components.sizes)) if components else None,
            error=zero,
            tolerance=run.tol,
            is_trusted=jnp.array(True) if plan is None else plan.order.is_weak,
            least_error=zero,
            is_flat=jnp.array(False),
            pushes=jnp.int32(0),
        )
        return Search(
            run,
            problem.max_steps,
            problem.tolerances.at[0].set(run.tol),
            phase=jnp.int32(Phase.FIRST),
            best=run,
            estimate=estimate,
            starts_made=jnp.int32(1),
            steps=jnp.int32(0),
            status=jnp.int32(Status.CONVERGED),
        )

    def limits(self, problem: Problem) -> Problem:
        return problem._replace(max_steps=self.max_steps, tolerances=self.tolerances)


def least_tolerance(like: Array) -> float:
    """Rounding allows no smaller residual."""
    return 2 * float(jnp.finfo(like.dtype).eps)
