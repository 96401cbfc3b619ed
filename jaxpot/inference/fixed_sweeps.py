"""A fixed number of sweeps as one scan."""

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
from jaxpot.inference.sweeps.interleaved import (
    can_interleave,
    interleaved,
    interleaved_sweep,
    is_a_code,
)
from jaxpot.inference.sweeps.sweep import FluxRule, Sweep, advance, log_residual
from jaxpot.regions.operators import Slots, Tables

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
    if not is_a_code(run.sweep.operators):
        return plain(run)

    batched = custom_vmap(plain)

    @batched.def_vmap
    def rule(size: int, is_batched: list[Run], run: Run) -> tuple[Any, Any]:
        if can_interleave(is_batched[0].sweep):
            found = _interleaved_scan(run, is_batched[0], size, steps)
        else:
            axes = jax.tree.map(lambda flag: 0 if flag else None, is_batched)
            found = jax.vmap(plain, axes)(run)
        return found, jax.tree.map(lambda _: True, found)

    # `custom_vmap` has no reverse mode.
    differentiable = jax.custom_jvp(lambda run: batched(run))
    differentiable.defjvp(functools.partial(jax.jvp, plain))
    return differentiable(run)


def _scan(run: Run, move: Move, steps: int) -> tuple[Slots, History]:
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(flux: Slots, _: None) -> tuple[Slots, Array]:
        beliefs = run.sweep.beliefs(run.potential, flux)
        logs = beliefs.log_below, beliefs.log_marginals
        residual = run.sweep.residual(*lax.stop_gradient(logs)).astype(run.step_size.dtype)
        return move(run._replace(flux=flux), *logs), residual

    return lax.scan(step, varying_like(run.largest_energy, run.flux), length=steps)


def _interleaved_scan(run: Run, is_batched: Any, size: int, steps: int) -> tuple[Slots, History]:
    """`vmap` of `_scan`. On a code, every named rule moves the flux by the log-residual itself."""
    single, sweep = run.sweep.operators, interleaved_sweep(run.sweep, is_batched.sweep, size)
    potential = interleaved(run.potential, is_batched.potential, single.blocks, size)
    start = interleaved(run.flux, is_batched.flux, single.outer, size)

    def by_block(number: Array, is_batched: bool) -> Slots:
        numbers = (number[..., None, None],) * len(start)
        if not is_batched:
            return numbers
        return fusion_barrier(interleaved(numbers, [True] * len(start), single.outer, size))

    def by_member(slots: Slots) -> Slots:
        return tuple(part.reshape(len(part), -1, size) for part in slots)

    step_sizes = by_block(run.step_size, is_batched.step_size)
    energies = by_block(run.largest_energy, is_batched.largest_energy)

    def step(flux: Slots, _: None) -> tuple[Slots, Array]:
        beliefs = sweep.beliefs(potential, flux)
        blocks = zip(flux, beliefs.log_residual, step_sizes, energies, strict=True)
        moved = (advance(single, (old,), (gap,), step, top)[0] for old, gap, step, top in blocks)
        logs = map(by_member, (beliefs.log_below, beliefs.log_marginals))
        return tuple(moved), jax.vmap(run.sweep.residual, -1)(*logs)

    flux, history = lax.scan(step, varying_like(run.largest_energy, start), length=steps)
    return tuple(jnp.moveaxis(part, -1, 0) for part in by_member(flux)), history.T
