"""Pictures of jaxpot's objects, on matplotlib, which is loaded only when one is drawn.

Each function draws on `ax`, or on a new figure without one, and returns the axes. To compare
several curves, call it again with those axes. The colours suit colour-blind readers.
"""

from jaxpot.plot.branches import energy_diagram
from jaxpot.plot.histories import convergence, regret
from jaxpot.plot.lattices import marginals
from jaxpot.plot.potentials import potential, simplex_map
from jaxpot.plot.regions import region_graph

__all__ = [
    "convergence",
    "energy_diagram",
    "marginals",
    "potential",
    "region_graph",
    "regret",
    "simplex_map",
]
