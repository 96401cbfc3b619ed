"""Groups of structured factors whose energies are multiplied by a number, or switched off."""

from collections.abc import Callable
from typing import Any, Self, final

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpot._backend.short_axes import Reduction
from jaxpot.factors.forbidden import is_forbidden, times
from jaxpot.factors.kinds.arithmetic import FastOdds, Marginals, Odds, Scores, normalised
from jaxpot.factors.kinds.factor import EnergyRange, Factor, PerFactor, States


class _Wrapper(Factor):
    factor: Factor

    @property
    def _name(self) -> str:
        return self.factor._name

    @property
    def _forbids_alone(self) -> bool:
        return self.factor._forbids_alone

    def _is_valid(self) -> Bool[Array, ""]:
        return self.factor._is_valid()

    def _holds_at_any_beta(self) -> Bool[Array, ""] | bool:
        return self.factor._holds_at_any_beta()


@final
class Scaled(_Wrapper):
    """What multiplying does to a table, where the module has no field that could do it."""

    scale: Float[Array, ""]

    def _map_rows(self, function: Callable[[Array], Any]) -> Self:
        return self._with(factor=self.factor._map_rows(function))

    def _arranged(self, count: int, states: States) -> Self:
        return self._with(factor=self.factor._arranged(count, states))

    def _energy(self, state: Array, states: States) -> Array:
        energy = self.factor._energy(state, states)
        return jnp.where(energy == jnp.inf, energy, times(self.scale, energy))

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        return self.factor._energy_range(states, like).times(self.scale)

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        return self.factor._marginals(scores, beta * self.scale, how)

    def _fast_odds(self, incoming: Odds) -> FastOdds | None:
        # Only kinds that no β changes have these, or are left unexpanded at another β.
        return self.factor._fast_odds(incoming)

    def _supported(self, scores: Scores) -> Array:
        return self.factor._supported(scores)


@final
class Masked(_Wrapper):
    """Factors with the energy 0 wherever `active` is false, whatever their fields hold there."""

    active: Bool[Array, " factor"]

    def _map_rows(self, function: Callable[[Array], Any]) -> Self:
        return self._with(factor=self.factor._map_rows(function), active=function(self.active))

    def _arranged(self, count: int, states: States) -> Self:
        def cleaned(rows: Array) -> Array:
            """With an active factor's row in place of each of the others."""
            if rows.shape[-1] == 1:
                return rows
            stand_in = jnp.where(
                self.active.any(), rows[..., jnp.argmax(self.active)], jnp.zeros_like(rows[..., 0])
            )
            return jnp.where(jnp.broadcast_to(self.active, rows.shape), rows, stand_in[..., None])

        return self._with(factor=self.factor._arranged(count, states)._map_rows(cleaned))

    def _energy(self, state: Array, states: States) -> Array:
        return jnp.where(self.active, self.factor._energy(state, states), 0)

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        *ends, has_zeros = self.factor._energy_range(states, like)
        least, greatest = (jnp.where(self.active, end, 0) for end in ends)
        return EnergyRange(least, greatest, has_zeros & self.active)

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        found, (alone, totals) = self.factor._marginals(scores, beta, how), normalised(scores, how)
        return Marginals(
            jnp.where(self.active[None, None], found.log_marginals, alone),
            jnp.where(self.active, found.log_partitions, totals),
        )

    def _fast_odds(self, incoming: Odds) -> FastOdds | None:
        fast = self.factor._fast_odds(incoming)
        return fast and fast._replace(messages=jnp.where(self.active[None], fast.messages, 0))

    def _supported(self, scores: Scores) -> Array:
        own = self.factor._supported(scores)
        return jnp.where(self.active[None, None], own, ~is_forbidden(-scores))

    @property
    def _pads(self) -> bool:
        return self.factor._pads

    def _padded(self, extra: int) -> Self:
        return self._with(factor=self.factor._padded(extra))
