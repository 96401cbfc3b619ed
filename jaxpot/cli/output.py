"""The best answer so far, and the file that holds it."""

import contextlib
import os
from pathlib import Path

from jaxpot.cli.answers import Answer
from jaxpot.models.results import write_result
from jaxpot.models.storage import is_special


class Output:
    """Each better answer replaces a regular file. A pipe or a device gets only the last."""

    def __init__(self, path: str | None, task: str, only_last: bool) -> None:
        self.path, self.task = path, task
        self._only_last = only_last or path is None or is_special(path)
        self.best: Answer | None = None
        self._saved: Answer | None = None

    def improve(self, answer: Answer) -> None:
        self.best = answer
        if not self._only_last:
            self.save()

    def save(self) -> None:
        best = self.best
        if self.path and best is not None and best.value is not None and best is not self._saved:
            write_result(self.path, self.task, best.value)
            self._saved = best

    def withdraw(self) -> None:
        """Remove what this run has written, since the model turned out to have no answer."""
        if self.path and self._saved is not None:
            with contextlib.suppress(OSError):
                Path(self.path).resolve().unlink()


def check_writable(output: str, *inputs: str | None) -> None:
    """Find out before a long run that its answer could not be saved."""
    target = Path(output)
    if target.is_dir():
        raise ValueError(f"{output}: is a directory")
    if not target.parent.is_dir():
        raise ValueError(f"{output}: there is no directory {target.parent}")
    # A regular file is replaced by a new one, which its directory must allow.
    if not os.access(target if is_special(target) else target.resolve().parent, os.W_OK):
        raise ValueError(f"{output}: no permission to write there")
    if target.is_file() and any(target.samefile(path) for path in inputs if path):
        raise ValueError(f"{output}: the output would overwrite an input")
