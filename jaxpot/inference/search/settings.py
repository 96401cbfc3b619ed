"""From the options of `solve` to its problem, its plan and its first run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Int

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._errors import is_traced
from jaxpot.checks import count
from jaxpot.inference.inputs import Inputs, check_setting, checked_state
from jaxpot.inference.joint_states import penalties
from jaxpot.inference.scaling import ScaledEnergies, scale
from jaxpot.inference.search import starts as starting
from jaxpot.inference.search.components import Components, components_of
from jaxpot.inference.search.forwarding import jit_without_copies
from jaxpot.inference.search.starts import Order, WarmStart
from jaxpot.inference.search.state import Search, SearchPlan, least_tolerance
from jaxpot.inference.solution import Solution
from jaxpot.inference.solvers.convergence import (
    ERROR_PER_TOLERANCE,
    Iterate,
    Problem,
    accuracy_of,
    default_tolerance,
)
from jaxpot.inference.solvers.convex import CONVEX_STEP
from jaxpot.inference.solvers.damped import LARGE_STEP, SAFE_STEP
from jaxpot.inference.status import Status
from jaxpot.inference.sweeps.fastest import factor_weights, fastest_sweep
from jaxpot.regions.factor_index import FactorIndex
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Slots

MOST_STARTS = 2**16
# On a convex free energy, sweeps are slower but sure to arrive.
MAX_STEPS, CONVEX_MAX_STEPS = 2000, 50_000
# Sweeps in which a damped message reaches its value, to rounding.
SETTLING = 40

_scale = jax.jit(scale)


class LoopSettings(NamedTuple):
    """What matters only if the regions are no tree.

    Attributes:
        starts: 0 for as many as the model needs.
        factors: `None` if there is just one start, and so no state to search for.
        has_one_equilibrium: whether the free energy is convex, or has too few loops for another.
        degree: the most messages that reach a region.
    """

    starts: int
    factors: FactorIndex | None
    components: Components | None
    first_state: Int[ArrayLike, " variable"] | None
    known_state: Int[ArrayLike, " variable"] | None
    perturb: ArrayLike
    has_one_equilibrium: bool
    degree: int


class Settings(NamedTuple):
    """The options, checked. Any number may be traced.

    Attributes:
        step_sizes: the first one, and the safe one.
        tree_steps: on a tree, the whole steps after which it is exact; otherwise 0.
    """

    warm: WarmStart | None
    tolerances: tuple[ArrayLike, ArrayLike]
    max_steps: ArrayLike
    step_sizes: tuple[ArrayLike, ArrayLike]
    tree_steps: int
    loops: LoopSettings | None


def checked_settings(
    graph: RegionGraph,
    dtype: DTypeLike,
    init: Solution | ArrayLike | None,
    starts: int | None,
    known_state: ArrayLike | None,
    tol: ArrayLike | None,
    max_steps: ArrayLike | None,
    step_size: ArrayLike | None,
    perturb: ArrayLike,
    until_at_rest: bool = False,
) -> Settings:
    """A solver that runs `until_at_rest` judges its own error, and needs no search."""
    poset, two_level = graph.poset, graph.operators.two_level
    if isinstance(init, Solution | None):
        warm, first_state = starting.warm_start(graph.operators, init), None
    else:
        warm, first_state = (
            None,
            checked_state(graph.structure, init, "init must be a solution, or"),
        )
    if known_state is not None:
        known_state = checked_state(graph.structure, known_state, "known_state must be")
    starts = 0 if starts is None else count(starts, "starts", MOST_STARTS)
    if max_steps is None:
        max_steps = CONVEX_MAX_STEPS if poset.is_convex and not poset.is_forest else MAX_STEPS
    max_steps = max_steps if is_traced(max_steps) else count(max_steps, "max_steps", least=0)
    if step_size is None:
        step_sizes = (1.0, 1.0) if poset.is_forest and two_level else (LARGE_STEP, SAFE_STEP)
    else:
        check_setting("step_size", step_size, positive=True)
        step_sizes = step_size, step_size
    if tol is None:
        tolerances = default_tolerance(dtype), ERROR_PER_TOLERANCE * default_tolerance(dtype)
    else:
        check_setting("tol", tol)
        tolerances = tol, tol
    check_setting("perturb", perturb)
    if poset.is_forest:
        return Settings(warm, tolerances, max_steps, step_sizes, poset.diameter_bound, None)
    if until_at_rest:
        step = CONVEX_STEP if step_size is None else step_size
        return Settings(warm, tolerances, max_steps, (step, step), 0, None)
    has_one_equilibrium = poset.is_convex or (
        two_level and not poset.reweighted and poset.most_loops <= 1
    )
    if not starts and (has_one_equilibrium or (not is_traced(perturb) and not np.any(perturb))):
        starts = 1
    has_couplings = graph.factor_index.couplings or graph.terms.structured
    loops = LoopSettings(
        starts,
        graph.factor_index if starts != 1 and has_couplings else None,
        components_of(graph) if starts != 1 else None,
        first_state,
        first_state if known_state is None else known_state,
        perturb,
        has_one_equilibrium,
        degree=poset.largest_degree,
    )
    return Settings(warm, tolerances, max_steps, step_sizes, 0, loops)


def prepare(
    inputs: Inputs, settings: Settings
) -> tuple[ScaledEnergies, Problem, SearchPlan | None, Search]:
    scaled = frozen = _scale(*inputs)
    if is_traced((inputs, settings)):
        inputs, settings, frozen = lax.stop_gradient((inputs, settings, scaled))
    order = None
    if (loops := settings.loops) is not None:
        known = None if loops.known_state is None else _padded(loops.known_state, inputs)
        if loops.factors is None:
            order = starting.assume_order(inputs, frozen, known)
        else:
            order = starting.find_order(inputs, loops.factors, frozen, known)
    return scaled._replace(factor_tables=[]), *_begin(inputs, settings, frozen, order)


@jit_without_copies
def _begin(
    inputs: Inputs, settings: Settings, frozen: ScaledEnergies, order: Order | None
) -> tuple[Problem, SearchPlan | None, Search]:
    operators, dtype = inputs.operators, inputs.beta.dtype
    first_step, safe_step = (jnp.asarray(step, dtype) for step in settings.step_sizes)
    tolerances = jnp.array(settings.tolerances, dtype)
    sweep = fastest_sweep(operators, frozen.structured, factor_weights(operators, frozen))
    start, change = _given_start(inputs, settings, frozen)

    plan, tol = None, _first_tolerance(tolerances[0], settings.warm)
    if settings.loops is not None and order is not None:
        plan = _plan(settings.loops, order, tolerances[0], change)
        # The old equilibrium may have become a saddle. A push in proportion to the change leaves
        # it, and dies away together with the change if it has not.
        size = jnp.minimum(plan.perturb, change / 10)
        size = jnp.where(settings.loops.has_one_equilibrium, 0, size)
        parts = zip(start, starting.noise(operators, dtype), order.penalties, strict=True)
        start = tuple(
            flux + size * (noise + starting.LEANING * penalty) for flux, noise, penalty in parts
        )
        plan = plan._replace(order=order._replace(penalties=sweep.encode(order.penalties)))

    tree_steps = jnp.asarray(settings.tree_steps, dtype)
    damped_steps = jnp.where(
        tree_steps > 0, (2 * tree_steps + SETTLING) / jnp.minimum(safe_step, 1), 0
    )
    problem = Problem(
        sweep,
        frozen.potential,
        frozen.largest,
        start,
        safe_step,
        jnp.int32(settings.max_steps),
        tolerances,
        exact_steps=jnp.where(safe_step == 1, tree_steps, damped_steps),
        may_fade=frozen.has_zeros | (not operators.two_level),
    )
    run = Iterate.at(sweep.encode(start), first_step, tol, failed=frozen.status != Status.CONVERGED)
    return varying_like(inputs.beta, (problem, plan, Search.begin(problem, plan, run)))


def _first_tolerance(tol: Array, warm: WarmStart | None) -> Array:
    """A short run shows no rate, so a warm one takes the tolerance that the last one needed."""
    if warm is None or warm.tolerance is None:
        return tol
    inherited = jnp.maximum(warm.tolerance.astype(tol.dtype), least_tolerance(tol))
    return jnp.where(tol <= default_tolerance(tol.dtype), jnp.fmin(tol, inherited), tol)


def _given_start(inputs: Inputs, settings: Settings, scaled: ScaledEnergies) -> tuple[Slots, Array]:
    """The flux that `init` asks for, and how far its energies are from these."""
    unrelated = jnp.full_like(scaled.largest, jnp.inf)
    if settings.warm is not None:
        return starting.warm_flux(scaled, settings.warm)
    if settings.loops is None or settings.loops.first_state is None:
        return inputs.operators.zero_slots(inputs.beta.dtype), unrelated
    differences = penalties(inputs, _padded(settings.loops.first_state, inputs))
    return tuple(starting.ordering_strength(scaled) * part for part in differences), unrelated


def _plan(loops: LoopSettings, order: Order, tol: Array, change: Array) -> SearchPlan:
    has_init = jnp.isfinite(change) | (loops.first_state is not None)
    asked, perturb = jnp.int32(loops.starts), jnp.asarray(loops.perturb, tol.dtype)
    is_enough = order.is_weak | (perturb == 0)
    usual = jnp.where(is_enough, 1, jnp.where(has_init, 3, 2))
    accuracy = accuracy_of(tol)
    return SearchPlan(
        order,
        loops.components,
        starts=jnp.where(asked > 0, asked, usual),
        asked_starts=asked,
        has_init=has_init,
        change=change,
        perturb=perturb,
        accuracy=accuracy,
        may_push=(perturb > 0) & (accuracy < 0.02),
        degree=jnp.asarray(loops.degree, tol.dtype),
    )


def _padded(state: Any, inputs: Inputs) -> Array:
    """Pad a state to the number of variables that the devices of a mesh hold."""
    return jnp.pad(state, (0, inputs.terms.shapes[-1][-1] - len(state)))
