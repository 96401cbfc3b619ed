"""`diffuse`: a fixed number of sweeps, as one scan."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import is_traced
from jaxpot.checks import count
from jaxpot.inference import fluxes
from jaxpot.inference.across_devices import across_devices, graph_inputs
from jaxpot.inference.fixed_sweeps import Run, by_rule, sweeps
from jaxpot.inference.homology import connecting_flux, potential
from jaxpot.inference.inputs import Evidence, GivenEnergies, Inputs, check_setting
from jaxpot.inference.offsets import centres_host_energies
from jaxpot.inference.readout import structured_statistics, thermodynamics
from jaxpot.inference.scaling import ScaledEnergies, scale
from jaxpot.inference.search.starts import WarmStart, warm_flux, warm_start
from jaxpot.inference.solution import Solution
from jaxpot.inference.solvers.convergence import (
    FADING_SWEEPS,
    SWEEPS_PER_CHECK,
    Iterate,
    Problem,
    default_tolerance,
    sweep_and_check,
)
from jaxpot.inference.status import (
    INPUT_FAILURES,
    Status,
    first_failure,
    iteration_status,
    require_success,
)
from jaxpot.inference.structured_groups import takes_structured
from jaxpot.inference.sweeps.fastest import factor_weights, fastest_sweep
from jaxpot.inference.sweeps.sweep import Beliefs, Sweep
from jaxpot.inference.sweeps.tables import TableSweep
from jaxpot.regions.fields import Field, as_slots
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Slots


@takes_structured
@centres_host_energies
def diffuse(
    graph: RegionGraph,
    energies: GivenEnergies,
    steps: int = 100,
    *,
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
    init: Solution | Field | None = None,
    flux: fluxes.FluxChoice = "bethe-kikuchi",
    step_size: ArrayLike = 0.5,
    throw: bool = True,
) -> Solution:
    r"""Run belief propagation for a fixed number of sweeps, in one `lax.scan`.

    A sweep updates every message once. Unlike `solve`, this does not raise if the beliefs have not
    converged: read `converged` in the result, and `history` for the residual before each sweep.
    Derivatives backpropagate through the sweeps, and store the messages of each.

    In the terms of `jp.equilibria`, the regions' energy tables $v$ start at $\beta h$. A sweep sets
    $v \leftarrow v + s\, \delta\Phi(v)$, where $s$ is the step size, the flux $\Phi$ is the energy
    that each region sends to the regions inside it, and $\delta$ gives each region's net gain.

    Args:
        graph: the model's structure and regions.
        energies: as for `solve`.
        steps: the number of sweeps.
        beta: the inverse temperature.
        evidence: as for `solve`.
        init: where to start: an earlier solution; a flux $\varphi$, as a `Field` of degree 1, to
            start from $\beta h + \delta\varphi$; or a `Field` of degree 0 that has this form.
        flux: the update rule: `"bethe-kikuchi"`, `"gbp"`, or a function from the graph and $v$ to
            a `Field` of degree 1. The function sees $v$ up to a constant per region, with a huge
            finite number on forbidden entries. If it is a pytree, its arrays are traced.
        step_size: how far a message moves towards its new value, which is 1 - damping.
        throw: whether invalid input and $Z = 0$ raise. Under `jit` they give NaN instead.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> run = jp.diffuse(jp.RegionGraph(scopes, states), energies, steps=100)
    >>> print(f"{run.log_partition:.4f}", run.history.shape)
    7.3488 (100,)
    """
    inputs = graph_inputs(graph, energies, beta, evidence)
    steps = count(steps, "steps", least=0)
    check_setting("step_size", step_size, positive=True)
    fluxes.check_choice(flux)
    if isinstance(init, Field):
        if init.degree == 0:
            init = connecting_flux(graph, potential(graph, inputs.energies, inputs.beta), init)
        warm, start = None, as_slots(graph, init)
    else:
        warm, start = warm_start(graph.operators, init), None
    # The named fluxes do without the graph's layout, so graphs of one shape share their code.
    rule_arrays, rule = (
        (None, flux) if isinstance(flux, str) else eqx.partition((graph, flux), eqx.is_array)
    )
    options = {"rule": rule, "steps": steps, "throw": throw}
    found = _diffuse(inputs, warm, start, step_size, rule_arrays, **options)
    if throw and not is_traced(found.status):
        return require_success(found, found.status, only=INPUT_FAILURES)
    return found


@functools.partial(across_devices, jit=True, static_argnames=("rule", "steps", "throw"))
def _diffuse(
    inputs: Inputs,
    warm: WarmStart | None,
    start: Slots | None,
    step_size: Array,
    rule_arrays: Any,
    rule: Any,
    steps: int,
    throw: bool,
) -> Solution:
    operators, dtype = inputs.operators, inputs.beta.dtype
    step_size, scaled = jnp.asarray(step_size, dtype), scale(*inputs)
    # A user's own flux reads the messages as tables.
    plain = (
        fastest_sweep(operators, scaled.structured)
        if isinstance(rule, str)
        else TableSweep(operators)
    )
    sweep = (
        fastest_sweep(operators, scaled.structured, factor_weights(operators, scaled))
        if isinstance(rule, str)
        else plain
    )

    def residual(beliefs: Beliefs) -> Array:
        return sweep.residual(
            *lax.stop_gradient((beliefs.log_below, beliefs.log_marginals))
        ).astype(dtype)

    def own_rule(run: Run, *logs: Slots) -> Slots:
        graph, function = eqx.combine(rule_arrays, rule)
        return by_rule(lambda *_: fluxes.evaluate(graph, function, run.potential, run.flux))(
            run, *logs
        )

    if warm is not None:
        start = warm_flux(scaled, warm)[0]
    flux = sweep.encode(tuple(part.astype(dtype) for part in start or operators.zero_slots(dtype)))
    move = by_rule(fluxes.RULES[rule]) if isinstance(rule, str) else own_rule
    flux, history = sweeps(
        Run(sweep, scaled.potential, flux, step_size, scaled.largest), move, steps
    )
    beliefs = sweep.beliefs(scaled.potential, flux)
    end = lax.stop_gradient((plain, scaled, flux, beliefs, residual(beliefs), step_size))
    status = first_failure(scaled.status, _final_status(*end))
    # With `throw`, a failure is not masked here, so that its NaN reaches the derivatives too.
    masked = jnp.full_like(status, Status.CONVERGED) if throw else scaled.status
    found = Solution(
        **thermodynamics(
            inputs,
            beliefs.log_partition - scaled.constant,
            beliefs.tables,
            beliefs.log_tables,
            masked,
            structured_statistics(inputs, scaled.potential, flux),
        ),
        status=status,
        steps=jnp.int32(steps),
        residual=residual(beliefs),
        exact=False,
        flux=sweep.decode(flux, beliefs.log_marginals),
        potential=scaled.parameters,
        history=history,
    )
    return (
        require_success(found, scaled.status, only=INPUT_FAILURES, throw=False) if throw else found
    )


def _final_status(
    sweep: Sweep,
    scaled: ScaledEnergies,
    flux: Slots,
    beliefs: Beliefs,
    residual: Array,
    step_size: Array,
) -> Array:
    """The test of `solve`, on a few more of its sweeps. Another flux might stand still too soon."""
    tol = jnp.full_like(residual, default_tolerance(residual.dtype))
    may_fade = scaled.has_zeros | (not sweep.operators.two_level)
    limits = jnp.int32(FADING_SWEEPS + SWEEPS_PER_CHECK), jnp.stack([tol, tol])
    problem = Problem(
        sweep,
        scaled.potential,
        scaled.largest,
        (),
        step_size,
        *limits,
        jnp.zeros_like(tol),
        may_fade,
    )
    run = Iterate.at(flux, step_size, tol, failed=jnp.array(False))._replace(
        log_below=beliefs.log_below,
        log_marginals=beliefs.log_marginals,
        is_swept=jnp.array(True),
        residual=residual,
        steps=jnp.int32(FADING_SWEEPS),
    )
    converged = cond_on_any(
        run.below_tolerance,
        lambda: run.below_tolerance & sweep_and_check(problem, run).converged,
        lambda: run.below_tolerance,
    )
    return iteration_status(converged, residual)
