"""Factors as dense tables of energies, which serve any regions."""

from typing import final

import equinox as eqx
from jaxtyping import Array

from jaxpot._backend.short_axes import Reduction
from jaxpot.factors.interface import FactorBeliefs, MessageRule
from jaxpot.regions.blocks import Block


@final
class DenseTables(MessageRule):
    """Sum-product in logarithms, or max-product with `how="max"`."""

    how: Reduction = eqx.field(static=True, default="logsumexp")

    def beliefs(
        self, block: Block, energies: Array, log_below: Array, flux: Array
    ) -> FactorBeliefs:
        tables = log_weights(block, energies, log_below, flux)
        return normalise(block, tables, *block.marginals(tables, self.how))


def log_weights(block: Block, energies: Array, log_below: Array, flux: Array) -> Array:
    """The log-beliefs, before they are normalised."""
    return block.broadcast_sum(log_below + flux) - energies


def normalise(block: Block, tables: Array, marginals: Array, totals: Array) -> FactorBeliefs:
    marginals = block.pad(marginals - block.on_slots(totals))
    return FactorBeliefs(marginals, tables - block.on_tables(totals), totals)
