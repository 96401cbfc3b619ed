"""Factors that read only how many of their bits are 1."""

import functools
from typing import Self, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.short_axes import Reduction, reduce_axis
from jaxpot._errors import Requirement
from jaxpot.factors.forbidden import forbidden, times
from jaxpot.factors.kinds.arithmetic import (
    Marginals,
    Scores,
    add,
    in_chunks,
    normalised,
    shifted,
)
from jaxpot.factors.kinds.factor import (
    EnergyRange,
    Factor,
    PerFactor,
    States,
    as_floats,
    check_binary,
    finite_range,
    is_energy,
)

ByCount = Float[Array, "count factor"]


@final
class Cardinality(Factor):
    """Factors with the energy `energies[factor, number of ones]`, for counts from 0 to the arity.

    `inf` forbids a count, as for exactly k, at most one, or a budget. A factor's messages take time
    quadratic in its arity.

    >>> graph = jp.RegionGraph([[np.arange(100)]], 2)
    >>> exactly_five = jp.factors.Cardinality(np.where(np.arange(101) == 5, 0, np.inf))
    >>> print(f"{jp.solve(graph, [exactly_five]).marginals[0, 1]:.4f}")
    0.0500
    """

    energies: Float[Array, "#factor count"]

    def __init__(self, energies: ArrayLike) -> None:
        self.energies = as_floats(energies)

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        check_binary(states)
        if self.energies.shape[-1:] != (len(states) + 1,):
            raise ValueError(
                f"has energies of shape {self.energies.shape}; give one for each count from 0 to"
                f" {len(states)}, along the last axis"
            )
        return {"energies": (len(states) + 1,)}

    def _requirements(self) -> list[Requirement]:
        return [(is_energy(self.energies), "an energy is NaN or -inf; +inf forbids a count")]

    @property
    def _pads(self) -> bool:
        return True

    def _energy(self, state: Array, states: States) -> Array:
        ones = jnp.sum(state, axis=0, keepdims=True)
        return jnp.take_along_axis(self.energies, ones, axis=0)[0]

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        return finite_range(self.energies)

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        least = lax.stop_gradient(finite_range(self.energies).least)
        energies = times(beta[None], self.energies - least[None])
        function = functools.partial(_marginals, how=how)
        found = in_chunks(function, 4 * len(energies) ** 2, scores, energies)
        return found._replace(log_partitions=found.log_partitions - beta * least)

    def _padded(self, extra: int) -> Self:
        return self._with(energies=jnp.pad(self.energies, [(0, extra), (0, 0)], "edge"))


def _marginals(scores: Scores, energies: ByCount, how: Reduction) -> Marginals:
    """Add the bits one by one, and then take them off again from the posterior of the count.

    The weights of the counts can span thousands of nats, and float32 would lose their differences.
    So what is kept is the log-ratio of each count's weight to that of the count below.
    """
    scores, offset = normalised(scores, how)
    odds, huge = (scores[:, 1] - scores[:, 0])[:, None], forbidden(scores.dtype)

    def softplus(x: Array) -> Array:
        return add(jnp.zeros_like(x), x, how)

    def add_bit(ratios: ByCount, odds: Array) -> tuple[ByCount, ByCount]:
        """Also the log-odds that this bit is 1, given the count so far."""
        lower, is_one = shifted(ratios, 1, huge), odds - ratios
        # Of two equal forms, the one in which no huge number is subtracted from another.
        above = lower + softplus(-is_one) - softplus(lower - odds)
        below = add(ratios, odds, how) - softplus(odds - lower)
        return jnp.where(counts == 0, huge, jnp.where(odds > lower, above, below)), is_one

    def remove_bit(posterior: ByCount, is_one: ByCount) -> tuple[ByCount, Array]:
        zero, one = posterior - softplus(is_one), posterior - softplus(-is_one)
        marginal = jnp.concatenate([reduce_axis(each, 0, how) for each in (zero, one)])
        return add(zero, shifted(one, -1, -huge), how), marginal

    counts = lax.broadcasted_iota(jnp.int32, (len(energies), len(offset)), 0)
    start = varying_like(scores, jnp.where(counts == 0, huge, -huge).astype(scores.dtype))
    ratios, conditionals = lax.scan(add_bit, start, odds)

    prior = _relative_weights(ratios, jnp.sum(ratios > 0, axis=0, keepdims=True) - 1)
    prior -= reduce_axis(prior, 0, how)
    mode = jnp.argmax(prior - energies, axis=0, keepdims=True)
    posterior = _relative_weights(ratios, mode) - energies
    total = reduce_axis(posterior, 0, how)
    _, marginals = lax.scan(remove_bit, posterior - total, conditionals, reverse=True)
    log_partitions = (total + jnp.take_along_axis(prior, mode, axis=0))[0] + offset
    return Marginals(normalised(marginals, how)[0], log_partitions)


def _relative_weights(ratios: ByCount, anchor: Int[Array, "1 factor"]) -> ByCount:
    """The log-weight of each count less that of `anchor`, summed outwards from there."""
    is_above = lax.broadcasted_iota(anchor.dtype, ratios.shape, 0) > anchor
    upwards = lax.associative_scan(jnp.add, jnp.where(is_above, ratios, 0))
    steps_down = shifted(jnp.where(is_above, 0, ratios), -1, 0)
    return upwards - lax.associative_scan(jnp.add, steps_down, reverse=True)
