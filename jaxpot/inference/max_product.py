"""Max-product: the sweep with maxima in place of sums."""

from collections.abc import Sequence
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpot.factors.forbidden import is_forbidden
from jaxpot.inference.across_devices import graph_inputs
from jaxpot.inference.inputs import Evidence, Inputs
from jaxpot.inference.pytrees import tree_sum, tree_where
from jaxpot.inference.scaling import scale
from jaxpot.inference.solvers.convergence import (
    Iterate,
    Problem,
    default_tolerance,
    sweep_and_check,
)
from jaxpot.inference.solvers.damped import SAFE_STEP
from jaxpot.inference.solvers.iteration import Solver, iterate
from jaxpot.inference.status import require_success
from jaxpot.inference.sweeps.fastest import table_sweep
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Slots, join

MAX_SWEEPS = 300


def max_beliefs(
    graph: RegionGraph,
    energies: Sequence[ArrayLike],
    beta: ArrayLike = 1.0,
    evidence: Evidence = None,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The regions as groups of scopes, and for each its log max-beliefs, at most 0.

    On loops max-product may not settle. These are then the beliefs of the check at which the
    regions came closest to agreeing: a guide for a search, and no estimate of anything.
    """
    groups = list(graph.layout.by_shape())
    joined = np.asarray(
        require_success(*_max_product(graph_inputs(graph, energies, beta, evidence)))
    )
    return [scopes for scopes, _ in groups], [joined[places] for _, places in groups]


class _Closest(NamedTuple):
    flux: Slots
    disagreement: Float[Array, ""]


@final
class _KeepClosest(Solver):
    """Plain sweeps, which end on the flux whose beliefs came closest to agreeing."""

    def init(self, problem: Problem, run: Iterate) -> _Closest:
        return _Closest(run.flux, run.residual)

    def step(self, problem: Problem, run: Iterate, state: _Closest) -> tuple[Iterate, _Closest]:
        run = sweep_and_check(problem, run)
        disagreement = tree_sum(jnp.minimum(jnp.abs(part), 1) for part in run.log_residual)
        now = _Closest(run.flux, disagreement.astype(run.tol.dtype))
        state = tree_where(now.disagreement <= state.disagreement, now, state)
        run = run._replace(converged=now.disagreement <= run.tol)
        return run.jump_if(run.failed, state.flux), state


@jax.jit
def _max_product(inputs: Inputs) -> tuple[Array, Array]:
    scaled, dtype = scale(*inputs), inputs.beta.dtype
    sweep, zeros = table_sweep(inputs.operators, (), "max"), inputs.operators.zero_slots(dtype)
    step_size, tolerances = (
        jnp.asarray(SAFE_STEP, dtype),
        jnp.full(2, default_tolerance(dtype), dtype),
    )
    problem = Problem(
        sweep,
        scaled.potential,
        scaled.largest,
        zeros,
        step_size,
        jnp.int32(MAX_SWEEPS),
        tolerances,
        jnp.zeros_like(step_size),
        scaled.has_zeros,
    )
    run = Iterate.at(zeros, step_size, tolerances[0], failed=jnp.array(False))
    flux = iterate(_KeepClosest(), problem, run, is_last=True).flux
    joined = join(sweep.beliefs(scaled.potential, flux).log_tables)
    return jnp.where(is_forbidden(-joined), -jnp.inf, joined), scaled.status
