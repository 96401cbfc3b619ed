"""A block of structured factors in a sweep."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.short_axes import Reduction, reduce_axis
from jaxpot._backend.unrolling import cond_on_any
from jaxpot.factors import log_odds
from jaxpot.factors.forbidden import forbidden, is_forbidden, times
from jaxpot.factors.interface import FactorBeliefs, MessageRule
from jaxpot.factors.kinds.arithmetic import Odds
from jaxpot.factors.kinds.factor import Factor
from jaxpot.regions.blocks import Block
from jaxpot.regions.indexing import take
from jaxpot.regions.sharded.blocks import ShardedBlock
from jaxpot.regions.structured_block import StructuredBlock


class Summary(NamedTuple):
    """What is known of a block's energies βE, without any table.

    Attributes:
        least: the sum over the factors of about their least energy.
        widest: the largest range of one factor's finite energies.
        total_range: the sum of those ranges.
    """

    least: Float[Array, ""]
    widest: Float[Array, ""]
    total_range: Float[Array, ""]
    has_zeros: Bool[Array, ""]
    is_valid: Bool[Array, ""]


@final
class StructuredFactors(MessageRule):
    """The messages of any kind of `Factor`.

    Attributes:
        factor: with the factors on the last axis of each row field, and the devices on the first
            axis of every field.
        takes_odds: whether the messages are log-odds, as for `LogOdds`.
    """

    factor: Factor
    beta: Float[Array, ""]
    how: Reduction = eqx.field(static=True, default="logsumexp")
    takes_odds: bool = eqx.field(static=True, default=False)

    def using(self, how: Reduction = "logsumexp", takes_odds: bool = False) -> "StructuredFactors":
        return dataclasses.replace(self, how=how, takes_odds=takes_odds)

    def beliefs(
        self, block: Block, energies: Array, log_below: Array, flux: Array
    ) -> FactorBeliefs:
        return block.on_each_device(_beliefs, self, log_below, flux)

    def unsupported(self, block: Block, is_dead: Bool[Array, "*slots"]) -> Bool[Array, "*slots"]:
        """The states that no allowed joint state of the factor has, if these ones are ruled out."""
        return block.on_each_device(_unsupported, self, is_dead)

    def energies(self, block: Block, penalties: Array) -> Float[Array, " factor"]:
        """βE at the state whose entries of `penalties` are 0, with inf where that is forbidden."""
        return block.without_padding(block.on_each_device(_energies, self, penalties))

    @property
    def without_rows(self) -> tuple[Array, Factor]:
        """All that the factors of the block have in common."""
        return self.beta, self.factor._map_rows(lambda _: ())

    @property
    def local(self) -> Factor:
        return jax.tree.map(lambda field: field[0], self.factor)


def structured_factors(
    block: Block, groups: Sequence[tuple[Factor, tuple[int, ...]]], beta: Float[Array, ""]
) -> tuple[StructuredFactors, Summary]:
    """From each group's module, with the shape (factors, *states) that its tables would have."""
    local = block.local if isinstance(block, ShardedBlock) else block
    assert isinstance(local, StructuredBlock)
    factor, count = _joined(groups, len(local.states)), sum(shape[0] for _, shape in groups)

    frozen, frozen_beta = lax.stop_gradient((factor, beta))
    least, greatest, has_zeros = frozen._energy_range(local.states, beta).times(frozen_beta)
    least, ranges = (jnp.broadcast_to(each, count) for each in (least, greatest - least))
    summary = Summary(least.sum(), ranges.max(), ranges.sum(), has_zeros.any(), frozen._is_valid())

    def shares(rows: Array) -> Array:
        if local.rows is None or rows.shape[-1] == 1:
            return rows
        shape = (*rows.shape[1:-1], *block.shape)
        return jnp.moveaxis(take(rows[0], (..., local.rows)).reshape(shape), -2, 0)

    copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (block.shape[0], *jnp.shape(x))), factor)
    return StructuredFactors(copies._map_rows(shares), beta), summary


def _joined(groups: Sequence[tuple[Factor, tuple[int, ...]]], arity: int) -> Factor:
    arranged = [factor._arranged(shape[0], shape[1:]) for factor, shape in groups]
    if len(groups) == 1:
        return arranged[0]

    def whole(factor: Factor, count: int, *states: int) -> Factor:
        padded = factor._padded(arity - len(states))
        return padded._map_rows(lambda rows: jnp.broadcast_to(rows, (*rows.shape[:-1], count)))

    parts = (whole(factor, *shape) for factor, (_, shape) in zip(arranged, groups, strict=True))
    return jax.tree.map(lambda *rows: jnp.concatenate(rows, axis=-1), *parts)


def _with_padding(block: StructuredBlock, scores: Array) -> Array:
    """As (arity, states, factor). A variable that only pads a factor is in state 0."""
    if block.present is not None:
        filler = jnp.where(block.entry_numbers() == 0, 0, -forbidden(scores.dtype))
        scores = jnp.where(block.present, scores, filler.astype(scores.dtype))
    return block.by_variable(scores)


def _beliefs(
    block: StructuredBlock, factors: StructuredFactors, log_below: Array, flux: Array
) -> FactorBeliefs:
    factor, beta, incoming = factors.local, factors.beta[None], log_below + flux
    if block.counting.fraction is not None:
        beta = beta / block.counting.astype(beta.dtype)
    tables = (
        log_odds.to_pairs(incoming, log_below) if factors.takes_odds else fusion_barrier(incoming)
    )
    scores = _with_padding(block, tables)
    log_marginals, totals = factor._marginals(scores, beta, factors.how)
    weighted = jnp.where(is_forbidden(-scores), 0, scores) * jnp.exp(log_marginals)
    mean_logs = jnp.sum(weighted, axis=(0, 1))[None] - totals[None]
    if not factors.takes_odds:
        log_marginals = block.pad(log_marginals.reshape(tables.shape))
        return FactorBeliefs(log_marginals, mean_logs, totals, tables - flux)

    is_real = True if block.present is None else block.by_variable(block.present)[:, 0]
    incoming = fusion_barrier(jnp.where(is_real, incoming, -forbidden(incoming.dtype)))
    odds, below = (
        jnp.where(is_real, x, 0) for x in (_marginal_odds(factor, incoming, beta), incoming - flux)
    )
    normalisers = jnp.where(is_real, log_odds.log_normaliser(log_below), 0)
    totals -= reduce_axis(normalisers, 0, "sum")[0]
    return FactorBeliefs(odds, mean_logs, totals, below)


@jax.custom_jvp
def _marginal_odds(factor: Factor, incoming: Odds, beta: Array) -> Odds:
    fast, carefully = factor._fast_odds(incoming), lambda: _by_logarithms(factor, incoming, beta)
    if fast is None:
        return carefully()
    marginals = incoming + fast.messages
    return (
        marginals
        if fast.underflows is None
        else cond_on_any(fast.underflows, carefully, lambda: marginals)
    )


@_marginal_odds.defjvp
def _marginal_odds_jvp(primals: tuple, tangents: tuple) -> tuple[Odds, Odds]:
    return jax.jvp(_by_logarithms, primals, tangents)


def _by_logarithms(factor: Factor, incoming: Odds, beta: Array) -> Odds:
    scores = log_odds.to_pairs(incoming, incoming).reshape(len(incoming), 2, -1)
    log_marginals = factor._marginals(scores, beta, "logsumexp").log_marginals
    return log_marginals[:, 1] - log_marginals[:, 0]


def _unsupported(block: StructuredBlock, factors: StructuredFactors, is_dead: Array) -> Array:
    dtype = factors.beta.dtype
    scores = _with_padding(block, jnp.where(is_dead, -forbidden(dtype), 0).astype(dtype))
    return block.pad(~factors.local._supported(scores).reshape(is_dead.shape), False)


def _energies(block: StructuredBlock, factors: StructuredFactors, penalties: Array) -> Array:
    chosen = block.pad(jnp.where(penalties == 0, block.entry_numbers(), 0), 0)
    energies = factors.local._energy(block.slot_sums(chosen), block.states).astype(penalties.dtype)
    return jnp.where(energies == jnp.inf, energies, times(factors.beta, energies))
