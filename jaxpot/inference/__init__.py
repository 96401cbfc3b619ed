"""Free energies, the diffusion, and exact inference."""

from jaxpot.inference.diffusion import diffuse
from jaxpot.inference.solution import ConvergenceError, Solution
from jaxpot.inference.solver import solve

__all__ = [
    "diffuse",
    "solve",
    "ConvergenceError",
    "Solution",
]
