"""Text files as streams of numbers, with errors that name the line."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
from jaxtyping import Float, Int

from jaxpot.models.storage import FilePath, file_name

_PIECE = 2**16
_MAX_WHOLE = 2**53 - 1  # Beyond it, float64 skips integers.
_TOKEN = re.compile(r"\S+")
_SPACE = re.compile(r"\s")
_UNDERFLOW = re.compile(r"\+?[0.]*[1-9][\d.]*[eE]-\d+")
_LARGE_NEGATIVE_EXPONENT = re.compile(r"-0*[1-9]\d\d")


class Tokens:
    """The tokens of a file from some offset on, parsed at once, and a position among them.

    `text` is without its comments. `numbers` ends with a NaN at the first token that is not a
    number, since no reader passes it.
    """

    def __init__(self, path: FilePath, text: str, offset: int = 0) -> None:
        text = _without_comments(text)
        self.name, self.text, self.offset, self.position = file_name(path), text, offset, 0
        parsed = [np.empty(0)]
        for _, chunk in self._chunks():
            parsed.append(_parse(chunk))
            if np.isnan(parsed[-1][-1:]).any():
                break
        self.numbers: Float[np.ndarray, " tokens"] = np.concatenate(parsed)

    @classmethod
    def after_header(cls, path: FilePath, text: str, *headers: str) -> tuple[str, "Tokens"]:
        """The first word of a file, which must be one of `headers`, and the tokens after it."""
        text = _without_comments(text)
        word = _TOKEN.search(text)
        if word and word[0].upper() in headers:
            return word[0].upper(), cls(path, text, word.end())
        expected = f"{', '.join(headers[:-1])} or {headers[-1]}"
        if not word:
            raise ValueError(f"{file_name(path)}: expected {expected}, found an empty file")
        raise cls(path, text[: word.end()]).unexpected(0, expected)

    def error(self, message: str, at: int | np.integer | None = None) -> ValueError:
        """An error that starts with the name of the file, and the line of the token `at`."""
        return ValueError(f"{self.name}{'' if at is None else f':{self.line(at)}'}: {message}")

    def unexpected(self, at: int | np.integer, expected: str, context: str = "") -> ValueError:
        """The error for a token that is missing, or is not what was `expected`."""
        if at >= len(self.numbers):
            return self.error(f"file ends before {expected}")
        token = self._find(at)[0]
        shown = repr(token if len(token) <= 40 else token[:37] + "...")
        if np.isnan(self.numbers[at]) and _UNDERFLOW.fullmatch(token[:400]):
            shown += ", which is too small for float64"
        elif "\0" in token or "\N{REPLACEMENT CHARACTER}" in token:
            shown += ", which is not UTF-8 text"
        return self.error(f"{context}expected {expected}, found {shown}", at)

    def line(self, at: int | np.integer) -> int:
        return 1 + self.text.count("\n", 0, self._find(at).start())

    def count(self, what: str) -> int:
        """Take one whole number."""
        return int(self.counts(1, lambda _: what)[0])

    def counts(self, length: int, what: Callable[[int], str]) -> Int[np.ndarray, " length"]:
        """Take `length` whole numbers. `what` describes each, from its place among them."""
        values = self.numbers[self.position : self.position + length]
        bad = first(~is_whole(values))
        if bad is not None or len(values) < length:
            bad = len(values) if bad is None else bad
            raise self.unexpected(self.position + bad, what(bad))
        self.position += length
        return values.astype(np.int64)

    def warn_of_leftovers(self, after: str) -> None:
        if self.position < len(self.numbers):
            self.warn(f"ignored the tokens after {after}", self.position)

    def warn(self, message: str, at: int | None = None) -> None:
        """Warn from a helper of a format's reader, in the name of the public reader's caller."""
        warnings.warn(str(self.error(message, at)), stacklevel=5)

    def _chunks(self) -> Iterator[tuple[int, str]]:
        """Pieces of whole tokens, so that a string for each token never fills the memory."""
        start = self.offset
        while start < len(self.text):
            space = _SPACE.search(self.text, start + _PIECE)
            end = space.end() if space else len(self.text)
            yield start, self.text[start:end]
            start = end

    def _find(self, at: int | np.integer) -> re.Match[str]:
        for start, chunk in self._chunks():
            if at < (length := len(chunk.split())):
                return next(islice(_TOKEN.finditer(self.text, start), int(at), None))
            at -= length
        raise IndexError(at)


def _without_comments(text: str) -> str:
    return re.sub(r"#.*", "", text) if "#" in text else text


def _parse(chunk: str) -> Float[np.ndarray, " tokens"]:
    tokens = chunk.split()
    parsed: list[float] = []
    try:
        parsed.extend(map(float, tokens))
    except ValueError:
        parsed.append(np.nan)
    numbers = np.fromiter(parsed, np.float64, len(parsed))
    if _LARGE_NEGATIVE_EXPONENT.search(chunk):
        # Rounding a weight to 0 would forbid its entry.
        for at in np.flatnonzero(numbers == 0):
            if _UNDERFLOW.fullmatch(tokens[at][:400]):
                numbers[at] = np.nan
    stop = first(np.isnan(numbers))
    return numbers if stop is None else numbers[: stop + 1]


def is_whole(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values <= _MAX_WHOLE) & (values == np.floor(values))


def first(mask: np.ndarray) -> int | None:
    """The flat index of the first true entry, if there is one."""
    return int(mask.argmax()) if mask.any() else None


def spaced(values: Iterable[object]) -> str:
    """One line of numbers, each with the digits that give it back exactly."""
    return " ".join(map(str, values)) + "\n"
