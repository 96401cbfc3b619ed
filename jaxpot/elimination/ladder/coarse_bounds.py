"""Bounds on ln Z that need no order of elimination, and take time linear in the model."""

import numpy as np
from jaxtyping import Float
from scipy.special import entr

from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.ladder.simplified import Simplified

_MOST_SWEEPS = 50
_LEAST_PROBABILITY = 1e-9  # The fields are divided by it.


def upper_bound(problem: Simplified) -> float:
    """Finner's generalisation of Hölder's inequality, with each factor on its own.

    If variables are drawn independently by their own tables, and each is in at most d other
    factors, then ln E exp Σ t is at most Σ ln E exp(d t) / d.
    """
    structure, starts = problem.structure, flat.state_starts(problem.structure)
    own = problem.states_of(problem.log_weights).copy()
    tables = flat.tables(structure, problem.log_weights)
    groups = list(zip(structure.scopes, tables, strict=True))
    for scopes, group in groups:
        if scopes.shape[1] == 1:
            np.add.at(own, flat.open_mesh(starts[scopes], group.shape[1:])[0], group)
    groups = [(scopes, group) for scopes, group in groups if scopes.shape[1] != 1]
    degrees = sum((np.bincount(s.ravel(), minlength=len(starts)) for s, _ in groups), 0 * starts)
    sums = np.logaddexp.reduceat(own, starts)
    total, own = sums.sum(), own - np.repeat(sums, structure.states)
    for scopes, group in groups:
        degree = degrees[scopes].max(axis=1, initial=1)
        logs = (group.T * degree).T
        for index in flat.open_mesh(starts[scopes], group.shape[1:]):
            logs += own[index]
        total += (np.logaddexp.reduce(logs.reshape(len(logs), -1), axis=1) / degree).sum()
    return float(total)


def mean_field(
    problem: Simplified, marginals: Float[np.ndarray, " state"], effort: Effort
) -> tuple[float, Float[np.ndarray, " state"]]:
    """The best lower bound that independent variables give, climbing from these marginals.

    The model must have no zeros.
    """
    structure, random = problem.structure, np.random.default_rng(0)
    starts, tables = flat.state_starts(structure), flat.tables(structure, problem.log_weights)
    variable = np.repeat(np.arange(structure.variables), structure.states)
    meshes = [
        flat.open_mesh(starts[scopes], group.shape[1:])
        for scopes, group in zip(structure.scopes, tables, strict=True)
    ]
    cost = sum(len(m) * (3e-8 * g.size + 3e-5) for m, g in zip(meshes, tables, strict=True))
    best = -np.inf, marginals
    for _ in range(_MOST_SWEEPS):
        marginals = np.maximum(marginals, _LEAST_PROBABILITY)
        marginals /= np.add.reduceat(marginals, starts)[variable]
        bound, fields = entr(marginals).sum(), np.zeros_like(marginals)
        for mesh, group in zip(meshes, tables, strict=True):
            for index in mesh:
                group = group * marginals[index]
            bound += group.sum()
            for axis, index in enumerate(mesh, 1):
                sums = np.einsum(group, range(group.ndim), [0, axis])
                fields += np.bincount(index.ravel(), sums.ravel(), len(fields))
        gain = bound - best[0]
        if gain > 0:
            best = float(bound), marginals
        effort.spend(cost + 1e-7 * len(fields))
        if abs(gain) < 1e-4 or effort.left <= 0:
            break
        fields /= marginals
        fields = np.exp(fields - np.logaddexp.reduceat(fields, starts)[variable])
        # Neighbours that all move at once would oscillate.
        marginals = np.where((random.random(len(starts)) < 0.6)[variable], fields, marginals)
    return best
