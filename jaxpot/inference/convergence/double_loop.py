"""The double loop of Heskes, Albers and Kappen, which descends the free energy.

Each concave entropy (c_b < 0) is replaced by its tangent at q_b. The inner loop minimises that
convex bound, with multipliers λ_ab that hold each maximal region a to the regions b inside it.
The outer loop then moves q to the minimum.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxpot.inference.sweeps import sweep
from jaxpot.inference.sweeps.scaling import is_forbidden
from jaxpot.regions.blocks import Block
from jaxpot.regions.operators import Operators, Slots, Tables
from jaxpot.regions.reductions import choose

# The inner loop has done enough once its error is this share of the move that it proposes.
INNER_ACCURACY = 0.3


class Bound(NamedTuple):
    """The multipliers λ, and ln q on the inner regions, with 0 on forbidden entries."""

    multipliers: Slots
    log_anchor: Tables


def first_bound(operators: Operators, potential: Tables, multipliers: Slots) -> Bound:
    uniform = tuple(map(jnp.zeros_like, potential[: operators.inner_count]))
    return Bound(_on_maximal(operators, multipliers), uniform)


def descend(operators: Operators, potential: Tables, bound: Bound, sweeps: Int[Array, ""]) -> Bound:
    zeros = tuple(map(jnp.zeros_like, potential))
    ones = operators.each_outer(
        lambda block, part: block.pad(jnp.ones_like(part)), bound.multipliers
    )
    holders = operators.add_inflow(zeros, _on_maximal(operators, ones))
    # All k slots of a region move at once, which is stable for steps below 2 / k.
    slot_counts = operators.each_outer(
        lambda block, one: block.total(jnp.broadcast_to(block.spread(one), block.shape), "max"),
        ones,
    )

    def log_marginals(block: Block, energy: Array) -> Array:
        slots, total = block.marginals(-energy, "logsumexp")
        return slots - block.on_slots(total)

    def log_belief(block: Block, own: Array, pull: Array, holders: Array, anchor: Array) -> Array:
        counting = block.on_tables(block.counting).astype(own.dtype)
        table = (pull - own + jnp.maximum(-counting, 0) * anchor) / (
            holders + jnp.maximum(counting, 0)
        )
        table -= block.on_tables(
            block.total(jnp.where(is_forbidden(own), -own, table), "logsumexp")
        )
        return jnp.where(is_forbidden(own), 0, table)

    def step(_: Array, bound: Bound) -> Bound:
        energies = operators.add_spread(potential, tuple(-part for part in bound.multipliers))
        marginals = operators.each_outer(log_marginals, energies[operators.first_outer :])

        def where_alive(parts: Slots) -> Slots:
            alive = (
                jnp.where(is_forbidden(-m), 0, part)
                for m, part in zip(marginals, parts, strict=True)
            )
            return _on_maximal(operators, tuple(alive))

        pulls = operators.add_inflow(
            zeros, where_alive(tuple(map(jnp.subtract, marginals, bound.multipliers)))
        )
        beliefs = tuple(
            map(log_belief, operators.inner, potential, pulls, holders, bound.log_anchor)
        )
        below, anchors = operators.below(beliefs), operators.below(bound.log_anchor)
        errors = where_alive(tuple(map(jnp.subtract, below, marginals)))
        moves = where_alive(tuple(map(jnp.subtract, below, anchors)))
        multipliers = operators.each_outer(
            lambda block, old, error, count: (
                old + error * block.on_slots(jnp.minimum(1, 1.5 / count))
            ),
            bound.multipliers,
            errors,
            slot_counts,
        )
        weights = [jnp.exp(jnp.maximum(*pair)) for pair in zip(below, marginals, strict=True)]

        def size(parts: Slots) -> Array:
            return sweep.total(
                w * jnp.minimum(jnp.abs(part), 1) for w, part in zip(weights, parts, strict=True)
            )

        renews = size(errors) <= INNER_ACCURACY * size(moves)
        anchor = choose(renews, beliefs, bound.log_anchor)
        return Bound(multipliers, anchor)

    return lax.fori_loop(jnp.zeros_like(sweeps), sweeps, step, bound)


def as_flux(operators: Operators, bound: Bound) -> Slots:
    """The flux with the same beliefs: cV = βh + δλ, so μV = βh + δ(λ - ΨV), with V = -ln q."""
    return operators.each_outer(
        lambda block, multiplier, below: multiplier + block.slot_mobius(below.dtype) * below,
        bound.multipliers,
        operators.below(bound.log_anchor),
    )


def _on_maximal(operators: Operators, slots: Slots) -> Slots:
    middle = operators.inner_count - operators.first_outer
    padded = operators.each_outer(lambda block, part: block.pad(part), slots)
    return (*map(jnp.zeros_like, padded[:middle]), *padded[middle:])
