"""Sweeps of belief propagation against PGMax's, and a step of `solve` against a bare sweep."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxpot as jp
from benchmarks import meters
from benchmarks.harness import Race, close_to


def random_model(scopes, states, coupling=0.3):
    """A field and one group of factors, weak enough that every method finds the same answer."""
    random = np.random.default_rng(0)
    variables = scopes.max() + 1
    fields = 0.3 * random.standard_normal((variables, states))
    tables = coupling * random.standard_normal((len(scopes), *[states] * scopes.shape[1]))
    energies = [jnp.asarray(fields, jnp.float32), jnp.asarray(tables, jnp.float32)]
    return [np.arange(variables)[:, None], scopes], energies


def random_scopes(variables, factors, arity):
    rows = np.sort(np.random.default_rng(1).integers(variables, size=(factors, arity)), axis=1)
    return np.unique(rows[(np.diff(rows, axis=1) > 0).all(axis=1)], axis=0)


def bipartite(left, right):
    return np.indices((left, right)).reshape(2, -1).T + [0, left]


def pgmax(scopes, states, sweeps):
    if not meters.installed("pgmax"):
        return None
    from benchmarks.peers.pgmax_bp import marginals_function

    return marginals_function(scopes, int(scopes.max()) + 1, states, sweeps)


def sweep_race(factors, states, sweeps, coupling=0.3, clusters="bethe", target=4, tolerance=1e-4):
    scopes, energies = random_model(factors, states, coupling)
    graph = jp.RegionGraph(scopes, states, clusters)
    ours = jax.jit(lambda graph, energies: jp.diffuse(graph, energies, sweeps).marginals)

    def peers():
        peer = pgmax(factors, states, sweeps)
        return {"PGMax": peer and functools.partial(peer, energies)}

    return Race(
        functools.partial(ours, graph, energies), peers, close_to(tolerance), target, repeats=5
    )


def grid_race(side, states, sweeps):
    return sweep_race(jp.lattice((side, side)), states, sweeps)


def plaquette_race(side, sweeps):
    # The two approximations differ, by less than this at these couplings.
    clusters = jp.plaquettes((side, side))
    return sweep_race(jp.lattice((side, side)), 2, sweeps, 0.3, clusters, 1 / 1.5, tolerance=5e-3)


def solve_race(side, states, plaquettes=False):
    """A whole solve, against as many sweeps with no test."""
    scopes, energies = random_model(jp.lattice((side, side)), states, coupling=1.0)
    graph = jp.RegionGraph(scopes, states, jp.plaquettes((side, side)) if plaquettes else "bethe")
    solve = jax.jit(lambda graph, energies: jp.solve(graph, energies).marginals)

    def peers():
        sweeps = int(jp.solve(graph, energies).steps)
        bare = jax.jit(lambda graph, energies: jp.diffuse(graph, energies, sweeps).marginals)
        return {f"{sweeps} bare sweeps": functools.partial(bare, graph, energies)}

    return Race(functools.partial(solve, graph, energies), peers, close_to(1e-3), 1 / 1.3)


def cases(quick):
    case = functools.partial
    if quick:
        yield "Bethe, 4×4, 10 sweeps", case(grid_race, 4, 2, 10)
        return
    for side, states, sweeps in [
        (32, 2, 200),
        (256, 2, 100),
        (64, 16, 50),
        (100, 3, 100),
        (48, 7, 100),
        (16, 64, 50),
        (1000, 2, 20),
    ]:
        name = f"Bethe, {side}×{side}, {states} states, {sweeps} sweeps"
        yield name, case(grid_race, side, states, sweeps)
    for arity, factors in [(2, 40_000), (3, 20_000), (4, 10_000)]:
        name = f"Bethe, {factors} random factors of {arity} variables, 100 sweeps"
        yield name, case(sweep_race, random_scopes(20_000, factors, arity), 2, 100)
    yield "Bethe, dense 200×100, 100 sweeps", case(sweep_race, bipartite(200, 100), 2, 100, 0.05)
    for side, sweeps in [(32, 200), (256, 100)]:
        yield f"plaquettes, {side}×{side}, {sweeps} sweeps", case(plaquette_race, side, sweeps)
    for side, states in [(32, 2), (256, 2), (64, 16)]:
        yield f"`solve`, {side}×{side}, {states} states", case(solve_race, side, states)
    yield "`solve`, 64×64, plaquettes", case(solve_race, 64, 2, plaquettes=True)
