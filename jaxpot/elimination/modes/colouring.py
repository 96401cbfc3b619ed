"""Sets of things that can be updated at once."""

import itertools

import numpy as np
from jaxtyping import Int

from jaxpot.regions.sets import Family


def colours(conflicts: Family) -> Int[np.ndarray, " vertex"]:
    """A greedy colouring of the graph with this symmetric sparse matrix."""
    near, found = conflicts.indices.tolist(), [-1] * conflicts.shape[0]
    for vertex, (start, end) in enumerate(itertools.pairwise(conflicts.indptr.tolist())):
        taken, colour = {found[other] for other in near[start:end]}, 0
        while colour in taken:
            colour += 1
        found[vertex] = colour
    return np.array(found, int)
