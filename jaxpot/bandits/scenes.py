"""The calls of an environment's public methods for one run, with their keys and their checks."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from jaxpot.bandits.environments import Environment
from jaxpot.checks import WrongType
from jaxpot.online import noise
from jaxpot.online.arms import Mask
from jaxpot.online.inputs import checked_mask

RunKey = UInt32[Array, "2 *runs"]


class Stream(enum.IntEnum):
    """A round's uses of random numbers. The losses have the counters from 0."""

    DRAW = 2**31
    UPDATE = enum.auto()
    CONTEXT = enum.auto()
    AVAILABLE = enum.auto()
    DELAY = enum.auto()

    def seed(self, key: RunKey, t: Array) -> tuple[Array, Array]:
        return noise.threefry(key, t, self.value)


class Scene(NamedTuple):
    """What an environment decides before the draw. A part that it does not have is None."""

    context: Any = None
    where: Mask | None = None
    delay: Int[Array, "*runs"] | None = None


def as_key(words: Any) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")


def start_of(environment: Environment, key: RunKey) -> Any:
    return environment.init(as_key(noise.words(key, jnp.int32(0), 2)))


def scene_of(environment: Environment, state: Any, t: Array, key: RunKey) -> Scene:
    def drawn(method: Callable, stream: Stream, context: Any = None) -> Any:
        return _ask(method, state, t, stream.seed(key, t), context)

    context = jax.tree.map(jnp.asarray, drawn(environment.draw_context, Stream.CONTEXT))
    where = drawn(environment.draw_available, Stream.AVAILABLE, context)
    where = None if where is None else jnp.asarray(checked_mask(where, environment.arms)[0])
    delay = drawn(environment.draw_delay, Stream.DELAY, context)
    if delay is not None:
        delay = jnp.asarray(delay)
        if delay.ndim or delay.dtype.kind not in "iu":
            raise (ValueError if delay.dtype.kind in "iu" else WrongType)(
                f"`draw_delay` must return one integer, not {delay.dtype} of shape {delay.shape}."
            )
        delay = jnp.clip(delay.astype(int), -1, 2**31 - 1).astype(jnp.int32)
    return Scene(context, where, delay)


def losses_of(
    environment: Environment, state: Any, t: Array, key: RunKey, scene: Scene
) -> tuple[Array, Array]:
    """The losses and their means. Those of an unavailable arm may be anything, and become 0."""
    pair = _ask(environment.losses, state, t, noise.words(key, t, 2), scene.context)
    shapes = [jnp.shape(part) for part in pair] if isinstance(pair, tuple) else jnp.shape(pair)
    if shapes != [(environment.arms,)] * 2:
        raise ValueError(
            f"An environment's `losses` must return (losses, means), each of shape "
            f"({environment.arms},), but this one gave {shapes}."
        )
    where = True if scene.where is None else scene.where
    losses, means = (jnp.where(where, jnp.asarray(part, float), 0) for part in pair)
    return losses, means


def _ask(method: Callable, state: Any, t: Array, words: Any, context: Any) -> Any:
    return method(state, t, as_key(words), **({} if context is None else {"context": context}))
