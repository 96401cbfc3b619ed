"""From beliefs on the regions to the fields of a `Solution`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.short_axes import move_axis
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.factors.kinds.factor import Factor
from jaxpot.inference.derivatives.implicit import differentiable_if
from jaxpot.inference.inputs import Inputs
from jaxpot.inference.pytrees import tree_sum
from jaxpot.inference.scaling import structured_blocks
from jaxpot.inference.status import Status
from jaxpot.inference.sweeps.fastest import fastest_sweep
from jaxpot.regions.blocks import Block
from jaxpot.regions.operators import Operators, Slots, Tables

# With this many shifts, a log-marginal in float32 reaches -730 before it becomes -inf.
SHIFTS = 6
# At β = 0, derivatives of the free energy are those of ln Z at this β, over it.
NEARLY_ZERO = 2.0**-50


class StructuredStatistics(NamedTuple):
    """The structured factors' shares of a solution.

    Attributes:
        derivatives: by group, those of the free energy in the float fields.
    """

    derivatives: dict[int, Factor]
    energy: Float[Array, ""]
    entropy: Float[Array, ""]


def structured_statistics(
    inputs: Inputs, potential: Tables, flux: Slots
) -> StructuredStatistics | None:
    """With no tables to average over, the means are derivatives of each factor's ln Z."""
    operators, terms, energies, beta, *_ = inputs
    if not terms.structured:
        return None
    count = len(terms.structured)

    def log_partition(parameters: tuple[dict[int, Factor], Array]) -> tuple[Array, Tables]:
        modules, beta = parameters
        groups = [modules.get(number, group) for number, group in enumerate(energies)]
        structured, _ = structured_blocks(operators, terms, groups, beta)
        beliefs = fastest_sweep(operators, structured).beliefs(potential, flux)
        return tree_sum(beliefs.log_partitions[-count:]), beliefs.log_tables[-count:]

    modules = {group: energies[group] for groups in terms.structured for group, _ in groups}
    is_hot = beta == 0
    beta = beta + jnp.where(is_hot, NEARLY_ZERO, 0).astype(beta.dtype)
    (slopes, slope), mean_logs = eqx.filter_grad(log_partition, has_aux=True)((modules, beta))
    counted = (
        block.without_padding(block.counting.astype(beta.dtype) * block.total(logs, "sum"))
        for block, logs in zip(operators.structured, mean_logs, strict=True)
    )

    def over_beta(slopes: Array) -> Array:
        """At β = 0 its derivatives in β are rounding error, so a term of 0 makes them NaN."""
        zero = jnp.broadcast_to(jnp.expm1(beta - lax.stop_gradient(beta)), slopes.shape)
        # A second derivative would overflow in a division by the nearly zero β.
        quotient = jnp.where(is_hot, slopes / NEARLY_ZERO, slopes / jnp.where(is_hot, 1, beta))
        return -quotient + differentiable_if(jnp.where(is_hot, zero, 0), ~is_hot)

    derivatives = jax.tree.map(over_beta, slopes)
    return StructuredStatistics(derivatives, -slope, -beta * slope - tree_sum(counted))


def thermodynamics(
    inputs: Inputs,
    log_partition: Float[Array, ""],
    beliefs: Tables,
    log_beliefs: Tables,
    status: Int[Array, ""],
    structured: StructuredStatistics | None = None,
) -> dict[str, Any]:
    """The marginals and the four scalars. Z = 0 gives ln Z = -inf, and invalid input gives NaN."""
    operators, terms, energies, beta, *_ = inputs
    impossible, invalid = status == Status.IMPOSSIBLE, status == Status.INVALID

    def unless_failed(value: Array, filler: float | Array = 0.0) -> Array:
        filler = jnp.where(invalid, jnp.nan, filler).astype(beta.dtype)
        return jnp.where(impossible | invalid, filler, value)

    arranged = terms.arrange(energies)
    like = [*arranged, jnp.zeros(terms.shapes[-1], beta.dtype)]
    *tables, marginals = terms.marginals(beliefs, like)
    log_marginals = _log_marginals(
        lambda values: terms.marginals(values, like)[-1], log_beliefs, terms.has_every_variable
    )
    for number, group in enumerate(terms.unpacked):
        if energies[group].ndim == 1:  # Constant factors.
            tables[number] = jnp.ones_like(tables[number])
    tables = list(map(unless_failed, tables))
    groups = terms.as_groups(tables, energies)
    pairs = [(groups[group], energies[group]) for group in terms.unpacked]
    pairs += [] if terms.pack is None else [(tables[-1], arranged[-1])]
    pairs = [(jnp.where(invalid, 0, p), _finite(h)) for p, h in pairs]
    energy, disorder = tree_sum(p * h for p, h in pairs), entropy(operators, beliefs)
    if structured is not None:
        energy, disorder = energy + structured.energy, disorder + structured.entropy
        for group, slopes in structured.derivatives.items():
            groups[group] = eqx.combine(jax.tree.map(unless_failed, slopes), energies[group])
            fields = jax.tree.leaves(eqx.filter(energies[group], eqx.is_inexact_array))
            pairs += zip(jax.tree.leaves(slopes), map(_finite, fields), strict=True)
    # At beta = 0 the free energy is -inf, but its gradient in the energies is still the marginals.
    hot, linear = beta == 0, tree_sum(lax.stop_gradient(p) * h for p, h in pairs)
    free_energy = jnp.where(hot, linear - jnp.inf, -log_partition / jnp.where(hot, 1, beta))
    return {
        "marginals": unless_failed(move_axis(marginals, -1, 0)),
        "log_marginals": unless_failed(move_axis(log_marginals, -1, 0), -jnp.inf),
        "factor_marginals": groups,
        "log_partition": unless_failed(log_partition, -jnp.inf),
        "free_energy": unless_failed(free_energy, jnp.where(beta < 0, -jnp.inf, jnp.inf)),
        "energy": unless_failed(energy),
        "entropy": unless_failed(disorder),
    }


def _finite(energies: Array) -> Array:
    return jnp.where(jnp.isfinite(energies), energies, 0)


def _log_marginals(
    marginalise: Callable[[Tables], Array], log_beliefs: Tables, copies: bool
) -> Array:
    """ln marginalise(exp(log_beliefs)), without underflow. If it only `copies`, that is easy."""
    if not log_beliefs:
        return marginalise(log_beliefs)
    if copies:
        logs, exists = marginalise(log_beliefs), marginalise(tuple(map(jnp.ones_like, log_beliefs)))
        return jnp.where((exists > 0) & ~is_forbidden(-logs), logs, -jnp.inf)
    # A table serves several variables, so no one shift suits all its sums. Several shifts are
    # tried, and each sum takes the first that lifts it into the range of floats.
    reach = 0.75 * math.log(jnp.finfo(log_beliefs[0].dtype).max)
    shifts = 2 * reach * jnp.arange(SHIFTS, dtype=log_beliefs[0].dtype)

    def shifted(shift: Array) -> Array:
        return marginalise(tuple(jnp.exp(jnp.minimum(logs + shift, reach)) for logs in log_beliefs))

    logs = jnp.full((), -jnp.inf, shifts.dtype)
    for shift, sums in reversed(list(zip(shifts, jax.vmap(shifted)(shifts), strict=True))):
        in_range = sums > math.exp(-reach)
        # Scaled to 1 first, or a second derivative would square the sum.
        size = lax.stop_gradient(jnp.where(in_range, sums, 1))
        log_sums = jnp.log(jnp.where(in_range, sums, 1) * (1 / size)) + jnp.log(size)
        logs = jnp.where(in_range, log_sums - shift, logs)
    return logs


def entropy(operators: Operators, beliefs: Tables) -> Float[Array, ""]:
    r"""$\check S(p) = -\sum_a c_a \sum p_a \ln p_a$, over the regions that have tables."""

    def terms(block: Block, p: Array) -> Array:
        # The second derivative of a rarer state's term would overflow.
        safe = jnp.where(p > float(jnp.finfo(p.dtype).tiny) ** 0.4, p, 1)
        return block.counting.astype(p.dtype) * block.total(p * jnp.log(safe), "sum")

    return -tree_sum(map(terms, (x for x in operators.blocks if x.has_tables), beliefs))
