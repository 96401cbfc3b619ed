"""`exact`, and the log-weights that every query on a junction tree starts from."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._errors import is_traced
from jaxpot.elimination import flat
from jaxpot.elimination.junction.plan import MEMORY
from jaxpot.elimination.junction.statistics import Query, Statistics, statistics
from jaxpot.inference.derivatives.implicit import differentiable_if
from jaxpot.inference.inputs import Energies, Evidence, GivenEnergies, checked_inputs, invalid
from jaxpot.inference.offsets import centred, centres_host_energies, with_offset
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import Status, input_status, require_success
from jaxpot.inference.structured_groups import expands_structured
from jaxpot.models.model import evidence_array, observations
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.structure import Structure


@expands_structured
@centres_host_energies
def exact(
    graph: RegionGraph,
    energies: GivenEnergies,
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
    throw: bool = True,
    *,
    memory: float = MEMORY,
    progress: bool | None = None,
) -> Solution:
    r"""Compute the exact marginals and $\ln Z$, where $Z = \sum_x e^{-\beta \sum h(x)}$.

    It sums out the variables one at a time, in tables that form a junction tree. Their size is
    exponential in the model's width, such as the shorter side of a grid.

    It works under `jit` and `vmap`, and the result is differentiable to any order in `energies` and
    `beta`. The sums run on the host in float64, so compile time does not grow with the tree.

    Args:
        graph: the model's structure. Its clusters are ignored.
        energies: for each group of scopes, tables (factors, *states). `inf` forbids an entry.
        beta: the inverse temperature.
        evidence: as for `solve`. It makes the tree smaller, unless it is traced.
        throw: whether $Z = 0$ and invalid input raise.
        memory: the most bytes for the tree. A model that needs more raises a `TooWideError`
            before anything is allocated.
        progress: whether a long call shows a bar. By default it does on a terminal. A traced call
            never shows one.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> solution = jp.exact(jp.RegionGraph(scopes, states), energies)
    >>> print(f"{solution.log_partition:.4f} {solution.marginals[4, 0]:.4f}")
    7.4195 0.6965
    """
    structure = checked_structure(graph)
    flat.check_marginals_fit(structure)
    energies, beta, observed = checked_inputs(structure, energies, beta, evidence)
    weights, bad = log_weights(structure, energies, beta, observed)
    query = planned(structure, evidence, memory, not is_traced(weights) and progress)
    inputs = energies, beta, weights, statistics(query, weights)
    solution, status = _solution(structure, *inputs, bad, throw and is_traced(bad))
    return require_success(solution, status) if throw and not is_traced(bad) else solution


def planned(
    structure: Structure, evidence: Evidence, memory: float, progress: bool | None
) -> Query:
    """A query whose plan has been found, so that a model that is too wide is refused at once."""
    known = observations(None if is_traced(evidence) else evidence, structure.variables)
    possible = flat.agreeing(structure, evidence_array(known, structure.states))
    query = Query(structure, possible.tobytes(), memory, progress)
    query.plan  # noqa: B018
    return query


@functools.partial(jax.jit, static_argnums=0)
def log_weights(
    structure: Structure,
    energies: Energies,
    beta: Float[Array, ""],
    evidence: Int[Array, " variable"] | None,
) -> tuple[Float[Array, " entry"], Bool[Array, ""]]:
    """The flat vector of -βh for the `centred` energies, and whether the inputs are invalid.

    Invalid inputs forbid everything.
    """
    evidence = None if evidence is None else evidence.astype(int)
    bad = invalid(structure.states, energies, beta, evidence)
    states = jnp.zeros(int(structure.states.sum()), beta.dtype)
    if evidence is not None:
        states = jnp.where(flat.agreeing(structure, evidence), states, jnp.inf)
    energy = jnp.concatenate([*map(jnp.ravel, centred(energies, beta)[0]), states])
    allowed = jnp.isfinite(energy)
    weights = -jnp.where(jnp.isfinite(beta), beta, 0) * jnp.where(allowed, energy, 0)
    overflows = weights == jnp.inf
    bad |= jnp.any(overflows)
    return jnp.where(overflows, 0, weights) + jnp.where(allowed & ~bad, 0, -jnp.inf), bad


@functools.partial(jax.jit, static_argnames=("structure", "throw"))
def _solution(
    structure: Structure,
    energies: Energies,
    beta: Float[Array, ""],
    weights: Float[Array, " entry"],
    packed: Float[Array, " packed"],
    bad: Bool[Array, ""],
    throw: bool,
) -> tuple[Solution, Int[Array, ""]]:
    marginals, logs, _, log_partition, entropy = Statistics.unpack(structure, packed)
    status = input_status(bad, (marginals.size > 0) & jnp.all(marginals == 0))
    # Every value and every derivative reads `status`, so none can be had without this check.
    status = require_success(status, status) if throw else status
    sound = status == Status.CONVERGED
    guarded = functools.partial(differentiable_if, is_sound=sound)
    # After a failure the numbers are constant, so a tangent needs another way to reach them.
    tie = 0 if throw else jnp.where(sound, 0, _zeros_that_follow(guarded(weights)).sum())
    numbers = guarded(log_partition + tie), guarded(entropy + tie), guarded(marginals + tie)
    energies, offset = centred(energies, beta)
    solution = flat.solution(jnp, structure, energies, beta, *numbers, status, guarded(logs + tie))
    return with_offset(solution, offset, beta), status


@jax.custom_jvp
def _zeros_that_follow(weights: Float[Array, " entry"]) -> Float[Array, " entry"]:
    """Zeros with the tangent of `weights`. They read it, so that `vmap` batches both alike."""
    return jnp.clip(weights, 0, 0)


_zeros_that_follow.defjvps(lambda change, *_: change)
