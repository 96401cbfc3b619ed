"""Read and write models, in the format that the file's name asks for."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxpot.models.builders import Factors
from jaxpot.models.evidence import format_evidence, read_evidence
from jaxpot.models.factors import MAX_ARITY, MAX_STATES
from jaxpot.models.libdai import format_fg, read_fg
from jaxpot.models.model import Model, as_model
from jaxpot.models.networks import LOADERS, read_network
from jaxpot.models.storage import FilePath, file_name, format_suffix, write_atomically
from jaxpot.models.table_orders import TABLE_ORDERS, TableOrder
from jaxpot.models.uai import format_uai, read_uai

_LARGEST_ENERGY = 700  # exp(±700) is still a float64 with all its digits.
_MAX_COPIES = 100


def read_model(
    path: FilePath,
    evidence: FilePath | Mapping[Any, Any] | ArrayLike | None = None,
    *,
    table_order: TableOrder | None = None,
) -> Model:
    r"""Read a model, in the format that the suffix names. The file may be compressed.

    `.fg` is a libDAI factor graph, and `.LG` a UAI model with the logarithms of its weights.
    `.bif`, `.xmlbif`, `.bifxml`, `.xml`, `.net` and `.dsl` need pyAgrum, and keep their names. Any
    other file is a UAI model. A weight $w$ becomes the energy $-\ln w$, and is never normalised. A
    malformed file raises a `ValueError` of one line.

    Args:
        path: the name of the file.
        evidence: the name of a UAI evidence file, or what `Model` takes.
        table_order: who wrote the tables of a UAI model: `"uai"` for the standard order, `"pgmpy"`
            or `"pyagrum"`. By default pgmpy's files are recognised, and pyAgrum's are refused
            where the order matters.

    >>> from pathlib import Path
    >>> _ = Path("pair.uai").write_text("MARKOV  2  2 3  2  1 0  2 0 1  2 1 2  6 1 2 3 4 5 6")
    >>> jp.read_model("pair.uai", evidence={1: 2})
    Model(variables=2, factors=2, entries=8, observed=1)
    """
    suffix = format_suffix(path)
    if table_order not in (None, *TABLE_ORDERS):
        raise ValueError(f"table_order must be one of {TABLE_ORDERS}, not {table_order!r}")
    if suffix == ".fg" or suffix in LOADERS:
        if table_order is not None:
            raise ValueError(f"{file_name(path)}: only a UAI model has a choice of table order")
        model = read_fg(path) if suffix == ".fg" else read_network(path)
    else:
        model = read_uai(path, table_order, logarithms=suffix == ".lg")
    if evidence is None:
        return model
    if isinstance(evidence, str | os.PathLike):
        evidence = read_evidence(evidence, model.states)
    return dataclasses.replace(model, evidence=evidence)


def write_model(path: FilePath, model: Model | Factors, evidence: FilePath | None = None) -> None:
    """Write a `.uai`, `.LG` or `.fg` file that reads back with the same distribution and ln Z.

    The model's evidence goes to the file `evidence` or, without one, into the model as factors
    of zeros and ones. A factor whose weights are beyond float64 is written as a product of up to
    100 equal factors; past that it is refused, except in `.LG`. A further suffix `.gz`, `.xz` or
    `.bz2` compresses the file. Names are not written. No file is ever left half written.

    >>> jp.write_model("chain.fg", jp.ising(jp.lattice(4), couplings=0.5))
    >>> jp.read_model("chain.fg")
    Model(variables=4, factors=7, entries=20, observed=0)
    """
    model = as_model(model)
    formats = {
        ".uai": format_uai,
        ".fg": format_fg,
        ".lg": functools.partial(format_uai, logarithms=True),
    }
    suffix = format_suffix(path)
    try:
        if (write := formats.get(suffix)) is None:
            raise ValueError("the name must end in .uai or .fg, or .LG for logarithms")
        if evidence is not None and Path(evidence).resolve() == Path(path).resolve():
            raise ValueError("the model and its evidence need a file each")
        apart = {} if evidence is None else {evidence: [format_evidence(model.evidence)]}
        writable = _writable(model, fold_evidence=not apart, logarithms=suffix == ".lg")
        write_atomically({path: write(writable), **apart})
    except ValueError as error:
        raise ValueError(f"{file_name(path)}: {error}") from None


def _writable(model: Model, fold_evidence: bool, logarithms: bool) -> Model:
    """An equal model, whose weights, or their logarithms, are all within float64."""
    if model.states.max(initial=0) > MAX_STATES:
        raise ValueError(f"a variable has more than {MAX_STATES} states")
    scopes, energies = [], []
    for group, tables in zip(model.scopes, model.energies, strict=True):
        if group.shape[1] > MAX_ARITY:
            raise ValueError(f"a factor has more than {MAX_ARITY} variables")
        axes = tuple(range(1, tables.ndim))
        largest = np.abs(tables).max(axes, where=np.isfinite(tables) & (not logarithms), initial=1)
        if largest.max(initial=0) > _MAX_COPIES * _LARGEST_ENERGY:
            raise ValueError(
                f"an energy of size {largest.max():.6g} cannot be written as weights, "
                f"the limit is {_MAX_COPIES * _LARGEST_ENERGY}"
            )
        if len(group):
            copies = np.ceil(largest / _LARGEST_ENERGY).astype(int)
            scopes.append(group.repeat(copies, axis=0))
            energies.append((tables / np.expand_dims(copies, axes)).repeat(copies, axis=0))
    observed = (model.evidence >= 0) & fold_evidence
    for states in np.unique(model.states[observed]):
        scopes.append(np.argwhere(observed & (model.states == states)))
        energies.append(np.where(model.evidence[scopes[-1]] == np.arange(states), 0, np.inf))
    return Model(scopes, model.states, energies, labels=model.labels)
