"""Factors of binary variables, whose messages are single numbers: ln m(1) - ln m(0)."""

from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxpot._backend.short_axes import concatenate_rows, is_short, logsumexp, reduce_axis
from jaxpot.factors.interface import FactorBeliefs, MessageRule
from jaxpot.regions.blocks import Block

Odds = Float[Array, "slot region"]
Pairs = Float[Array, "2*slot region"]


@final
class LogOdds(MessageRule):
    """Dense tables of energies, with log-odds for the messages and the marginals."""

    def beliefs(self, block: Block, energies: Array, log_below: Odds, flux: Odds) -> FactorBeliefs:
        tables = _log_weights(block, energies, log_below, flux)
        marginals, totals = block.marginals(tables, "logsumexp")
        # The beliefs in `tables` had 0 on their probable states, and were not normalised.
        normalisers = reduce_axis(log_normaliser(log_below), 0, "sum")[0]
        log_tables = tables - block.on_tables(totals)
        return FactorBeliefs(to_log_odds(marginals), log_tables, totals - normalisers)


def marginal_rows(block: Block, energies: Array, log_below: Odds, flux: Odds) -> list[Array]:
    """The log-odds of the marginals, as a row for each variable of the factors."""
    tables = _log_weights(block, energies, log_below, flux)
    return _differences(block.marginals(tables, "logsumexp")[0])


def to_log_odds(pairs: Pairs) -> Odds:
    if not is_short(len(pairs) // 2):
        return pairs[1::2] - pairs[::2]
    return concatenate_rows(_differences(pairs))


def to_pairs(differences: Odds, log_odds: Odds) -> Pairs:
    """Pairs with these differences, and with 0 on the state that `log_odds` makes probable.

    A huge difference then rounds away nothing on the probable state.
    """
    difference, first_is_rare = differences[:, None], log_odds[:, None] > 0
    is_first = lax.broadcasted_iota(jnp.int32, (1, 2, 1), 1) == 0
    pairs = jnp.where(is_first == first_is_rare, jnp.where(is_first, -difference, difference), 0)
    return pairs.reshape(-1, differences.shape[-1])


def log_normaliser(log_odds: Array) -> Array:
    """-ln p of the probable state. At 0, its derivative takes the same side as `to_pairs`."""
    return logsumexp([jnp.zeros_like(log_odds), jnp.where(log_odds > 0, -log_odds, log_odds)])


def _log_weights(block: Block, energies: Array, log_below: Odds, flux: Odds) -> Array:
    return block.broadcast_sum(to_pairs(log_below + flux, log_below)) - energies


def _differences(pairs: Pairs) -> list[Array]:
    rows = lax.split(pairs, [1] * len(pairs))
    return list(map(lax.sub, rows[1::2], rows[::2]))
