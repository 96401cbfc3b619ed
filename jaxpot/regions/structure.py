"""Which variables there are, and which of them each factor reads."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from jaxpot.checks import WrongType
from jaxpot.regions.sets import sorted_rows

MAX_VARIABLES = 2**27


class Structure:
    """The scopes and state counts of a model, checked, and compared by content.

    It lives on the host, so it stays concrete under `jit`.

    Attributes:
        scopes: one array (factors, arity) for each group of factors.
        states: the number of states of each variable.
        table_shapes: the shape (factors, *states) of each group's energies.
    """

    def __init__(
        self,
        scopes: Sequence[ArrayLike | Sequence[Sequence[int]]],
        states: ArrayLike | Sequence[int],
    ) -> None:
        self.scopes = tuple(
            variable_rows(group, f"scopes[{number}]") for number, group in enumerate(scopes)
        )
        self.states = _state_counts(states, self.scopes)
        self.table_shapes = tuple(map(self._table_shape, range(len(self.scopes))))
        digest = hashlib.sha256(repr(self.table_shapes).encode())
        for array in (self.states, *self.scopes):
            array.flags.writeable = False
            digest.update(array.data)
        self._digest = digest.digest()

    @property
    def variables(self) -> int:
        return len(self.states)

    def check_group_count(self, energies: Any) -> None:
        groups, is_list = len(self.scopes), isinstance(energies, Sequence)
        if not is_list or len(energies) != groups:
            found = len(energies) if is_list else f"a {type(energies).__name__}"
            raise (ValueError if is_list else WrongType)(
                f"energies must be a list of {groups} arrays, one per group of scopes, not {found}"
            )

    def _table_shape(self, number: int) -> tuple[int, ...]:
        group = self.scopes[number]
        check_range(group, self.variables, f"scopes[{number}]")
        if len(group) == 0:
            return (0,) * (1 + group.shape[1])
        shapes = self.states[group]
        if (differs := np.flatnonzero(shapes != shapes[0])).size:
            factor = differs[0] // group.shape[1]
            raise ValueError(
                f"scopes[{number}] mixes table shapes: factor 0 has {shapes[0].tolist()} states and"
                f" factor {factor} has {shapes[factor].tolist()}; give each shape its own group"
            )
        return (len(group), *shapes[0].tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Structure({self.variables} variables, {sum(map(len, self.scopes))} factors)"


def variable_rows(rows: object, name: str) -> Int[np.ndarray, "rows size"]:
    """A private copy of an array whose rows each list distinct variables."""
    wanted = f"{name} must be an int array (count, arity), with one row of variables each"
    try:
        array = np.asarray(rows)
    except ValueError:
        raise ValueError(f"{wanted}, but its rows differ in length") from None
    if array.ndim != 2 or (array.size and array.dtype.kind not in "iu"):
        hint = ""
        if array.ndim == 1 and name.startswith("scopes"):
            hint = "; for a factor on each of these variables, pass variables[:, None]"
            hint += ", and for one group, pass [edges]" if name == "scopes[0]" else ""
        raise ValueError(f"{wanted}, but it is {array.dtype} of shape {array.shape}{hint}")
    array = np.array(array, np.int64, order="C")
    ordered = sorted_rows(array)
    if ordered is not array and (twice := np.argwhere(ordered[:, 1:] == ordered[:, :-1])).size:
        row, column = twice[0]
        raise ValueError(f"row {row} of {name} names variable {ordered[row, column]} twice")
    return array


def check_range(rows: np.ndarray, variables: int, name: str) -> None:
    if (outside := rows[(rows < 0) | (rows >= variables)]).size:
        raise ValueError(f"{name} names variable {outside[0]}, but there are {variables} variables")


def _state_counts(states: object, scopes: Sequence[np.ndarray]) -> Int[np.ndarray, " variable"]:
    counts = np.asarray(states)
    if counts.ndim > 1 or (counts.size and counts.dtype.kind not in "iu"):
        raise ValueError(
            "states must be an int, or one int per variable,"
            f" but it is {counts.dtype} of shape {counts.shape}"
        )
    named = 1 + max((int(group.max(initial=-1)) for group in scopes), default=-1)
    variables = len(counts) if counts.ndim else named
    if variables > MAX_VARIABLES:
        raise ValueError(f"the model has {variables} variables; the limit is {MAX_VARIABLES}")
    counts = np.broadcast_to(counts, (variables,)).astype(np.int64, order="C")
    if (empty := np.flatnonzero(counts < 1)).size:
        raise ValueError(f"variable {empty[0]} has {counts[empty[0]]} states")
    return counts
