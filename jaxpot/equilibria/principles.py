"""Solvers for the three variational principles."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxpot._errors import require
from jaxpot.equilibria.branches import Equilibrium, first_root
from jaxpot.equilibria.matrices import refuse_traced
from jaxpot.equilibria.singularities import Arc
from jaxpot.equilibria.system import System, SystemRoot
from jaxpot.equilibria.walk import walk
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.inference.derivatives.implicit import implicit_beliefs
from jaxpot.inference.derivatives.linear_solve import FixedPoint
from jaxpot.inference.homology import potential
from jaxpot.inference.inputs import Energies, checked_inputs
from jaxpot.inference.scaling import scale
from jaxpot.inference.solution import Solution
from jaxpot.inference.solvers.convergence import default_tolerance
from jaxpot.inference.solving import solve
from jaxpot.inference.status import ConvergenceError
from jaxpot.inference.sweeps.tables import TableSweep
from jaxpot.progress import bar
from jaxpot.regions.calculus import mu, pairing, table_sums, zeta
from jaxpot.regions.fields import Field, mobius_structure, of_tables
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Slots

MAX_STEPS = 2000


def solve_variational(
    graph: RegionGraph,
    energies: Sequence[ArrayLike],
    beta: ArrayLike = 1.0,
    *,
    init: Solution | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
) -> Field:
    r"""Problem 1: consistent beliefs $p$ at which `variational_free_energy` is critical.

    By Theorem 1 they are those of `solve`, as are the arguments and the derivatives.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> p = jp.equilibria.solve_variational(jp.RegionGraph(scopes, states), energies)
    >>> print(f"{p[4][0]:.4f}")
    0.7292
    """
    energies, beta, _ = checked_inputs(mobius_structure(graph), energies, beta, None)
    found = solve(graph, energies, beta, init=init, tol=tol, max_steps=max_steps)
    return _beliefs(graph, energies, beta, _settled(graph, found, tol, max_steps))


def solve_free_energy(
    graph: RegionGraph,
    energies: Sequence[ArrayLike],
    beta: ArrayLike = 1.0,
    *,
    init: Solution | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
) -> Field:
    r"""Problem 3: local energies $V \in \zeta[h]$ at which `free_energy` is critical.

    The arguments and derivatives are those of `solve`. Any tables on the regions with $c_b = 0$
    can be added to a solution; this one is consistent, so `retract` leaves it as it is. Its
    constants give each term of $\mu V$ the same mean as that of $h$. Forbidden entries are `inf`.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> eq, graph = jp.equilibria, jp.RegionGraph(scopes, states)
    >>> print(f"{eq.free_energy(graph, eq.solve_free_energy(graph, energies)):.3f}")
    -7.349
    """
    energies, beta, _ = checked_inputs(mobius_structure(graph), energies, beta, None)
    beta = require(beta, beta != 0, "Problem 3 needs a beta other than 0", throw=True)
    found = solve(graph, energies, beta, init=init, tol=tol, max_steps=max_steps)
    return _local_energies(graph, energies, beta, _settled(graph, found, tol, max_steps))


class EntropySolution(NamedTuple):
    r"""A solution of Problem 2, from `solve_entropy`.

    Attributes:
        beta: the multiplier of the constraint on the energy, $\beta = dS/dU$.
        beliefs: the consistent beliefs $p$, of degree 0.
    """

    beta: Float[Array, ""]
    beliefs: Field


def solve_entropy(
    graph: RegionGraph,
    energies: Sequence[ArrayLike],
    mean_energy: ArrayLike,
    *,
    init: Equilibrium | tuple[ArrayLike, Solution] | None = None,
    progress: bool | None = None,
) -> EntropySolution:
    r"""Problem 2: consistent beliefs with $\langle p, h \rangle = U$ and a critical `entropy`.

    It follows a branch to its first point with that energy, first in the direction that brings the
    energy closer and then in the other, and raises a `ValueError` if there is none. β may be
    negative. The result is differentiable in `mean_energy` and `energies`, but the search runs on
    the host, so it cannot be under `jit` or `vmap`.

    Args:
        graph: the regions.
        energies: tables as in `solve`.
        mean_energy: U.
        init: an `Equilibrium` on the branch, or a pair (β, solution). By default, β = 0.
        progress: as in `continuation`.

    >>> scopes, states, energies = jp.ising([[0, 1]], 1.0)
    >>> beta, p = jp.equilibria.solve_entropy(jp.RegionGraph(scopes, states), energies, -0.5)
    >>> print(f"{beta:.5f} {np.arctanh(0.5):.5f}")
    0.54931 0.54931
    """
    if np.ndim(mean_energy) != 0:
        raise ValueError(f"mean_energy must be one number, not of shape {np.shape(mean_energy)}")
    energies, target, _ = checked_inputs(mobius_structure(graph), energies, mean_energy, None)
    known, wanted = lax.stop_gradient((energies, target))
    refuse_traced((known, wanted))
    if not np.isfinite(wanted):
        raise ValueError(f"mean_energy must be finite, not {wanted}")
    if isinstance(init, Equilibrium):
        init = init.beta, init.solution
    if not (init is None or (isinstance(init, tuple) and len(init) == 2)):
        raise ValueError("init must be an Equilibrium, or a pair (beta, solution)")
    beta, solution = (0.0, None) if init is None else (float(np.asarray(init[0])), init[1])
    with jax.enable_x64(True), bar(None, " steps", progress) as shown:
        start = first_root(System(graph, known, beta, None, beta), beta, solution)
        root = _with_energy(start, float(wanted), shown.update)
        found = root.solution
    beta, found = jax.tree.map(
        lambda x: jnp.asarray(x, target.dtype if x.dtype == float else None),
        (np.float64(root.parameter), dataclasses.replace(found, potential=None)),
    )
    return _at_energy(graph, energies, target, beta, _settled(graph, found, None, MAX_STEPS))


def _with_energy(start: SystemRoot, wanted: float, on_step: Callable[[], object]) -> SystemRoot:
    """The first point on either side of `start` that has this mean energy."""
    system = start.system
    largest_energy = np.abs(start.member.forcing).max()
    rounding = 1e-13 * np.abs(start.member.forcing).sum()

    def excess(root: SystemRoot) -> float:
        return float(root.solution.energy) - wanted

    def slope(root: SystemRoot) -> float:
        return float(
            system.matrices.belief_change(root.state, root.variation) @ root.member.forcing
        )

    if abs(excess(start)) <= rounding:
        return start
    seen, stopped = [start], ""
    toward = -1.0 if excess(start) * slope(start.facing(system.axis)) > 0 else 1.0
    for sign in (toward, -toward) if largest_energy else ():
        before = start.facing(sign * system.axis)
        limit = abs(start.parameter) + 1e6 / largest_energy
        steps = walk(before, before.tangent, (-limit, limit), step_size=0.2)
        try:
            for _, after in itertools.islice(steps, MAX_STEPS):
                on_step()
                arc, marks = Arc(before, after), [before, after]
                if (
                    slope(before) * slope(after) < 0
                    and abs(excess(after) - excess(before)) > 1e3 * rounding
                ):
                    marks.insert(1, arc(arc.zero(slope, tol=1e-6)))
                for first, last in itertools.pairwise(marks):
                    if excess(first) * excess(last) < 0 or (excess(last) == 0 and slope(last)):
                        arc = Arc(first, last)
                        return arc(arc.zero(excess))
                seen += marks[1:]
                if (
                    abs(slope(after) * after.z[-1]) < 10 * rounding
                    and abs(after.parameter) * largest_energy > 10
                ):
                    break
                before = after
            else:
                if next(steps, None) is not None:
                    stopped = f"; it was followed for {MAX_STEPS} steps"
        except ConvergenceError as error:
            stopped = f"; {error}"
    energy = [float(root.solution.energy) for root in seen]
    raise ValueError(
        f"the mean energy {wanted:.10g} is not on the branch through beta = {start.parameter:.6g},"
        f" whose energies run from {min(energy):.10g} to {max(energy):.10g}{stopped}."
        " Another branch may have it: pass an equilibrium from `spectrum` or `switch` as init"
    )


def _settled(
    graph: RegionGraph, found: Solution, tol: ArrayLike | None, max_steps: ArrayLike
) -> FixedPoint:
    dtype = found.residual.dtype
    tol = jnp.asarray(default_tolerance(dtype) if tol is None else tol, dtype)
    flux: Slots = found.flux  # pyright: ignore
    step_size = jnp.asarray(0.25, dtype)
    return FixedPoint(
        TableSweep(graph.operators),
        flux,
        found.converged,
        found.residual,
        found.residual,
        tol,
        step_size,
        jnp.int32(max_steps),
    )


@jax.jit
def _beliefs(graph: RegionGraph, energies: Energies, beta: Array, at: FixedPoint) -> Field:
    scaled = scale(graph.operators, graph.terms, energies, beta, None)
    return of_tables(graph, implicit_beliefs(scaled.potential, at, True)[1])


@jax.jit
def _local_energies(graph: RegionGraph, energies: Energies, beta: Array, at: FixedPoint) -> Field:
    p = _beliefs(graph, energies, beta, at)
    scaled = lax.stop_gradient(scale(graph.operators, graph.terms, energies, beta, None))
    logs = of_tables(
        graph, TableSweep(graph.operators).beliefs(scaled.potential, at.flux).log_tables
    )
    excluded = is_forbidden(-logs.values)
    # The value is the sweep's, which does not underflow, and the derivative is that of ln p.
    log_p = p.map(lambda p: jnp.log(jnp.where(p > jnp.finfo(p.dtype).tiny ** 0.4, p, 1)))
    logs += log_p - lax.stop_gradient(log_p)
    local = logs.map(lambda log: -jnp.where(excluded, 0, log) / beta)
    h = potential(graph, energies).map(lambda h: jnp.where(excluded, 0, h))
    local += zeta(graph, table_sums(graph, p * (h - mu(graph, local))))
    return local.map(lambda energy: jnp.where(excluded, jnp.inf, energy))


@jax.jit
def _at_energy(
    graph: RegionGraph,
    energies: Energies,
    target: Array,
    beta: Array,
    at: FixedPoint,
) -> EntropySolution:
    h = potential(graph, energies).map(lambda h: jnp.where(jnp.isinf(h), 0, h))

    def excess(beta: Array) -> Array:
        return pairing(_beliefs(graph, energies, beta, at), h) - target

    beta = lax.custom_root(
        excess, beta, lambda _, known: known, lambda linear, y: y / linear(jnp.ones_like(y))
    )
    return EntropySolution(beta, _beliefs(graph, energies, beta, at))
