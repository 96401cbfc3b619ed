"""The operators δ, d and ζ, which move tables between regions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxpot._backend.barriers import fusion_barrier
from jaxpot.regions.blocks import Block, DenseBlock
from jaxpot.regions.indexing import PaddedSum, ScatteredSum

T = TypeVar("T")
# One array per block: a table on each region, or a table on b for each pair a ⊃ b.
Tables = tuple[Array, ...]
Slots = tuple[Array, ...]


class Operators(eqx.Module):
    """A region graph as blocks, and the maps between them.

    The *inner* blocks come first, and hold every region that lies inside another. The *outer*
    blocks come last, and hold every region that has another inside it; only they have slots. A
    block can be both. Those of structured factors are the very last.

    A factor graph of binary variables in dense blocks also has `odds`: the same maps for one
    number on each variable and in each slot.
    """

    blocks: tuple[Block, ...]
    inflows: tuple[PaddedSum | ScatteredSum, ...]
    first_outer: int = eqx.field(static=True)
    odds: "Operators | None" = eqx.field(default=None, kw_only=True)

    @property
    def inner_count(self) -> int:
        return len(self.inflows)

    @property
    def inner(self) -> tuple[Block, ...]:
        return self.blocks[: self.inner_count]

    @property
    def outer(self) -> tuple[Block, ...]:
        return self.blocks[self.first_outer :]

    @property
    def structured(self) -> tuple[Block, ...]:
        return tuple(block for block in self.outer if not block.has_tables)

    @property
    def message_entries(self) -> int:
        return sum(math.prod(block.slots_shape) for block in self.outer)

    @property
    def two_level(self) -> bool:
        """Whether no region lies between two others, as in a factor graph."""
        return self.inner_count == self.first_outer

    @property
    def reweighted(self) -> bool:
        """Whether it is a factor graph whose factors have counting numbers other than 1."""
        return any(block.counting.fraction is not None for block in self.outer)

    @property
    def dense_outer(self) -> tuple[DenseBlock | None, ...]:
        """Each outer block as `on_each_device` passes it, or None if the block is not dense."""
        return tuple(block if isinstance(block, DenseBlock) else None for block in self.outer)

    def on_each_device(self, function: Callable[..., T], *arrays: Any) -> T:
        """Call `function(operators, *arrays)`. A sharded graph may pass each device its shard."""
        return function(self, *arrays)

    def zero_tables(self, dtype: DTypeLike) -> Tables:
        return tuple(jnp.zeros(block.shape, dtype) for block in self.blocks)

    def zero_slots(self, dtype: DTypeLike) -> Slots:
        return tuple(jnp.zeros(block.slots_shape, dtype) for block in self.outer)

    def each_outer(self, function: Callable[..., Array], *slots: Sequence[Array]) -> Slots:
        """Call `function(block, *arrays)` on every outer block."""
        return tuple(function(*items) for items in zip(self.outer, *slots, strict=True))

    def weigh(self, slots: Slots, power: int = 1) -> Slots:
        """Multiply by a power of each factor's counting number, if the graph is `reweighted`."""
        if not self.reweighted:
            return slots
        return self.each_outer(
            lambda a, x: a.on_slots(a.counting.astype(x.dtype) ** power) * x, slots
        )

    def weigh_tables(self, tables: Sequence[Array], power: int = 1) -> Sequence[Array]:
        """`weigh`, for the tables of the factors."""
        if not self.reweighted:
            return tables
        return self.each_outer(
            lambda a, x: a.on_tables(a.counting.astype(x.dtype) ** power) * x, tables
        )

    def below(self, tables: Sequence[Array]) -> Slots:
        """Copy the table of b into the slot of each pair a ⊃ b. Only the inner blocks are read."""
        if not self.outer:
            return ()
        inner = list(tables[: self.inner_count])
        if any(block.is_padded for block in self.outer):
            inner.append(jnp.zeros(1, inner[0].dtype))
        joined = fusion_barrier(join(inner))
        return self.each_outer(lambda block: block.read(joined))

    def add_inflow(self, tables: Tables, slots: Slots) -> Tables:
        r"""$u_b + \sum_{a \supset b} \varphi_{ab}$."""
        if not slots:
            return tables
        joined = fusion_barrier(join(slots))
        sums = (
            fusion_barrier(table.ravel() + inflow(joined)).reshape(table.shape)
            for table, inflow in zip(tables, self.inflows, strict=False)
        )
        return (*sums, *tables[self.inner_count :])

    def add_broadcast(self, tables: Tables, slots: Slots) -> Tables:
        r"""$u_a + \sum_{b \subset a} \varphi_{ab}$."""
        sums = self.each_outer(
            lambda block, table, slot: table + block.broadcast_sum(slot),
            tables[self.first_outer :],
            slots,
        )
        return (*tables[: self.first_outer], *sums)

    def add_boundary(self, tables: Tables, flux: Slots) -> Tables:
        r"""$h + \delta \varphi$."""
        return self.add_broadcast(self.add_inflow(tables, flux), tuple(-part for part in flux))

    def zeta(self, tables: Tables) -> Tables:
        r"""$(\zeta h)_a = \sum_{b \subseteq a} h_b$."""
        return self.add_broadcast(tables, self.below(tables))


def join(arrays: Sequence[Array]) -> Array:
    return jnp.concatenate([array.ravel() for array in arrays])
