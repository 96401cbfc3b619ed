"""How strongly the factors couple their variables, and whether that can make several equilibria."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpot._backend import shard_map_compat
from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.short_axes import reduce_axis
from jaxpot.inference.pytrees import tree_max
from jaxpot.regions.factor_index import FactorIndex
from jaxpot.regions.indexing import add_at, take
from jaxpot.regions.operators import join
from jaxpot.regions.terms import Terms

# Couplings are weak if a disturbance shrinks to this share in each sweep, over at most so many.
CONTRACTION, MOST_SWEEPS = 0.9, 3


def energy_ranges(terms: Terms, tables: Sequence[Array]) -> Float[Array, " factor"]:
    """The largest energy of each factor, in arranged `tables` whose least energies are 0."""
    ranges = [
        reduce_axis(table.reshape(-1, table.shape[-1]), 0, "max")[0]
        for table in tables[: len(terms.unpacked) + len(terms.listed)]
        if table.size
    ]
    if terms.pack is not None:
        ranges.append(terms.pack.factors.reduce(tables[-1], "max"))
    return fusion_barrier(jnp.concatenate(ranges)) if ranges else jnp.zeros(0)


def coupling_ranges(terms: Terms, tables: Sequence[Array], ranges: Array) -> Array:
    """The `energy_ranges`, less what is only a field in the table of two binary variables."""
    first = 0
    for table in tables[: len(terms.unpacked)]:
        if table.shape[:-1] == (2, 2):
            coupling = jnp.abs(table[0, 0] + table[1, 1] - table[0, 1] - table[1, 0]) / 2
            own = slice(first, first + len(coupling))
            ranges = ranges.at[own].set(jnp.fmin(ranges[own], coupling))
        first += table.shape[-1]
    return ranges


def are_weak(
    index: FactorIndex, ranges: Array, is_free: Bool[Array, " variable"]
) -> Bool[Array, ""]:
    """Whether belief propagation is sure to be a contraction, and so has just one equilibrium.

    A factor passes on at most tanh(range / 2) of a change in a message (Mooij and Kappen).
    """
    lists = index.couplings
    variables = [jnp.stack(each.variables) for each in lists]
    gains = [jnp.tanh(take(ranges, each.number) / 2)[None] for each in lists]
    # An observed variable passes nothing on, and nor does an axis that only pads a factor.
    is_open = [
        jnp.stack(jnp.broadcast_arrays(*(stride > 0 for stride in each.strides)))
        & take(is_free, own)
        for each, own in zip(lists, variables, strict=True)
    ]

    def sweep(carry: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
        incoming, _, sweeps = carry
        outgoing = [
            jnp.where(mask, gain * (reduce_axis(change, 0, "sum") - change), 0)
            for mask, gain, change in zip(is_open, gains, incoming, strict=True)
        ]
        sums = add_at(jnp.zeros(len(is_free), ranges.dtype), join(variables), join(outgoing))
        incoming = [
            jnp.where(mask, take(sums, own) - change, 0) / CONTRACTION
            for mask, own, change in zip(is_open, variables, outgoing, strict=True)
        ]
        return incoming, tree_max(incoming), sweeps + 1

    def is_undecided(carry: tuple[list[Array], Array, Array]) -> Array:
        _, largest, sweeps = carry
        return (largest > 1) & (largest <= 2) & (sweeps < MOST_SWEEPS)

    start = (
        [mask.astype(ranges.dtype) for mask in is_open],
        jnp.full((), 2, ranges.dtype),
        jnp.int32(0),
    )
    return shard_map_compat.while_loop(is_undecided, sweep, start)[1] <= 1
