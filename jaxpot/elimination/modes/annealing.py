"""Simulated annealing of many joint states at once."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxpot.elimination import flat
from jaxpot.elimination.modes.colouring import colours
from jaxpot.elimination.modes.problem import JointState, ModeProblem, PerState, from_peak
from jaxpot.models.model import equal_rows
from jaxpot.regions.clusters import neighbours
from jaxpot.regions.sets import Family

Replicas = Int[np.ndarray, "variable replica"]


class _Sites(NamedTuple):
    """Variables with equally many states that share no factor.

    For each of their factors, `first + strides @ state` is the row of `rows` that holds the
    factor's log-weights for the variable's states. `total` adds those up for each variable.
    """

    variables: Int[np.ndarray, " site"]
    rows: Float[np.ndarray, "row state"]
    first: Int[np.ndarray, "factor 1"]
    strides: Family
    total: Family

    def scores(self, replicas: Replicas) -> Float[np.ndarray, "site replica state"]:
        terms = self.rows.take(self.first + self.strides @ replicas, axis=0)
        return (self.total @ terms.reshape(len(terms), -1)).reshape(-1, *terms.shape[1:])


class Annealer:
    """Gibbs sweeps on a problem in which a zero has become a large finite penalty."""

    def __init__(self, problem: ModeProblem) -> None:
        structure, self._starts = problem.structure, problem.starts
        kinds = np.stack([colours(neighbours(structure)), structure.states], axis=1)
        classes = list(equal_rows(kinds))
        class_of = np.empty(structure.variables, int)
        for number, members in enumerate(classes):
            class_of[members] = number
        singles = [
            (same[:, None], problem.unary[self._starts[same, None] + np.arange(kinds[same[0], 1])])
            for same in classes
        ]
        groups = [(scopes, from_peak(tables)) for scopes, tables in [*problem.groups, *singles]]
        penalty = 4 * max(-tables.min(where=tables > -np.inf, initial=0) for _, tables in groups)
        # Dividing by the penalty keeps every model within the range of float32.
        self._unit, parts = penalty or 1.0, defaultdict(list)
        for scopes, tables in groups:
            tables = (tables / self._unit).clip(-1).astype(np.float32)
            for axis, variables in enumerate(scopes.T):
                others, moved = np.delete(scopes, axis, 1), np.moveaxis(tables, 1 + axis, -1)
                for same in equal_rows(class_of[variables, None]):
                    part = variables[same], others[same], moved[same]
                    parts[class_of[variables[same[0]]]].append(part)
        self._classes = [
            _sites(members, parts[number], structure.variables)
            for number, members in enumerate(classes)
        ]
        self._states = len(problem.states)

    def seconds(self, replicas: int) -> float:
        """The predicted time of a sweep."""
        return sum(
            4e-5
            + 1e-9 * replicas * len(first) * (3 + 0.8 * rows.shape[1])
            + 1e-9 * replicas * len(variables) * (10 + 12 * rows.shape[1])
            for variables, rows, first, _, _ in self._classes
        )

    def scores(self, state: JointState) -> PerState:
        """The change in log-weight if one variable alone goes to each of its states."""
        changes = np.empty(self._states)
        for sites in self._classes:
            scores = sites.scores(state[:, None])[:, 0]
            scores -= np.take_along_axis(scores, state[sites.variables, None], 1)
            changes[self._starts[sites.variables, None] + np.arange(scores.shape[1])] = scores
        return changes * self._unit

    def sweep(self, replicas: Replicas, temperature: float, random: np.random.Generator) -> None:
        """Draw each variable given the others, in place."""
        for sites in self._classes:
            scores = sites.scores(replicas)
            if temperature:
                noise = random.standard_exponential(scores.shape, np.float32)
                scores -= np.float32(temperature / self._unit) * np.log(noise + np.float32(1e-30))
            replicas[sites.variables] = scores.argmax(axis=2)


def _sites(members: np.ndarray, parts: list[tuple[np.ndarray, ...]], count: int) -> _Sites:
    variables, others, tables = zip(*parts, strict=True)
    lengths = list(map(len, variables))
    heights = np.repeat([table[0, ..., 0].size for table in tables], lengths)
    steps = [np.tile(flat.strides(table.shape[:-1])[1:], len(table)) for table in tables]
    ends = np.append(0, np.repeat([rows.shape[1] for rows in others], lengths).cumsum())
    columns = np.concatenate([rows.ravel() for rows in others])
    factors = np.arange(len(heights))
    site = np.searchsorted(members, np.concatenate(variables))
    return _Sites(
        members,
        np.concatenate([table.reshape(-1, table.shape[-1]) for table in tables]),
        (heights.cumsum() - heights).astype(np.int32)[:, None],
        scipy.sparse.csr_array(
            (np.concatenate(steps).astype(np.int32), columns, ends), shape=(len(factors), count)
        ),
        scipy.sparse.csr_array((np.ones(len(site), np.float32), (site, factors))),
    )
