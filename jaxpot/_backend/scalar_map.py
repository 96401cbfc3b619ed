"""A long scalar formula as one operation of XLA's, which is applied entry by entry under `vmap`.

The time that a GPU's compiler takes to fuse a kernel grows with the square of its operations, times
its inputs. It does not look inside a `map`, and the code that it emits has the same arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


def as_one_operation(formula: Callable[..., Array], *scalars: Any) -> Array:
    """`formula(*scalars)`, which is elementwise and closes over no traced value.

    The scalars and the result have one dtype. There is no derivative.
    """
    try:
        primitive = _primitive()
    except (ImportError, AttributeError):
        return formula(*scalars)
    # Under `shard_map`, the types say which scalars differ between devices.
    return primitive.bind(*scalars, formula=formula, types=tuple(map(jax.typeof, scalars)))


@functools.cache
def _primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.extend.mlir import ir
    from jax.extend.mlir.dialects.stablehlo import MapOp, ReturnOp
    from jax.interpreters import batching, mlir

    def result_type(*arrays: Any, **_: Any) -> Any:
        return jax.make_jaxpr(lambda *arrays: sum(arrays))(*arrays).out_avals[0]

    def lower(context: Any, *arrays: Any, formula: Callable, types: tuple) -> Any:
        array_type = arrays[0].type
        operation = MapOp(array_type, arrays, list(range(array_type.rank)))
        scalar_type = ir.RankedTensorType.get([], array_type.element_type)
        body = operation.computation.blocks.append(*[scalar_type] * len(arrays))
        inner = context.replace(avals_in=types, avals_out=[result_type(*types)])
        with ir.InsertionPoint(body):
            ReturnOp(mlir.lower_fun(formula, multiple_results=False)(inner, *body.arguments))
        return operation.results

    def batch(arrays: Any, axes: Any, **parameters: Any) -> tuple[Array, int]:
        # With the batch in front of every array, whether or not it had one.
        arrays = jax.vmap(lambda *arrays: arrays, tuple(axes))(*arrays)
        return primitive.bind(*arrays, **parameters), 0

    primitive = Primitive("scalar_map")
    primitive.def_impl(lambda *arrays, formula, types: jnp.vectorize(formula)(*arrays))
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    return primitive
