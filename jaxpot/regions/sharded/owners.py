"""Which device holds each region."""

import numpy as np
from jaxtyping import Int
from scipy.sparse.csgraph import reverse_cuthill_mckee

from jaxpot.regions import sets
from jaxpot.regions.layout import Layout
from jaxpot.regions.poset import MAX_ARITY


def owners(layout: Layout, devices: int) -> Int[np.ndarray, " region"]:
    """Order the variables, and cut every block into equal parts along that order.

    The order is the variables' own numbering, or reverse Cuthill-McKee's if that cuts fewer pairs.
    """
    poset = layout.poset
    if not len(poset):
        return np.zeros(0, np.int32)
    outer, inner, _ = poset.pairs
    work = poset.entries + np.bincount(outer, poset.entries[inner], len(poset))

    def along(places: Int[np.ndarray, " rank"]) -> np.ndarray:
        centres = poset.regions @ places.astype(float) / sets.sizes(poset.regions)
        owner = np.zeros(len(poset), np.int32)
        for plan in layout.plans:
            regions = plan.regions[np.argsort(centres[plan.regions], kind="stable")]
            weights = (
                work[regions] if plan.slots is None and not plan.groups else np.ones(len(regions))
            )
            owner[regions] = sets.offsets(weights) * devices // weights.sum()
        return owner

    # A factor of thousands of variables would make them all neighbours.
    narrow = poset.regions[sets.sizes(poset.regions) <= MAX_ARITY]
    banded = np.argsort(reverse_cuthill_mckee((narrow.T @ narrow).tocsr(), symmetric_mode=True))
    return min(
        map(along, (poset.variable_of_rank, banded)),
        key=lambda owner: np.count_nonzero(owner[outer] != owner[inner]),
    )
