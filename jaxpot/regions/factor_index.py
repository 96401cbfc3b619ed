"""Where each factor's energy is, for a joint state of the variables."""

import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import numpy as np
from jaxtyping import Array, Int

from jaxpot.regions.indexing import indices, take
from jaxpot.regions.structure import Structure
from jaxpot.regions.terms import Terms

# An array of one number stands for that number on every factor.
PerFactor = Int[Array, "#factor"]


@final
class FactorList(eqx.Module):
    """Factors of any shapes. One with fewer axes than the others repeats its last variable.

    Attributes:
        variables: for each axis, the variable on it.
        strides: for each axis, its stride in the factor's table, or 0 if it is a repeat.
        number: the factor's place among all those of `ScaledEnergies.factor_tables`.
        size: the entries of its table.
        first: the place of its first entry, once those arrays are joined.
        step: the distance there from one of its entries to the next.
    """

    variables: tuple[Int[Array, " factor"], ...]
    strides: tuple[PerFactor, ...]
    number: Int[Array, " factor"]
    size: PerFactor
    first: Int[Array, " factor"]
    step: PerFactor

    def energies(self, joined: Array, states: Int[Array, "sample variable"]) -> Array:
        """Each factor's energy in each joint state, as (sample, factor)."""
        axes = zip(self.variables, self.strides, strict=True)
        entries = sum(take(states, (slice(None), each)) * stride[None] for each, stride in axes)
        return take(joined, self.first[None] + entries * self.step[None])


@final
class FactorIndex(eqx.Module):
    """The factors of one, of two and of more variables, in a list each if there are any.

    Attributes:
        states: the number of states of each variable.
        widest_rest: the most joint states that a factor has, outside two of its axes.
    """

    lists: tuple[FactorList, ...]
    states: Int[Array, " variable"]
    widest_rest: int = eqx.field(static=True)

    def __init__(self, structure: Structure, terms: Terms, devices: int = 1) -> None:
        """On several `devices`, every group and the variables are padded to split evenly."""
        packed = terms.pack.groups if terms.pack else ()
        rows: dict[int, list[_Rows]] = {1: [], 2: [], 3: []}
        number = first = self.widest_rest = 0
        for group in (*terms.unpacked, *(terms.structured[k][0][0] for k in terms.listed), *packed):
            count, *shape = structure.table_shapes[group]
            count, size = count + -count % devices, math.prod(shape)
            if count and shape:
                scopes = np.pad(
                    structure.scopes[group], [(0, -len(structure.scopes[group]) % devices), (0, 0)]
                )
                spacing, step = (size, 1) if group in packed else (1, count)
                places = number + np.arange(count), size, first + spacing * np.arange(count), step
                rows[min(len(shape), 3)].append((scopes, shape, places))
                self.widest_rest = max(self.widest_rest, size // math.prod(sorted(shape)[:2]))
            number, first = number + count, first + count * size
        self.lists = tuple(_factor_list(each, devices == 1) for each in rows.values() if each)
        self.states = indices(
            np.pad(structure.states, (0, -structure.variables % devices), constant_values=1)
        )

    @property
    def couplings(self) -> tuple[FactorList, ...]:
        """The lists of factors that join variables."""
        return tuple(each for each in self.lists if len(each.variables) > 1)


# A group's scopes, its table shape, and the last four fields of a `FactorList`.
_Rows = tuple[np.ndarray, list[int], tuple]


def _factor_list(groups: Sequence[_Rows], compact: bool) -> FactorList:
    def joined(parts: Sequence[np.ndarray | int]) -> Array:
        if compact and all(isinstance(part, int) and part == parts[0] for part in parts):
            return indices(np.array(parts[:1]))
        counts = (len(scopes) for scopes, _, _ in groups)
        return indices(np.concatenate(list(map(np.broadcast_to, parts, counts)), dtype=np.int32))

    axes = range(max(len(shape) for _, shape, _ in groups))
    variables = (
        joined([scopes[:, min(k, len(shape) - 1)] for scopes, shape, _ in groups]) for k in axes
    )
    strides = (
        joined([math.prod(shape[k + 1 :]) * (k < len(shape)) for _, shape, _ in groups])
        for k in axes
    )
    places = map(joined, zip(*(places for _, _, places in groups), strict=True))
    return FactorList(tuple(variables), tuple(strides), *places)
