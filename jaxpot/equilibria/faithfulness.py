"""Definition 2: whether a flux stops on the consistent potentials, and only there."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpot.equilibria.matrices import in_float64
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.inference import fluxes
from jaxpot.inference.fluxes import FluxChoice
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import ConvergenceError
from jaxpot.regions.calculus import centred, delta
from jaxpot.regions.fields import Field, as_tables, of_slots, of_tables
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.nerve import nerve_of

MAX_ENTRIES = 2048
NEGLIGIBLE = 1e-8


class FluxCheck(NamedTuple):
    r"""What `check_flux` found, modulo constants.

    Attributes:
        consistent: $\delta\Phi = 0$ at the equilibrium and at random consistent potentials nearby.
        faithful: it is consistent, and $\delta\Phi$ grows to first order in every direction that
            leaves the consistent manifold, so that it has no other zeros nearby.
    """

    consistent: bool
    faithful: bool


def check_flux(graph: RegionGraph, solution: Solution, flux: FluxChoice) -> FluxCheck:
    """Test whether a flux is consistent, and faithful near an equilibrium of a small graph.

    `flux` is as in `diffuse`. A faithful flux need not be stable: see `stability`.

    >>> scopes, states, energies = jp.ising(jp.lattice((2, 2)), 0.4, 0.1)
    >>> graph = jp.RegionGraph(scopes, states)
    >>> jp.equilibria.check_flux(graph, jp.solve(graph, energies), "gbp")
    FluxCheck(consistent=True, faithful=True)
    """
    fluxes.check_choice(flux)
    if (size := nerve_of(graph.layout).size(0)) > MAX_ENTRIES:
        raise ValueError(
            f"this graph has {size} table entries, and the limit for the check is {MAX_ENTRIES};"
            " check the flux on a smaller graph of the same kind"
        )
    with jax.enable_x64(True):
        tables, moved = in_float64(graph, solution)
        start = np.asarray(_potential(graph, tables, moved))
        noise = np.random.default_rng(0).standard_normal((3, size))
        points = [_onto_manifold(graph, start + shift) for shift in (0, *0.1 * noise)]
        found = [_linearise(graph, flux, point) for point in points]
        needed = _rank(_linearise(graph, None, points[0])[1])
    slope = np.asarray(found[0][1])
    tolerance = NEGLIGIBLE * np.abs(slope).max()
    consistent = all(np.abs(np.asarray(value)).max() <= tolerance for value, _ in found)
    return FluxCheck(consistent, consistent and _rank(slope) == needed)


@jax.jit
def _potential(graph: RegionGraph, tables: tuple, moved: Array) -> Array:
    return (of_tables(graph, tables) + delta(graph, Field(moved, graph.layout, 1))).values


@eqx.filter_jit
def _linearise(graph: RegionGraph, flux: FluxChoice | None, at: Any) -> tuple[Array, Array]:
    """δΦ on the allowed entries modulo constants, and its Jacobian. With no flux, D instead."""
    allowed = Field((~is_forbidden(at)).astype(at.dtype), graph.layout)

    def velocity(values: Array) -> tuple[Array, Array]:
        tables = as_tables(graph, Field(values, graph.layout))
        zeros = graph.operators.zero_slots(at.dtype)
        field = of_slots(graph, fluxes.evaluate(graph, flux or "gbp", tables, zeros))
        result = (field if flux is None else centred(graph, delta(graph, field), allowed)).values
        return result, result

    slope, value = jax.jacfwd(velocity, has_aux=True)(at)
    return value, jnp.where(allowed.values > 0, slope, 0)


def _onto_manifold(graph: RegionGraph, point: np.ndarray) -> np.ndarray:
    """Levenberg-Marquardt on D = 0, which is regular even where the equilibrium is singular."""
    for _ in range(100):
        residual, slope = map(np.asarray, _linearise(graph, None, point))
        if np.abs(residual).max(initial=0) < 1e-11:
            return point
        damping = max(residual @ residual, 1e-12) * np.eye(len(point))
        point = point - np.linalg.solve(slope.T @ slope + damping, slope.T @ residual)
    raise ConvergenceError("no consistent potential was found near this solution")


def _rank(matrix: Array | np.ndarray) -> int:
    sizes = np.linalg.svd(matrix, compute_uv=False)
    return int((sizes > NEGLIGIBLE * sizes.max(initial=0)).sum())
