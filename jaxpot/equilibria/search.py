"""The energy spectrum: a search for all the equilibria at one β."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxpot.checks import WrongType, count
from jaxpot.equilibria.branches import Branch, BranchSettings, Equilibrium, branch_from
from jaxpot.equilibria.matrices import refuse_traced
from jaxpot.equilibria.system import System, SystemRoot
from jaxpot.inference.inputs import Evidence
from jaxpot.inference.scaling import ScaledEnergies
from jaxpot.inference.status import ConvergenceError
from jaxpot.inference.sweeps.sweep import advance
from jaxpot.inference.sweeps.tables import TableSweep
from jaxpot.progress import bar
from jaxpot.regions.fields import Field, as_slots, of_slots, of_tables
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.nerve import nerve_of
from jaxpot.regions.sets import ragged

SWEEPS = 400
# Beliefs that agree to this are one equilibrium. Newton's method gets no closer at a singular one.
SAME_BELIEFS = 1e-3
# Branches are followed for β between 0 and this multiple of its value.
OVERSHOOT = 1.5


def spectrum(
    graph: RegionGraph,
    energies: Sequence[ArrayLike],
    beta: float = 1.0,
    *,
    evidence: Evidence = None,
    starts: int = 32,
    branches: int = 16,
    seed: int = 0,
    progress: bool | None = None,
) -> list[Equilibrium]:
    r"""The distinct equilibria that a search finds at this β, by increasing free energy.

    **The search may miss some**: nothing proves that the list is complete. Belief propagation
    from random homologous starts $\beta h + \delta\varphi$ finds stable equilibria. Continuation
    from β = 0, from those and from the branch points on the way finds unstable ones too.

    Args:
        graph: the regions.
        energies: tables as in `solve`.
        beta: the inverse temperature.
        evidence: as in `solve`.
        starts: the number of random starts.
        branches: the most branches to follow, which is most of the cost on a large graph.
        seed: for the random starts.
        progress: as in `continuation`.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3), periodic=True), 0.5)
    >>> found = jp.equilibria.spectrum(jp.RegionGraph(scopes, states), energies)
    >>> [(round(each.energy, 3), each.stable) for each in found]
    [(-7.954, True), (-7.954, True), (-4.159, False)]
    """
    refuse_traced(beta)
    starts, branches = count(starts, "starts"), count(branches, "branches", least=0)
    if callable(energies):
        raise WrongType("energies must be a list of arrays, not a function")
    with jax.enable_x64(True), bar(branches, " branches", progress) as shown:
        system = System(graph, energies, beta, evidence, beta := float(beta))
        seeds = _diffused(system, beta, starts, seed)
        followed = _continued(system, seeds, beta, branches, shown.update) if beta else []
        found = _distinct([*seeds, *followed])
        if not found:
            raise ConvergenceError("no start led to an equilibrium; raise starts or branches")
        return sorted(map(Equilibrium, found), key=lambda each: each.free_energy)


def _diffused(system: System, beta: float, starts: int, seed: int) -> list[SystemRoot]:
    graph, scaled = system.graph, system.member(beta).scaled
    random, nerve = np.random.default_rng(seed), nerve_of(graph.layout)
    chains, entries = ragged(nerve.lengths(1))
    state = np.empty_like(entries)
    state[nerve.places(1, chains, entries)] = entries
    # Noise alone leaves a large model in domains, so half of the starts also favour one state.
    biases = random.standard_normal((starts, state.max(initial=0) + 1))[:, state]
    biases[3::4] = -biases[1::4][: starts // 4]  # Each bias is also tried with its sign flipped.
    noise = random.standard_normal(biases.shape)
    number = np.arange(starts)[:, None]
    fluxes = np.where(number % 2, biases + noise / 10, noise) * random.uniform(0, 2, (starts, 1))
    fluxes[0] = 0
    step_sizes = np.resize([0.5, 0.5, 0.25, 0.25, 0.1], starts)
    roots, tried = [], []
    for flux, beliefs in zip(
        *map(np.asarray, _diffuse(graph, scaled, fluxes, step_sizes)), strict=True
    ):
        if all(np.abs(beliefs - other).max() > SAME_BELIEFS for other in tried):
            tried.append(beliefs)
            own = system.based_on(flux)
            roots.append(own.newton(own.point(beta), own.axis, 40, max_step=1.0))
    return _distinct([root for root in roots if root is not None])


@jax.jit
def _diffuse(
    graph: RegionGraph, scaled: ScaledEnergies, fluxes: Array, step_sizes: Array
) -> tuple[Array, Array]:
    operators = graph.operators

    def run(flux: Array, step_size: Array) -> tuple[Array, Array]:
        def sweep(_: Array, slots: tuple) -> tuple:
            residual = TableSweep(operators).beliefs(scaled.potential, slots).log_residual
            return advance(operators, slots, residual, step_size, scaled.largest)

        slots = jax.lax.fori_loop(0, SWEEPS, sweep, as_slots(graph, Field(flux, graph.layout, 1)))
        beliefs = TableSweep(operators).beliefs(scaled.potential, slots).tables
        return of_slots(graph, slots).values, of_tables(graph, beliefs).values

    return jax.vmap(run)(fluxes, step_sizes)


def _continued(
    system: System,
    seeds: list[SystemRoot],
    beta: float,
    budget: int,
    on_branch: Callable[[], object],
) -> list[SystemRoot]:
    """Follow branches from β = 0, then from the seeds that those miss, then from branch points."""
    far = OVERSHOOT * beta
    settings = BranchSettings(
        (min(0, far), max(0, far)), step_size=0.2, max_steps=300, throw=False, progress=False
    )
    found: list[SystemRoot] = []
    branches: list[Branch] = []

    def add(follow: Callable[..., Branch], *arguments: object) -> None:
        if len(branches) < budget:
            branches.append(follow(*arguments))
            on_branch()
            with contextlib.suppress(ConvergenceError):
                found.extend(point._root for point in branches[-1].at(beta))

    if origin := system.newton(system.point(0.0), system.axis, 40, max_step=1.0):
        add(branch_from, origin, far, settings)
    for seed in seeds:
        if not any(_same(seed, other) for other in found):
            add(branch_from, seed, 0.0, settings)
            add(branch_from, seed, far, settings)
    switched_at = []
    # The list grows while it is read, so that new branches are searched in their turn.
    for branch in branches:
        for point in branch.singular_points:
            if point.kind != "fold" and not any(_same(point._root, other) for other in switched_at):
                switched_at.append(point._root)
                for direction in np.eye(len(point.null_vectors)):
                    add(branch.switch, point, direction)
                    add(branch.switch, point, -direction)
    return found


def _same(first: SystemRoot, second: SystemRoot) -> bool:
    gap = np.exp(first.state.log_beliefs) - np.exp(second.state.log_beliefs)
    return np.abs(gap).max() <= SAME_BELIEFS


def _distinct(roots: list[SystemRoot]) -> list[SystemRoot]:
    kept = []
    for root in roots:
        if not any(_same(root, other) for other in kept):
            kept.append(root)
    return kept
