"""The update linearised at an equilibrium, on the image of δ: its stability and determinant."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Complex

from jaxpot.equilibria.matrices import converged_start
from jaxpot.equilibria.message_matrix import MessageMatrix, message_matrix
from jaxpot.equilibria.rightmost import NOT_FINITE, SensitiveEigenvalueError, rightmost
from jaxpot.equilibria.sparse_spectrum import all_eigenvalues, rightmost_eigenvalue
from jaxpot.factors.forbidden import forbidden, is_forbidden
from jaxpot.inference import fluxes
from jaxpot.inference.fluxes import FluxChoice
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import ConvergenceError
from jaxpot.inference.sweeps.fastest import fastest_sweep
from jaxpot.regions.blocks import Block
from jaxpot.regions.calculus import centred, d, delta, table_sums
from jaxpot.regions.clusters import neighbours
from jaxpot.regions.fields import Field, as_slots, of_slots, of_tables, split
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.layout import Layout
from jaxpot.regions.nerve import nerve_of
from jaxpot.regions.operators import Slots, Tables, join

# Up to this many entries of a flux, `stability` takes all the eigenvalues.
DENSE_ENTRIES = 128
MAX_DENSE_ENTRIES = 4096
# Up to this many, the sparse matrix is built whatever the graph is like.
SPARSE_ENTRIES = 1024
# An eigenvalue this near 0 may be that of a coordinate that hard constraints repeat.
REPEATED = 1e-4
# An eigenvalue that rounding moves by more than this is not returned.
SENSITIVE = 3e-3
# Along a longer chain, a false eigenvalue is too near the chain's own gain to be recognised.
LONGEST_CHAIN = 1000


class Stability(NamedTuple):
    r"""The eigenvalue $\lambda$ of the linearised update that has the largest real part.

    A small homologous disturbance grows like $e^{\lambda t}$, where $t$ sums the step sizes.

    >>> found = jp.equilibria.Stability(-0.5 + 1j)
    >>> found.growth, found.stable
    (-0.5, True)
    """

    eigenvalue: complex

    @property
    def growth(self) -> float:
        """The eigenvalue's real part; -inf if the graph has no flux that could disturb it."""
        return self.eigenvalue.real

    @property
    def stable(self) -> bool:
        """Whether every small disturbance dies away, under a step that is small enough."""
        return self.growth < 0


def stability(
    graph: RegionGraph,
    solution: Solution,
    flux: FluxChoice = "bethe-kikuchi",
    tol: float | None = None,
) -> Stability:
    r"""The stability of an equilibrium under $\dot v = \delta\Phi(v)$, modulo constants.

    On a large graph that is far from a tree, this is ARPACK on linearised sweeps, with no matrix.
    Where rounding would hide the eigenvalue, as for a function `flux` on a long chain, it fails.

    Args:
        graph: the regions.
        solution: a converged solution, or an `Equilibrium`.
        flux: as in `diffuse`.
        tol: the residual of the eigenvector, relative to the eigenvalue or to 0.1 if that is
            larger. By default 1e-3 in float32 and 1e-8 in float64.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3), periodic=True), 0.5)
    >>> graph = jp.RegionGraph(scopes, states)
    >>> saddle = jp.equilibria.stability(graph, jp.solve(graph, energies, perturb=0))
    >>> print(saddle.stable, f"{saddle.growth:.4f} {3 * np.tanh(0.5) - 1:.4f}")
    False 0.3864 0.3864
    """
    if tol is not None and not tol > 0:
        raise ValueError(f"tol must be above 0, not {tol!r}")
    tol = tol or (1e-8 if converged_start(graph, solution)[1][0].dtype == np.float64 else 1e-3)
    value = _rightmost_of_matrix(_matrix_if_needed(graph, solution, flux), tol)
    if value is not None:
        return Stability(value)
    if callable(flux) and _has_long_chains(graph.layout):
        raise SensitiveEigenvalueError
    try:
        return Stability(_rightmost_of_sweeps(_LinearisedSweeps(graph, solution, flux), tol))
    except SensitiveEigenvalueError:
        sparse = message_matrix(graph, solution, flux) if isinstance(flux, str) else None
        if (value := _rightmost_of_matrix(sparse, tol)) is None:
            raise
        return Stability(value)


def eigenvalues(
    graph: RegionGraph, solution: Solution, flux: FluxChoice = "bethe-kikuchi"
) -> Complex[np.ndarray, " mode"]:
    r"""Every eigenvalue of the linearised update on a small graph, by falling real part.

    `diffuse` converges nearby if $|1 + s \lambda| < 1$ for all of them, where $s$ is its step.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3), periodic=True), 0.5)
    >>> graph = jp.RegionGraph(scopes, states)
    >>> rates = jp.equilibria.eigenvalues(graph, jp.solve(graph, energies, perturb=0))
    >>> print(rates.shape, f"{rates[0].real:.4f}")
    (36,) 0.3864
    """
    sparse = _matrix_if_needed(graph, solution, flux)
    if sparse and sparse.matrix.shape[0] <= MAX_DENSE_ENTRIES:
        values = all_eigenvalues(sparse.matrix) - 1
        if not (sparse.may_repeat and (np.abs(values) < REPEATED).any()):
            return np.sort_complex(values)[::-1]
    sweeps = _LinearisedSweeps(graph, solution, flux)
    return np.sort_complex(_all(sweeps, _dense(sweeps)))[::-1]


def determinant(
    graph: RegionGraph, solution: Solution, flux: FluxChoice = "bethe-kikuchi"
) -> float:
    r"""$\prod (-\lambda)$ over the `eigenvalues`, which is 0 exactly at a singular point.

    With the default flux it is 1 at infinite temperature, and on a tree.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3), periodic=True), 0.5)
    >>> graph = jp.RegionGraph(scopes, states)
    >>> jp.equilibria.determinant(graph, jp.solve(graph, energies, perturb=0)) < 0  # A saddle.
    True
    """
    return float(np.prod(-eigenvalues(graph, solution, flux)).real)


def _rightmost_of_matrix(sparse: MessageMatrix | None, tol: float) -> complex | None:
    if sparse is None:
        return None
    value = rightmost_eigenvalue(sparse.matrix, tol) - 1
    return None if sparse.may_repeat and abs(value) < REPEATED else value


def _rightmost_of_sweeps(sweeps: "_LinearisedSweeps", tol: float) -> complex:
    random = np.random.default_rng(0)
    if sweeps.size > DENSE_ENTRIES:
        noise = random.standard_normal(sweeps.size, sweeps.dtype)
        value = rightmost(sweeps, noise, tol, is_rounded=True)
        return complex(-1) if sweeps.tree_modes and value.real < -1 else value
    matrix = _dense(sweeps)
    rounding = 8 * np.finfo(sweeps.dtype).eps * random.standard_normal(matrix.shape)
    value, moved = (
        np.sort_complex(np.append(_all(sweeps, each), -np.inf))[-1]
        for each in (matrix, matrix + rounding)
    )
    if not np.isclose(moved.real, value.real, rtol=0, atol=max(tol, SENSITIVE)):
        raise SensitiveEigenvalueError
    return complex(value)


def _matrix_if_needed(
    graph: RegionGraph, solution: Solution, flux: FluxChoice
) -> MessageMatrix | None:
    """The sparse matrix, for a named flux on a model that is small or has few short loops."""
    fluxes.check_choice(flux)
    at, potential = converged_start(graph, solution)
    if not isinstance(flux, str):
        return None
    if sum(part.size for part in at) > SPARSE_ENTRIES and not _has_thin_parts(graph.layout):
        # Couplings that are all but absent leave a thinner graph. A square lattice has 2 a site.
        tables = [np.asarray(table) for table in potential[graph.operators.first_outer :]]
        sizes = [table[table < forbidden(table.dtype) / 2] for table in tables]
        weak = 0.01 * max((size.max(initial=0) for size in sizes), default=0)
        strong = sum(map(_count_above, graph.operators.outer, tables, [weak] * len(tables)))
        if weak == 0 or strong > 1.5 * graph.structure.variables:
            return None
    return message_matrix(graph, solution, flux)


@jax.jit
def _count_above(block: Block, tables: Array, least: Array) -> Array:
    return jnp.sum(block.total(tables, "max") > least)


@functools.lru_cache(maxsize=8)
def _has_thin_parts(layout: Layout) -> bool:
    """Whether it is longer, or has more variables in chains, than a square lattice of its size."""
    structure = layout.poset.structure
    in_chains = (np.diff(neighbours(structure).indptr) <= 2).sum()
    return bool(in_chains > 4 or layout.poset.diameter_bound**2 > 20 * structure.variables)


def _has_long_chains(layout: Layout) -> bool:
    return layout.poset.diameter_bound > LONGEST_CHAIN and _has_thin_parts(layout)


def _without_trees(
    graph: RegionGraph, allowed: Field | None, in_odds: bool
) -> tuple[np.ndarray | None, int]:
    """A mask that removes the fluxes on trees from a graph of two levels, and their dimension.

    Under a named flux their eigenvalues are -1, but in long Jordan blocks, which rounding would
    break up. What flows out along a tree never returns, so the other eigenvalues stay as they are.
    """
    nerve = nerve_of(graph.layout)
    outer, inner = nerve.chains(1).T
    if np.isin(inner, outer, kind="table").any():
        return None, 0
    entries = graph.poset.entries
    if allowed is not None:
        entries = np.bincount(nerve.owners(0), np.asarray(allowed.values)).astype(int)
    freedom = entries[inner] - 1
    # A region with one allowed entry, such as an observed variable, cuts the loops through it.
    ends = np.stack([outer, inner])[:, freedom > 0]
    degree = np.bincount(ends.ravel(), minlength=len(graph.poset))
    # Once a region has one neighbour left, this sum names it.
    neighbour = np.bincount(ends.ravel(), ends[::-1].ravel(), len(degree)).astype(int)
    leaves = np.flatnonzero(degree == 1).tolist()
    if not leaves:
        return None, 0
    while leaves:
        if degree[leaf := leaves.pop()] == 1:
            degree[leaf], parent = 0, neighbour[leaf]
            degree[parent] -= 1
            neighbour[parent] -= leaf
            leaves.append(parent)
    kept = (degree[outer] > 0) & (degree[inner] > 0)
    mask = Field(jnp.asarray(kept[nerve.owners(1)]), graph.layout, 1)
    return np.asarray(_joined_slots(in_odds, graph, mask)) > 0, int(freedom[~kept].sum())


@functools.partial(jax.jit, static_argnums=0)
def _joined_slots(in_odds: bool, graph: RegionGraph, mask: Field) -> Array:
    return join([part[::2] if in_odds else part for part in as_slots(graph, mask)])


class _LinearisedSweeps:
    """φ ↦ P (1 + s J)ⁿ φ, where J is the derivative of Φ in φ.

    The fluxes that change no belief have the eigenvalue 0 in J, which would hide the stable ones.
    P is a projection with those as its kernel, and `tree_modes` others whose eigenvalue is -1.
    """

    def __init__(self, graph: RegionGraph, solution: Solution, flux: FluxChoice) -> None:
        fluxes.check_choice(flux)
        at, potential = converged_start(graph, solution)
        self.dtype = np.dtype(potential[0].dtype)
        masked = any(np.asarray(table).max() > forbidden(self.dtype) / 2 for table in potential)
        arrays, rule = eqx.partition(flux, eqx.is_array)
        named = isinstance(flux, str)
        # Where nothing is forbidden, every change of the log-odds moves some belief, and P is 1.
        in_odds = named and not masked and graph.operators.odds is not None
        self.size = sum(part.size for part in at) // (2 if in_odds else 1)
        with jax.enable_x64(self.dtype == np.float64):
            derivative, allowed = _linearise(rule, in_odds, graph, arrays, potential, at)
            mask = allowed if masked else None
            project = None if in_odds else _projection(graph, mask, potential, at)
        operators = (graph.operators.odds if in_odds else None) or graph.operators
        shapes = tuple(block.source.shape for block in operators.outer)
        self.run = functools.partial(_sweep, shapes, derivative, project)
        self.kept, self.tree_modes = _without_trees(graph, mask, in_odds) if named else (None, 0)

    def __call__(self, vector: np.ndarray, step: float, count: int) -> np.ndarray:
        vector = self._cut(vector.astype(self.dtype, copy=False))
        with jax.enable_x64(self.dtype == np.float64):
            return self._cut(np.asarray(self.run(vector, step, count)))

    def _cut(self, vector: np.ndarray) -> np.ndarray:
        return vector if self.kept is None else vector * self.kept


@functools.partial(jax.jit, static_argnums=(0, 1))
def _linearise(
    rule: FluxChoice, in_odds: bool, graph: RegionGraph, arrays: Any, potential: Tables, at: Slots
) -> tuple[Callable[[Slots], Slots], Field]:
    allowed = of_tables(graph, potential).map(lambda h: (~is_forbidden(h)).astype(h.dtype))
    if in_odds:
        sweep = fastest_sweep(graph.operators)
        return jax.linearize(
            lambda flux: sweep.beliefs(potential, flux).log_residual, sweep.encode(at)
        )[1], allowed
    flux = functools.partial(fluxes.evaluate, graph, eqx.combine(arrays, rule), potential)
    return jax.linearize(flux, at)[1], allowed


def _projection(
    graph: RegionGraph, allowed: Field | None, potential: Tables, at: Slots
) -> Callable[[Slots], Slots]:
    """P, which needs the mask of the `allowed` entries if any is forbidden."""
    if allowed is not None:
        return Partial(_least_slots, graph, allowed)
    # At infinite temperature, one step of the Bethe-Kikuchi diffusion cancels a boundary.
    zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), (potential, at))
    return Partial(_negated, _linearise("bethe-kikuchi", False, graph, None, *zeros)[0])


def _negated(function: Callable[[Slots], Slots], flux: Slots) -> Slots:
    return tuple(-part for part in function(flux))


@functools.partial(jax.jit, static_argnums=0)
def _sweep(
    shapes: tuple[tuple[int, ...], ...],
    derivative: Callable[[Slots], Slots],
    project: Callable[[Slots], Slots] | None,
    vector: Array,
    step: Array,
    count: Array,
) -> Array:
    def advance(_: Array, change: Slots) -> Slots:
        return tuple(old + step * new for old, new in zip(change, derivative(change), strict=True))

    change = lax.fori_loop(0, count, advance, split(vector, list(shapes)))
    return join(change if project is None else project(change))


def _least_slots(graph: RegionGraph, allowed: Field, flux: Slots) -> Slots:
    return as_slots(graph, _least_flux(graph, allowed, of_slots(graph, flux)))


def _least_flux(graph: RegionGraph, allowed: Field, flux: Field) -> Field:
    """The flux of least norm that changes the allowed entries as `flux` does, up to constants."""
    # Means, not sums, so that large tables do not spoil the conditioning.
    sizes = table_sums(graph, allowed)

    def normal(flux: Field) -> Field:
        return d(graph, centred(graph, delta(graph, flux), allowed) / sizes)

    # The system is singular, so asked for more than rounding allows, the iteration would blow up.
    wanted, eps = normal(flux), float(jnp.finfo(flux.values.dtype).eps)
    tolerance = eps**0.75 * jnp.linalg.norm(wanted.values) + 8 * eps * jnp.linalg.norm(flux.values)
    least = jax.scipy.sparse.linalg.cg(normal, wanted, tol=0, atol=tolerance, maxiter=1000)[0]
    error = jnp.linalg.norm((normal(least) - wanted).values)
    return least * jnp.where(error <= 10 * tolerance, 1, jnp.nan)


def _all(sweeps: _LinearisedSweeps, matrix: np.ndarray) -> np.ndarray:
    return np.append(np.linalg.eigvals(matrix), np.zeros(sweeps.tree_modes, complex)) - 1


def _dense(sweeps: _LinearisedSweeps) -> np.ndarray:
    """1 + J, on the image of P."""
    if sweeps.size > MAX_DENSE_ENTRIES:
        raise ValueError(
            f"a flux on this graph has {sweeps.size} entries, and the limit for a dense matrix is"
            f" {MAX_DENSE_ENTRIES}; `stability` needs no matrix"
        )
    if sweeps.size == 0:
        return np.zeros((0, 0))
    projection, stepped = (
        np.array([sweeps(column, 1.0, count) for column in np.eye(sweeps.size)], float).T
        for count in (0, 1)
    )
    if not np.isfinite(stepped).all():
        raise ConvergenceError(NOT_FINITE)
    # The singular values of a projection are 0, or at least 1.
    vectors, sizes, _ = np.linalg.svd(projection)
    basis = vectors[:, sizes > 0.5]
    return basis.T @ stepped @ basis
