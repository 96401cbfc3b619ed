"""Make a checkpoint fit only a module with the same static settings."""

import zlib
from collections.abc import Iterable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

_HEX_DIGITS = 5


@final
@jax.tree_util.register_pytree_with_keys_class
class Fingerprint:
    """Leaves whose names and shapes record some settings, and whose values are never read.

    Orbax compares the names when it loads, and equinox the shapes. Values could not serve: weight
    decay would change floats, and `jax.grad` refuses integers.
    """

    def __init__(self, settings: str, leaves: Iterable[Any] = ()) -> None:
        self.settings, self.leaves = settings, tuple(leaves)

    @classmethod
    def of(cls, settings: str, parameter: Array) -> "Fingerprint":
        """The leaves start with the axes of `parameter`, so that `vmap` maps them with it."""
        checksum = zlib.crc32(settings.encode())
        lengths = (1 + (checksum >> 4 * i) % 16 for i in range(_HEX_DIGITS))
        return cls(settings, (jnp.zeros((*parameter.shape, n), parameter.dtype) for n in lengths))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], str]:
        keys = (jax.tree_util.DictKey(f"{self.settings}_{i}") for i in range(len(self.leaves)))
        return list(zip(keys, self.leaves, strict=True)), self.settings

    @classmethod
    def tree_unflatten(cls, settings: str, leaves: Iterable[Any]) -> "Fingerprint":
        return cls(settings, leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and other.settings == self.settings

    def __hash__(self) -> int:
        return hash(self.settings)


class Fingerprinted(eqx.Module):
    """As the last base class it puts the fingerprint first: equinox ignores the end of a file."""

    fingerprint: Fingerprint = eqx.field(repr=False)
