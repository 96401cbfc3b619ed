"""Max-product: the diffusion with maxima in place of sums."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxpot.inference.convergence.iteration import default_tolerance
from jaxpot.inference.faults import raise_fault
from jaxpot.inference.inputs import Energies, Evidence, checked_inputs
from jaxpot.inference.sweeps import sweep
from jaxpot.inference.sweeps.scaling import is_forbidden, scale
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Operators, Slots, join
from jaxpot.regions.reductions import choose
from jaxpot.regions.terms import Terms

MAX_SWEEPS = 300


def max_beliefs(
    graph: RegionGraph,
    energies: Sequence[ArrayLike],
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The regions as groups of scopes, and for each its log max-beliefs, at most 0.

    On loops max-product may not settle. These are then the beliefs of the sweep at which the
    regions came closest to agreeing: a guide for a search, and no estimate of anything.
    """
    energies, beta, evidence = checked_inputs(graph.structure, energies, beta, evidence)
    joined, fault = _max_product(
        graph.operators, graph.terms, graph.structure.states, energies, beta, evidence
    )
    joined = np.asarray(raise_fault(joined, fault))
    groups = list(graph.layout.by_shape())
    return [scopes for scopes, _ in groups], [joined[places] for _, places in groups]


@jax.jit
def _max_product(
    operators: Operators,
    terms: Terms,
    states: Array,
    energies: Energies,
    beta: Array,
    evidence: Array | None,
) -> tuple[Array, Array]:
    scaled = scale(operators, terms, energies, beta, evidence, states)

    def step(carry: tuple[Slots, Slots, Array, Array]) -> tuple[Slots, Slots, Array, Array]:
        flux, best, least, steps = carry
        residual = sweep.beliefs(operators, scaled.potential, flux, "max").log_residual
        size = sweep.total(jnp.minimum(jnp.abs(part), 1) for part in residual).astype(beta.dtype)
        best = choose(size <= least, flux, best)
        flux = sweep.advance(operators, flux, residual, 0.5, scaled.largest)
        return flux, best, jnp.fmin(size, least), steps + 1

    zeros = operators.zero_slots(beta.dtype)
    _, flux, _, _ = lax.while_loop(
        lambda carry: (carry[2] > default_tolerance(beta.dtype)) & (carry[3] < MAX_SWEEPS),
        step,
        (zeros, zeros, jnp.full_like(beta, jnp.inf), jnp.int32(0)),
    )
    joined = join(sweep.beliefs(operators, scaled.potential, flux, "max").log_tables)
    return jnp.where(is_forbidden(-joined), -jnp.inf, joined), scaled.fault
