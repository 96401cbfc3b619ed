"""What a learner is told of a round, and the queue in which that waits when it comes late."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxpot._backend.barriers import fusion_barrier
from jaxpot.online.arms import Mask

T = TypeVar("T")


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
        first: for the slot of each coming round, the start of its list, or -1.
        following: for each slot, the next in its list, or -1.
    """

    slots: Feedback
    first: Int[Array, " slots"] | None
    following: Int[Array, " slots"] | None

    @classmethod
    def empty(cls, like: Feedback, delay: int, drawn: bool) -> "Queue":
        # Ones make valid feedback, so that a GPU can learn from an empty slot and drop the result.
        slots = jax.tree.map(lambda x: jnp.ones((delay + 1, *x.shape), x.dtype), like)
        lists = jnp.full(delay + 1, -1, jnp.int32) if drawn else None
        return cls(slots, lists, lists)

    def exchange(self, feedback: Feedback, t: Array) -> tuple["Queue", Feedback]:
        """With a fixed delay: store round t's feedback, and return the oldest, which is due."""
        # Reading after the write lets XLA update the slots in place.
        queue = self._stored(feedback, self._slot(t))
        return queue, queue._read(self._slot(t + 1))

    def deliver(
        self,
        feedback: Feedback,
        t: Array,
        delay: Array,
        learn: Callable[[T, Feedback, Array], T],
        belief: T,
    ) -> tuple["Queue", T]:
        """With drawn delays, in one run: store round t's feedback, and learn all that is due.

        `learn` is also given the round that the feedback is of.
        """
        assert self.first is not None and self.following is not None
        now = self._slot(t)
        due, queue = self._slot(now + delay), self._stored(feedback, now)
        following, first = self.following.at[now].set(self.first[due]), self.first.at[due].set(now)

        def learn_next(carry: tuple[T, Array]) -> tuple[T, Array]:
            belief, slot = carry
            return learn(belief, queue._read(slot), t - self._slot(now - slot)), following[slot]

        belief, end = lax.while_loop(lambda carry: carry[1] >= 0, learn_next, (belief, first[now]))
        return Queue(queue.slots, first.at[now].set(end), following), belief

    def _slot(self, t: Array) -> Array:
        return t % len(self.slots.arms)

    def _stored(self, feedback: Feedback, slot: Array) -> "Queue":
        def write(slots: Array, x: Array) -> Array:
            return lax.dynamic_update_index_in_dim(slots, x, slot, 0, allow_negative_indices=False)

        return self._replace(slots=jax.tree.map(write, self.slots, fusion_barrier(feedback)))

    def _read(self, slot: Array) -> Feedback:
        def read(slots: Array) -> Array:
            return lax.dynamic_index_in_dim(slots, slot, 0, False, allow_negative_indices=False)

        return fusion_barrier(jax.tree.map(read, self.slots))
