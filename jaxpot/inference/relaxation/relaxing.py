"""`relax`: structured marginals for any potential."""

from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._backend.barriers import opaque
from jaxpot._errors import is_traced, require_all
from jaxpot.checks import check_type, count
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.inference.across_devices import graph_inputs
from jaxpot.inference.derivatives.implicit import differentiable_if
from jaxpot.inference.inputs import Evidence, GivenEnergies, Inputs, check_setting
from jaxpot.inference.joint_states import on_variables
from jaxpot.inference.offsets import centres_host_energies
from jaxpot.inference.padding import Mask, unmasked, without_padding
from jaxpot.inference.readout import thermodynamics
from jaxpot.inference.relaxation.derivatives import Minimum, entropy, implicit_beliefs, objective
from jaxpot.inference.relaxation.detaching import detach_padding
from jaxpot.inference.relaxation.dual import (
    Dual,
    Linked,
    Point,
    as_slots,
    as_vector,
    dot,
    only_linked,
    proves_impossible,
)
from jaxpot.inference.relaxation.lbfgs import Descent, Minimisation, minimise
from jaxpot.inference.relaxation.rows import prepared
from jaxpot.inference.scaling import ScaledEnergies, scale
from jaxpot.inference.search.starts import WarmStart, warm_flux, warm_start
from jaxpot.inference.solution import Solution
from jaxpot.inference.solvers.convergence import ERROR_PER_TOLERANCE, default_tolerance
from jaxpot.inference.status import (
    INPUT_FAILURES,
    ConvergenceError,
    Status,
    error_of,
    first_failure,
    iteration_status,
)
from jaxpot.inference.structured_groups import expands_structured
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.operators import Operators
from jaxpot.simplex.potential import Potential

T = TypeVar("T")

# A log-marginal is known if the overlapping beliefs agree on that state to this share.
LOG_ACCURACY = 0.05

_FAILURES = {
    Status.OUT_OF_STEPS: (
        "relax did not converge within max_steps. Raise max_steps or tol, or use float64, which a"
        " very large beta or an alpha above 2 may need; throw=False returns the last beliefs, with"
        " converged=False"
    ),
    Status.DIVERGED: (
        "relax did not converge: the potential gave NaN. Its parameters must be valid, and its psi"
        " must rise from 0 far enough for a table to add up to 1"
    ),
}


def relax(
    graph: RegionGraph,
    energies: GivenEnergies,
    potential: Potential,
    *,
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
    where: Mask = None,
    init: Solution | None = None,
    tol: ArrayLike | None = None,
    max_steps: ArrayLike = 5000,
    throw: bool = True,
) -> Solution:
    r"""Compute sparse marginals for a whole model, as sparsemax does for one variable.

    Among beliefs $p$ that agree wherever regions overlap, it maximises
    $-\beta \langle h, p \rangle - \sum_a (F(p_a) - F(\text{one-hot}))$, where $h$ is the energies
    and $F$ is the potential's regulariser. Every region $a$ counts once, whatever the graph's
    counting numbers, so the problem is convex. With a sparse potential, unlikely states get
    exactly 0. The result is not an estimate of the model's probabilities; for those, use `solve`.

    `log_partition` is the maximum, and `entropy` is its second term. The constant
    $F(\text{one-hot})$ is left out if it is infinite. Otherwise `log_partition` $+ \beta h(y)$ is
    the Fenchel-Young loss of a labelling $y$, which is never negative.

    The result is differentiable in `energies`, `beta` and the potential's parameters. The gradient
    of `log_partition` is $-\beta$ times `factor_marginals`, and needs no linear solve.

    Args:
        graph: the model's structure and regions, built without `mesh`.
        energies: as for `jp.solve`. Structured factors are expanded to their tables.
        potential: one potential for all the regions, such as `jp.Tsallis(1.5)`.
        beta: the inverse temperature. As it grows, the marginals tend to the linear-programming
            relaxation of the most probable state.
        evidence: a mapping from variable to state, or an int array with -1 for unobserved.
        where: a mask of the variables that is false on padding. The result is that of the model
            without those variables and the factors that read them. It needs a factor graph.
        init: an earlier solution on the same graph, to start from.
        tol: the largest disagreement between beliefs to accept. By default it is 1e-5 in float32
            and 1e-8 in float64, or the rounding error of very large energies. It is absolute, so
            if the potential gives no zeros, `log_marginals` is NaN for a state too rare to resolve.
        max_steps: the most evaluations of the dual objective, which `steps` counts. It also limits
            the linear solve of a derivative.
        throw: whether a failure raises. If false, `status` says what went wrong, and the
            derivatives of a failed call are NaN unless you mask its result out.

    >>> scopes, states, energies = jp.ising(jp.lattice((3,)), 1.0, np.array([2.0, 0.0, -1.0]))
    >>> found = jp.relax(jp.RegionGraph(scopes, states), energies, jp.Tsallis(2.0))
    >>> print(np.round(found.marginals[:, 0].tolist(), 3))
    [1.    0.565 0.391]
    """
    checked_structure(graph)
    if graph.mesh is not None:
        raise ValueError("relax runs on one device; use a graph that was built without mesh=")
    options = init, tol, max_steps, throw
    if where is None:
        return _check_and_relax(graph, energies, potential, beta, evidence, None, *options)
    if graph.poset.closed:
        raise ValueError(
            "relax takes where= only on a factor graph, since a cluster may be partly padding;"
            " build the graph without clusters="
        )
    energies, evidence = without_padding(graph, energies, where, evidence)
    where = jnp.asarray(where)
    return unmasked(_check_and_relax(graph, energies, potential, beta, evidence, where, *options))


@expands_structured
@centres_host_energies
def _check_and_relax(
    graph: RegionGraph,
    energies: GivenEnergies,
    potential: Potential,
    beta: ArrayLike,
    evidence: Evidence,
    where: Bool[Array, " variable"] | None,
    init: Solution | None,
    tol: ArrayLike | None,
    max_steps: ArrayLike,
    throw: bool,
) -> Solution:
    inputs = graph_inputs(graph, energies, beta, evidence)
    dtype = inputs.beta.dtype
    _check_potential(potential, dtype)
    if tol is None:
        tolerances = default_tolerance(dtype), ERROR_PER_TOLERANCE * default_tolerance(dtype)
    else:
        check_setting("tol", tol)
        tolerances = tol, tol
    max_steps = max_steps if is_traced(max_steps) else count(max_steps, "max_steps")
    # As arrays, so that other values compile nothing.
    settings = jnp.asarray(tolerances, dtype), jnp.asarray(max_steps, jnp.int32)
    # Inside the caller's `jit`, even an operation on constants is traced.
    traced = is_traced((inputs, potential, init, settings, opaque(settings[1])))
    warm = warm_start(graph.operators, init)
    found = _relax(inputs, potential, where, warm, *settings, throw=throw and traced)
    return _require_success(found, found.status) if throw and not traced else found


def _check_potential(potential: Potential, dtype: DTypeLike) -> None:
    check_type(potential, Potential, "a potential, such as jp.Tsallis(1.5)")
    require_all(None, [each for each in potential._requirements(dtype) if not is_traced(each[0])])


def _require_success(value: T, status: Int[Array, ""]) -> T:
    errors = {each: error_of(each) for each in INPUT_FAILURES}
    errors |= {each: ConvergenceError(message) for each, message in _FAILURES.items()}
    code = status if is_traced(status) else int(status)
    return require_all(value, [(code != each, errors[each]) for each in errors], throw=True)


@eqx.filter_jit
def _relax(
    inputs: Inputs,
    potential: Potential,
    where: Bool[Array, " variable"] | None,
    warm: WarmStart | None,
    tolerances: Float[Array, "2"],
    max_steps: Int[Array, ""],
    throw: bool,
) -> Solution:
    # Keeps XLA from folding the index tables of a graph that the caller closed over.
    inputs = Inputs(*opaque((inputs.operators, inputs.terms)), *inputs[2:])
    operators, dtype = inputs.operators, inputs.beta.dtype
    if shape := jax.eval_shape(lambda: potential.inverse(jnp.ones((), dtype))).shape:
        raise ValueError(
            f"relax takes one potential for all the regions, but this one has the shape {shape};"
            " use jax.vmap for several"
        )
    potential, scaled, linked = prepared(potential, dtype), scale(*inputs), None
    if where is not None:
        tables, linked = detach_padding(inputs, scaled.potential, where)
        scaled = scaled._replace(potential=tables)
    run, status = _descend(operators, linked, scaled, potential, warm, tolerances, max_steps)
    # Every value and every derivative reads `status`, so none can be had without this check.
    status = _require_success(status, status) if throw else status
    point, converged = run.point, status == Status.CONVERGED
    at = Minimum(operators, linked, point.beliefs, converged, run.tol, max_steps)
    beliefs = implicit_beliefs(scaled.potential, potential, at, throw=throw)
    # With the second term it is the dual, which is an upper bound at any flux.
    value = objective((scaled.potential, potential), beliefs) + dot(point.flux, point.gradient)
    log_partition = differentiable_if(value - scaled.constant, converged)
    logs = tuple(jnp.where(p > 0, jnp.log(jnp.where(p > 0, p, 1)), -jnp.inf) for p in beliefs)
    fields = thermodynamics(inputs, log_partition, beliefs, logs, status)
    is_defined = (status != Status.IMPOSSIBLE) & (status != Status.INVALID)
    fields["entropy"] = jnp.where(is_defined, entropy(potential, beliefs), fields["entropy"])
    unresolved = _unresolved(inputs, scaled, potential, point, fields["marginals"]) & converged
    logs = differentiable_if(fields["log_marginals"], ~unresolved)
    fields["log_marginals"] = logs + jnp.where(unresolved, jnp.nan, 0).astype(dtype)
    return Solution(
        **fields,
        status=status,
        steps=run.steps,
        residual=point.residual,
        exact=False,
        flux=as_slots(operators, point.flux),
        potential=lax.stop_gradient(scaled.potential),
        tolerance=run.tol,
    )


def _unresolved(
    inputs: Inputs, scaled: ScaledEnergies, potential: Potential, point: Point, marginals: Array
) -> Bool[Array, "variable state"]:
    """The rare states whose logarithms are not known, since the tolerance is on probabilities.

    Under a sparse potential such a state is as good as 0, and is left as it is.
    """
    operators, zeros = inputs.operators, inputs.operators.zero_tables(marginals.dtype)
    potential, marginals, tables = lax.stop_gradient((potential, marginals, scaled.potential))
    gaps = as_slots(operators, jnp.abs(point.gradient))
    gaps = on_variables(inputs, operators.add_inflow(zeros, gaps)).T
    is_allowed = on_variables(inputs, [(~is_forbidden(x)).astype(x.dtype) for x in tables]).T > 0
    is_dense = potential.probabilities(jnp.array([0, -40], marginals.dtype))[1] > 0
    return is_dense & is_allowed & (gaps >= LOG_ACCURACY * marginals)


def _descend(
    operators: Operators,
    linked: Linked,
    scaled: ScaledEnergies,
    potential: Potential,
    warm: WarmStart | None,
    tolerances: Float[Array, "2"],
    max_steps: Int[Array, ""],
) -> tuple[Descent, Int[Array, ""]]:
    """Minimise the dual, with no derivative, and say how that ended."""
    dtype = tolerances.dtype
    start = operators.zero_slots(dtype) if warm is None else warm_flux(scaled, warm)[0]
    largest_flux = (1 + scaled.largest) / jnp.finfo(dtype).eps
    dual = Dual(operators, scaled.potential, potential, linked)
    problem = lax.stop_gradient(Minimisation(dual, tolerances, max_steps, largest_flux))
    start = only_linked(linked, as_vector(start, dtype))
    run = minimise(problem, start, skips=scaled.status != Status.CONVERGED)
    status = iteration_status(run.converged, run.point.residual)
    is_impossible = ~run.converged & proves_impossible(problem.dual, run.point.flux)
    return run, first_failure(scaled.status, jnp.where(is_impossible, Status.IMPOSSIBLE, status))
