"""The ways to stop XLA from fusing."""

from typing import TypeVar, cast

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")

# Stores a value, which XLA would otherwise compute again in every kernel that reads it.
keep = lax.optimization_barrier

# With fewer entries than this, a value is cheaper to compute again than to compile a call for.
WORTH_A_CALL = 256

_call = jax.jit(lambda tree: keep(tree))


def keep_firmly(tree: T) -> T:
    """`keep`, on the CPUs of jax 0.10 too, at the price of a copy there.

    That XLA drops barriers before it fuses, and then takes ten times as long over a sweep. It
    cannot fuse through a call that it may not inline.
    """
    is_large = sum(leaf.size for leaf in jax.tree.leaves(tree)) >= WORTH_A_CALL
    if jax.__version_info__ < (0, 11) and is_large and jax.default_backend() == "cpu":
        return cast(T, set_xla_metadata(_call(tree), inlineable="false"))
    return keep(tree)
