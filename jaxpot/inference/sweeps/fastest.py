"""The choice of a sweep, and of each block's factors, for a graph."""

from collections.abc import Sequence

from jaxtyping import Array

from jaxpot._backend.short_axes import Reduction
from jaxpot.factors import products
from jaxpot.factors.log_odds import LogOdds
from jaxpot.factors.products import LogOddsProducts, WeightProducts, Weights
from jaxpot.factors.structured import StructuredFactors
from jaxpot.factors.tables import DenseTables
from jaxpot.inference.scaling import ScaledEnergies
from jaxpot.inference.sweeps.log_odds import LogOddsSweep
from jaxpot.inference.sweeps.sweep import Sweep
from jaxpot.inference.sweeps.tables import TableSweep
from jaxpot.regions.blocks import DenseBlock
from jaxpot.regions.operators import Operators


def fastest_sweep(
    operators: Operators,
    structured: Sequence[StructuredFactors] = (),
    weights: Sequence[Weights | None] = (),
) -> Sweep:
    """With `factor_weights` it is faster still, and serves only the potential that gave them."""
    takes_odds = operators.odds is not None
    sweep, by_logarithms, by_products = (
        (LogOddsSweep, LogOdds, LogOddsProducts)
        if takes_odds
        else (TableSweep, DenseTables, WeightProducts)
    )
    weights = (weights or [None] * len(operators.outer))[: len(operators.outer) - len(structured)]
    tables = (by_products(each) if each else by_logarithms() for each in weights)
    return sweep(operators, (*tables, *(each.using(takes_odds=takes_odds) for each in structured)))


def table_sweep(
    operators: Operators, structured: Sequence[StructuredFactors], how: Reduction = "logsumexp"
) -> TableSweep:
    """A sweep with a table for every message, whatever the graph."""
    tables = (DenseTables(how),) * (len(operators.outer) - len(structured))
    return TableSweep(operators, (*tables, *(each.using(how) for each in structured)), how)


def factor_weights(operators: Operators, scaled: ScaledEnergies) -> tuple[Weights | None, ...]:
    """The weights of each outer block on which products are the faster way."""
    energies = operators.weigh_tables(scaled.potential[operators.first_outer :], -1)

    def weights(block: DenseBlock, table: Array) -> Weights:
        is_known = not (scaled.structured or operators.reweighted)
        return Weights.of(table, scaled.strongest if is_known else table.max())

    return tuple(
        weights(block, table) if block and operators.two_level and products.suits(block) else None
        for block, table in zip(operators.dense_outer, energies, strict=True)
    )
