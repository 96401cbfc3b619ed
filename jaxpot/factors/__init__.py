"""Factors without tables. One of these stands in `energies` in place of a group's tables.

The kinds are in `kinds/`. The files beside it compute the messages of a block in a sweep.
"""

from jaxpot.factors.expansion import expand
from jaxpot.factors.kinds.cardinality import Cardinality
from jaxpot.factors.kinds.custom import Custom
from jaxpot.factors.kinds.distances import Potts, TruncatedLinear
from jaxpot.factors.kinds.factor import Factor
from jaxpot.factors.kinds.maximum import Max
from jaxpot.factors.kinds.noisy_or import NoisyOr
from jaxpot.factors.kinds.parity import Parity
from jaxpot.factors.kinds.shared import Shared

__all__ = [
    "expand",
    "Cardinality",
    "Custom",
    "Factor",
    "Max",
    "NoisyOr",
    "Parity",
    "Potts",
    "Shared",
    "TruncatedLinear",
]
