"""From beliefs on the regions to the fields of a `Solution`."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot.inference.faults import Fault
from jaxpot.inference.inputs import Energies
from jaxpot.inference.sweeps import sweep
from jaxpot.regions.operators import Operators, Tables
from jaxpot.regions.terms import Terms, factor_first


def thermodynamics(
    operators: Operators,
    terms: Terms,
    energies: Energies,
    beta: Float[Array, ""],
    log_partition: Float[Array, ""],
    beliefs: Tables,
    fault: Int[Array, ""],
) -> dict[str, Any]:
    """Z = 0 gives ln Z = -inf and zero marginals, and invalid input gives NaN."""
    impossible, invalid = fault == Fault.IMPOSSIBLE, fault == Fault.INVALID

    def unless_void(value: Array, void: float | Array = 0.0) -> Array:
        filler = jnp.where(invalid, jnp.nan, void).astype(beta.dtype)
        return jnp.where(impossible | invalid, filler, value)

    arranged = terms.arrange(energies)
    *tables, marginals = terms.marginals(
        beliefs, [*arranged, jnp.zeros(terms.shapes[-1], beta.dtype)]
    )
    for number, group in enumerate(terms.apart):
        if energies[group].ndim == 1:  # Constant factors.
            tables[number] = jnp.ones_like(tables[number])
    tables = list(map(unless_void, tables))
    groups = terms.as_groups(tables, energies)
    pairs = [(groups[group], energies[group]) for group in terms.apart]
    pairs += [] if terms.pack is None else [(tables[-1], arranged[-1])]
    pairs = [(jnp.where(invalid, 0, p), jnp.where(jnp.isfinite(h), h, 0)) for p, h in pairs]
    # At beta = 0 the free energy is -inf, but its gradient in the energies is still the marginals.
    hot, linear = beta == 0, sweep.total(lax.stop_gradient(p) * h for p, h in pairs)
    free_energy = jnp.where(hot, linear - jnp.inf, -log_partition / jnp.where(hot, 1, beta))
    return {
        "marginals": unless_void(factor_first(marginals)),
        "factor_marginals": groups,
        "log_partition": unless_void(log_partition, -jnp.inf),
        "free_energy": unless_void(free_energy, jnp.where(beta < 0, -jnp.inf, jnp.inf)),
        "energy": unless_void(sweep.total(p * h for p, h in pairs)),
        "entropy": unless_void(sweep.entropy(operators, beliefs)),
    }
