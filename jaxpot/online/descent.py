"""Mirror descent on a simplex, as an optax transformation."""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Int

from jaxpot._backend.barriers import opaque
from jaxpot._errors import Requirement, is_traced, require, require_all
from jaxpot.checks import WrongType
from jaxpot.online.projection import lowest_score
from jaxpot.simplex import Potential
from jaxpot.simplex.arguments import Options, as_array, checked_rows, with_rank
from jaxpot.simplex.potential import evaluate
from jaxpot.simplex.probabilities import with_normalizer

_BAD_RATE = "`learning_rate` is below 0, or NaN."
_OFF_SIMPLEX = (
    "`mirror_descent` needs parameters that are at least 0 and sum to `total` along `axis`. "
    "Give the others to another optimiser with `optax.partition`."
)
_FAR_BELOW = -1e30


class MirrorDescentState(NamedTuple):
    """The number of steps taken, and the scores whose probabilities the parameters are."""

    count: Int[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    scores: Any


def mirror_descent(
    potential: Potential,
    learning_rate: optax.ScalarOrSchedule,
    *,
    axis: int = -1,
    total: ArrayLike = 1.0,
    floor: ArrayLike | None = None,
    cap: ArrayLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    r"""Step from $p$ to $P(\psi^{-1}(p) - \eta g)$, which keeps every row of $p$ on its simplex.

    Put it last in a chain, where `optax.scale_by_learning_rate` would go, and pass `params` to
    `update`. A probability that underflows can come back, since the state keeps its score.
    Extra keyword arguments of `update`, such as `value`, are ignored.

    Args:
        potential: `Exponential()` gives exponentiated gradient, `Tsallis(2.0)` projected gradient.
        learning_rate: a number or an optax schedule.
        axis, total, floor, cap: as for `Potential.probabilities`, for every leaf.
            `optax.inject_hyperparams` needs `static_args="axis"`.

    >>> import optax
    >>> optimizer = jp.mirror_descent(jp.Tsallis(2.0), learning_rate=0.5)
    >>> p = jnp.array([0.5, 0.25, 0.25])
    >>> updates, state = optimizer.update(jnp.array([0.0, 0.0, 2.0]), optimizer.init(p), p)
    >>> print(optax.apply_updates(p, updates))
    [0.625 0.375 0.   ]
    """
    if not isinstance(potential, Potential):
        raise WrongType(f"Pass a potential such as `Exponential()` first, not {potential!r}.")
    options: Any = {"axis": axis, "total": total, "floor": floor, "cap": cap}
    options = {k: as_array(v) if isinstance(v, list | tuple) else v for k, v in options.items()}
    # `inject_hyperparams` calls this function at every step, so `_update` closes over nothing.
    leaves, structure = jax.tree.flatten((potential, tuple(options.values())))
    arrays, others = eqx.partition(tuple(leaves), eqx.is_array)
    if not callable(learning_rate):
        require(None, learning_rate >= 0, _BAD_RATE)

    def checked_schedule(count: Array) -> tuple[Any, Any]:
        rate = cast(Any, learning_rate)(count)
        return rate, rate >= 0

    schedule = jax.jit(checked_schedule) if callable(learning_rate) else None

    def init(params: Any) -> MirrorDescentState:
        scores = jax.tree.map(lambda p: _first_scores(potential, options, p), params)
        return MirrorDescentState(jnp.zeros((), jnp.int32), scores)

    def update(
        updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, MirrorDescentState]:
        if params is None:
            raise ValueError("`mirror_descent` steps from the parameters: pass them to `update`.")
        rate = learning_rate
        if schedule is not None:
            rate, allowed = schedule(state.count)
            require(None, allowed, _BAD_RATE)
        result, checks = _update(structure, others, arrays, rate, updates, state, params)
        for message, holds in checks.items():
            require(None, holds, message)
        return result

    return optax.GradientTransformationExtraArgs(init, update)


def _widened(p: Array) -> Array:
    return jnp.asarray(p, jnp.float32 if p.dtype.itemsize < 4 else p.dtype)


def _first_scores(potential: Potential, options: Options, p: Array) -> Array:
    if not jnp.ndim(p) or not jnp.issubdtype(p.dtype, jnp.floating):
        raise ValueError(_OFF_SIMPLEX)
    slack = max(1e-3, 2 * float(jnp.finfo(p.dtype).eps))
    rows, requirements = checked_rows(_widened(p), options)
    require_all(None, requirements)
    valid = rows.all(rows.y >= 0) & (abs(rows.sum(rows.y) / rows.mass - 1) <= slack)
    scores = potential._prepared(rows).inverse(rows.y)
    return require(scores, valid if is_traced(valid) else valid.all(), _OFF_SIMPLEX)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    structure: Any, others: tuple, arrays: tuple, rate: Array, updates: Any, state: Any, params: Any
) -> tuple[tuple[Any, MirrorDescentState], OrderedDict[str, Array]]:
    """Step every leaf. Also return whether each requirement holds, under its error's message."""
    potential, (axis, total, floor, cap) = structure.unflatten(eqx.combine(arrays, others))
    options = Options(axis=axis, total=total, floor=floor, cap=cap)
    checks: OrderedDict[str, Any] = OrderedDict()
    rate = require(jnp.asarray(rate, float), rate >= 0, _BAD_RATE)

    def step(gradient: Array, p: Array, scores: Array) -> tuple[Array, Array]:
        change, scores, requirements = _step(potential, options, rate, gradient, p, scores)
        for holds, message in requirements:
            checks[str(message)] = jnp.logical_and(checks.get(str(message), True), holds)
        return change, scores

    pairs = jax.tree.map(step, updates, params, state.scores)
    changes, scores = (jax.tree.map(lambda _, x, i=i: x[i], updates, pairs) for i in (0, 1))
    count = jnp.asarray(optax.safe_increment(state.count))
    return (changes, MirrorDescentState(count, scores)), checks


def _step(
    potential: Potential, options: Options, rate: Array, gradient: Array, p: Array, scores: Array
) -> tuple[Array, Array, list[Requirement]]:
    """Return the change of one leaf, its new scores, and the requirements on traced values."""
    rows, _ = checked_rows(_widened(p), options)
    wide, axis, floor, cap = rows.y, rows.axis, rows.floor, rows.cap
    prepared, eps = potential._prepared(rows), float(jnp.finfo(p.dtype).eps)
    # The parameters have the last word, if something else has changed them.
    moved = rows.any(abs(prepared.psi(scores) - wide) > 1e-5 + eps)
    scores = jnp.where(moved, prepared.inverse(jnp.where(moved, wide, 0.5)), scores)
    # A dense potential's exact 0 ignores its gradient, which may be infinite.
    gradient = jnp.where(scores > -jnp.inf, gradient, 0).astype(scores.dtype)
    y = scores - with_rank(rate.astype(scores.dtype), scores.ndim) * gradient
    y -= jax.lax.stop_gradient(y.max(axis, keepdims=True))
    if floor is not None:
        # Minus infinity would mask the entry. A finite score lets its floor lift it.
        y = jnp.where((y < _FAR_BELOW) & (floor > 0), _FAR_BELOW, y)
    (stepped, normalizer), requirements = evaluate(
        with_normalizer, potential, y, options, reduces=False
    )
    change = (stepped - wide).astype(p.dtype)
    if floor is not None:
        # Rounded to nearest, a fall to a tiny floor would end at 0.
        short = wide + opaque(change).astype(wide.dtype) < floor
        change += jnp.where(short, abs(change) * eps, 0)
    low = lowest_score(prepared) if floor is None else prepared.inverse(floor)
    high = None if cap is None else prepared.inverse(cap)
    low = None if low is None else low.astype(y.dtype)
    return change, jnp.clip(y + normalizer, low, high), requirements
