"""The phases of a model whose labels are interchangeable, or nearly so.

Message passing settles in one phase of a ferromagnet, though the others weigh as much. Rotating
the labels of its beliefs gives those others, with the same entropy and an energy that can be read
off.
"""

import numpy as np
from scipy.special import softmax

from jaxpot.elimination import flat
from jaxpot.elimination.ladder.simplified import Simplified, with_fields
from jaxpot.inference.solution import Solution

_MOST_ENTRIES = 2**27  # Over all the rotations.
# Phases count as distinct if this bounds the log of their overlap, for independent variables.
_DISTANCE = 4.0


def with_relabelled_phases(problem: Simplified, solution: Solution) -> Solution:
    """The mixture of a solution and its distinct rotations, each weighted by its Z."""
    counts = np.unique(problem.structure.states[problem.structure.states > 1])
    if len(counts) != 1 or counts[0] * len(problem.log_weights) > _MOST_ENTRIES:
        return solution
    beliefs = problem.marginals_of(solution)
    phases, gains = [beliefs], [0.0]
    for shift in range(1, counts[0]):
        rotated = _rotated(problem, beliefs, shift)
        gain = _mean_log_weight(problem, rotated) - _mean_log_weight(problem, beliefs)
        if gain > -20 and all(_distance(problem, rotated, other) > _DISTANCE for other in phases):
            phases.append(rotated)
            gains.append(gain)
    if len(phases) == 1:
        return solution
    log_partition = float(solution.log_partition) + np.logaddexp.reduce(gains)
    return with_fields(
        problem.solution(log_partition, softmax(gains) @ np.array(phases)),
        exact=False,
        steps=solution.steps,
        residual=solution.residual,
        method=f"{solution.method}, over {len(phases)} phases",
    )


def _rotated(problem: Simplified, beliefs: np.ndarray, shift: int) -> np.ndarray:
    tables = flat.tables(problem.structure, beliefs)
    tables = [np.roll(t, shift, tuple(range(1, t.ndim))) if t.ndim > 1 else t for t in tables]
    own, states = problem.states_of(beliefs).copy(), problem.structure.states
    free = np.repeat(states > 1, states)
    own[free] = np.roll(own[free].reshape(-1, states.max()), shift, axis=1).ravel()
    return np.concatenate([*map(np.ravel, tables), own])


def _mean_log_weight(problem: Simplified, beliefs: np.ndarray) -> float:
    return float(beliefs[beliefs > 0] @ problem.log_weights[beliefs > 0])


def _distance(problem: Simplified, first: np.ndarray, second: np.ndarray) -> float:
    """The squared Hellinger distances of the variables' marginals, added up."""
    return float(
        np.sum((problem.states_of(first) ** 0.5 - problem.states_of(second) ** 0.5) ** 2) / 2
    )
