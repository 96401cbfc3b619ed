"""Environments that show a context before each draw."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from jaxpot._errors import is_traced, require, require_all
from jaxpot.bandits.environments import Environment
from jaxpot.checks import count
from jaxpot.online import noise
from jaxpot.online.contextual import as_vector, checked_floats


@final
class Classification(Environment):
    """A labelled data set as a bandit: each class is an arm, and a wrong one has loss 1.

    Every round shows the features of an example drawn at random, with replacement. The right class
    has loss 0, so the regret is the expected number of mistakes.

    Args:
        features: the contexts, of shape (examples, ...). They are converted to floats.
        labels: their classes, numbered from 0, of shape (examples,).
        arms: the number of classes; by default one more than the greatest label.

    >>> jp.bandits.Classification([[0.0, 1.0], [1.0, 0.0], [1.0, 1.0]], [0, 1, 1])
    Classification(features=f32[3,2], labels=[0, 1, 1], arms=2)
    """

    features: Float[Array, "examples ..."]
    labels: Int[Array, " examples"]
    arms: int = eqx.field(static=True)

    def __init__(self, features: ArrayLike, labels: ArrayLike, *, arms: int | None = None) -> None:
        features = checked_floats(features, "features")
        classes: Any = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
        if features.ndim < 2 or features.size == 0 or classes.shape != features.shape[:1]:
            raise ValueError(
                "`features` must have shape (examples, ...) and `labels` (examples,), not "
                f"{features.shape} and {classes.shape}."
            )
        numbered = (
            "`labels` must be whole numbers from 0, below the number of `arms`. "
            "`np.unique(labels, return_inverse=True)[1]` numbers any classes."
        )
        if classes.dtype.kind not in "biuf":
            raise ValueError(numbered)
        if arms is None and is_traced(classes):
            raise ValueError("Pass the number of classes as `arms`, since the labels are traced.")
        limit = 2**24 if arms is None else count(arms, "arms")
        classes = classes.astype(float)
        requirements = [
            ((abs(features) < np.inf).all(), "`features` holds a NaN or an infinity."),
            (((classes >= 0) & (classes < limit) & (classes == classes.round())).all(), numbered),
        ]
        self.features = jnp.asarray(require_all(features, requirements))
        self.labels = jnp.asarray(classes.astype(np.int32))
        self.arms = int(classes.max()) + 1 if arms is None else limit

    def init(self, key: PRNGKeyArray) -> UInt32[Array, "2"]:
        """The words that decide a run's examples, so that a context and its label go together."""
        return jax.random.bits(key, (2,), jnp.uint32)

    def draw_context(self, state: Array, t: Array, key: PRNGKeyArray) -> Float[Array, "..."]:
        return self.features[self._example(state, t)]

    def losses(
        self, state: Array, t: Array, key: PRNGKeyArray, context: Any = None
    ) -> tuple[Array, Array]:
        label = self.labels[self._example(state, t)]
        losses = (jnp.arange(self.arms, dtype=label.dtype) != label).astype(float)
        return losses, losses

    def _example(self, state: Array, t: Array) -> UInt32[Array, ""]:
        return noise.threefry(state, t, 0)[0] % len(self.labels)


@final
class Linear(Environment):
    """Normal losses whose means are `weights @ context + bias`. They are never clipped.

    The context is uniform on the unit sphere.

    Args:
        weights: of shape (arms, features).
        bias: one number, or one for each arm.
        std: the standard deviation of a loss: one number, or one for each arm.

    >>> environment = jp.bandits.Linear([[1.0, 0.0], [0.0, 1.0]], bias=0.5)
    >>> losses, means = environment.losses(None, 1, jax.random.key(0), jnp.array([1.0, 0.0]))
    >>> print(means)
    [1.5 0.5]
    """

    weights: Float[Array, "arms features"]
    bias: Float[Array, " arms"]
    std: Float[Array, " arms"]

    def __init__(self, weights: ArrayLike, *, bias: ArrayLike = 0.0, std: ArrayLike = 0.1) -> None:
        weights = checked_floats(weights, "weights")
        if weights.ndim != 2 or weights.size == 0:
            raise ValueError(f"`weights` must have shape (arms, features), not {weights.shape}.")
        std = checked_floats(std, "std")
        std = require(std, ~(std < 0).any(), "`std` must be at least 0.")
        self.weights = _finite(weights, "weights", weights.shape)
        self.bias = _finite(checked_floats(bias, "bias"), "bias", weights.shape[:1])
        self.std = _finite(std, "std", weights.shape[:1])

    @property
    def arms(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The number of arms."""
        return len(self.weights)

    def draw_context(self, state: None, t: Array, key: PRNGKeyArray) -> Float[Array, " features"]:
        direction = jax.random.normal(key, self.weights.shape[1:])
        return direction / jnp.linalg.norm(direction)

    def losses(
        self, state: None, t: Array, key: PRNGKeyArray, context: Any = None
    ) -> tuple[Array, Array]:
        x = as_vector(context, self.weights.shape[1])
        means = jnp.dot(self.weights, x, precision="highest") + self.bias
        return means + self.std * jax.random.normal(key, means.shape), means


def _finite(values: Array, name: str, shape: tuple[int, ...]) -> Array:
    if values.shape not in ((), shape):
        raise ValueError(f"`{name}` must be one number or have shape {shape}, not {values.shape}.")
    values = require(values, (abs(values) < np.inf).all(), f"`{name}` holds a NaN or an infinity.")
    return jnp.broadcast_to(values, shape)
