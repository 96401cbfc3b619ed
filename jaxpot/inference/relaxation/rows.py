"""The tables of a block, as rows that a potential can normalise."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxpot.regions.blocks import Block, FlatBlock
from jaxpot.regions.indexing import Segments
from jaxpot.simplex.implicit import solve
from jaxpot.simplex.losses import dual_at
from jaxpot.simplex.potential import Potential
from jaxpot.simplex.rows import PerRow, Rows

# No mask, prior, total, floor or cap.
_NO_OPTIONS = None, None, None, None, None


@final
class RaggedRows(Rows):
    """Rows of any lengths, end to end. A row's one number is repeated over its entries."""

    segments: Segments = eqx.field(kw_only=True)

    @property
    def plain(self) -> bool:
        """False, since the fast formulas for plain rows reduce along an axis."""
        return False

    def sum(self, entries: Array) -> PerRow:
        entries = self._full(entries).astype(self.y.dtype)
        return self.segments.gather(self.segments.reduce(entries, "sum"))

    def max(self, entries: Array, where: Array) -> PerRow:
        entries = self._full(jnp.where(where, entries, -jnp.inf))
        return self.segments.gather(self.segments.reduce(entries, "max"))


def prepared(potential: Potential, dtype: DTypeLike) -> Potential:
    """The potential with its parameters in this type, as the normaliser and its rules want it."""
    return potential._prepared(Rows(jnp.zeros(1, dtype), *_NO_OPTIONS, axis=0))


def duals_and_beliefs(
    potential: Potential, block: Block, scores: Array
) -> tuple[Float[Array, " region"], Array]:
    """D of each table, and its gradient P, for a `prepared` potential. -inf is left out."""
    if isinstance(block, FlatBlock):
        rows = RaggedRows(scores, *_NO_OPTIONS, axis=0, segments=block.region_of_entry)
    else:
        rows = Rows(scores.reshape(-1, block.shape[-1]), *_NO_OPTIONS, axis=0)
    solution = solve(potential, rows)
    duals = dual_at(potential, rows, solution)
    duals = block.total(duals, "max") if isinstance(block, FlatBlock) else duals[0]
    return duals, solution.p.reshape(block.shape)


def slopes(potential: Potential, p: Array) -> Array:
    """ψ' where ψ is p, and 0 outside the support."""
    inside = jnp.where(p > 0, p, 0.5)
    return jnp.where(p > 0, potential._slope(potential.inverse(inside), inside), 0)


def score_tangent(potential: Potential, p: Array, tangent: Any) -> Array:
    """The change of the scores that moves p as a `tangent` of the potential's parameters does."""
    p = jnp.where(p > 0, p, 0.5)
    u = potential.inverse(p)
    value, argument, _ = potential._psi_tangent(u, p, tangent)
    change = jnp.zeros_like(p) if argument is None else argument
    return change if value is None else change + value / potential._slope(u, p)
