"""Joint states to try where a spanning forest cannot see the factors, which have no tables."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot.factors.forbidden import forbidden, is_forbidden
from jaxpot.inference.inputs import Inputs
from jaxpot.inference.joint_states import on_variables, unlisted_energies
from jaxpot.inference.pytrees import tree_sum
from jaxpot.inference.scaling import ScaledEnergies
from jaxpot.inference.search.ordered_state import FRUSTRATION


def plain_states(
    inputs: Inputs, scaled: ScaledEnergies, states: Int[Array, " variable"]
) -> Int[Array, "candidate variable"]:
    """Each variable in its own best state; and all in one state, for the two best of those.

    Constraints alone get no common state. The word of zeros satisfies every linear code, and a
    simulation that sends it must not be handed the answer.
    """
    own = on_variables(inputs, scaled.potential)
    numbers = lax.broadcasted_iota(jnp.int32, own.shape, 0)
    own = jnp.where(numbers < states[None], own, forbidden(own.dtype))
    best, is_allowed = jnp.argmin(own, axis=0).astype(jnp.int32), ~is_forbidden(own)
    costs = jnp.sum(jnp.where(is_allowed, own, scaled.largest), axis=1)
    common = lax.top_k(-costs, min(2, len(costs)))[1]
    is_soft = tree_sum(scaled.summaries[k].total_range for k in inputs.terms.unlisted) > 0
    return jnp.concatenate(
        [best[None], jnp.where(is_soft & is_allowed[common], common[:, None], best[None])]
    )


def structured_totals(
    inputs: Inputs, scaled: ScaledEnergies, states: Int[Array, "candidate variable"]
) -> tuple[Float[Array, " candidate"], Bool[Array, " candidate"]]:
    """What each state's energy has beyond the `factor_tables`, and whether that frustrates it."""
    unlisted = [scaled.summaries[k] for k in inputs.terms.unlisted]
    least = tree_sum(each.least for each in scaled.summaries).astype(inputs.beta.dtype)
    if not unlisted:
        return jnp.full(len(states), least), jnp.zeros(len(states), bool)
    paid = lax.map(lambda state: tree_sum(unlisted_energies(inputs, scaled, state)), states)
    paid -= tree_sum(each.least for each in unlisted)
    return least + paid, paid > FRUSTRATION * tree_sum(each.total_range for each in unlisted)
