"""One sweep of generalised belief propagation, for Bethe and Kikuchi regions alike.

The *flux* φ_ab is minus the log-message from a region a to a region b inside it. It moves energy
between their tables, βh + δφ, and leaves the total energy of every state as it was.
"""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.short_axes import clipped
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.factors.interface import MessageRule
from jaxpot.factors.structured import StructuredFactors
from jaxpot.inference.pytrees import tree_sum
from jaxpot.regions.blocks import Block
from jaxpot.regions.operators import Operators, Slots, Tables

# From the log-residual D to the direction in which the flux moves.
FluxRule = Callable[[Operators, Slots], Slots]


class Beliefs(NamedTuple):
    """The beliefs p that a flux gives. Under `jit`, a field that is not read costs nothing.

    Attributes:
        log_tables: ln p on every region.
        log_below: ln p_b, for each pair a ⊃ b.
        log_marginals: ln m_ab, the marginal of p_a on b.
        log_partitions: for each block, its regions' terms of ln Z.
    """

    log_tables: Tables
    log_below: Slots
    log_marginals: Slots
    log_partitions: tuple[Array, ...]

    @property
    def log_residual(self) -> Slots:
        return log_residual(self.log_below, self.log_marginals)

    @property
    def tables(self) -> Tables:
        return tuple(map(jnp.exp, self.log_tables))

    @property
    def log_partition(self) -> Float[Array, ""]:
        return tree_sum(self.log_partitions)


class Gathered(NamedTuple):
    """The first half of a sweep, once the messages have been summed.

    Attributes:
        log_tables: the log-beliefs of the regions that have no others inside them.
        log_partitions: the logarithms of their normalisers.
        log_below: what each pair a ⊃ b reads from b.
        energies: those of the outer regions, with the flux that flows into them.
    """

    log_tables: Sequence[Array]
    log_partitions: Sequence[Array]
    log_below: Slots
    energies: Sequence[Array]


class Sweep(eqx.Module):
    """A sweep, and the encoding in which it holds the slots: those of `Beliefs`, and the flux."""

    operators: eqx.AbstractVar[Operators]
    factors: eqx.AbstractVar[tuple[MessageRule, ...]]

    @property
    def structured(self) -> tuple[StructuredFactors, ...]:
        """The factors whose energies are held here, and are not in the potential."""
        return tuple(each for each in self.factors if isinstance(each, StructuredFactors))

    def beliefs(self, potential: Tables, flux: Slots) -> Beliefs:
        """The beliefs of βh + δφ."""
        return _beliefs(self, potential, flux)

    @abc.abstractmethod
    def residual(self, log_below: Slots, log_marginals: Slots) -> Float[Array, ""]:
        """The largest total variation between a belief and the marginal of a region above it."""

    @abc.abstractmethod
    def probabilities(self, log_marginals: Slots) -> Slots:
        """The probability of the state that each number is for."""

    @abc.abstractmethod
    def encode(self, flux: Slots) -> Slots:
        """Convert from a table on every slot."""

    @abc.abstractmethod
    def decode(self, flux: Slots, log_marginals: Slots) -> Slots:
        """Convert to a table on every slot, whose constants cost the probable states no digits."""

    @abc.abstractmethod
    def variances(self, log_marginals: Slots) -> Slots:
        """The weight of each number of a message in its variance under the marginals."""

    @abc.abstractmethod
    def centre(self, flux: Slots, variances: Slots, rounded: bool = False) -> Slots:
        """Subtract from each message its weighted mean. No belief changes.

        If the mean is `rounded`, a message that is nearly centred keeps all its bits.
        """

    @abc.abstractmethod
    def gather(self, operators: Operators, potential: Tables, flux: Slots) -> Gathered:
        """Sum the messages that reach each region, on one device's `operators`."""


@jax.jit  # A solve reads the beliefs in several places, and then traces them once.
def _beliefs(sweep: Sweep, potential: Tables, flux: Slots) -> Beliefs:
    def on_device(operators: Operators, factors: tuple, potential: Tables, flux: Slots) -> Beliefs:
        leaves, terms, log_below, energies = sweep.gather(operators, potential, flux)
        inputs = operators.weigh_tables(energies, -1), log_below, operators.weigh(flux, -1)
        outer = [
            factor.beliefs(*each)
            for factor, *each in zip(factors, operators.outer, *inputs, strict=True)
        ]
        log_tables = (*leaves, *(each.log_tables for each in outer))
        if not operators.two_level:
            log_below = operators.below(log_tables)
        pairs = zip(log_below, outer, strict=True)
        log_below = tuple(given if x.log_below is None else x.log_below for given, x in pairs)
        log_marginals = tuple(each.log_marginals for each in outer)
        terms = (*terms, *(each.log_partitions for each in outer))
        return Beliefs(log_tables, log_below, log_marginals, terms)

    found = sweep.operators.on_each_device(on_device, sweep.factors, potential, flux)
    return found._replace(log_partitions=_counted(sweep.operators, found.log_partitions))


def log_residual(log_below: Slots, log_marginals: Slots) -> Slots:
    """D = ln p_b - ln m_ab, and 0 on forbidden entries. It vanishes at an equilibrium."""
    return tuple(
        jnp.where(is_forbidden(jnp.abs(marginal)), 0, below - marginal)
        for below, marginal in zip(log_below, log_marginals, strict=True)
    )


def rounding_errors(log_partitions: Array) -> Array:
    """How far rounding may have moved each of these terms of ln Z."""
    return 8 * jnp.finfo(log_partitions.dtype).eps * (1 + jnp.abs(log_partitions))


def bethe_kikuchi_flux(operators: Operators, log_residual: Slots) -> Slots:
    r"""$\Phi_{ab} = c_a \sum_{e \subseteq b} \mu(b, e) D_{ae}$."""

    def flux(block: Block, residual: Array) -> Array:
        return block.on_slots(block.counting.astype(residual.dtype)) * block.mobius(residual)

    if operators.two_level:
        return operators.weigh(log_residual)
    return operators.each_outer(flux, fusion_barrier(log_residual))


def advance(
    operators: Operators,
    flux: Slots,
    log_residual: Slots,
    step_size: Float[ArrayLike, ""],
    largest_energy: Float[ArrayLike, ""],
    rule: FluxRule = bethe_kikuchi_flux,
) -> Slots:
    """φ + step Φ."""
    limit = largest_move(largest_energy)
    change = rule(operators, tuple(clipped(part, limit) for part in log_residual))
    return tuple(old + step_size * part for old, part in zip(flux, change, strict=True))


def largest_move(largest_energy: Float[ArrayLike, ""]) -> Float[Array, ""]:
    """The clip on D, which can grow exponentially where beliefs tend to 0.

    It follows the energies, since a tight clip would make strong couplings slow and unstable.
    """
    return jnp.add(100, largest_energy)


def _counted(operators: Operators, log_partitions: tuple[Array, ...]) -> tuple[Array, ...]:
    r"""The terms of $\ln Z = \sum_a c_a \ln Z_a$."""
    # With two levels the factors read normalised beliefs, which took ln Z_b off each of them.
    leaves = operators.first_outer if operators.two_level else 0
    return tuple(
        block.without_padding(term if number < leaves else block.counting.astype(term.dtype) * term)
        for number, (block, term) in enumerate(zip(operators.blocks, log_partitions, strict=True))
    )
