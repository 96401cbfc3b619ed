"""Parts of a model that share no factor, each of which has its own best equilibrium."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot.inference.solvers.convergence import Iterate, Problem
from jaxpot.inference.sweeps.sweep import rounding_errors
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.indexing import add_at, take
from jaxpot.regions.operators import Slots, join


class Components(NamedTuple):
    """For each block, the connected component of each region; and the regions in each of those."""

    of_region: tuple[Int[ArrayLike, " region"], ...]
    sizes: Int[ArrayLike, " component"]


def components_of(graph: RegionGraph) -> Components | None:
    """`None` unless several have loops. On a mesh they are not told apart."""
    found = graph.layout.components if graph.mesh is None else None
    return found and Components(*found)


def best_of_each(
    problem: Problem, components: Components, run: Iterate, best: Iterate, applies: Bool[Array, ""]
) -> Iterate:
    """If this `applies`, give `run` the messages of `best` in each component where it is worse."""
    sweep, numbers = problem.sweep, list(map(jnp.asarray, components.of_region))

    def by_component(terms: Array) -> Float[Array, " component"]:
        return add_at(jnp.zeros(np.shape(components.sizes), terms.dtype), join(numbers), terms)

    new, old = (
        join(sweep.beliefs(problem.potential, each.flux).log_partitions) for each in (run, best)
    )
    rounding = by_component(rounding_errors(new))
    is_worse = applies & (by_component(new - old) < -rounding)

    def mix(ours: Slots, theirs: Slots) -> Slots:
        return sweep.operators.each_outer(
            lambda block, number, x, y: jnp.where(block.on_slots(take(is_worse, number)), y, x),
            numbers[sweep.operators.first_outer :],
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
