"""A sweep whose messages are tables, which serves any regions."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxpot._backend.barriers import opaque
from jaxpot._backend.short_axes import Reduction
from jaxpot.factors.interface import MessageRule
from jaxpot.factors.tables import DenseTables
from jaxpot.inference.pytrees import tree_max
from jaxpot.inference.sweeps.sweep import Gathered, Sweep
from jaxpot.regions.blocks import Block
from jaxpot.regions.operators import Operators, Slots, Tables


@final
class TableSweep(Sweep):
    """Sum-product, or max-product with `how="max"`. By default the factors are dense tables."""

    operators: Operators
    factors: tuple[MessageRule, ...]
    how: Reduction = eqx.field(static=True)

    def __init__(
        self,
        operators: Operators,
        factors: tuple[MessageRule, ...] = (),
        how: Reduction = "logsumexp",
    ) -> None:
        self.operators, self.how = operators, how
        self.factors = factors or (DenseTables(how),) * len(operators.outer)

    def residual(self, log_below: Slots, log_marginals: Slots) -> Array:
        pairs = zip(self.operators.outer, log_below, log_marginals, strict=True)
        return tree_max(block.total_variation(below, marginal) for block, below, marginal in pairs)

    def probabilities(self, log_marginals: Slots) -> Slots:
        return tuple(map(jnp.exp, log_marginals))

    def encode(self, flux: Slots) -> Slots:
        return flux

    def decode(self, flux: Slots, log_marginals: Slots) -> Slots:
        return flux

    def variances(self, log_marginals: Slots) -> Slots:
        # Padding has the log-marginal 0. With a weight, it would hold an error that never falls.
        return self.operators.each_outer(lambda block, x: block.pad(jnp.exp(x)), log_marginals)

    def centre(self, flux: Slots, variances: Slots, rounded: bool = False) -> Slots:
        def centred(block: Block, messages: Array, weights: Array) -> Array:
            means = block.slot_sums(weights * messages)
            # Every entry of a message must lose the very same number.
            means = opaque(jnp.round(means * 64) / 64) if rounded else means
            return messages - block.fill_slots(means)

        return self.operators.each_outer(centred, flux, variances)

    def gather(self, operators: Operators, potential: Tables, flux: Slots) -> Gathered:
        energies, leaves = operators.add_inflow(potential, flux), operators.first_outer
        totals, log_tables = [], []
        for block, energy in zip(operators.blocks[:leaves], energies, strict=False):
            totals.append(block.total(-energy, self.how))
            log_tables.append(-energy - block.on_tables(totals[-1]))
        if operators.two_level:
            # Here the energy of b is -ln p_b up to a constant, so one gather serves for both.
            log_below = operators.below(log_tables)
        else:
            moved = operators.add_broadcast(energies, tuple(-part for part in flux))
            log_below = tuple(-part for part in operators.below(moved))
        return Gathered(log_tables, totals, log_below, energies[leaves:])
