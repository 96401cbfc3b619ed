"""Result files of the UAI competitions: `.PR`, `.MAR`, `.MAP`, `.MPE` and `.MMAP`."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxpot.checks import WrongType
from jaxpot.models.storage import FilePath, read_text, write_atomically
from jaxpot.models.text import Tokens, first, spaced


class Result(NamedTuple):
    r"""The answer to a task, from `read_result`.

    Attributes:
        task: `"PR"`, `"MAR"`, `"MAP"`, `"MPE"` or `"MMAP"`.
        value: for `"PR"` it is $\ln Z$, though the file holds $\log_{10} Z$. For `"MAR"` it is a
            list with an array (states,) for each variable. For `"MMAP"` it is a dict from
            each variable of the query to its state. Otherwise it is the states (variables,).

    >>> jp.Result("MAR", [np.array([0.25, 0.75])] * 100)
    Result(task='MAR', value=<100 variables>)
    """

    task: str
    value: Any

    def __repr__(self) -> str:
        value = f"<{len(self.value)} variables>" if self.task == "MAR" else repr(self.value)
        return f"Result(task={self.task!r}, value={value})"


def read_result(path: FilePath) -> Result:
    """Read the last solution of a result file, with or without a count of samples.

    >>> from pathlib import Path
    >>> _ = Path("pair.PR").write_text("PR 1.556303")
    >>> round(jp.read_result("pair.PR").value, 5)
    3.58352
    """
    task, tokens = Tokens.after_header(path, read_text(path), *_READERS)
    for begin in re.finditer(r"-BEGIN-", tokens.text):
        tokens.offset = begin.end()
    tokens = Tokens(path, tokens.text, tokens.offset)
    try:
        return Result(task, _read_records(tokens, _READERS[task], 1))
    except ValueError as error:
        try:
            tokens.position = 0
            samples = tokens.count("the number of samples")
            value = _read_records(tokens, _READERS[task], samples)
        except ValueError:
            raise error from None
    if samples != 1:
        raise tokens.error(f"the result holds {samples} samples, expected one")
    return Result(task, value)


def write_result(path: FilePath, task: str, value: Any, states: ArrayLike | None = None) -> None:
    """Write the answer to a task, given as in `Result`. No file is ever left half written.

    The `marginals` of a solution are padded with zeros; give the model's `states` to drop those.

    >>> from pathlib import Path
    >>> jp.write_result("pair.MAR", "MAR", [[0.25, 0.75], [1.0, 0.0]], states=[2, 1])
    >>> print(Path("pair.MAR").read_text())
    MAR
    2 2 0.25 0.75 1 1.0
    """
    if task == "MAR" and states is not None:
        counts = np.broadcast_to(states, len(value))
        value = [row[:count] for row, count in zip(np.asarray(value), counts, strict=True)]
    write_atomically({path: [format_result(task, value)]})


def format_result(task: str, value: Any) -> str:
    if task == "PR":
        numbers = [float(value) / math.log(10)]
        valid = numbers[0] < math.inf
    elif task == "MAR":
        rows = [np.asarray(row, np.float64).tolist() for row in value]
        numbers = [len(rows), *(number for row in rows for number in (len(row), *row))]
        valid = all(row and all(0 <= p <= _ROUNDED_ONE for p in row) for row in rows)
    elif task in ("MAP", "MPE"):
        numbers = [len(value), *np.asarray(value).tolist()]
        valid = all(type(state) is int and state >= 0 for state in numbers)
    elif task == "MMAP":
        if not isinstance(value, Mapping):
            raise WrongType("an MMAP result is a mapping from each queried variable to its state")
        numbers = [len(value), *np.ravel(list(value.items())).tolist()]
        valid = all(type(number) is int and number >= 0 for number in numbers)
    else:
        raise ValueError(f"the task must be one of {', '.join(_READERS)}, not {task!r}")
    if not valid:
        raise ValueError(f"a {task} result holds a number that is NaN or out of range")
    return f"{task}\n{spaced(numbers)}"


def _read_records(tokens: Tokens, read: Callable[[Tokens], Any], count: int) -> Any:
    """The last of `count` records, which must use up the tokens."""
    value = None
    for _ in range(count):
        value = read(tokens)
    if tokens.position < len(tokens.numbers):
        raise tokens.unexpected(tokens.position, "the end of the solution")
    return value


def _read_log_partition(tokens: Tokens) -> float:
    at = tokens.position
    if at == len(tokens.numbers) or not tokens.numbers[at] < np.inf:
        raise tokens.unexpected(at, "log10 Z")
    tokens.position += 1
    return float(tokens.numbers[at]) * math.log(10)


def _read_marginals(tokens: Tokens) -> list[np.ndarray]:
    marginals = []
    for variable in range(tokens.count("the number of variables")):
        states = tokens.count(f"the number of states of variable {variable}")
        if states == 0:
            raise tokens.error(f"variable {variable} has 0 states", tokens.position - 1)
        row = tokens.numbers[tokens.position :][:states]
        bad = first(~((row >= 0) & (row <= _ROUNDED_ONE)))
        if bad is not None or len(row) < states:
            at = tokens.position + (len(row) if bad is None else bad)
            raise tokens.unexpected(at, f"a probability of variable {variable}")
        marginals.append(row)
        tokens.position += states
    return marginals


def _read_state(tokens: Tokens) -> np.ndarray:
    variables = tokens.count("the number of variables")
    return tokens.counts(variables, "the state of variable {}".format)


def _read_assignment(tokens: Tokens) -> dict[int, int]:
    count = tokens.count("the number of variables")
    start = tokens.position
    pairs = tokens.counts(2 * count, lambda at: "a state" if at % 2 else "a variable")
    assignment = {}
    for index, (variable, state) in enumerate(pairs.reshape(-1, 2).tolist()):
        if variable in assignment:
            raise tokens.error(f"the result names variable {variable} twice", start + 2 * index)
        assignment[variable] = state
    return assignment


_ROUNDED_ONE = 1 + 1e-5
_READERS = {
    "PR": _read_log_partition,
    "MAR": _read_marginals,
    "MAP": _read_state,
    "MPE": _read_state,
    "MMAP": _read_assignment,
}
