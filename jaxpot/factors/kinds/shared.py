"""One table for a whole group of factors."""

import functools
from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import exp_of_negative, finite_log
from jaxpot._backend.short_axes import Reduction, any_of, reduce_axis
from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import Requirement
from jaxpot.factors.forbidden import forbidden, is_forbidden, times
from jaxpot.factors.kinds.arithmetic import Marginals, Scores, in_chunks, smallest_weight
from jaxpot.factors.kinds.factor import (
    EnergyRange,
    Factor,
    PerFactor,
    States,
    as_floats,
    finite_range,
    is_energy,
)
from jaxpot.regions.blocks import single_marginals


@final
class Shared(Factor):
    """Factors with the energies `weight * table`, from one `table` (*states) for the whole group.

    No memory goes to tables. For pairs whose weight is one number, a sweep is a matrix product.
    `inf` forbids an entry, at any weight.

    >>> graph = jp.RegionGraph([[[0, 1], [1, 2]]], 2)
    >>> never_down = jp.factors.Shared([[0.0, 0.0], [np.inf, 0.0]])
    >>> print(jp.solve(graph, [never_down]).marginals[:, 1].round(2))
    [0.25 0.5  0.75]
    """

    table: Float[Array, "*states"]
    weight: Float[Array, "#factor"]

    def __init__(self, table: ArrayLike, weight: ArrayLike = 1.0) -> None:
        self.table, self.weight = as_floats(table), as_floats(weight)

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        if self.table.shape != states:
            raise ValueError(
                f"has a table of shape {self.table.shape}, but its scopes need one of {states};"
                " for a table of each factor's own, pass the array itself"
            )
        return {}

    def _row_names(self) -> list[str]:
        return ["weight"]

    def _requirements(self) -> list[Requirement]:
        return [
            (is_energy(self.table), "the table holds NaN or -inf; +inf forbids an entry"),
            (
                abs(self.weight) < float("inf"),
                "a weight is not finite; forbid entries in the table",
            ),
        ]

    def _energy(self, state: Array, states: States) -> Array:
        entry = self.table[tuple(state)]
        return jnp.where(entry == jnp.inf, jnp.inf, times(self.weight, entry))

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        return finite_range(self.table.reshape(-1, 1)).times(self.weight)

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        least = lax.stop_gradient(finite_range(self.table.reshape(-1, 1)).least[0])
        table, weight = self.table - least, beta * self.weight
        tops = fusion_barrier(lax.stop_gradient(reduce_axis(scores, 1, "max")))
        scores = scores - tops

        def by_logarithms() -> Marginals:
            function = functools.partial(_by_logarithms, table, how=how)
            return in_chunks(function, 4 * table.size, scores, weight)

        if table.ndim == 2 and len(weight) == 1 and how == "logsumexp":
            fast, underflows = _by_products(table, scores, weight[0])
            found = cond_on_any(underflows, by_logarithms, lambda: fast)
        else:
            found = by_logarithms()
        offset = reduce_axis(tops, 0, "sum")[0, 0] - weight * least
        return found._replace(log_partitions=found.log_partitions + offset)


def _by_products(table: Array, scores: Scores, weight: Array) -> tuple[Marginals, Array]:
    """Also whether a sum for an allowed state was too small to keep its digits."""
    widths = [(0, scores.shape[1] - length) for length in table.shape]
    energies = times(weight, jnp.pad(table, widths, constant_values=jnp.inf))
    least = lax.stop_gradient(jnp.min(energies))
    kernel, weights = jnp.exp(least - energies), fusion_barrier(exp_of_negative(scores))
    sums = jnp.matmul(jnp.stack([kernel, kernel.T]), weights[::-1], precision="highest")
    floor = smallest_weight(scores)
    underflows = any_of([(sums < floor) & ~is_forbidden(-scores)])
    sums = jnp.maximum(sums, floor)
    log_total = fusion_barrier(jnp.log(reduce_axis(weights[:1] * sums[:1], 1, "sum")))
    return Marginals(scores + (finite_log(sums) - log_total), log_total[0, 0] - least), underflows


def _by_logarithms(table: Array, scores: Scores, weight: PerFactor, how: Reduction) -> Marginals:
    states, axes = table.shape, range(table.ndim)
    joint = -times(jnp.expand_dims(weight, axes), table[..., None])
    for axis, count in enumerate(states):
        joint = joint + jnp.expand_dims(scores[axis, :count], [k for k in axes if k != axis])
    marginals = single_marginals(joint, states, how)
    total = reduce_axis(marginals[-1], 0, how)
    padded = [
        jnp.pad(x - total, [(0, max(states) - len(x)), (0, 0)], constant_values=-forbidden(x.dtype))
        for x in marginals
    ]
    return Marginals(jnp.stack(padded), total[0])
