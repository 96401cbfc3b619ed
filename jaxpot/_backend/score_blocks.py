"""How many of attention's scores each platform should hold at once."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jaxtyping import Array

from jaxpot._backend.tuning import by_platform

T = TypeVar("T")
Plan = TypeVar("Plan")


class BlockLimits(NamedTuple):
    """The size of a block of scores."""

    scores: int
    # With these many queries, a block's matrix products are as fast as they get.
    queries: int | None
    # Whether to take the sequences and the heads in turn, so that a block has more queries.
    splits_heads: bool


# A block stays in the cache through all passes of the normaliser.
_CPU = BlockLimits(scores=2**19, queries=256, splits_heads=True)
# A block is about a millisecond's work, beside which its launches and its one wait cost little.
_PLAIN = BlockLimits(scores=2**26, queries=None, splits_heads=False)


def with_block_limits(plan: Callable[[BlockLimits], Plan], run: Callable[[Plan], T]) -> T:
    """`run(plan(limits))`, with the limits of the platform that it is compiled for."""
    cpu, plain = plan(_CPU), plan(_PLAIN)
    if cpu == plain:
        return run(plain)

    def chosen() -> T:
        return by_platform(cpu=lambda: run(cpu), plain=lambda: run(plain))

    # Otherwise each platform would keep zeros in place of what the other's backward pass needs.
    return jax.checkpoint(chosen, prevent_cse=False)()


def shards_along(x: Array, axis: int) -> int:
    """Into how many parts the type of `x` says that an axis is split."""
    sharding = jax.typeof(x).sharding
    names = sharding.spec[axis] or ()
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
