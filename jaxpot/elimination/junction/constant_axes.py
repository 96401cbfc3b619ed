"""Exact inference on factors that ignore some of their variables, as pedigrees often do.

Without those variables the junction tree is narrower, but it no longer holds the joint
distribution of such a factor's variables. That takes a pass per joint state of the ignored ones.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxpot.elimination import flat
from jaxpot.models.model import equal_rows
from jaxpot.regions.structure import Structure

# From flat log-weights to ln Z and the flat marginals.
Summation = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Narrowed:
    """A model without the axes along which its tables are constant.

    Attributes:
        entries: where each entry of its flat vector lies in that of the model it came from.
    """

    def __init__(self, structure: Structure, log_weights: Float[np.ndarray, " entry"]) -> None:
        self._size = len(log_weights)
        self._ignoring = defaultdict(list)
        places = np.arange(self._size)
        scopes, entries = [], []
        groups = flat.tables(structure, log_weights), flat.tables(structure, places)
        for group, tables, where in zip(structure.scopes, *groups, strict=True):
            constant = np.empty(group.shape, np.int8)
            for axis in range(group.shape[1]):
                same = tables == tables.take([0], 1 + axis)
                constant[:, axis] = same.reshape(len(group), -1).all(axis=1)
            constant[constant.all(axis=1), :1] = False  # One variable widens nothing.
            for rows in equal_rows(constant):
                ignored = np.flatnonzero(constant[rows[0]])
                moved = np.moveaxis(where[rows], list(1 + ignored), range(1, 1 + len(ignored)))
                scopes.append(np.delete(group[rows], ignored, axis=1))
                entries.append(moved[:, *[0] * len(ignored)].ravel())
                if len(ignored):
                    for variables, table in zip(
                        group[rows][:, ignored].tolist(), moved, strict=True
                    ):
                        self._ignoring[tuple(variables)].append(table)
        self.structure = Structure(scopes, structure.states)
        self.entries = np.concatenate([*entries, places[flat.table_starts(structure)[-1] :]])
        self.log_weights = log_weights[self.entries]

    def widen(self, marginals: Float[np.ndarray, " entry"]) -> np.ndarray:
        """Marginals for the wider model, with every ignored variable in its first state.

        They are right for the variables, and for the mean of any function of the energies.
        """
        wide = np.zeros(self._size)
        wide[self.entries] = marginals
        return wide

    def joint(self, summed: Summation, log_partition: float, marginals: np.ndarray) -> np.ndarray:
        """The true marginals of the wider model."""
        wide = self.widen(marginals)
        starts = flat.table_starts(self.structure)[-1] + flat.state_starts(self.structure)
        for variables, tables in self._ignoring.items():
            counts = self.structure.states[list(variables)]
            for state in np.ndindex(*counts):
                clamped = self.log_weights.copy()
                for start, count, kept in zip(starts[list(variables)], counts, state, strict=True):
                    clamped[start + np.delete(np.arange(count), kept)] = -np.inf
                log_share, given = summed(clamped)
                part = self.widen(given * np.exp(log_share - log_partition))
                for table in tables:
                    wide[table[state]] = part[table[(0,) * len(state)]]
        return wide


class LazyList(Sequence):
    """A list that is computed when it is first read."""

    def __init__(self, compute: Callable[[], list]) -> None:
        self._items = functools.cache(compute)

    def __getitem__(self, index: Any) -> Any:
        return self._items()[index]

    def __len__(self) -> int:
        return len(self._items())

    def __reduce__(self) -> tuple:
        return list, (self._items(),)

    def __repr__(self) -> str:
        return "[computed when first read]"


jax.tree_util.register_pytree_node(
    LazyList, lambda lazy: (list(lazy), None), lambda _, items: LazyList(lambda: list(items))
)
