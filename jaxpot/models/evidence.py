"""Evidence files of the UAI competitions, with or without a count of samples."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from jaxpot.models.model import evidence_array
from jaxpot.models.storage import FilePath, read_text
from jaxpot.models.text import Tokens, spaced


def read_evidence(path: FilePath, states: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    tokens = Tokens(path, read_text(path))
    count = tokens.count("the number of observations")
    if count == 0:
        tokens.warn_of_leftovers("the count 0")
        return evidence_array((), states)
    numbers = tokens.counts(len(tokens.numbers) - 1, lambda _: "a variable or a state").tolist()
    is_plain = len(numbers) == 2 * count
    if _holds_samples(numbers, count) and (not is_plain or _laid_out_as_samples(tokens)):
        if count > 1:
            raise tokens.error(f"evidence holds {count} samples, expected one")
        start = 1
    elif is_plain:
        start = 0
    else:
        raise tokens.error(
            f"evidence declares {count} observations, found {len(numbers)} numbers after the count;"
            " expected a variable and its state for each"
        )
    at = start

    def pairs() -> Iterator[list[int]]:
        nonlocal at
        for at in range(start, len(numbers), 2):  # An error names the line of `at`.
            yield numbers[at : at + 2]

    try:
        return evidence_array(pairs(), states)
    except ValueError as error:
        raise tokens.error(str(error), 1 + at + (numbers[at] < len(states))) from None


def _holds_samples(numbers: list[int], samples: int) -> bool:
    at = 0
    while samples and at < len(numbers):
        at, samples = at + 1 + 2 * numbers[at], samples - 1
    return samples == 0 and at == len(numbers)


def _laid_out_as_samples(tokens: Tokens) -> bool:
    """Whether the first line holds one token, and the second an odd number of them."""
    top, _, rest = tokens.text.lstrip().partition("\n")
    return len(top.split()) == 1 and len(rest.lstrip().partition("\n")[0].split()) % 2 == 1


def format_evidence(evidence: Int[np.ndarray, " n"]) -> str:
    observed = np.flatnonzero(evidence >= 0)
    return spaced([len(observed), *np.column_stack([observed, evidence[observed]]).flat])
