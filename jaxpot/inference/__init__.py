"""Free energies, the diffusion, and exact inference."""

from jaxpot.inference.automatic import infer
from jaxpot.inference.covariance import LinearResponse, linear_response
from jaxpot.inference.diffusion import diffuse
from jaxpot.inference.junction.queries import exact, sample
from jaxpot.inference.likelihood import log_likelihood, log_weight, without_padding
from jaxpot.inference.modes import Mode, infer_most_probable, most_probable
from jaxpot.inference.solution import ConvergenceError, Solution
from jaxpot.inference.solver import solve

__all__ = [
    "diffuse",
    "exact",
    "infer",
    "infer_most_probable",
    "linear_response",
    "log_likelihood",
    "log_weight",
    "most_probable",
    "sample",
    "solve",
    "without_padding",
    "ConvergenceError",
    "LinearResponse",
    "Mode",
    "Solution",
]
