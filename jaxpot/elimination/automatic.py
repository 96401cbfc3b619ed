"""`infer`: simplify a model, be exact where that fits, and otherwise climb the ladder."""

import itertools
import warnings
from collections.abc import Callable

import numpy as np

from jaxpot.checks import count
from jaxpot.elimination import flat
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.junction.plan import MEMORY
from jaxpot.elimination.junction.tree import check_memory
from jaxpot.elimination.ladder.climb import Ladder
from jaxpot.elimination.ladder.diffusion import Choice, Diffusion, is_impossible
from jaxpot.elimination.ladder.simplified import Simplified, impossible, with_fields
from jaxpot.elimination.simplify import simplify
from jaxpot.inference.inputs import check_setting
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import ConvergenceError, Status, error_of
from jaxpot.models.builders import Factors
from jaxpot.models.model import Model, as_model
from jaxpot.progress import bar
from jaxpot.regions.structure import Structure

# The messages of `solve` for these advise float64 and `starts`, which are no choices here.
FAILURES = {
    Status.ILL_CONDITIONED: (
        "the beliefs agree, but they relax too slowly to locate the equilibrium, as near a critical"
        " point. Choose other clusters, or pass a larger tol to accept a larger error"
    ),
    Status.METASTABLE: (
        "every equilibrium that was found has a ln Z below the log weight of one single state, so"
        " it is not the right one. Raise max_steps, or choose other clusters"
    ),
}
_QUICK = 1.0  # An exact answer that takes fewer seconds needs no cheaper one before it.


def infer(
    model: Model | Factors,
    clusters: Choice = None,
    *,
    seconds: float | None = None,
    memory: float = MEMORY,
    tol: float | None = None,
    max_steps: int = 2000,
    throw: bool = True,
    on_answer: Callable[[Solution], object] | None = None,
    progress: bool | None = None,
) -> Solution:
    """Compute a model's marginals and ln Z with no tuning, and say how wrong ln Z can be.

    The result is exact if a junction tree fits in `memory`. Otherwise a quick answer is improved by
    weighted mini-buckets, cutset conditioning, sampling and generalised belief propagation. In the
    result, `bounds` are certain bounds on ln Z, `exact` says whether they meet, and `method` says
    where the estimate came from. Its arrays are NumPy float64, whatever JAX's configuration.

    Args:
        model: a `Model` with its evidence, or the result of `ising` or `potts`.
        clusters: as for `RegionGraph`. If given, the estimate is that of `solve` on these
            clusters. If those of a `budget` do not converge, `infer` tries another elimination
            order, and then, with a warning, smaller clusters and ordinary belief propagation.
        seconds: a time limit. By default the amount of work is fixed, so the answer is repeatable,
            and takes up to about 30 s. With `clusters`, it limits only the work on the bounds.
        memory: the most bytes for the tables of a junction tree or of mini-buckets.
        tol: as for `solve`.
        max_steps: as for `solve`.
        throw: whether to raise if Z = 0, or if the given `clusters` do not converge.
        on_answer: a function that is called with each better answer, including the last.
        progress: whether a long call shows a bar. By default it does on a terminal.

    >>> model = jp.Model(*jp.ising(jp.lattice((3, 3)), 0.4, 0.1), evidence={0: 1})
    >>> solution = jp.infer(model)
    >>> print(solution.exact, solution.marginals[0], f"{solution.marginals[4, 0]:.4f}")
    True [0. 1.] 0.5150
    """
    effort, model = Effort(seconds), as_model(model)
    structure = Structure(model.scopes, model.states)
    diffusion = Diffusion(tol, count(max_steps, "max_steps", least=0), progress)
    check_setting("tol", 0 if tol is None else tol)
    check_memory(memory)
    flat.check_marginals_fit(structure)
    reduced = simplify(structure, model.energies, model.evidence)
    if reduced is None:
        solution = impossible(model, structure)
    elif clusters is None:
        solution = _climb(Simplified(model, reduced), memory, effort, diffusion, on_answer)
    else:
        problem = Simplified(model, reduced)
        solution = _bounded(diffusion.on_clusters(problem, clusters), problem, memory, effort)
        solution = problem.restored(solution)
    _report(solution, throw)
    if on_answer is not None and not is_impossible(solution):
        on_answer(solution)
    return solution


def _climb(
    problem: Simplified,
    memory: float,
    effort: Effort,
    diffusion: Diffusion,
    on_answer: Callable[[Solution], object] | None,
) -> Solution:
    tree, progress = problem.junction_tree(memory), diffusion.progress
    if tree is None and problem.has_zeros:
        model, whole = problem.model, problem.reduced.whole
        if (probed := simplify(whole, model.energies, model.evidence, effort.part(0.15))) is None:
            return impossible(model, whole)
        if len(probed.log_weights) < len(problem.log_weights):
            problem = Simplified(model, probed)
            tree = problem.junction_tree(memory)
    if tree is not None and effort.is_timed and tree[0].cost() > max(0.8 * effort.left, 0.05):
        tree = None
    if tree is not None and (on_answer is None or tree[0].cost() < _QUICK):
        return problem.restored(problem.by_junction_tree(*tree, progress))

    ladder = Ladder(problem, memory, effort, progress)
    rungs = ladder.first_rungs()
    with bar(None, " s", progress) as shown:
        for rung in rungs if tree else itertools.chain(rungs, ladder.later_rungs(diffusion)):
            if (exact := rung()) is not None:
                return problem.restored(exact)
            if on_answer is not None:
                on_answer(problem.restored(ladder.findings.answer()))
            shown.update(effort.total - effort.left - shown.n)
    last = ladder.findings.answer() if tree is None else problem.by_junction_tree(*tree, progress)
    return problem.restored(last)


def _bounded(solution: Solution, problem: Simplified, memory: float, effort: Effort) -> Solution:
    """A diffusion's result with cheap bounds, which are widened if they miss its estimate."""
    if is_impossible(solution):
        return solution
    ladder = Ladder(problem, memory, effort, False)
    for rung in ladder.first_rungs():
        if (exact := rung()) is not None:
            return exact
    ladder.lower_bounds(effort.part(0.01))
    lower, upper = ladder.findings.bounds
    if solution.converged:
        estimate = float(solution.log_partition)
        lower, upper = min(lower, estimate), max(upper, estimate)
    return with_fields(solution, bounds=(lower, upper))


def _report(solution: Solution, throw: bool) -> None:
    """Raise for a failure, and warn of an answer that rests on little."""
    status, (lower, upper) = Status(int(solution.status)), solution.bounds or (np.nan, np.nan)
    known = f"ln Z is between {lower:.6g} and {upper:.6g}"
    if status == Status.IMPOSSIBLE:
        if throw:
            raise error_of(status)
    elif status not in (Status.CONVERGED, Status.BOUNDS_ONLY):
        if throw:
            raise ConvergenceError(f"{FAILURES.get(status) or error_of(status)}. {known}")
    elif lower == -np.inf:
        warnings.warn("no state of positive weight was found, so Z may be 0", stacklevel=3)
    elif status == Status.BOUNDS_ONLY:
        warnings.warn(f"{known}, but the estimate and the marginals are guesses", stacklevel=3)
