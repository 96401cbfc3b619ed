"""Linear response: covariances, as derivatives of the marginals."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from jaxpot._module import Module
from jaxpot.factors.kinds.factor import Factor
from jaxpot.factors.kinds.wrappers import Scaled
from jaxpot.inference.inputs import Energies, Evidence, GivenEnergies, checked_inputs, gathered
from jaxpot.inference.offsets import centred, centred_on_host, with_offset
from jaxpot.inference.pytrees import tree_sum
from jaxpot.inference.readout import NEARLY_ZERO
from jaxpot.inference.solution import Solution
from jaxpot.inference.solving import solve
from jaxpot.inference.structured_groups import (
    MOST_EXPANDED_FOR_BETA,
    has_structured,
    is_one,
    may_need_unit_beta,
)
from jaxpot.regions.graph import RegionGraph, checked_structure, with_more_scopes
from jaxpot.regions.structure import Structure


@final
class LinearResponse(Module):
    r"""The fluctuations around a solution. See `linear_response`.

    Each product with a vector costs one linear solve, and no matrix is formed.

    Attributes:
        solution: the solution itself.
        beta: its inverse temperature.
    """

    solution: Solution
    beta: Float[Array, ""]
    # βh for tables, and for structured factors β itself, or None if β cannot move.
    scaled_energies: list[Any]
    # The factor marginals, and for structured factors the mean energy of the group.
    means: list[Any]
    # From a change of `scaled_energies` to the changes of the marginals and the `means`.
    derivative: Callable[[Energies], tuple[Array, Energies]]
    structure: Structure = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"LinearResponse({self.solution!r})"

    def covariance_product(
        self, vector: Float[ArrayLike, "variable state"]
    ) -> Float[Array, "variable state"]:
        r"""$\mathrm{Cov}([x_i = s], \sum_j v_j(x_j))$ for every variable $i$ and state $s$."""
        marginals = gathered(self.solution.marginals)
        if np.shape(vector) != marginals.shape:
            raise ValueError(
                f"the vector has shape {np.shape(vector)}, but the marginals have {marginals.shape}"
            )
        vector = gathered(jnp.asarray(vector, marginals.dtype))
        change, in_factor = _as_factors(self.structure, -vector, self.scaled_energies)
        alone = marginals * (vector - jnp.sum(marginals * vector, axis=1, keepdims=True))
        return jnp.where(in_factor[:, None], self.derivative(change)[0], alone)

    def covariance(self, first: int, second: int) -> Float[Array, "first_state second_state"]:
        r"""$P(x_i = s, x_j = t) - P(x_i = s) P(x_j = t)$, for any two variables i and j."""
        variables, states = self.structure.variables, self.structure.states
        for variable in first, second:
            if not 0 <= variable < variables:
                raise ValueError(f"there is no variable {variable}; there are {variables}")
        each = np.arange(states[second])
        indicators = (
            jnp.zeros((len(each), *self.solution.marginals.shape)).at[each, second, each].set(1)
        )
        return jax.vmap(self.covariance_product)(indicators)[:, first, : states[first]].T

    def susceptibility(self, values: ArrayLike | Sequence[float] = (1.0, -1.0)) -> Float[Array, ""]:
        r"""$\beta \mathrm{Var}(M) / N$, where $M = \sum_i m(x_i)$ and there are N variables.

        `values` gives m for each state, or for each variable and state. The default is Ising spins.
        """
        shape = self.solution.marginals.shape
        if np.shape(values) not in (shape, shape[1:]):
            raise ValueError(
                f"values has shape {np.shape(values)}; give one per state, {shape[1:]}, or {shape}"
            )
        values = jnp.broadcast_to(jnp.asarray(values, self.beta.dtype), shape)
        return self.beta * jnp.sum(values * self.covariance_product(values)) / shape[0]

    def specific_heat(self) -> Float[Array, ""]:
        r"""$\beta^2 \mathrm{Var}(H) / N$, where H is the total energy and there are N variables."""

        def deviations(table: Array, marginal: Array) -> Array:
            if not table.ndim:
                return table
            table = jnp.where(marginal > 0, table, 0)
            return table - jnp.sum(marginal * table, tuple(range(1, table.ndim)), keepdims=True)

        if any(group is None for group in self.scaled_energies):
            raise ValueError(
                "the specific heat needs beta to move, but a NoisyOr that is too large to expand"
                " has messages only at beta=1.0"
            )
        change = list(map(deviations, self.scaled_energies, self.means))
        slopes = map(jnp.multiply, self.derivative(change)[1], change)
        return -sum(map(jnp.sum, slopes), jnp.zeros_like(self.beta)) / self.structure.variables


def linear_response(
    graph: RegionGraph,
    energies: GivenEnergies,
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
    *,
    method: Callable[..., Solution] = solve,
    **options: Any,
) -> LinearResponse:
    """Solve a model, and return its covariances, susceptibility and specific heat on demand.

    `method` is `jp.solve` or `jp.exact`, and gets the `options`. The covariances are exact
    wherever the marginals are.

    >>> scopes, states, energies = jp.ising(jp.lattice((3,)), 0.5)
    >>> response = jp.linear_response(jp.RegionGraph(scopes, states), energies)
    >>> print(f"{4 * response.covariance(0, 2)[0, 0]:.4f} {np.tanh(0.5) ** 2:.4f}")
    0.2136 0.2136
    """
    groups = len(checked_structure(graph).scopes)
    energies, host_offset = centred_on_host(energies)
    energies, beta, _ = checked_inputs(
        graph.structure, energies, beta, evidence, keeps_structured=True
    )
    if has_structured(energies):
        graph, energies = _with_a_table_on_every_variable(graph, energies, beta.dtype)
    given, (energies, offset) = energies, centred(energies, beta)

    def scaled_group(group: Any, original: Any, shape: tuple[int, ...]) -> Any:
        if not isinstance(group, Factor):
            return jnp.where(
                jnp.isposinf(group), group, beta * jnp.where(jnp.isposinf(group), 0, group)
            )
        is_large = math.prod(shape) > MOST_EXPANDED_FOR_BETA
        if is_large and is_one(beta) and may_need_unit_beta(original):
            return None
        return beta + jnp.where(beta == 0, NEARLY_ZERO, 0).astype(beta.dtype)

    def marginals(scaled: list[Any]) -> tuple[tuple[Array, list[Any]], tuple[Solution, list[Any]]]:
        model = [
            group if x is None else Scaled(group, x) if isinstance(group, Factor) else x
            for group, x in zip(given, scaled, strict=True)
        ]
        found = method(graph, model, evidence=evidence, **options)
        means = [
            None if x is None else mean.scale if isinstance(mean, Scaled) else mean
            for mean, x in zip(found.factor_marginals, scaled, strict=True)
        ]
        moving = gathered((found.marginals, means))
        return moving, (found, moving[1])

    # In βh, and not in h, the response is still there at β = 0.
    scaled = list(map(scaled_group, energies, given, graph.structure.table_shapes))
    _, derivative, (found, means) = jax.linearize(marginals, scaled, has_aux=True)
    solution = _at_beta(found, energies, scaled, beta)
    solution = dataclasses.replace(solution, factor_marginals=solution.factor_marginals[:groups])
    solution = with_offset(solution, offset + host_offset, beta)
    return LinearResponse(solution, beta, scaled, means, derivative, graph.structure)


def _at_beta(found: Solution, energies: Sequence[Any], scaled: list[Any], beta: Array) -> Solution:
    """From the solution for the `scaled` energies at β = 1."""
    if any(group is None for group in scaled):
        energy = found.energy
    else:
        energy = tree_sum(
            mean.scale
            if isinstance(mean, Scaled)
            else mean * jnp.where(jnp.isposinf(table), 0, table)
            for mean, table in zip(found.factor_marginals, energies, strict=True)
        ).astype(beta.dtype)

    def unscaled(mean: Any, scale: Array) -> Any:
        if not isinstance(mean, Scaled):
            return mean
        return jax.tree.map(lambda x: x / scale if eqx.is_inexact_array(x) else x, mean.factor)

    return dataclasses.replace(
        found,
        energy=energy,
        free_energy=-found.log_partition / beta,
        factor_marginals=list(map(unscaled, found.factor_marginals, scaled)),
    )


def _with_a_table_on_every_variable(
    graph: RegionGraph, energies: list[Any], dtype: DTypeLike
) -> tuple[RegionGraph, list[Any]]:
    """A field on a variable is a change of some table, so one with none gets a table of zeros."""
    structure, is_bare = graph.structure, np.ones(graph.structure.variables, bool)
    for scopes, group in zip(structure.scopes, energies, strict=True):
        is_bare[scopes] &= isinstance(group, Factor)
    counts = np.unique(structure.states[is_bare]).tolist()
    bare = [np.flatnonzero(is_bare & (structure.states == count))[:, None] for count in counts]
    zeros = [jnp.zeros((len(each), count), dtype) for each, count in zip(bare, counts, strict=True)]
    return (with_more_scopes(graph, bare) if bare else graph), [*energies, *zeros]


def _as_factors(
    structure: Structure, vector: Array, like: list[Any]
) -> tuple[Energies, np.ndarray]:
    """Each variable's row, added to one factor that reads it; and which variables have a factor."""
    tables, placed = [], np.zeros(structure.variables, bool)
    for scopes, template in zip(structure.scopes, like, strict=True):
        table: Any = jax.tree.map(jnp.zeros_like, template)
        for axis, variables in enumerate(scopes.T if np.ndim(template) else (), start=1):
            new, factors = np.unique(variables, return_index=True)
            new, factors = new[~placed[new]], factors[~placed[new]]
            placed[new] = True
            if len(new):
                others = [other for other in range(1, table.ndim) if other != axis]
                table = table.at[factors].add(
                    jnp.expand_dims(vector[new, : table.shape[axis]], others)
                )
        tables.append(table)
    return tables, placed
