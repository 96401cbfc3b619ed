"""A fixed number of sweeps as one scan, and how a batch of codes is laid out for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot.factors.structured import StructuredFactors
from jaxpot.inference.sweeps.sweep import FluxRule, Sweep, advance, log_residual
from jaxpot.regions.interleaved import InterleavedOperators
from jaxpot.regions.operators import Operators, Slots, Tables

History = Float[Array, " step"]


class Run(NamedTuple):
    """A sweep, the flux that it starts from, and the size and the clip of its steps."""

    sweep: Sweep
    potential: Tables
    flux: Slots
    step_size: Float[Array, ""]
    largest_energy: Float[Array, ""]


# From a run at some flux, and the two logarithms that a sweep compares, to the next flux.
Move = Callable[[Run, Slots, Slots], Slots]


def by_rule(rule: FluxRule) -> Move:
    def move(run: Run, log_below: Slots, log_marginals: Slots) -> Slots:
        residual, sizes = log_residual(log_below, log_marginals), run[3:]
        return advance(run.sweep.operators, run.flux, residual, *sizes, rule)

    return move


def sweeps(run: Run, move: Move, steps: int) -> tuple[Slots, History]:
    """The last flux, and the residual before each step."""
    plain = functools.partial(_scan, move=move, steps=steps)
    if not _is_a_code(run.sweep.operators):
        return plain(run)

    batched = custom_vmap(plain)

    @batched.def_vmap
    def rule(size: int, is_batched: list[Run], run: Run) -> tuple[Any, Any]:
        found = _interleaved(run, is_batched[0], size, move, steps)
        return found, jax.tree.map(lambda _: True, found)

    # `custom_vmap` has no reverse mode.
    differentiable = jax.custom_jvp(lambda run: batched(run))
    differentiable.defjvp(functools.partial(jax.jvp, plain))
    return differentiable(run)


def _is_a_code(operators: Operators) -> bool:
    """Whether it has only structured factors of bits, which leave no table to copy for a batch."""
    is_plain = type(operators) is Operators and not operators.reweighted
    return (
        is_plain and operators.odds is not None and not any(x.has_tables for x in operators.outer)
    )


def _scan(run: Run, move: Move, steps: int) -> tuple[Slots, History]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(flux: Slots, _: None) -> tuple[Slots, Array]:
        beliefs = run.sweep.beliefs(run.potential, flux)
        logs = beliefs.log_below, beliefs.log_marginals
        residual = run.sweep.residual(*lax.stop_gradient(logs)).astype(run.step_size.dtype)
        return move(run._replace(flux=flux), *logs), residual

    return lax.scan(step, varying_like(run.largest_energy, run.flux), length=steps)


def _interleaved(
    run: Run, is_batched: Any, size: int, move: Move, steps: int
) -> tuple[Slots, History]:
    """`vmap` of `_scan`, with the beliefs of all the members found in one sweep."""
    axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched)
    shared = [each.without_rows for each in is_batched.sweep.structured]
    if any(jax.tree.leaves((is_batched.sweep.operators, shared))):
        return jax.vmap(functools.partial(_scan, move=move, steps=steps), (axes,))(run)

    def widened(array: Array, is_batched: bool, count: int) -> Array:
        last = jnp.moveaxis(array, 0, -1) if is_batched else array[..., None]
        return jnp.broadcast_to(last, (*last.shape[:-2], count, size)).reshape(*last.shape[:-2], -1)

    def of_block(arrays: Any, flags: Any, blocks: Any) -> tuple[Array, ...]:
        return tuple(map(widened, arrays, flags, (block.shape[-1] for block in blocks)))

    def of_factors(factors: StructuredFactors, flags: StructuredFactors, block: Any) -> Any:
        def field(array: Array, is_batched: bool, is_row: Any) -> Array:
            differs = is_batched or (is_row is True and array.shape[-1] > 1)
            return widened(array, is_batched, block.shape[-1]) if differs else array

        rows = factors.factor._map_rows(lambda _: True)
        return dataclasses.replace(
            factors, factor=jax.tree.map(field, factors.factor, flags.factor, rows)
        )

    single = run.sweep.operators
    factors = tuple(
        map(of_factors, run.sweep.structured, is_batched.sweep.structured, single.outer)
    )
    sweep = dataclasses.replace(
        run.sweep, operators=InterleavedOperators(single, size), factors=factors
    )
    potential = of_block(run.potential, is_batched.potential, single.blocks)

    def on_slots(number: Array, is_batched: bool) -> Slots:
        each = (widened(number[..., None, None], is_batched, x.shape[-1]) for x in single.outer)
        return fusion_barrier(tuple(each)) if is_batched else (number,) * len(single.outer)

    sizes = tuple(map(on_slots, run[3:], is_batched[3:]))

    def by_member(slots: Slots) -> Slots:
        return tuple(part.reshape(len(part), -1, size) for part in slots)

    def step(flux: Slots, _: None) -> tuple[Slots, Array]:
        beliefs = sweep.beliefs(potential, flux)
        moved = (
            advance(single, (part,), (residual,), *size)[0]
            for part, residual, *size in zip(flux, beliefs.log_residual, *sizes, strict=True)
        )
        logs = map(by_member, (beliefs.log_below, beliefs.log_marginals))
        return tuple(moved), jax.vmap(run.sweep.residual, -1)(*logs)

    start = varying_like(run.largest_energy, of_block(run.flux, is_batched.flux, single.outer))
    flux, history = lax.scan(step, start, length=steps)
    return tuple(jnp.moveaxis(part, -1, 0) for part in by_member(flux)), history.T
