"""Take the factors that read padding out of a factor graph.

A factor whose energies are 0 would still add its regulariser to the objective of `relax`.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxpot.factors.forbidden import forbidden
from jaxpot.inference.inputs import Inputs
from jaxpot.inference.relaxation.dual import Vector, as_vector, slot_marginals
from jaxpot.regions.operators import Tables


def detach_padding(
    inputs: Inputs, energies: Tables, where: Bool[Array, " variable"]
) -> tuple[Tables, Vector]:
    """The scaled `energies` with those factors fixed in one state, and a mask of the other slots.

    A certain belief has no entropy, and a masked slot carries no flux and asks for no agreement.
    """
    operators, terms, dtype = inputs.operators, inputs.terms, inputs.beta.dtype
    state = lax.broadcasted_iota(jnp.int32, terms.shapes[-1], 0)
    zeros = list(map(jnp.zeros_like, terms.arrange(inputs.energies)))

    def in_regions(marked: Bool[Array, "state variable"]) -> list[Array]:
        """Whether each entry of each region has a variable in a marked state."""
        unary = jnp.broadcast_to(marked, state.shape).astype(dtype)
        tables = terms.add_to(operators.zero_tables(dtype), [*zeros, unary])
        return [count > 0 for count in operators.zeta(tables)]

    is_padding = in_regions(~where[None])
    fixed = (jnp.where(mask, forbidden(dtype), 0) for mask in in_regions(state > 0))
    kept = slot_marginals(operators, tuple((~mask).astype(dtype) for mask in is_padding))
    linked = (as_vector(kept, dtype) > 0).astype(dtype)
    return tuple(map(jnp.where, is_padding, fixed, energies)), linked
