"""A user's own kind of factor, from its log partition function."""

import abc
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxpot._backend.short_axes import Reduction, any_of
from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import Requirement
from jaxpot.factors.forbidden import forbidden, is_forbidden
from jaxpot.factors.kinds.arithmetic import Marginals, Scores, normalised, smallest_weight
from jaxpot.factors.kinds.factor import EnergyRange, Factor, PerFactor, States

# Max-product is sum-product at this multiple of the scores and of β.
COLD = 2.0**16


class Custom(Factor):
    r"""Subclass this, and define `log_partition`, for a kind of your own.

    An array field has a row for each factor along its first axis, or a first axis of length 1, or
    is a scalar. Modules and other pytrees in a field are shared by the group. Floats must be
    finite. Mark any field that is not an array as static.

    >>> class ExactlyOne(jp.factors.Custom):
    ...     costs: jax.Array  # (factors, arity): the energy if that bit is the one that is on.
    ...
    ...     def log_partition(self, scores, beta):
    ...         options = jnp.where(jnp.eye(len(scores), dtype=bool), *scores.T[::-1, None])
    ...         return jax.nn.logsumexp(options.sum(axis=1) - beta * self.costs)
    >>> choice = ExactlyOne(-jnp.log(jnp.array([[1.0, 2.0, 5.0]])))
    >>> print(jp.solve(jp.RegionGraph([[[0, 1, 2]]], 2), [choice]).marginals[:, 1].round(3))
    [0.125 0.25  0.625]
    """

    @abc.abstractmethod
    def log_partition(self, scores: Float[Array, "arity state"], beta: Array) -> Float[Array, ""]:
        r"""$\ln \sum_x \exp(\sum_i \text{scores}[i, x_i] - \beta E(x))$, for one factor.

        The fields of `self` hold that factor's row. A state that is ruled out, or that a variable
        does not have, has a huge negative score, so never subtract a score from a sum of them.
        Max-product passes large scores and a large `beta`, so work in logarithms.
        """

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        return {name: getattr(self, name).shape[1:] for name in self._row_names()}

    def _row_names(self) -> list[str]:
        fields = (x for x in dataclasses.fields(self) if not x.metadata.get("static"))
        return [field.name for field in fields if eqx.is_array(getattr(self, field.name))]

    def _requirements(self) -> list[Requirement]:
        # Times β, an infinite energy would be NaN in a derivative, and allowed where β ≤ 0.
        message = "a field is not finite; forbid states with a boolean field and jnp.where"
        floats = filter(eqx.is_inexact_array, jax.tree.leaves(self))
        return [(abs(field) < float("inf"), message) for field in floats]

    def _supported(self, scores: Scores) -> Array:
        return self._marginals(scores, jnp.ones(1, scores.dtype), "logsumexp").allowed

    def _log_partitions(self, scores: Scores, beta: PerFactor) -> Float[Array, " factor"]:
        def of_one(rows: dict[str, Array], scores: Array, beta: Array) -> Array:
            value = self._with(**rows).log_partition(scores, beta)
            if jnp.shape(value):
                raise ValueError(
                    f"{type(self).__name__}.log_partition must return one number, for one factor,"
                    f" not an array of shape {jnp.shape(value)}"
                )
            return jnp.maximum(value, -forbidden(scores.dtype))

        arrays = {name: getattr(self, name) for name in self._row_names()}, scores, beta
        count = max(array.shape[-1] for array in jax.tree.leaves(arrays))
        arrays = jax.tree.map(lambda x: jnp.broadcast_to(x, (*x.shape[:-1], count)), arrays)
        return jax.vmap(of_one, in_axes=-1)(*arrays)

    def _energy(self, state: Array, states: States) -> Array:
        dtype = self._dtype
        is_chosen = lax.broadcasted_iota(state.dtype, (1, max(states), 1), 1) == state[:, None]
        scores = jnp.where(is_chosen, 0, -forbidden(dtype)).astype(dtype)
        energy = -self._log_partitions(scores, jnp.ones(1, dtype))
        return jnp.where(is_forbidden(energy), jnp.inf, energy)

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        exists = jnp.arange(max(states))[None, :, None] < jnp.array(states)[:, None, None]
        scores = jnp.where(exists, 0, -forbidden(like.dtype)).astype(like.dtype)
        least, greatest = (
            -self._log_partitions(scores, jnp.full(1, beta, like.dtype)) / beta
            for beta in (COLD, -COLD)
        )
        least = jnp.where(jnp.abs(least) < COLD, least, 0)
        greatest = jnp.where(jnp.abs(greatest) < COLD, jnp.maximum(greatest, least), least)
        return EnergyRange(least, greatest, jnp.ones(1, bool))

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        scores, offset = normalised(scores, "max")
        if how == "max":
            cold = self._by_clamping(
                jnp.maximum(COLD * scores, -forbidden(scores.dtype)), COLD * beta
            )
            joint = jnp.where(is_forbidden(-cold), cold, cold / COLD)
            # Where a formula in plain weights has overflowed, sum-product has to serve.
            warm = self._by_clamping(scores, beta)
            is_sound = ((joint < jnp.inf) & (is_forbidden(-joint) == is_forbidden(-warm))).all(
                (0, 1)
            )
            joint = jnp.where(is_sound[None, None], joint, warm)
            best = jnp.max(joint, axis=1, keepdims=True)
            return Marginals(joint - best, best[0, 0] + offset)
        totals, pull_back = jax.vjp(lambda scores: self._log_partitions(scores, beta), scores)
        (marginals,), allowed = pull_back(jnp.ones_like(totals)), ~is_forbidden(-scores)
        is_usable = marginals > smallest_weight(scores)
        log_marginals = cond_on_any(
            any_of([allowed & ~is_usable]),
            lambda: self._by_clamping(scores, beta) - totals[None, None],
            lambda: jnp.where(allowed, jnp.log(jnp.where(is_usable, marginals, 1)), scores),
        )
        return Marginals(log_marginals, totals + offset)

    def _by_clamping(self, scores: Scores, beta: PerFactor) -> Scores:
        """ln Z with each variable in each state. It is slow, but no marginal underflows."""
        variables, states = (lax.broadcasted_iota(jnp.int32, scores.shape, k) for k in (0, 1))

        @jax.checkpoint
        def clamped(entry: Array) -> Array:
            variable, state = jnp.divmod(entry, scores.shape[1])
            is_other = (variables == variable) & (states != state)
            return self._log_partitions(jnp.where(is_other, -forbidden(scores.dtype), scores), beta)

        entries = lax.iota(jnp.int32, scores.shape[0] * scores.shape[1])
        return lax.map(clamped, entries).reshape(scores.shape)
