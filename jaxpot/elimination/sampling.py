"""`sample`: exact joint states from a junction tree, or weighted ones from mini-buckets."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxpot._backend.host_calls import call_on_host
from jaxpot._errors import is_traced, require_all
from jaxpot.checks import count
from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.junction.constant_axes import Narrowed
from jaxpot.elimination.junction.passes import draw
from jaxpot.elimination.junction.plan import MEMORY
from jaxpot.elimination.junction.queries import log_weights, planned
from jaxpot.elimination.junction.statistics import Query
from jaxpot.elimination.junction.tree import TooWideError
from jaxpot.elimination.mini_bucket_sizes import candidate_orders, largest_buckets, tighten
from jaxpot.elimination.particles import Particles, Sampler, systematic
from jaxpot.elimination.simplify import simplify
from jaxpot.elimination.weighted_buckets import WeightedBuckets
from jaxpot.inference.inputs import Evidence, GivenEnergies, checked_inputs
from jaxpot.inference.offsets import centred, centred_on_host
from jaxpot.inference.status import ConvergenceError, input_status, require_success
from jaxpot.printing import Brief
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.structure import Structure

MAX_SAMPLED_STATES = 2**28
_FEWEST_PARTICLES = 1024
_WORK = 6.0  # Nominal seconds to prepare a sampler.
_NO_SURVIVOR = (
    "no sample had positive weight, so Z may be 0. Draw more samples, or ask jp.infer for bounds"
)


class WeightedSamples(Brief):
    r"""Joint states that stand for a model once they are weighted.

    The weighted mean of a function of `states` estimates its mean under the model. The samples
    share ancestors, so judge an error by calls with other keys, and not by the weights.

    Attributes:
        states: one joint state in each row.
        weights: they sum to 1.
        log_partition: the logarithm of an unbiased estimate of $Z$.

    >>> scopes, states, energies = jp.ising(jp.lattice((4, 4)), 0.3)
    >>> graph, key = jp.RegionGraph(scopes, states), jax.random.key(0)
    >>> drawn = jp.sample(graph, energies, key, 10_000, weighted=True, memory=4000)
    >>> print(f"{drawn.weights @ drawn.states[:, 0].astype(float):.1f} {drawn.log_partition:.1f}")
    0.5 12.2
    """

    states: Int[Array, "samples variable"]
    weights: Float[Array, " samples"]
    log_partition: Float[Array, ""]


def sample(
    graph: RegionGraph,
    energies: GivenEnergies,
    key: PRNGKeyArray,
    samples: int,
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
    throw: bool = True,
    *,
    weighted: bool = False,
    memory: float = MEMORY,
    progress: bool | None = None,
) -> Any:
    r"""Draw independent joint states with the probabilities $e^{-\beta \sum h(x)} / Z$, exactly.

    The result is an int array (samples, variables). The other arguments and the limit on the width
    are those of `exact`. Where that would fail under `throw=False`, every state is -1.

    With `weighted`, no model is too wide, and the result is a `WeightedSamples`. If no sample has
    any weight, it raises a `ConvergenceError`, or under `throw=False` gives the weights 0.

    >>> scopes, states, energies = jp.ising(jp.lattice((8, 8)), 0.3)
    >>> jp.sample(jp.RegionGraph(scopes, states), energies, jax.random.key(0), 1000).shape
    (1000, 64)
    """
    structure = checked_structure(graph)
    most = MAX_SAMPLED_STATES // max(structure.variables, 1)
    samples = count(samples, "samples", most, least=int(weighted))
    energies, offset = centred_on_host(energies)
    inputs = checked_inputs(structure, energies, beta, evidence)
    inputs = _without_derivative(inputs) if weighted else jax.lax.stop_gradient(inputs)
    weights, bad = log_weights(structure, *inputs)
    query = None
    with contextlib.suppress(*[TooWideError] * weighted):
        query = planned(structure, evidence, memory, not is_traced((weights, key)) and progress)

    def on_host(weights: np.ndarray, seed: np.ndarray) -> list[np.ndarray]:
        random = np.random.default_rng(seed)
        if query is None:
            found = _from_mini_buckets(structure, weights.astype(float), samples, memory, random)
        else:
            found = _from_tree(query, weights, samples, random)
        return _normalised(found, samples, structure.variables)

    results = [
        jax.ShapeDtypeStruct((samples, structure.variables), np.int32),
        jax.ShapeDtypeStruct((samples,), weights.dtype),
        jax.ShapeDtypeStruct((), weights.dtype),
    ]
    seed = jax.random.bits(key, (4,), np.uint32)
    states, shares, log_partition = call_on_host(on_host, results, weights, seed)
    status = input_status(bad, log_partition == -np.inf)
    if not weighted:
        return require_success(states, status) if throw else states
    energies, beta, _ = inputs
    drawn = WeightedSamples(
        states, shares, log_partition - beta * (offset + centred(energies, beta)[1])
    )
    if not throw:
        return drawn
    survived = ~jnp.isnan(log_partition), ConvergenceError(_NO_SURVIVOR)
    return require_all(require_success(drawn, status), [survived], throw=True)


@jax.custom_jvp
def _without_derivative(inputs: Any) -> Any:
    return inputs


@_without_derivative.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise ValueError(
        "weighted samples have no derivative. Pass energies and beta through jax.lax.stop_gradient,"
        " and differentiate a weighted mean of the samples' energies"
    )


def _normalised(found: Particles | None, samples: int, variables: int) -> list[np.ndarray]:
    """The states, their weights, and ln Z: -inf if Z = 0 is proved, and NaN if it is not known."""
    if found is None or (log_partition := found.log_partition) == -np.inf:
        failure = np.array(-np.inf if found is None else np.nan)
        return [np.full((samples, variables), -1), np.zeros(samples), failure]
    weights = np.exp(found.log_weights - log_partition) / len(found.log_weights)
    return [found.states.T, weights[:samples], np.array(log_partition)]


def _from_tree(
    query: Query, log_weights: np.ndarray, samples: int, random: np.random.Generator
) -> Particles | None:
    """Samples of equal weight, or None if Z = 0."""
    restriction = query.restriction
    log_partition, states = draw(
        query.plan, log_weights[restriction.entries], samples, random, progress=query.progress
    )
    if not np.isfinite(log_partition):
        return None
    return Particles(restriction.whole_state(states).T, np.full(max(samples, 1), log_partition))


def _from_mini_buckets(
    structure: Structure,
    log_weights: np.ndarray,
    samples: int,
    memory: float,
    random: np.random.Generator,
) -> Particles | None:
    """None if Z = 0 is proved."""
    allowed = flat.padded_states(structure, np.isfinite(log_weights))
    if not allowed.any():  # The input is invalid.
        return None
    effort, evidence = Effort(None, _WORK), np.where(allowed.sum(1) == 1, allowed.argmax(1), -1)
    reduced = simplify(structure, flat.tables(structure, -log_weights), evidence, effort.part(0.3))
    if reduced is None:
        return None
    narrowed = Narrowed(reduced.structure, reduced.log_weights)
    orders = candidate_orders(narrowed.structure, effort.part(0.1))
    buckets = largest_buckets(narrowed.structure, orders, memory, effort)
    weighted = WeightedBuckets(narrowed.structure, narrowed.log_weights, buckets)
    tighten(weighted, effort)
    if weighted.bound == -np.inf:
        return None
    # Few particles would often all die.
    found = Sampler(weighted).draw(max(samples, _FEWEST_PARTICLES), random)
    if samples < _FEWEST_PARTICLES and found.log_partition > -np.inf:
        kept = systematic(np.exp(found.log_weights - found.log_weights.max()), samples, random)
        found = Particles(found.states[:, kept], np.full(samples, found.log_partition))
    order = random.permutation(samples)  # Resampling leaves relatives side by side.
    states = reduced.restriction.whole_state(found.states.T[order].astype(np.int32))
    return Particles(states.T, found.log_weights[order])
