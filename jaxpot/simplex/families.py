"""The log barrier, and weighted sums of regularisers."""

from collections.abc import Sequence
from typing import Any, final

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpot._errors import Requirement, is_traced, require
from jaxpot.simplex.arguments import as_float
from jaxpot.simplex.potential import Potential
from jaxpot.simplex.rows import Entries, Rows

_BAD_WEIGHTS = "The weights must be positive and finite."


@final
class LogBarrier(Potential):
    r"""$\psi(u) = -1/u$ for $u < 0$, whose regulariser is $-\sum_i \ln p_i$.

    >>> print(np.round(jp.LogBarrier().probabilities(jnp.array([0.0, -1.0, -3.0])).tolist(), 3))
    [0.479 0.324 0.197]
    """

    @property
    def bound(self) -> float:
        return 0.0

    def psi(self, u: Entries) -> Entries:
        return 1 / jnp.abs(jnp.minimum(as_float(u), 0))

    def psi_and_slope(self, u: Entries) -> tuple[Entries, Entries]:
        z = self.psi(u)
        return z, z * z

    def inverse(self, z: Entries) -> Entries:
        return -1 / as_float(z)

    def primal(self, z: Entries) -> Entries:
        return -jnp.log(as_float(z))

    def conjugate(self, u: Entries) -> Entries:
        return -1 - jnp.log(-as_float(u))

    def newton_step(self, mass: Array, slope: Array, total: ArrayLike) -> Array:
        return (mass / total - 1) * mass / slope

    @property
    def _known_to_increase(self) -> bool:
        return True

    @property
    def _steep(self) -> bool:
        return False

    def _slope(self, u: Entries, z: Entries) -> Entries:
        return z * z


@final
class Hybrid(Potential):
    r"""The potential whose regulariser is a weighted sum: $\psi^{-1} = \sum_k w_k \psi_k^{-1}$.

    Args:
        parts: the potentials $\psi_k$.
        weights: the positive $w_k$, of shape `(len(parts),)`. They have gradients.

    >>> hybrid = jp.Hybrid([jp.Tsallis(0.5), jp.LogBarrier()], [1.0, 0.25])
    >>> print(np.round(hybrid.probabilities(jnp.array([1.0, 0.625, 0.5, -3.0])).tolist(), 3))
    [0.33  0.286 0.273 0.111]
    """

    parts: tuple[Potential, ...]
    weights: Float[Array, " parts"]

    def __init__(self, parts: Sequence[Potential], weights: Sequence[Any] | ArrayLike) -> None:
        self.parts, self.weights = tuple(parts), as_float(jnp.asarray(weights))
        if not self.parts or self.weights.shape != (len(self.parts),):
            raise ValueError(
                f"Need one weight for each of one or more parts; got {len(self.parts)} parts and "
                f"weights of shape {self.weights.shape}."
            )
        positive = (self.weights > 0) & (self.weights < jnp.inf)
        self.weights = require(self.weights, positive, _BAD_WEIGHTS)

    def _sum(self, terms: list[Any]) -> Any:
        weights = self.weights.astype(jnp.result_type(*terms))
        # An infinite term has no derivative in its weight, and must not make the others NaN.
        return sum(
            jnp.where(jnp.isinf(term), term, weight * jnp.where(jnp.isinf(term), 0, term))
            for weight, term in zip(weights, terms, strict=True)
        )

    @property
    def bound(self) -> Any:
        bounds = [part.bound for part in self.parts]
        return self._sum([jnp.asarray(bound, self.weights.dtype) for bound in bounds])

    def inverse(self, z: Entries) -> Entries:
        return self._sum([part.inverse(z) for part in self.parts])

    def primal(self, z: Entries) -> Entries:
        return self._sum([part.primal(z) for part in self.parts])

    @property
    def _known_to_increase(self) -> bool:
        return all(part._known_to_increase for part in self.parts)

    @property
    def _steep(self) -> bool:
        return any(part._steep is not False for part in self.parts)

    def _prepared(self, rows: Rows) -> Potential:
        parts = [part._prepared(rows) for part in self.parts]
        return Hybrid(parts, self.weights.astype(rows.y.dtype))

    def _requirements(self, dtype: Any) -> list[Requirement]:
        own = [(jnp.all(self.weights > 0), _BAD_WEIGHTS)] if is_traced(self.weights) else []
        return own + [each for part in self.parts for each in part._requirements(dtype)]
