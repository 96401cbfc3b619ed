"""The one root finder of the potentials and the learners: Newton's method on a batch of equations.

`find_root` takes a fixed number of steps and checks them once. In the rare case that some equation
is still unsolved, a search that keeps a bracket of the root finishes the work. A CPU, for which a
loop is cheap, stops early instead. Nothing here has a derivative: callers differentiate the
equation.
"""

import abc
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar, final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._backend.barriers import opaque
from jaxpot._backend.shard_map_compat import while_loop
from jaxpot._backend.tuning import by_platform
from jaxpot._backend.unrolling import cond_on_any, repair_if, unrolled

Batch = Float[Array, "*batch"]
Flags = Bool[Array, "*batch"]
T = TypeVar("T")

# After this many steps of the search, every other step halves the number of floats in the bracket.
_NEWTON_ONLY_STEPS = 24
# Only the last unrolled steps test for convergence, since the tests are slow to compile.
_CHECKED_STEPS = 4


class NewtonStep(NamedTuple):
    """What one evaluation of an equation at `x` shows."""

    below_root: Flags
    # Whether `next_iterate` is accurate enough to be returned with no further evaluation.
    converged: Flags
    next_iterate: Batch


class AbstractEquation(eqx.Module):
    """A batch of independent equations in one unknown, each with one root.

    The solver sees one number for each equation, and not how a row is laid out or summed.
    """

    @abc.abstractmethod
    def bracket(self) -> tuple[ArrayLike, ArrayLike]:
        """Return a lower and an upper limit on the root. Either may be infinite."""

    @abc.abstractmethod
    def step(self, x: Batch) -> NewtonStep:
        """Evaluate the equations at `x`."""

    def precomputed(self) -> Self:
        """Return these equations with the work that is the same at every `x` done, for a loop."""
        return self


E = TypeVar("E", bound=AbstractEquation)


@final
class Equation(AbstractEquation):
    """An equation given by its `step` function and its bracket."""

    evaluate: Callable[[Batch], NewtonStep]
    lower: ArrayLike
    upper: ArrayLike

    def bracket(self) -> tuple[ArrayLike, ArrayLike]:
        return self.lower, self.upper

    def step(self, x: Batch) -> NewtonStep:
        return self.evaluate(x)


class RootEstimate(NamedTuple):
    """The root where `converged` is true, and then `lower` and `upper` equal `value`.

    Elsewhere, after `find_root`, no float solves the equation well enough: `lower` and `upper` are
    the adjacent floats around the root, or NaN because an input was.
    """

    value: Batch
    lower: Batch
    upper: Batch
    converged: Flags


def newton_steps(
    equation: AbstractEquation, start: Batch, steps: int, *, safeguarded: bool = False
) -> tuple[Batch, Flags]:
    """Take `steps` steps with no loop and no branch. Return the iterate, and where it converged.

    An iterate that has converged stays as it is, so that a result does not depend on its batch.

    Args:
        equation: what to solve.
        start: the first iterate, which has the shape and dtype of the result.
        steps: how often to evaluate the equation.
        safeguarded: whether to narrow a bracket and bisect when a step leaves it. Newton's method
            needs that unless the equation is convex.
    """
    x, converged = _first_iterate(equation, start, False)
    if not safeguarded:
        return unrolled(lambda state: _plain_step(equation, *state), (x, converged), steps)
    search = _start_search(equation, x, converged)
    root = unrolled(lambda search: _safeguarded_step(equation, search), search, steps).root
    return root.value, root.converged


def find_root(
    equation: AbstractEquation,
    start: Batch,
    steps: int = 0,
    *,
    safeguarded: bool = False,
    converged: Flags | bool = False,
) -> RootEstimate:
    """Solve every equation, by `newton_steps` and then, if any is left, by a bracketed search.

    A GPU waits for the host once if `steps` suffice, and once more for each step of the search.
    A CPU stops as soon as all have converged. `converged` marks starts that are roots already.
    """
    if steps == 0:
        return _search(equation, *_first_iterate(equation, start, converged))
    return _solve(equation, start, steps, safeguarded, converged, _as_root, _search)


def evaluate_at_root(
    equation: E,
    start: Batch,
    steps: int,
    function: Callable[[E, Batch], T],
    repair: Callable[[E, T, RootEstimate], T] | None = None,
    *,
    converged: Flags | bool = False,
) -> T:
    """Return `function` of what `find_root` finds, mended by `repair` if that has not converged.

    `repair` must leave the results for converged roots as they are. It adds no wait on a GPU.
    """

    # Traced once, for both platforms.
    @eqx.filter_jit
    def after_search(equation: E, x: Batch, converged: Flags) -> T:
        root = _search(equation, x, converged)
        result = function(equation, root.value)
        if repair is None:
            return result
        mend = functools.partial(repair, equation)
        return repair_if(~jnp.all(root.converged), mend, result, root)

    return _solve(equation, start, steps, False, converged, function, after_search)


def search_with_findings(
    evaluate: Callable[[Batch], tuple[NewtonStep, T]],
    lower: ArrayLike,
    upper: ArrayLike,
    start: Batch,
    like: T,
) -> tuple[Batch, T]:
    """Search as `find_root` does. Return the last point that was evaluated, and what it showed.

    `evaluate` returns a step and its findings, shaped as `like`, which must show if x is a root.
    """

    def advance(state: tuple[_Search, Batch, T]) -> tuple[_Search, Batch, T]:
        search, last, _ = state
        x = jnp.where(search.finished, last, search.root.value)
        step, findings = evaluate(x)
        return _safeguarded_step(Equation(lambda _: step, lower, upper), search), x, findings

    equation = Equation(lambda x: evaluate(x)[0], lower, upper)
    search = _start_search(equation, *_first_iterate(equation, start, False))
    return while_loop(lambda state: ~jnp.all(state[0].finished), advance, (search, start, like))[1:]


def bisect(equation: AbstractEquation, like: Batch, octaves: float) -> RootEstimate:
    """Close a positive bracket to adjacent floats, with no loop and no branch.

    It suits equations on which Newton's method has no usual number of steps. The ends of the
    bracket must be within a factor of 2^`octaves`.
    """
    info = jnp.finfo(like.dtype)

    def halve(ends: tuple[Batch, Batch], middle: Batch) -> tuple[Batch, Batch]:
        below_root = equation.step(middle).below_root
        return jnp.where(below_root, middle, ends[0]), jnp.where(below_root, ends[1], middle)

    # First the exponent, and then the digits.
    steps = math.ceil(math.log2(min(max(octaves, 2), info.maxexp - info.minexp)))
    ends = _bracket(equation, like)
    ends = unrolled(lambda ends: halve(ends, jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])), ends, steps)
    ends = unrolled(lambda ends: halve(ends, ends[0] / 2 + ends[1] / 2), ends, info.nmant + 2)
    # XLA fuses all the steps into one kernel only if they have one result.
    lower = opaque(ends[0])
    converged = equation.step(lower).converged
    upper = jnp.where(converged, lower, _from_rank(_rank(lower) + 1))
    return RootEstimate(lower, lower, upper, converged)


def _solve(
    equation: E,
    start: Batch,
    steps: int,
    safeguarded: bool,
    converged: Flags | bool,
    if_converged: Callable[[E, Batch], T],
    search: Callable[[E, Batch, Flags], T],
) -> T:
    """Take up to `steps` steps. Hand the iterate to `if_converged`, or else to `search`."""

    def stop_early() -> T:
        looped, state = equation.precomputed(), _first_iterate(equation, start, converged)
        if not safeguarded:
            _, *state = while_loop(
                lambda state: (state[0] < steps) & ~jnp.all(state[2]),
                lambda state: (state[0] + 1, *_plain_step(looped, *state[1:])),
                (jnp.int32(0), *state),
            )
        return search(looped, *state)

    def check_once() -> T:
        unchecked = 0 if safeguarded else max(steps - _CHECKED_STEPS, 0)
        x, _ = _first_iterate(equation, start, False)
        x = unrolled(lambda x: _unchecked_step(equation, x), x, unchecked) if unchecked else x
        x, done = newton_steps(equation, x, steps - unchecked, safeguarded=safeguarded)
        # XLA fuses all the steps into one kernel only if they have one result. So NaN is the flag.
        x = opaque(jnp.where(converged, start, jnp.where(done, x, jnp.nan)))

        def start_again() -> T:
            # From the bracket alone: whatever else this branch read would have to be stored.
            failed = jnp.isnan(x)
            restart = jnp.where(failed, jnp.clip(0, *_bracket(equation, x)), x)
            return search(equation.precomputed(), restart, ~failed)

        return cond_on_any(jnp.isnan(x), start_again, lambda: if_converged(equation, x))

    return by_platform(cpu=stop_early, plain=check_once)


def _as_root(_: AbstractEquation, x: Batch) -> RootEstimate:
    return RootEstimate(x, x, x, jnp.ones_like(x, bool))


def blend(light: Array, heavy: Array, total: ArrayLike, row_sum: Callable) -> Array:
    """Mix the entries at the two ends of a collapsed bracket so that each row sums to `total`."""
    return light + blend_share(row_sum(light), row_sum(heavy - light), total) * (heavy - light)


def blend_share(mass: Batch, gap: Batch, total: ArrayLike) -> Batch:
    """Return the share of `gap` that brings `mass` to `total`."""
    return jnp.clip((total - mass) / jnp.where(gap == 0, 1, gap), 0, 1)


def _first_iterate(
    equation: AbstractEquation, start: Batch, converged: Flags | bool
) -> tuple[Batch, Flags]:
    return jnp.clip(start, *_bracket(equation, start)), jnp.zeros_like(start, bool) | converged


def _bracket(equation: AbstractEquation, x: Batch) -> tuple[Batch, Batch]:
    lower, upper = equation.bracket()
    return jnp.full_like(x, lower), jnp.full_like(x, upper)


def _plain_step(equation: AbstractEquation, x: Batch, converged: Flags) -> tuple[Batch, Flags]:
    step = equation.step(x)
    clipped = jnp.clip(step.next_iterate, *_bracket(equation, x))
    # A step that is NaN is not taken, nor one that goes far astray from a converged iterate.
    taken = _mostly_inside(x, step.next_iterate, clipped) | (~step.converged & (clipped == clipped))
    return jnp.where(taken & ~converged, clipped, x), converged | step.converged


def _mostly_inside(x: Batch, target: Batch, clipped: Batch) -> Flags:
    """Whether the bracket holds half of a step. One to a root at its end overshoots a little."""
    return jnp.abs(target - clipped) <= jnp.abs(clipped - x)


def _unchecked_step(equation: AbstractEquation, x: Batch) -> Batch:
    following = equation.step(x).next_iterate
    return jnp.where(jnp.isnan(following), x, jnp.clip(following, *_bracket(equation, x)))


class _Search(NamedTuple):
    root: RootEstimate
    finished: Flags
    steps_taken: Int[Array, ""]


def _search(equation: AbstractEquation, x: Batch, converged: Flags) -> RootEstimate:
    return while_loop(
        lambda search: ~jnp.all(search.finished),
        lambda search: _safeguarded_step(equation, search),
        _start_search(equation, x, converged),
    ).root


def _start_search(equation: AbstractEquation, x: Batch, converged: Flags) -> _Search:
    lower, upper = (jnp.where(converged, x, end) for end in _bracket(equation, x))
    return _Search(RootEstimate(x, lower, upper, converged), converged, jnp.int32(0))


def _safeguarded_step(equation: AbstractEquation, search: _Search) -> _Search:
    """Follow Newton's step if it stays in the bracket, and bisect if not.

    The search always finishes, at a converged point or at two adjacent floats.
    """
    (x, lower, upper, _), finished, count = search
    below_root, converged, newton = equation.step(x)
    lower, upper = jnp.where(below_root, x, lower), jnp.where(below_root, upper, x)
    # A step too small to move x would stall; the next float makes the bracket close instead.
    neighbour = _from_rank(jnp.where(below_root, _rank(x) + 1, _rank(x) - 1))
    moved = jnp.where(newton == x, neighbour, newton)
    by_rank = (count >= _NEWTON_ONLY_STEPS) & (count % 2 == 1)
    middle = _middle(lower, upper, by_rank)
    next_iterate = jnp.where((lower < moved) & (moved < upper) & ~by_rank, moved, middle)
    stop = converged | ~((lower < middle) & (middle < upper))
    clipped = jnp.clip(newton, lower, upper)
    last = jnp.where(_mostly_inside(x, newton, clipped), clipped, x)
    ends = (jnp.where(converged, x, end) for end in (lower, upper))
    root = jnp.where(stop, last, next_iterate), *ends, converged
    kept = (jnp.where(finished, old, new) for old, new in zip(search.root, root, strict=True))
    return _Search(RootEstimate(*kept), finished | stop, count + 1)


def _middle(lower: Batch, upper: Batch, by_rank: Flags) -> Batch:
    """A float strictly between the two, if there is one."""
    mean = lower / 2 + upper / 2
    a, b = _rank(lower), _rank(upper)
    median = _from_rank((a >> 1) + (b >> 1) + (a & b & 1))
    # Across zero, the median float would be a needlessly tiny one.
    by_value = (lower <= 0) & (upper >= 0) & (lower < mean) & (mean < upper) & ~by_rank
    return jnp.where(by_value, mean, median)


def _rank(x: Batch) -> Array:
    """Number the floats in order, with 0 at zero."""
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)


def _from_rank(rank: Array) -> Batch:
    bits = jnp.where(rank < 0, jnp.iinfo(rank.dtype).min - rank, rank)
    return lax.bitcast_convert_type(bits, f"float{8 * rank.dtype.itemsize}")
