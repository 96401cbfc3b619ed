"""The interface of every kind of structured factor."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.short_axes import Reduction
from jaxpot._errors import Requirement, is_traced, require_all
from jaxpot.factors.kinds.arithmetic import FastOdds, Marginals, Odds, Scores
from jaxpot.printing import Brief

States = tuple[int, ...]
PerFactor = Float[Array, "#factor"]


class EnergyRange(NamedTuple):
    """About the least and the greatest finite energy, and whether any state is forbidden."""

    least: PerFactor
    greatest: PerFactor
    has_zeros: Bool[Array, "#factor"]

    def times(self, factor: Array) -> "EnergyRange":
        ends = factor * self.least, factor * self.greatest
        return EnergyRange(jnp.minimum(*ends), jnp.maximum(*ends), self.has_zeros)


class Factor(Brief):
    """The base of every kind. For a kind of your own, subclass `jp.factors.Custom`.

    One module stands for a whole group of factors. Each field has a row for each factor, or
    broadcasts over them. Float fields are differentiable.

    >>> graph = jp.RegionGraph([[[0, 1], [1, 2]]], 3)
    >>> found = jp.solve(graph, [jp.factors.Potts([0.0, np.log(2)])])
    >>> found.factor_marginals[0]  # The derivative of the free energy, here P(x ≠ y).
    Potts(weight=[0.6667, 0.5])
    """

    def __check_init__(self) -> None:
        _check_values(self, self._name)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        """The shape of a factor's row, where that is not one number. It checks the `states`."""
        return {}

    def _row_names(self) -> list[str]:
        """The fields that have a row for each factor."""
        return [field.name for field in dataclasses.fields(self)]

    def _requirements(self) -> list[Requirement]:
        """Conditions on the values of the fields, which may be NumPy's or JAX's arrays."""
        return []

    def _holds_at_any_beta(self) -> Bool[Array, ""] | bool:
        """Whether `_marginals` is right at a β other than 1."""
        return True

    def _arranged(self, count: int, states: States) -> Self:
        """With the factors on the last axis of each row field, which has length 1 or `count`."""
        shapes = self._row_shapes(states)

        def field(name: str) -> Array:
            rows, shape = getattr(self, name), (count, *shapes.get(name, ()))
            given = (1,) * (len(shape) - rows.ndim) + rows.shape
            if len(given) > len(shape) or any(
                x not in (1, y) for x, y in zip(given, shape, strict=True)
            ):
                raise ValueError(
                    f"has {name} of shape {rows.shape}, which does not broadcast to {shape}; give"
                    f" a row for each of its {count} factors, or one for all, and use jax.vmap for"
                    " a batch"
                )
            return jnp.moveaxis(jnp.broadcast_to(rows, (given[0], *shape[1:])), 0, -1)

        return self._with(**{name: field(name) for name in self._row_names()})

    # The methods below are called on a module that is `_arranged`.

    @abc.abstractmethod
    def _energy(self, state: Int[Array, "arity factor"], states: States) -> Float[Array, " factor"]:
        """inf where the state is forbidden."""

    @abc.abstractmethod
    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        """It steers the solver, and changes no equilibrium. `like` has the type of the floats."""

    @abc.abstractmethod
    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        """Right in the logarithms, however rare a state is."""

    def _fast_odds(self, incoming: Odds) -> FastOdds | None:
        """Sum-product on log-odds, if there is a faster way. It need not be differentiable."""
        return None

    @property
    def _forbids_alone(self) -> bool:
        """Whether its zeros may rule out a variable's state, with nothing else ruled out."""
        return True

    def _supported(self, scores: Scores) -> Bool[Array, "arity state factor"]:
        """Whether a state is part of some joint state that the factor and the scores allow."""
        return self._marginals(scores, jnp.ones(1, scores.dtype), "max").allowed

    @property
    def _pads(self) -> bool:
        """Whether `_padded` is right, so that groups of several arities can share a block."""
        return False

    def _padded(self, extra: int) -> Self:
        """The same factors, with more variables in front that are always in state 0."""
        return self

    def _is_valid(self) -> Bool[Array, ""]:
        holds = (jnp.all(each) for each, _ in self._requirements())
        return functools.reduce(jnp.logical_and, holds, jnp.array(True))

    def _map_rows(self, function: Callable[[Array], Any]) -> Self:
        return self._with(**{name: function(getattr(self, name)) for name in self._row_names()})

    @property
    def _dtype(self) -> DTypeLike:
        with jax.numpy_dtype_promotion("standard"):
            floats = filter(eqx.is_inexact_array, jax.tree.leaves(self))
            return jnp.promote_types(jnp.result_type(float, *floats), jnp.float32)

    def _as_type(self, dtype: DTypeLike) -> Self:
        return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, self)

    def _with(self, **fields: Any) -> Self:
        """A copy with other values, which are not checked."""
        return eqx.tree_at(lambda own: [getattr(own, x) for x in fields], self, [*fields.values()])


def checked_factor(factor: Factor, number: int, shape: tuple[int, ...]) -> Factor:
    """The module of group `number`, whose tables would have `shape`, with arrays for numbers."""
    name = name_of(factor, number)
    factor = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, factor)
    try:
        if shape[0]:
            _arrange.eval_shape(factor, shape[0], shape[1:])
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None
    _check_values(factor, name)
    return factor


def name_of(factor: Factor, number: int) -> str:
    return f"{factor._name} in energies[{number}]"


def on_host(factor: Factor) -> Factor:
    """With NumPy's arrays if its values are known, so that tests of them are known too."""
    leaves = jax.tree.leaves(factor)
    if is_traced(leaves) or not all(getattr(x, "is_fully_addressable", True) for x in leaves):
        return factor
    return jax.tree.map(np.asarray, factor)


# Traced once for each kind and shape, which checks the shapes at no cost to later calls.
_arrange = jax.jit(lambda factor, *sizes: factor._arranged(*sizes), static_argnums=(1, 2))


def _check_values(factor: Factor, name: str) -> None:
    """Raise if the fields are known, and break a requirement."""
    if (known := on_host(factor)) is not factor:
        require_all(None, [(holds, f"{name}: {text}") for holds, text in known._requirements()])


def as_floats(value: Any) -> Array:
    """A field of floats. A Python number takes the precision of the other energies."""
    array = jnp.asarray(float(value) if isinstance(value, int) else value)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)


def is_energy(values: Array) -> Bool[Array, "..."]:
    """Neither NaN nor -inf."""
    return values > -np.inf


def finite_range(energies: Float[Array, "entry factor"]) -> EnergyRange:
    allowed = energies < jnp.inf
    least = jnp.min(energies, axis=0)
    least = jnp.where(least < jnp.inf, least, 0)
    greatest = jnp.max(jnp.where(allowed, energies, least[None]), axis=0)
    return EnergyRange(least, greatest, ~allowed.all(axis=0))


def constraint_range(like: Array) -> EnergyRange:
    """For a kind whose energies are 0 or inf."""
    zero = jnp.zeros(1, like.dtype)
    return EnergyRange(zero, zero, jnp.ones(1, bool))


def check_binary(states: States) -> None:
    if set(states) != {2}:
        other = next(count for count in states if count != 2)
        raise ValueError(
            f"needs binary variables, but one has {other} states; give them states=2, or use a"
            " table or jp.factors.Custom"
        )
