"""The equations of consistency, D = 0, on a family of models, and Newton's method for them."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, ArrayLike

from jaxpot.equilibria import hessian
from jaxpot.equilibria.matrices import (
    LogBeliefs,
    Sparse,
    Vector,
    factorise,
    matrices_of,
    refuse_traced,
    state_of,
)
from jaxpot.inference.inputs import Energies, Evidence, Inputs, checked_inputs
from jaxpot.inference.readout import thermodynamics
from jaxpot.inference.scaling import ScaledEnergies, scale
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import Status, require_success
from jaxpot.inference.sweeps.tables import TableSweep
from jaxpot.regions.fields import Field, as_slots, mobius_structure, of_tables
from jaxpot.regions.graph import RegionGraph

Family = Sequence[ArrayLike] | Callable[[Array], Sequence[ArrayLike]]

TOLERANCE = 1e-12
# Added to the normal equations, which are singular at branch points and with forbidden entries.
RIDGE = 1e-12


class Member(NamedTuple):
    """One model of a family. `forcing` is the derivative of βh in the parameter."""

    energies: Energies
    beta: Array
    scaled: ScaledEnergies
    forcing: Vector


class System:
    """A family of models, in float64, which the caller has enabled.

    The unknowns z are the free entries of the flux, and then the parameter times `unit`, which
    makes its changes comparable with theirs. The other entries keep their values in `base`.
    """

    def __init__(
        self, graph: RegionGraph, family: Family, beta: ArrayLike, evidence: Evidence, start: float
    ) -> None:
        structure = mobius_structure(graph)
        self.graph, self.matrices = graph, matrices_of(graph.layout)
        given = family(jnp.asarray(start, float)) if callable(family) else family
        energies, beta, self.evidence = checked_inputs(structure, given, beta, evidence)
        refuse_traced((energies, beta, self.evidence))
        if callable(family):
            self._inputs = functools.partial(jax.jit(functools.partial(_varied, family)), beta)
        else:
            tables = [jnp.asarray(np.asarray(table, float)) for table in energies]
            zeros = [jnp.asarray(np.zeros(table.shape)) for table in tables]
            self._inputs = lambda beta: ((tables, beta), (zeros, np.float64(1)))
        self.member = functools.lru_cache(maxsize=4)(self._member)
        self.base = np.zeros(self.matrices.broadcast.shape[1])
        self.unit = float(np.linalg.norm(self.member(start).forcing)) or 1.0

    def based_on(self, flux: Vector) -> "System":
        system = copy.copy(self)
        system.base = flux
        return system

    def point(self, parameter: float) -> Vector:
        """The unknowns of the flux `base` at this parameter."""
        return parameter * self.unit * self.axis

    def flux(self, z: Vector) -> Vector:
        flux = self.base.copy()
        flux[self.matrices.free] += z[:-1]
        return flux

    def parameter(self, z: Vector) -> float:
        return float(z[-1] / self.unit)

    @property
    def axis(self) -> Vector:
        """The direction in which only the parameter changes."""
        return np.append(np.zeros(len(self.matrices.free)), 1.0)

    def newton(
        self, z: Vector, normal: Vector, iterations: int = 12, max_step: float = np.inf
    ) -> "SystemRoot | None":
        """A root in the plane through z with this normal, by steps of at most `max_step`."""
        solve, before = None, np.inf
        for _ in range(iterations):
            member = self.member(self.parameter(z))
            state = state_of(self.graph, member.scaled.potential, self.flux(z))
            error = np.abs(state.residual).max(initial=0)
            size = max(1.0, float(member.scaled.largest), np.abs(z[:-1]).max(initial=0))
            if error <= TOLERANCE * size:
                return SystemRoot(self, z, normal, state, member)
            if not error < (2 * before if max_step == np.inf else np.inf):
                return None
            if solve is None or error > before / 20:
                solve = Linearisation(self, state, member)
            step = solve.step(state.residual, normal)
            z, before = z + step / max(1.0, np.abs(step).max() / max_step), error
        return None

    def _member(self, parameter: float) -> Member:
        (energies, beta), changes = self._inputs(np.float64(parameter))
        scaled, forcing = _scale(self.graph, (energies, beta), changes, self.evidence)
        return require_success(Member(energies, beta, scaled, np.asarray(forcing)), scaled.status)


class Linearisation:
    """The normal equations of D at one point, factorised."""

    def __init__(self, system: System, state: LogBeliefs, member: Member) -> None:
        matrices = system.matrices
        forcing = scipy.sparse.csr_array((matrices.zeta @ member.forcing / system.unit)[:, None])
        self.variations: Sparse = scipy.sparse.hstack([matrices.directions, forcing], format="csr")
        self.jacobian = matrices.residual_change(state, self.variations)
        ridge = RIDGE * scipy.sparse.eye_array(self.variations.shape[1])
        self.solve = factorise(self.jacobian.T @ self.jacobian + ridge).solve

    def kernel(self, seed: Vector) -> Vector:
        """The unit vector nearest to `seed` along which D does not change."""
        vector = self.solve(seed)
        vector = self.solve(vector / np.linalg.norm(vector))
        return vector / np.linalg.norm(vector) * (1 if vector @ seed >= 0 else -1)

    def step(self, residual: Vector, normal: Vector) -> Vector:
        free, along = self.solve(np.stack([-self.jacobian.T @ residual, normal], axis=1)).T
        return free - along * (free @ normal) / (along @ normal)


class SystemRoot:
    """An equilibrium of a `System`, with what is computed about it on demand."""

    def __init__(
        self, system: System, z: Vector, heading: Vector, state: LogBeliefs, member: Member
    ) -> None:
        self.system, self.z, self.heading = system, z, heading
        self.state, self.member = state, member
        self.parameter = system.parameter(z)

    def facing(self, heading: Vector) -> "SystemRoot":
        """The same point, with its tangent on the side of `heading`."""
        return SystemRoot(self.system, self.z, heading, self.state, self.member)

    def linearise(self) -> Linearisation:
        return Linearisation(self.system, self.state, self.member)

    @functools.cached_property
    def tangent(self) -> Vector:
        return self.linearise().kernel(self.heading)

    @property
    def variation(self) -> Vector:
        """The change of the local energies V along the tangent."""
        matrices, forcing = self.system.matrices, self.member.forcing / self.system.unit
        return matrices.directions @ self.tangent[:-1] + matrices.zeta @ forcing * self.tangent[-1]

    @functools.cached_property
    def eigenpairs(self) -> hessian.Eigenpairs:
        return hessian.eigenpairs(self.system.matrices, self.state)

    @functools.cached_property
    def solution(self) -> Solution:
        """The `Solution`, with NumPy arrays, which keep their precision outside float64 mode."""
        system, (energies, beta, scaled, _) = self.system, self.member
        solution = _read(system.graph, energies, beta, scaled, system.flux(self.z))
        return jax.tree.map(np.asarray, solution)


def _varied(family: Callable, beta: Array, parameter: Array) -> tuple:
    def inputs(parameter: Array) -> tuple[Energies, Array]:
        return [jnp.asarray(table, float) for table in family(parameter)], beta.astype(float)

    return jax.jvp(inputs, (parameter,), (jnp.ones_like(parameter),))


@jax.jit
def _scale(
    graph: RegionGraph, inputs: tuple, changes: tuple, evidence: Array | None
) -> tuple[ScaledEnergies, Array]:
    def potential(energies: Energies, beta: Array) -> tuple[Array, ScaledEnergies]:
        scaled = scale(graph.operators, graph.terms, energies, beta, evidence)
        return of_tables(graph, scaled.potential).values, scaled._replace(factor_tables=[])

    _, forcing, scaled = jax.jvp(potential, inputs, changes, has_aux=True)
    return scaled, forcing


@jax.jit
def _read(
    graph: RegionGraph, energies: Energies, beta: Array, scaled: ScaledEnergies, flux: Array
) -> Solution:
    operators, slots = graph.operators, as_slots(graph, Field(flux, graph.layout, 1))
    sweep, status = TableSweep(operators), jnp.asarray(Status.CONVERGED)
    beliefs = sweep.beliefs(scaled.potential, slots)
    inputs, log_partition = Inputs(operators, graph.terms, energies, beta), beliefs.log_partition
    return Solution(
        **thermodynamics(
            inputs, log_partition - scaled.constant, beliefs.tables, beliefs.log_tables, status
        ),
        status=status,
        steps=jnp.int32(0),
        residual=sweep.residual(beliefs.log_below, beliefs.log_marginals),
        exact=False,
        flux=slots,
        potential=scaled.potential,
    )
