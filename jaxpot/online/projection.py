"""From scores to probabilities, round after round, starting from the last round's normaliser."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.gpu_kernels import in_row_kernel
from jaxpot.online.arms import PerArm, PerRun, greatest, least, total
from jaxpot.online.parts import Round
from jaxpot.online.semibandit import SemiBanditHybrid
from jaxpot.simplex import Exponential, LogBarrier, Potential, Tsallis
from jaxpot.simplex.newton import RootEstimate, blend, evaluate_at_root, newton_steps
from jaxpot.simplex.shift import ShiftEquation

# From the last round's normaliser, this many Newton steps nearly always converge.
_STEPS = 4
_STEPS_IF_CLIPPED = 5


def is_smooth(potential: Potential) -> bool:
    """Whether psi is known, before tracing, to be smooth and positive."""
    if isinstance(potential, Tsallis):
        return isinstance(potential.alpha, int | float) and potential.alpha <= 1
    return isinstance(potential, Exponential | LogBarrier | SemiBanditHybrid)


def is_sparse(potential: Potential) -> Bool[ArrayLike, ""]:
    """Whether psi reaches 0."""
    if is_smooth(potential):
        return False
    if isinstance(potential, Tsallis):
        return potential.alpha > 1
    # Every psi underflows in the end. Only a sparse one does so at a point that scores crowd into.
    far, middle, near = potential.inverse(jnp.array([1e-30, 1e-20, 1e-10]))
    return jnp.isfinite(far) & (middle - far <= 0.1 * (near - middle))


def lowest_score(potential: Potential) -> Array | None:
    """Where psi reaches 0: minus infinity if it never does, or None if that is known at once."""
    if is_smooth(potential):
        return None
    sparse = is_sparse(potential)
    edge = potential.inverse(jnp.where(sparse, jnp.finfo(jnp.result_type(float)).tiny, 1.0))
    return jnp.where(sparse, edge, -jnp.inf)


def takes_newton_steps(round: Round) -> bool:
    """Whether a warm start is followed by Newton's method, and so `_fixed_steps` matters."""
    is_softmax = isinstance(round.potential, Exponential) and not _is_clipped(round)
    return is_smooth(round.potential) and round.plays < round.arms and not is_softmax


def project(round: Round, scores: PerArm, start: PerRun | None = None) -> tuple[PerArm, PerRun]:
    """The probabilities and normaliser of the scores.

    A `start` for the normaliser makes it faster. With one play, the top score must then be 0.
    """
    if round.plays == round.arms:
        return jnp.ones_like(scores), jnp.zeros_like(scores[0])
    if start is None or not is_smooth(round.potential):
        return _cold_start(round, scores)
    # Under `shard_map`, the start must differ between devices if the scores do.
    return _warm_start(round, scores, start + jnp.zeros_like(scores[0]))


def project_on_available(round: Round, scores: PerArm, where: Bool[Array, "arms *runs"]) -> PerArm:
    """The probabilities of the scores, with 0 outside `where`."""
    has_choice = where.sum(0, keepdims=True) > round.plays
    if round.plays == round.arms:
        return where.astype(scores.dtype)
    p = _cold_start(round, scores, where | ~has_choice)[0]
    return jnp.where(has_choice, p, where.astype(p.dtype))


def _cold_start(round: Round, scores: PerArm, where: Array | None = None) -> tuple[PerArm, PerRun]:
    options: dict[str, Any] = {"axis": 0, "floor": round.floor, "cap": round.cap, "where": where}
    if round.plays > 1:
        options["total"] = round.plays
    p, normalizer = round.potential._with_normalizer(scores, **options)
    return p, normalizer[0]


@eqx.filter_custom_jvp
def _warm_start(round: Round, scores: PerArm, start: PerRun) -> tuple[PerArm, PerRun]:
    if not takes_newton_steps(round):
        weights = fusion_barrier(round.potential.psi(scores))
        mass = total(weights)
        return fusion_barrier(weights * fusion_barrier(1 / mass)), -round.potential.inverse(mass)
    steps = _STEPS_IF_CLIPPED if _is_clipped(round) else _STEPS

    def solution(equation: ShiftEquation, shift: PerRun) -> tuple[PerArm, PerRun]:
        p = equation.entries(shift)[0]
        limits = equation.limits
        return fusion_barrier(p if limits is None else jnp.clip(p, *limits)), shift

    def shift_or_nan(scores: PerArm) -> PerRun:
        shift, converged = newton_steps(_equation(round, scores), start, steps)
        # A NaN is handed on from round to round, until the caller checks.
        return jnp.where(converged & ~jnp.isnan(start), shift, jnp.nan)

    def blended(equation: ShiftEquation, found: tuple, root: RootEstimate) -> tuple:
        # A large loss can move the root so far from 0 that it falls between two floats.
        light, heavy = (solution(equation, end)[0] for end in (root.lower, root.upper))
        p, shift = found
        return jnp.where(root.converged, p, blend(light, heavy, round.plays, total)), shift

    equation = _equation(round, scores)
    if round._fixed_steps:
        return solution(equation, in_row_kernel(shift_or_nan, scores))
    return evaluate_at_root(equation, start, steps, solution, blended if round.plays > 1 else None)


def _is_clipped(round: Round) -> bool:
    stays_below_one = isinstance(round.potential, SemiBanditHybrid)
    return round.floor is not None or not (round.cap is None or stays_below_one)


def _equation(round: Round, scores: PerArm) -> ShiftEquation:
    potential, plays, clipped = round.potential, round.plays, _is_clipped(round)
    eps = float(jnp.finfo(scores.dtype).eps)
    rounding = 8 * eps * plays

    def tolerance(slope: PerRun) -> ArrayLike:
        if clipped:
            return rounding
        # The last step squares the error. Where the mass is nearly flat, that step is long.
        return eps**0.5 if plays == 1 else jnp.maximum(eps**0.5 * jnp.minimum(slope, 1), rounding)

    uniform = potential.inverse(jnp.asarray(plays / round.arms, scores.dtype))
    if plays == 1:
        lower, upper = uniform, potential.inverse(jnp.ones((), scores.dtype))
    else:
        lower, upper = uniform - greatest(scores), uniform - least(scores)
        lower, upper = lower - rounding * abs(lower), upper + rounding * abs(upper)
    limits: Any = (0.0 if round.floor is None else round.floor, round.cap or jnp.inf)
    limits = limits if clipped else None
    return ShiftEquation(
        potential,
        scores,
        0.0,
        plays,
        lower,
        upper,
        total,
        limits=limits,
        tolerance=tolerance,
        well_behaved=True,
        may_saturate=plays > 1,
    )


@_warm_start.def_jvp
def _warm_start_jvp(primals: tuple, tangents: tuple) -> tuple:
    return eqx.filter_jvp(lambda round, scores, _: _cold_start(round, scores), primals, tangents)
