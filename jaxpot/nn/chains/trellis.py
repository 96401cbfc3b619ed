"""A batch of chains, in the layout that the recursions want."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.short_axes import any_of
from jaxpot.nn.chains.log_domain import largest

PerLabel = Float[Array, "position label sequence"]
PerPosition = Float[Array, "position sequence"]
PerSequence = Float[Array, " sequence"]
Tables = Float[Array, "#position label label #sequence"]
# They are -1 in the padding.
Labels = Int[Array, "position sequence"]
# For each sequence: finite if it has an allowed path, -inf if not, and NaN if an input is NaN.
Feasibility = Float[Array, " sequence"]


class Trellis(NamedTuple):
    """Positions come first, to scan over, and sequences last, for vectors to run along.

    Attributes:
        scores: at most 0, and 0 in the padding.
        transitions: at most 0. Table t leads from position t to t + 1.
        live: false in the padding.
    """

    scores: PerLabel
    transitions: Tables
    live: Bool[Array, "position sequence"]

    @property
    def has_one_table(self) -> bool:
        return self.transitions.shape[0] == self.transitions.shape[-1] == 1

    @property
    def positions(self) -> Int[Array, " position"]:
        return jnp.arange(len(self.live), dtype=jnp.int32)

    @property
    def continues(self) -> Bool[Array, "position sequence"]:
        """Whether both this position and the next are live."""
        return self.live & following(self.live)

    @property
    def is_last(self) -> Bool[Array, "position sequence"]:
        return self.live & ~following(self.live)

    def table(self, position: Int[Array, ""]) -> Float[Array, "label label #sequence"]:
        return self.transitions[0 if len(self.transitions) == 1 else position]

    def columns(self, labels: Labels) -> PerLabel:
        """The transitions from every label into the next position's label; 0 at the last."""
        ends = following(labels)[:, None, None]
        columns = jnp.take_along_axis(self.transitions, ends, 2, mode="clip")[:, :, 0]
        return jnp.where(self.continues[:, None], columns, 0)

    def one_hot(self, labels: Labels) -> Bool[Array, "position label sequence"]:
        return labels[:, None] == lax.broadcasted_iota(labels.dtype, self.scores.shape, 1)

    def clamped(self, labels: Labels) -> "Trellis":
        """Forbid the paths that disagree with `labels`. A negative label agrees with all."""
        allowed = self.one_hot(labels) | (labels < 0)[:, None]
        return self._replace(scores=jnp.where(allowed, self.scores, -jnp.inf))

    def reversed(self) -> "Trellis":
        """The same chains, read from the end. The padding then comes first."""
        return Trellis(self.scores[::-1], reversed_tables(self.transitions), self.live[::-1])

    def hides(self, labels: Labels) -> Bool[Array, ""]:
        """Whether any label before the padding is negative."""
        return any_of([(labels < 0) & self.live])

    def total(self, terms: PerPosition) -> PerSequence:
        return jnp.where(self.live, terms, 0).sum(0)

    def at_end(self, terms: PerPosition) -> PerSequence:
        """Each sequence's term at its last position, or 0 if it is empty."""
        return jnp.where(self.is_last, terms, 0).sum(0)


class Forward(NamedTuple):
    """The record of a recursion over the positions.

    Attributes:
        incoming: the message that reaches each position.
        values: the message plus the scores, less `shifts`.
        shifts: what makes each position's largest value 0.
        outgoing: the message that each position sends.
    """

    incoming: PerLabel
    values: PerLabel
    shifts: PerPosition
    outgoing: PerLabel


def scan_forward(trellis: Trellis, send: Callable[[Array, Array], Array], base: Any = 0) -> Forward:
    """Run a recursion whose next message is `base + send(values, position)`.

    Shifting each position's values keeps their digits, however long the chain. The messages are
    recorded without `base`.
    """

    def step(incoming: Array, here: tuple[Array, Array, Array]) -> tuple[Array, Forward]:
        scores, live, position = here
        values = scores + (incoming + base)
        shift = largest(values, 0)
        values -= shift
        outgoing = jnp.where(live[None], send(values, position), -base)
        return outgoing, Forward(incoming, values, shift[0], outgoing)

    start = varying_like(trellis, jnp.zeros_like(trellis.scores[0]) - base)
    return lax.scan(step, start, (trellis.scores, trellis.live, trellis.positions))[1]


def build(
    scores: Float[Array, "*batch position label"],
    transitions: Float[Array, "*#batch #step label label"],
    lengths: Int[Array, "*batch"],
) -> tuple[Trellis, PerPosition]:
    """Return the trellis, and the constant that each position has lost from every path's score."""
    *batch, positions, labels = scores.shape
    count, steps = math.prod(batch), transitions.shape[-3]
    live = jnp.arange(positions, dtype=lengths.dtype)[:, None] < lengths.reshape(1, count)
    scores = scores.reshape(count, positions, labels).transpose(1, 2, 0)
    scores = jnp.where(live[:, None], _infinities(scores), 0)
    if transitions.size == labels**2:
        tables = transitions.reshape(1, labels, labels, 1)
    else:
        tables = jnp.broadcast_to(transitions, (*batch, steps, labels, labels))
        tables = tables.reshape(count, steps, labels, labels).transpose(1, 2, 3, 0)
        tables = tables if steps == 1 else jnp.pad(tables, [(0, 1), (0, 0), (0, 0), (0, 0)])
    # A table that no step takes is padding too.
    used = following(live)[: len(tables)]
    used = used if tables.shape[-1] == count else used.any(1, keepdims=True)
    tables = jnp.where(used[:, None, None], _infinities(tables), 0)
    # A common offset would round away the digits of whatever is added to it.
    top_score, top_step = largest(scores, 1), largest(tables, (1, 2))
    trellis = Trellis(scores - top_score, tables - top_step, live)
    return trellis, top_score[:, 0] + jnp.where(trellis.continues, top_step[:, 0, 0], 0)


def following(x: Array) -> Array:
    """Give each position the entries of the next. The last gets zeros."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(-1, 1, 0)] + [(0, 0, 0)] * (x.ndim - 1))


def reversed_tables(tables: Tables) -> Tables:
    """The tables of the chains read from the end. It is its own inverse."""
    return jnp.roll(tables[::-1], -1, 0).swapaxes(1, 2)


def _infinities(scores: Array) -> Array:
    """The dtype's minimum becomes -inf. NaN becomes +inf, which a maximum cannot pass over."""
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    return jnp.where(scores <= jnp.finfo(scores.dtype).min, -jnp.inf, scores)
