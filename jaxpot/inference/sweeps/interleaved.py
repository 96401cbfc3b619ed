"""A batch of sweeps on one code, as a single sweep on its interleaved copies."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxpot.factors.structured import StructuredFactors
from jaxpot.inference.sweeps.sweep import Sweep
from jaxpot.regions.blocks import Block
from jaxpot.regions.interleaved import InterleavedOperators
from jaxpot.regions.operators import Operators


def is_a_code(operators: Operators) -> bool:
    """Whether it has only structured factors of bits, which leave no table to copy for a batch."""
    is_plain = type(operators) is Operators and not operators.reweighted
    has_tables = any(block.has_tables for block in operators.outer)
    return is_plain and operators.odds is not None and not has_tables


def can_interleave(is_batched: Sweep) -> bool:
    """From a sweep with a bool for each array: whether only the factors' rows have a batch axis."""
    shared = [factors.without_rows for factors in is_batched.structured]
    return not any(jax.tree.leaves((is_batched.operators, shared)))


def interleaved_sweep(sweep: Sweep, is_batched: Sweep, size: int) -> Sweep:
    def of_block(factors: StructuredFactors, flags: StructuredFactors, block: Block) -> Any:
        def field(array: Array, is_batched: bool, is_row: Any) -> Array:
            differs = is_batched or (is_row is True and array.shape[-1] > 1)
            return interleaved([array], [is_batched], [block], size)[0] if differs else array

        rows = factors.factor._map_rows(lambda _: True)
        factor = jax.tree.map(field, factors.factor, flags.factor, rows)
        return dataclasses.replace(factors, factor=factor)

    factors = tuple(map(of_block, sweep.structured, is_batched.structured, sweep.operators.outer))
    operators = InterleavedOperators(sweep.operators, size)
    return dataclasses.replace(sweep, operators=operators, factors=factors)


def interleaved(
    arrays: Sequence[Array], is_batched: Sequence[bool], blocks: Sequence[Block], size: int
) -> tuple[Array, ...]:
    """Each block's array, from (member, ..., region) or (..., region) to (..., region × member)."""

    def of_block(array: Array, is_batched: bool, block: Block) -> Array:
        last = jnp.moveaxis(array, 0, -1) if is_batched else array[..., None]
        rest = last.shape[:-2]
        return jnp.broadcast_to(last, (*rest, block.shape[-1], size)).reshape(*rest, -1)

    return tuple(map(of_block, arrays, is_batched, blocks))
