"""Counting numbers that make the free energy convex: the share of some forests that hold a factor.

A mix of the entropies of forests is concave, and never below the true entropy. So the free energy
has one minimum, and its ln Z is an upper bound (Wainwright, Jaakkola and Willsky).
"""

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from jaxpot.regions import sets
from jaxpot.regions.sets import Family

# Forests are grown until this many variables of factors have been read, and at least so many times.
WORK, LEAST_FORESTS = 2**23, 6
# With this many times the forests that first held every factor, the shares are about even.
EVENING = 3


def forest_shares(factors: Family) -> Float[np.ndarray, " factor"]:
    """Each forest takes first the factors that the earlier ones left out most often."""
    most = max(LEAST_FORESTS, WORK // max(factors.nnz, 1))
    # A forest has fewer links than there are variables.
    if (factors.nnz - factors.shape[0]) > most * factors.shape[1]:
        return _shares_of_a_random_forest(factors)
    uses, wanted = np.zeros(factors.shape[0], int), most
    for count in range(1, most + 1):
        uses += _greedy_forest(factors, np.argsort(uses, kind="stable"))
        if uses.all():
            wanted = min(wanted, EVENING * count)
            if count == wanted or (count <= 2 and np.median(uses) == 1):
                return uses / count
    return _shares_of_a_random_forest(factors)


def _greedy_forest(factors: Family, order: np.ndarray) -> Bool[np.ndarray, " factor"]:
    """Factors that close no loop, taken in about this order, until no other fits."""
    taken, cluster = np.zeros(factors.shape[0], bool), np.arange(factors.shape[1])
    while len(order):
        rows = factors[order]
        entries = np.ones(rows.nnz), cluster[rows.indices], rows.indptr
        links = scipy.sparse.csr_array(entries, rows.shape)
        links.sum_duplicates()
        is_open = sets.sizes(links) == sets.sizes(factors)[order]
        links, order = links[is_open], order[is_open]
        is_whole = _is_in_spanning_tree(links)
        taken[order[is_whole]], order, links = True, order[~is_whole], links[is_whole]
        first = np.repeat(links.indices[links.indptr[:-1]], sets.sizes(links))
        merged = scipy.sparse.coo_array((links.data, (first, links.indices)), (len(cluster),) * 2)
        cluster = connected_components(merged, directed=False)[1][cluster]
    return taken


def _is_in_spanning_tree(links: Family) -> Bool[np.ndarray, " factor"]:
    """Whether Kruskal's algorithm keeps all of a factor's links, if earlier rows are lighter."""
    count, arities = links.shape[0], sets.sizes(links)
    rows, size = np.repeat(np.arange(count), arities), sum(links.shape)
    graph = scipy.sparse.csr_array((rows + 1.0, (rows, count + links.indices)), (size, size))
    ends = np.concatenate(minimum_spanning_tree(graph).nonzero())
    return np.bincount(ends, minlength=size)[:count] == arities


def _shares_of_a_random_forest(factors: Family) -> Float[np.ndarray, " factor"]:
    """In closed form, for a graph too dense to grow its forests one by one."""
    degrees = np.bincount(factors.indices)[factors.indices]
    starts = factors.indptr[:-1]
    if (sets.sizes(factors) == 2).all():
        # In a random order of the variables, each joins one of its earlier neighbours.
        return np.add.reduceat(1 / (degrees + 1), starts)
    # In a random order of the factors, those that come first at all but their busiest variable.
    return 1 / (1 + np.add.reduceat(degrees - 1, starts) - np.maximum.reduceat(degrees - 1, starts))
