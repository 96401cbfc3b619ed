"""Parts of a model that share no factor, each of which has its own best equilibrium."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot.inference.solvers.convergence import Iterate
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.indexing import add_at, take
from jaxpot.regions.operators import Operators, Slots, join


class Components(NamedTuple):
    """For each block, the connected component of each region; and the regions in each of those."""

    of_region: tuple[Int[ArrayLike, " region"], ...]
    sizes: Int[ArrayLike, " component"]


def components_of(graph: RegionGraph) -> Components | None:
    """`None` unless several have loops. On a mesh they are not told apart."""
    found = graph.layout.components if graph.mesh is None else None
    return found and Components(*found)


def sum_by_component(components: Components, terms: Sequence[Array]) -> Float[Array, " component"]:
    """From a number for each region of each block."""
    numbers, joined = join(list(map(jnp.asarray, components.of_region))), join(terms)
    return add_at(jnp.zeros(np.shape(components.sizes), joined.dtype), numbers, joined)


def best_of_each(
    operators: Operators,
    components: Components,
    run: Iterate,
    best: Iterate,
    is_worse: Bool[Array, " component"],
) -> Iterate:
    """Give `run` the messages of `best` in each component where it `is_worse`."""
    numbers = list(map(jnp.asarray, components.of_region))

    def mix(ours: Slots, theirs: Slots) -> Slots:
        return operators.each_outer(
            lambda block, number, x, y: jnp.where(block.on_slots(take(is_worse, number)), y, x),
            numbers[operators.first_outer :],
            ours,
            theirs,
        )

    is_mixed = is_worse.any()
    return run._replace(
        flux=mix(run.flux, best.flux),
        log_below=mix(run.log_below, best.log_below),
        log_marginals=mix(run.log_marginals, best.log_marginals),
        residual=jnp.where(is_mixed, jnp.maximum(run.residual, best.residual), run.residual),
        is_accelerated=run.is_accelerated | (is_mixed & best.is_accelerated),
    )
