"""The choice of a sweeper for a graph."""

from jaxpot.inference.sweeps import products
from jaxpot.inference.sweeps.odds import OddsSweeper
from jaxpot.inference.sweeps.scaling import Scaled
from jaxpot.inference.sweeps.sharded import ShardedSweeper
from jaxpot.inference.sweeps.sweeper import Sweeper, TableSweeper
from jaxpot.regions.blocks import DenseBlock
from jaxpot.regions.operators import Operators
from jaxpot.regions.sharded.operators import ShardedOperators


def fastest_sweeper(operators: Operators, scaled: Scaled | None = None) -> Sweeper:
    """Given `scaled`, it is faster still, and serves only that potential."""
    if not isinstance(operators, ShardedOperators):
        return _sweeper(operators, () if scaled is None else products.weights_of(operators, scaled))
    if not all(isinstance(block, DenseBlock) for block in operators.local().outer):
        return TableSweeper(operators)
    weights = () if scaled is None else products.weights_of(operators.local(padded=False), scaled)
    return ShardedSweeper(operators, _sweeper(operators.local(), weights))


def _sweeper(operators: Operators, weights: tuple[products.Weights | None, ...]) -> Sweeper:
    if operators.odds is None:
        return TableSweeper(operators, weights)
    return OddsSweeper(operators, operators.odds, weights)
