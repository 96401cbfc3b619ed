"""The most probable joint state."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpot._backend.host_calls import call_on_host
from jaxpot._errors import is_traced
from jaxpot.checks import count
from jaxpot.elimination import flat
from jaxpot.elimination.automatic import Choice, default_clusters, structure_of
from jaxpot.elimination.decoding import JointState, decode, improve
from jaxpot.elimination.junction.constant_axes import Narrowed
from jaxpot.elimination.junction.passes import max_product
from jaxpot.elimination.junction.plan import MEMORY, plan_for
from jaxpot.elimination.junction.queries import log_weights, planned
from jaxpot.elimination.junction.tree import TooWideError
from jaxpot.elimination.simplify import Domains, simplify
from jaxpot.inference.across_devices import graph_inputs
from jaxpot.inference.decoding import decode as decode_on_device
from jaxpot.inference.inputs import Evidence, GivenEnergies, checked_inputs
from jaxpot.inference.joint_states import group_energies
from jaxpot.inference.max_product import max_beliefs
from jaxpot.inference.offsets import centred_on_host
from jaxpot.inference.pytrees import tree_sum
from jaxpot.inference.solvers.damped import SAFE_STEP
from jaxpot.inference.status import (
    INPUT_FAILURES,
    MESSAGES,
    Status,
    error_of,
    input_status,
    require_success,
)
from jaxpot.inference.structured_groups import expanded_if_it_helps, fitted
from jaxpot.models.model import Model, total_energy
from jaxpot.printing import Brief
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.sharded.terms import NEEDS_ONE_DEVICE
from jaxpot.regions.structure import Structure


class Mode(Brief):
    """One joint state that agrees with the evidence.

    Attributes:
        state: the state of each variable.
        energy: the sum of the energies there, which is minus the logarithm of its weight. It is
            inf only if `steps` of max-product met no allowed state, or under `throw=False`.
        exact: whether a junction tree proved that no state is more probable.
    """

    state: Int[Array, " variable"]
    energy: Float[Array, ""]
    exact: bool = eqx.field(static=True)


def most_probable(
    graph: RegionGraph,
    energies: GivenEnergies,
    evidence: Evidence = None,
    throw: bool = True,
    *,
    steps: int | None = None,
    memory: float = MEMORY,
    progress: bool | None = None,
) -> Mode:
    r"""Find the joint state of least energy, $\arg\min_x \sum h(x)$.

    Where a junction tree fits in `memory` bytes it is exact, and works under `jit` and `vmap`.
    Otherwise max-product on the regions of `graph` guides a search, which needs concrete arrays.
    Under `throw=False`, impossible evidence gives the state -1 and the energy inf. `progress` is
    as for `exact`.

    With `steps`, it makes that many max-product sweeps on the device, for any model and under `jit`
    and `vmap`, and returns the best state that it met. If all of those were forbidden, it is the
    one that the fewest factors forbid, and its energy is inf.

    >>> scopes, states, energies = jp.ising(jp.lattice(4), -1.0)
    >>> mode = jp.most_probable(jp.RegionGraph(scopes, states), energies, evidence={0: 1})
    >>> print(mode.state, mode.energy)
    [1 0 1 0] -3.0
    """
    structure = checked_structure(graph)
    energies, offset = centred_on_host(energies)
    if steps is not None:
        state, energy = _on_device(graph, energies, evidence, throw, count(steps, "steps", least=0))
        return Mode(state, energy + offset if offset else energy, exact=False)
    energies, beta, observed = checked_inputs(structure, energies, 1.0, evidence)
    weights, bad = log_weights(structure, jax.lax.stop_gradient(energies), beta, observed)
    progress = not is_traced(weights) and progress
    try:
        query = planned(structure, evidence, memory, progress)
    except TooWideError:
        if is_traced(weights):
            raise
        query = None

    def search(weights: np.ndarray) -> JointState:
        if query is None:
            state = _by_max_product(graph, weights.astype(np.float64), progress)
        else:
            restriction = query.restriction
            best, state = max_product(query.plan, weights[restriction.entries], progress=progress)
            state = restriction.whole_state(state) if np.isfinite(best) else None
        return np.full(structure.variables, -1) if state is None else state

    state = call_on_host(search, jax.ShapeDtypeStruct((structure.variables,), np.int32), weights)
    failed = jnp.any(state < 0)
    state = require_success(state, input_status(bad, failed)) if throw else state
    energy = jnp.where(failed, jnp.inf, total_energy(structure.scopes, energies, state))
    energy = energy + offset if offset else energy
    return Mode(state, energy.astype(beta.dtype), exact=query is not None)


def infer_most_probable(
    model: Model, clusters: Choice = None, *, memory: float = MEMORY, progress: bool | None = None
) -> Mode:
    """Find the most probable joint state of a model with its evidence, as `infer` would.

    It is exact where a junction tree fits in `memory` bytes. Otherwise, or if `clusters` are
    given, max-product on the regions guides a search. The result holds NumPy arrays. `progress` is
    as for `exact`.

    >>> model = jp.Model(*jp.ising(jp.lattice(4), -1.0), evidence={0: 1})
    >>> print(jp.infer_most_probable(model).state)
    [1 0 1 0]
    """
    reduced = simplify(structure_of(model), model.energies, model.evidence)
    if reduced is None:
        raise error_of(Status.IMPOSSIBLE)
    narrowed = Narrowed(reduced.structure, reduced.log_weights)
    try:
        plan = plan_for(narrowed.structure, memory) if clusters is None else None
    except TooWideError:
        plan = None
    if plan is None:
        with jax.enable_x64(True):
            rule = default_clusters(reduced.structure) if clusters is None else clusters
            graph = RegionGraph(reduced.structure.scopes, reduced.structure.states, rule)
            state = _by_max_product(graph, reduced.log_weights, progress)
    else:
        best, state = max_product(plan, narrowed.log_weights, progress=progress)
        state = state if best > -np.inf else None
    if state is None:
        raise error_of(Status.IMPOSSIBLE)
    state = reduced.restriction.whole_state(state.astype(np.int64))
    return Mode(state, np.float64(model.energy(state)), exact=plan is not None)  # pyright: ignore


def _on_device(
    graph: RegionGraph, energies: GivenEnergies, evidence: Evidence, throw: bool, steps: int
) -> tuple[Int[Array, " variable"], Float[Array, ""]]:
    if graph.mesh is not None:
        raise ValueError(NEEDS_ONE_DEVICE)
    graph, energies = fitted(graph, energies, expanded_if_it_helps)
    inputs = graph_inputs(graph, energies, 1.0, evidence)
    is_tree = graph.poset.is_forest and graph.operators.two_level
    state, status = decode_on_device(
        inputs, graph.factor_index, 1.0 if is_tree else SAFE_STEP, steps
    )
    status = require_success(status, status, only=INPUT_FAILURES) if throw else status
    return _with_energy(graph.structure, inputs.energies, state, status)


@functools.partial(jax.jit, static_argnums=0)
def _with_energy(
    structure: Structure, energies: list[Any], state: Array, status: Array
) -> tuple[Array, Array]:
    energy = tree_sum(group_energies(structure, energies, state[None]))
    failed = status != Status.CONVERGED
    return jnp.where(failed, -1, state), jnp.where(failed, jnp.inf, energy)


def _by_max_product(
    graph: RegionGraph, weights: Float[np.ndarray, " entry"], progress: bool | None
) -> JointState | None:
    structure = graph.structure
    energies = flat.tables(structure, -weights)
    possible = weights[flat.table_starts(structure)[-1] :] > -np.inf
    domains = Domains(structure, energies)
    if not structure.variables:
        return np.zeros(0, int)
    if not possible.any() or not domains.start(possible):
        return None
    left = flat.padded_states(structure, np.isfinite(weights))
    evidence = np.where(left.sum(axis=1) == 1, left.argmax(axis=1), -1)
    try:
        scopes, beliefs = max_beliefs(graph, energies, evidence=evidence)
    except ValueError as error:
        if str(error) != MESSAGES[Status.IMPOSSIBLE]:
            raise
        return None
    state = decode(Structure(scopes, structure.states), beliefs, domains)
    return None if state is None else improve(structure, weights, state, progress)
