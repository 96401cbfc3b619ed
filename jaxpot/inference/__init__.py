"""Inference on the device: belief propagation, its equilibria, and their derivatives."""

from jaxpot.inference.covariance import LinearResponse, linear_response
from jaxpot.inference.diffusion import diffuse
from jaxpot.inference.likelihood import log_likelihood, log_weight
from jaxpot.inference.padding import without_padding
from jaxpot.inference.pseudolikelihood import log_pseudolikelihood
from jaxpot.inference.relaxation.relaxing import relax
from jaxpot.inference.solution import Solution
from jaxpot.inference.solvers.anderson import Anderson
from jaxpot.inference.solvers.damped import Damped
from jaxpot.inference.solvers.double_loop import DoubleLoop
from jaxpot.inference.solvers.fallback import Fallback
from jaxpot.inference.solving import solve
from jaxpot.inference.status import ConvergenceError, Status

__all__ = [
    "diffuse",
    "linear_response",
    "log_likelihood",
    "log_pseudolikelihood",
    "log_weight",
    "relax",
    "solve",
    "without_padding",
    "Anderson",
    "ConvergenceError",
    "Damped",
    "DoubleLoop",
    "Fallback",
    "LinearResponse",
    "Solution",
    "Status",
]
