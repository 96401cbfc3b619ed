"""The regions of a model, their order by inclusion, and their counting numbers."""

import functools
import hashlib
import itertools
from typing import Literal

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from scipy.sparse.csgraph import connected_components, dijkstra

from jaxpot.checks import WrongType
from jaxpot.regions import sets
from jaxpot.regions.clusters import ClusterRule, Clusters
from jaxpot.regions.reweighting import Counting, factor_counting, is_mobius
from jaxpot.regions.sets import Family
from jaxpot.regions.structure import Structure, check_range, variable_rows

MAX_ARITY = 48
# Factors on the same variables share one region, and so one table, up to this many entries.
MOST_MERGED = 2**24
# A table that is larger still, and so could never be built, counts as this size.
_COUNTLESS_BITS = 36


class Poset:
    """Regions and every pair a ⊃ b of them, on the host, and compared by content.

    Variables are ranked by their number of states, and a table's axes follow that rank, so that
    tables of 2 x 3 and of 3 x 2 states have one shape.

    Attributes:
        factors: the scopes and then the single variables, as sets of ranks.
        regions: the regions, as sets of ranks.
        pairs: every pair a ⊃ b.
        counting: the counting number of each region.
        counting_choice: as the user gave it.
        is_convex: whether they are known to give the free energy one minimum.
        reweighted: whether this is a factor graph in which a factor's counting number is not 1.
        entries: the size of each region's table, if it were built.
        closed: whether the regions were closed under intersection.
    """

    def __init__(
        self,
        structure: Structure,
        clusters: Literal["bethe"] | Clusters | ClusterRule,
        counting: Counting = None,
    ) -> None:
        self.structure = structure
        self.variable_of_rank = np.argsort(structure.states, kind="stable")
        self.rank = np.argsort(self.variable_of_rank, kind="stable").astype(np.int32)
        self.states = structure.states[self.variable_of_rank]
        self.closed = not isinstance(clusters, str)
        self.factors = self.family([*structure.scopes, np.arange(structure.variables)[:, None]])
        if not isinstance(clusters, str):
            chosen = clusters(structure) if callable(clusters) else clusters
            self.regions, self.pairs = self._close(_cluster_groups(chosen, structure.variables))
        elif clusters == "bethe":
            self.regions, self.pairs, self._region_of_wide = self._factor_graph()
        else:
            raise ValueError(
                "clusters must be 'bethe', lists of variables, jp.loops(k) or jp.budget(entries),"
                f" not {clusters!r}"
            )
        self.entries = self._table_sizes(self.regions)
        self.counting_choice, self.is_convex = (
            counting,
            isinstance(counting, str) and counting == "convex",
        )
        self.counting = self._counting_numbers(counting)
        self.reweighted = not self.closed and bool((self.counting[self.pairs.outer] != 1).any())
        digest = hashlib.sha256(self.regions.indices.data)
        digest.update(self.regions.indptr.data)
        digest.update(self.counting.data)
        self._identity = (structure, self.closed, self.is_convex, counting is None, digest.digest())

    def __len__(self) -> int:
        return self.regions.shape[0]

    def family(self, groups: list[np.ndarray]) -> Family:
        """Turn rows of variables into sets of ranks."""
        return sets.family([self.rank[group] for group in groups], len(self.rank))

    def matrix(self, values: np.ndarray) -> Family:
        """A sparse matrix with the value of each pair a ⊃ b at row a and column b."""
        places = (self.pairs.outer, self.pairs.inner)
        return scipy.sparse.csr_array((values, places), shape=(len(self), len(self)))

    def smallest_regions(self) -> tuple[Int[np.ndarray, " factor"], Int[np.ndarray, " factor"]]:
        """The smallest region that holds each of `factors`, and the mask of its axes there."""
        arities = sets.sizes(self.factors)
        masks = (1 << arities.astype(int)) - 1
        if not self.closed:
            smallest = np.full(len(arities), -1, np.int32)
            smallest[arities > 1] = self._region_of_wide
            variables = self.variable_of_rank[self.factors[arities == 1].indices]
            smallest[arities == 1] = len(self) - len(self.rank) + variables
            return smallest, masks
        smallest = sets.find(self.regions, self.factors)
        others = np.flatnonzero(smallest < 0)
        held = sets.inclusions(self.regions, self.factors[others], strict=True)
        held = held.where(np.argsort(sets.sizes(self.regions)[held.outer], kind="stable"))
        held = held.where(np.unique(held.inner, return_index=True)[1])
        smallest[others[held.inner]], masks[others[held.inner]] = held.outer, held.axes
        return smallest, masks

    @functools.cached_property
    def own_regions(self) -> dict[int, Int[np.ndarray, " factor"]]:
        """The regions of each group whose factors all have one to themselves in a factor graph."""
        if self.closed:
            return {}
        is_alone, found, start = np.bincount(self._region_of_wide) == 1, {}, 0
        for group, scopes in enumerate(self.structure.scopes):
            if scopes.shape[1] > 1 and len(scopes):
                regions = self._region_of_wide[start : start + len(scopes)]
                start += len(scopes)
                found |= {group: regions} if is_alone[regions].all() else {}
        return found

    @functools.cached_property
    def mobius(self) -> Int[np.ndarray, " pair"]:
        """μ(a, b) for each pair: the chains from a down to b, each signed by its length."""
        links = -self.matrix(np.ones(len(self.pairs.outer), np.int64))
        total = chains = links
        while chains.nnz:
            chains = chains @ links
            total = total + chains
        return sets.lookup(total, self.pairs.outer, self.pairs.inner)

    @functools.cached_property
    def is_forest(self) -> bool:
        """Whether the pairs close no cycle and none is reweighted, so that sweeps are exact."""
        is_sparse = len(self.pairs.outer) < len(self) and not self.reweighted
        return is_sparse and not self.loops_by_component.any()

    @functools.cached_property
    def loops_by_component(self) -> Int[np.ndarray, " component"]:
        """How many independent cycles the pairs close, in each connected component."""
        regions = np.bincount(self.components)
        pairs = np.bincount(self.components[self.pairs.outer], minlength=len(regions))
        return pairs - regions + 1

    @functools.cached_property
    def most_loops(self) -> int:
        """The most independent cycles in one component."""
        return int(self.loops_by_component.max(initial=0))

    @functools.cached_property
    def diameter_bound(self) -> int:
        """At least the sweeps that a message needs to cross a forest, and at most twice that."""
        roots = np.unique(self.components, return_index=True)[1]
        links = self.matrix(np.ones(len(self.pairs.outer)))
        return 1 + int(dijkstra(links, False, roots, min_only=True).max(initial=0))

    @functools.cached_property
    def largest_degree(self) -> int:
        """The most regions that hold one region."""
        return int(np.bincount(self.pairs.inner).max(initial=0))

    @functools.cached_property
    def components(self) -> Int[np.ndarray, " region"]:
        """The number of each region's connected component."""
        links = self.matrix(np.ones(len(self.pairs.outer), bool))
        return connected_components(links, directed=False)[1]

    @functools.cached_property
    def shapes(self) -> tuple[list[tuple[int, ...]], Int[np.ndarray, " region"]]:
        """The distinct shapes of the tables, and which one each region has."""
        shapes, number = [], np.zeros(len(self), int)
        arities = sets.sizes(self.regions)
        for arity in np.flatnonzero(np.bincount(arities)):
            members = np.flatnonzero(arities == arity)
            rows = self.states[self.regions[members].indices].reshape(-1, arity)
            # Sorting whole rows is slow, and on a lattice they are all the same.
            kinds, kind = np.unique(
                rows[:1] if (rows == rows[0]).all() else rows, axis=0, return_inverse=True
            )
            number[members] = len(shapes) + kind.ravel()
            shapes += map(tuple, kinds.tolist())
        return shapes, number

    def _factor_graph(self) -> tuple[Family, sets.Inclusions, Int[np.ndarray, " factor"]]:
        """The regions, their pairs, and the region of each factor of several variables."""
        factors = self.factors[sets.sizes(self.factors) > 1]
        first = own = np.arange(factors.shape[0], dtype=np.int32)
        if ((equal := sets.first_equal(factors)) != own).any():
            first = np.where(self._table_sizes(factors) <= MOST_MERGED, equal, own)
            factors = factors[first == own]
        regions = sets.stack(factors, self.factors[self.factors.shape[0] - len(self.rank) :])
        factor, axis = sets.ragged(sets.sizes(factors))
        single = factors.shape[0] + self.variable_of_rank[factors.indices]
        pairs = sets.Inclusions(factor.astype(np.int32), single.astype(np.int32), 1 << axis)
        return regions, pairs, np.cumsum(first == own, dtype=np.int32)[first] - 1

    def _close(self, groups: list[np.ndarray]) -> tuple[Family, sets.Inclusions]:
        clusters = sets.distinct(self.family(groups))
        self._check_tables(clusters, "a cluster", "Choose smaller clusters")
        # A factor inside a larger set would be a region with counting number 0, and change nothing.
        uncovered = sets.distinct(sets.outside(self.factors, clusters, strict=False))
        advice = "Only a factor graph takes it, with a kind from jp.factors: leave out clusters="
        self._check_tables(uncovered, "a factor", advice)
        regions = sets.intersections(
            sets.stack(clusters, sets.outside(uncovered, uncovered, strict=True))
        )
        return regions, sets.inclusions(regions, regions, strict=True)

    def _check_tables(self, regions: Family, name: str, advice: str) -> None:
        """Refuse a region whose table is too large to index."""
        arities, bits = sets.sizes(regions), regions @ np.log2(self.states)
        if (large := np.flatnonzero((arities > MAX_ARITY) | (bits >= 31))).size:
            raise ValueError(
                f"{name} has {arities[large[0]]} variables and 2^{bits[large[0]]:.0f} states; the"
                f" limits for a table are {MAX_ARITY} and 2^31. {advice}"
            )

    def _table_sizes(self, regions: Family) -> Int[np.ndarray, " region"]:
        bits = np.minimum(regions @ np.log2(self.states), _COUNTLESS_BITS)
        return np.rint(np.exp2(bits)).astype(np.int64)

    def _counting_numbers(self, choice: Counting) -> Float[np.ndarray, " region"]:
        counting, factors = np.ones(len(self)), slice(len(self) - len(self.rank))
        if not is_mobius(choice, self.closed):
            regions = self.regions[factors]
            counting[factors] = factor_counting(
                choice, self.structure, regions, self._region_of_wide
            )
        arities = sets.sizes(self.regions)[self.pairs.inner]
        for arity in np.flatnonzero(np.bincount(arities))[::-1]:
            here = arities == arity
            np.subtract.at(counting, self.pairs.inner[here], counting[self.pairs.outer[here]])
        return counting

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poset) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def _cluster_groups(clusters: Clusters, variables: int) -> list[np.ndarray]:
    """Clusters given as rows, or as arrays of rows, in arrays of one size each."""
    try:
        items = [clusters] if isinstance(clusters, np.ndarray) else list(clusters)
        items = [sorted(item) if isinstance(item, set | frozenset) else item for item in items]
        rows = sorted((item for item in items if np.ndim(item) < 2), key=len)
    except TypeError:
        raise WrongType("clusters must be a list of lists of variables") from None
    groups = [list(group) for _, group in itertools.groupby(rows, len)]
    groups += [item for item in items if np.ndim(item) >= 2]
    groups = [variable_rows(group, "clusters") for group in groups]
    for group in groups:
        check_range(group, variables, "a cluster")
    return groups
