"""The region graph of a model."""

import copy
from collections.abc import Sequence
from typing import Any, Literal, final

import equinox as eqx
import numpy as np
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Float

from jaxpot._module import Module
from jaxpot.checks import WrongType, check_type
from jaxpot.regions.block_plans import StructuredGroups, has_costly_tables
from jaxpot.regions.building import Builder, IndexTables
from jaxpot.regions.clusters import ClusterRule, Clusters
from jaxpot.regions.factor_index import FactorIndex
from jaxpot.regions.layout import Layout
from jaxpot.regions.operators import Operators
from jaxpot.regions.poset import Poset
from jaxpot.regions.reweighting import Counting
from jaxpot.regions.sharded.terms import NEEDS_ONE_DEVICE
from jaxpot.regions.structure import Structure
from jaxpot.regions.terms import Terms


@final
class RegionGraph(Module):
    r"""A model's structure, and the regions between which belief propagation passes messages.

    A region is a small set of variables. Larger regions usually give better estimates, at a cost
    that is exponential in their size. The graph holds no energies, so build it once and reuse it.

    The estimate weights each region's entropy by a counting number. By default that is
    $c_b = 1 - \sum_{a \supset b} c_a$, so that every variable and factor is counted once in total.

    Args:
        scopes: the variables of each factor, as a list of int arrays (factors, arity). Each array
            is a group of factors whose tables have one shape.
        states: the number of states, as one int for all variables or as one for each.
        clusters: the largest regions. `"bethe"` takes the scopes and the single variables: the
            factor graph of ordinary belief propagation. Otherwise give lists of variables,
            `jp.plaquettes(...)`, `jp.loops(k)` or `jp.budget(entries)`. The regions are then those
            clusters, the scopes that lie inside nothing larger, and all their intersections.
        counting: on a factor graph, each factor's counting number ρ. A variable counts 1 minus
            the ρ of its factors. `"mobius"` sets ρ = 1, and is the default except in a
            `jp.nn.CRF`. `"convex"` is tree-reweighted belief propagation, which has one fixed
            point, whose ln Z is an upper bound. You can also give a number, or a list with a
            number or an array for each group.
        mesh: devices to shard the regions over, for `jp.solve` and `jp.diffuse`. Pass such a
            graph to a jitted function as an argument, since a constant is copied to every device.

    >>> graph = jp.RegionGraph([jp.lattice((2, 3))], 2, clusters=jp.plaquettes((2, 3)))
    >>> dict(zip(graph.regions, graph.counting_numbers.tolist()))
    {(0, 1, 3, 4): 1.0, (1, 2, 4, 5): 1.0, (1, 4): -1.0}
    """

    # None if they would be large, and may never be needed.
    _index_tables: IndexTables | None
    _builder: Builder = eqx.field(static=True)

    def __init__(
        self,
        scopes: Sequence[ArrayLike | Sequence[Sequence[int]]],
        states: ArrayLike | Sequence[int],
        clusters: Literal["bethe"] | Clusters | ClusterRule = "bethe",
        *,
        counting: Counting = None,
        mesh: Mesh | None = None,
    ) -> None:
        if not isinstance(mesh, Mesh | None):
            raise WrongType(f"mesh must be a jax.sharding.Mesh, from jax.make_mesh, not {mesh!r}")
        poset = Poset(Structure(scopes, states), clusters, counting)
        self._builder = Builder(poset, mesh)
        self._index_tables = None if has_costly_tables(poset) else self._builder.build()

    @property
    def mesh(self) -> Mesh | None:
        """The devices that the regions are sharded over."""
        return self._builder.mesh

    @property
    def operators(self) -> Operators:
        """The maps between the regions' tables."""
        return self._built.operators

    @property
    def terms(self) -> Terms:
        """The map from the factors to the regions."""
        return self._built.terms

    @property
    def factor_index(self) -> FactorIndex:
        """Where each factor's energy is, for a joint state."""
        return self._built.factor_index

    @property
    def _built(self) -> IndexTables:
        return self._index_tables or self._builder.constants

    @property
    def layout(self) -> Layout:
        """Where each region's table is, on one device."""
        if self.mesh is not None:
            raise ValueError(NEEDS_ONE_DEVICE)
        return self._builder.layout

    @property
    def poset(self) -> Poset:
        """The regions and their order."""
        return self._builder.poset

    @property
    def structure(self) -> Structure:
        """The model's scopes and state counts."""
        return self.poset.structure

    @property
    def regions(self) -> list[tuple[int, ...]]:
        """The variables of each region, in increasing order."""
        rows = self.poset.regions
        members, ends = self.poset.variable_of_rank[rows.indices].tolist(), rows.indptr.tolist()
        return [
            tuple(sorted(members[start:end])) for start, end in zip(ends, ends[1:], strict=False)
        ]

    @property
    def counting_numbers(self) -> Float[np.ndarray, " region"]:
        """The counting number of each of `regions`."""
        return self.poset.counting.copy()

    def __repr__(self) -> str:
        entries = (
            "" if self._index_tables is None else f", {self.poset.entries.sum()} table entries"
        )
        return (
            f"RegionGraph({self.structure.variables} variables, {len(self.poset)} regions{entries})"
        )


def with_structured(graph: RegionGraph, structured: StructuredGroups) -> RegionGraph:
    """The same regions, with blocks of structured factors in place of these groups' tables."""
    return _rebuilt(graph, graph._builder.with_structured(structured))


def with_more_scopes(graph: RegionGraph, singles: Sequence[np.ndarray]) -> RegionGraph:
    """The same regions, for a model with more groups of factors on single variables."""
    structure = Structure([*graph.structure.scopes, *singles], graph.structure.states)
    clusters = graph.regions if graph.poset.closed else "bethe"
    counting: Any = graph.poset.counting_choice
    counting = (
        [*counting, *[1.0] * len(singles)] if isinstance(counting, list | tuple) else counting
    )
    return _rebuilt(graph, Builder(Poset(structure, clusters, counting), graph.mesh))


def with_counting(graph: RegionGraph, counting: Counting) -> RegionGraph:
    """The same regions with other counting numbers. A graph remembers those that have a name."""
    builder = graph._builder.with_counting(counting)
    is_lazy = graph._index_tables is None or builder is graph._builder
    return _rebuilt(graph, builder, None if is_lazy else builder.kept)


def structured_groups(graph: RegionGraph) -> StructuredGroups:
    return graph._builder.structured


def _rebuilt(
    graph: RegionGraph, builder: Builder, index_tables: IndexTables | None = None
) -> RegionGraph:
    if builder is graph._builder:
        return graph
    graph = copy.copy(graph)
    vars(graph).update(_builder=builder, _index_tables=index_tables)
    return graph


def checked_structure(graph: RegionGraph) -> Structure:
    """`graph.structure`, or an error that says what to pass in place of a model."""
    advice = "For a model, use jp.infer(model) or jp.RegionGraph(model.scopes, model.states)"
    check_type(graph, RegionGraph, "a RegionGraph", advice)
    return graph.structure
