"""The double loop of Heskes, Albers and Kappen, which descends the free energy.

Each concave entropy (c_b < 0) is replaced by its tangent at q_b. The inner loop minimises that
convex bound, with multipliers λ_ab that hold each maximal region a to the regions b inside it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxpot.inference.scaling import is_forbidden
from jaxpot.regions.operators import Operators, Slots, Tables

INNER_SWEEPS = 2


class Bound(NamedTuple):
    multipliers: Slots
    log_anchor: Tables


def first_bound(operators: Operators, potential: Tables, multipliers: Slots) -> Bound:
    return Bound(
        _on_maximal(operators, multipliers),
        tuple(map(jnp.zeros_like, potential[: operators.inner_count])),
    )


def descend(operators: Operators, potential: Tables, bound: Bound, sweeps: Int[Array, ""]) -> Bound:
    ones = _on_maximal(operators, tuple(map(jnp.ones_like, bound.multipliers)))
    zeros = tuple(map(jnp.zeros_like, potential))
    holders = operators.add_inflow(zeros, ones)
    # Each of a region's slots moves at once, so each may take only its share of a full step.
    shares = operators.each_outer(
        lambda block, one: 1 / block.total(jnp.broadcast_to(block.spread(one), block.shape), "max"),
        operators.each_outer(lambda block, part: block.pad(jnp.ones_like(part)), ones),
    )

    def sweep(number: Array, bound: Bound) -> Bound:
        energies = operators.add_spread(potential, tuple(-part for part in bound.multipliers))
        marginals = []
        for block, energy in zip(operators.outer, energies[operators.first_outer :], strict=True):
            slots, total = block.marginals(-energy, "logsumexp")
            marginals.append(slots - block.on_slots(total))
        alive = [~is_forbidden(-marginal) for marginal in marginals]
        cavities = [
            jnp.where(a, m - l, 0)
            for a, m, l in zip(alive, marginals, bound.multipliers, strict=True)
        ]
        sums = operators.add_inflow(zeros, _on_maximal(operators, tuple(cavities)))
        log_beliefs = []
        for block, own, summed, count, anchor in zip(
            operators.inner, potential, sums, holders, bound.log_anchor, strict=False
        ):
            c = block.on_tables(block.counting).astype(own.dtype)
            table = (summed - own + jnp.maximum(-c, 0) * anchor) / (count + jnp.maximum(c, 0))
            table = jnp.where(is_forbidden(own), -own, table)
            table -= block.on_tables(block.total(table, "logsumexp"))
            log_beliefs.append(jnp.where(is_forbidden(own), 0, table))
        changes = operators.each_outer(
            lambda block, a, below, m, share: jnp.where(a, block.on_slots(share) * (below - m), 0),
            alive,
            operators.below(log_beliefs),
            marginals,
            shares,
        )
        multipliers = tuple(map(jnp.add, bound.multipliers, _on_maximal(operators, changes)))
        renew = number % INNER_SWEEPS == INNER_SWEEPS - 1
        return Bound(
            multipliers,
            tuple(
                jnp.where(renew, new, old)
                for new, old in zip(log_beliefs, bound.log_anchor, strict=True)
            ),
        )

    return lax.fori_loop(jnp.zeros_like(sweeps), sweeps, sweep, bound)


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
