"""Decoding on the device: some sweeps of max-product, and the best state that they met."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.barriers import opaque
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.inference.inputs import Inputs
from jaxpot.inference.joint_states import on_variables, unlisted_energies
from jaxpot.inference.pytrees import tree_sum, tree_where
from jaxpot.inference.scaling import ScaledEnergies, scale
from jaxpot.inference.search.starts import noise
from jaxpot.inference.sweeps.fastest import table_sweep
from jaxpot.inference.sweeps.sweep import advance
from jaxpot.regions.factor_index import FactorIndex
from jaxpot.regions.operators import Slots, join

# Noise of this share of a typical energy breaks ties, which would make neighbours disagree.
TIE_BREAK = 2.0**-14
# A sum of beliefs that are raised to this power is ruled by the largest.
SHARPNESS = 2.0**16


class _Met(NamedTuple):
    """A joint state, the number of factors that forbid it, and the energy of the others."""

    state: Int[Array, " variable"]
    violations: Float[Array, ""]
    energy: Float[Array, ""]


@jax.jit(static_argnames="steps")
def decode(
    inputs: Inputs, index: FactorIndex, step_size: float, steps: int
) -> tuple[Int[Array, " variable"], Int[Array, ""]]:
    """The state, and the status of the input."""
    operators, terms, index = opaque((inputs.operators, inputs.terms, index))
    inputs = Inputs(operators, terms, *lax.stop_gradient(inputs[2:]))
    scaled, dtype = scale(*inputs), inputs.beta.dtype
    size = TIE_BREAK * _typical_energy(scaled)
    potential = operators.add_inflow(
        scaled.potential, tuple(size * x for x in noise(operators, dtype))
    )
    sweep = table_sweep(operators, scaled.structured, "max")
    joined = join([jnp.zeros(0, dtype), *scaled.factor_tables])

    def step(carry: tuple[Slots, _Met], _: None) -> tuple[tuple[Slots, _Met], None]:
        flux, best = carry
        beliefs = sweep.beliefs(potential, flux)
        sharpened = [jnp.exp(SHARPNESS * jnp.minimum(logs, 0)) for logs in beliefs.log_tables]
        state = jnp.argmax(on_variables(inputs, sharpened), axis=0).astype(jnp.int32)
        energies = [each.energies(joined, state[None]) for each in index.lists]
        energies += unlisted_energies(inputs, scaled, state)
        violations = tree_sum((x == jnp.inf).astype(dtype) for x in energies).astype(dtype)
        energy = tree_sum(jnp.where(x == jnp.inf, 0, x) for x in energies).astype(dtype)
        is_better = jnp.where(
            violations == best.violations, energy < best.energy, violations < best.violations
        )
        moved = advance(operators, flux, beliefs.log_residual, step_size, scaled.largest)
        return (moved, tree_where(is_better, _Met(state, violations, energy), best)), None

    worst = jnp.full((), jnp.inf, dtype)
    start = operators.zero_slots(dtype), _Met(jnp.zeros_like(index.states), worst, worst)
    (_, best), _ = lax.scan(step, varying_like(inputs[2:], start), length=steps + 1)
    return best.state, scaled.status


def _typical_energy(scaled: ScaledEnergies) -> Float[Array, ""]:
    """The geometric mean of those that are neither 0 nor forbidden, or 1 if there are none."""
    parts = [*scaled.potential, *(each.widest for each in scaled.summaries)]
    counts = [(part > 0) & ~is_forbidden(part) for part in parts]
    logs = tree_sum(
        jnp.log(jnp.where(mask, part, 1)) for mask, part in zip(counts, parts, strict=True)
    )
    count = tree_sum(mask.astype(logs.dtype) for mask in counts)
    return jnp.exp(logs / jnp.maximum(count, 1)).astype(scaled.largest.dtype)
