r"""The dual $\sum_a D(-(\beta h + \delta \varphi)_a)$ of a flux, its gradient and its curvature."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.inference.pytrees import tree_max, tree_sum
from jaxpot.inference.relaxation.rows import duals_and_beliefs
from jaxpot.regions.operators import Operators, Slots, Tables, join
from jaxpot.simplex.potential import Potential

# All the slots, end to end.
Vector = Float[Array, " slot_entry"]
# 1 in the slots that tie two regions together, and 0 in the others. None if all of them do.
Linked = Vector | None
# The preconditioner adds this share of s to m, which bounds the cancellation in its inverse.
RIDGE = 0.1


class Point(NamedTuple):
    """A flux, and what the dual makes of it.

    Attributes:
        duals: the term of each region. Their changes keep digits that a change of the sum loses.
        gradient: the inconsistency of the beliefs.
    """

    flux: Vector
    duals: Float[Array, " region"]
    beliefs: Tables
    gradient: Vector
    residual: Float[Array, ""]


@final
class Dual(eqx.Module):
    """The function to minimise, for the scaled `energies` βh."""

    operators: Operators
    energies: Tables
    linked: Linked
    # The potential in two parts, since `jax.jit` takes only arrays.
    arrays: Any
    rest: Any = eqx.field(static=True)

    def __init__(
        self, operators: Operators, energies: Tables, potential: Potential, linked: Linked
    ) -> None:
        self.operators, self.energies, self.linked = operators, energies, linked
        self.arrays, self.rest = eqx.partition(potential, eqx.is_array)

    @property
    def potential(self) -> Potential:
        return eqx.combine(self.arrays, self.rest)

    def at(self, flux: Vector) -> Point:
        operators = self.operators
        moved = operators.add_boundary(self.energies, as_slots(operators, flux))
        scores = fusion_barrier([jnp.where(is_forbidden(x), -jnp.inf, -x) for x in moved])
        blocks = zip(operators.blocks, scores, strict=True)
        found = fusion_barrier([duals_and_beliefs(self.potential, *each) for each in blocks])
        duals, beliefs = as_vector([x for x, _ in found], flux.dtype), tuple(p for _, p in found)
        gradient = inconsistency(operators, self.linked, beliefs, flux.dtype)
        return Point(flux, duals, beliefs, gradient, residual(operators, gradient))


def as_slots(operators: Operators, vector: Vector) -> Slots:
    shapes = [block.slots_shape for block in operators.outer]
    ends = np.cumsum(list(map(math.prod, shapes)), dtype=int)
    return tuple(map(jnp.reshape, jnp.split(vector, ends[:-1]), shapes))


def as_vector(parts: Sequence[Array], dtype: DTypeLike) -> Array:
    """The parts end to end. There may be none."""
    return fusion_barrier(join([jnp.zeros(0, dtype), *parts]))


def only_linked(linked: Linked, vector: Vector) -> Vector:
    return vector if linked is None else linked * vector


def dot(first: Array, second: Array) -> Float[Array, ""]:
    return jnp.vdot(first, second, precision=lax.Precision.HIGHEST)


def boundary(operators: Operators, flux: Vector) -> Tables:
    """δφ."""
    return operators.add_boundary(operators.zero_tables(flux.dtype), as_slots(operators, flux))


def slot_marginals(operators: Operators, tables: Tables) -> Slots:
    return operators.each_outer(
        lambda block, table: block.pad(block.marginals(table, "sum")[0]),
        tables[operators.first_outer :],
    )


def inconsistency(
    operators: Operators, linked: Linked, beliefs: Tables, dtype: DTypeLike
) -> Vector:
    """For each pair a ⊃ b, the marginal of a's belief less b's. It is minus the transpose of δ."""
    gaps = map(jnp.subtract, slot_marginals(operators, beliefs), operators.below(beliefs))
    return only_linked(linked, as_vector(tuple(gaps), dtype))


def residual(operators: Operators, gaps: Vector) -> Float[Array, ""]:
    """The largest total variation in an `inconsistency`."""
    sums = operators.each_outer(
        lambda block, slots: block.slot_sums(jnp.abs(slots)), as_slots(operators, gaps)
    )
    return tree_max(sums).astype(gaps.dtype) / 2


def proves_impossible(dual: Dual, flux: Vector) -> Bool[Array, ""]:
    """Whether δφ has a positive mean under any beliefs that are allowed, so none is consistent."""
    parts = dual.operators.blocks, dual.energies, boundary(dual.operators, flux)
    least = (
        -block.total(jnp.where(is_forbidden(energies), -energies, -moved), "max")
        for block, energies, moved in zip(*parts, strict=True)
    )
    return tree_sum(least) > 64 * jnp.finfo(flux.dtype).eps * jnp.sum(jnp.abs(flux))


def preconditioner(
    operators: Operators, linked: Linked, slopes: Tables, floor: Array
) -> Callable[[Vector], Vector]:
    """Invert the part of the Hessian that joins the slots of one entry of one region b.

    That is diag(m) + s 11ᵀ, where s is the slope of the entry, and m sums the slopes above it.
    The `floor` is added to m.
    """
    zeros, dtype = operators.zero_tables(floor.dtype), floor.dtype
    weights = operators.each_outer(
        lambda block, above, own: block.pad(1 / (above + RIDGE * own + floor)),
        slot_marginals(operators, slopes),
        operators.below(slopes),
    )
    if linked is not None:
        weights = tuple(map(jnp.multiply, weights, as_slots(operators, linked)))
    totals = operators.add_inflow(zeros, weights)
    shares = fusion_barrier([s / (1 + s * total) for s, total in zip(slopes, totals, strict=True)])

    def solve(vector: Vector) -> Vector:
        scaled = tuple(map(jnp.multiply, weights, as_slots(operators, vector)))
        sums = operators.add_inflow(zeros, scaled)
        common = operators.below(tuple(map(jnp.multiply, shares, sums)))
        parts = zip(scaled, weights, common, strict=True)
        return as_vector(tuple(x - weight * y for x, weight, y in parts), dtype)

    return solve
