"""A good joint state from sweeps of max-product, and a cheap bound, under `jit` and `vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpot.factors.kinds.custom import Custom
from jaxpot.factors.kinds.factor import Factor
from jaxpot.inference.across_devices import graph_inputs
from jaxpot.inference.decoding import decode
from jaxpot.inference.inputs import Evidence, GivenEnergies
from jaxpot.inference.joint_states import group_energies
from jaxpot.inference.pytrees import tree_sum
from jaxpot.inference.solvers.damped import SAFE_STEP
from jaxpot.inference.status import INPUT_FAILURES, Status, require_success
from jaxpot.inference.structured_groups import expanded_if_it_helps, fitted
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.sharded.terms import NEEDS_ONE_DEVICE
from jaxpot.regions.structure import Structure


def best_of_sweeps(
    graph: RegionGraph, energies: GivenEnergies, evidence: Evidence, throw: bool, steps: int
) -> tuple[Int[Array, " variable"], Float[Array, ""], Float[Array, ""]]:
    """The state, its energy, and the sum of the factors' least energies."""
    if graph.mesh is not None:
        raise ValueError(NEEDS_ONE_DEVICE)
    graph, energies = fitted(graph, energies, expanded_if_it_helps)
    inputs = graph_inputs(graph, energies, 1.0, evidence)
    is_tree = graph.poset.is_forest and graph.operators.two_level
    state, status = decode(inputs, graph.factor_index, 1.0 if is_tree else SAFE_STEP, steps)
    status = require_success(status, status, only=INPUT_FAILURES) if throw else status
    return _with_energy(graph.structure, inputs.energies, state, status)


@functools.partial(jax.jit, static_argnums=0)
def _with_energy(
    structure: Structure, energies: list[Any], state: Array, status: Array
) -> tuple[Array, Array, Array]:
    energy = tree_sum(group_energies(structure, energies, state[None]))
    failed = status != Status.CONVERGED
    energy = jnp.where(failed, jnp.inf, energy)
    frozen, energies = jax.lax.stop_gradient((energy, energies))
    groups = zip(energies, structure.table_shapes, strict=True)
    least = tree_sum(_least(group, shape, frozen) for group, shape in groups if shape[0])
    bound = jnp.where(failed, jnp.inf, jnp.minimum(least.astype(frozen.dtype), frozen))
    return jnp.where(failed, -1, state), energy, bound


def _least(group: Any, shape: tuple[int, ...], like: Array) -> Float[Array, " factor"]:
    if not isinstance(group, Factor):
        return group.reshape(shape[0], -1).min(axis=1)
    # The range of a user's own kind is only estimated.
    kinds = jax.tree.leaves(group, is_leaf=lambda part: isinstance(part, Custom))
    if any(isinstance(part, Custom) for part in kinds):
        return jnp.full(1, -jnp.inf, like.dtype)
    least = group._arranged(shape[0], shape[1:])._energy_range(shape[1:], like).least
    return jnp.broadcast_to(least, shape[:1])
