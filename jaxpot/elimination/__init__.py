"""Inference on the host: junction trees, mini-buckets, samples, the most probable state."""

from jaxpot.elimination.automatic import infer
from jaxpot.elimination.junction.queries import exact
from jaxpot.elimination.junction.tree import TooWideError
from jaxpot.elimination.mini_buckets import budget
from jaxpot.elimination.modes.queries import (
    Mode,
    infer_marginal_map,
    infer_most_probable,
    most_probable,
)
from jaxpot.elimination.sampling import WeightedSamples, sample

__all__ = [
    "Mode",
    "TooWideError",
    "WeightedSamples",
    "budget",
    "exact",
    "infer",
    "infer_marginal_map",
    "infer_most_probable",
    "most_probable",
    "sample",
]
