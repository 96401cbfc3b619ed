"""The regulariser, its dual, the Fenchel-Young loss and the Bregman divergence."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from jaxpot._backend.tuning import by_platform
from jaxpot.simplex.derived import is_zero, parameter_tangent, times_slope
from jaxpot.simplex.entrywise import entrywise, slope_in_parameter
from jaxpot.simplex.implicit import solve
from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.rows import Entries, Outcome, PerRow, Rows, RowSolution
from jaxpot.simplex.targets import Target, count_and_sum


def regularizer(potential: AbstractPotential, rows: Rows) -> Outcome:
    return rows.nan_if_invalid(rows.sum(_regularizer_terms(potential, rows, rows.y))), None


def dual(potential: AbstractPotential, rows: Rows) -> Outcome:
    solution = solve(potential, rows)
    return dual_at(potential, rows, solution), solution.failed


def dual_at(potential: AbstractPotential, rows: Rows, solution: RowSolution) -> PerRow:
    """D of rows that are solved already."""
    origin = jnp.where(solution.has_entries(), solution.origin, 0)
    return _centred_loss(potential, rows, solution, None) + origin * rows.mass


def loss(potential: AbstractPotential, rows: Rows, target: Target) -> Outcome:
    if target.is_labels:
        counted = target.values >= 0
        rows = rows.replace(where=counted if rows.where is None else rows.where & counted)
        solution = solve(potential, rows)
        return _centred_loss(potential, rows, solution, target), solution.failed
    solution = solve(potential, rows)
    q = target.distribution(rows, solution.origin)
    # Rounding in the target's sum must not be multiplied by scores of 1e8.
    deficit = rows.mass - rows.sum(jnp.where(rows.unmasked(), q, 0))
    rounding = max(float(jnp.finfo(target.values.dtype).eps), 16 * float(jnp.finfo(q.dtype).eps))
    negligible = jnp.abs(deficit) <= rounding * rows.mass
    deficit -= lax.stop_gradient(jnp.where(negligible, deficit, 0))
    origin = jnp.where(solution.has_entries(), solution.origin, 0)
    return _centred_loss(potential, rows, solution, Target(q)) + origin * deficit, solution.failed


def divergence(potential: AbstractPotential, rows: Rows, q: Entries) -> Outcome:
    # An entry that is 0 in both adds nothing, even where f(0) is infinite.
    used = rows.unmasked() & ((rows.y != 0) | (q != 0))
    a, b = (jnp.where(used, p.astype(rows.y.dtype) / rows.weights, 0.5) for p in (rows.y, q))
    unbounded = (b == 0) & (potential.inverse(jnp.zeros((), b.dtype)) == -jnp.inf)
    terms = entrywise(_divergence_terms, potential, a, jnp.where(unbounded, 0.5, b))
    terms = jnp.where(used, jnp.where(unbounded, jnp.inf, rows.weights * terms), 0)
    return rows.nan_if_invalid(rows.sum(terms)), None


def _divergence_terms(potential: AbstractPotential, a: Entries, b: Entries) -> Entries:
    at_zero = potential.inverse(jnp.zeros((), b.dtype))
    level = jnp.where(b == 0, at_zero, potential.inverse(jnp.where(b == 0, 0.5, b)))
    return _primal(potential, a) - _primal(potential, b) - level * (a - b)


def _regularizer_terms(potential: AbstractPotential, rows: Rows, p: Entries) -> Entries:
    """The terms of F(p), which are 0 where masked."""
    unmasked = rows.unmasked()
    terms = rows.weights * _primal(potential, jnp.where(unmasked, p / rows.weights, 0.5))
    return jnp.where(unmasked, terms, 0)


@eqx.filter_custom_jvp
def _primal(potential: AbstractPotential, z: Entries) -> Entries:
    """f(z), with derivatives that are never NaN at z = 0."""
    return _apart_from_zero(potential.primal, z)


@_primal.def_jvp
def _primal_jvp(primals: tuple, tangents: tuple) -> tuple[Entries, Entries]:
    (potential, z), (d_potential, d_z) = primals, tangents
    value = _primal(potential, z)
    d_value = jnp.zeros_like(value)
    if d_z is not None:
        d_value += times_slope(d_z, _apart_from_zero(potential.inverse, z))
    if not is_zero(d_potential):
        d_value += parameter_tangent(
            lambda p: _apart_from_zero(p.primal, z), potential, d_potential
        )
    return value, d_value


def _apart_from_zero(function: Callable[[Entries], Entries], z: Entries) -> Entries:
    """`function(z)`, which is held constant where z = 0."""
    at_zero = lax.stop_gradient(function(jnp.zeros((), z.dtype)))
    return jnp.where(z == 0, at_zero, function(jnp.where(z == 0, 0.5, z)))


def _target_terms(
    potential: AbstractPotential, rows: Rows, solution: RowSolution, target: Target
) -> Entries:
    """The terms of F(q) - <y - origin, q>. Weight on a masked entry is infinitely bad."""
    unmasked, q = rows.unmasked(), target.distribution(rows, solution.origin)
    if target.is_labels and rows.prior is None:
        # Two values of f serve the whole row.
        ends = (_primal(potential, z) for z in target.levels(rows, solution.origin))
        terms = jnp.where(rows.positions() == target.values, *ends)
    else:
        terms = _regularizer_terms(potential, rows, q)
    x = jnp.where(unmasked, rows.y - solution.origin, 0)
    terms -= jnp.maximum(x, jnp.finfo(x.dtype).min) * jnp.where(unmasked, q, 0)
    return jnp.where(unmasked, terms, jnp.where((q > 0) & solution.has_entries(), jnp.inf, 0))


def _label_terms(
    potential: AbstractPotential, rows: Rows, solution: RowSolution, target: Target
) -> PerRow:
    """The sum of `_target_terms` for labels, where there is no prior and f(0) = 0."""
    label, other = target.levels(rows, solution.origin)
    x = target.at_labels(rows, rows.masked_scores()) - solution.origin
    value = potential.primal(label) - (label - other) * jnp.where(x == -jnp.inf, 0, x)
    if target.smoothing is not None:
        count, total = count_and_sum(rows, solution.origin)
        value += (count - 1) * potential.primal(other) - other * total
    return value + jnp.where(x == -jnp.inf, jnp.inf, 0)


def _explicit_terms(
    potential: AbstractPotential, rows: Rows, solution: RowSolution, target: Target | None
) -> Entries:
    """The terms of `_centred_loss` other than <y - origin, P>."""
    terms = -_regularizer_terms(potential, rows, solution.p)
    return terms if target is None else terms + _target_terms(potential, rows, solution, target)


@eqx.filter_custom_jvp
def _centred_loss(
    potential: AbstractPotential, rows: Rows, solution: RowSolution, target: Target | None
) -> PerRow:
    """The loss of y - origin; with no target, its dual."""
    dual = potential._centred_dual(rows, solution) if rows.plain and rows.y.size != 0 else None

    def term_by_term() -> PerRow:
        gain = jnp.where(solution.p == 0, 0, rows.y - solution.origin) * solution.p
        return rows.sum(gain + _explicit_terms(potential, rows, solution, target))

    if dual is None:
        return term_by_term()

    def closed_form() -> PerRow:
        if target is None:
            gap = 0
        elif target.is_labels:
            gap = _label_terms(potential, rows, solution, target)
        else:
            gap = rows.sum(_target_terms(potential, rows, solution, target))
        return rows.nan_if_invalid(jnp.where(solution.has_entries(), dual + gap, 0))

    # A GPU adds the terms in the kernel that solves the row. The closed form would cost it passes.
    return by_platform(cpu=closed_form, plain=term_by_term)


@_centred_loss.def_jvp
def _centred_loss_jvp(primals: tuple, tangents: tuple) -> tuple[PerRow, PerRow]:
    """P is a maximiser, so no first derivative goes through it."""
    (potential, rows, solution, target), (d_potential, d_rows, _, d_target) = primals, tangents
    value, unmasked = _centred_loss(*primals), rows.unmasked()
    d_value = jnp.zeros_like(value)
    if d_rows.y is not None:
        q = (
            0
            if target is None
            else jnp.where(unmasked, target.distribution(rows, solution.origin), 0)
        )
        d_value += rows.sum((solution.p - q) * jnp.where(unmasked | (solution.p != 0), d_rows.y, 0))

    def terms(arguments: tuple) -> Entries:
        potential, prior, total, target = arguments
        return _explicit_terms(potential, rows.replace(prior=prior, total=total), solution, target)

    arguments = potential, rows.prior, rows.total, target
    d_arguments = d_potential, d_rows.prior, d_rows.total, d_target
    if potential._has_one_parameter_per_row and not is_zero(d_potential):
        slope, d_parameter = slope_in_parameter(
            lambda p: terms((p, *arguments[1:])), potential, d_potential
        )
        d_value += rows.sum(slope) * d_parameter
        d_arguments = jax.tree.map(lambda _: None, d_potential), *d_arguments[1:]
    if not is_zero(d_arguments):
        d_value += rows.sum(parameter_tangent(terms, arguments, d_arguments))
    if d_rows.total is not None:
        d_value -= jnp.where(solution.has_entries(), solution.shift, 0) * d_rows.total
    for clipped, d_bound in (solution.floored, d_rows.floor), (solution.capped, d_rows.cap):
        if clipped is not None and d_bound is not None:
            level = potential.inverse(jnp.where(clipped, solution.p / rows.weights, 0.5))
            price = rows.y - solution.origin + solution.shift - level
            d_value += rows.sum(jnp.where(clipped & jnp.isfinite(price), price, 0) * d_bound)
    return value, d_value
