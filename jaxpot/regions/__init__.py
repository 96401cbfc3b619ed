"""Region graphs: which regions, their order, and their counting numbers."""

from jaxpot.regions.clusters import loops, plaquettes
from jaxpot.regions.elimination import TooWideError
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.mini_buckets import budget

__all__ = [
    "RegionGraph",
    "TooWideError",
    "budget",
    "loops",
    "plaquettes",
]
