"""A model's numbers as one vector: each group's tables, and then one entry per variable and state.

The last part holds the evidence in a vector of log-weights, and the variables' own laws in a
vector of marginals.
"""

import itertools
import math
import operator
from typing import TypeVar

import numpy as np
from jaxtyping import Array, Bool, Int

from jaxpot.regions.structure import Structure

MAX_MARGINALS = 2**28

Vector = TypeVar("Vector", np.ndarray, Array)


def size(structure: Structure) -> int:
    return table_starts(structure)[-1] + int(structure.states.sum())


def table_starts(structure: Structure) -> list[int]:
    """Where each group starts, and then where the states do."""
    return list(itertools.accumulate(map(math.prod, structure.table_shapes), initial=0))


def state_starts(structure: Structure) -> Int[np.ndarray, " variable"]:
    """Where each variable starts, within the states."""
    return np.cumsum(structure.states) - structure.states


def strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1]


def agreeing(structure: Structure, evidence: Vector) -> Bool[Vector, " state"]:
    """Which states the evidence allows."""
    variable = np.repeat(np.arange(structure.variables), structure.states)
    observed = evidence[variable]
    return (observed < 0) | (observed == np.arange(len(variable)) - state_starts(structure)[variable])


def split(structure: Structure, vector: Vector) -> tuple[list[Vector], Vector]:
    """The tables, and the states as a matrix (variables, most states) padded with zeros."""
    starts = table_starts(structure)
    spans = zip(itertools.pairwise(starts), structure.table_shapes, strict=True)
    tables = [vector[start:end].reshape(shape) for (start, end), shape in spans]
    state = np.arange(structure.states.max(initial=1))
    exists = state < structure.states[:, None]
    if exists.all():
        return tables, vector[starts[-1] :].reshape(exists.shape)
    where = np.where(exists, starts[-1] + state_starts(structure)[:, None] + state, 0)
    return tables, vector[where] * exists


def check_marginals_fit(structure: Structure) -> None:
    if structure.variables * (most := int(structure.states.max(initial=1))) > MAX_MARGINALS:
        raise ValueError(
            f"the marginals of {structure.variables} variables with up to {most} states"
            f" exceed the limit of {MAX_MARGINALS} entries"
        )
