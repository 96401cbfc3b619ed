"""What the learners that read a context share: their state, and the checks of their input."""

import abc
import contextlib
from numbers import Number, Real
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._errors import Requirement, is_traced, require, require_all
from jaxpot.checks import WrongType, check_type, count
from jaxpot.online.arms import Mask, PerArm
from jaxpot.online.inputs import SEVERAL_RUNS, as_floats, checked_mask, checked_outcome
from jaxpot.online.interface import Learner
from jaxpot.printing import Brief, brief

_NO_CONTEXT = (
    "This learner needs a context. Pass `context=`, or simulate it in an environment that shows "
    "one, such as `Classification` or `Linear`."
)


class ContextualState(Brief):
    """The state of a learner that reads a context.

    Attributes:
        updates: how many losses it has seen.
        fit: what it has learnt from them.
        arms: the number of arms.
    """

    updates: Int[Array, ""]
    fit: Any
    arms: int = eqx.field(static=True)

    def _shown(self) -> dict[str, Any]:
        return {"updates": self.updates, "arms": self.arms}


class ContextualLearner(Learner):
    """A learner that plays one arm, after it has seen a context."""

    # Why its probabilities or its state may stop being finite.
    _not_finite: ClassVar[str]

    def init(self, arms: int, horizon: int | None = None) -> ContextualState:
        """The state before the first round."""
        arms = count(arms, "arms", most=2**24)
        return ContextualState(jnp.int32(0), self._first_fit(arms, horizon), arms)

    def probabilities(
        self, state: ContextualState, *, context: Any = None, where: ArrayLike | None = None
    ) -> Float[Array, " arms"]:
        """The chance that each arm is played in this `context`. `where` marks those available."""
        context, requirements = checked_context(context)
        mask, available = checked_mask(where, arms_of(state))
        p, finite = _distribution(self, state, context, mask)
        return self._if_finite(require_all(p, [*requirements, *available]), finite)

    def _checked_update(
        self,
        state: ContextualState,
        arm: ArrayLike,
        loss: ArrayLike,
        context: Any,
        probability: ArrayLike | None,
        where: ArrayLike | None = None,
    ) -> ContextualState:
        context, requirements = checked_context(context)
        outcome = checked_outcome(self, arms_of(state), arm, loss, probability, where)
        requirements += outcome.requirements
        if outcome.where is not None:
            played = np.arange(state.arms, dtype=np.int32) == outcome.arm
            requirements.append(((played & outcome.where).any(), "`arm` is not available."))
        # A NaN in the loss reaches the state, at less cost than a pass over the whole state.
        loss = require_all(outcome.loss, requirements)
        seen = (
            outcome.arm.clip(0, state.arms - 1),
            loss,
            context,
            outcome.probability,
            outcome.where,
        )
        return self._if_finite(*_update(self, state, *seen))

    def _if_finite(self, value: Any, finite: Bool[Array, ""]) -> Any:
        """Raise if the value is known not to be finite. A traced one shows that by itself."""
        return value if is_traced(finite) else require(value, finite, self._not_finite)

    @abc.abstractmethod
    def _first_fit(self, arms: int, horizon: int | None) -> Any:
        """The `fit` of the first state."""

    @abc.abstractmethod
    def _distribution(self, state: ContextualState, context: Any, where: Mask | None) -> PerArm:
        """`probabilities` without its checks."""

    @abc.abstractmethod
    def _next_fit(
        self,
        state: ContextualState,
        arm: Int[Array, ""],
        loss: Float[Array, ""],
        context: Any,
        probability: Float[Array, ""] | None,
        where: Mask | None,
        /,
    ) -> Any:
        """The `fit` after one more loss. A loss of NaN must leave a NaN in it."""


def checked_context(context: Any) -> tuple[Any, list[Requirement]]:
    """The context as a tree of arrays, and what it must satisfy. A list of numbers is an array."""

    def is_numbers(x: Any) -> bool:
        return isinstance(x, list) and all(isinstance(y, Number) for y in jax.tree.leaves(x))

    def as_array(x: Any) -> Any:
        x = x if isinstance(x, jax.Array) else _real_array(x, "A context")
        if jnp.iscomplexobj(x):
            raise WrongType("A context must hold real numbers.")
        # JAX would wrap a large integer around, such as a time in milliseconds.
        large = isinstance(x, np.ndarray) and x.dtype.kind in "iu" and (abs(x / 2**31) >= 1).any()
        return as_floats(x) if x.dtype == np.float64 or large else x

    if context is None:
        raise ValueError(_NO_CONTEXT)
    context = jax.tree.map(as_array, context, is_leaf=is_numbers)
    floats = filter(eqx.is_inexact_array, jax.tree.leaves(context))
    message = "The context holds a NaN or an infinity."
    return context, [((abs(x) < np.inf).all(), message) for x in floats]


def checked_floats(value: Any, name: str) -> Array:
    """`as_floats`, with an error that names the argument."""
    plain = not is_traced(value) and not isinstance(value, jax.Array)
    return as_floats(_real_array(value, f"`{name}`") if plain else value)


def _real_array(value: Any, name: str) -> Any:
    """A NumPy array of real numbers. A table of mixed columns arrives as an array of objects."""
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(value)
        if array.dtype == object and all(isinstance(x, Real | np.bool_) for x in array.flat):
            return array.astype(float)
        if array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating):
            return array
    raise WrongType(f"{name} must hold real numbers in a dense array, not {brief(value)}.")


def as_vector(context: Any, features: int) -> Float[Array, " features"]:
    if type(context) in (tuple, list) and all(getattr(x, "shape", None) == () for x in context):
        context = jnp.array([x.astype(float) for x in context])
    if not eqx.is_array(context) or context.shape != (features,):
        raise ValueError(
            f"The context must be one array of shape ({features},), as `features` says, not "
            f"{shapes_of(context)}."
        )
    return context.astype(float)


def applied(function: Any, name: str, context: Any, shape: tuple[int, ...]) -> Array:
    """What a user's function makes of a context, which must be an array of this shape."""
    try:
        result = function(context)
    except (TypeError, ValueError, IndexError) as error:
        message = f"`{name}` failed on a context of shape {shapes_of(context)}: {error}"
        raise ValueError(message) from error
    if not eqx.is_array(result) or result.shape != shape:
        raise ValueError(
            f"`{name}` must map a context to an array of shape {shape}, but it mapped one of "
            f"shape {shapes_of(context)} to {shapes_of(result)}."
        )
    return jnp.asarray(result, float)


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(jnp.shape, tree)


def arms_of(state: ContextualState) -> int:
    check_type(state, ContextualState, "a `state` that comes from this learner")
    if state.updates.ndim:
        raise ValueError(SEVERAL_RUNS)
    return state.arms


def check_fit(learner: ContextualLearner, state: ContextualState) -> None:
    """Refuse the state of another learner. It is slow, so call it only while tracing."""
    fits = eqx.filter_eval_shape(learner._first_fit, state.arms, 1), state.fit
    wanted, given = ([x.shape for x in jax.tree.leaves(fit) if x.ndim] for fit in fits)
    if wanted != given:
        raise ValueError("`state` comes from another learner, or from one of other sizes.")


def _has_no_nan(tree: Any) -> Bool[Array, ""]:
    # An infinity may be sound, as the best value so far in an optimiser's state.
    return ~jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(tree)]).any()


@eqx.filter_jit
def _distribution(
    learner: ContextualLearner, state: ContextualState, context: Any, where: Mask | None
) -> tuple[PerArm, Bool[Array, ""]]:
    check_fit(learner, state)
    p = learner._distribution(state, context, where)
    return p, _has_no_nan(p)


@eqx.filter_jit
def _update(
    learner: ContextualLearner, state: ContextualState, *seen: Any
) -> tuple[ContextualState, Bool[Array, ""]]:
    check_fit(learner, state)
    fit = learner._next_fit(state, *seen)
    return ContextualState(state.updates + 1, fit, state.arms), _has_no_nan(fit)
