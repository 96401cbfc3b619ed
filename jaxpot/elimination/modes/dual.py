"""The dual of the linear relaxation, minimised by block coordinate descent.

Moving a function of some variables from one table to another changes no joint state's log-weight.
So after any such moves, the sum of the tables' largest entries bounds the best log-weight. Each
step makes the regions just above one region agree with it on their max-marginals, which is the star
update of Sontag, Globerson and Jaakkola (2011). At a temperature, soft maxima take the place of
maxima, and the descent cannot stall at a corner.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int

from jaxpot.elimination.modes.colouring import colours
from jaxpot.elimination.modes.problem import ModeProblem
from jaxpot.models.model import equal_rows
from jaxpot.regions import sets
from jaxpot.regions.clusters import chordless_cycles, neighbours
from jaxpot.regions.sets import Family
from jaxpot.regions.structure import Structure

_LOWEST = -1e300
_SECONDS_PER_ENTRY, _BYTES_PER_ENTRY = 2e-8, 80
_FEWEST_SWEEPS, _MOST_ENTRIES = 60, 2**26


class _Stars(NamedTuple):
    """Regions that share no table, each with a message from every region just above it."""

    inner: Int[np.ndarray, " inner"]
    outer: Int[np.ndarray, " outer"]
    message_of_outer: Int[np.ndarray, " outer"]
    inner_of_message: Int[np.ndarray, " message"]
    tables: Float[np.ndarray, " inner"]


class DualDecomposition:
    """A problem's log-weights, shared out among its variables, its factors and some clusters.

    Attributes:
        problem: the same joint states and log-weights as were given, in one table for each region.
        seconds: the predicted time of a sweep.
    """

    def __init__(self, problem: ModeProblem, clusters: Sequence[np.ndarray] = ()) -> None:
        states, count = problem.structure.states, problem.structure.variables
        singles = np.arange(count)[:, None]
        wide = sets.distinct(sets.family([*problem.structure.scopes, *clusters], count))
        scopes = _by_shape(wide[sets.sizes(wide) > 1], states)
        _check_size([states[rows].prod(axis=1, dtype=float).sum() for rows in clusters])
        regions, layout = (
            sets.family([*scopes, singles], count),
            _Layout([*scopes, singles], states),
        )
        factors = _Layout([*problem.structure.scopes, singles], states)
        homes = sets.find(regions, sets.family([*problem.structure.scopes, singles], count))
        _, _, places = factors.project(np.arange(len(homes)), layout, homes)
        places += layout.starts[homes].repeat(factors.sizes)
        weights = np.bincount(places, problem.log_weights, layout.sizes.sum())
        structure = Structure(scopes, states)
        self.problem = dataclasses.replace(problem, structure=structure, log_weights=weights)
        self._steps = _schedule(regions, layout)
        self.seconds = (
            sum(4e-5 + _SECONDS_PER_ENTRY * len(stars.outer) for stars in self._steps) + 1e-5
        )
        self.seconds_to_build = 4 * self.seconds + 1.5e-6 * regions.shape[0] + 2e-4 * len(scopes)

    @np.errstate(over="ignore")
    def sweep(self, temperature: float) -> None:
        weights = self.problem.log_weights
        for inner, outer, message_of_outer, inner_of_message, tables in self._steps:
            entries = weights.take(outer)
            messages = np.full(len(inner_of_message), _LOWEST)
            np.maximum.at(messages, message_of_outer, entries)
            entries -= messages.take(message_of_outer)
            messages[messages == _LOWEST] = -np.inf
            if temperature:
                # The clip keeps exp off its slow path, and only adds to a soft maximum.
                terms = np.exp((entries * (1 / temperature)).clip(-40))
                excess = temperature * np.log(np.bincount(message_of_outer, terms))
                messages += excess
            else:
                excess = 0
            mean = (weights.take(inner) + np.bincount(inner_of_message, messages)) / tables
            weights[inner] = mean
            entries += (mean.take(inner_of_message) - excess).take(message_of_outer)
            weights[outer] = entries


def short_loops(problem: ModeProblem, seconds: float, memory: float) -> list[np.ndarray]:
    """Triangles and squares, smallest first, as many as leave time for enough sweeps."""
    structure = problem.structure
    entries = min(
        seconds / _SECONDS_PER_ENTRY / _FEWEST_SWEEPS, memory / _BYTES_PER_ENTRY, _MOST_ENTRIES
    )
    degrees = sets.sizes(neighbours(structure)).astype(float)
    lengths = [length for length in (3, 4) if (degrees ** (length - 1)).sum() < 4e7 * seconds]
    if not lengths:
        return []
    loops = chordless_cycles(structure, lengths[-1])
    costs = [rows.shape[1] * structure.states[rows].prod(axis=1, dtype=float) for rows in loops]
    every = np.concatenate([np.zeros(0), *costs])
    order = np.argsort(every, kind="stable")
    fits = np.empty(len(every), bool)
    fits[order] = every[order].cumsum() <= entries
    parts = np.split(fits, np.cumsum([len(rows) for rows in loops], dtype=int))
    return [rows[part] for rows, part in zip(loops, parts, strict=False)]


class _Layout:
    """Tables laid end to end, with their variables and strides in rows that -1 and 0 pad."""

    def __init__(self, scopes: Sequence[np.ndarray], states: np.ndarray) -> None:
        most = max(group.shape[1] for group in scopes)
        self.variables = np.full((sum(map(len, scopes)), most), -1)
        for end, group in zip(np.cumsum(list(map(len, scopes))), scopes, strict=True):
            self.variables[end - len(group) : end, : group.shape[1]] = group
        self.lengths = np.append(states, 1)[self.variables]
        self.sizes = self.lengths.prod(axis=1)
        self.strides = self.sizes[:, None] // self.lengths.cumprod(axis=1) * (self.variables >= 0)
        self.starts = sets.offsets(self.sizes)

    def project(
        self, tables: np.ndarray, other: "_Layout", parts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each entry of `tables`: its table's row, its index, and its index in that part."""
        rows, entries = sets.ragged(self.sizes[tables])
        places = np.zeros_like(entries)
        for axis in range(self.variables.shape[1]):
            is_shared = other.variables[parts] == self.variables[tables, axis, None]
            if (steps := (other.strides[parts] * is_shared).sum(axis=1)).any():
                strides, lengths = self.strides[tables, axis].clip(1), self.lengths[tables, axis]
                places += entries // strides[rows] % lengths[rows] * steps[rows]
        return rows, self.starts[tables][rows] + entries, places


def _check_size(entries: list[float]) -> None:
    if sum(entries) > _MOST_ENTRIES:
        raise ValueError(
            f"the clusters' tables would have {sum(entries):.3g} entries, and the limit is"
            f" {_MOST_ENTRIES}; choose fewer or smaller clusters"
        )


def _by_shape(regions: Family, states: np.ndarray) -> list[np.ndarray]:
    groups = []
    for size in np.unique(sets.sizes(regions)):
        rows = regions[sets.sizes(regions) == size].indices.reshape(-1, size)
        rows = np.take_along_axis(rows, np.argsort(states[rows], axis=1, kind="stable"), axis=1)
        groups += [rows[same] for same in equal_rows(states[rows])]
    return groups


def _schedule(regions: Family, layout: _Layout) -> list[_Stars]:
    pairs, count = sets.inclusions(regions, regions, strict=True), regions.shape[0]
    ones = np.ones(len(pairs.inner), bool)
    strict = scipy.sparse.csr_array((ones, (pairs.inner, pairs.outer)), shape=(count, count))
    above: Family = strict > strict @ strict  # Only the regions with none between.
    centres = np.flatnonzero(sets.sizes(above))
    touched = (above + scipy.sparse.eye_array(count, dtype=bool, format="csr"))[centres]
    steps = []
    for same in equal_rows(colours((touched @ touched.T).tocsr())[:, None]):
        inner, parents = centres[same], above[centres[same]]
        sizes, degrees = layout.sizes[inner], sets.sizes(parents)
        centre = np.repeat(np.arange(len(inner)), degrees)
        pair, outer, places = layout.project(parents.indices, layout, inner[centre])
        message, state = sets.ragged(sizes[centre])
        region, entry = sets.ragged(sizes)
        steps.append(
            _Stars(
                layout.starts[inner][region] + entry,
                outer,
                sets.offsets(sizes[centre])[pair] + places,
                sets.offsets(sizes)[centre][message] + state,
                1.0 + degrees[region],
            )
        )
    return steps
