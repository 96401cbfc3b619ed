"""Graphical models: the record, builders and file formats."""

from jaxpot.models.builders import Factors, ising, lattice, potts
from jaxpot.models.files import read_model, write_model
from jaxpot.models.lattices import (
    bcc_lattice,
    bcc_tetrahedra,
    cubes,
    fcc_lattice,
    fcc_tetrahedra,
    hexagons,
    honeycomb_lattice,
    triangles,
    triangular_lattice,
)
from jaxpot.models.model import Model
from jaxpot.models.names import Names
from jaxpot.models.queries import read_query
from jaxpot.models.results import Result, read_result, write_result

__all__ = [
    "Factors",
    "Model",
    "Names",
    "Result",
    "bcc_lattice",
    "bcc_tetrahedra",
    "cubes",
    "fcc_lattice",
    "fcc_tetrahedra",
    "hexagons",
    "honeycomb_lattice",
    "ising",
    "lattice",
    "potts",
    "read_model",
    "read_query",
    "read_result",
    "triangles",
    "triangular_lattice",
    "write_model",
    "write_result",
]
