"""Factors as tables of weights exp(-βh), whose messages are sums of products.

That takes an `exp` for each entry of a message, and none for each entry of a table. The weights
would underflow under very strong couplings or hard constraints, so there the logarithms are used.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import exp_of_negative, finite_log
from jaxpot._backend.short_axes import concatenate_rows, reduce_axis
from jaxpot._backend.tuning import is_tuned_cpu
from jaxpot._backend.unrolling import cond_on_any
from jaxpot.factors import log_odds, tables
from jaxpot.factors.interface import FactorBeliefs, MessageRule
from jaxpot.regions.blocks import WIDE_ARITY, Block, DenseBlock, reduction_plan

# The share of a float's exponents that a weight may use. The rest are for the digits of a sum.
EXPONENTS = 0.7
# The sums are written out, and with more terms than this they are slower than logarithms.
MOST_STATES = 128


class Weights(NamedTuple):
    """exp(-energies), and whether the smallest of them is still far from underflow."""

    tables: Float[Array, "*states region"]
    usable: Bool[Array, ""]

    @staticmethod
    def of(energies: Array, strongest: Float[Array, ""]) -> "Weights":
        """`strongest` is the largest energy that the factors give any state."""
        energies, strongest = lax.stop_gradient((energies, strongest))
        usable = strongest < EXPONENTS * math.log(jnp.finfo(strongest.dtype).max)
        return Weights(fusion_barrier(jnp.exp(-energies)), usable)


def suits(block: DenseBlock) -> bool:
    """Whether products are the faster way for this block."""
    # A pair of binary variables needs as many calls of `exp` either way.
    is_small = max(block.states) <= MOST_STATES and len(block.states) <= WIDE_ARITY
    return block.holds_factors and block.states != (2, 2) and is_small


@final
class WeightProducts(MessageRule):
    """The same beliefs as `DenseTables`, for the energies that gave `weights`."""

    weights: Weights

    def beliefs(
        self, block: Block, energies: Array, log_below: Array, flux: Array
    ) -> FactorBeliefs:
        assert isinstance(block, DenseBlock)
        inputs = energies, log_below, flux
        slots = _if_usable(_by_products, _by_logarithms, self.weights, block, *inputs)
        totals = block.total(min(slots, key=jnp.size), "logsumexp")
        return tables.normalise(
            block, tables.log_weights(block, *inputs), block.join(slots), totals
        )


@final
class LogOddsProducts(MessageRule):
    """The same beliefs as `LogOdds`, for the energies that gave `weights`."""

    weights: Weights

    def beliefs(
        self, block: Block, energies: Array, log_below: Array, flux: Array
    ) -> FactorBeliefs:
        inputs = block, energies, log_below, flux
        rows = _if_usable(_odds_by_products, log_odds.marginal_rows, self.weights, *inputs)
        return log_odds.LogOdds().beliefs(*inputs)._replace(log_marginals=concatenate_rows(rows))


def _by_logarithms(
    block: DenseBlock, energies: Array, log_below: Array, flux: Array
) -> list[Array]:
    log_weights = tables.log_weights(block, energies, log_below, flux)
    return block.split(block.marginals(log_weights, "logsumexp")[0])


def _by_products(block: DenseBlock, weights: Array, log_below: Array, flux: Array) -> list[Array]:
    incoming = list(map(jnp.add, block.split(log_below), block.split(flux)))
    tops = [fusion_barrier(reduce_axis(log, axis, "max")) for axis, log in enumerate(incoming)]
    shifted = list(map(jnp.subtract, incoming, tops))
    outgoing = _messages(block, weights, [fusion_barrier(exp_of_negative(log)) for log in shifted])
    shift = functools.reduce(jnp.add, tops)
    return [log + finite_log(sums) + shift for log, sums in zip(shifted, outgoing, strict=True)]


def _odds_by_products(
    block: DenseBlock, weights: Array, log_below: Array, flux: Array
) -> list[Array]:
    incoming = list(map(jnp.add, log_below, flux))

    def as_weights(axis: int, odds: Array) -> Array:
        ratio = fusion_barrier(exp_of_negative(-jnp.abs(odds)))
        is_second = lax.broadcasted_iota(jnp.int32, block.slot_shape(1 << axis), axis) > 0
        return jnp.where(is_second == block.on_tables(odds > 0), 1, block.on_tables(ratio))

    def marginal(axis: int, sums: Array) -> Array:
        first, second = jnp.split(jnp.maximum(sums, jnp.finfo(sums.dtype).tiny), 2, axis)
        return block.on_slots(incoming[axis] + finite_log(second / first).ravel())

    outgoing = _messages(block, weights, [as_weights(*each) for each in enumerate(incoming)])
    return [marginal(*each) for each in enumerate(outgoing)]


def _messages(block: DenseBlock, weights: Array, incoming: list[Array]) -> list[Array]:
    """For each variable, the sum of the weights times the messages from all the others."""
    sums, plan = {2 ** len(block.states) - 1: weights}, reduction_plan(block.states, block.slots)
    for parent, axis in plan:
        parts = (lax.split(x, [1] * x.shape[axis], axis) for x in (sums[parent], incoming[axis]))
        summed = functools.reduce(lax.add, map(lax.mul, *parts))
        # XLA would compute it again for each sum that reads it, which pays only if it is tiny.
        child = parent & ~(1 << axis)
        is_large = summed.size > 8 * block.shape[-1]
        is_read = any(later == child for later, _ in plan)
        sums[child] = fusion_barrier(summed) if is_read and is_large else summed
    return [sums[slot] for slot in block.slots]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _if_usable(
    by_products: Callable,
    by_logarithms: Callable,
    weights: Weights,
    block: Block,
    energies: Array,
    *slots: Array,
) -> list[Array]:
    # A GPU would wait for the host at this branch in every sweep, and its `exp` is cheap.
    return cond_on_any(
        ~(weights.usable & is_tuned_cpu()),
        lambda: by_logarithms(block, energies, *slots),
        lambda: by_products(block, weights.tables, *slots),
    )


@_if_usable.defjvp
def _if_usable_jvp(_: Callable, by_logarithms: Callable, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(functools.partial(by_logarithms, primals[1]), primals[2:], tangents[2:])
