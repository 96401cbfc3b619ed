"""Stability against the cost of a solve, and continuation against the clock."""

import functools
import statistics
import time
from dataclasses import dataclass

import jax
import numpy as np

import jaxpot as jp

HEADER = "| work | time | first call | result | target |\n|---|---|---|---|---|"


def seconds(call):
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - start, answer


@dataclass
class Grid:
    """An Ising grid, with couplings and fields that are uniform or, for a glass, normal."""

    side: int
    coupling: float
    field: float
    glass: bool = False
    plaquettes: bool = False

    def model(self):
        shape, normal = (self.side, self.side), np.random.default_rng(0).standard_normal
        edges = jp.lattice(shape)
        signs = (normal(len(edges)), normal(self.side**2)) if self.glass else (1.0, 1.0)
        scopes, states, energies = jp.ising(edges, self.coupling * signs[0], self.field * signs[1])
        clusters = jp.plaquettes(shape) if self.plaquettes else "bethe"
        return jp.RegionGraph(scopes, states, clusters), energies

    def __str__(self):
        regions = "plaquettes" if self.plaquettes else "Bethe"
        return (
            f"{self.side}×{self.side} {'glass' if self.glass else 'ferromagnet'},"
            f" J = {self.coupling}, B = {self.field}, {regions}"
        )


@dataclass
class Stability:
    grid: Grid

    def run(self):
        graph, energies = self.grid.model()
        solve = functools.partial(jp.solve, graph, energies)
        stability = functools.partial(jp.equilibria.stability, graph, solve())
        first, answer = seconds(stability)
        assert answer.stable
        times = [(seconds(stability)[0], seconds(solve)[0]) for _ in range(5)]
        ours = statistics.median(pair[0] for pair in times)
        ratio = statistics.median(ours / theirs for ours, theirs in times)
        target = f"10 solves{'' if ratio <= 10 else ', missed'}"
        return f"{ours * 1e3:.3g} ms | {first:.3g} s | {ratio:.1f} solves | {target}"


@dataclass
class Continuation:
    grid: Grid
    stop: float

    def run(self):
        graph, energies = self.grid.model()

        def follow():
            branch = jp.equilibria.continuation(graph, energies, 0.0, self.stop)
            return len(branch.stable), len(branch.singular_points)

        first, (points, singular) = seconds(follow)
        target = f"60 s{'' if first <= 60 else ', missed'}"
        return f" | {first:.3g} s | {points} points, {singular} singular | {target}"


def cases(quick):
    if quick:
        stabilities, branches = [Grid(3, 0.3, 0.1)], [(Grid(3, 1, 0), 0.2)]
    else:
        models = [(0.3, 0), (0.3, 0.1), (0.5, 0), (0.2, 0.3, True), (0.5, 0.3, True)]
        stabilities = [Grid(64, *row, plaquettes=kind) for kind in (False, True) for row in models]
        branches = [
            (Grid(16, 1, 0), 1.0),
            (Grid(16, 1, 0.1, glass=True), 1.0),
            (Grid(16, 1, 0, plaquettes=True), 0.5),
        ]
    for grid in stabilities:
        yield f"stability, {grid}", functools.partial(Stability, grid)
    for grid, stop in branches:
        name = f"continuation to β = {stop} with stabilities, {grid}"
        yield name, functools.partial(Continuation, grid, stop)
