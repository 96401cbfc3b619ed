"""`diffuse`: a fixed number of sweeps, as one scan."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxpot.inference import iteration, sweep
from jaxpot.inference.faults import Fault, input_fault, is_traced, raise_fault
from jaxpot.inference.inputs import Energies, Evidence, check_setting, checked_inputs, invalid
from jaxpot.inference.readout import thermodynamics
from jaxpot.inference.scaling import scale
from jaxpot.inference.solution import Solution
from jaxpot.inference.start import WarmStart, first_flux, warm_start
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Operators, Slots
from jaxpot.regions.terms import Terms


def diffuse(
    graph: RegionGraph,
    energies: Sequence[ArrayLike],
    steps: int = 100,
    *,
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
    init: Solution | None = None,
    step_size: ArrayLike = 0.5,
    throw: bool = True,
) -> Solution:
    r"""Make `steps` sweeps $v \leftarrow v + s\, \delta\Phi(v)$, starting from $v = \beta h$.

    The result is whatever the beliefs have become: `converged` says whether they pass the test of
    `solve`, and `history` is the residual before each step. Derivatives go back through the steps,
    which keep one flux each. The arguments are those of `solve`; `throw` is only about invalid
    input and $Z = 0$.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> run = jp.diffuse(jp.RegionGraph(scopes, states), energies, steps=100)
    >>> print(f"{run.log_partition:.4f}", run.history.shape)
    7.3488 (100,)
    """
    energies, beta, evidence = checked_inputs(graph.structure, energies, beta, evidence)
    check_setting("steps", steps, whole=True)
    check_setting("step_size", step_size, positive=True)
    warm = warm_start(graph.operators, init)
    states = None if evidence is None else graph.structure.states
    numbers = graph.operators, graph.terms, states, energies, beta, evidence, warm, step_size
    traced = is_traced(numbers)
    solution, fault = _diffuse(*numbers, steps=operator.index(steps), throw=throw and traced)
    return raise_fault(solution, fault) if throw and not traced else solution


@functools.partial(jax.jit, static_argnames=("steps", "throw"))
def _diffuse(
    operators: Operators,
    terms: Terms,
    states: Array | None,
    energies: Energies,
    beta: Array,
    evidence: Array | None,
    warm: WarmStart | None,
    step_size: Array,
    steps: int,
    throw: bool,
) -> tuple[Solution, Array]:
    operators, terms = lax.optimization_barrier((operators, terms))
    dtype = beta.dtype
    step_size = jnp.asarray(step_size, dtype)
    scaled = scale(operators, terms, energies, beta, evidence)
    fault = input_fault(invalid(states, energies, beta, evidence), scaled.impossible)
    fault = raise_fault(fault, fault) if throw else fault

    def advance(flux: Slots, state: sweep.Beliefs) -> Slots:
        return sweep.advance(operators, flux, state.log_residual, step_size, scaled.largest)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(flux: Slots, _: None) -> tuple[Slots, Array]:
        state = sweep.beliefs(operators, scaled.potential, flux)
        return advance(flux, state), sweep.residual(operators, lax.stop_gradient(state))

    start = first_flux(operators, scaled, warm, jnp.zeros((), dtype))
    flux, history = lax.scan(step, start, length=steps)
    state = sweep.beliefs(operators, scaled.potential, flux)
    log_partition, beliefs = sweep.readout(state)
    residual, tol = (
        sweep.residual(operators, lax.stop_gradient(state)),
        iteration.default_tolerance(dtype),
    )
    ahead = sweep.beliefs(operators, scaled.potential, advance(flux, state))
    rising = iteration.still_rising(state.log_marginals, ahead.log_marginals, step_size, tol)
    solution = Solution(
        **thermodynamics(
            operators, terms, energies, beta, log_partition - scaled.constant, beliefs, fault
        ),
        converged=(residual <= tol) & ~rising & (fault == Fault.NONE),
        steps=jnp.int32(steps),
        residual=residual.astype(dtype),
        exact=False,
        flux=flux,
        potential=scaled.potential,
        history=history.astype(dtype),
    )
    return solution, fault
