"""Bayesian networks in BIF, XMLBIF, NET and DSL files, which pyAgrum parses.

It runs in a process of its own. On a damaged file its C++ prints to the terminal, and
allocates whatever size of table the file declares.
"""

import contextlib
import importlib.util
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxpot.models import libraries
from jaxpot.models.escapes import escape, unescape
from jaxpot.models.model import Model
from jaxpot.models.storage import FilePath, file_name, format_suffix, read_text

LOADERS = {
    ".bif": "loadBIF",
    ".bifxml": "loadBIFXML",
    ".xmlbif": "loadBIFXML",
    ".xml": "loadBIFXML",
    ".net": "loadNET",
    ".dsl": "loadDSL",
}
# What pyAgrum may allocate: so many bytes, and so many more for each byte of the file.
_MEMORY, _MEMORY_PER_BYTE = 2**29, 32
_MAX_SUM_ERROR = 0.05
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_BELOW_FLOAT32 = re.compile(r"(?<![\w.])[0.]*[1-9][\d.]*[eE]-0*(3[89]|[4-9]\d|[1-9]\d\d+)\b")


def read_network(path: FilePath) -> Model:
    name, text, loader = file_name(path), read_text(path), LOADERS[format_suffix(path)]
    if importlib.util.find_spec("pyagrum") is None:
        raise ImportError(f"{name}: reading it needs pyAgrum: pip install 'jaxpot[pyagrum]'")
    with tempfile.TemporaryDirectory() as folder:
        copy, answer = Path(folder, "network"), Path(folder, "answer")
        copy.write_text(escape(text, is_bif=loader == "loadBIF"), encoding="utf-8", newline="\n")
        program = f"import sys; from {__name__} import _serve; _serve(*sys.argv[1:])"
        done = subprocess.run(
            [sys.executable, "-P", "-c", program, loader, copy, answer],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            # Each thread of BLAS reserves memory, which would count against the limit.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )
        if done.returncode:
            last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ValueError(f"{name}: pyAgrum crashed on it{last and ': '}{_printable(last)}")
        found = pickle.loads(answer.read_bytes())
    if isinstance(found, str):
        raise ValueError(name + _printable(unescape(found)))
    names = found.pop("names")
    rows = zip(names.variables, names.states, strict=True)
    return Model(**found, names={unescape(key): list(map(unescape, row)) for key, row in rows})


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text[:200])


def _serve(loader: str, path: str, answer: str) -> None:
    """Save the arguments of the `Model`, or else what follows the file's name in the error."""
    import pyagrum

    with contextlib.suppress(ImportError, ValueError, OSError):  # Not every system has the limit.
        import resource

        limit = _MEMORY + _MEMORY_PER_BYTE * os.path.getsize(path)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        found = _load(pyagrum.BayesNet(), loader, path)
    except Exception as error:  # An exception of C++ arrives as a bare `Exception`.
        found = _complaint(f"{type(error).__name__}: {error}", path)
    Path(answer).write_bytes(pickle.dumps(found))


def _load(network: Any, loader: str, path: str) -> dict[str, Any] | str:
    text = Path(path).read_text(encoding="utf-8")
    if loader == "loadBIFXML" and (word := _non_number(text)):
        return f":{_line(word)}: expected a probability, found {word[0]!r}"
    # pyAgrum only warns of a table of the wrong size, and fills it with zeros or cuts it.
    warned = getattr(network, loader)(path) or ""
    if wrong_size := re.search(r".*(Not enough|Too many) data.*", warned):
        return _complaint(wrong_size[0], path)
    tensors = [network.cpt(node) for node in network.nodes()]
    if not tensors:
        return ": found no variables"
    tables = [tensor.toarray() for tensor in tensors]
    for tensor, table in zip(tensors, tables, strict=True):
        # A row that is missing or misspelt shows only in its sum.
        sums = table.sum(axis=-1).ravel()
        if not abs((worst := sums[np.abs(sums - 1).argmax()]) - 1) <= _MAX_SUM_ERROR:
            name = tensor.variable(0).name()
            return f": a row of the table of {name!r} is missing or wrong: it sums to {worst:.6g}"
    # Some of its parsers round to float32. The shortest decimals are then those of the file.
    if all(np.array_equal(table.astype(np.float32), table) for table in tables):
        if tiny := _BELOW_FLOAT32.search(text):
            return f":{_line(tiny)}: {tiny[0]} is too small for pyAgrum, which reads it in float32"
        for tensor, table in zip(tensors, tables, strict=True):
            values, which = np.unique(table.astype(np.float32), return_inverse=True)
            tensor.fillWith(values.astype(str).astype(np.float64)[which].ravel().tolist())
    return libraries.from_pyagrum(network)


def _non_number(xml: str) -> re.Match[str] | None:
    """The first word of a table that is no number, at which pyAgrum would loop for ever."""
    for table in re.finditer(r"<TABLE>([^<]*)", xml):
        for word in re.compile(r"\S+").finditer(xml, *table.span(1)):
            if not _NUMBER.fullmatch(word[0]):
                return word
    return None


def _line(match: re.Match[str]) -> int:
    return 1 + match.string.count("\n", 0, match.start())


def _complaint(message: str, path: str) -> str:
    """The line and the cause, from the first of pyAgrum's complaints."""
    if re.search(r"MemoryError|bad_alloc|Out of memory|length_error", message):
        return ": the tables that it declares are too large"
    place = rf"{re.escape(path)}:(\d+): *\d+ : \w+ : (?:Warning : )?(.*)"
    if found := re.search(place, message):
        return f":{found[1]}: {found[2]}"
    if found := re.search(r"Description: (.*)\n.*\nLine: (\d+)", message):
        return f":{max(1, int(found[2]))}: {found[1]}"
    cause = message.partition(": ")[2].replace(path, "the file")
    return ": " + re.sub(r"\[pyAgrum\] (I/O Error: )?| <ticpp.*>", "", cause)
