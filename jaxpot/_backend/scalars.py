"""A scan that holds each entry of its small arrays as a scalar of its own.

A GPU's compiler ends a kernel wherever a sum over an axis is broadcast back along that axis, and a
Newton step does that. With a scalar for each entry, and `vmap` outside, every operation is
elementwise over the batch. One thread then takes one member through a whole step, in its registers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpot._backend.deferred import with_gpu_lowering
from jaxpot._backend.first_axis import pairwise
from jaxpot._backend.gpu_kernels import ROW_CALL, end_kernel
from jaxpot._backend.scalar_map import as_one_operation
from jaxpot._backend.short_axes import UNROLL
from jaxpot._backend.shortcuts import eval_jaxpr
from jaxpot._backend.tuning import is_tuned

ELEMENTWISE = frozenset(
    """abs add add_any and bitcast_convert_type ceil clamp convert_element_type copy cos div eq
    erf_inv exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne
    neg not or pow pvary rem rsqrt select_n shift_left shift_right_arithmetic shift_right_logical
    sign sin sqrt square stop_gradient sub tanh xor""".split()  # noqa: SIM905
)
_REDUCTIONS = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_sum": lax.add,
}
# Steps share the kernels that count them, store their outputs and draw their random numbers.
UNROLLED_STEPS = 8
# An array whose entries are scalars, of which any may be traced.
Entries = np.ndarray


def scan_small_arrays(
    step: Callable, carry: Any, xs: Array, *, split: bool = True
) -> tuple[Any, Any]:
    """`lax.scan`, for use under `vmap` on a GPU. It has no derivative.

    Unless the arrays are to be `split` into scalars, it only unrolls.
    """
    if not (is_tuned() and eval_jaxpr):
        return lax.scan(step, carry, xs)
    leaves, structure = jax.tree.flatten(carry)
    traced, (_, outputs) = jax.make_jaxpr(step, return_shape=True)(carry, xs[0])
    if traced.effects:
        return lax.scan(step, carry, xs)
    jaxpr, size = traced.jaxpr, len(leaves)

    def scan(on_gpu: bool, xs: Array, *arrays: Any) -> list[Any]:
        unroll = UNROLLED_STEPS if on_gpu else 1
        return _scan(jaxpr, arrays[size:], arrays[:size], xs, unroll, on_gpu and split)

    variants = functools.partial(scan, False), functools.partial(scan, True)
    results = with_gpu_lowering(*variants, xs, *leaves, *traced.consts)
    return structure.unflatten(results[:size]), jax.tree.structure(outputs).unflatten(
        results[size:]
    )


def _scan(
    jaxpr: Any, constants: Sequence, carry: Sequence, xs: Array, unroll: int, by_scalars: bool
) -> list:
    size = len(carry)

    def whole_step(carry: Sequence, x: Array) -> tuple[list, list]:
        outputs = eval_jaxpr(jaxpr, constants, *carry, x)
        return outputs[:size], outputs[size:]

    if not (by_scalars and all(_is_small(x.aval) for x in jaxpr.outvars)):
        last, ys = lax.scan(whole_step, list(carry), xs, unroll=unroll)
        return [*last, *ys]

    def arrays(scalars: list[list]) -> list[Entries]:
        return [_entries(row, x.shape) for row, x in zip(scalars, carry, strict=True)]

    def scalar_step(scalars: list[list], x: Array) -> tuple[list[list], list]:
        outputs = _evaluate(jaxpr, constants, [*arrays(scalars), x])
        ys = map(_joined, _end_kernel(outputs[size:]))
        return [list(_split(x).flat) for x in outputs[:size]], list(ys)

    first = [list(_split(x).flat) for x in carry]
    last, ys = lax.scan(scalar_step, first, xs, unroll=unroll)
    return [*map(_joined, arrays(last)), *ys]


def _is_small(x: Any) -> bool:
    return 0 < x.size <= UNROLL and not jnp.issubdtype(x.dtype, jax.dtypes.extended)


def _entries(scalars: Sequence[Any], shape: tuple[int, ...]) -> Entries:
    entries = np.empty(len(scalars), object)
    for place, scalar in enumerate(scalars):
        entries[place] = scalar
    return entries.reshape(shape)


def _is_split(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object


def _split(x: Any) -> Entries:
    if _is_split(x):
        return x
    return _entries(list(x.reshape(-1)) if np.ndim(x) else [x], np.shape(x))


def _joined(x: Any) -> Any:
    if not _is_split(x):
        return x
    return jnp.stack(list(x.flat)).reshape(x.shape) if x.ndim else x.item()


def _end_kernel(arrays: Sequence[Any]) -> list[Entries]:
    rows = end_kernel([list(_split(x).flat) for x in arrays])
    return [_entries(row, np.shape(x)) for row, x in zip(rows, arrays, strict=True)]


def _evaluate(jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if hasattr(variable, "val") else values[variable]

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    """Apply an operation entry by entry if it is one of those known here, and otherwise whole."""
    primitive, params = equation.primitive, equation.params
    name, inner = primitive.name, params.get("jaxpr") or params.get("call_jaxpr")
    if name == "jit" and params["name"] == ROW_CALL:
        return _evaluate_as_one_operation(inner, inputs)
    if name in ("jit", "custom_jvp_call"):
        return _evaluate(inner.jaxpr, inner.consts, inputs)
    if name == "scan" and _is_repetition(equation):
        fixed, carry = inputs[: -len(equation.outvars)], inputs[-len(equation.outvars) :]
        for _ in range(params["length"]):
            carry = _evaluate(inner.jaxpr, inner.consts, [*fixed, *carry])
        return carry
    types = [variable.aval for variable in [*equation.invars, *equation.outvars]]
    # Hashing takes a hundred operations for each entry, which would be slow to compile one by one.
    hashing = all(x.dtype == np.uint32 for x in types)
    hashing = hashing and not any(_is_split(x) and x.ndim for x in inputs)
    if all(map(_is_small, types)) and not hashing:
        if name in ELEMENTWISE:
            return [_elementwise(functools.partial(primitive.bind, **params), inputs)]
        if name in _REARRANGEMENTS:
            return _REARRANGEMENTS[name](*map(_split, inputs), **params)
        if name in _REDUCTIONS:
            axes, shape = params["axes"], equation.outvars[0].aval.shape
            x = np.moveaxis(_split(inputs[0]), axes, range(-len(axes), 0))
            rows = x.reshape(math.prod(shape), -1)
            return [_entries([pairwise(_REDUCTIONS[name], list(row)) for row in rows], shape)]
        if name == "optimization_barrier":
            return _end_kernel(inputs)
        if name == "iota":
            return [np.indices(params["shape"], params["dtype"])[params["dimension"]]]
    results = primitive.bind(*map(_joined, inputs), **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _evaluate_as_one_operation(closed: Any, inputs: list[Any]) -> list[Any]:
    """As `_evaluate`. A formula for one scalar, from scalars of its type, becomes one operation."""
    result = closed.out_avals[0]
    if len(closed.out_avals) > 1 or result.ndim or not all(map(_is_small, closed.in_avals)):
        return _evaluate(closed.jaxpr, closed.consts, inputs)
    arrays = list(map(_split, inputs))
    scalars = [scalar for array in arrays for scalar in array.flat]

    def formula(*scalars: Any) -> Array:
        stream = iter(scalars)
        split = [_entries([next(stream) for _ in array.flat], array.shape) for array in arrays]
        return _joined(_evaluate(closed.jaxpr, closed.consts, split)[0])

    traced = jax.make_jaxpr(formula)(*scalars)
    fits = all(jax.typeof(x).dtype == result.dtype for x in scalars) and not traced.consts
    if not (fits and all(step.primitive.name in ELEMENTWISE for step in traced.eqns)):
        return [formula(*scalars)]
    return [as_one_operation(formula, *scalars)]


def _is_repetition(scan: Any) -> bool:
    """Whether a scan is unrolled, and has only a carry: it slices no input and stacks no output."""
    body = scan.params["jaxpr"].jaxpr
    pairs = zip([*scan.invars, *scan.outvars], [*body.invars, *body.outvars], strict=True)
    same_shapes = all(outer.aval.shape == inner.aval.shape for outer, inner in pairs)
    return same_shapes and scan.params["unroll"] in (0, scan.params["length"])


def _elementwise(operation: Callable, inputs: list[Any]) -> Entries:
    arrays = np.broadcast_arrays(*map(_split, inputs))
    # Entries that were broadcast from one scalar stay one scalar.
    results: dict[tuple[int, ...], Any] = {}
    rows = list(zip(*(array.flat for array in arrays), strict=True))
    for row in rows:
        if (key := tuple(map(id, row))) not in results:
            results[key] = operation(*row)
    return _entries([results[tuple(map(id, row))] for row in rows], arrays[0].shape)


def _broadcast(x: Entries, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> list[Entries]:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return [np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)]


def _slice(x: Entries, *, start_indices: Any, limit_indices: Any, strides: Any) -> list[Entries]:
    return [x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]]


def _reshape(x: Entries, *, new_sizes: Any, dimensions: Any, **_: Any) -> list[Entries]:
    return [(x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)]


_REARRANGEMENTS: dict[str, Callable[..., Sequence[Entries]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: [np.concatenate(xs, dimension)],
    "cpu_barrier": lambda *xs: xs,
    "reshape": _reshape,
    "reshard": lambda x, **_: [x],
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: [x.squeeze(dimensions)],
    "stack": lambda *xs, axis: [np.stack(xs, axis)],
    "unstack": lambda x, *, axis: [y.squeeze(axis) for y in np.split(x, x.shape[axis], axis)],
}
