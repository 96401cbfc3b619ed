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
_FULL_STEPS = 20
# A feature counts towards its statistics as if it lay within this many scales of its centre.
_CLIP = 4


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


class Standardizer(NamedTuple):
    """Each feature's running centre and scale, which an outlier hardly moves.

    The scale is the mean distance from the centre over the rounds in which the feature changed.
    Over all rounds it would be tiny for a rare feature, which would then drown the others.
    """

    centre: Float[Array, " features"]
    scale: Float[Array, " features"]
    changes: Float[Array, " features"]
    previous: Float[Array, " features"]

    def after(self, x: Float[Array, " features"], seen: Int[Array, ""]) -> "Standardizer":
        """The statistics with `x` among them, when they hold `seen` contexts."""
        # The n-th term of a mean has weight n, so that an outlier at the start is soon forgotten.
        limit = jnp.where(self.scale > 0, _CLIP * self.scale, jnp.inf)
        deviation = jnp.clip(x - self.centre, -limit, limit)
        centre = self.centre + deviation * (2 / (seen.astype(float) + 2))
        changed = (seen > 0) & ((x != self.previous) | (abs(deviation) == limit))
        weight = jnp.where(changed, 2 / (self.changes + 2), 0)
        scale = self.scale + weight * (abs(deviation) - self.scale)
        return Standardizer(centre, scale, self.changes + changed.astype(float), x)

    def __call__(self, x: Float[Array, " features"]) -> Float[Array, " features"]:
        return (x - self.centre) / jnp.where(self.scale > 0, self.scale, 1)


class LinearFit(NamedTuple):
    """Each arm's linear model of the standardised context, and its number of losses."""

    weights: Float[Array, "arms features"]
    bias: Float[Array, " arms"]
    pulls: Int[Array, " arms"]
    least_loss: Float[Array, ""]
    standardizer: Standardizer


@final
class LeastMeanSquares(Regressor):
    """A linear model, trained by normalised least mean squares. It has no rate to tune.

    Features are standardised, so their units and origins do not matter. A step then removes a set
    share of the error. An untried arm is expected to have the least loss seen so far, so the origin
    of the losses does not matter either.
    """

    features: int = eqx.field(static=True)

    def init(self, arms: int) -> LinearFit:
        weights, pulls = jnp.zeros((arms, self.features)), jnp.zeros(arms, jnp.int32)
        standardizer = Standardizer(*(jnp.zeros(self.features) for _ in Standardizer._fields))
        return LinearFit(weights, jnp.zeros(arms), pulls, jnp.zeros(()), standardizer)

    def predict(self, state: ContextualState, context: Any) -> PerArm:
        _, scaled = self._standardized(state, context)
        return row_dots(state.fit.weights, scaled) + state.fit.bias

    def update(self, state: ContextualState, arm: Array, loss: Array, context: Any) -> LinearFit:
        fit, (standardizer, scaled) = state.fit, self._standardized(state, context)
        played, pulls = jnp.arange(state.arms, dtype=arm.dtype) == arm, fit.pulls.astype(float)
        # The least loss counts as one more loss of every arm.
        least = jnp.where(state.updates > 0, jnp.minimum(fit.least_loss, loss), loss)
        shift = (least - fit.least_loss) / (1 + pulls)
        # The square of a constant feature. It grows with the others, or the bias would lag.
        constant = self.features**0.5
        errors = (loss - (self.predict(state, context) + shift)) * played.astype(float)
        share = jax.lax.rsqrt(1 + pulls / _FULL_STEPS)
        steps = share * errors / (row_dots(scaled, scaled) + constant)
        weights, bias = fit.weights + jnp.outer(steps, scaled), fit.bias + shift + steps * constant
        return LinearFit(weights, bias, fit.pulls + played.astype(jnp.int32), least, standardizer)

    def _standardized(self, state: ContextualState, context: Any) -> tuple[Standardizer, Array]:
        x = as_vector(context, self.features)
        standardizer = state.fit.standardizer.after(x, state.updates)
        return standardizer, standardizer(x)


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
