"""Differentiable maps from scores to probabilities.

The public names are those in the `__all__` of each part. They load on first use, so that
`jaxpot --help` does not wait for JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_FLAT_PARTS = ("models", "simplex", "regions", "inference", "elimination", "online")
_NAMESPACES = ("bandits", "equilibria", "factors", "nn", "plot")

if TYPE_CHECKING:
    from jaxpot import bandits as bandits
    from jaxpot import equilibria as equilibria
    from jaxpot import factors as factors
    from jaxpot import nn as nn
    from jaxpot import plot as plot
    from jaxpot.elimination import *  # noqa: F403
    from jaxpot.inference import *  # noqa: F403
    from jaxpot.models import *  # noqa: F403
    from jaxpot.online import *  # noqa: F403
    from jaxpot.regions import *  # noqa: F403
    from jaxpot.simplex import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in _FLAT_PARTS + _NAMESPACES:
            return import_module(f"jaxpot.{name}")
        if name == "__version__":
            return import_module("importlib.metadata").version("jaxpot")
        parts = (import_module(f"jaxpot.{part}") for part in _FLAT_PARTS)
        if name == "__all__":
            return [*_NAMESPACES, *(public for part in parts for public in part.__all__)]
        for part in parts:
            if name in part.__all__:
                return globals().setdefault(name, getattr(part, name))
        raise AttributeError(f"module 'jaxpot' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
