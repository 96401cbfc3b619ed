"""Smaller models with the same distribution, from the evidence and the zeros."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.models.model import equal_rows
from jaxpot.regions.structure import Structure

_PATIENCE = 400  # Probing gives up after so many states in a row that may all stay.


class Domains:
    """The states that each variable may still take, kept arc consistent with the zeros.

    Attributes:
        possible: one flag per variable and state, as in `flat.py`.
        trail: the states ruled out so far, in order.
    """

    def __init__(self, structure: Structure, energies: Sequence[np.ndarray]) -> None:
        self.starts, self.states = flat.state_starts(structure), structure.states
        self.possible = np.ones(self.states.sum(), bool)
        self.trail: list[np.ndarray] = []
        self._variable = np.repeat(np.arange(structure.variables), self.states)
        self._constraints, self._checks = [], 0
        for scopes, tables in zip(structure.scopes, energies, strict=True):
            allowed = tables < np.inf
            if (hard := ~allowed.all(tuple(range(1, allowed.ndim)))).any():
                self._constraints.append((scopes[hard], allowed[hard]))
        self._firsts = np.cumsum([0, *(len(scopes) for scopes, _ in self._constraints)])
        arities = [scopes.shape[1] for scopes, _ in self._constraints]
        factor = np.repeat(
            np.arange(self._firsts[-1]), np.repeat(arities, np.diff(self._firsts)).astype(int)
        )
        variable = np.concatenate([np.zeros(0, int), *(s.ravel() for s, _ in self._constraints)])
        self._touching = scipy.sparse.csr_array(
            (np.ones(len(factor), bool), (variable, factor)),
            shape=(structure.variables, self._firsts[-1]),
        )

    def start(self, possible: Bool[np.ndarray, " state"]) -> bool:
        """Begin from these states, and return whether any joint state may remain."""
        self.possible = possible.copy()
        return self._propagate(np.arange(self._firsts[-1]))

    def of(self, variable: int) -> Bool[np.ndarray, " state"]:
        return self.possible[self.starts[variable] :][: self.states[variable]]

    def rule_out(self, variable: int, states: Bool[np.ndarray, " state"]) -> bool:
        """Rule some states of a variable out, and return whether any joint state may remain."""
        factors = self._remove(self.starts[variable] + np.flatnonzero(states & self.of(variable)))
        return bool(self.of(variable).any()) and self._propagate(factors)

    def probe(self, effort: Effort) -> bool:
        """Rule out each state whose choice alone leads to a contradiction, while effort is left.

        Return whether any joint state may remain.
        """
        constrained = np.diff(self._touching.indptr) > 0
        order = np.random.default_rng(0).permutation(np.flatnonzero(constrained[self._variable]))
        since_removal = tried_in_vain = 0
        for state in itertools.cycle(order.tolist()):
            if since_removal > len(order) or tried_in_vain > _PATIENCE or effort.left <= 0:
                break
            variable, before = int(self._variable[state]), len(self.trail)
            since_removal += 1
            if not self.possible[state] or self.of(variable).sum() == 1:
                continue
            chosen = np.arange(self.states[variable]) == state - self.starts[variable]
            checks, is_consistent = self._checks, self.rule_out(variable, ~chosen)
            self.undo(before)
            tried_in_vain += 1
            if not is_consistent:
                since_removal = tried_in_vain = 0
                if not self.rule_out(variable, chosen):
                    return False
            effort.spend(5e-5 * (1 + self._checks - checks))
        return True

    def undo(self, trail_length: int) -> None:
        while len(self.trail) > trail_length:
            self.possible[self.trail.pop()] = True

    def _remove(self, states: np.ndarray) -> np.ndarray:
        """Rule states out, and return the factors to check again."""
        self.possible[states] = False
        self.trail.append(states)
        ends, factors = self._touching.indptr, self._touching.indices
        rows = [factors[ends[v] : ends[v + 1]] for v in set(self._variable[states].tolist())]
        return np.unique(np.concatenate([factors[:0], *rows]))

    def _propagate(self, factors: np.ndarray) -> bool:
        while len(factors):
            bounds, lost = np.searchsorted(factors, self._firsts), [np.zeros(0, int)]
            for group in np.flatnonzero(np.diff(bounds)):
                self._checks += 1
                rows = factors[bounds[group] : bounds[group + 1]] - self._firsts[group]
                scopes, allowed = (array[rows] for array in self._constraints[group])
                states = flat.open_mesh(self.starts[scopes], allowed.shape[1:])
                for index in states:
                    allowed &= self.possible[index]
                if not allowed.reshape(len(rows), -1).any(axis=1).all():
                    return False
                for axis, index in enumerate(states, 1):
                    others = tuple(other for other in range(1, allowed.ndim) if other != axis)
                    lost.append(index[self.possible[index] & ~allowed.any(others, keepdims=True)])
            factors = self._remove(np.concatenate(lost))
        return True


class Restriction(NamedTuple):
    """A model on fewer states. Variables keep their numbers; those left with one are in no scope.

    `entries` says where each entry of its flat vector lies in that of the whole model, and
    `states` which state of the whole model each of its own states is.
    """

    structure: Structure
    entries: Int[np.ndarray, " entry"]
    states: Int[np.ndarray, " state"]

    def whole_state(self, state: Int[np.ndarray, "*batch variable"]) -> np.ndarray:
        return self.states.astype(state.dtype)[flat.state_starts(self.structure) + state]


def restrict(structure: Structure, possible: Bool[np.ndarray, " state"]) -> Restriction:
    """Keep only the possible states, of which each variable must have one."""
    kept = np.flatnonzero(possible)
    variable = np.repeat(np.arange(structure.variables), structure.states)[kept]
    states = kept - flat.state_starts(structure)[variable]
    counts = np.bincount(variable, minlength=structure.variables)
    firsts, starts = np.cumsum(counts) - counts, flat.table_starts(structure)
    groups = defaultdict(list)
    for scopes, shape, start in zip(structure.scopes, structure.table_shapes, starts, strict=False):
        size, *strides = flat.strides(shape)
        for rows in equal_rows(counts[scopes]):
            lengths = counts[scopes[rows[0]]]
            entries = (start + size * rows).reshape(-1, *[1] * len(lengths))
            mesh = flat.open_mesh(firsts[scopes[rows]], tuple(lengths))
            for stride, index in zip(strides, mesh, strict=True):
                entries = entries + stride * states[index]
            groups[tuple(lengths[lengths > 1])].append((scopes[rows][:, lengths > 1], entries))
    scopes = [np.concatenate([scopes for scopes, _ in group]) for group in groups.values()]
    entries = [entries.ravel() for group in groups.values() for _, entries in group]
    return Restriction(
        Structure(scopes, counts), np.concatenate([*entries, starts[-1] + kept]), states
    )


class Reduced(NamedTuple):
    """A model without its observed variables and its impossible states, as flat log-weights."""

    whole: Structure
    restriction: Restriction
    log_weights: Float[np.ndarray, " entry"]

    @property
    def structure(self) -> Structure:
        return self.restriction.structure

    @property
    def energies(self) -> list[np.ndarray]:
        return flat.tables(self.structure, -self.log_weights)

    def whole_marginals(self, marginals: Float[np.ndarray, " entry"]) -> np.ndarray:
        whole = np.zeros(flat.size(self.whole))
        whole[self.restriction.entries] = marginals
        return whole


def simplify(
    structure: Structure,
    energies: Sequence[np.ndarray],
    evidence: Int[np.ndarray, " variable"],
    probing: Effort | None = None,
) -> Reduced | None:
    """Condition on the evidence and follow the zeros. None means that they prove Z = 0."""
    domains = Domains(structure, energies)
    if not domains.start(flat.agreeing(structure, evidence)):
        return None
    if probing is not None and not domains.probe(probing):
        return None
    restriction = restrict(structure, domains.possible)
    vector = np.concatenate([*map(np.ravel, energies), np.zeros(len(domains.possible))])
    return Reduced(structure, restriction, -vector[restriction.entries])
