"""Share a batch of small independent loops among a CPU's cores and the lanes of its vectors."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

T = TypeVar("T")

# By default XLA uses half of a 512-bit register.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}


@dataclass(frozen=True)
class Tiling:
    """On each device, `threads` threads each work through `tiles` tiles of `width` loops."""

    threads: int
    tiles: int
    width: int


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_cpu(arrays: Sequence[Any]) -> bool:
    """Whether a computation on these arrays, none of them traced, runs on a CPU."""
    placed = [x for x in arrays if isinstance(x, jax.Array)]
    deciding = next((x for x in placed if x.committed), placed[0])
    return all(device.platform == "cpu" for device in deciding.sharding.device_set)


def work_per_call(on_cpu: bool) -> int:
    """How many entries a worker may update between two looks at the clock or at Ctrl-C."""
    return 2**28 if on_cpu else 2**34


def cpu_tiling(loops: int, entries: int, devices: int, threads: int) -> Tiling:
    """Tiles that fill the vector registers and stay in the cache, for loops on `entries` each.

    With many entries, or few loops, a tile is one loop, and the vectors lie along its entries.
    """
    threads = min(threads, loops)
    each = math.ceil(loops / (devices * threads))
    # One loop rounds differently from a vector of loops, so this must not depend on the workers.
    if entries > 640 or loops <= (4 if entries <= 32 else 16):
        return Tiling(threads, each, 1)
    # LLVM unrolls a shorter loop than 32 instead of vectorising it.
    tiles = math.ceil(each / (128 if entries <= 32 else 64 if entries <= 256 else 48))
    return Tiling(threads, tiles, max(16 * math.ceil(each / tiles / 16), 32))


def batch_tiling(loops: int, entries: int, devices: int, threads: int) -> Tiling:
    """Tiles for loops that are not one kernel, and so share the cost of starting each operation."""
    # Rounding may depend on the width, so the width must not depend on the workers.
    widest = min(max(2**16 // entries, 8), 256)
    width = math.ceil(loops / (2 * math.ceil(loops / (2 * widest))))
    tiles = math.ceil(loops / (devices * width))
    threads = min(threads, tiles)
    return Tiling(threads, math.ceil(tiles / threads), width)


@functools.cache
def jit_with_wide_vectors(function: Callable[..., T]) -> Callable[..., T]:
    """`eqx.filter_jit`, for an outermost call: no other may have compiler options.

    It reuses the memory of every argument but the first.
    """
    options: Any = {"compiler_options": _accepted(_WIDE_VECTORS)}
    return eqx.filter_jit(function, donate="all-except-first", **options)


def _accepted(options: dict[str, Any]) -> dict[str, Any]:
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


@contextlib.contextmanager
def side_by_side(
    jitted: Any, calls: Sequence[tuple]
) -> Iterator[Callable[[Sequence[tuple]], list]]:
    """Give a function that runs lists of calls shaped like `calls`, each call on its own thread.

    XLA does not share small operations among cores, but it does run calls at the same time.
    """
    if len(calls) == 1 or jax.config.values["jax_disable_jit"]:
        yield lambda calls: [jax.block_until_ready(jitted(*arguments)) for arguments in calls]
        return
    # A new thread sees none of JAX's local settings, so the program is compiled on this one.
    devices = tuple(x.sharding for x in jax.tree.leaves(calls[0]) if isinstance(x, jax.Array))
    executables = _cache_for(jitted, calls[0]).executables
    if devices not in executables:
        executables[devices] = jitted.lower(*calls[0]).compile()
    compiled = executables[devices]
    x64 = jnp.result_type(float) == np.float64

    def run(arguments: tuple) -> Any:
        with jax.enable_x64(x64):
            return jax.block_until_ready(compiled(*arguments))

    with ThreadPoolExecutor(len(calls)) as threads:
        yield lambda calls: list(threads.map(run, calls))


class _Cache:
    def __init__(self) -> None:
        self.executables: dict[tuple, Any] = {}


@eqx.filter_jit
def _cache_for(jitted: Any, arguments: tuple) -> _Cache:
    """The same object for as long as JAX would reuse a trace: for equal types and settings."""
    return _Cache()
