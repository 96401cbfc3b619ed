"""Arithmetic over arms, which lie along axis 0. Any further axes are independent runs."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.first_axis import (
    argmax_first_axis,
    first_axis_index,
    reduce_first_axis,
    vectorised,
)
from jaxpot._backend.short_axes import UNROLL
from jaxpot.online import noise
from jaxpot.simplex.draws import Words

PerArm = Float[Array, "arms *runs"]
PerRun = Float[Array, "*runs"]
Mask = Bool[Array, "arms *runs"]


def total(x: Shaped[Array, "arms *runs"]) -> Shaped[Array, "*runs"]:
    return reduce_first_axis(x, "sum")


def greatest(x: PerArm) -> PerRun:
    return reduce_first_axis(x, "max")


def least(x: PerArm) -> PerRun:
    return reduce_first_axis(x, "min")


def argmax_at_random(x: PerArm, seed: Words) -> Int[Array, "*runs"]:
    """The arm of the greatest entry. Among equal ones, it is the last in a random order."""
    # One word is enough, and saves hashing the other.
    seed = seed[0], seed[0]
    rank, unrank = (functools.partial(f, seed=seed) for f in (noise.shuffled, noise.unshuffled))
    return fusion_barrier(argmax_first_axis(x, rank, unrank))


def indicator(played: Int[Array, "plays *runs"], arms: int) -> Mask:
    """Which arms are among those played."""
    index = first_axis_index((arms, *played.shape[1:]))
    if len(played) <= UNROLL:
        return functools.reduce(jnp.logical_or, (index == arm for arm in played))
    return lax.scan(lambda seen, arm: (seen | (index == arm), None), index < 0, played, unroll=8)[0]


def of_played(x: Shaped[Array, "#arms *#runs"], played: Int[Array, "plays *runs"]) -> Array:
    """The entries of the arms that were played. A single row stands for every arm."""
    if len(x) == 1:
        return jnp.broadcast_to(x, played.shape)
    x = jnp.broadcast_to(x, (len(x), *played.shape[1:]))
    return jnp.take_along_axis(x, played, axis=0, mode="promise_in_bounds")


def by_arm(values: Float[Array, "plays *runs"], played: Array, arms: int) -> PerArm:
    """The inverse of `of_played`. The entries of the other arms mean nothing."""
    if len(played) == 1:
        return values
    index = first_axis_index((arms, *played.shape[1:]))

    def place(row: PerArm, play: tuple[Array, Array]) -> tuple[PerArm, None]:
        return jnp.where(index == play[0][None], play[1][None], row), None

    return lax.scan(place, jnp.ones_like(index, values.dtype), (played, values), unroll=8)[0]


class Sum(NamedTuple):
    """A running sum with Kahan's compensation: `error` is what `value` has yet to take in."""

    value: Array
    error: Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...] = ()) -> "Sum":
        return cls(jnp.zeros(shape), jnp.zeros(shape))

    def add(self, term: Array) -> "Sum":
        term = term + self.error
        value = self.value + term
        error = term - (value - self.value)
        return Sum(vectorised(value, term), vectorised(error, term))
