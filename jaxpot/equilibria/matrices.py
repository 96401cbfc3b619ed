"""The operators of a graph as sparse matrices, and the beliefs at which they are linearised."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jaxtyping import Array, Bool, Float

from jaxpot._errors import is_traced
from jaxpot.checks import WrongType
from jaxpot.factors.forbidden import forbidden
from jaxpot.inference.search.starts import warm_start
from jaxpot.inference.solution import Solution
from jaxpot.inference.sweeps.tables import TableSweep
from jaxpot.regions.fields import Field, as_slots, mobius_structure, of_slots, of_tables
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.layout import Layout
from jaxpot.regions.nerve import nerve_of
from jaxpot.regions.operators import Slots, Tables

Vector = Float[np.ndarray, " entry"]
# SciPy's annotations do not fit its sparse arrays, or the calls that its solvers document.
Sparse = Any
sparse_linalg: Any = scipy.sparse.linalg

MAX_NONZEROS = 2**25


class LogBeliefs(NamedTuple):
    """The beliefs at one flux, as the entries of fields.

    Attributes:
        log_beliefs: ln p, of degree 0.
        log_marginals: of degree 1: for a ⊃ b, ln of the marginal of p_a on b.
        residual: D, of degree 1: by how much the two differ on b.
    """

    log_beliefs: Vector
    log_marginals: Vector
    residual: Vector

    @property
    def allowed(self) -> Bool[np.ndarray, " entry"]:
        return self.log_beliefs > -forbidden(np.float64) / 2


@jax.jit
def _state(graph: RegionGraph, potential: Tables, flux: Array) -> tuple[Array, ...]:
    state = TableSweep(graph.operators).beliefs(
        potential, as_slots(graph, Field(flux, graph.layout, 1))
    )
    slots = (of_slots(graph, part).values for part in (state.log_marginals, state.log_residual))
    return of_tables(graph, state.log_tables).values, *slots


def state_of(graph: RegionGraph, potential: Tables, flux: Vector | Array) -> LogBeliefs:
    """The beliefs of potential + δ flux. The caller has enabled float64."""
    return LogBeliefs(*map(np.asarray, _state(graph, potential, flux)))


def converged_start(graph: RegionGraph, solution: Solution) -> tuple[Slots, Tables]:
    """The flux and potential of one converged solution on this graph."""
    mobius_structure(graph)
    solution = getattr(solution, "solution", solution)
    if not isinstance(solution, Solution) or solution.flux is None:
        raise WrongType("expected a solution from jp.solve or jp.diffuse, or an Equilibrium")
    warm = warm_start(graph.operators, solution)
    refuse_traced(solution)
    if warm is None or not solution.converged:
        raise ValueError("this solution has not converged, so it is no equilibrium")
    return warm.flux, warm.potential


def in_float64(graph: RegionGraph, solution: Solution) -> tuple[Tables, Vector]:
    """The potential and the flux of a converged solution. The caller has enabled float64."""
    flux, potential = converged_start(graph, solution)
    tables = tuple(
        np.where(table > forbidden(table.dtype) / 2, forbidden(np.float64), table.astype(float))
        for table in map(np.asarray, potential)
    )
    return tables, np.asarray(of_slots(graph, flux).values, float)  # pyright: ignore


def refuse_traced(tree: object) -> None:
    if is_traced(tree):
        raise ValueError(
            "this function runs on the host with SciPy, so it needs concrete values:"
            " call it outside jax.jit and jax.vmap"
        )


class Matrices:
    """Sparse forms of the complex in low degree, for the work that factorises them.

    Attributes:
        free: the entries of a flux that serve as coordinates.
        directions: ζδ on those entries. Its columns span the homologous changes of the local
            energies V.
        sums: the sum of each region's table.
    """

    def __init__(self, layout: Layout) -> None:
        nerve, poset = nerve_of(layout), layout.poset
        outer, inner, _ = poset.pairs
        if (needed := (poset.entries[outer] ** 2 / poset.entries[inner]).sum()) > MAX_NONZEROS:
            raise ValueError(
                f"the Hessian of this graph would have {needed:.0f} entries; the limit is"
                f" {MAX_NONZEROS}. `stability` needs no matrix"
            )
        self.inflow, self.broadcast = nerve.face(1, 0), nerve.face(1, 1)
        self.links = self.broadcast.tocoo()
        self.free = nerve.free_slots
        boundary = nerve.boundary(1)[:, self.free]
        self.zeta = scipy.sparse.eye_array(nerve.size(0)) + self.broadcast @ self.inflow.T
        self.directions = self.zeta @ boundary
        self.region = nerve.owners(0)
        self.counting = poset.counting[self.region]
        places = self.region, np.arange(len(self.region))
        self.sums = scipy.sparse.csr_array((np.ones(len(self.region)), places))
        self.is_leaf = np.bincount(outer, minlength=len(poset)) == 0
        self.outer = nerve.chains(1)[nerve.owners(1), 0]
        self.inner = nerve.chains(1)[nerve.owners(1), 1]

    def conditionals(self, state: LogBeliefs, power: float = 1.0) -> Sparse:
        """(p_a / m_ab) ** power, with a row for each entry of each pair a ⊃ b."""
        entries, slots = self.links.coords
        logs = state.log_beliefs[entries] - state.log_marginals[slots]
        weights = np.exp(power * np.where(state.allowed[entries], logs, -np.inf))
        return scipy.sparse.csr_array((weights, (slots, entries)), shape=self.broadcast.T.shape)

    def residual_change(self, state: LogBeliefs, variations: Sparse) -> Sparse:
        """The derivative of D along each column of changes in V."""
        means = self.sums @ (diagonal(np.exp(state.log_beliefs)) @ variations)
        change = (self.conditionals(state) - self.inflow.T) @ variations
        allowed = self.inflow.T @ state.allowed.astype(float)
        return diagonal(allowed) @ (change + means[self.inner] - means[self.outer])

    def belief_change(self, state: LogBeliefs, variation: Vector) -> Vector:
        """The derivative of p along a change in V."""
        p = np.exp(state.log_beliefs)
        return p * ((self.sums @ (p * variation))[self.region] - variation)


matrices_of = functools.lru_cache(maxsize=4)(Matrices)


def diagonal(entries: np.ndarray) -> Sparse:
    return scipy.sparse.diags_array(entries, format="csr")


def factorise(symmetric: Sparse) -> Any:
    """An LU factorisation with pivots on the diagonal, so that it is LDLᵀ and gives the inertia."""
    return sparse_linalg.splu(
        symmetric.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
    )
