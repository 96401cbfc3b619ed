"""A factor graph of binary variables, swept with one log-odds in place of each table of two.

That halves what a sweep gathers and stores, and leaves it nothing to normalise.
"""

import functools
from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpot.barrier import keep
from jaxpot.inference import sweep
from jaxpot.inference.scaling import is_forbidden
from jaxpot.inference.sweep import Beliefs
from jaxpot.inference.sweeper import Sweeper, TableSweeper
from jaxpot.regions.log_space import logsumexp, probability
from jaxpot.regions.operators import Operators, Slots, Tables
from jaxpot.regions.reductions import reduce_axis

Packed = Float[Array, "*batch slot region"]
Unpacked = Float[Array, "*batch 2*slot region"]


def fastest_sweeper(operators: Operators) -> Sweeper:
    odds = operators.odds
    return TableSweeper(operators) if odds is None else OddsSweeper(operators, odds)


@final
class OddsSweeper(Sweeper):
    """Packs a table into its second entry less its first."""

    operators: Operators
    odds: Operators

    def pack(self, flux: Slots) -> Slots:
        return tuple(map(_difference, flux))

    def unpack(self, flux: Slots, log_marginals: Slots) -> Slots:
        return tuple(map(_zero_on_probable, flux, log_marginals))

    def beliefs(self, potential: Tables, flux: Slots) -> Beliefs:
        own, *tables = potential
        (energy,) = self.odds.add_inflow((_difference(own),), flux)
        log_odds = -energy
        normaliser = _normaliser(log_odds)
        log_tables = [_zero_on_probable(log_odds, log_odds) - normaliser]
        totals = [normaliser - jnp.where(log_odds > 0, own[..., 1:, :], own[..., :1, :])]
        log_below, log_marginals = tuple(-part for part in self.odds.below((energy,))), []
        for block, table, below, part in zip(
            self.operators.outer, tables, log_below, flux, strict=True
        ):
            logs = block.spread(_zero_on_probable(below + part, below)) - table
            marginals, total = block.marginals(logs, "logsumexp")
            log_marginals.append(_difference(marginals))
            log_tables.append(logs - block.on_tables(total))
            normalisers = reduce_axis(_normaliser(below), below.ndim - 2, "sum")
            totals.append(block.on_slots(total) - normalisers)
        log_residual = tuple(
            jnp.where(is_forbidden(jnp.abs(marginal)), 0, below - marginal)
            for below, marginal in zip(log_below, log_marginals, strict=True)
        )
        return Beliefs(
            tuple(log_tables), log_below, tuple(log_marginals), log_residual, tuple(totals)
        )

    def residual(self, state: Beliefs) -> Float[Array, ""]:
        def variation(first: Packed, second: Packed) -> Array:
            gaps = jnp.abs(_sigmoid(first) - _sigmoid(second))
            return keep(reduce_axis(gaps, gaps.ndim - 2, "max"))

        return sweep.largest(map(variation, state.log_below, state.log_marginals))

    def log_probabilities(self, log_marginals: Slots) -> tuple[Array, ...]:
        return tuple(
            jnp.minimum(sign * odds, 0) - _normaliser(odds)
            for odds in log_marginals
            for sign in (-1, 1)
        )

    def log_weights(self, log_marginals: Slots) -> Slots:
        return tuple(-jnp.abs(odds) - 2 * _normaliser(odds) for odds in log_marginals)

    def centred(self, flux: Slots, weights: Slots, rounded: bool = False) -> Slots:
        return flux


def _difference(tables: Unpacked) -> Packed:
    first, second = (jnp.split(tables, tables.shape[-2], axis=-2)[start::2] for start in (0, 1))
    rows = list(map(jnp.subtract, second, first))
    # XLA would store a concatenation, slowly, but it fuses a choice.
    number = jnp.arange(len(rows))[:, None]
    return functools.reduce(
        lambda joined, k: jnp.where(number == k, rows[k], joined), range(1, len(rows)), rows[0]
    )


def _zero_on_probable(differences: Packed, log_odds: Packed) -> Unpacked:
    """Tables with these differences. A huge one then rounds away nothing on the probable state."""
    difference, first_is_rare = differences[..., None, :], log_odds[..., None, :] > 0
    is_first = jnp.arange(2)[:, None] == 0
    tables = jnp.where(is_first == first_is_rare, jnp.where(is_first, -difference, difference), 0)
    return tables.reshape(*differences.shape[:-2], -1, differences.shape[-1])


def _normaliser(log_odds: Array) -> Array:
    """-ln p of the probable state. At 0 its derivative takes the side of `_zero_on_probable`."""
    return logsumexp([jnp.zeros_like(log_odds), jnp.where(log_odds > 0, -log_odds, log_odds)])


def _sigmoid(log_odds: Array) -> Array:
    ratio = probability(-jnp.abs(log_odds))
    return jnp.where(log_odds > 0, 1, ratio) / (1 + ratio)
