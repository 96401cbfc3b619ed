"""The block of factors that have messages, but no tables."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import exp_of_negative
from jaxpot._backend.short_axes import Reduction, reduce_axis
from jaxpot.regions.blocks import Block
from jaxpot.regions.counting import CountingNumbers
from jaxpot.regions.indexing import StridedPlaces, take


@final
class StructuredBlock(Block):
    """Factors of one kind, with a slot for each variable in the order of the scope.

    The slots are (arity × most states, factor). A factor with fewer variables than the others is
    padded in front. In place of a table it has one number, which stands for the least entry.

    Attributes:
        places: `source`, in a compact form where that saves much.
        present: which slot entries are not padding, or None if all are real.
        rows: on a mesh, the number that each factor would have on one device.
        states: the most states on each axis.
    """

    counting: CountingNumbers
    places: Int[Array, "entry factor"] | StridedPlaces
    present: Bool[Array, "entry factor"] | None
    rows: Int[Array, " factor"] | None
    states: tuple[int, ...] = eqx.field(static=True)

    @property
    def source(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.places.expanded() if isinstance(self.places, StridedPlaces) else self.places

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, len(self.counting.whole))

    @property
    def slots_shape(self) -> tuple[int, ...]:
        return self.places.shape

    @property
    def is_padded(self) -> bool:
        return self.present is not None

    @property
    def has_tables(self) -> bool:
        return False

    def read(self, joined: Array) -> Array:
        # With no barrier, since only the sum with the flux is stored.
        source = (
            self.places.expanded(joined) if isinstance(self.places, StridedPlaces) else self.places
        )
        return take(joined, source.ravel()).reshape(self.slots_shape)

    def by_variable(self, slots: Array) -> Array:
        """The slots as (arity, most states, factor)."""
        return slots.reshape(len(self.states), max(self.states), slots.shape[-1])

    def total(self, tables: Array, how: Reduction) -> Array:
        return tables[0]

    def on_tables(self, per_region: Array) -> Array:
        return per_region[None]

    def on_slots(self, per_region: Array) -> Array:
        return per_region[None]

    def broadcast_sum(self, slots: Array) -> Array:
        least = -reduce_axis(self.by_variable(-self.pad(slots, jnp.inf)), 1, "max")
        return reduce_axis(jnp.where(least == jnp.inf, 0, least), 0, "sum")[0]

    def marginals(self, tables: Array, how: Reduction) -> tuple[Array, Array]:
        return jnp.broadcast_to(tables, self.slots_shape), tables[0]

    def slot_sums(self, slots: Array) -> Array:
        return reduce_axis(self.by_variable(slots), 1, "sum")[:, 0]

    def fill_slots(self, per_slot: Array) -> Array:
        return self.pad(jnp.repeat(fusion_barrier(per_slot), max(self.states), axis=0))

    def mobius(self, slots: Array) -> Array:
        return slots

    def slot_mobius(self, dtype: DTypeLike) -> Array:
        return self.pad(jnp.full(self.slots_shape, -1, dtype))

    def pad(self, slots: Array, value: float = 0.0) -> Array:
        return slots if self.present is None else jnp.where(self.present, slots, value)

    def entry_numbers(self) -> Int[Array, "entry factor"]:
        return lax.broadcasted_iota(jnp.int32, self.slots_shape, 0) % max(self.states)

    def total_variation(self, log_first: Array, log_second: Array) -> Array:
        gaps = jnp.abs(exp_of_negative(log_first) - exp_of_negative(log_second))
        return fusion_barrier(self.slot_sums(fusion_barrier(gaps)) / 2)
