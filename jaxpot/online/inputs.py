"""What a user gives a learner, converted and checked, whether or not it is being traced."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._errors import Requirement, is_traced
from jaxpot.checks import WrongType, count

SEVERAL_RUNS = "This state holds several runs. Pick one, or use `jax.vmap`."
OUTSIDE_UNIT_RANGE = "A loss is outside [0, 1], which this learner needs. Rescale the losses."
TOO_FEW_AVAILABLE = "A round has no available arm, or fewer than the learner plays at once."
# A computed probability of 1 may be this much above it.
_ROUNDING = 1e-5


def as_floats(value: Any) -> Array:
    """Convert to the default float type. A known value stays known under `jit`, to be checked."""
    return _as_array(value, jnp.result_type(float))


def _as_array(value: Any, dtype: Any = None) -> Array:
    on_device = is_traced(value) or not getattr(value, "is_fully_replicated", True)
    library: Any = jnp if on_device else np
    return library.asarray(value, dtype)


def checked_delay(delay: int) -> int:
    return count(delay, "delay", least=0)


def checked_mask(
    where: ArrayLike | None, arms: int, plays: int = 1
) -> tuple[Bool[Array, " arms"] | None, list[Requirement]]:
    """The available arms, and what they must satisfy."""
    if where is None:
        return None, []
    mask = _as_array(where)
    if mask.shape != (arms,) or mask.dtype != bool:
        raise (ValueError if mask.dtype == bool else WrongType)(
            f"The available arms must be booleans of shape ({arms},), not {mask.dtype} of shape "
            f"{mask.shape}."
        )
    return mask, [(mask.sum() >= plays, TOO_FEW_AVAILABLE)]


class Outcome(NamedTuple):
    """The arguments of one run's `update`, and what they must satisfy."""

    arm: Int[Array, "*plays"]
    loss: Float[Array, "*plays"]
    probability: Float[Array, "*plays"] | None
    where: Bool[Array, " arms"] | None
    requirements: list[Requirement]


def checked_outcome(
    learner: Any,
    arms: int,
    arm: ArrayLike | None,
    loss: ArrayLike,
    probability: ArrayLike | None,
    where: ArrayLike | None = None,
) -> Outcome:
    """Check the shapes at once. A learner that sees all losses needs no arm and no probability."""
    loss, plays = as_floats(loss), learner.plays
    shape = (arms,) if learner.sees_all else () if plays == 1 else (plays,)
    if loss.shape != shape:
        whose = "every arm" if learner.sees_all else "each arm played"
        raise ValueError(f"`loss` must have shape {shape}, for {whose}, not {loss.shape}.")
    mask, requirements = checked_mask(where, arms, plays)
    unseen = ~mask if learner.sees_all and mask is not None else False
    requirements.append((((abs(loss) < np.inf) | unseen).all(), "A loss is NaN or infinite."))
    if learner.needs_unit_losses:
        requirements.append(((((loss >= 0) & (loss <= 1)) | unseen).all(), OUTSIDE_UNIT_RANGE))
    if learner.sees_all:
        return Outcome(_as_array(0, np.int32), loss, None, mask, requirements)
    played = _as_array(arm)
    if played.shape != shape or played.dtype.kind not in "iu":
        error = ValueError if played.dtype.kind in "iu" else WrongType
        raise error(f"`arm` must be integers of shape {shape}, not {arm!r}.")
    played = played.astype(int).clip(-1, arms).astype(np.int32)
    requirements.append((((played >= 0) & (played < arms)).all(), impossible_arm(arms)))
    if probability is not None:
        probability = as_floats(probability)
        if probability.shape != shape:
            raise ValueError(
                f"`probability` must have shape {shape}, as `arm` does, not {probability.shape}."
            )
        inside = ((probability > 0) & (probability <= 1 + _ROUNDING)).all()
        requirements.append((inside, "`probability` must be above 0 and at most 1."))
    return Outcome(played, loss, probability, mask, requirements)


def impossible_arm(arms: int) -> str:
    return f"`arm` must hold distinct arms from 0 to {arms - 1}, each of probability above 0."
