"""Online regressions of each arm's loss on the context."""

import abc
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxpot._backend.row_dots import row_dots
from jaxpot.online.arms import PerArm, Sum
from jaxpot.online.contextual import ContextualState, applied, as_vector
from jaxpot.printing import Brief

# After this many losses of an arm, the steps of its linear model start to shrink.
_FULL_STEPS = 30


class Regressor(Brief):
    """Predicts the loss of every arm, and learns from that of one. It keeps `state.fit`."""

    @abc.abstractmethod
    def init(self, arms: int) -> Any:
        """The fit before any loss."""

    @abc.abstractmethod
    def predict(self, state: ContextualState, context: Any) -> PerArm:
        """The loss that it expects of each arm."""

    @abc.abstractmethod
    def update(self, state: ContextualState, arm: Array, loss: Array, context: Any) -> Any:
        """The fit after one more loss."""


class LinearFit(NamedTuple):
    """A linear model of (context - centre) / radius for each arm, and its number of losses."""

    weights: Float[Array, "arms features"]
    bias: Float[Array, " arms"]
    pulls: Int[Array, " arms"]
    centre: Float[Array, " features"]
    radius: Float[Array, " features"]


@final
class LeastMeanSquares(Regressor):
    """A linear model, trained by normalised least mean squares. It has no rate to tune.

    Each feature is centred on its running mean and divided by its greatest distance from that, so
    its unit and origin do not matter. A step then removes a set share of the error.
    """

    features: int = eqx.field(static=True)

    def init(self, arms: int) -> LinearFit:
        weights, pulls = jnp.zeros((arms, self.features)), jnp.zeros(arms, jnp.int32)
        centre, radius = jnp.zeros(self.features), jnp.zeros(self.features)
        return LinearFit(weights, jnp.zeros(arms), pulls, centre, radius)

    def predict(self, state: ContextualState, context: Any) -> PerArm:
        fit, scaled = self._rescaled(state, context)
        return row_dots(fit.weights, scaled) + fit.bias

    def update(self, state: ContextualState, arm: Array, loss: Array, context: Any) -> LinearFit:
        fit, scaled = self._rescaled(state, context)
        played = jnp.arange(state.arms, dtype=arm.dtype) == arm
        share = jax.lax.rsqrt(1 + fit.pulls.astype(float) / _FULL_STEPS)
        # The square of a constant feature. It grows with the others, or the bias would lag.
        constant = self.features**0.5 / 4
        errors = (loss - self.predict(state, context)) * played.astype(float)
        steps = share * errors / (row_dots(scaled, scaled) + constant)
        return fit._replace(
            weights=fit.weights + jnp.outer(steps, scaled),
            bias=fit.bias + steps * constant,
            pulls=fit.pulls + played.astype(jnp.int32),
        )

    def _rescaled(self, state: ContextualState, context: Any) -> tuple[LinearFit, Array]:
        """The fit with this context among its statistics, and the context within [-1, 1]."""
        fit, x = state.fit, as_vector(context, self.features)
        centre = fit.centre + (x - fit.centre) / (state.updates + 1).astype(float)
        radius = jnp.maximum(fit.radius, abs(x - centre))
        scaled = (x - centre) / jnp.where(radius > 0, radius, 1)
        return fit._replace(centre=centre, radius=radius), scaled


class ModelFit(NamedTuple):
    """The trainable arrays of a model, and the state of its optimiser."""

    parameters: Any
    optimizer: Any


@final
class GradientDescent(Regressor):
    """Any model, which takes one step of an optimiser on half the squared error of each loss."""

    model: Any
    optimizer: Any = eqx.field(repr=False)

    def init(self, arms: int) -> ModelFit:
        parameters = eqx.filter(self.model, eqx.is_inexact_array)
        return ModelFit(parameters, self.optimizer.init(parameters))

    def predict(self, state: ContextualState, context: Any) -> PerArm:
        return self._outputs(state.fit.parameters, context, state.arms)

    def update(self, state: ContextualState, arm: Array, loss: Array, context: Any) -> ModelFit:
        def objective(parameters: Any) -> Float[Array, ""]:
            return (self._outputs(parameters, context, state.arms)[arm] - loss) ** 2 / 2

        parameters, memory = state.fit
        value, gradient = jax.value_and_grad(objective)(parameters)
        # Polyak's steps and line searches ask for these.
        extras: Any = {"value": value, "grad": gradient, "value_fn": objective}
        optimizer = optax.with_extra_args_support(self.optimizer)
        steps, memory = optimizer.update(gradient, memory, parameters, **extras)
        return ModelFit(optax.apply_updates(parameters, steps), memory)

    def _outputs(self, parameters: Any, context: Any, arms: int) -> PerArm:
        model = eqx.nn.inference_mode(eqx.combine(parameters, self.model))
        return applied(model, "model", context, (arms,))

    def _shown(self) -> dict[str, Any]:
        return {"model": type(self.model)}


class RidgeFit(NamedTuple):
    """Each arm's weights, with the bias last, and a triangular S whose SᵀS is their covariance."""

    weights: Sum
    root: Sum


@final
class Ridge(Regressor):
    """Exact ridge regression for each arm, on the context and a constant 1.

    The covariance, which is the inverse of the regularised Gram matrix, is kept as a triangular
    square root and updated by Carlson's method. That never subtracts on the diagonal, so it stays
    positive definite whatever the scales of the features.
    """

    features: int = eqx.field(static=True)
    regularization: Float[Array, ""]

    def init(self, arms: int) -> RidgeFit:
        size = self.features + 1
        root = jnp.tile(jnp.eye(size) * self.regularization**-0.5, (arms, 1, 1))
        return RidgeFit(Sum.zeros((arms, size)), Sum(root, jnp.zeros_like(root)))

    def predict(self, state: ContextualState, context: Any) -> PerArm:
        return row_dots(state.fit.weights.value, self._extended(context))

    def widths(self, state: ContextualState, context: Any) -> PerArm:
        """The standard error of each prediction, for noise of variance 1."""
        return jnp.linalg.norm(row_dots(state.fit.root.value, self._extended(context)), axis=-1)

    def update(self, state: ContextualState, arm: Array, loss: Array, context: Any) -> RidgeFit:
        x = self._extended(context)
        weights, root = jax.tree.map(lambda by_arm: by_arm[arm], state.fit)
        whitened = row_dots(root.value, x)[:, None]
        # The variance of the loss, and its covariance with the weights, built up row by row.
        variances = 1 + jnp.cumsum(whitened**2, axis=0)
        covariances = jnp.cumsum(whitened * root.value, axis=0)
        after, before = jnp.sqrt(variances), jnp.sqrt(_previous_rows(variances, 1))

        # Each row is scaled by before / after. Late in a run that is too near 1 for one float.
        shrinkage = whitened / after * (whitened / (after + before))
        slight = shrinkage < 0.5
        root = jax.tree.map(lambda part: part * jnp.where(slight, 1, before / after), root)
        change = jnp.where(slight, shrinkage, 0) * root.value
        change += whitened / after / before * _previous_rows(covariances, 0)

        gain = covariances[-1] / variances[-1]
        fit = RidgeFit(weights.add(gain * (loss - row_dots(weights.value, x))), root.add(-change))
        return jax.tree.map(lambda by_arm, new: by_arm.at[arm].set(new), state.fit, fit)

    def _extended(self, context: Any) -> Float[Array, " features+1"]:
        return jnp.append(as_vector(context, self.features), 1.0)


def _previous_rows(x: Array, first: float) -> Array:
    return jnp.concatenate([jnp.full_like(x[:1], first), x[:-1]])
