"""Flux functionals Φ: C₀ → C₁ on fields."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpot.checks import WrongType
from jaxpot.factors.forbidden import forbidden
from jaxpot.inference.sweeps import sweep
from jaxpot.inference.sweeps.tables import TableSweep
from jaxpot.regions.fields import Field, as_slots, as_tables, of_slots, of_tables
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Operators, Slots, Tables

FluxChoice = Literal["bethe-kikuchi", "gbp"] | Callable[[RegionGraph, Field], Field]

RULES: dict[str, sweep.FluxRule] = {
    "bethe-kikuchi": sweep.bethe_kikuchi_flux,
    "gbp": lambda _, log_residual: log_residual,
}


@jax.jit
def gbp_flux(graph: RegionGraph, potential: Field) -> Field:
    r"""The flux of generalised belief propagation, $D_{ab} = \ln p_b - \ln m_{ab}$.

    Here $p = \rho(\zeta v)$, and $m_{ab}$ is the marginal of $p_a$ on $b$. This is the paper's
    equation 8 without its constants, which change no belief but can grow exponentially.

    >>> eq, graph = jp.equilibria, jp.RegionGraph([[[0, 1]]], 2)
    >>> v = eq.Field.from_tables(graph, {(0, 1): -np.log([[1.0, 3.0], [1.0, 3.0]])})
    >>> print(np.exp(-eq.gbp_flux(graph, v)[(0, 1), 1]).round(2))  # m / p.
    [0.5 1.5]
    """
    return _named_flux(graph, "gbp", potential)


@jax.jit
def bethe_kikuchi_flux(graph: RegionGraph, potential: Field) -> Field:
    r"""The flux of `solve`: $\Phi_{ab} = c_a \sum_{e \subseteq b} \mu(b, e) D_{ae}$.

    >>> eq, graph = jp.equilibria, jp.RegionGraph([[[0, 1]]], 2)
    >>> v = eq.Field.from_tables(graph, {(0, 1): -np.log([[1.0, 3.0], [1.0, 3.0]])})
    >>> print(np.exp(-eq.bethe_kikuchi_flux(graph, v)[(0, 1), 1]).round(2))
    [0.5 1.5]
    """
    return _named_flux(graph, "bethe-kikuchi", potential)


def check_choice(flux: FluxChoice) -> None:
    if not (flux in RULES if isinstance(flux, str) else callable(flux)):
        raise ValueError(
            f"flux must be 'bethe-kikuchi', 'gbp' or a function (graph, potential), not {flux!r}"
        )


def evaluate(graph: RegionGraph, flux: FluxChoice, potential: Tables, moved: Slots) -> Slots:
    """Φ(potential + δ moved)."""
    operators = graph.operators
    if isinstance(flux, str):
        return RULES[flux](operators, TableSweep(operators).beliefs(potential, moved).log_residual)
    result = flux(graph, of_tables(graph, operators.add_boundary(potential, moved)))
    if not isinstance(result, Field) or result.degree != 1:
        raise WrongType(f"a flux must return a Field of degree 1, not {result!r}")
    return tuple(part.astype(potential[0].dtype) for part in as_slots(graph, result))


def primitive(operators: Operators, potential: Tables, moved: Slots) -> Slots:
    """A flux with the boundary `potential + δ moved` up to constants, if any flux has it.

    At infinite temperature, the linearised Bethe-Kikuchi diffusion cancels a boundary in one step.
    """

    def flux(potential: Tables, moved: Slots) -> Slots:
        state = TableSweep(operators).beliefs(potential, moved)
        return sweep.bethe_kikuchi_flux(operators, state.log_residual)

    change = potential, moved
    return tuple(-part for part in jax.jvp(flux, jax.tree.map(jnp.zeros_like, change), change)[1])


def finite(energy: Array) -> Array:
    """With the finite stand-in for +inf that the sweeps need."""
    return jnp.minimum(energy, forbidden(energy.dtype))


def _named_flux(graph: RegionGraph, name: FluxChoice, potential: Field) -> Field:
    tables = tuple(map(finite, as_tables(graph, potential)))
    zeros = graph.operators.zero_slots(tables[0].dtype)
    return of_slots(graph, evaluate(graph, name, tables, zeros))
