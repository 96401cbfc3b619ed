"""`solve`: sweep until the beliefs agree."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike
from tqdm import tqdm

from jaxpot._backend.barriers import opaque
from jaxpot._backend.shard_map_compat import while_loop
from jaxpot._errors import is_traced
from jaxpot.inference.across_devices import across_devices, graph_inputs
from jaxpot.inference.derivatives.equilibrium import differentiable
from jaxpot.inference.derivatives.implicit import differentiable_if
from jaxpot.inference.derivatives.linear_solve import FixedPoint
from jaxpot.inference.inputs import Evidence, GivenEnergies, Inputs
from jaxpot.inference.offsets import centres_host_energies
from jaxpot.inference.readout import structured_statistics, thermodynamics
from jaxpot.inference.scaling import ScaledEnergies
from jaxpot.inference.search.review import conclude
from jaxpot.inference.search.settings import Settings, checked_settings, prepare
from jaxpot.inference.search.state import Phase, Search, SearchPlan
from jaxpot.inference.solution import Solution
from jaxpot.inference.solvers.convergence import Iterate, Problem
from jaxpot.inference.solvers.convex import UntilAtRest
from jaxpot.inference.solvers.damped import Damped
from jaxpot.inference.solvers.fallback import Fallback, run_first, run_later
from jaxpot.inference.solvers.iteration import Solver
from jaxpot.inference.status import Status, first_failure, require_success
from jaxpot.inference.structured_groups import takes_structured
from jaxpot.inference.sweeps.fastest import fastest_sweep
from jaxpot.progress import bar
from jaxpot.regions.blocks import FlatBlock
from jaxpot.regions.graph import RegionGraph

# With fewer entries in its tables than this, even the longest solve is over in a moment. An entry
# of a flat block takes as long as several of a dense one.
LONG_SWEEP, FLAT_ENTRY = 2**16, 8
_DEFAULT, _ON_A_TREE = Fallback(), Fallback(Damped())
_any_operation = jax.jit(opaque)


@takes_structured
@centres_host_energies
def solve(
    graph: RegionGraph,
    energies: GivenEnergies,
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
    init: Solution | ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    throw: bool = True,
    *,
    starts: int | None = None,
    known_state: ArrayLike | None = None,
    solver: Solver | Fallback | None = None,
    step_size: ArrayLike | None = None,
    perturb: ArrayLike = 0.03,
    progress: bool | None = None,
) -> Solution:
    r"""Estimate a model's marginals and ln Z by generalised belief propagation.

    The regions pass messages until their beliefs (their estimated marginals) agree wherever they
    overlap. This fixed point, or equilibrium, is exact if the regions form a tree, and is otherwise
    the Bethe-Kikuchi approximation. If there may be several equilibria, `solve` tries several
    starts, and returns the one with the largest ln Z. It fails unless the marginals are within 1e-3
    of that equilibrium in float32, or 1e-6 in float64. Forbidden entries that contradict each
    other only around a loop of regions go unnoticed, so a finite ln Z does not prove that Z > 0.

    The result is differentiable in `energies` and `beta`, without backpropagation through the
    iterations. The gradient of `log_partition` is $-\beta$ times `factor_marginals`.

    Args:
        graph: the model's structure and regions.
        energies: for each group of scopes, an array of tables (factors, *states) or a structured
            factor from `jp.factors`. Lower energy is more probable, and `inf` forbids an entry.
        beta: the inverse temperature. A joint state has the weight $e^{-\beta \sum h}$, where the
            sum is over the factors' energies.
        evidence: the observed states, as a mapping from variable to state, or as an int array
            with -1 for unobserved.
        init: where to start: an earlier solution on the same graph, or a state for each variable.
        tol: the largest residual (disagreement between beliefs) to accept. By default it is 1e-5
            in float32 and 1e-8 in float64, or the rounding error of very large energies. A larger
            `tol` also allows a larger error in the marginals.
        max_steps: the most sweeps in each run, where a sweep updates every message once. By
            default it is 2000, or 50,000 with convex counting numbers.
        throw: whether a failure raises. If false, `status` says what went wrong, and the
            derivatives of a failed solve are NaN unless you mask its result out.
        starts: how many starts to try. By default it is one to three, as the model needs, and any
            further starts are random. 1 follows `init` even if a better equilibrium exists.
        known_state: a state for each variable, such as a training example. The estimate of Z must
            reach its weight. It is the second start, unless `solve` finds a better joint state.
        solver: `jp.Damped()`, `jp.Anderson()`, `jp.DoubleLoop()`, or a `jp.Fallback` of them. By
            default, these three are tried in turn.
        step_size: how far a message first moves towards its new value, which is 1 - damping. By
            default it is 0.9 while the residual falls and then 0.5, or 1 on a tree, or 0.7 with
            convex counting numbers.
        perturb: the size of the fixed noise in the first messages, which keeps them from stopping
            at a symmetric but unstable equilibrium. 0 keeps the symmetry, and by default makes
            only one start.
        progress: whether to show a bar after a second. By default it is shown on a terminal. A
            traced call never shows one.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> graph = jp.RegionGraph(scopes, states, clusters=jp.plaquettes((3, 3)))
    >>> print(f"{jp.solve(graph, energies).log_partition:.4f}")
    7.4193
    """
    inputs = graph_inputs(graph, energies, beta, evidence)
    options = starts, known_state, tol, max_steps, step_size, perturb
    is_convex = solver is None and graph.poset.is_convex and not graph.poset.is_forest
    settings = checked_settings(graph, inputs.beta.dtype, init, *options, until_at_rest=is_convex)
    if is_convex:
        solver = UntilAtRest()
    elif solver is None:
        solver = _ON_A_TREE if graph.poset.is_forest and graph.operators.two_level else _DEFAULT
    arguments = inputs, settings, solver if isinstance(solver, Fallback) else Fallback(solver)
    # Inside the caller's `jit`, even an operation on constants is traced.
    if is_traced((arguments, _any_operation(inputs.beta))):
        return _solve_traced(*arguments, throw=throw)
    if progress or _cost_of_a_sweep(graph) >= LONG_SWEEP:
        with bar(None, " sweeps", progress) as shown:
            found = _solve_in_parts(*arguments, None, shown=None if shown.disable else shown)
    else:
        found = _solve_small(*arguments)
    return require_success(found, found.status) if throw else found


def _cost_of_a_sweep(graph: RegionGraph) -> int:
    return sum(
        math.prod(block.shape if block.has_tables else block.slots_shape)
        * (FLAT_ENTRY if isinstance(block, FlatBlock) else 1)
        for block in graph.operators.blocks
    )


@functools.partial(across_devices, jit=True, static_argnames=["throw"])
def _solve_traced(inputs: Inputs, settings: Settings, solver: Fallback, throw: bool) -> Solution:
    def run_solvers(problem: Problem, run: Iterate) -> Iterate:
        return run_later(solver, problem, run_first(solver, problem, run))

    scaled, problem, plan, search = prepare(inputs, settings)
    search = _search(run_solvers, problem, plan, search)
    return _read_out(inputs, scaled, search, settings.max_steps, throw)


@across_devices
def _solve_small(inputs: Inputs, settings: Settings, solver: Fallback) -> Solution:
    """Calling the parts would take longer than the sweeps, so the usual path is one program."""
    found, search = _with_first_solver(inputs, settings, solver)
    is_done = int(search.phase) == Phase.DONE
    return found if is_done else _steer(inputs, settings, solver, search, shown=None)


def _steer(
    inputs: Inputs, settings: Settings, solver: Fallback, begun: Search | None, shown: tqdm | None
) -> Solution:
    """Start a search, or go on with one. Each part is compiled only once it is needed."""
    scaled, problem, plan, search = prepare(inputs, settings)
    search: Search = search if begun is None else begun

    def report(steps: int) -> None:
        assert shown is not None
        shown.update(int(search.steps) + steps - shown.n)

    while int(search.phase) != Phase.DONE:
        limits, reports = search.limits(problem), None if shown is None else report
        if not (search.run.stalled and len(solver.solvers) > 1):
            search = search._replace(run=run_first(solver, limits, search.run, reports))
        search = search._replace(run=run_later(solver, limits, search.run, reports))
        search = conclude(problem, plan, search)
    # The read-out takes the most memory, so all that it does not read goes first.
    problem = plan = limits = None
    search = search._replace(best=search.run)
    return _read_out(inputs, scaled, search, settings.max_steps, False)


_solve_in_parts = across_devices(_steer)


@jax.jit
def _with_first_solver(
    inputs: Inputs, settings: Settings, solver: Fallback
) -> tuple[Solution, Search]:
    scaled, problem, plan, search = prepare(inputs, settings)
    search = _search(functools.partial(run_first, solver), problem, plan, search)
    return _read_out(inputs, scaled, search, settings.max_steps, False), search


def _search(
    run_solvers: Callable[[Problem, Iterate], Iterate],
    problem: Problem,
    plan: SearchPlan | None,
    search: Search,
) -> Search:
    """Make runs until the search is done, or until one is left unfinished."""

    def attempt(carry: tuple[Search, Array]) -> tuple[Search, Array]:
        run = run_solvers(carry[0].limits(problem), carry[0].run)
        search = conclude(problem, plan, carry[0]._replace(run=run))
        return search, (search.phase != Phase.DONE) & ~run.unfinished

    carry = search, jnp.array(True)
    carry = attempt(carry) if plan is None else while_loop(lambda each: each[1], attempt, carry)
    return carry[0]


@jax.jit(static_argnames="throw")
def _read_out(
    inputs: Inputs, scaled: ScaledEnergies, search: Search, max_steps: Array, throw: bool
) -> Solution:
    run, status = search.run, first_failure(scaled.status, search.status)
    # Every value and every derivative reads `status`, so none can be had without this check.
    status = require_success(status, status) if throw else status
    sweep, converged = (
        fastest_sweep(inputs.operators, scaled.structured),
        status == Status.CONVERGED,
    )
    at = FixedPoint(
        sweep,
        run.flux,
        converged,
        residual=run.residual,
        error=search.estimate.error,
        tol=run.tol,
        step_size=run.step_size,
        max_steps=jnp.int32(max_steps),
    )
    log_partition, beliefs, log_beliefs, flux = differentiable(scaled.potential, at, throw)
    log_partition = differentiable_if(log_partition - scaled.constant, converged)
    structured = structured_statistics(inputs, scaled.potential, flux)
    return Solution(
        **thermodynamics(inputs, log_partition, beliefs, log_beliefs, status, structured),
        status=status,
        steps=search.steps,
        residual=run.residual,
        exact=False,
        flux=sweep.decode(run.flux, run.log_marginals),
        potential=lax.stop_gradient(scaled.parameters),
        tolerance=search.estimate.tolerance,
    )
