"""The evaluations of the dual that `relax` takes on random grids."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

import jaxpot as jp
from benchmarks import meters

TOLERANCE = 1e-4


@dataclass
class Evaluations:
    """The most over some numbers of states. The time is that of the last, once compiled."""

    side: int
    states: tuple[int, ...]
    alpha: float
    beta: float = 1.0
    target: int | None = 400

    def run(self):
        edges, rng, steps = jp.lattice((self.side, self.side)), np.random.default_rng(0), []
        calls = []
        for states in self.states:
            graph = jp.RegionGraph([edges, np.arange(self.side**2)[:, None]], states)
            shapes = graph.structure.table_shapes
            energies = [jnp.asarray(rng.standard_normal(shape), jnp.float32) for shape in shapes]
            arguments = graph, energies, jp.Tsallis(self.alpha)
            calls.append(functools.partial(jp.relax, *arguments, beta=self.beta, tol=TOLERANCE))
            found = calls[-1]()
            gaps = np.sum(found.factor_marginals[0], 2) - np.asarray(found.marginals)[edges[:, 0]]
            np.testing.assert_allclose(gaps, 0, atol=1.01 * TOLERANCE)
            steps.append(int(found.steps))
        zeros = np.mean(np.asarray(found.factor_marginals[0]) == 0)
        return {
            "answer": f"{zeros:.0%} zeros",
            "evaluations": max(steps),
            "seconds": meters.steady(calls[-1]),
            "at_most": {"evaluations": self.target},
        }


def cases(quick):
    def case(side, states, alpha, beta=1, target=400):
        counts = f"{states[0]} to {states[-1]}" if len(states) > 1 else states[0]
        name = f"{side}×{side}, {counts} states, α = {alpha}, β = {beta}"
        return name, functools.partial(Evaluations, side, states, alpha, beta, target)

    if quick:
        yield case(3, (3,), 1.5)
        return
    for alpha in 1, 1.5, 2:
        for side in 12, 24:
            yield case(side, (2, 3, 4, 5), alpha)
        yield case(24, (5,), alpha, 100, None)
        yield case(128, (4,), alpha, 1, None)
