"""What a learner is told of a round, and the queue in which that waits when it comes late."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot.online.arms import Mask

# A slot of the queue for each run, or -1 for none.
Cursor = Int[Array, "*runs"]


class Feedback(NamedTuple):
    """The outcome of a round. What the learner has no use for is None.

    Attributes:
        arms: the arms played.
        losses: their losses, or with full information those of all arms.
        probabilities: the chances that they had.
        context: what the environment showed.
        where: which arms were available.
    """

    arms: Int[Array, "plays *runs"]
    losses: Float[Array, "seen *runs"]
    probabilities: Float[Array, "plays *runs"] | None
    context: Any
    where: Mask | None


class Queue(NamedTuple):
    """The feedback of the last `delay + 1` rounds. That of round t is in the slot t % (delay + 1).

    If delays are drawn, the feedback that is due in one round is a linked list of slots.

    Attributes:
        slots: a `Feedback` whose arrays have a first axis of slots.
        links: for each slot, the next in its list. Then for the slot of each coming round, the
            start of its list.
    """

    slots: Feedback
    links: Int[Array, "2*slots *runs"] | None

    @classmethod
    def empty(cls, like: Feedback, delay: int, drawn: bool) -> "Queue":
        # Ones make valid feedback, so that a run can learn from an empty slot and drop the result.
        slots = jax.tree.map(lambda x: jnp.ones((delay + 1, *x.shape), x.dtype), like)
        return cls(slots, jnp.full(2 * (delay + 1), -1, jnp.int32) if drawn else None)

    @property
    def size(self) -> int:
        """The number of slots."""
        return len(self.slots.arms)

    def exchange(self, feedback: Feedback, t: Array) -> tuple["Queue", Feedback]:
        """With a fixed delay: store round t's feedback, and return the oldest, which is due."""

        def write(slots: Array, x: Array) -> Array:
            return lax.dynamic_update_index_in_dim(slots, x, now, 0, allow_negative_indices=False)

        def read(slots: Array) -> Array:
            return lax.dynamic_index_in_dim(slots, oldest, 0, False, allow_negative_indices=False)

        now, oldest = t % self.size, (t + 1) % self.size
        # Reading after the write lets XLA update the slots in place.
        slots = jax.tree.map(write, self.slots, fusion_barrier(feedback))
        return Queue(slots, None), fusion_barrier(jax.tree.map(read, slots))

    def window(self, t: Array, size: int) -> "Queue":
        """With a fixed delay: a shorter queue that serves for `size - 1` rounds from round t."""
        rows = self._rows_of_window(t, size)
        return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), self)

    def with_window(self, window: "Queue", t: Array) -> "Queue":
        """Put back the `window` that was taken in round t."""
        rows = self._rows_of_window(t, window.size)
        return jax.tree.map(lambda x, part: x.at[rows].set(part, unique_indices=True), self, window)

    def _rows_of_window(self, t: Array, size: int) -> Int[Array, " size"]:
        return (t % self.size + (jnp.arange(size, dtype=t.dtype) - t) % size) % self.size

    def push(
        self, feedback: Feedback, t: Array, delay: Array, active: Bool[Array, "*runs"]
    ) -> tuple["Queue", Cursor]:
        """With drawn delays: store the feedback of the `active` runs, and return what is due."""
        assert self.links is not None
        now = t % self.size
        heads = self.size + jnp.stack([(now + delay) % self.size, now])
        displaced, due = fusion_barrier(_take(self.links, heads))
        # One write that depends on the read lets XLA update the links in place.
        places = jnp.concatenate([now[None], heads])
        links = jnp.stack([displaced, jnp.where(delay > 0, now, -1), jnp.full_like(now, -1)])
        slots = jax.tree.map(
            lambda slots, x: _put(slots, now[None], x[None], active), self.slots, feedback
        )
        return Queue(slots, _put(self.links, places, links, active)), jnp.where(delay > 0, due, now)

    def read(self, cursor: Cursor, t: Array) -> tuple[Feedback, Array, Cursor]:
        """In round t: the feedback at the cursor, the round that it is of, and the next cursor."""
        slot = jnp.maximum(cursor, 0)
        slots, following = fusion_barrier(jax.tree.map(lambda x: _take(x, slot[None])[0], self))
        return slots, t - (t - slot) % self.size, jnp.where(cursor < 0, -1, following)


def shapes_of_queue(queue: Queue | None, run_axes: int = 0) -> tuple:
    """What one run's queue holds, in a form to compare. Its first `run_axes` axes are ignored."""
    leaves, structure = jax.tree.flatten(queue)
    return structure, tuple(leaf.shape[run_axes:] for leaf in leaves)


def _flat(x: Array, rows: Int[Array, "rows *runs"]) -> tuple[Array, Array]:
    """`x`, reshaped so that one index finds each run's own rows, and that index."""
    if rows.ndim == 1:
        return x, rows
    row = jnp.arange(x[0].size, dtype=rows.dtype).reshape(1, *x.shape[1:])
    return x.reshape(-1), jnp.expand_dims(rows, range(1, x.ndim - 1)) * row.size + row


def _take(x: Array, rows: Int[Array, "rows *runs"]) -> Array:
    flat, index = _flat(x, rows)
    return flat.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _put(x: Array, rows: Int[Array, "rows *runs"], values: Array, active: Array) -> Array:
    flat, index = _flat(x, jnp.where(active[None], rows, -1))
    return flat.at[index].set(values, mode="drop", wrap_negative_indices=False).reshape(x.shape)
