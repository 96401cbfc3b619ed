"""A model whose log-weight is to be maximised, and its smaller parts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxpot.elimination import flat
from jaxpot.elimination.junction.constant_axes import Narrowed
from jaxpot.elimination.simplify import Domains, restrict
from jaxpot.models.model import equal_rows, total_energy
from jaxpot.regions.sets import ragged
from jaxpot.regions.structure import Structure

JointState = Int[np.ndarray, " variable"]
PerState = Float[np.ndarray, " state"]

# A share of a log-weight that is far more than rounding can move a bound on it.
ROUNDING = 1e-11


class BoundedState(NamedTuple):
    """A joint state of the whole model, its log-weight, and a bound on that of every other."""

    state: Int[np.ndarray, " whole"]
    value: float
    bound: float

    @property
    def is_proved(self) -> bool:
        return self.bound <= self.value


@dataclass(frozen=True, eq=False)
class ModeProblem:
    """What is left of a whole model, once some of its states are ruled out.

    Its variables are those with several states left, and its factors read two or more of them.

    Attributes:
        log_weights: laid out as `flat.py` says. `constant` is added to each joint state's.
        variables: the number that each variable has in the whole model.
        states: likewise, for each state of each variable.
        held: a joint state of the whole model, which is right for the variables that are gone.
    """

    structure: Structure
    log_weights: Float[np.ndarray, " entry"]
    constant: float
    variables: Int[np.ndarray, " variable"]
    states: Int[np.ndarray, " state"]
    held: Int[np.ndarray, " whole"]

    @classmethod
    def of(
        cls, structure: Structure, log_weights: Float[np.ndarray, " entry"]
    ) -> "ModeProblem | None":
        """A whole model, less the states that its zeros rule out. None means that none is left."""
        domains = Domains(structure, flat.tables(structure, -log_weights))
        possible = log_weights[flat.table_starts(structure)[-1] :] > -np.inf
        if not np.logical_or.reduceat(possible, domains.starts).all() or not domains.start(
            possible
        ):
            return None
        variables, states = np.arange(structure.variables), ragged(structure.states)[1]
        whole = cls(structure, log_weights, 0.0, variables, states, np.zeros_like(variables))
        return whole.keep(domains.possible)

    @functools.cached_property
    def starts(self) -> Int[np.ndarray, " variable"]:
        return flat.state_starts(self.structure)

    @functools.cached_property
    def owner(self) -> Int[np.ndarray, " state"]:
        """The variable of each state."""
        return np.repeat(np.arange(self.structure.variables), self.structure.states)

    @functools.cached_property
    def groups(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The scopes and the tables of each group of factors."""
        tables = flat.tables(self.structure, self.log_weights)
        return list(zip(self.structure.scopes, tables, strict=True))

    @property
    def unary(self) -> PerState:
        return self.log_weights[len(self.log_weights) - len(self.states) :]

    def whole(self, state: JointState) -> Int[np.ndarray, " whole"]:
        whole = self.held.copy()
        whole[self.variables] = self.states[self.starts + state]
        return whole

    def agreeing(self, whole: Int[np.ndarray, " whole"]) -> Bool[np.ndarray, " state"]:
        return self.states == whole[self.variables][self.owner]

    def own(self, whole: Int[np.ndarray, " whole"]) -> JointState:
        """The inverse of `whole`."""
        return np.flatnonzero(self.agreeing(whole)) - self.starts

    def own_rows(self, groups: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Rows of the whole model's variables, in this problem's numbers and less those gone."""
        numbers = np.full(len(self.held), -1)
        numbers[self.variables] = np.arange(len(self.variables))
        found = []
        for rows in (numbers[group] for group in groups):
            found += [rows[same][:, rows[same[0]] >= 0] for same in equal_rows(np.minimum(rows, 0))]
        return found

    def value(self, state: JointState) -> float:
        """The log-weight of a joint state."""
        factors = total_energy(self.structure.scopes, [t for _, t in self.groups], state)
        return float(self.constant + factors + self.unary[self.starts + state].sum())

    def largest(self, scores: PerState) -> Float[np.ndarray, " variable"]:
        return np.maximum.reduceat(scores, self.starts)

    def best(self, scores: PerState) -> JointState:
        """Each variable's first state of the highest score."""
        places = np.where(
            scores == self.largest(scores)[self.owner], np.arange(len(scores)), len(scores)
        )
        return np.minimum.reduceat(places, self.starts) - self.starts

    def centred(self) -> "ModeProblem":
        """The same, less a constant, so that the largest entry of each table is 0."""
        tables = [from_peak(tables).ravel() for _, tables in self.groups]
        peaks = self.largest(self.unary)
        unary = self.unary - np.where(peaks > -np.inf, peaks, 0)[self.owner]
        return replace(self, log_weights=np.concatenate([*tables, unary]), constant=0.0)

    def upper_bound(self) -> float:
        """The log-weight if every table could take its largest entry."""
        peaks = (tables.reshape(len(tables), -1).max(axis=1).sum() for _, tables in self.groups)
        return float(self.constant + sum(peaks) + self.largest(self.unary).sum())

    def losses(self) -> PerState:
        """By how much `upper_bound`, which must be finite, falls if a variable takes a state."""
        losses = self.largest(self.unary)[self.owner] - self.unary
        for scopes, tables in self.groups:
            for axis in range(scopes.shape[1]):
                peaks = _by_axis(tables, axis).max(axis=2)
                self._add(losses, scopes[:, axis], peaks.max(axis=1, keepdims=True) - peaks)
        return losses

    def gains(self, state: JointState) -> PerState:
        """The most that a variable gains by leaving `state` for another, whatever the others do.

        A state that gains nothing can be ruled out, which is called dead-end elimination.
        """
        gains = self.unary - self.unary[self.starts + state][self.owner]
        with np.errstate(invalid="ignore"):
            for scopes, tables in self.groups:
                for axis, variables in enumerate(scopes.T):
                    rows = _by_axis(tables, axis)
                    now = rows[np.arange(len(rows)), state[variables], None]
                    self._add(gains, variables, np.fmax.reduce(rows - now, 2, initial=-np.inf))
        # NaN is from a state that some table forbids outright.
        return np.where(np.isnan(gains), -np.inf, gains)

    def keep(self, possible: Bool[np.ndarray, " state"]) -> "ModeProblem":
        """The problem on the possible states, of which each variable must have one."""
        restriction = restrict(self.structure, possible)
        narrowed = Narrowed(restriction.structure, self.log_weights[restriction.entries])
        structure, weights = narrowed.structure, narrowed.log_weights
        counts, starts = structure.states, flat.state_starts(structure)
        unary, constant = weights[flat.table_starts(structure)[-1] :], self.constant
        is_free = counts > 1
        numbers, wide, entries = np.cumsum(is_free) - 1, [], []
        for scopes, tables in zip(structure.scopes, flat.tables(structure, weights), strict=True):
            if scopes.shape[1] > 1:
                wide.append(numbers[scopes])
                entries.append(tables.ravel())
            elif scopes.shape[1]:
                np.add.at(unary, starts[scopes] + np.arange(tables.shape[1]), tables)
            else:
                constant += tables.sum()
        states, held, stays = self.states[possible], self.held.copy(), is_free.repeat(counts)
        held[self.variables] = states[starts]
        return ModeProblem(
            Structure(wide, counts[is_free]),
            np.concatenate([*entries, unary[stays]]),
            float(constant + unary[~stays].sum()),
            self.variables[is_free],
            states[stays],
            held,
        )

    def _add(self, totals: PerState, variables: np.ndarray, rows: np.ndarray) -> None:
        places = self.starts[variables, None] + np.arange(rows.shape[1])
        np.add.at(totals, places.ravel(), rows.ravel())


def from_peak(tables: Float[np.ndarray, "factor *states"]) -> np.ndarray:
    peaks = tables.max(tuple(range(1, tables.ndim)), keepdims=True)
    return tables - np.where(peaks > -np.inf, peaks, 0)


def _by_axis(tables: np.ndarray, axis: int) -> Float[np.ndarray, "factor state rest"]:
    return np.moveaxis(tables, 1 + axis, 1).reshape(len(tables), tables.shape[1 + axis], -1)
