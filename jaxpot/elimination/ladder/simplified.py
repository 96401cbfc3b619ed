"""A model as the ladder sees it, and the way back from there to a `Solution`."""

import copy
import functools

import numpy as np
from jaxtyping import Float

from jaxpot.elimination import flat
from jaxpot.elimination.junction.constant_axes import LazyList, Narrowed, Summation
from jaxpot.elimination.junction.passes import entropy, sum_product
from jaxpot.elimination.junction.plan import Plan, plan_for
from jaxpot.elimination.junction.tree import TooWideError
from jaxpot.elimination.simplify import Reduced
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import Status
from jaxpot.models.model import Model
from jaxpot.regions.structure import Structure


class Simplified:
    """A model without its observed variables and impossible states.

    Marginals are flat vectors of `reduced`. Elimination works on `narrowed`, whose factors have
    lost the variables that they ignore. The largest entry of each table is moved into `offset`,
    since a large constant would round the rest away, and `restored` puts it back.
    """

    def __init__(self, model: Model, reduced: Reduced) -> None:
        self.model, self.structure = model, reduced.structure
        self.selector = flat.Selector(self.structure)
        peaks = np.maximum.reduceat(reduced.log_weights, self.selector.starts)
        self.offset, self._offset_error = peaks.sum(), 1e-14 * np.abs(peaks).sum()
        self.log_weights = reduced.log_weights - peaks[self.selector.table_of]
        self.reduced = reduced._replace(log_weights=self.log_weights)

    @functools.cached_property
    def narrowed(self) -> Narrowed:
        return Narrowed(self.structure, self.log_weights)

    @property
    def has_zeros(self) -> bool:
        return bool((self.log_weights == -np.inf).any())

    def states_of(self, vector: np.ndarray) -> Float[np.ndarray, " state"]:
        """The variables' own part of a flat vector, of either model."""
        return vector[len(vector) - int(self.structure.states.sum()) :]

    def marginals_of(self, solution: Solution) -> Float[np.ndarray, " entry"]:
        states = np.asarray(solution.marginals)[flat.has_state(self.reduced.whole)]
        whole = np.concatenate([*map(np.ravel, solution.factor_marginals), states])
        return whole[self.reduced.restriction.entries]

    def likeliest(self, marginals: Float[np.ndarray, " state"]) -> np.ndarray:
        padded = np.zeros((exists := flat.has_state(self.structure)).shape)
        padded[exists] = marginals
        return padded.argmax(axis=1)

    def independent(self, marginals: Float[np.ndarray, " state"]) -> np.ndarray:
        """Flat marginals for independent variables, except that forbidden entries get none."""
        logs, starts = np.log(np.maximum(marginals, 1e-30)), flat.state_starts(self.structure)
        parts = []
        for scopes, shape in zip(self.structure.scopes, self.structure.table_shapes, strict=True):
            mesh = flat.open_mesh(starts[scopes], shape[1:])
            parts.append(sum((logs[index] for index in mesh), np.zeros(shape)).ravel())
        products = np.exp(np.concatenate([*parts, logs]).clip(-600))
        return self.selector.normalised(products * (self.log_weights > -np.inf))

    def junction_tree(self, memory: float) -> tuple[Plan, bool] | None:
        """A plan that fits, and whether it is for the narrowed model."""
        for is_narrowed in False, True:
            if is_narrowed and len(self.narrowed.entries) == len(self.log_weights):
                break
            try:
                structure = self.narrowed.structure if is_narrowed else self.structure
                return plan_for(structure, memory), is_narrowed
            except TooWideError:
                pass
        return None

    def by_junction_tree(self, plan: Plan, is_narrowed: bool, progress: bool | None) -> Solution:
        def summed(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_partition, marginals = sum_product(plan, log_weights[:, None], progress=progress)
            return log_partition[0], marginals[:, 0]

        if is_narrowed:
            return self.widened(summed, *summed(self.narrowed.log_weights))
        return self.solution(*summed(self.log_weights))

    def widened(self, summed: Summation, log_partition: float, marginals: np.ndarray) -> Solution:
        """The exact solution, given that of the narrowed model and the way to find it."""
        narrowed = self.narrowed
        solution = self.solution(log_partition, narrowed.widen(marginals))
        if log_partition == -np.inf or len(narrowed.entries) == len(self.log_weights):
            return solution

        def factor_marginals() -> list[np.ndarray]:
            joint = narrowed.joint(summed, log_partition, marginals)
            return flat.shaped_like(self.model.energies, self.reduced.whole_marginals(joint))

        return with_fields(solution, factor_marginals=LazyList(factor_marginals))

    def solution(self, log_partition: float, marginals: np.ndarray) -> Solution:
        """A solution that says that it is exact."""
        if log_partition == -np.inf:
            return impossible(self.model, self.reduced.whole)
        log_partition = np.float64(log_partition)
        numbers = log_partition, entropy(np.asarray(log_partition), marginals, self.log_weights)
        whole = self.reduced.whole_marginals(marginals)
        found = flat.solution(
            np, self.reduced.whole, self.model.energies, 1.0, *numbers, whole, Status.CONVERGED
        )
        return with_fields(found, bounds=(float(log_partition),) * 2, names=self.model.names)

    def restored(self, solution: Solution) -> Solution:
        """A solution for the model with its offset, which only its `energy` had so far."""
        assert solution.bounds is not None
        margins = np.array([-1, 1]) * (0 if solution.exact else self._offset_error)
        return with_fields(
            solution,
            log_partition=solution.log_partition + self.offset,
            free_energy=solution.free_energy - self.offset,
            bounds=tuple((np.add(solution.bounds, margins) + self.offset).tolist()),
        )


def impossible(model: Model, structure: Structure) -> Solution:
    zeros = np.zeros(flat.size(structure))
    found = flat.solution(np, structure, model.energies, 1.0, 0.0, 0.0, zeros, Status.IMPOSSIBLE)
    return with_fields(found, bounds=(-np.inf, -np.inf), names=model.names)


def with_fields(solution: Solution, **fields: object) -> Solution:
    """As `dataclasses.replace`, whose call of the constructor would read a `LazyList`."""
    solution = copy.copy(solution)
    for name, value in fields.items():
        object.__setattr__(solution, name, value)
    return solution
