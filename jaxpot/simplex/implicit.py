"""The one derivative rule of the normaliser: differentiate the equation, not the iterations.

With s the slopes of the free entries and S their sum, a change of the arguments of psi moves P by
the Jacobian diag(s) - s s^T / S. Any mass that is gained otherwise, or that the total loses, is
taken from the free entries in the shares s / S.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpot._backend.row_passes import mask_if_needed
from jaxpot.simplex.derived import is_zero
from jaxpot.simplex.interface import AbstractPotential, PsiTangent
from jaxpot.simplex.rows import Entries, PerRow, Rows, RowSolution


def solve(potential: AbstractPotential, rows: Rows) -> RowSolution:
    """Solve the rows, differentiably to any order and in both modes."""
    if rows.y.size == 0:
        zeros = rows.sum(rows.y)
        return RowSolution(rows.y, zeros, zeros)
    return _solve(potential, rows)


@eqx.filter_custom_jvp
def _solve(potential: AbstractPotential, rows: Rows) -> RowSolution:
    def solve_block(potential: AbstractPotential, rows: Rows, axis_names: tuple) -> RowSolution:
        return potential._solve(rows.replace(axis_names=rows.axis_names + axis_names))

    return potential._on_shards(solve_block, rows, rows.axis)


@_solve.def_jvp
def _solve_jvp(primals: tuple, tangents: tuple) -> tuple[RowSolution, RowSolution]:
    solution = _solve(*primals)
    # Recomputing the slopes leaves little more than P to keep for the backward pass.
    rule = eqx.filter_checkpoint(_tangents, prevent_cse=False)
    d_p, d_shift = rule(primals[0], primals[1], solution, tangents[0], tangents[1])
    # The zero tangents of the flags, sharded as they are.
    flags = jax.tree.map(lambda x: jax.jvp(lambda: x, (), ())[1], solution[3:])
    return solution, RowSolution(d_p, d_shift, jnp.zeros_like(solution.origin), *flags)


def _tangents(
    potential: AbstractPotential, rows: Rows, solution: RowSolution, d_potential: Any, d_rows: Any
) -> tuple[Entries, PerRow]:
    """The tangents of P and of the shift. In `d_potential` and `d_rows`, `None` stands for 0."""
    free, weights = solution.free(), rows.weights
    # The other entries stand in for a free one, so that no derivative of theirs is NaN.
    u = arguments_of_psi(potential, rows, solution, free)
    z = jnp.where(free, solution.p / weights, 0.5)
    slope = jnp.minimum(weights * potential._slope(u, z), jnp.finfo(z.dtype).max ** 0.75)
    slope = jnp.where(free, slope, 0)
    total_slope = rows.sum(slope)
    inverse_slope = jnp.where(total_slope == 0, 0, 1 / jnp.where(total_slope == 0, 1, total_slope))
    d_psi = PsiTangent() if is_zero(d_potential) else potential._psi_tangent(u, z, d_potential)

    d_p, d_shift = jnp.zeros_like(z), -jnp.where(total_slope == 0, 0, d_psi.offset)
    if d_arguments := [d for d in (d_rows.y, d_psi.argument) if d is not None]:
        d_u = sum(d_arguments[1:], d_arguments[0])
        d_p = _jacobian_product(potential, rows, solution, slope, d_u)
        d_shift -= rows.sum(slope * jnp.where(free, d_u, 0)) * inverse_slope

    # How the entries would move otherwise, if the shift stood still.
    changes = [
        jnp.where(entries, factor * tangent, 0)
        for entries, factor, tangent in (
            (free, weights, d_psi.value),
            (free, z, d_rows.prior),
            (solution.floored, 1, d_rows.floor),
            (solution.capped, 1, d_rows.cap),
        )
        if entries is not None and tangent is not None
    ]
    if not changes and d_rows.total is None:
        return d_p, d_shift
    change = sum(changes, jnp.zeros_like(z))
    d_total = 0.0 if d_rows.total is None else d_rows.total
    correction = (d_total - rows.sum(change)) * inverse_slope
    # Selecting last keeps an infinite cotangent of a zero entry, as from log p, out of the rest.
    change += jnp.where(free, slope * correction, 0)
    if potential._steep is not False:
        # An entry with most of the slope would cancel against itself: it takes up the rest instead.
        dominant = slope > total_slope / 2
        change = jnp.where(dominant, d_total - rows.sum(jnp.where(dominant, 0, change)), change)
    return d_p + change, d_shift + correction


def _jacobian_product(
    potential: AbstractPotential, rows: Rows, solution: RowSolution, slope: Entries, d_u: Entries
) -> Entries:
    """(diag(s) - s s^T / S) d_u, as the solution of the symmetric system d_p / s = d_u + d_shift.

    Posed as a system, the product need not be linear code, and higher derivatives go by `slope`.
    """

    def fast_slopes(p: Entries) -> tuple[Entries, PerRow | float] | None:
        return potential._row_slopes(rows, p) if rows.plain else None

    def product(d_u: Entries, p: Entries) -> Entries:
        s, total = fast_slopes(p) or (slope, rows.positive_sum(slope, jnp.finfo(p.dtype).tiny))
        # Arithmetic on one number per row would split the pass in two.
        return s * d_u - s / total * rows.sum(s * d_u)

    def masked(d_u: Entries, p: Entries) -> Entries:
        if potential._steep is not False:
            # An entry with most of the slope would cancel against itself, unless its change is 0.
            steepest = rows.at_largest((fast_slopes(p) or (slope,))[0], d_u)
            d_u -= jnp.where(potential._steep, steepest, 0)
        # Out goes the infinite tangent of a masked score, or the infinite cotangent of log 0.
        return jnp.where(solution._replace(p=p).free(), d_u, 0)

    def solver(_: Any, d_u: Entries) -> Entries:
        # Devices that share the rows would have to agree on whether the mask is needed.
        if rows.shared or not rows.plain or potential._steep is True:
            return product(masked(d_u, solution.p), solution.p)
        return mask_if_needed(
            product, masked, d_u, solution.p, axis=rows.axis, needed=potential._steep
        )

    def over_slope(d_p: Entries) -> Entries:
        # The plain derivative of this quotient would square a tiny slope.
        divisor = jnp.where(slope == 0, 1, slope)
        log = jnp.log(divisor)
        return d_p / lax.stop_gradient(divisor) * jnp.exp(lax.stop_gradient(log) - log)

    return lax.custom_linear_solve(over_slope, d_u, solver, symmetric=True)


def arguments_of_psi(
    potential: AbstractPotential, rows: Rows, solution: RowSolution, chosen: Array
) -> Entries:
    """y + lambda at the chosen entries, and a constant below psi's bound at the others."""
    u = jnp.where(chosen, rows.y - solution.origin, 0) + solution.shift
    inside = rows.max(lax.stop_gradient(u), chosen)
    # The bound may differ between the entries of a row.
    is_safe = jnp.isfinite(inside) & (inside < potential.bound)
    inside = jnp.where(is_safe, inside, jnp.minimum(potential.bound - 1, 0))
    return jnp.where(chosen, u, lax.stop_gradient(inside))
