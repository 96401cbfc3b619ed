"""A progress bar for loops that run inside compiled code."""

import functools
import sys

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int
from tqdm import tqdm

_bars: dict[str, tqdm] = {}


def on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def report(
    unit: str, done: Int[Array, ""], total: ArrayLike, finished: ArrayLike
) -> Int[Array, ""]:
    """Show `done` of `total`, once a second has passed. Use the result, `done`, or nothing runs."""
    result = jax.ShapeDtypeStruct(done.shape, done.dtype)
    show = functools.partial(_show, unit)
    return jax.pure_callback(show, result, done, total, finished, vmap_method="broadcast_all")


def _show(unit: str, done: np.ndarray, total: np.ndarray, finished: np.ndarray) -> np.ndarray:
    done, furthest = np.asarray(done), int(np.max(np.asarray(done)))
    if unit in _bars and furthest < _bars[unit].n:
        _bars.pop(unit).close()
    if (bar := _bars.get(unit)) is None:
        bar = _bars[unit] = tqdm(
            total=int(np.max(np.asarray(total))), unit=unit, delay=1, leave=False
        )
    bar.update(furthest - bar.n)
    if np.all(np.asarray(finished)):
        _bars.pop(unit, bar).close()
    return done
