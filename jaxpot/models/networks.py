"""Bayesian networks in BIF, XMLBIF, NET and DSL files, which pyAgrum parses.

It runs in a process of its own. On a damaged file its C++ prints to the terminal, can crash, and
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
from jaxpot.models.libdai import MAX_ENTRIES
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
_MAX_MEMORY = 2**32
_TOO_LARGE = f": the tables have more than {MAX_ENTRIES} entries"
_BELOW_FLOAT32 = re.compile(r"(?<![\w.])[0.]*[1-9][\d.]*[eE]-0*(3[89]|[4-9]\d|[1-9]\d\d+)\b")


def read_network(path: FilePath) -> Model:
    name, text = file_name(path), read_text(path)
    if importlib.util.find_spec("pyagrum") is None:
        raise ImportError(f"{name}: reading it needs pyAgrum: pip install 'jaxpot[pyagrum]'")
    with tempfile.TemporaryDirectory() as folder:
        copy, answer = Path(folder, "network"), Path(folder, "answer")
        copy.write_text(text, encoding="utf-8", newline="\n")
        program = f"import sys; from {__name__} import _serve; _serve(*sys.argv[1:])"
        done = subprocess.run(
            [sys.executable, "-P", "-c", program, LOADERS[format_suffix(path)], copy, answer],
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
        raise ValueError(name + _printable(found))
    return Model(**found)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text[:200])


def _serve(loader: str, path: str, answer: str) -> None:
    """Save the arguments of the `Model`, or else what follows the file's name in the error."""
    import pyagrum

    with contextlib.suppress(ImportError, ValueError, OSError):  # Not every system has the limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY, _MAX_MEMORY))
    try:
        found = _load(pyagrum.BayesNet(), loader, path)
    except (pyagrum.GumException, MemoryError, RuntimeError, SyntaxError, ValueError) as error:
        found = _complaint(f"{type(error).__name__}: {error}", path)
    Path(answer).write_bytes(pickle.dumps(found))


def _load(network: Any, loader: str, path: str) -> dict[str, Any] | str:
    # pyAgrum only warns of a table of the wrong size, and fills it with zeros or cuts it.
    warned = getattr(network, loader)(path) or ""
    if wrong_size := re.search(r".*(Not enough|Too many) data.*", warned):
        return _complaint(wrong_size[0], path)
    tensors = [network.cpt(node) for node in network.nodes()]
    if not tensors:
        return ": found no variables"
    if sum(tensor.domainSize() for tensor in tensors) > MAX_ENTRIES:
        return _TOO_LARGE
    tables = [tensor.toarray() for tensor in tensors]
    for tensor, table in zip(tensors, tables, strict=True):
        if not table.any(axis=-1).all():
            return f": the table of {tensor.variable(0).name()!r} lacks a row, or has one of zeros"
    # Some of its parsers round to float32. The shortest decimals are then those of the file.
    if all(np.array_equal(table.astype(np.float32), table) for table in tables):
        text = Path(path).read_text(encoding="utf-8")
        if tiny := _BELOW_FLOAT32.search(text):
            line = 1 + text.count("\n", 0, tiny.start())
            return f":{line}: {tiny[0]} is too small for pyAgrum, which reads it in float32"
        for tensor, table in zip(tensors, tables, strict=True):
            values, which = np.unique(table.astype(np.float32), return_inverse=True)
            tensor.fillWith(values.astype(str).astype(np.float64)[which].ravel().tolist())
    return libraries.from_pyagrum(network)


def _complaint(message: str, path: str) -> str:
    """The line and the cause, from the first of pyAgrum's complaints."""
    if re.search(r"MemoryError|bad_alloc|Out of memory|length_error", message):
        return _TOO_LARGE
    place = rf"{re.escape(path)}:(\d+): *\d+ : \w+ : (?:Warning : )?(.*)"
    if found := re.search(place, message):
        return f":{found[1]}: {found[2]}"
    if found := re.search(r"Description: (.*)\n.*\nLine: (\d+)", message):
        return f":{max(1, int(found[2]))}: {found[1]}"
    return ": " + message.partition(": ")[2].replace(path, "the file").removeprefix("[pyAgrum] ")
