"""Check the arguments of a method on rows: their shapes at once, and their values row by row."""

from collections.abc import Hashable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool

from jaxpot._backend.shards import split_like
from jaxpot._errors import Requirement
from jaxpot.simplex.rows import Rows


class Options(TypedDict, total=False):
    """The keyword arguments of every method that works on rows; see `Potential`."""

    axis: int
    axis_name: Hashable | tuple[Hashable, ...] | None
    where: ArrayLike | None
    prior: ArrayLike | None
    total: ArrayLike | None
    floor: ArrayLike | None
    cap: ArrayLike | None


_RANGES = {
    "prior": "finite and not negative",
    "total": "finite and positive",
    "floor": "finite and not negative",
    "cap": "zero or more",
}
_INFEASIBLE = (
    "`floor` is above `cap` for some entry.",
    "The floors of a row add up to more than `total`. Lower `floor` or raise `total`.",
    "The caps of a row's unmasked entries cannot reach `total`. Raise `cap` or lower `total`.",
)


def as_float(x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise ValueError(f"Expected real numbers, got {x.dtype}.")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)


def as_array(x: Any, dtype: Any = None) -> Array:
    """Convert `x`. Values from the host stay there, to be checked at once, even under `jit`."""
    on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    library: Any = np if on_host else jnp
    return library.asarray(x, dtype)


def widened(y: Array) -> Array:
    """Return half-precision scores in float32, where their dtype's minimum is still masked."""
    if y.dtype.itemsize >= 4:
        return y
    return jnp.where(y <= jnp.finfo(y.dtype).min, -jnp.inf, y.astype(jnp.float32))


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in pairs)


def with_rank(x: Array, ndim: int) -> Array:
    """Add the leading axes that broadcasting would, since JAX may be set to refuse that."""
    return x if x.ndim in (0, ndim) else x[(None,) * (ndim - x.ndim)]


def per_row(name: str, value: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Make one value per row broadcast against the scores; it may lack the normalised axis."""
    kept = (*shape[:axis], 1, *shape[axis + 1 :])
    if broadcasts(value.shape, kept):
        return with_rank(value, len(shape))
    if value.ndim == len(shape) - 1 and broadcasts(value.shape, shape[:axis] + shape[axis + 1 :]):
        return value.reshape(*value.shape[:axis], 1, *value.shape[axis:])
    raise ValueError(
        f"`{name}` has shape {value.shape}, but scores of shape {shape} need one value per row: "
        f"a shape that broadcasts to {kept}."
    )


def checked_rows(y: Array, options: Options) -> tuple[Rows, list[Requirement]]:
    """Return the rows, in float32 at least, and what the values of the options must satisfy."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}; use {list(Options.__annotations__)}.")
    axis = options.get("axis", -1)
    if not isinstance(axis, int | np.integer):
        raise ValueError(f"`axis` must be one static integer, not {axis!r}.")
    if not -y.ndim <= axis < y.ndim:
        raise ValueError(f"`axis={axis}` is not one axis of an array of shape {y.shape}.")
    axis = int(axis) % y.ndim
    y = widened(y)

    def option(name: str) -> Array | None:
        if options.get(name) is None:
            return None
        value = as_array(options.get(name), None if name == "where" else y.dtype)
        if name == "total":
            return per_row(name, value, y.shape, axis)
        if not broadcasts(value.shape, y.shape):
            raise ValueError(f"`{name}` of shape {value.shape} does not fit shape {y.shape}.")
        if name == "where" and jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"`where` must be boolean, not {value.dtype}. Add an additive mask to the scores."
            )
        return with_rank(value.astype(bool) if name == "where" else value, y.ndim)

    names = options.get("axis_name")
    axis_names = (
        tuple(names) if isinstance(names, tuple | list) else () if names is None else (names,)
    )
    rows = Rows(y, option("where"), *map(option, _RANGES), axis=axis, axis_names=axis_names)
    requirements: list[Requirement] = []
    for name, allowed in _RANGES.items():
        if (value := getattr(rows, name)) is not None:
            check = _in_range if isinstance(value, np.ndarray) else _in_range_compiled
            requirements.append((check(name, value), f"`{name}` must be {allowed}."))
    if rows.clips:
        requirements += zip(_feasibility(rows), _INFEASIBLE, strict=True)
    return rows, requirements


def _in_range(name: str, value: Any) -> Bool[Array, "*#shape"]:
    holds = value > 0 if name == "total" else value >= 0
    return holds if name == "cap" else holds & (value < jnp.inf)


_in_range_compiled = jax.jit(_in_range, static_argnums=0)


@jax.jit
def _feasibility(rows: Rows) -> tuple[Array, Array, Array]:
    """Whether each row with an entry left can reach its total within the floors and the caps."""
    rows = split_like(rows.y, rows)
    unmasked, slack = rows.unmasked(), 1 + 8 * jnp.finfo(rows.y.dtype).eps
    count = rows.count_unmasked()

    def added(limit: Array) -> Array:
        if rows.is_per_row(limit):
            return jnp.where(count == 0, 0, count * limit)
        return rows.sum(jnp.where(unmasked, limit, 0))

    floor = jnp.zeros_like(count) if rows.floor is None else rows.floor
    cap = jnp.full_like(count, jnp.inf) if rows.cap is None else rows.cap
    reached = (added(cap) * slack >= rows.mass) | (count == 0)
    ordered = added((floor > cap).astype(count.dtype)) == 0
    return ordered, added(floor) <= rows.mass * slack, reached
