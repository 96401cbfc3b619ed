"""From a poset to the index tables that the devices hold."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxpot.regions.block_plans import StructuredGroups
from jaxpot.regions.factor_index import FactorIndex
from jaxpot.regions.layout import Layout
from jaxpot.regions.links import TooLargeError
from jaxpot.regions.operators import Operators
from jaxpot.regions.poset import Poset
from jaxpot.regions.reweighting import Counting, is_mobius
from jaxpot.regions.sharded.build import shard
from jaxpot.regions.sharded.partition import distribute
from jaxpot.regions.terms import Terms


class IndexTables(NamedTuple):
    terms: Terms
    operators: Operators
    factor_index: FactorIndex


class Builder:
    """A poset, and the groups that have no tables. It is on the host, and compared by content.

    Which groups those are is known only once the energies are, so each choice is built on demand.
    """

    def __init__(self, poset: Poset, mesh: Mesh | None, structured: StructuredGroups = ()) -> None:
        self.poset, self.mesh, self.structured = poset, mesh, structured
        self._variants: dict[StructuredGroups | str, Builder] = {}

    def with_structured(self, structured: StructuredGroups) -> "Builder":
        if structured == self.structured:
            return self
        return self._variants.setdefault(structured, Builder(self.poset, self.mesh, structured))

    def with_counting(self, counting: Counting) -> "Builder":
        def built() -> Builder:
            return Builder(Poset(self.poset.structure, "bethe", counting), self.mesh)

        if is_mobius(counting, self.poset.closed) and self.poset.closed:
            return self
        if not isinstance(counting, str):
            return built()
        if counting not in self._variants:
            self._variants[counting] = built()
        return self._variants[counting]

    @functools.cached_property
    def kept(self) -> IndexTables:
        return self.build()

    @functools.cached_property
    def layout(self) -> Layout:
        with self._advising():
            return Layout(self.poset, self.structured)

    @functools.cached_property
    def constants(self) -> IndexTables:
        """Index tables for a traced function to close over, as it cannot over other processes'."""
        return self.kept if jax.process_count() == 1 else self.build(distributes=False)

    def build(self, distributes: bool = True) -> IndexTables:
        layout = self.layout
        with self._advising(), jax.ensure_compile_time_eval():
            if self.mesh is None:
                terms = Terms(layout)
                return IndexTables(
                    terms, layout.operators(), FactorIndex(self.poset.structure, terms)
                )
            place = functools.partial(distribute, self.mesh) if distributes else jax.device_get
            return IndexTables(*jax.tree.map(place, shard(layout, self.mesh)))

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except TooLargeError as error:
            advice = (
                "Choose fewer or smaller clusters"
                if self.poset.closed
                else "Factors from jp.factors need no tables, but only jp.solve, jp.diffuse and"
                " what is built on them take those"
            )
            raise ValueError(f"{error}. {advice}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Builder) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple:
        return self.poset, self.mesh, self.structured
