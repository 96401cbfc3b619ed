"""The most probable state of all the variables, or of some."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpot._backend.host_calls import call_on_host
from jaxpot._errors import is_traced
from jaxpot.checks import count
from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.junction.passes import max_product
from jaxpot.elimination.junction.plan import MEMORY
from jaxpot.elimination.junction.queries import log_weights, planned
from jaxpot.elimination.junction.tree import TooWideError
from jaxpot.elimination.modes.marginal_map import best_queries
from jaxpot.elimination.modes.on_device import best_of_sweeps
from jaxpot.elimination.modes.problem import BoundedState, ModeProblem
from jaxpot.elimination.modes.search import best_states
from jaxpot.elimination.simplify import simplify
from jaxpot.inference.inputs import Evidence, GivenEnergies, checked_inputs
from jaxpot.inference.offsets import centred_on_host
from jaxpot.inference.status import Status, error_of, input_status, require_success
from jaxpot.models.builders import Factors
from jaxpot.models.model import Model, as_model, total_energy
from jaxpot.models.names import Names, subset
from jaxpot.models.queries import query_array
from jaxpot.printing import Brief
from jaxpot.progress import bar
from jaxpot.regions.clusters import ClusterRule, Clusters
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.poset import Poset
from jaxpot.regions.structure import Structure

WORK = 20.0  # In nominal seconds.


class Mode(Brief):
    """One joint state that agrees with the evidence, and how far from the best it can be.

    Attributes:
        state: the state of each variable, or of each variable of a query.
        energy: minus the logarithm of its weight, which for a joint state is the sum of the
            energies there. It is inf only if `steps` of max-product met no allowed state, or under
            `throw=False`. It is NaN if the sum for a query is too wide to compute.
        exact: whether it is proved that no state is more probable.
        bound: no state has a lower energy than this. It equals `energy` if `exact`.
        names: those of the variables of `state`, if it is from a `Model` that has names.
    """

    state: Int[Array, " variable"]
    energy: Float[Array, ""]
    exact: bool = eqx.field(static=True)
    bound: Float[Array, ""]
    names: Names | None = eqx.field(static=True, default=None, repr=False)

    @property
    def assignment(self) -> dict[str, str]:
        """The name of each variable's state, by the variable's name.

        >>> model = jp.Model([[[0]]], 2, [[[1.0, 0.0]]], names={"rain": ["no", "yes"]})
        >>> jp.infer_most_probable(model).assignment
        {'rain': 'yes'}
        """
        if self.names is None:
            raise ValueError("the model has no names; read `state`")
        rows = zip(self.names.variables, self.names.states, self.state.tolist(), strict=True)
        return {variable: states[state] for variable, states, state in rows}


def most_probable(
    graph: RegionGraph,
    energies: GivenEnergies,
    evidence: Evidence = None,
    throw: bool = True,
    *,
    steps: int | None = None,
    memory: float = MEMORY,
    progress: bool | None = None,
) -> Mode:
    r"""Find the joint state of least energy, $\arg\min_x \sum h(x)$.

    Where a junction tree fits in `memory` bytes it is exact, and works under `jit` and `vmap`.
    Otherwise it searches as `infer_most_probable` does, which needs concrete arrays.
    Under `throw=False`, impossible evidence gives the state -1 and the energy inf. `progress` is
    as for `exact`.

    With `steps`, it makes that many max-product sweeps on the device, for any model and under `jit`
    and `vmap`, and returns the best state that it met. If all of those were forbidden, it is the
    one that the fewest factors forbid, and its energy is inf. The bound is then only the sum of
    the factors' least energies.

    >>> scopes, states, energies = jp.ising(jp.lattice(4), -1.0)
    >>> mode = jp.most_probable(jp.RegionGraph(scopes, states), energies, evidence={0: 1})
    >>> print(mode.state, mode.energy)
    [1 0 1 0] -3.0
    """
    structure = checked_structure(graph)
    energies, offset = centred_on_host(energies)
    if steps is not None:
        steps = count(steps, "steps", least=0)
        state, *ends = best_of_sweeps(graph, energies, evidence, throw, steps)
        energy, bound = (end + offset if offset else end for end in ends)
        return Mode(state, energy, False, bound)
    energies, beta, observed = checked_inputs(structure, energies, 1.0, evidence)
    weights, bad = log_weights(structure, jax.lax.stop_gradient(energies), beta, observed)
    progress = not is_traced(weights) and progress
    try:
        query = planned(structure, evidence, memory, progress)
    except TooWideError:
        if is_traced(weights):
            raise
        query = None

    def by_tree(weights: np.ndarray) -> np.ndarray:
        assert query is not None
        best, state = max_product(query.plan, weights[query.restriction.entries], progress=progress)
        return query.restriction.whole_state(state) if np.isfinite(best) else nowhere

    nowhere, gap = np.full(structure.variables, -1, np.int32), 0.0
    if query is not None:
        state = call_on_host(by_tree, jax.ShapeDtypeStruct(nowhere.shape, np.int32), weights)
    else:
        problem, effort = (
            ModeProblem.of(structure, np.asarray(weights, np.float64)),
            Effort(None, WORK),
        )
        regions = _rows(graph.poset) if graph.poset.closed else None
        answers = best_states(problem, effort, memory, regions, progress) if problem else []
        *_, last = BoundedState(nowhere, 0.0, 0.0), *_better(answers, effort, progress)
        state, gap = jnp.asarray(last.state.astype(np.int32)), last.bound - last.value
    failed = jnp.any(state < 0)
    state = require_success(state, input_status(bad, failed)) if throw else state
    energy = jnp.where(failed, jnp.inf, total_energy(structure.scopes, energies, state))
    energy = (energy + offset if offset else energy).astype(beta.dtype)
    return Mode(state, energy, not gap, jax.lax.stop_gradient(energy) - gap)


def infer_most_probable(
    model: Model | Factors,
    clusters: str | Clusters | ClusterRule | None = None,
    *,
    seconds: float | None = None,
    memory: float = MEMORY,
    on_answer: Callable[[Mode], Any] | None = None,
    progress: bool | None = None,
) -> Mode:
    """Find the most probable joint state of a model with its evidence, and a bound on its energy.

    It is exact where a junction tree fits in `memory` bytes. Otherwise a search improves the state
    and the bound until they meet or its work is done. The result holds NumPy arrays.

    Args:
        clusters: as for `RegionGraph`. If given, the search starts at once, and these are the
            regions of the linear relaxation that gives the bound.
        seconds: about how long it may take. By default the work is fixed, so the answer repeats.
        on_answer: is called with each better `Mode`, from a cheap one to the one returned.
        progress: as for `exact`.

    >>> model = jp.Model(*jp.ising(jp.lattice(4), -1.0), evidence={0: 1})
    >>> jp.infer_most_probable(model)
    Mode(state=[1, 0, 1, 0], energy=-3, exact=True, bound=-3)
    """
    effort, model = Effort(seconds, WORK), as_model(model)
    problem, regions = _problem_of(model), None
    if clusters is not None:
        reduced = simplify(Structure(model.scopes, model.states), model.energies, model.evidence)
        assert reduced is not None
        regions = _rows(Poset(reduced.structure, clusters))  # pyright: ignore[reportArgumentType]

    def mode(answer: BoundedState) -> Mode:
        energy = np.float64(model.energy(answer.state))
        return _on_host(answer.state, energy, energy if answer.is_proved else -answer.bound)

    answers = best_states(problem, effort, memory, regions, progress)
    return _last(map(mode, _better(answers, effort, progress)), on_answer, model.names)


def infer_marginal_map(
    model: Model | Factors,
    query: Iterable[int | str],
    *,
    seconds: float | None = None,
    memory: float = MEMORY,
    on_answer: Callable[[Mode], Any] | None = None,
    progress: bool | None = None,
) -> Mode:
    """Find the most probable state of the `query` variables, with all the others summed out.

    `state` is in the order of `query`, which lists numbers or names, and `energy` is minus the
    logarithm of the summed weight. It is exact if elimination with the query last fits in the
    memory and the time. Otherwise a search gives a state and a certain `bound`. If even the sum for
    one state of the query does not fit, `energy` is NaN. The options are as for
    `infer_most_probable`.

    >>> weights = np.array([[[4.0, 1.0, 1.0], [3.0, 3.0, 3.0]]])
    >>> model = jp.Model([[[0, 1]]], [2, 3], [-np.log(weights)])
    >>> print(jp.infer_most_probable(model).state, jp.infer_marginal_map(model, [0]).state)
    [0 0] [1]
    """
    effort, model = Effort(seconds, WORK), as_model(model)
    problem, variables = _problem_of(model), query_array(model, query)
    answers = best_queries(problem, np.isin(problem.variables, variables), effort, memory)
    modes = (
        _on_host(answer.state[variables], 0.0 - answer.value, 0.0 - answer.bound)
        for answer in _better(answers, effort, progress)
    )
    return _last(modes, on_answer, None if model.names is None else subset(model.names, variables))


def _problem_of(model: Model) -> ModeProblem:
    structure = Structure(model.scopes, model.states)
    observed = np.where(flat.agreeing(structure, model.evidence), 0, np.inf)
    problem = ModeProblem.of(structure, -np.concatenate([*map(np.ravel, model.energies), observed]))
    if problem is None:
        raise error_of(Status.IMPOSSIBLE)
    return problem


def _rows(poset: Poset) -> list[np.ndarray]:
    """The variables of the regions, in an array for each size."""
    sizes = np.diff(poset.regions.indptr)
    ranks = (poset.regions[sizes == size].indices.reshape(-1, size) for size in np.unique(sizes))
    return [poset.variable_of_rank[rows] for rows in ranks]


def _better(
    answers: Iterable[BoundedState], effort: Effort, progress: bool | None
) -> Iterator[BoundedState]:
    """The answers that improve on the one before, with a progress bar for them all."""
    last = None
    with bar(100, "%", progress) as shown:
        for answer in answers:
            if effort.left < effort.total:
                shown.update(round(100 * (1 - max(effort.left, 0) / (effort.total or 1))) - shown.n)
            if last is None or answer.value > last.value or answer.bound < last.bound:
                yield (last := answer)


def _on_host(state: np.ndarray, energy: float, bound: float) -> Mode:
    exact = bool(bound >= energy)
    ends: Any = state, np.float64(energy), exact, np.float64(energy if exact else bound)
    return Mode(*ends)


def _last(
    modes: Iterable[Mode], on_answer: Callable[[Mode], Any] | None, names: Names | None
) -> Mode:
    mode = None
    for mode in modes:
        mode = dataclasses.replace(mode, names=names)
        if on_answer is not None:
            on_answer(mode)
    if mode is None:
        raise error_of(Status.IMPOSSIBLE)
    return mode
