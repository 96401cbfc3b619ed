"""Potentials, their normaliser and its derivative rules."""

from jaxpot.simplex.families import Exponential, LogBarrier, Tsallis
from jaxpot.simplex.potential import Potential

__all__ = ["Exponential", "LogBarrier", "Potential", "Tsallis"]
