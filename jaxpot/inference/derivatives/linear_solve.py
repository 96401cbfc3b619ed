"""The sweep, linearised at an equilibrium and run until the beliefs agree again.

It moves only the flux, so the total energy is conserved. Differentiating the fixed point of the
update in V instead would be wrong: every consistent V is one, whatever the energies.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend import shard_map_compat
from jaxpot.inference.pytrees import tree_max, tree_where
from jaxpot.inference.solvers.damped import SAFE_STEP
from jaxpot.inference.solvers.extrapolation import History, extrapolate
from jaxpot.inference.sweeps.sweep import Sweep
from jaxpot.regions.operators import Slots

# A linear sweep is cheap beside a step of acceleration, so several go between those.
SWEEPS_PER_STEP = 6
# A frustrated model's minimum may repel the sweeps in many directions, and acceleration must
# remember them all. Up to the first size that costs nothing; up to the second it is a second try.
SHORT_MEMORY, LONG_MEMORY = 4, 16
TINY_FLUX, SMALL_FLUX = 2**10, 2**14


class FixedPoint(NamedTuple):
    """Where a solve ended, in the sweep's encoding, and the settings that derivatives inherit."""

    sweep: Sweep
    flux: Slots
    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    error: Float[Array, ""]
    tol: Float[Array, ""]
    step_size: Float[Array, ""]
    max_steps: Int[Array, ""]


class LinearSystem(NamedTuple):
    """Find x with `linear(x) + offset` = 0, up to a constant in each slot.

    Attributes:
        direction: from what is left of that sum to the direction in which x moves.
        centre: takes those constants out.
        weights: the weight of each entry in the error.
        accuracy: the error to reach.
        floor: the error that is enough, once it has stopped falling.
        noise: that floor rises by this share of the size of x.
    """

    linear: Callable[[Slots], Slots]
    offset: Slots
    direction: Callable[[Slots], Slots]
    centre: Callable[[Slots], Slots]
    weights: Slots
    accuracy: Float[Array, ""]
    floor: Float[Array, ""]
    noise: Float[Array, ""]


class LinearSolution(NamedTuple):
    flux: Slots
    size: Float[Array, ""]
    error: Float[Array, ""]
    converged: Bool[Array, ""]


class _Iterate(NamedTuple):
    solution: LinearSolution
    history: History
    steps: Int[Array, ""]
    step_size: Float[Array, ""]


def weighted_size(weights: Slots, parts: Slots) -> Float[Array, ""]:
    return tree_max(map(jnp.abs, map(jnp.multiply, weights, parts)))


def solve_linear(
    system: LinearSystem, at: FixedPoint, first_error: Float[Array, ""]
) -> LinearSolution:
    """Damped sweeps with Anderson acceleration, from x = 0."""
    weights = system.weights

    def step(last: _Iterate) -> _Iterate:
        def advance(flux: Slots, left: Slots) -> Slots:
            return tuple(
                x + last.step_size * move
                for x, move in zip(flux, system.direction(left), strict=True)
            )

        def one_sweep(_: Array, carry: tuple[Slots, Slots]) -> tuple[Slots, Slots]:
            flux = advance(*carry)
            return flux, tuple(map(jnp.add, system.linear(flux), system.offset))

        carry = shard_map_compat.varying_like(system.offset, (last.solution.flux, zeros))
        flux, left = lax.fori_loop(0, SWEEPS_PER_STEP, one_sweep, carry)
        # A constant moves no belief, and no step could remove it from D.
        flux, left = system.centre(flux), system.centre(left)
        error, size = weighted_size(weights, left), weighted_size(weights, flux)
        at_floor = (error <= system.floor + system.noise * size) & (
            error > 0.9 * last.solution.error
        )
        converged = (error <= system.accuracy) | at_floor
        weighted = tuple(map(jnp.multiply, map(jnp.sqrt, weights), left))
        onward = advance(flux, left)
        mixed, history = extrapolate(last.history, onward, weighted)
        # A solve that had little to do may not have found out that its large step is unstable.
        too_large = (last.step_size > SAFE_STEP) & (error >= last.solution.error)
        return _Iterate(
            LinearSolution(tree_where(converged, flux, mixed), size, error, converged),
            history.forget_if(too_large),
            last.steps + SWEEPS_PER_STEP,
            jnp.where(too_large, SAFE_STEP, last.step_size),
        )

    zeros, step_size = tuple(map(jnp.zeros_like, at.flux)), at.step_size
    found = start = LinearSolution(
        zeros, jnp.zeros_like(first_error), first_error, first_error == 0
    )
    for memory in _memories(at.sweep.operators.message_entries):
        found = tree_where(found.converged, found, start)
        found = shard_map_compat.while_loop(
            lambda last: ~last.solution.converged & (last.steps < at.max_steps),
            step,
            _Iterate(found, History.empty(zeros, memory), jnp.int32(0), step_size),
        ).solution
        step_size = jnp.full_like(step_size, SAFE_STEP)
    return found


def _memories(entries: int) -> tuple[int, ...]:
    if entries <= TINY_FLUX:
        return (LONG_MEMORY,)
    return (SHORT_MEMORY, LONG_MEMORY) if entries <= SMALL_FLUX else (SHORT_MEMORY,)
