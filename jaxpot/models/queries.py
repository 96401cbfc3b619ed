"""The variables that marginal MAP maximises, and the `.query` files that list them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxpot.checks import WrongType
from jaxpot.models.builders import Factors
from jaxpot.models.model import Model, as_model
from jaxpot.models.names import variable_number
from jaxpot.models.storage import FilePath, read_text
from jaxpot.models.text import Tokens


def read_query(path: FilePath, model: Model | Factors) -> Int[np.ndarray, " queried"]:
    """Read the variables of a marginal MAP query: a count, and then each one's number or name.

    >>> from pathlib import Path
    >>> _ = Path("pair.query").write_text("2  1 0")
    >>> jp.read_query("pair.query", jp.Model([], [2, 3], []))
    array([1, 0])
    """
    model = as_model(model)
    tokens = Tokens(path, read_text(path))
    count = tokens.count("the number of variables in the query")
    if count > len(model.states):
        raise tokens.error(f"the query declares {count} variables, of {len(model.states)}", 0)
    words = tokens.text.split(maxsplit=count + 1)[1:]
    if len(words) != count:
        found = len(words) if len(words) < count else "more"
        raise tokens.error(f"the query declares {count} variables, found {found}")
    known = () if model.names is None else model.names.variables
    at = 0

    def variables() -> Iterable[int | str]:
        nonlocal at
        for at, word in enumerate(words, 1):  # noqa: B007, since an error names the line of `at`.
            if word.isdecimal() and len(word) < 20:
                # In a file a number is a position, as in evidence, whatever the names are.
                yield known[int(word)] if int(word) < len(known) else int(word)
            else:
                yield word

    try:
        return query_array(model, variables())
    except ValueError as error:
        raise tokens.error(str(error), at) from None


def query_array(model: Model, query: Iterable[Any]) -> Int[np.ndarray, " queried"]:
    """The numbers of distinct variables, which are given by number or by name."""
    if isinstance(query, str) or not isinstance(query, Iterable):
        raise WrongType(f"expected a list of variables as the query, not {query!r}")
    numbers: dict[int, None] = {}
    for variable in query:
        if isinstance(variable, bool | np.bool_) and model.names is None:
            raise ValueError("the query must list variables, not flags; use np.flatnonzero")
        number = variable_number(model.names, variable)
        if not 0 <= number < len(model.states):
            raise ValueError(
                f"the query names variable {number}, but there are {len(model.states)} variables"
            )
        if number in numbers:
            shown = number if model.names is None else repr(model.names.variables[number])
            raise ValueError(f"the query names variable {shown} twice")
        numbers[number] = None
    return np.array(list(numbers), np.int64)
