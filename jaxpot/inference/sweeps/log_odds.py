"""A sweep of a factor graph of binary variables, with one log-odds in place of each table of two.

That halves what a sweep gathers and stores, and leaves it nothing to normalise.
"""

from collections.abc import Callable
from typing import final

import jax.numpy as jnp
from jaxtyping import Array

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import exp_of_negative
from jaxpot._backend.short_axes import reduce_axis
from jaxpot.factors.interface import MessageRule
from jaxpot.factors.log_odds import Odds, log_normaliser, to_log_odds, to_pairs
from jaxpot.inference.pytrees import tree_max
from jaxpot.inference.sweeps.sweep import Gathered, Sweep
from jaxpot.regions.operators import Operators, Slots, Tables


@final
class LogOddsSweep(Sweep):
    """For operators that have `odds`, and factors that take and return log-odds."""

    operators: Operators
    factors: tuple[MessageRule, ...]

    def residual(self, log_below: Slots, log_marginals: Slots) -> Array:
        def variation(first: Odds, second: Odds) -> Array:
            gaps = jnp.abs(_sigmoid(first) - _sigmoid(second))
            return fusion_barrier(reduce_axis(gaps, 0, "max")[0])

        return tree_max(self._each_block(variation, log_below, log_marginals))

    def probabilities(self, log_marginals: Slots) -> Slots:
        return tuple(map(_sigmoid, log_marginals))

    def encode(self, flux: Slots) -> Slots:
        return self._each_block(to_log_odds, flux)

    def decode(self, flux: Slots, log_marginals: Slots) -> Slots:
        return self._each_block(to_pairs, flux, log_marginals)

    def variances(self, log_marginals: Slots) -> Slots:
        ratios = (jnp.exp(-jnp.abs(odds)) for odds in log_marginals)
        return tuple(ratio / jnp.square(1 + ratio) for ratio in ratios)

    def centre(self, flux: Slots, variances: Slots, rounded: bool = False) -> Slots:
        return flux

    def gather(self, operators: Operators, potential: Tables, flux: Slots) -> Gathered:
        assert operators.odds is not None
        variables, *energies = potential
        (energy,) = operators.odds.add_inflow((to_log_odds(variables),), flux)
        log_odds = -energy
        normaliser = log_normaliser(log_odds)
        log_table = to_pairs(log_odds, log_odds) - normaliser
        # As in `LogOdds`, each message counts as 0 on the probable state.
        total = normaliser[0] - jnp.where(log_odds[0] > 0, variables[1], variables[0])
        return Gathered([log_table], [total], operators.odds.below((log_odds,)), energies)

    def _each_block(self, function: Callable[..., Array], *slots: Slots) -> Slots:
        return self.operators.on_each_device(lambda _, *own: tuple(map(function, *own)), *slots)


def _sigmoid(log_odds: Array) -> Array:
    ratio = exp_of_negative(-jnp.abs(log_odds))
    return jnp.where(log_odds > 0, 1, ratio) / (1 + ratio)
