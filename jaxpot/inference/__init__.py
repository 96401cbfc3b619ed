"""Free energies, the diffusion, and exact inference."""

from jaxpot.inference.solution import ConvergenceError, Solution

__all__ = [
    "ConvergenceError",
    "Solution",
]
