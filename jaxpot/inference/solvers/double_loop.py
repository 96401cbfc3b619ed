"""The double loop of Heskes, Albers and Kappen, which descends the free energy.

Each concave entropy (c_b < 0) is replaced by its tangent at q_b. The inner loop minimises that
convex bound, with multipliers λ_ab that hold each maximal region a to the regions b inside it.
The outer loop then moves q to the minimum.
"""

from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxpot._backend.unrolling import cond_on_any
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.factors.interface import MessageRule
from jaxpot.inference.pytrees import tree_sum, tree_where
from jaxpot.inference.solvers.anderson import Anderson
from jaxpot.inference.solvers.convergence import SWEEPS_PER_CHECK, Iterate, Problem
from jaxpot.inference.solvers.iteration import Solver
from jaxpot.inference.sweeps.fastest import table_sweep
from jaxpot.regions.blocks import Block
from jaxpot.regions.operators import Operators, Slots, Tables

DESCENT_SWEEPS = 300
# The inner loop has done enough once its error is this share of the move that it proposes.
INNER_ACCURACY = 0.3
# With no tables, and messages larger than this, a long history would take most of the memory.
LARGE_MESSAGES = 2**21


class _Bound(NamedTuple):
    """The multipliers λ of the maximal regions, and ln q on the inner ones, 0 where forbidden."""

    multipliers: Slots
    log_anchor: Tables


class _Descent(NamedTuple):
    bound: _Bound
    is_due: Bool[Array, ""]
    finisher: Any


@final
class DoubleLoop(Solver):
    """Descend the free energy, which is slow but works where sweeps oscillate at any step.

    After every 300 sweeps of descent, `Anderson` tries to finish from there.

    Args:
        accelerate_first: whether `Anderson` also tries before the first descent.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> found = jp.solve(jp.RegionGraph(scopes, states), energies, solver=jp.DoubleLoop())
    >>> print(f"{found.log_partition:.4f}")
    7.3488
    """

    accelerate_first: bool = eqx.field(static=True, default=False, kw_only=True)

    def init(self, problem: Problem, run: Iterate) -> _Descent:
        """The bound that touches the free energy at uniform beliefs."""
        operators = problem.sweep.operators
        uniform = tuple(map(jnp.zeros_like, problem.potential[: operators.inner_count]))
        bound = _Bound(problem.start[_middle_blocks(operators) :], uniform)
        return _Descent(
            bound, jnp.array(not self.accelerate_first), _finisher(problem).init(problem, run)
        )

    def step(self, problem: Problem, run: Iterate, state: _Descent) -> tuple[Iterate, _Descent]:
        """A descent, if the last try to finish has stalled, and a step of the next try."""
        operators = problem.sweep.operators

        def descend() -> tuple[Iterate, _Bound]:
            left = problem.max_steps - run.steps - 3 * SWEEPS_PER_CHECK
            sweeps = jnp.where(state.is_due, jnp.clip(left, 0, DESCENT_SWEEPS), 0)
            bound = _descend(problem, state.bound, sweeps)
            descended = run.restart_if(sweeps > 0, problem.sweep.encode(_as_flux(operators, bound)))
            return descended._replace(steps=run.steps + sweeps), bound

        after, bound = cond_on_any(state.is_due, descend, lambda: (run, state.bound))
        # The sweeps of the descent do not count against the patience of the next try.
        finisher = state.finisher._replace(
            deadline=state.finisher.deadline + after.steps - run.steps
        )
        after, finisher = _finisher(problem).step(problem, after, finisher)
        return after._replace(stalled=jnp.array(False)), _Descent(bound, after.stalled, finisher)


def _finisher(problem: Problem) -> Anderson:
    is_large = problem.sweep.operators.message_entries > LARGE_MESSAGES
    return Anderson(memory=2) if is_large and problem.sweep.structured else Anderson()


def _descend(problem: Problem, bound: _Bound, sweeps: Int[Array, ""]) -> _Bound:
    operators, potential = problem.sweep.operators, problem.potential
    middle = _middle_blocks(operators)
    factors = table_sweep(operators, problem.sweep.structured).factors[middle:]
    maximal, zeros = operators.outer[middle:], tuple(map(jnp.zeros_like, potential))
    energies = operators.weigh_tables(potential[operators.inner_count :], -1)

    def inflow(slots: Slots) -> Tables:
        return operators.add_inflow(zeros, _on_all_pairs(operators, slots))

    ones = tuple(
        block.pad(jnp.ones_like(part))
        for block, part in zip(maximal, bound.multipliers, strict=True)
    )
    holders = inflow(operators.weigh(ones))
    # All k slots of a region move at once, which is stable for steps below 2 / k.
    step_sizes = [
        block.on_slots(
            jnp.minimum(
                1, 1.5 / block.total(jnp.broadcast_to(block.broadcast_sum(one), block.shape), "max")
            )
        )
        for block, one in zip(maximal, ones, strict=True)
    ]

    def marginals_of(own: MessageRule, block: Block, energy: Array, multipliers: Array) -> Array:
        return own.beliefs(block, energy, jnp.zeros_like(multipliers), multipliers).log_marginals

    def log_belief(block: Block, own: Array, pull: Array, holders: Array, anchor: Array) -> Array:
        counting = block.on_tables(block.counting.astype(own.dtype))
        table = (pull - own + jnp.maximum(-counting, 0) * anchor) / (
            holders + jnp.maximum(counting, 0)
        )
        total = block.total(jnp.where(is_forbidden(own), -own, table), "logsumexp")
        return jnp.where(is_forbidden(own), 0, table - block.on_tables(total))

    def step(_: Array, bound: _Bound) -> _Bound:
        multipliers = operators.weigh(bound.multipliers, -1)
        marginals = tuple(map(marginals_of, factors, maximal, energies, multipliers))

        def differences(first: Slots, second: Slots) -> Slots:
            return tuple(
                block.pad(jnp.where(is_forbidden(-marginal), 0, a - b))
                for block, marginal, a, b in zip(maximal, marginals, first, second, strict=True)
            )

        pulls = inflow(operators.weigh(differences(marginals, multipliers)))
        beliefs = tuple(
            map(log_belief, operators.inner, potential, pulls, holders, bound.log_anchor)
        )
        below, anchors = (operators.below(logs)[middle:] for logs in (beliefs, bound.log_anchor))
        errors, moves = differences(below, marginals), differences(below, anchors)
        # Positive while the inner loop is still far from its minimum, compared with its move.
        shortfall = tree_sum(
            jnp.exp(jnp.maximum(b, m))
            * (jnp.minimum(jnp.abs(error), 1) - INNER_ACCURACY * jnp.minimum(jnp.abs(move), 1))
            for b, m, error, move in zip(below, marginals, errors, moves, strict=True)
        )
        changes = map(jnp.multiply, step_sizes, operators.weigh(errors))
        anchor = tree_where(shortfall <= 0, beliefs, bound.log_anchor)
        return _Bound(tuple(map(jnp.add, bound.multipliers, changes)), anchor)

    return lax.fori_loop(jnp.zeros_like(sweeps), sweeps, step, bound)


def _as_flux(operators: Operators, bound: _Bound) -> Slots:
    """The flux with the same beliefs: cV = βh + δλ, so μV = βh + δ(λ - ΨV), with V = -ln q."""
    return operators.each_outer(
        lambda block, multiplier, below: multiplier + block.slot_mobius(below.dtype) * below,
        _on_all_pairs(operators, bound.multipliers),
        operators.weigh(operators.below(bound.log_anchor)),
    )


def _middle_blocks(operators: Operators) -> int:
    """How many of the outer blocks, which come first, are not maximal."""
    return operators.inner_count - operators.first_outer


def _on_all_pairs(operators: Operators, maximal: Slots) -> Slots:
    middle = operators.outer[: _middle_blocks(operators)]
    return (*(jnp.zeros(block.slots_shape, maximal[0].dtype) for block in middle), *maximal)
