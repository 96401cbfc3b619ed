"""Checks of an argument's type or size. They import no JAX, so that reading a file needs none."""

import contextlib
from numbers import Real
from typing import Any

import numpy as np

_REAL: Any = Real  # pyright would narrow a number to this class, which `int` does not accept.


class WrongType(TypeError, ValueError):
    """An argument of the wrong kind. It is a `ValueError` too, like all other bad input."""


def check_type(value: object, kind: Any, wanted: str, advice: str = "") -> None:
    """Refuse an argument that is no `kind`. `wanted` says in words what to pass."""
    if not isinstance(value, kind):
        found = type(value).__name__
        raise WrongType(f"expected {wanted}, not a {found}{advice and '. '}{advice}")


def count(value: Any, name: str, most: int = 2**31 - 1, *, least: int = 1) -> int:
    """A size given by the user, who may write it as 1e6."""
    number: Any = value
    if not isinstance(value, _REAL) and getattr(value, "ndim", None) == 0:
        with contextlib.suppress(TypeError):  # A tracer has no value to read.
            number = None if value.dtype == bool else np.asarray(value).item()
    if not isinstance(number, _REAL) or not (least <= number <= most and number == int(number)):
        error = ValueError if isinstance(number, _REAL) else WrongType
        raise error(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(number)
