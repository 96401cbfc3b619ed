"""An ordinary sweeper, with its fast paths for dense blocks, on each device's share of a graph."""

from collections.abc import Callable
from typing import Any, TypeVar, final

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpot.inference.sweeps import sweep
from jaxpot.inference.sweeps.sweep import Beliefs
from jaxpot.inference.sweeps.sweeper import Sweeper
from jaxpot.regions.operators import Slots, Tables
from jaxpot.regions.sharded.operators import ShardedOperators
from jaxpot.regions.sharded.shares import per_device

T = TypeVar("T")


@final
class ShardedSweeper(Sweeper):
    """To `local`, a padded region is one with no energy and no neighbours."""

    operators: ShardedOperators  # pyright: ignore[reportIncompatibleVariableOverride]
    local: Sweeper

    def pack(self, flux: Slots) -> Slots:
        return self._each(type(self.local).pack, flux)

    def unpack(self, flux: Slots, log_marginals: Slots) -> Slots:
        return self._each(type(self.local).unpack, flux, log_marginals)

    def beliefs(self, potential: Tables, flux: Slots) -> Beliefs:
        state = self._each(type(self.local).beliefs, potential, flux)
        terms = zip(self.operators.blocks, state.log_partitions, strict=True)
        counted = tuple(jnp.where(block.real.reshape(term.shape), term, 0) for block, term in terms)
        return state._replace(log_partitions=counted)

    def residual(self, state: Beliefs) -> Float[Array, ""]:
        return sweep.largest([self._each(lambda local, own: local.residual(own)[None], state)])

    def log_probabilities(self, log_marginals: Slots) -> tuple[Array, ...]:
        return self._each(type(self.local).log_probabilities, log_marginals)

    def log_weights(self, log_marginals: Slots) -> Slots:
        return self._each(type(self.local).log_weights, log_marginals)

    def centred(self, flux: Slots, weights: Slots, rounded: bool = False) -> Slots:
        return self._each(lambda local, *own: local.centred(*own, rounded), flux, weights)

    def _each(self, method: Callable[..., T], *arrays: Any) -> T:
        return per_device(self.operators.mesh, method, self.local, *arrays)
