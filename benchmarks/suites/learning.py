"""Warm starts against cold ones, over a whole training by maximum likelihood."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxpot as jp
from benchmarks.harness import close_to


@dataclass
class WarmStarts:
    """The sweeps that it takes to recover the couplings of a spin glass from exact samples."""

    side: int
    plaquettes: bool
    updates: int

    def run(self):
        shape = self.side, self.side
        edges, optimizer = jp.lattice(shape), optax.sgd(0.5, momentum=0.5)
        truth = 0.5 * np.random.default_rng(0).standard_normal(len(edges))
        scopes, states, energies = jp.ising(edges, truth)
        graph = jp.RegionGraph(scopes, states, jp.plaquettes(shape) if self.plaquettes else "bethe")
        spins = 2 * np.asarray(jp.sample(graph, energies, jax.random.key(0), 20_000), int) - 1
        correlations = spins[:, edges].prod(-1).mean(0)

        def train(warm):
            couplings, found, sweeps = jnp.zeros(len(edges)), None, 0
            state = optimizer.init(couplings)
            for _ in range(self.updates):
                energies = jp.ising(edges, couplings).energies
                found = jp.solve(graph, energies, init=found if warm else None)
                pairs = np.asarray(found.factor_marginals[0])
                gradient = 2 * np.trace(pairs, axis1=1, axis2=2) - 1 - correlations
                change, state = optimizer.update(gradient, state)
                couplings, sweeps = couplings + change, sweeps + int(found.steps)
            return couplings, sweeps

        (learned, warm), (same, cold) = train(True), train(False)
        close_to(1e-3)(learned, same)
        return {
            "answer": f"RMS error {np.sqrt(np.mean((learned - truth) ** 2)):.3f}",
            "sweeps": warm,
            "cold_sweeps": cold,
            "sweep_share": warm / cold,
            "at_most": {"sweep_share": 0.5},
        }


def cases(quick):
    side, updates = (2, 3) if quick else (8, 150)
    for regions in ["Bethe"] if quick else ["Bethe", "plaquettes"]:
        name = f"{side}×{side} spin glass, {regions}, {updates} updates"
        yield name, functools.partial(WarmStarts, side, regions == "plaquettes", updates)
