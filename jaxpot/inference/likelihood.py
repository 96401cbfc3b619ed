"""The likelihood of data under a Markov random field."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._errors import require
from jaxpot.factors.kinds.factor import Factor
from jaxpot.inference.derivatives.implicit import differentiable_if
from jaxpot.inference.inputs import Energies, Evidence, GivenEnergies, checked_inputs, gathered
from jaxpot.inference.joint_states import group_energies
from jaxpot.inference.offsets import centred, centred_on_host
from jaxpot.inference.pytrees import tree_sum
from jaxpot.inference.samples import Rows, Samples, by_hiding, checked_samples
from jaxpot.inference.solution import Solution
from jaxpot.inference.solving import solve
from jaxpot.inference.status import ConvergenceError
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.structure import Structure

# To subtract an entry that is this far above its factor's best would round the others away.
FAR = 256.0

ABOVE_ZERO = (
    "a sample has more weight than the estimate of Z, so its log-likelihood would be above 0."
    " Either the equilibrium is metastable (raise starts), or the approximation is too coarse for"
    " this model (choose larger clusters, or method=jp.exact)"
)


def log_weight(
    graph: RegionGraph,
    energies: GivenEnergies,
    data: Int[ArrayLike, "*sample variable"],
    beta: ArrayLike = 1.0,
    *,
    hidden: bool | None = None,
    method: Callable[..., Solution] = solve,
    **options: Any,
) -> Float[Array, "*sample"]:
    r"""For each sample, ln of the total weight of the states that agree with it.

    That is $-\beta \sum h(x)$ for a whole sample. One with hidden variables, marked by any
    negative number, takes a run of `method` (`jp.solve` or `jp.exact`, with the `options`), and is
    NaN if that fails under `throw=False`. With traced data that run is compiled, but made only if a
    variable is hidden; `hidden=False` promises that none is, and saves compiling it.

    >>> scopes, states, energies = jp.ising(jp.lattice((2,)), 0.5)
    >>> jp.log_weight(jp.RegionGraph(scopes, states), energies, [[0, 0], [0, 1]]).tolist()
    [0.5, -0.5]
    """
    structure = checked_structure(graph)
    energies, offset = centred_on_host(energies)
    energies, beta, _ = checked_inputs(structure, energies, beta, None, keeps_structured=True)
    samples = checked_samples(structure, data, hidden, _option(method, options, "throw", True))
    weights, _ = _log_weights(graph, energies, beta, samples, method, options)
    return samples.shaped(weights - beta * offset if offset else weights)


def log_likelihood(
    graph: RegionGraph,
    energies: GivenEnergies,
    data: Int[ArrayLike, "*sample variable"],
    beta: ArrayLike = 1.0,
    *,
    evidence: Evidence = None,
    hidden: bool | None = None,
    method: Callable[..., Solution] = solve,
    **options: Any,
) -> Float[Array, "*sample"]:
    """ln P of each sample, given any `evidence`: `log_weight`, whose arguments it takes, less ln Z.

    It is never above 0. `solve` is told of the best sample, so that it finds an equilibrium of at
    least that weight. If ln Z is too small all the same, it fails, or is NaN under `throw=False`.

    >>> scopes, states, energies = jp.ising(jp.lattice((2,)), 0.5)
    >>> graph = jp.RegionGraph(scopes, states)
    >>> print(f"{jnp.exp(jp.log_likelihood(graph, energies, np.array([0, -1]))):.4f}")
    0.5000
    """
    structure, throw = checked_structure(graph), _option(method, options, "throw", True)
    energies, _ = centred_on_host(energies)
    energies, beta, observed = checked_inputs(
        structure, energies, beta, evidence, keeps_structured=True
    )
    samples = checked_samples(structure, data, hidden, throw)
    conflicts = False
    if observed is not None:
        rows, observed = samples.rows, observed[None]
        conflicts = ((rows >= 0) & (observed >= 0) & (rows != observed)).any(axis=1)
        samples = samples._replace(rows=jnp.where(observed < 0, rows, observed))
    tables, size = _relative_to_best(structure, energies, beta, samples.rows, samples.hidden)
    weights, states = _log_weights(graph, tables, beta, samples, method, options)
    if (
        len(states)
        and is_method(method, solve)
        and _option(method, options, "known_state", None) is None
    ):
        options["known_state"] = _best_state(weights, states)
    if observed is not None:
        options["evidence"] = evidence
    whole = method(graph, tables, beta=beta, **options)
    logs = jnp.where(conflicts, -jnp.inf, weights) - _usable_log_partition(whole)
    if not whole.exact:
        is_sound = _within_error(logs, size, len(graph.poset) * whole.residual)
        if throw:
            logs = require(logs, is_sound, ConvergenceError(ABOVE_ZERO), throw=True)
        else:
            logs = jax.vmap(differentiable_if)(logs, is_sound) + jnp.where(is_sound, 0, jnp.nan)
    return samples.shaped(at_most_zero(logs))


@jax.jit
def at_most_zero(logs: Array) -> Array:
    """Take off what rounding has put above 0, and keep the derivatives."""
    return logs - lax.stop_gradient(jnp.maximum(logs, 0))


def _log_weights(
    graph: RegionGraph,
    energies: Energies,
    beta: Array,
    samples: Samples,
    method: Callable[..., Solution],
    options: dict[str, Any],
) -> tuple[Float[Array, " sample"], Rows]:
    """Also the samples, with each hidden variable in its most probable state."""

    def clamped(row: Array) -> tuple[Array, Array]:
        found = method(graph, energies, beta=beta, evidence=row, **options)
        return _usable_log_partition(found), gathered(found.marginals).argmax(axis=1).astype(
            row.dtype
        )

    def whole() -> tuple[Array, Rows]:
        return _whole_log_weights(graph.structure, energies, beta, samples.rows), samples.rows

    return by_hiding(samples.hidden, samples.rows, lambda: jax.vmap(clamped)(samples.rows), whole)


def _option(method: Callable, options: dict[str, Any], name: str, default: Any) -> Any:
    return options.get(name, getattr(method, "keywords", {}).get(name, default))


def is_method(method: Callable, function: Callable) -> bool:
    """Whether `method` is `function`, with or without bound options."""
    is_partial = isinstance(method, functools.partial)
    return is_method(method.func, function) if is_partial else method is function


@jax.jit
def _best_state(weights: Float[Array, " sample"], states: Rows) -> Int[Array, " variable"]:
    return states[jnp.argmax(jnp.where(jnp.isnan(weights), -jnp.inf, weights))]


@jax.jit
def _within_error(logs: Array, size: Array, iteration_error: Array) -> Bool[Array, " sample"]:
    """Whether rounding and the residual explain all that is above 0. NaN has failed already."""
    return ~(logs > 16 * jnp.finfo(logs.dtype).eps * size + iteration_error)


@functools.partial(jax.jit, static_argnums=(0, 4))
def _relative_to_best(
    structure: Structure, energies: Energies, beta: Array, rows: Rows, hidden: bool | None
) -> tuple[Energies, Float[Array, ""]]:
    """Subtract from each factor its entry at the best sample.

    A likely sample's log weight and ln Z are then both near 0, so their difference keeps its
    digits. Also returns the total size of the terms of ln Z, which bounds its rounding error.
    """
    energies, _ = centred(energies, beta)
    frozen, beta = lax.stop_gradient((energies, beta))
    sign = jnp.where(beta < 0, -1, 1).astype(beta.dtype)
    costs = {
        group: jnp.where(jnp.isfinite(table), sign * table, jnp.inf)
        for group, table in enumerate(frozen)
        if not isinstance(table, Factor)
    }

    def least(row: Array) -> list[Array]:
        """Each factor's least cost among the entries that agree with `row`."""
        found = []
        for group, cost in costs.items():
            scopes = structure.scopes[group]
            for axis, column in enumerate(scopes.T if len(scopes) else (), start=1):
                state = jnp.expand_dims(row[column], range(1, cost.ndim))
                agrees = (state < 0) | (state == lax.broadcasted_iota(row.dtype, cost.shape, axis))
                cost = jnp.where(agrees, cost, jnp.inf)
            found.append(jnp.min(cost, tuple(range(1, cost.ndim)), keepdims=True, initial=jnp.inf))
        return found

    anything = jnp.full(structure.variables, -1, rows.dtype)
    if len(rows) < 2:
        best = rows[0] if len(rows) else anything
    else:
        weights = by_hiding(
            hidden,
            rows,
            lambda: (
                -jax.vmap(lambda row: sum(map(jnp.sum, least(row)), jnp.zeros_like(beta)))(rows)
            ),
            lambda: _whole_log_weights(structure, frozen, beta, rows),
        )
        best = _best_state(weights, rows)
    tables, size = list(energies), jnp.asarray(structure.variables, beta.dtype)
    if len(costs) < len(tables):
        # Nothing is taken out of a structured factor, so its terms are as large as its energies.
        terms = group_energies(structure, frozen, jnp.maximum(best, 0)[None])
        size += tree_sum(4 + jnp.abs(beta * jnp.where(jnp.isfinite(x), x, 0)) for x in terms)
    for group, at_best, lowest in zip(costs, least(best), least(anything), strict=True):
        gap = jnp.abs(beta) * (at_best - lowest)
        tables[group] -= jnp.where(gap < FAR, sign * at_best, 0)
        size += jnp.sum(4 + jnp.where(jnp.isfinite(gap), gap, 0))
    return tables, size


def _usable_log_partition(found: Solution) -> Array:
    """NaN in place of an estimate that has not converged. Its derivative is NaN already."""
    usable = found.converged | jnp.isneginf(found.log_partition)
    return found.log_partition + jnp.where(usable, 0, jnp.nan)


@functools.partial(jax.jit, static_argnums=0)
def _whole_log_weights(structure: Structure, energies: Energies, beta: Array, rows: Array) -> Array:
    total, allowed = jnp.zeros(len(rows), beta.dtype), jnp.ones(len(rows), bool)
    for terms in group_energies(structure, energies, rows):
        terms = terms.astype(beta.dtype)
        total += jnp.sum(jnp.where(jnp.isposinf(terms), 0, terms), axis=-1)
        allowed &= ~jnp.isposinf(terms).any(axis=-1)
    return jnp.where(allowed, -beta * total, -jnp.inf)
