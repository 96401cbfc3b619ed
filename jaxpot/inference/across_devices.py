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
from jax.sharding import Mesh, get_abstract_mesh, reshard, use_abstract_mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike

from jaxpot._backend.barriers import opaque
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._errors import is_traced
from jaxpot.factors.kinds.factor import Factor
from jaxpot.inference.inputs import Evidence, GivenEnergies, Inputs, checked_inputs
from jaxpot.inference.solution import Solution
from jaxpot.regions.graph import RegionGraph, checked_structure, structured_groups
from jaxpot.regions.sharded.partition import by_device, distribute, with_auto_axes
from jaxpot.regions.sharded.terms import ShardedTerms

# From `Inputs`, any other arrays, and static options by name.
Method = Callable[..., Solution]


def graph_inputs(
    graph: RegionGraph, energies: GivenEnergies, beta: ArrayLike, evidence: Evidence
) -> Inputs:
    """`checked_inputs`, with the graph. From the host, a device gets only its share."""
    structure, mesh = checked_structure(graph), graph.mesh
    energies, beta, evidence = checked_inputs(
        structure,
        energies,
        beta,
        evidence,
        in_shares=mesh is not None,
        keeps_structured=bool(structured_groups(graph)),
    )
    states = None if evidence is None else structure.states
    inputs = Inputs(graph.operators, graph.terms, energies, beta, evidence, states)

    def place(array: Any, fill: int) -> Any:
        is_placed = isinstance(array, jax.Array) and (is_traced(array) or len(array.devices()) > 1)
        if mesh is None or is_placed:
            return array
        return distribute(mesh, _padded(np, np.asarray(array), mesh.size, fill))

    # Inside the caller's `jit`, even an operation on constants is traced.
    return (
        inputs if mesh is None or is_traced((graph, opaque(beta))) else _map_tables(place, inputs)
    )


def across_devices(
    method: Method, jit: bool = False, static_argnames: Sequence[str] = ()
) -> Method:
    """`method`, on any graph. On a sharded one it gets padded inputs, and XLA shards its work."""

    def on_shares(inputs: Inputs, *others: Any, **options: Any) -> Solution:
        if jit:
            # Keeps XLA from folding the index tables of a graph that the caller closed over.
            inputs = Inputs(*opaque((inputs.operators, inputs.terms)), *inputs[2:])
        if isinstance(terms := inputs.terms, ShardedTerms):
            found = method(_pad_and_split(inputs, terms.mesh), *others, **options)
            return _trim(found, terms.mesh, terms.counts)
        if jit:
            # In a batch under `shard_map`, all the inputs get one type, and so all that follows.
            inputs, others = varying_like((inputs[2:], others), (inputs, others))
        return method(inputs, *others, **options)

    on_shares.__name__ = method.__name__
    run = jax.jit(on_shares, static_argnames=static_argnames) if jit else on_shares

    # Types change outside the `jit`, since a program with a callback cannot take two meshes.
    def anywhere(inputs: Inputs, *others: Any, **options: Any) -> Solution:
        if not isinstance(inputs.terms, ShardedTerms):
            return run(inputs, *others, **options)
        if get_abstract_mesh().manual_axes:
            raise ValueError("inside shard_map, use a graph that was built without mesh=")
        mesh = inputs.terms.mesh
        arrays = inputs._replace(beta=_on_mesh(inputs.beta, mesh)), *others
        with use_abstract_mesh(with_auto_axes(mesh)):
            if not mesh.explicit_axes:
                return run(*arrays, **options)
            arrays = jax.tree.map(lambda x: reshard(x, P()) if eqx.is_array(x) else x, arrays)
            found = run(*arrays, **options)
        with use_abstract_mesh(mesh.abstract_mesh):
            return reshard(found, _specs(found, mesh, P(mesh.explicit_axes)))

    return anywhere


@functools.partial(jax.jit, static_argnums=1)
def _on_mesh(value: Array, mesh: Mesh) -> Array:
    """Name the devices to a caller's `jit`, of which no argument need be on them."""
    return jax.shard_map(lambda x: x, mesh=mesh, in_specs=P(), out_specs=P())(value)


def _pad_and_split(inputs: Inputs, mesh: Mesh) -> Inputs:
    return _map_tables(lambda array, fill: _padded_share(array, mesh, fill), inputs)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _padded_share(array: Array, mesh: Mesh, fill: int) -> Array:
    return _split(_padded(jnp, array, mesh.size, fill), mesh)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _trim(found: Solution, mesh: Mesh, counts: tuple[int, ...]) -> Solution:
    def trimmed(table: Any, count: int) -> Array:
        return _split(table, mesh)[:count]

    sizes = iter(counts)
    found = dataclasses.replace(
        found,
        marginals=trimmed(found.marginals, counts[-1]),
        log_marginals=trimmed(found.log_marginals, counts[-1]),
        factor_marginals=[
            group if isinstance(group, Factor) else trimmed(group, next(sizes))
            for group in found.factor_marginals
        ],
    )
    specs = _specs(found, mesh, by_device(mesh))
    return jax.tree.map(lambda x, spec: _split(x, mesh) if spec else x, found, specs)


def _split(array: Array, mesh: Mesh) -> Array:
    return lax.with_sharding_constraint(array, by_device(mesh)) if array.size else array


def _specs(found: Solution, mesh: Mesh, in_shares: P) -> Solution:
    """Which fields stay in shares. JAX cannot return unequal ones."""

    def spec(array: Array) -> P:
        is_table = array.ndim > 0 and array.size > 0 and array is not found.history
        return in_shares if is_table and len(array) % mesh.size == 0 else P()

    return jax.tree.map(spec, found)


def _map_tables(function: Callable[[Any, int], Any], inputs: Inputs) -> Inputs:
    """Apply `function(array, fill)`, where `fill` is the value that pads that array harmlessly."""
    energies = [x if isinstance(x, Factor) else function(x, 0) for x in inputs.energies]
    inputs = inputs._replace(energies=energies)
    if inputs.evidence is None:
        return inputs
    return inputs._replace(
        evidence=function(inputs.evidence, -1), states=function(inputs.states, 1)
    )


def _padded(library: Any, array: Any, devices: int, fill: int) -> Any:
    widths = [(0, -len(array) % devices)] + [(0, 0)] * (array.ndim - 1)
    return library.pad(array, widths, constant_values=fill) if widths[0][1] else array
