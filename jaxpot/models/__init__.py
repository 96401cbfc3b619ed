"""Graphical models: the record, builders and file formats."""

from jaxpot.models.builders import Factors, ising, lattice, potts
from jaxpot.models.files import read_model, write_model
from jaxpot.models.model import Model
from jaxpot.models.results import Result, read_result, write_result

__all__ = [
    "Factors",
    "Model",
    "Result",
    "ising",
    "lattice",
    "potts",
    "read_model",
    "read_result",
    "write_model",
    "write_result",
]
