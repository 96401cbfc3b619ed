"""What the fast solvers for a CPU share: the sums of a pass, the last step, and the fallback.

They handle ordinary rows in few passes. A row is accepted only if the last step is as small as
rounding error and the entries add up. `solve_general` redoes the other rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.row_blocks import in_row_blocks
from jaxpot._backend.row_passes import folded_sums
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.tuning import by_platform, is_at_least
from jaxpot._backend.unrolling import repair_if
from jaxpot.simplex.general import solve_general
from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.newton import Flags
from jaxpot.simplex.rows import Entries, PerRow, Rows, RowSolution, least_score

# With fewer scores than this, a second solver saves less time than it takes to compile.
_WORTH_AN_ATTEMPT = 512
# Beyond this shift, the free entries lie too far below the top score to be measured from it.
FAR_SHIFT = 2.0


class Attempt(NamedTuple):
    """The fields of a `RowSolution`, and the rows in which they are right."""

    p: Entries
    shift: PerRow
    origin: PerRow
    accepted: Flags


class Balance(NamedTuple):
    """The mass of the entries that are not clipped, its slope, and what that mass should be."""

    mass: PerRow
    slope: PerRow
    wanted: PerRow

    def is_within(self, tolerance: Any) -> Flags:
        return jnp.abs(self.mass - self.wanted) <= tolerance * self.wanted

    def linear_step(self) -> PerRow:
        """What to add to the shift."""
        return jnp.where(self.slope > 0, (self.wanted - self.mass) / self.slope, 0)

    def is_at_root(self, shift: PerRow, ulps: int = 1) -> Flags:
        """Whether `linear_step` is itself rounding error, so that it may cross a kink."""
        eps = jnp.finfo(self.mass.dtype).eps
        is_short = jnp.abs(self.linear_step()) <= ulps * eps * jnp.abs(shift)
        return (is_short & self.is_within(eps**0.5)) | self.is_within(8 * eps)

    def next_shift(self, shift: PerRow, newton_step: Callable[..., PerRow]) -> PerRow:
        """Take a step. Where the mass is flat, or nearly, double the shift."""
        # If the clipped entries hold the total already, aim past the edge of the support.
        step = jnp.where(self.wanted > 0, newton_step(*self), -2 * self.linear_step())
        reach = 1 + jnp.abs(shift)
        step = jnp.where(self.slope > 0, step, jnp.sign(self.mass - self.wanted) * reach)
        return shift - jnp.maximum(step, -reach)


def attempt_first(
    attempt: Callable[[Any, Rows, PerRow], Attempt],
    potential: AbstractPotential,
    rows: Rows,
    *,
    lean: bool = False,
) -> RowSolution:
    """Solve by `attempt(potential, rows, top)`, and redo the rows that it does not accept.

    The attempt's scores are -inf where masked, and its prior is positive. It is `lean` if its
    passes store little.
    """
    # The devices that share a row would have to agree on every check.
    if rows.axis_names or not is_at_least(rows.y.size, _WORTH_AN_ATTEMPT):
        return solve_general(potential, rows)
    parameter_shape = potential._parameter_shape()
    # An attempt takes one psi to serve the whole row.
    if rows.runs_along(parameter_shape):
        return solve_general(potential, rows)

    def in_blocks(solver: Callable, rows: Rows, lean: bool = False) -> RowSolution:
        # Parameters that differ between rows cannot be cut with them.
        is_shared = parameter_shape == ()
        return in_row_blocks(solver, rows, rows.axis, lean=lean) if is_shared else solver(rows)

    def solve(rows: Rows) -> RowSolution:
        solution, accepted = _checked(attempt, potential, rows)

        def redo(solution: RowSolution, rows: Rows) -> RowSolution:
            careful = in_blocks(general, rows)
            return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), solution, careful)

        return repair_if(~jnp.all(accepted), redo, solution, rows)

    # Under `jit`, the fallback is traced once for both platforms, unless the rows are cut.
    general = jax.jit(lambda rows: solve_general(potential, rows))
    solution = by_platform(cpu=lambda: in_blocks(solve, rows, lean), plain=lambda: general(rows))
    return varying_like(rows.y, solution)


def _checked(
    attempt: Callable[[Any, Rows, PerRow], Attempt], potential: AbstractPotential, rows: Rows
) -> tuple[RowSolution, Flags]:
    """The attempt's solution, and the rows in which it is right."""
    # A maximum may pass over a NaN, but not over +inf.
    scores = jnp.where(jnp.isnan(rows.y), jnp.inf, rows.y)
    scores = fusion_barrier(jnp.where(rows.unmasked(), scores, -jnp.inf))
    rows = rows.replace(y=scores, where=None, prior=None if rows.prior is None else rows.weights)
    top = rows.top(scores)
    p, shift, origin, accepted = attempt(potential, rows, top)
    p, empty = fusion_barrier(p), top == least_score(top.dtype)
    adds_up = jnp.abs(rows.sum(p) - rows.mass) <= 16 * jnp.finfo(p.dtype).eps * rows.mass
    accepted = (accepted & adds_up & (top < jnp.inf)) | empty
    accepted &= True if rows.valid is None else rows.valid
    shift, origin = jnp.where(empty, 0, shift), jnp.where(empty, top, origin)
    clipped = _at_limits(rows, p) if rows.clips else ()
    failed = None if potential._known_to_increase else jnp.zeros_like(accepted)
    return RowSolution(p, shift, origin, *clipped, failed=failed), accepted


def balance(
    rows: Rows, psi: Callable[..., tuple[Entries, Entries]], *others: Any, lean: bool = False
) -> Balance:
    """Make one pass, in which `psi(scores, *others)` gives the entries and their slopes.

    A `lean` pass stores little, but compiles psi several times over.
    """

    def terms(y: Entries, prior: Any, floor: Any, cap: Any, *arguments: Any) -> list[Entries]:
        z, slope = _weighted(prior, *psi(y, *arguments))
        if not rows.clips:
            return [z, slope]
        free = (True if floor is None else z > floor) & (True if cap is None else z < cap)
        # Summed apart, the clipped entries cost the free entries no digits.
        clipped = jnp.where(free, 0, _clipped(y, z, floor, cap))
        return [jnp.where(free, z, 0), jnp.where(free, slope, 0), clipped]

    arguments = rows.y, rows.prior, rows.floor, rows.cap, *others
    if lean:
        mass, slope, *clipped = folded_sums(terms, *arguments, axis=rows.axis)
    else:
        mass, slope, *clipped = map(rows.sum, terms(*arguments))
    return Balance(mass, slope, rows.mass - sum(clipped, jnp.zeros_like(mass)))


def last_step(rows: Rows, z: Entries, slope: Entries, sums: Balance) -> Entries:
    """Take a step on the entries themselves, which may be shorter than the shift can resolve."""
    z, slope = _weighted(rows.prior, z, slope)
    return _clipped(rows.y, jnp.maximum(z + slope * sums.linear_step(), 0), rows.floor, rows.cap)


def is_skipped(top: PerRow) -> Flags:
    """Whether a row is wholly masked, or has a score that is NaN or +inf."""
    return (top == least_score(top.dtype)) | (top == jnp.inf)


def first_level(rows: Rows) -> PerRow:
    """A value of psi at which the top score would about take all that it may."""
    level = jnp.asarray(rows.mass, rows.y.dtype)
    level = level if rows.cap is None else jnp.minimum(level, _largest(rows, rows.cap))
    return level if rows.prior is None else level / _largest(rows, rows.prior)


def _largest(rows: Rows, option: Array) -> PerRow:
    return option if option.ndim == 0 else rows.top(option)


def _at_limits(rows: Rows, p: Entries) -> tuple[Array, Array]:
    """Which entries are at their floor, and which at their cap."""
    eps, zeros = jnp.finfo(p.dtype).eps, jnp.zeros((), p.dtype)
    floor = zeros if rows.floor is None else rows.floor
    cap = zeros + jnp.inf if rows.cap is None else rows.cap
    low, high = floor * (1 + 8 * eps), cap * (1 - 8 * eps)

    def between(p: Entries, low: Array, high: Array) -> list[Entries]:
        return [jnp.where((low < p) & (p < high), p, 0)]

    # A row whose entries all sit at a bound, to rounding, does not move with its scores.
    rigid = folded_sums(between, p, low, high, axis=rows.axis)[0] == 0
    unmasked = rows.y > -jnp.inf
    capped = (p >= jnp.where(rigid, high, cap)) & unmasked
    return (p <= jnp.where(rigid, low, floor)) & unmasked & ~capped, capped


def _weighted(prior: Array | None, z: Entries, slope: Entries) -> tuple[Entries, Entries]:
    return (z, slope) if prior is None else (prior * z, prior * slope)


def _clipped(y: Entries, z: Entries, floor: Array | None, cap: Array | None) -> Entries:
    if floor is not None:
        # Masked entries have no floor. With z in it, that test is not stored ahead of the search.
        z = jnp.where((z < floor) & (y + z > -jnp.inf), floor, z)
    return z if cap is None else jnp.where(z > cap, cap, z)
