"""From arrays to a graph and to the first marginals, with nothing built or compiled before."""

import functools

import jaxpot as jp
from benchmarks import meters
from benchmarks.harness import Race, close_to
from benchmarks.suites.sweeps import random_model

if meters.installed("pgmax"):
    from benchmarks.peers import pgmax_bp
else:
    pgmax_bp = None


def race(ours, theirs, agree, target):
    options = {"forget": pgmax_bp.forget} if pgmax_bp else {}
    return Race(
        ours, {"PGMax": pgmax_bp and theirs}, agree, target, repeats=3, cold=True, **options
    )


def first_marginals(side, sweeps):
    """A whole `solve`. PGMax has no test, and is told the fewest sweeps that reach the answer."""
    edges = jp.lattice((side, side))
    scopes, energies = random_model(edges, 2)
    return race(
        lambda: jp.solve(jp.RegionGraph(scopes, 2), energies).marginals,
        lambda: pgmax_bp.marginals_function(edges, side**2, 2, sweeps, damping=0.0)(energies),
        close_to(2e-5),
        4,
    )


def building(side):
    shape, edges = (side, side), jp.lattice((side, side))
    scopes, _ = random_model(edges, 2)

    def same_variables(graph, built):
        assert graph.structure.variables == built[0].shape[0]

    return race(
        lambda: jp.RegionGraph(scopes, 2, jp.plaquettes(shape)),
        lambda: pgmax_bp.build(edges, side**2, 2),
        same_variables,
        1,
    )


def cases(quick):
    side = 3 if quick else 1000
    if not quick:
        yield f"first marginals, {side}×{side}", functools.partial(first_marginals, side, 10)
    yield f"the plaquette graph against a plain one, {side}×{side}", lambda: building(side)
