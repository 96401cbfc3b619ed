"""Stability against the cost of a solve, and continuation against the clock."""

import functools
from dataclasses import dataclass

import numpy as np

import jaxpot as jp
from benchmarks import meters
from benchmarks.harness import Race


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


def stability_race(grid, reuses_code):
    graph, energies = grid.model()
    solve = functools.partial(jp.solve, graph, energies)
    stability = functools.partial(jp.equilibria.stability, graph, solve())

    def is_stable(found, _):
        assert found.stable

    return Race(stability, {"a solve": solve}, is_stable, 0.1, repeats=3, reuses_code=reuses_code)


@dataclass
class Continuation:
    grid: Grid
    stop: float

    def run(self):
        graph, energies = self.grid.model()

        def follow():
            branch = jp.equilibria.continuation(graph, energies, 0.0, self.stop)
            return len(branch.stable), len(branch.singular_points)

        seconds, compiling, (points, singular) = meters.from_scratch(follow)
        return {
            "answer": f"{points} points, {singular} singular",
            "seconds": seconds,
            "compile_seconds": compiling,
            "at_most": {"seconds": 60},
        }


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
    for number, grid in enumerate(stabilities):
        reuses_code = any(other.plaquettes == grid.plaquettes for other in stabilities[:number])
        yield f"stability, {grid}", functools.partial(stability_race, grid, reuses_code)
    for grid, stop in branches:
        name = f"continuation to β = {stop} with stabilities, {grid}"
        yield name, functools.partial(Continuation, grid, stop)
