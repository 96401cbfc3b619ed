"""What `solve` and `diffuse` add for a graph on several devices: the way in, and the way out."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike

from jaxpot.checks import is_traced
from jaxpot.inference.inputs import Energies, Evidence, checked_inputs
from jaxpot.inference.solution import Solution
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Operators
from jaxpot.regions.sharded.shares import automatic, by_device, distribute
from jaxpot.regions.sharded.terms import ShardedTerms
from jaxpot.regions.terms import Terms

Inputs = tuple[Any, Energies, Array | None]
Run = Callable[..., tuple[Solution, Array]]


def graph_inputs(
    graph: RegionGraph, energies: Sequence[ArrayLike], beta: ArrayLike, evidence: Evidence
) -> tuple[Any, Energies, Array, Array | None]:
    """The state counts and `checked_inputs`. From the host, a device gets only its share."""
    mesh = graph.mesh
    energies, beta, evidence = checked_inputs(
        graph.structure, energies, beta, evidence, on_host=mesh is not None
    )
    states = None if evidence is None else graph.structure.states

    def place(array: Any, fill: int) -> Any:
        spread = isinstance(array, jax.Array) and (is_traced(array) or len(array.devices()) > 1)
        if mesh is None or spread or is_traced(graph):
            return array
        return distribute(mesh, _padded(np, np.asarray(array), mesh.size, fill))

    states, energies, evidence = _each_input(place, (states, energies, evidence))
    return states, energies, beta, evidence


def across_devices(run: Run) -> Run:
    """On a sharded graph, `run` gets padded inputs, and its shardings are left to the compiler."""

    @functools.wraps(run)
    def sharded_run(
        operators: Operators, terms: Terms, *inputs: Any, **named: Any
    ) -> tuple[Solution, Array]:
        if not isinstance(terms, ShardedTerms):
            return run(operators, terms, *inputs, **named)
        mesh = terms.mesh
        arrays, others = eqx.partition((operators, terms, inputs), eqx.is_array)

        def split(array: Array) -> Array:
            spec = by_device(mesh) if array.size else PartitionSpec()
            return lax.with_sharding_constraint(array, NamedSharding(automatic(mesh), spec))

        def padded_run(arrays: Any) -> tuple[Solution, tuple[Solution, Array]]:
            operators, terms, (states, energies, beta, evidence, *rest) = eqx.combine(
                arrays, others
            )
            states, energies, evidence = _each_input(
                lambda array, fill: split(_padded(jnp, array, mesh.size, fill)),
                (states, energies, evidence),
            )
            found, fault = run(operators, terms, states, energies, beta, evidence, *rest, **named)
            tables = [*found.factor_marginals, found.marginals]
            *tables, marginals = (
                split(table)[:count] for table, count in zip(tables, terms.counts, strict=True)
            )
            found = dataclasses.replace(found, marginals=marginals, factor_marginals=tables)
            # JAX cannot return an array in unequal shares.
            even, rest = eqx.partition(
                found,
                lambda x: x.shape[:1] > (0,) and x is not found.history and len(x) % mesh.size == 0,
            )
            return jax.tree.map(split, even), (rest, fault)

        typed_run: Any = padded_run
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            if mesh.explicit_axes:
                specs = PartitionSpec(mesh.explicit_axes), PartitionSpec()
                typed_run = jax.sharding.auto_axes(padded_run, out_sharding=specs)
            even, (uneven, fault) = typed_run(arrays)
        return eqx.combine(even, uneven), fault

    return sharded_run


def _each_input(function: Callable[[Any, int], Any], inputs: Inputs) -> Inputs:
    """Apply `function(array, fill)`, where `fill` is the value that pads that array harmlessly."""
    states, energies, evidence = inputs
    if evidence is not None:
        states, evidence = function(states, 1), function(evidence, -1)
    return states, [function(table, 0) for table in energies], evidence


def _padded(library: Any, array: Any, devices: int, fill: int) -> Any:
    widths = [(0, -len(array) % devices)] + [(0, 0)] * (array.ndim - 1)
    return library.pad(array, widths, constant_values=fill) if widths[0][1] else array
