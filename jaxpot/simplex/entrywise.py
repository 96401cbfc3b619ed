"""Derivatives of entrywise functions in a parameter that a whole row shares.

Reverse mode would sum over the row for each use of the parameter, and store the terms of every sum.
The derivative along 1, taken in forward mode, needs one sum.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpot.simplex.derived import is_zero, parameter_tangent, times_slope
from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.rows import Entries, PerRow


def entrywise(
    function: Callable[..., Entries], potential: AbstractPotential, *arrays: Any
) -> Entries:
    """`function(potential, *arrays)`, which must act entry by entry and close over no array."""
    if potential._has_one_parameter_per_row and jax.tree.leaves(potential):
        return _entrywise(potential, arrays, function=function)
    return function(potential, *arrays)


def slope_in_parameter(
    function: Callable[[Any], Entries], potential: AbstractPotential, d_potential: Any
) -> tuple[Entries, PerRow]:
    """The derivative of `function(potential)` in its parameter, and the parameter's tangent."""
    (d_parameter,) = jax.tree.leaves(d_potential)
    unit = jax.tree.map(jnp.ones_like, d_potential)
    return parameter_tangent(function, potential, unit), d_parameter


@eqx.filter_custom_jvp
def _entrywise(potential: AbstractPotential, arrays: tuple, *, function: Callable) -> Entries:
    return function(potential, *arrays)


@_entrywise.def_jvp
def _entrywise_jvp(primals: tuple, tangents: tuple, *, function: Callable) -> tuple:
    (potential, arrays), (d_potential, d_arrays) = primals, tangents
    value = _entrywise(potential, arrays, function=function)
    d_value = jnp.zeros_like(value)
    if not is_zero(d_arrays):
        d_value += parameter_tangent(lambda x: function(potential, *x), arrays, d_arrays)
    if not is_zero(d_potential):
        slope, d_parameter = slope_in_parameter(
            lambda p: function(p, *arrays), potential, d_potential
        )
        d_value += times_slope(d_parameter, slope)
    return value, d_value
