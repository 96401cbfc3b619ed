"""The record of a graphical model."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxpot.checks import check_type
from jaxpot.models import libraries
from jaxpot.models.builders import Factors
from jaxpot.models.names import Names, observation


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Model:
    r"""A discrete graphical model with its evidence, held in NumPy arrays.

    Each factor $a$ has a table of energies $h_a$ on a few variables, its scope. A joint state $x$
    has a probability proportional to $e^{-\sum_a h_a(x_a)}$. Factors come in groups whose tables
    have one shape. Each argument becomes an attribute.

    Args:
        scopes: for each group, the variables of its factors, as an int array (factors, arity).
        states: the number of states, as one int for all variables or as one for each. It is
            stored as an array (variables,).
        energies: for each group, the tables (factors, *states), which are stored in float64.
            `inf` forbids an entry.
        evidence: the observed states, as a mapping from variable to state (by number or by name),
            or as an int array (variables,) with -1 for unobserved. It is stored as that array.
        labels: the numbers that the variables had in a `.fg` file.
        names: a mapping from each variable's name to its states' names, both in the order of their
            numbers. It is stored as a `Names`, or None.

    >>> jp.Model([[[0, 1], [1, 2]]], 2, [np.zeros((2, 2, 2))], evidence={0: 1})
    Model(variables=3, factors=2, entries=8, observed=1)
    """

    scopes: list[Int[np.ndarray, "factors arity"]]
    states: Int[np.ndarray, " variables"]
    energies: list[Float[np.ndarray, "factors *states"]]
    evidence: Int[np.ndarray, " variables"]
    labels: Int[np.ndarray, " variables"] | None
    names: Names | None

    def __init__(
        self,
        scopes: Sequence[ArrayLike],
        states: ArrayLike,
        energies: Sequence[ArrayLike],
        evidence: Mapping[Any, Any] | ArrayLike | None = None,
        labels: ArrayLike | None = None,
        *,
        names: Names | Mapping[Any, Sequence[Any]] | None = None,
    ) -> None:
        groups = [_integers(group, "scopes") for group in scopes]
        try:
            tables = [np.asarray(group, np.float64) for group in energies]
        except TypeError as error:
            raise ValueError(
                "a Model needs energies that are known numbers; under jit or grad, use jp.solve or"
                " jp.exact"
            ) from error
        states = _integers(states, "states")
        if isinstance(names, Mapping):
            names = Names(tuple(names), tuple(names.values()))  # pyright: ignore[reportArgumentType]
        if states.ndim == 0:
            states = np.full(1 + max((s.max(initial=-1) for s in groups), default=-1), states)
        if states.ndim != 1 or (states < 1).any():
            raise ValueError("states must be a positive int, or one per variable")
        if len(groups) != len(tables):
            raise ValueError(f"{len(groups)} groups of scopes, but {len(tables)} of energies")
        for index, (group, table) in enumerate(zip(groups, tables, strict=True)):
            _check_group(index, group, states, table)
        if labels is not None:
            labels = _integers(labels, "labels")
            if labels.shape != states.shape or (np.diff(labels, prepend=-1) <= 0).any():
                raise ValueError("labels must be increasing integers >= 0, one per variable")
        if names is not None:
            _check_names(names, states)
        vars(self).update(
            scopes=groups,
            states=states,
            energies=tables,
            evidence=evidence_array(observations(evidence, len(states), names), states, names),
            labels=labels,
            names=names,
        )

    @classmethod
    def from_pgmpy(cls, network: Any) -> "Model":
        """Convert a discrete Bayesian network, Markov network or factor graph of pgmpy.

        The variables are numbered in the order of `network.nodes()`, and keep their names.
        """
        return cls(**libraries.from_pgmpy(network))

    @classmethod
    def from_pyagrum(cls, network: Any) -> "Model":
        """Convert a `BayesNet` or a `MarkovRandomField` of pyAgrum.

        The variables are numbered in the order of their node ids, and keep their names.

        >>> import pyagrum
        >>> jp.Model.from_pyagrum(pyagrum.fastBN("smoker{no|yes}->cough[3]")).names
        Names('smoker', 'cough')
        """
        return cls(**libraries.from_pyagrum(network))

    def observe(self, evidence: Mapping[Any, Any] | ArrayLike) -> "Model":
        """The same model with more evidence, which must agree with what it has.

        >>> model = jp.Model([], [2, 2], [], names={"rain": ["no", "yes"], "wind": ["N", "S"]})
        >>> model.observe({"wind": "S"}).observe({"rain": "no"}).evidence
        array([0, 1])
        """
        both = (observations(e, len(self.states), self.names) for e in (self.evidence, evidence))
        return replace(
            self, evidence=evidence_array(itertools.chain(*both), self.states, self.names)
        )

    def energy(self, state: ArrayLike) -> float:
        r"""$\sum_a h_a(x_a)$ at one joint state (variables,), whatever the evidence.

        >>> jp.Model([[[0, 1]]], 2, [[[[0.0, 1.0], [2.0, 3.0]]]]).energy([1, 0])
        2.0
        """
        state = _integers(state, "state")
        if state.shape != self.states.shape or ((state < 0) | (state >= self.states)).any():
            raise ValueError(f"expected one of its states for each of {len(self.states)} variables")
        return float(total_energy(self.scopes, self.energies, state))

    def __repr__(self) -> str:
        return (
            f"Model(variables={len(self.states)}, factors={sum(map(len, self.scopes))}, "
            f"entries={sum(tables.size for tables in self.energies)}, "
            f"observed={np.count_nonzero(self.evidence >= 0)})"
        )


def as_model(model: Model | Factors) -> Model:
    """What every function with an argument `model` accepts: a `Model`, or a builder's result."""
    wanted = "a Model, from jp.read_model, jp.ising or jp.Model(scopes, states, energies)"
    check_type(model, Model | Factors, wanted)
    return Model(*model) if isinstance(model, Factors) else model


def total_energy(scopes: Sequence[np.ndarray], energies: Sequence[Any], state: Any) -> Any:
    """The sum of the energies at a joint state, for NumPy or JAX arrays."""
    return sum(
        tables[np.arange(len(group)), *state[group.T]].sum()
        for group, tables in zip(scopes, energies, strict=True)
        if len(group)
    )


def evidence_array(
    pairs: Iterable[Sequence[int]],
    states: Int[np.ndarray, " variables"],
    names: Names | None = None,
) -> Int[np.ndarray, " variables"]:
    """The observed state of each variable, or -1, from pairs of variable and state."""
    evidence = np.full(len(states), -1)
    for variable, state in pairs:
        if not 0 <= variable < len(states):
            raise ValueError(
                f"evidence names variable {variable}, but there are {len(states)} variables"
            )
        if not 0 <= state < states[variable]:
            raise ValueError(
                f"variable {variable} has {states[variable]} states, "
                f"but is observed in state {state}"
            )
        if evidence[variable] not in (-1, state):
            shown = variable, int(evidence[variable]), state
            if names is not None:
                shown = names.variables[variable], *(names.states[variable][s] for s in shown[1:])
            raise ValueError("variable {!r} is observed in states {!r} and {!r}".format(*shown))
        evidence[variable] = state
    return evidence


def equal_rows(rows: Int[np.ndarray, "rows columns"]) -> Iterator[Int[np.ndarray, " members"]]:
    """The indices of each set of equal rows, in increasing order."""
    if len(rows):
        # Many times faster than `np.unique(axis=0)`, which sorts the rows as strings of bytes.
        order = np.lexsort(rows.T[::-1]) if rows.shape[1] else np.arange(len(rows))
        yield from np.split(order, 1 + np.flatnonzero(np.diff(rows[order], axis=0).any(axis=1)))


def observations(
    evidence: Any, variables: int, names: Names | None = None
) -> Iterable[Sequence[int]]:
    """Pairs of variable and state, from a mapping or an array with -1 for unobserved."""
    if evidence is None:
        return ()
    if isinstance(evidence, Mapping):
        pairs = [observation(names, *pair) for pair in evidence.items()]
        return [pair for pair in pairs if pair[1] != -1]
    evidence = _integers(evidence, "evidence")
    if evidence.shape != (variables,):
        raise ValueError(f"evidence has the shape {evidence.shape}, expected ({variables},)")
    observed = np.flatnonzero(evidence != -1)
    return zip(observed.tolist(), evidence[observed].tolist(), strict=True)


def _integers(values: ArrayLike, name: str) -> np.ndarray:
    values = np.asarray(values)
    if values.size and values.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, not {values.dtype}")
    return values.astype(np.int64, copy=False)


def _check_names(names: Names, states: np.ndarray) -> None:
    check_type(names, Names, "names as a mapping from each variable's name to its states' names")
    if len(names.variables) != len(states):
        raise ValueError(f"{len(names.variables)} variables are named, but there are {len(states)}")
    for name, row, count in zip(names.variables, names.states, states.tolist(), strict=True):
        if len(row) != count:
            raise ValueError(f"variable {name!r} has {count} states, but {len(row)} are named")


def _check_group(index: int, scopes: np.ndarray, states: np.ndarray, tables: np.ndarray) -> None:
    if scopes.ndim != 2:
        raise ValueError(f"scopes[{index}] has the shape {scopes.shape}, not (factors, arity)")
    if ((scopes < 0) | (scopes >= len(states))).any():
        raise ValueError(f"scopes[{index}] names a variable outside 0 to {len(states) - 1}")
    if any((scopes[:, :axis] == scopes[:, axis, None]).any() for axis in range(scopes.shape[1])):
        raise ValueError(f"a factor of scopes[{index}] names a variable twice")
    fits = tables.ndim == 1 + scopes.shape[1] and len(tables) == len(scopes)
    if not fits or (states[scopes] != tables.shape[1:]).any():
        raise ValueError(
            f"energies[{index}] has the shape {tables.shape}, which is not (factors, *states) "
            f"for every factor of scopes[{index}]"
        )
    if not tables.min(initial=np.inf) > -np.inf:
        raise ValueError(f"energies[{index}] holds NaN or -inf")
