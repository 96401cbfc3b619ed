"""Region graphs: which regions, their order, and their counting numbers."""

from jaxpot.regions.clusters import loops, plaquettes

__all__ = [
    "loops",
    "plaquettes",
]
