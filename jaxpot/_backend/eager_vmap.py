"""Share the batch of a `jax.vmap` among a CPU's cores, when no `jit` encloses it.

XLA runs one program's small loops on one core, with narrow vectors. But a `vmap` that is not
compiled as a whole hands a primitive its concrete arrays, which can be cut up and given to threads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer

from jaxpot._backend.cpu_tiles import cores, is_cpu, jit_with_wide_vectors, side_by_side
from jaxpot._backend.shortcuts import trace, with_derivatives_of
from jaxpot._backend.tuning import is_tuned, optional

T = TypeVar("T")


class _Batched(NamedTuple):
    """A call on a flat list of arrays, under one `vmap` for each entry of `axes`, inmost first."""

    function: Callable
    structure: Any
    constants: tuple
    axes: tuple[tuple[int | None, ...], ...] = ()

    def run(self, *arrays: Any) -> list:
        if self.axes:
            return jax.vmap(self._replace(axes=self.axes[:-1]).run, self.axes[-1])(*arrays)
        given = iter(arrays)
        leaves = [next(given) if x is None else x for x in self.constants]
        return jax.tree.leaves(self.function(*self.structure.unflatten(leaves)))


def batch_on_cores(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, for a compiled function that returns only arrays."""
    is_staged = isinstance(jnp.zeros(()) + 0, Tracer)
    may_share = is_tuned() and not is_staged and _primitive() is not None
    reference = trace(lambda: function(*arguments)) if may_share else None
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [jnp.asarray(x) for x in leaves if eqx.is_array(x)]
    # A function may hide a traced value in a closure, which would then miss its batch.
    if not reference or _tracers(reference.inputs) - _tracers(leaves):
        return function(*arguments)
    call = _Batched(function, structure, tuple(None if eqx.is_array(x) else x for x in leaves))

    def shared(_: list, arrays: list) -> T:
        return reference.structure.unflatten(_primitive().bind(*arrays, call=call))

    return with_derivatives_of(reference, shared, arrays)


def _tracers(leaves: list) -> set[int]:
    return {id(x) for x in leaves if isinstance(x, Tracer)}


@functools.cache
def _primitive() -> Any:
    kind = optional("jax.extend.core", "Primitive")
    rules = optional("jax.interpreters.batching", "primitive_batchers")
    if kind is None or rules is None:
        return None

    def batch(arrays: list, axes: tuple, *, call: _Batched) -> tuple[list, list[int]]:
        outputs = primitive.bind(*arrays, call=call._replace(axes=(*call.axes, tuple(axes))))
        return outputs, [0] * len(outputs)

    primitive = kind("batch_on_cores")
    primitive.multiple_results = True
    primitive.def_impl(_on_cores)
    rules[primitive] = batch
    return primitive


def _on_cores(*arrays: Any, call: _Batched) -> list:
    if not (call.axes and is_cpu(arrays) and all(len(x.devices()) == 1 for x in arrays)):
        return call.run(*arrays)
    axes = call.axes[-1]
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    if size == 0:
        return call.run(*arrays)
    calls = [((call, part),) for part in _cut(arrays, axes, size, math.ceil(size / cores()))]
    with side_by_side(jit_with_wide_vectors(_run), calls) as on_threads:
        return _joined(on_threads(calls), size)


def _run(part: tuple[_Batched, list]) -> list:
    call, arrays = part
    return call.run(*arrays)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _cut(arrays: tuple, axes: tuple, size: int, each: int) -> list[list]:
    """Parts of one shape, which share a program. The last repeats a member to fill up."""

    def part(x: Any, axis: int | None, first: int) -> Any:
        return x if axis is None else jnp.take(x, first + jnp.arange(each), axis, mode="clip")

    pairs = list(zip(arrays, axes, strict=True))
    return [[part(x, axis, first) for x, axis in pairs] for first in range(0, size, each)]


@functools.partial(jax.jit, static_argnums=1)
def _joined(parts: list[list], size: int) -> list:
    return [jnp.concatenate(same)[:size] for same in zip(*parts, strict=True)]
