"""A model's numbers as one vector: each group's tables, and then one entry per variable and state.

The last part holds the evidence in a vector of log-weights, and the variables' own marginals in a
vector of marginals.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
from jaxtyping import Array, Bool, Int

from jaxpot.inference.solution import Solution
from jaxpot.inference.status import Status
from jaxpot.regions.structure import Structure

MAX_MARGINALS = 2**28
# A smaller probability is too near the end of float64's range to keep its digits or be divided by.
LEAST_PROBABILITY = 1e-290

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


def open_mesh(starts: Int[np.ndarray, "factor arity"], shape: tuple[int, ...]) -> list[np.ndarray]:
    """For each axis of some tables, its start plus its states, shaped to broadcast with them."""
    starts = starts.T.reshape(*starts.T.shape, *[1] * len(shape))
    return [
        start + states for start, states in zip(starts, np.indices(shape, sparse=True), strict=True)
    ]


def agreeing(structure: Structure, evidence: Any) -> Any:
    """Which states the evidence allows, in NumPy or JAX."""
    variable = np.repeat(np.arange(structure.variables), structure.states)
    observed = evidence[variable]
    return (observed < 0) | (
        observed == np.arange(len(variable)) - state_starts(structure)[variable]
    )


def tables(structure: Structure, vector: Vector) -> list[Vector]:
    spans = zip(itertools.pairwise(table_starts(structure)), structure.table_shapes, strict=True)
    return [vector[start:end].reshape(shape) for (start, end), shape in spans]


def shaped_like(energies: Sequence[Vector], vector: Vector) -> list[Vector]:
    """As `tables`, for results. A group with no factors has a shape that no structure knows."""
    starts = itertools.accumulate((table.size for table in energies), initial=0)
    spans = zip(itertools.pairwise(starts), energies, strict=True)
    return [vector[start:end].reshape(table.shape) for (start, end), table in spans]


class Selector:
    """The entry that a joint state selects in each table, and in each variable's own part.

    Attributes:
        starts: where each table starts.
        table_of: the table that each entry of a flat vector lies in.
    """

    def __init__(self, structure: Structure) -> None:
        scopes = [*structure.scopes, np.arange(structure.variables)[:, None]]
        shapes = [shape[1:] for shape in structure.table_shapes]
        counts = list(map(len, structure.scopes))
        sizes = np.append(np.repeat(list(map(math.prod, shapes)), counts), structure.states)
        sizes = sizes.astype(int)
        arities = np.repeat([group.shape[1] for group in scopes], list(map(len, scopes)))
        steps = [
            np.tile(np.array(strides((1, *shape))[1:], int), len(group))
            for shape, group in zip([*shapes, (1,)], scopes, strict=True)
        ]
        columns = np.concatenate([group.ravel() for group in scopes])
        self._strides = scipy.sparse.csr_array(
            (np.concatenate(steps), columns, np.append(0, np.cumsum(arities))),
            shape=(len(sizes), structure.variables),
        )
        self.starts = np.cumsum(sizes) - sizes
        self.table_of = np.repeat(np.arange(len(sizes)), sizes)

    def offsets(self, states: Int[np.ndarray, "variable count"]) -> Int[np.ndarray, "table count"]:
        return self._strides @ states

    def entries(self, states: Int[np.ndarray, "variable count"]) -> Int[np.ndarray, "table count"]:
        entries = self.offsets(states)
        entries += self.starts[:, None]
        return entries

    def normalised(self, vector: np.ndarray) -> np.ndarray:
        """Each table divided by its sum, which must be positive."""
        return vector / np.add.reduceat(vector, self.starts)[self.table_of]


def has_state(structure: Structure) -> Bool[np.ndarray, "variable most"]:
    return np.arange(structure.states.max(initial=1)) < structure.states[:, None]


def padded_states(structure: Structure, vector: Vector) -> Vector:
    """The part for the states, as a matrix (variables, most states) padded with zeros."""
    exists, states = has_state(structure), vector[table_starts(structure)[-1] :]
    if exists.all():
        return states.reshape(exists.shape)
    return states[exists.cumsum().reshape(exists.shape) - 1] * exists


def logarithms(probabilities: np.ndarray) -> np.ndarray:
    """At most 0, and -inf below `LEAST_PROBABILITY`."""
    logs = np.log(np.clip(probabilities, LEAST_PROBABILITY, 1))
    logs[probabilities < LEAST_PROBABILITY] = -np.inf
    return logs


def padded_logs(xp: ModuleType, structure: Structure, logs: Any) -> Any:
    """A logarithm for each state, as a matrix (variables, most states) padded with -inf."""
    exists = has_state(structure)
    if exists.all():
        return logs.reshape(exists.shape)
    return xp.where(exists, logs[exists.cumsum().reshape(exists.shape) - 1], -xp.inf)


def solution(
    xp: ModuleType,
    structure: Structure,
    energies: Sequence[Any],
    beta: Any,
    log_partition: Any,
    entropy: Any,
    marginals: Any,
    status: Any,
    log_marginals: Any = None,
) -> Solution:
    """An exact `Solution` in NumPy or JAX. After a failure, the numbers given must be zeros.

    In float32, the states' `log_marginals` must be given too.
    """
    if log_marginals is None:
        log_marginals = logarithms(marginals[table_starts(structure)[-1] :])
    failed = (status == Status.IMPOSSIBLE) | (status == Status.INVALID)
    nan_if_invalid = xp.where(status == Status.INVALID, xp.nan, xp.zeros_like(log_partition))
    marginals = marginals + nan_if_invalid
    factor_marginals = shaped_like(energies, marginals)
    means = (
        xp.sum(p * xp.where(xp.isfinite(table), table, 0))
        for p, table in zip(factor_marginals, energies, strict=True)
    )
    # Infinities are added last, so that they reach no derivative of another field.
    beta_is_zero = beta == 0
    scale = xp.where(beta_is_zero | (status == Status.INVALID), 1, beta)
    infinity = xp.where(failed, xp.sign(scale) * xp.inf, xp.where(beta_is_zero, -xp.inf, 0))
    return Solution(
        marginals=padded_states(structure, marginals),
        log_marginals=padded_logs(xp, structure, log_marginals + nan_if_invalid),
        factor_marginals=factor_marginals,
        log_partition=log_partition + nan_if_invalid + xp.where(failed, -xp.inf, 0),
        free_energy=-log_partition / scale + nan_if_invalid + infinity,
        energy=nan_if_invalid + sum(means),
        entropy=entropy + nan_if_invalid,
        status=xp.asarray(status),
        steps=xp.zeros((), np.int32),
        residual=xp.zeros_like(log_partition),
        exact=True,
        method="a junction tree",
    )


def check_marginals_fit(structure: Structure) -> None:
    if structure.variables * (most := int(structure.states.max(initial=1))) > MAX_MARGINALS:
        raise ValueError(
            f"the marginals of {structure.variables} variables with up to {most} states"
            f" exceed the limit of {MAX_MARGINALS} entries"
        )
