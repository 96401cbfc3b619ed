"""Limited-memory BFGS on the dual, with one evaluation in each step of the loop."""

from collections.abc import Callable
from typing import NamedTuple, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot.inference.pytrees import tree_max, tree_where
from jaxpot.inference.relaxation.dual import Dual, Point, Vector, dot, preconditioner
from jaxpot.inference.relaxation.rows import slopes
from jaxpot.inference.solvers.iteration import Iteration, iterate

MEMORY = 5
# At the end of a good step, the slope has at most this share of its first size.
WOLFE = 0.9
# A line search that takes this many trials sees only rounding error.
MOST_TRIALS = 20


class Minimisation(NamedTuple):
    """What stays fixed during a descent.

    Attributes:
        tolerances: the tolerance may rise from the first to the second, where rounding needs it.
        largest_flux: beyond this the energies are rounded away, and the dual has no minimum.
    """

    dual: Dual
    tolerances: Float[Array, "2"]
    max_steps: Int[Array, ""]
    largest_flux: Float[Array, ""]


class Descent(NamedTuple):
    """The last point that was accepted, and how many have been tried."""

    point: Point
    steps: Int[Array, ""]
    tol: Float[Array, ""]
    failed: Bool[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        return self.point.residual <= self.tol

    @property
    def unfinished(self) -> Bool[Array, ""]:
        return ~self.converged & ~self.failed


def minimise(problem: Minimisation, flux: Vector, skips: Bool[Array, ""]) -> Descent:
    """Descend from `flux`. The first step evaluates it, so that the dual is compiled once."""
    operators, zeros = problem.dual.operators, jnp.zeros_like(flux)
    duals = jnp.zeros(sum(len(block.counting.whole) for block in operators.blocks), flux.dtype)
    unknown = jnp.full((), jnp.inf, flux.dtype)
    point = Point(flux, duals, operators.zero_tables(flux.dtype), zeros, unknown)
    run = Descent(point, jnp.int32(0), problem.tolerances[0], skips)
    return iterate(_LBFGS(), problem, varying_like(problem, run), is_last=True)


class _History(NamedTuple):
    """The last moves, and the changes of the gradient, in rings. An unused row has the weight 0."""

    moves: Float[Array, "memory slot_entry"]
    changes: Float[Array, "memory slot_entry"]
    weights: Float[Array, " memory"]
    stored: Int[Array, ""]

    def add_if(self, adds: Bool[Array, ""], move: Vector, change: Vector) -> "_History":
        curvature = dot(move, change)
        adds &= curvature > jnp.finfo(move.dtype).tiny
        new = move, change, 1 / curvature
        moves, changes, weights = (
            lax.dynamic_update_index_in_dim(ring, jnp.where(adds, row, 0), self.stored % MEMORY, 0)
            for ring, row in zip(self[:3], new, strict=True)
        )
        return _History(moves, changes, weights, self.stored + adds.astype(jnp.int32))

    def row(self, age: Array | int) -> tuple[Vector, Vector, Array]:
        place = (self.stored - 1 - age) % MEMORY
        return tuple(lax.dynamic_index_in_dim(ring, place, keepdims=False) for ring in self[:3])

    def direction(self, gradient: Vector, precondition: Callable[[Vector], Vector]) -> Vector:
        """The two-loop recursion, around a multiple of the preconditioner."""

        def backward(vector: Vector, age: Array) -> tuple[Vector, Array]:
            move, change, weight = self.row(age)
            share = weight * dot(move, vector)
            return vector - share * change, share

        def forward(vector: Vector, item: tuple[Array, Array]) -> tuple[Vector, None]:
            move, change, weight = self.row(item[0])
            return vector + (item[1] - weight * dot(change, vector)) * move, None

        ages = jnp.arange(MEMORY, dtype=jnp.int32)
        vector, shares = lax.scan(backward, -gradient, ages)
        _, change, weight = self.row(0)
        stiffness = weight * dot(change, precondition(change))
        vector = precondition(vector) / jnp.where(stiffness > 0, stiffness, 1)
        return lax.scan(forward, vector, (ages, shares), reverse=True)[0]


class _Line(NamedTuple):
    """A line search. `short` and `long` bracket the step, each as a length and the slope there."""

    direction: Vector
    slope: Float[Array, ""]
    length: Float[Array, ""]
    short: Float[Array, "2"]
    long: Float[Array, "2"]
    trials: Int[Array, ""]

    @staticmethod
    def along(direction: Vector, gradient: Vector) -> "_Line":
        slope = dot(direction, gradient)
        # If rounding has spoilt the direction, the next step stays where it is, and restarts.
        direction = jnp.where(slope < 0, direction, 0)
        short, long = jnp.stack([0 * slope, slope]), jnp.full(2, jnp.inf, slope.dtype)
        return _Line(direction, slope, jnp.ones_like(slope), short, long, jnp.int32(1))

    def narrowed(self, slope: Array, is_short: Bool[Array, ""]) -> "_Line":
        """Aim at the zero of the slope, by the secant."""
        end = jnp.stack([self.length, slope])
        short, long = jnp.where(is_short, end, self.short), jnp.where(is_short, self.long, end)
        share = jnp.clip(jnp.nan_to_num(short[1] / (short[1] - long[1])), 0.1, 0.9)
        between = short[0] + share * (long[0] - short[0])
        length = jnp.where(jnp.isinf(long[0]), 8 * self.length, between)
        return self._replace(length=length, short=short, long=long, trials=self.trials + 1)


@final
class _LBFGS(Iteration[Minimisation, Descent]):
    """A step tries one point, and then either accepts it or narrows the line search."""

    def init(self, problem: Minimisation, run: Descent) -> tuple[_History, _Line]:
        zeros = run.point.gradient
        rings = jnp.zeros((MEMORY, *zeros.shape), zeros.dtype)
        history = _History(rings, rings, jnp.zeros(MEMORY, zeros.dtype), jnp.int32(0))
        return history, _Line.along(zeros, zeros)

    def step(
        self, problem: Minimisation, run: Descent, state: tuple[_History, _Line]
    ) -> tuple[Descent, tuple[_History, _Line]]:
        (history, line), dual, last = state, problem.dual, run.point
        trial = dual.at(last.flux + line.length * line.direction)
        eps, size = jnp.finfo(trial.flux.dtype).eps, tree_max([jnp.abs(trial.flux)])
        tol = jnp.clip(2 * eps * size, *problem.tolerances)

        # Near the minimum, rounding hides the fall of the dual. It is convex, so its slope decides.
        slope = dot(line.direction, trial.gradient)
        noise = 4 * eps * jnp.linalg.norm(1 + jnp.abs(last.duals))
        has_fallen = jnp.sum(trial.duals - last.duals) <= noise
        is_short = slope < WOLFE * line.slope
        is_long = ~((slope <= 0) | (has_fallen & (slope <= -WOLFE * line.slope)))
        restarts = (line.trials >= MOST_TRIALS) | ~(line.slope < 0)
        runs_away = ~is_long & (size > problem.largest_flux)
        accepts = restarts | runs_away | (trial.residual <= tol) | ~(is_short | is_long)

        history = history.add_if(accepts, trial.flux - last.flux, trial.gradient - last.gradient)
        history = history._replace(weights=jnp.where(restarts, 0, history.weights))
        point = tree_where(accepts, trial, last)
        direction = history.direction(point.gradient, _preconditioner(dual, point))
        line = tree_where(
            accepts, _Line.along(direction, point.gradient), line.narrowed(slope, is_short)
        )
        steps = run.steps + 1
        failed = (steps >= problem.max_steps) | runs_away | ~jnp.isfinite(point.residual)
        return Descent(point, steps, jnp.where(accepts, tol, run.tol), failed), (history, line)


def _preconditioner(dual: Dual, point: Point) -> Callable[[Vector], Vector]:
    """A belief below the residual is not known yet, and so neither is its slope."""
    potential = dual.potential
    least = jnp.minimum(point.residual, 0.5)
    known = (jnp.where(p > 0, jnp.maximum(p, least), 0) for p in point.beliefs)
    floor = jnp.minimum(slopes(potential, least), slopes(potential, jnp.full_like(least, 0.5)))
    gains = tuple(slopes(potential, p) for p in known)
    return preconditioner(dual.operators, dual.linked, gains, floor)
