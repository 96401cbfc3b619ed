"""The energies of joint states, from tables and structured factors alike."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot.factors.kinds.factor import Factor
from jaxpot.inference.inputs import Inputs
from jaxpot.inference.scaling import ScaledEnergies
from jaxpot.regions.operators import Slots
from jaxpot.regions.structure import Structure


def group_energies(
    structure: Structure, energies: Sequence[Any], rows: Int[Array, "sample variable"]
) -> list[Float[Array, "sample factor"]]:
    """For each group that has any factors, their energies in each sample."""

    def of_group(scopes: np.ndarray, shape: tuple[int, ...], group: Any) -> Array:
        if not isinstance(group, Factor):
            factors = np.arange(len(scopes), dtype=np.int32)[None]
            return group[factors, *(rows[:, column] for column in scopes.T)]
        arranged = group._arranged(len(scopes), shape[1:])
        energy = functools.partial(arranged._energy, states=shape[1:])
        return jnp.where(arranged._is_valid(), jax.vmap(energy)(rows[:, scopes.T]), jnp.nan)

    groups = zip(structure.scopes, structure.table_shapes, energies, strict=True)
    return [of_group(*each) for each in groups if len(each[0])]


def penalties(inputs: Inputs, state: Int[Array, " variable"]) -> Slots:
    """On each entry of each slot, how many of its variables differ from `state`."""
    operators, terms, dtype = inputs.operators, inputs.terms, inputs.beta.dtype
    *others, shape = terms.shapes
    differs = (state[None] != lax.broadcasted_iota(state.dtype, shape, 0)).astype(dtype)
    tables = [*(jnp.zeros(each, dtype) for each in others), differs]
    return operators.below(operators.zeta(terms.add_to(operators.zero_tables(dtype), tables)))


def unlisted_energies(
    inputs: Inputs, scaled: ScaledEnergies, state: Int[Array, " variable"]
) -> list[Float[Array, " factor"]]:
    """βE of the structured factors that are too large to be among the `factor_tables`."""
    blocks = inputs.operators.structured
    if not inputs.terms.unlisted:
        return []
    slots = penalties(inputs, state)[-len(blocks) :]
    return [scaled.structured[k].energies(blocks[k], slots[k]) for k in inputs.terms.unlisted]


def on_variables(inputs: Inputs, tables: Sequence[Array]) -> Float[Array, "state variable"]:
    """Each variable's region summed onto that variable, with 0 past its last state."""
    like = [jnp.zeros(shape, inputs.beta.dtype) for shape in inputs.terms.shapes]
    return inputs.terms.marginals(tuple(tables), like)[-1]
