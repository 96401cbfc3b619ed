"""The names of a model's variables and states."""

import difflib
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

from jaxpot.checks import WrongType

_MOST_LISTED = 10


@dataclass(frozen=True, repr=False)
class Names:
    """The names of a model's variables, and of each one's states, in the order of their numbers.

    Attributes:
        variables: a string for each variable.
        states: for each variable, a string for each of its states.

    >>> names = jp.Model([], [2, 1], [], names={"smoker": ["no", "yes"], "age": ["old"]}).names
    >>> names.variables, names.states[0], names.variable("age"), names.state("smoker", "yes")
    (('smoker', 'age'), ('no', 'yes'), 1, 1)
    """

    variables: tuple[str, ...]
    states: tuple[tuple[str, ...], ...]

    def __post_init__(self) -> None:
        variables, rows = _distinct(self.variables, "the variables"), tuple(self.states)
        if len(rows) != len(variables):
            raise ValueError(f"{len(variables)} variables are named, but the states of {len(rows)}")
        states = (
            _distinct(row, f"the states of {name!r}")
            for name, row in zip(variables, rows, strict=True)
        )
        vars(self).update(variables=variables, states=tuple(states))

    def variable(self, variable: Any) -> int:
        """The number of a variable that is given by name or by number."""
        return _number(variable, self._variable_numbers, "the model", "variable")

    def state(self, variable: Any, state: Any) -> int:
        """The number of a variable's state. Each may be given by name or by number."""
        number = self.variable(variable)
        return _number(state, _numbered(self.states[number]), repr(self.variables[number]), "state")

    @cached_property
    def _variable_numbers(self) -> dict[str, int]:
        return _numbered(self.variables)

    def __repr__(self) -> str:
        return f"Names({_listed(self.variables)})"


def subset(names: Names, variables: Iterable[int]) -> Names:
    rows = [(names.variables[number], names.states[number]) for number in variables]
    return Names(tuple(name for name, _ in rows), tuple(states for _, states in rows))


def variable_number(names: Names | None, variable: Any) -> int:
    """The number of a variable, in a model with or without names."""
    return _unnamed(variable) if names is None else names.variable(variable)


def observation(names: Names | None, variable: Any, state: Any) -> tuple[int, int]:
    """The numbers of a variable and of its state, which is -1 for unobserved."""
    if names is None:
        return _unnamed(variable), _unnamed(state)
    number = names.variable(variable)
    if _is_number(state) and state == -1 and "-1" not in names.states[number]:
        return number, -1
    return number, names.state(variable, state)


def _unnamed(key: Any) -> int:
    if isinstance(key, str):
        raise ValueError(f"the model has no names, so expected a number, not {key!r}")
    return operator.index(key)


def _number(key: Any, numbers: Mapping[str, int], owner: str, kind: str) -> int:
    """An integer is a position, and all else is a name."""
    name = str(key)
    if _is_number(key):
        if numbers.get(name, key) != key:
            raise ValueError(
                f"{owner} has a {kind} named {name!r} whose number is {numbers[name]}, so the "
                f"integer {name} is ambiguous; give the name, as a string"
            )
        if not 0 <= key < len(numbers):
            raise ValueError(f"{owner} has {len(numbers)} {kind}s, so none has the number {name}")
        return int(key)
    if name in numbers:
        return numbers[name]
    folded = difflib.get_close_matches(name.casefold(), {n.casefold() for n in numbers}, 5)
    near = [known for match in folded for known in numbers if known.casefold() == match]
    advice = f"did you mean {_listed(near)}?" if near else f"it has {_listed(list(numbers))}"
    raise ValueError(f"{owner} has no {kind} named {name!r}; {advice}")


def _is_number(key: Any) -> bool:
    """Whether `key` is an integer. True and False are usual names of states."""
    is_array = getattr(key, "ndim", None) == 0 and key.dtype.kind in "iu"
    return is_array or (isinstance(key, Integral) and not isinstance(key, bool))


def _numbered(names: Sequence[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


def _distinct(names: Iterable[Any], what: str) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise WrongType(f"expected a list of names for {what}, not {names!r}")
    strings = tuple(map(str, names))
    if len(set(strings)) < len(strings):
        raise ValueError(f"two of {what} are named {Counter(strings).most_common(1)[0][0]!r}")
    return strings


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(map(repr, names[:_MOST_LISTED])) + more
