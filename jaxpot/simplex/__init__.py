"""Potentials, their normaliser and its derivative rules."""

from jaxpot.simplex.families import Hybrid, LogBarrier
from jaxpot.simplex.potential import Potential
from jaxpot.simplex.tsallis import Exponential, LearnedTsallis, Tsallis

__all__ = ["Exponential", "Hybrid", "LearnedTsallis", "LogBarrier", "Potential", "Tsallis"]
