"""Predicted times, in the nominal seconds of `Effort`."""

import math

from jaxpot.elimination.junction.plan import Plan
from jaxpot.elimination.modes.problem import ModeProblem

_LONGEST_TREE_SEARCH = 2.0


def seconds_to_read(problem: ModeProblem) -> float:
    """For one pass over a problem's tables, such as `keep` makes."""
    factors = sum(map(len, problem.structure.scopes))
    return 3e-4 * (1 + len(problem.groups)) + 5e-7 * factors + 1e-8 * len(problem.log_weights)


def seconds_to_plan(problem: ModeProblem) -> float:
    """For the stages of elimination in a given order."""
    factors = sum(map(len, problem.structure.scopes))
    return 5e-4 + 1e-4 * problem.structure.variables + 1.5e-5 * factors


def seconds_to_seek_a_tree(problem: ModeProblem) -> float:
    return min(6 * seconds_to_plan(problem), _LONGEST_TREE_SEARCH) + seconds_to_read(problem)


def seconds_to_run(plan: Plan) -> float:
    """For max-product."""
    return sum(1e-4 + 1e-8 * math.prod(stage.shape) for stage in plan.stages)
