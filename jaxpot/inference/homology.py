"""A model's potential h as a field, and its class [h] = h + δC₁."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from jaxpot._errors import require
from jaxpot.checks import WrongType
from jaxpot.inference.fluxes import primitive
from jaxpot.inference.inputs import Energies, checked_inputs
from jaxpot.inference.search.starts import warm_start
from jaxpot.inference.solution import Solution
from jaxpot.regions.calculus import centred, delta, table_sums
from jaxpot.regions.fields import Field, as_tables, of_slots, of_tables
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.nerve import nerve_of


def potential(graph: RegionGraph, energies: Sequence[ArrayLike], beta: ArrayLike = 1.0) -> Field:
    r"""The potential $\beta h$, with each factor in the smallest region that holds it.

    A forbidden entry stays `inf` whatever `beta` is, and a constant factor joins the first region.

    >>> scopes, states, energies = jp.ising([[0, 1]], 1.0, 0.5)
    >>> print(jp.equilibria.potential(jp.RegionGraph(scopes, states), energies)[0])
    [-0.5  0.5]
    """
    energies, beta, _ = checked_inputs(checked_structure(graph), energies, beta, None)
    return _potential(graph, energies, beta)


@jax.jit
def _potential(graph: RegionGraph, energies: Energies, beta: Array) -> Field:
    terms = graph.terms.arrange(energies)
    terms.append(jnp.zeros(graph.terms.shapes[-1], beta.dtype))
    h = of_tables(graph, graph.terms.add_to(graph.operators.zero_tables(beta.dtype), terms))
    if constants := [table.sum() for table in energies if table.ndim == 1]:
        first = graph.layout.joined_places(np.zeros(1, int), np.arange(graph.poset.entries[0]))
        h = h.map(lambda values: values.at[first].add(sum(constants)))
    dead = jnp.isposinf(h.values)
    return h.map(lambda values: jnp.where(dead, jnp.inf, beta * jnp.where(dead, 0, values)))


def accumulated_flux(graph: RegionGraph, solution: Solution) -> Field:
    r"""The flux $\varphi$ of a solution, whose beliefs are $\rho(\zeta(\beta h + \delta\varphi))$.

    The constant in each of its tables is arbitrary, and changes no belief. From `diffuse` it is
    differentiable. From `solve` it is a constant, since an equilibrium does not fix its flux:
    differentiate `solve_free_energy` instead.

    >>> graph, table = jp.RegionGraph([[[0, 1]]], 2), np.array([[[0.0, 2.0], [0.0, 2.0]]])
    >>> flux = jp.equilibria.accumulated_flux(graph, jp.diffuse(graph, [table], 1))
    >>> print(np.diff(flux[(0, 1), 1]).round(2))  # Half of the way.
    [1.]
    """
    checked_structure(graph)
    warm = warm_start(graph.operators, solution)
    if warm is None:
        raise WrongType("expected a solution from jp.solve or jp.diffuse")
    return of_slots(graph, warm[0])


def homologous(
    graph: RegionGraph, first: Field, second: Field, tol: ArrayLike | None = None
) -> Bool[Array, ""]:
    r"""Whether two finite potentials differ by a boundary $\delta\varphi$.

    On regions closed under intersection, that is when their total energies agree on each connected
    component. The test is local, so it suits graphs of any size. `tol` is relative to the largest
    entry, and is by default 1000 times the rounding error.

    >>> eq, graph = jp.equilibria, jp.RegionGraph([jp.lattice((3, 3))], 2)
    >>> h, flux = (eq.Field.normal(graph, jax.random.key(0), degree) for degree in (0, 1))
    >>> print(eq.homologous(graph, h, h + eq.delta(graph, flux)), eq.homologous(graph, h, h + 1))
    True False
    """
    _, up_to_constants, constants_cancel, finite = _compare(graph, first, second, tol)
    error = ValueError("homology is defined for finite potentials, but an entry is inf or NaN")
    return require(up_to_constants & constants_cancel, finite, error, throw=True)


def connecting_flux(graph: RegionGraph, first: Field, second: Field) -> Field:
    """A flux whose boundary is `second - first`, up to constants."""
    flux, up_to_constants, _, _ = _compare(graph, first, second, None)
    error = ValueError(
        "the starting potential is not homologous to beta * h, so it belongs to another model."
        " With forbidden entries, start from a flux: a Field of degree 1"
    )
    return require(flux, up_to_constants, error)


@jax.jit
def _compare(
    graph: RegionGraph, first: Field, second: Field, tol: Array | None
) -> tuple[Field, Array, Array, Array]:
    tables = tuple(map(jnp.subtract, as_tables(graph, second), as_tables(graph, first)))
    gap, dtype = of_tables(graph, tables), tables[0].dtype
    flux = of_slots(graph, primitive(graph.operators, tables, graph.operators.zero_slots(dtype)))
    eps = max(jnp.finfo(jnp.result_type(field.values, 1.0)).eps for field in (first, second))
    size = jnp.maximum(jnp.abs(first.values).max(), jnp.abs(second.values).max())
    allowed = (1000 * eps if tol is None else tol) * size
    left = centred(graph, gap - delta(graph, flux))
    # A boundary has the mean 0 under uniform beliefs, on each component.
    means = gap / table_sums(graph, gap.map(jnp.ones_like))
    components, owners = graph.poset.components, nerve_of(graph.layout).owners(0)
    regions = np.bincount(components)
    totals = jax.ops.segment_sum(means.values, components[owners], len(regions))
    cancel = jnp.all(jnp.abs(totals) <= allowed * np.sqrt(regions))
    finite = jnp.isfinite(gap.values).all()
    return flux, finite & jnp.all(jnp.abs(left.values) <= allowed), cancel, finite
