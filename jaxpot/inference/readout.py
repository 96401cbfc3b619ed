"""From beliefs on the regions to the fields of a `Solution`."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpot.inference import sweep
from jaxpot.inference.faults import Fault
from jaxpot.inference.inputs import Energies
from jaxpot.regions.operators import Operators, Tables
from jaxpot.regions.terms import Terms, factor_first, factor_last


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

    like = [*map(factor_last, energies), jnp.zeros(terms.shapes[-1], beta.dtype)]
    *tables, marginals = map(factor_first, terms.marginals(beliefs, like))
    tables = [table if table.ndim > 1 else jnp.ones_like(table) for table in tables]
    finite = (jnp.where(jnp.isfinite(table), table, 0) for table in energies)
    # At beta = 0 the free energy is infinite, which must not spoil the other derivatives.
    hot = beta == 0
    free_energy = jnp.where(hot, -jnp.inf, -log_partition / jnp.where(hot, 1, beta))
    return {
        "marginals": unless_void(marginals),
        "factor_marginals": list(map(unless_void, tables)),
        "log_partition": unless_void(log_partition, -jnp.inf),
        "free_energy": unless_void(free_energy, jnp.where(beta < 0, -jnp.inf, jnp.inf)),
        "energy": unless_void(sweep.total(map(jnp.multiply, tables, finite))),
        "entropy": unless_void(sweep.entropy(operators, beliefs)),
    }
