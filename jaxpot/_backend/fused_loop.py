"""Ask XLA to compile a whole loop into one CPU kernel.

XLA otherwise launches each operation of each round on its own, which costs more than a round of a
few runs does. It has an attribute for small loops that does this; where it is ignored, the results
are the same. A kernel that XLA cannot compile ends the process, so what goes in is restricted.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jaxpot._backend.barriers import opaque
from jaxpot._backend.scalars import ELEMENTWISE
from jaxpot._backend.shortcuts import trace, with_derivatives_of
from jaxpot._backend.tuning import is_tuned, optional

T = TypeVar("T")

_ARITHMETIC = ELEMENTWISE | {"broadcast_in_dim", "custom_jvp_call", "jit"}
# A sort, scatter, product of matrices, sum or callback may need XLA's runtime, out of reach here.
_SELF_CONTAINED = _ARITHMETIC | frozenset(
    """concatenate cond cpu_barrier custom_vjp_call dynamic_slice dynamic_update_slice gather iota
    optimization_barrier pad platform_index reduce_and reduce_or reshape scan slice split squeeze
    stack transpose unstack while""".split()  # noqa: SIM905
)
_DTYPES = "bool", "int32", "int64", "uint32", "float32", "float64"

# XLA does not make one kernel of a loop that holds an array of 2^17 bytes or more.
_LARGEST_ARRAY = 2**15


def in_one_kernel(loop: Callable[[], T]) -> T:
    """`loop()`, as one kernel if its operations allow. Derivatives go the usual way.

    The loop must be this library's own, but for functions that `is_arithmetic` has accepted.
    """
    annotate = optional("jax.experimental.xla_metadata", "set_xla_metadata")
    traced = trace(loop) if annotate and is_tuned() else None
    if traced is None:
        return loop()
    known = all(equation.primitive.name in _SELF_CONTAINED for equation in _equations(traced.jaxpr))
    if not (known and all(x.size for x in traced.inputs)):
        return traced.run(traced.inputs)

    def fused(inputs: list[Any], _: None) -> T:
        # XLA aborts on a kernel with an argument that it never reads, so each is read here.
        call = jax.jit(lambda inputs: (traced.run(inputs), [x[(0,) * x.ndim] for x in inputs]))
        # It also aborts on a large constant, which it would move inside but for this barrier.
        marked = annotate(call(opaque(inputs)), xla_cpu_small_call="true", inlineable="false")
        return opaque(marked)[0]

    return with_derivatives_of(traced, fused)


def rows_that_fit(tree: Any) -> int:
    """How long the first axis of these arrays may be, in a loop that is to be one kernel."""
    return min(
        _LARGEST_ARRAY * len(x) // (x.size * x.dtype.itemsize) for x in jax.tree.leaves(tree)
    )


def is_arithmetic(function: Callable[[], Any]) -> bool:
    """Whether a user's function only works entry by entry, on common types and with no table."""

    def is_accepted(equation: Any) -> bool:
        types = (str(variable.aval.dtype) for variable in [*equation.invars, *equation.outvars])
        constants = [x.aval for x in equation.invars if hasattr(x, "val")]
        constants += [x for inner in equation.params.values() for x in getattr(inner, "consts", ())]
        return (
            equation.primitive.name in _ARITHMETIC
            and all(name in _DTYPES for name in types)
            and all(x.size == 1 for x in constants)
        )

    return is_tuned() and all(map(is_accepted, _equations(jax.make_jaxpr(function)().jaxpr)))


def _equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation that a CPU would run, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        values = list(equation.params.values())
        if platforms := equation.params.get("branches_platforms"):
            pairs = zip(platforms, equation.params["branches"], strict=True)
            values = [next(branch for names, branch in pairs if names is None or "cpu" in names)]
        for value in values:
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _equations(inner)
