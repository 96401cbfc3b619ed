"""Examples of different sizes on one graph, whose spare variables are padding."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxpot._errors import is_traced
from jaxpot.factors.kinds.factor import Factor
from jaxpot.factors.kinds.wrappers import Masked
from jaxpot.inference.inputs import Energies, Evidence, GivenEnergies, checked_inputs
from jaxpot.inference.offsets import host_offsets
from jaxpot.inference.solution import Solution
from jaxpot.regions.graph import RegionGraph, checked_structure

Mask = Bool[ArrayLike, " variable"] | None

# With a larger offset, float32 rounds a table's entries by more than 1e-3.
LARGEST_ROUNDED_OFFSET = 2.0**15


def without_padding(
    graph: RegionGraph,
    energies: GivenEnergies,
    where: Bool[ArrayLike, " variable"],
    evidence: Evidence = None,
) -> tuple[Energies, Int[Array, " variable"]]:
    """Energies and evidence for the model that has only the variables in `where`.

    Factors that read any other variable become 0, whatever they held, and those variables are
    observed in state 0. So examples of different sizes can share one graph under `vmap`.
    `relax` counts a factor even if it is 0, so it takes `where` itself.

    >>> scopes, states, energies = jp.ising(jp.lattice((3,)), 0.5)
    >>> graph = jp.RegionGraph(scopes, states)
    >>> energies, evidence = jp.without_padding(graph, energies, np.array([True, True, False]))
    >>> print(f"{jp.solve(graph, energies, evidence=evidence).log_partition:.4f}")
    1.5064
    """
    structure = checked_structure(graph)
    where = jnp.asarray(where) if is_traced(where) else np.asarray(where)
    tables, _, observed = checked_inputs(structure, energies, 1.0, evidence, keeps_structured=True)
    if where.shape != (structure.variables,) or where.dtype != bool:
        raise ValueError(
            f"where must be {structure.variables} booleans, not {where.dtype} {where.shape}"
        )

    def masked(scopes: np.ndarray, given: Any, table: Any) -> Any:
        kept = where[scopes].all(axis=1)
        if isinstance(table, Factor):
            return Masked(table, jnp.asarray(kept))
        kept = kept.reshape(-1, *[1] * (table.ndim - 1))
        offsets = host_offsets(given)
        if offsets is not None and not is_traced(where):
            return np.where(kept, given, 0)  # Still in float64, for inference to centre.
        if offsets is not None and np.abs(offsets).max() > LARGEST_ROUNDED_OFFSET:
            raise ValueError(
                "a table has so large a constant in it that float32 would round its entries, and a"
                " traced `where` cannot keep it in float64; subtract the constant first"
            )
        return jnp.where(kept, table, 0)

    tables = list(map(masked, structure.scopes, energies, tables))
    return tables, jnp.where(where, -1 if observed is None else observed, 0)


def unmasked(found: Solution) -> Solution:
    """Give each structured group's marginals the kind that it had before `without_padding`."""
    groups = [x.factor if isinstance(x, Masked) else x for x in found.factor_marginals]
    return dataclasses.replace(found, factor_marginals=groups)
