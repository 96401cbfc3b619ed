"""From the user's energies, beta and evidence to the potential βh on the regions."""

import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._backend import shard_map_compat
from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.short_axes import any_of, move_axis, reduce_axis
from jaxpot.factors.expansion import tables_of
from jaxpot.factors.forbidden import forbidden, times
from jaxpot.factors.structured import StructuredFactors, Summary, structured_factors
from jaxpot.inference.inputs import Energies
from jaxpot.inference.status import input_status
from jaxpot.regions.indexing import Segments
from jaxpot.regions.operators import Operators, Tables
from jaxpot.regions.terms import Terms


class ScaledEnergies(NamedTuple):
    """βh, less a constant, with `forbidden` on every entry that no possible state has.

    Attributes:
        constant: what was taken out of the total, so that each factor's least energy is 0.
        largest: the largest entry that is not forbidden.
        strongest: the largest entry of a region that has others inside it, where only the
            factors' own zeros count, as inf.
        status: whether the input is invalid, or its zeros prove that Z = 0.
        has_zeros: whether any entry is forbidden.
        factor_tables: each factor's own energies, as `Terms.arrange` lays them out, with the
            `listed` structured factors after the unpacked groups.
        structured: the factors of each block that has no tables. Nothing is taken out of them.
        summaries: of their energies, which `largest`, `strongest` and `has_zeros` take in.
    """

    potential: Tables
    constant: Float[Array, ""]
    largest: Float[Array, ""]
    strongest: Float[Array, ""]
    status: Int[Array, ""]
    has_zeros: Bool[Array, ""]
    factor_tables: list[Array]
    structured: tuple[StructuredFactors, ...]
    summaries: tuple[Summary, ...]

    @property
    def parameters(self) -> Tables:
        """The potential, and then β times each float field of the structured factors."""
        fields = ((each.beta, jax.tree.leaves(each.factor)) for each in self.structured)
        floats = ((beta, x) for beta, leaves in fields for x in leaves if eqx.is_inexact_array(x))
        return (*self.potential, *(times(beta, field) for beta, field in floats))


def scale(
    operators: Operators,
    terms: Terms,
    energies: Energies,
    beta: Float[Array, ""],
    evidence: Int[Array, " variable"] | None,
    states: Int[ArrayLike, " variable"] | None = None,
) -> ScaledEnergies:
    """The arguments are the fields of `Inputs`."""
    dtype = beta.dtype
    scaled, offset, impossible = [], jnp.zeros((), dtype), jnp.array(False)
    pack, apart = terms.pack, len(terms.unpacked)
    for number, table in enumerate(terms.arrange(energies)):
        table, least = _from_least(table, beta, pack.factors if pack and number == apart else None)
        scaled.append(table)
        offset += jnp.sum(jnp.where(jnp.isinf(least), 0, least))
        if table.ndim == 1:  # Constant factors are in no region, where their zeros would be seen.
            impossible |= any_of([jnp.isinf(least)])
    invalid = jnp.isnan(offset) | ~jnp.isfinite(beta)
    structured, summaries = structured_blocks(operators, terms, energies, beta)
    invalid = functools.reduce(jnp.logical_or, (~each.is_valid for each in summaries), invalid)
    constant = beta * jnp.where(invalid, 0, offset)
    unary = jnp.zeros(terms.shapes[-1], dtype)
    if evidence is not None:
        agrees = evidence[None] == lax.broadcasted_iota(evidence.dtype, unary.shape, 0)
        unary = jnp.where((evidence[None] < 0) | agrees, unary, jnp.inf)
        if states is not None:
            invalid |= any_of([(evidence < -1) | (evidence >= jnp.asarray(states, evidence.dtype))])
    scaled = fusion_barrier(scaled)
    tables = fusion_barrier(terms.add_to(operators.zero_tables(dtype), [*scaled, unary]))
    # Beyond the root of the largest float, an energy is as good as infinite.
    limit = float(jnp.finfo(dtype).max) ** 0.5
    frozen, zero = lax.stop_gradient(tables), jnp.zeros((), dtype)
    largest = functools.reduce(
        jnp.maximum, (jnp.max(jnp.where(x < limit, x, 0)) for x in frozen), zero
    )
    tops = list(map(jnp.max, frozen))
    strongest = functools.reduce(jnp.maximum, tops[operators.first_outer :], zero)
    has_zeros = functools.reduce(jnp.maximum, tops, zero) >= limit
    may_narrow = has_zeros
    for factors, each in zip(structured, summaries, strict=True):
        may_narrow |= each.has_zeros & factors.factor._forbids_alone
        largest, has_zeros = jnp.maximum(largest, each.widest), has_zeros | each.has_zeros
        strongest = jnp.maximum(strongest, jnp.where(each.has_zeros, jnp.inf, each.widest))
    dead = tuple(table >= limit for table in frozen)
    dead = _propagate_zeros(operators, lax.stop_gradient(structured), dead, may_narrow)
    # A region with no state left takes every state from the smallest regions inside it.
    leaves = zip(operators.blocks[: operators.first_outer], dead, strict=False)
    emptied = any_of(block.total((~mask).astype(dtype), "max") == 0 for block, mask in leaves)
    potential = tuple(
        jnp.where(mask, forbidden(dtype), table) for mask, table in zip(dead, tables, strict=True)
    )
    status = input_status(invalid, impossible | emptied)
    for place, block in enumerate(terms.listed, start=apart):
        ((group, shape),), devices = terms.structured[block], operators.structured[block].shape[0]
        table = tables_of(lax.stop_gradient(energies[group]), shape, dtype)
        table = jnp.pad(
            move_axis(table, 0, -1), [(0, 0)] * (len(shape) - 1) + [(0, -shape[0] % devices)]
        )
        table, least = _from_least(table, lax.stop_gradient(beta), None)
        scaled.insert(place, table)
        summaries[block] = summaries[block]._replace(least=lax.stop_gradient(beta) * least.sum())
    sizes = largest, strongest
    return ScaledEnergies(
        potential, constant, *sizes, status, has_zeros, scaled, structured, tuple(summaries)
    )


def structured_blocks(
    operators: Operators, terms: Terms, energies: list[Any], beta: Float[Array, ""]
) -> tuple[tuple[StructuredFactors, ...], list[Summary]]:
    found = [
        structured_factors(block, [(energies[group], shape) for group, shape in groups], beta)
        for block, groups in zip(operators.structured, terms.structured, strict=True)
    ]
    return tuple(factors for factors, _ in found), [summary for _, summary in found]


def _from_least(table: Array, beta: Array, packed: Segments | None) -> tuple[Array, Array]:
    """β(h - h*) and h*, for each factor's most probable energy h*.

    h* is infinite if the factor allows no state, and NaN if it has an invalid energy.
    """
    allowed, sign = jnp.isfinite(table), jnp.where(beta < 0, -1, 1).astype(table.dtype)
    scores = jnp.where(allowed, -sign * table, jnp.where(table > 0, -jnp.inf, jnp.inf))
    # A constant factor is in no region, so its derivative has no other way to the result.
    scores = lax.stop_gradient(scores) if packed is not None or table.ndim > 1 else scores
    if packed is not None:
        best = packed.reduce(scores, "max")
    else:
        rows = scores.reshape(math.prod(table.shape[:-1]), table.shape[-1])
        best = fusion_barrier(reduce_axis(rows, 0, "max")[0])
    shift = -sign * jnp.where(jnp.isfinite(best), best, 0)
    shift = (
        packed.gather(shift)
        if packed is not None
        else lax.expand_dims(shift, range(table.ndim - 1))
    )
    scaled = jnp.where(allowed, beta * jnp.where(allowed, table - shift, 0), jnp.inf)
    return scaled, jnp.where(best == jnp.inf, jnp.nan, -sign * best)


def _propagate_zeros(
    operators: Operators,
    structured: tuple[StructuredFactors, ...],
    dead: Tables,
    any_dead: Bool[Array, ""],
) -> Tables:
    """Arc consistency: mark each entry that some larger or smaller region rules out."""

    def narrow(carry: tuple[Tables, Array]) -> tuple[Tables, Array]:
        marks = operators.zeta(tuple(mask.astype(jnp.float32) for mask in carry[0]))
        unsupported = operators.each_outer(
            lambda block, table: block.pad(
                1 - block.marginals(1 - jnp.minimum(table, 1), "max")[0]
            ),
            marks[operators.first_outer :],
        )
        if structured:
            below, first = operators.below(marks), len(unsupported) - len(structured)
            each = zip(structured, operators.structured, below[first:], strict=True)
            masks = (factors.unsupported(block, slots > 0) for factors, block, slots in each)
            unsupported = (*unsupported[:first], *(mask.astype(jnp.float32) for mask in masks))
        narrowed = tuple(mark > 0 for mark in operators.add_inflow(marks, unsupported))
        # The largest regions follow from those inside them.
        inner = slice(operators.inner_count)
        return narrowed, any_of(map(jnp.not_equal, narrowed[inner], carry[0][inner]))

    return shard_map_compat.while_loop(lambda carry: carry[1], narrow, (dead, any_dead))[0]
