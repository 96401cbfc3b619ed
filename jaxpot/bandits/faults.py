"""What can go wrong in a run. Each run carries one bit for each fault, read after the loop."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxpot.online.contextual import ContextualLearner
from jaxpot.online.inputs import OUTSIDE_UNIT_RANGE, TOO_FEW_AVAILABLE
from jaxpot.online.interface import Learner
from jaxpot.online.learner import NOT_FINITE, SPARSE

Faults = Int[Array, "*runs"]
NO_FAULTS: Any = 0

LOSS_NOT_FINITE = "The environment gave a loss or mean that is NaN or infinite."
DELAY_OUT_OF_RANGE = (
    "The environment drew a delay that is negative or above `delay`. Pass the longest that it can "
    "draw as `simulate(..., delay=)`."
)
NO_DISTRIBUTION = (
    "The learner's probabilities are negative or NaN, do not sum to the number of plays, or are "
    "not 0 on the unavailable arms. A learner that diverges, or a NaN in a context, does that."
)
IMPOSSIBLE_ARM = "The learner's `sample` gave an arm that is out of range, repeated or unavailable."

# In this order, because each fault may bring on those after it.
FAULTS = (
    TOO_FEW_AVAILABLE,
    LOSS_NOT_FINITE,
    DELAY_OUT_OF_RANGE,
    OUTSIDE_UNIT_RANGE,
    SPARSE,
    NO_DISTRIBUTION,
    IMPOSSIBLE_ARM,
    NOT_FINITE,
)


def messages_for(learner: Learner) -> list[str]:
    """The `FAULTS`, in the learner's own words where it knows the cause better."""
    if not isinstance(learner, ContextualLearner):
        return list(FAULTS)
    own = f"{learner._not_finite} Or else a context holds a NaN or an infinity."
    return [own if fault is NO_DISTRIBUTION else fault for fault in FAULTS]


def unless(holds: Bool[ArrayLike, "*runs"], fault: str) -> Faults:
    """The bit of `fault` where the condition fails. Combine these with `|`."""
    return jnp.where(holds, jnp.int32(0), jnp.int32(1 << FAULTS.index(fault)))


def avoided(faults: Int[Array, " runs"]) -> Bool[Array, " faults"]:
    """Whether all runs are free of each of the `FAULTS`."""
    return jnp.stack([jnp.all(faults & 1 << bit == 0) for bit in range(len(FAULTS))])
