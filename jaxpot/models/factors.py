"""What the readers of both model formats do with scopes and weights, for all factors at once."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxpot.models.model import equal_rows
from jaxpot.models.text import Tokens, first

MAX_ARITY = 32
MAX_STATES = 2**24

Indices = Int[np.ndarray, " n"]
Group = tuple[Indices, Int[np.ndarray, "factors arity"]]
"""The numbers of some factors in the file, and their scopes."""


def arity_error(tokens: Tokens, at: int, factor: int) -> ValueError:
    """Why the token `at` cannot be the number of variables of a factor."""
    tokens.position = at
    arity = tokens.count(f"the number of variables of factor {factor}")
    return tokens.error(f"factor {factor} has {arity} variables, the limit is {MAX_ARITY}", at)


def check_states(tokens: Tokens, states: Indices, at: Indices, kind: str, names: Indices) -> None:
    if (bad := first((states == 0) | (states > MAX_STATES))) is not None:
        limit = f", the limit is {MAX_STATES}" if states[bad] else ""
        raise tokens.error(f"{kind} {names[bad]} has {states[bad]} states{limit}", at[bad])


def runs(starts: Indices, lengths: Indices, step: int = 1) -> tuple[Indices, Indices]:
    """For each item of several runs, its run and its position."""
    run = np.repeat(np.arange(len(starts)), lengths)
    return run, (starts - step * (np.cumsum(lengths) - lengths))[run] + step * np.arange(len(run))


def group_by_shape(
    tokens: Tokens, arities: Indices, variables: Indices, at: Indices, states: Indices, kind: str
) -> list[Group]:
    """Group the scopes, which `variables` lists end to end, in the order in which shapes appear."""
    starts = np.cumsum(arities) - arities
    groups = []
    for factors in equal_rows(arities[:, None]):
        scopes = windows(variables, starts[factors], int(arities[factors[0]]))
        for axis in range(1, scopes.shape[1]):
            if (bad := first((scopes[:, :axis] == scopes[:, axis, None]).any(axis=1))) is not None:
                token = int(at[starts[factors[bad]] + axis])
                name = int(tokens.numbers[token])
                raise tokens.error(f"factor {factors[bad]} names {kind} {name} twice", token)
        groups += [(factors[rows], scopes[rows]) for rows in equal_rows(states[scopes])]
    return sorted(groups, key=lambda group: group[0][0])


def table_sizes(groups: list[Group], states: Indices) -> Float[np.ndarray, " factors"]:
    """The entries of each table, as floats, since a bad file can overflow any integer."""
    sizes = np.empty(sum(len(factors) for factors, _ in groups))
    for factors, scopes in groups:
        sizes[factors] = states[scopes[0]].prod(dtype=np.float64)
    return sizes


def windows(values: np.ndarray, starts: Indices, length: int) -> np.ndarray:
    return sliding_window_view(values, length)[starts]


def is_weight(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values < np.inf)


def weight_error(
    tokens: Tokens, at: int, factor: int, entry: int | str, logarithms: bool = False
) -> ValueError:
    expected = "a logarithm that is finite or -inf" if logarithms else "a finite weight >= 0"
    return tokens.unexpected(at, expected, f"factor {factor}, entry {entry}: ")


def to_energies(weights: np.ndarray) -> np.ndarray:
    """Minus the logarithm, in place."""
    with np.errstate(divide="ignore"):
        return np.subtract(0.0, np.log(weights, out=weights), out=weights)


def blocks(rows: np.ndarray, entries: int = 2**16) -> Iterator[list]:
    """The rows as lists, a few at a time."""
    step = max(1, entries // max(1, rows[:1].size))
    for start in range(0, len(rows), step):
        yield from rows[start : start + step].tolist()
