"""A solve on the plaquettes of a spin glass, against quimb's generalised belief propagation."""

import functools

import jax.numpy as jnp

import jaxpot as jp
from benchmarks import meters, real_models
from benchmarks.harness import Race, close_to

TOLERANCE = 1e-5


def race(side):
    model, clusters = real_models.spin_glass(side), jp.plaquettes((side, side))
    energies = [jnp.asarray(table, jnp.float32) for table in model.energies]

    # quimb's call builds its region graph, so ours does too.
    def ours():
        graph = jp.RegionGraph(model.scopes, model.states, clusters)
        found = jp.solve(graph, energies, tol=TOLERANCE)
        return found.marginals, found.log_partition

    peer = None
    if meters.installed("quimb"):
        from benchmarks.peers.quimb_gbp import solve_function

        peer = solve_function(model, clusters, TOLERANCE)
    return Race(ours, {"quimb": peer}, close_to(10 * TOLERANCE), 100)


def cases(quick):
    side = 3 if quick else 16
    yield f"{side}×{side} spin glass, with building the regions", functools.partial(race, side)
