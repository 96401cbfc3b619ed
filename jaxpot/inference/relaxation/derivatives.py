"""The implicit rule of `relax`.

On the support, ψ⁻¹(p) + βh + δφ is constant in each region, and the beliefs are consistent. So a
change v of βh + ψ⁻¹ moves them by -J(v + δx), where J is the Hessian of each region's D, and x is
any flux that keeps them consistent. Many do, since δᵀJδ is singular, but all give the same motion.
"""

from typing import NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.barriers import fusion_barrier, opaque
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._errors import require
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.inference.pytrees import tree_max, tree_sum
from jaxpot.inference.relaxation.dual import (
    Linked,
    Vector,
    boundary,
    dot,
    inconsistency,
    preconditioner,
    residual,
)
from jaxpot.inference.relaxation.rows import score_tangent, slopes
from jaxpot.inference.solvers.iteration import Iteration, iterate
from jaxpot.regions.blocks import Block
from jaxpot.regions.operators import Operators, Tables
from jaxpot.simplex.derived import is_zero, parameter_tangent
from jaxpot.simplex.potential import Potential

UNRELIABLE = (
    "the relaxed marginals have no reliable derivative here: their linear response did not"
    " converge. Raise max_steps, lower beta, or use float64; throw=False gives NaN instead"
)


class Minimum(NamedTuple):
    """Where a descent ended, and the settings that derivatives inherit."""

    operators: Operators
    linked: Linked
    beliefs: Tables
    converged: Bool[Array, ""]
    tol: Float[Array, ""]
    max_steps: Int[Array, ""]


def entropy(potential: Potential, beliefs: Tables) -> Float[Array, ""]:
    r"""$-\sum_a (F(p_a) - F(\text{one-hot}))$, without that constant if it is infinite."""
    dtype = beliefs[0].dtype if beliefs else float
    at_zero = lax.stop_gradient(potential.primal(jnp.zeros((), dtype)))
    is_finite = jnp.isfinite(at_zero)
    at_zero = jnp.where(is_finite, at_zero, 0)
    at_one = jnp.where(is_finite, potential.primal(jnp.ones((), dtype)) - at_zero, 0)

    def terms(p: Array) -> Array:
        counts = p > _rare(dtype)
        p = jnp.where(counts, p, 0.5)
        # Each entry takes its share of the constant, so that a certain belief gives exactly 0.
        return jnp.where(counts, p * at_one - (potential.primal(p) - at_zero), 0)

    return tree_sum(map(terms, beliefs))


def _rare(dtype: DTypeLike) -> float:
    """A second derivative would overflow on a rarer state, which moves nothing."""
    return float(jnp.finfo(dtype).tiny) ** 0.4


@eqx.filter_custom_jvp
def implicit_beliefs(energies: Tables, potential: Potential, at: Minimum, *, throw: bool) -> Tables:
    """The beliefs at the minimum, as a function of βh and of the potential's parameters."""
    return at.beliefs


@implicit_beliefs.def_jvp
def _implicit_jvp(primals: tuple, tangents: tuple, *, throw: bool) -> tuple[Tables, Tables]:
    (_, potential, at), (d_energies, d_potential, _) = primals, tangents
    beliefs = implicit_beliefs(*primals, throw=throw)
    gains = tuple(slopes(potential, p) for p in beliefs)

    def push(p: Array, d_energy: Array | None) -> Array:
        change = jnp.zeros_like(p) if d_energy is None else -d_energy
        return change if is_zero(d_potential) else change + score_tangent(potential, p, d_potential)

    def curvature(motion: Tables) -> Tables:
        return tuple(
            jnp.where(s > _rare(s.dtype), moved, 0) / jnp.where(s > _rare(s.dtype), s, 1)
            for s, moved in zip(gains, motion, strict=True)
        )

    def solve(_: object, change: Tables) -> Tables:
        motion, reliable = _response(at, lax.stop_gradient(gains), change)
        motion = tuple(jnp.where(reliable, part, jnp.nan) for part in motion)
        if throw:
            return require(motion, reliable | ~at.converged, RuntimeError(UNRELIABLE), throw=True)
        return motion

    # JAX cannot transpose a solve of which it knows a part, such as the zeros of a fixed table.
    change = opaque(tuple(map(push, beliefs, d_energies)))
    # The response inverts `curvature` only on consistent motions within the support. That subspace
    # is fixed, which is all that higher derivatives need.
    return beliefs, lax.custom_linear_solve(curvature, change, solve, symmetric=True)


@eqx.filter_custom_jvp
def objective(model: tuple[Tables, Potential], beliefs: Tables) -> Float[Array, ""]:
    """The entropy less the mean of βh, at the beliefs that maximise it for βh and the potential."""
    return _objective(model, beliefs)


@objective.def_jvp
def _objective_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """No first derivative goes through a maximiser, so this needs no linear solve."""
    (model, beliefs), value = primals, objective(*primals)
    if is_zero(tangents[0]):
        return value, jnp.zeros_like(value)
    return value, parameter_tangent(lambda model: _objective(model, beliefs), model, tangents[0])


def _objective(model: tuple[Tables, Potential], beliefs: Tables) -> Float[Array, ""]:
    energies, potential = model
    allowed = (jnp.where(is_forbidden(table), 0, table) for table in energies)
    return entropy(potential, beliefs) - tree_sum(map(jnp.multiply, beliefs, allowed))


class _System(NamedTuple):
    """Make a motion consistent, to within `accuracy`, by adding Jδx to it."""

    operators: Operators
    linked: Linked
    slopes: Tables
    accuracy: Float[Array, ""]
    max_steps: Int[Array, ""]

    def jacobian(self, changes: Tables) -> Tables:
        """(diag(s) - s sᵀ / Σs) v in each region."""

        def product(block: Block, s: Array, v: Array) -> Array:
            total = block.total(s, "sum")
            # An entry with most of the slope would cancel against itself, unless its change is 0.
            is_dominant = 2 * s > block.on_tables(total)
            v -= block.on_tables(block.total(jnp.where(is_dominant, v, 0), "sum"))
            mean = block.total(s * v, "sum") / jnp.where(total > 0, total, 1)
            return s * (v - block.on_tables(mean))

        return fusion_barrier(tuple(map(product, self.operators.blocks, self.slopes, changes)))


class _Response(NamedTuple):
    motion: Tables
    gaps: Vector
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    failed: Bool[Array, ""]

    @property
    def unfinished(self) -> Bool[Array, ""]:
        return ~self.converged & ~self.failed


@final
class _ConjugateGradients(Iteration[_System, _Response]):
    """The residual is that of the motion itself, so rounding cannot fake convergence."""

    def init(self, problem: _System, run: _Response) -> tuple[Vector, Array]:
        return jnp.zeros_like(run.gaps), jnp.ones_like(problem.accuracy)

    def step(
        self, problem: _System, run: _Response, state: tuple[Vector, Array]
    ) -> tuple[_Response, tuple[Vector, Array]]:
        operators, (direction, last_size), dtype = problem.operators, state, run.gaps.dtype
        # It only keeps an entry outside the support from a division by 0.
        floor = jnp.asarray(float(jnp.finfo(dtype).tiny) ** 0.8, dtype)
        descent = preconditioner(operators, problem.linked, problem.slopes, floor)(run.gaps)
        size = dot(run.gaps, descent)
        direction = descent + size / last_size * direction
        change = boundary(operators, direction)
        moved = problem.jacobian(change)
        length = dot(run.gaps, direction) / tree_sum(map(jnp.multiply, change, moved))
        motion = tuple(x + length * y for x, y in zip(run.motion, moved, strict=True))
        return _judged(problem, motion, run.steps + 1), (direction, size)


def _judged(system: _System, motion: Tables, steps: Array) -> _Response:
    gaps = inconsistency(system.operators, system.linked, motion, system.accuracy.dtype)
    error = residual(system.operators, gaps)
    failed = (steps >= system.max_steps) | ~jnp.isfinite(error)
    return _Response(motion, gaps, steps, error <= system.accuracy, failed)


@jax.jit  # `custom_linear_solve` asks for it twice, and it is traced once.
def _response(at: Minimum, slopes: Tables, change: Tables) -> tuple[Tables, Bool[Array, ""]]:
    """The motion of the beliefs under a change of the scores, and whether to trust it."""
    accuracy = jnp.maximum(at.tol, 16 * jnp.finfo(at.tol.dtype).eps)
    system = _System(at.operators, at.linked, slopes, accuracy, at.max_steps)
    # Out goes the infinite cotangent of ln 0.
    change = tuple(jnp.where(s > 0, part, 0) for s, part in zip(slopes, change, strict=True))
    motion = system.jacobian(change)
    size = tree_max(map(jnp.abs, motion))
    # A NaN that came in goes on as NaN; it is no failure of the solve.
    trivial = ~jnp.isfinite(size) | (tree_max(map(jnp.abs, change)) == 0)
    start = tuple(part / jnp.where(size > 0, size, 1) for part in motion)
    run = _judged(system, start, jnp.int32(0))
    run = run._replace(failed=run.failed | ~at.converged)
    run = iterate(_ConjugateGradients(), system, varying_like(system, run), is_last=True)
    motion = tuple(jnp.where(trivial, 0, part) * size for part in run.motion)
    return motion, trivial | (run.converged & at.converged)
