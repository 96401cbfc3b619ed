"""A batch of copies of one graph as a single graph, with the copies of each region side by side.

`vmap` puts the batch first, and so gathers every number on its own. With the batch last, a gather
moves whole vectors, and even a small graph has a long axis to work along.
"""

from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpot._backend.barriers import fusion_barrier
from jaxpot.regions.blocks import Block
from jaxpot.regions.indexing import take
from jaxpot.regions.operators import Operators, Slots, Tables


@final
class InterleavedOperators(Operators):
    """Region r of copy k is region `r * copies + k`. The blocks must have the regions last."""

    single: Operators
    copies: int = eqx.field(static=True)

    def __init__(self, single: Operators, copies: int) -> None:
        def repeated(block: Block) -> Block:
            return jax.tree.map(lambda array: jnp.repeat(array, copies, axis=-1), block)

        self.blocks, self.inflows = tuple(map(repeated, single.blocks)), single.inflows
        self.first_outer, self.single, self.copies = single.first_outer, single, copies
        self.odds = None if single.odds is None else InterleavedOperators(single.odds, copies)

    def below(self, tables: Sequence[Array]) -> Slots:
        inner = list(tables[: self.inner_count])
        if any(block.is_padded for block in self.single.outer):
            inner.append(jnp.zeros(self.copies, inner[0].dtype))
        joined = self._joined(inner)
        return tuple(
            take(joined, block.source.ravel()).reshape(block.slots_shape[0], -1)
            for block in self.single.outer
        )

    def add_inflow(self, tables: Tables, slots: Slots) -> Tables:
        joined = self._joined(slots)
        sums = (
            fusion_barrier(table.reshape(-1, self.copies) + inflow(joined)).reshape(table.shape)
            for table, inflow in zip(tables, self.inflows, strict=False)
        )
        return (*sums, *tables[self.inner_count :])

    def _joined(self, arrays: Sequence[Array]) -> Array:
        return fusion_barrier(jnp.concatenate([each.reshape(-1, self.copies) for each in arrays]))
