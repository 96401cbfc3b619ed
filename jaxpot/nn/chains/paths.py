"""Whole paths: the best, the k best, and random ones."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxpot._backend.loop_reductions import constant_max
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot.nn.chains.forward_backward import passes
from jaxpot.nn.chains.log_domain import largest, logsumexp
from jaxpot.nn.chains.trellis import (
    Feasibility,
    Labels,
    PerLabel,
    PerPosition,
    PerSequence,
    Trellis,
    scan_forward,
)


@jax.jit
def best(trellis: Trellis, offsets: PerPosition) -> tuple[Labels, Feasibility]:
    """Viterbi's algorithm. It keeps no back-pointers, since only one per position is followed."""
    forward = scan_forward(trellis, lambda x, t: constant_max(x[:, None] + trellis.table(t), (0,)))
    labels = _backtrack(trellis, forward.values, lambda logits, _: logits.argmax(0))
    return labels, _feasibility(offsets, trellis.at_end(forward.shifts))


@functools.partial(jax.jit, static_argnames="count")
def samples(
    trellis: Trellis, key: PRNGKeyArray, count: int
) -> tuple[Int[Array, "position count sequence"], Feasibility]:
    """Draw the last label, and then each label given the next."""
    values = passes(trellis, backward=False).forward.values

    def path(key: PRNGKeyArray) -> Labels:
        def draw(logits: Array, position: Array) -> Array:
            # Large logits would round the noise away.
            logits -= largest(logits, 0)
            return jax.random.categorical(jax.random.fold_in(key, position), logits, 0)

        return _backtrack(trellis, values, draw)

    labels = jax.vmap(path, out_axes=1)(jax.random.split(key, count))
    return labels, trellis.at_end(logsumexp(values, 1))


@functools.partial(jax.jit, static_argnames="k")
def top_k(
    trellis: Trellis, offsets: PerPosition, k: int
) -> tuple[Float[Array, "k sequence"], Int[Array, "position k sequence"], Feasibility]:
    """Keep the k best paths into each label. A path's state is its label times k, plus its rank."""
    _, labels, count = trellis.scores.shape

    def extend(carry: tuple[Array, Array], here: tuple) -> tuple[tuple, tuple]:
        (incoming, final), (scores, live, continues, position) = carry, here
        values = incoming + scores.T[..., None]
        shift = largest(values, (1, 2))
        values -= shift
        table = trellis.table(position).transpose(2, 1, 0)
        candidates = (values[:, None] + table[..., None]).reshape(count, labels, labels * k)
        outgoing, pointers = lax.top_k(candidates, k)
        final = jnp.where((live & ~continues)[:, None, None], values, final)
        outgoing = jnp.where(continues[:, None, None], outgoing, 0)
        return (outgoing, final), (pointers.reshape(count, labels * k), shift[:, 0, 0])

    def retrace(states: Array, here: tuple[Array, Array]) -> tuple[Array, Array]:
        pointers, continues = here
        states = jnp.where(continues[:, None], jnp.take_along_axis(pointers, states, 1), states)
        return states, states.T // k

    nothing = jnp.full((count, labels, k), -jnp.inf, trellis.scores.dtype)
    # One path starts at each label, and an empty sequence has one path in all.
    start = varying_like(trellis, (nothing.at[..., 0].set(0), nothing.at[:, 0, 0].set(0)))
    inputs = trellis.scores, trellis.live, trellis.continues, trellis.positions
    (_, final), (pointers, shifts) = lax.scan(extend, start, inputs)
    scores, states = lax.top_k(final.reshape(count, labels * k), k)
    paths = lax.scan(retrace, states, (pointers, trellis.continues), reverse=True)[1]
    paths = jnp.where(trellis.live[:, None] & (-jnp.inf < scores.T)[None], paths, -1)
    feasibility = _feasibility(offsets, scores[:, 0])
    totals = scores.T + trellis.total(shifts + offsets)[None]
    return jnp.where(-jnp.inf == scores.T, -jnp.inf, totals), paths, feasibility


def _backtrack(
    trellis: Trellis, values: PerLabel, choose: Callable[[Array, Array], Array]
) -> Labels:
    """Go back from the end, and `choose(logits, position)` each label given the next."""

    def step(later: Array, here: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        values, continues, position = here
        column = jnp.take_along_axis(trellis.table(position), later[None, None], 1, mode="clip")
        logits = values + jnp.where(continues[None], column[:, 0], 0)
        labels = choose(logits, position).astype(later.dtype)
        return labels, labels

    start = varying_like(trellis, jnp.zeros_like(trellis.live[0], jnp.int32))
    inputs = values, trellis.continues, trellis.positions
    return jnp.where(trellis.live, lax.scan(step, start, inputs, reverse=True)[1], -1)


def _feasibility(offsets: PerPosition, last_maximum: PerSequence) -> Feasibility:
    """The recursion's maxima may pass over a NaN, but it has made an offset infinite."""
    has_path = last_maximum > jnp.finfo(offsets.dtype).min
    found = jnp.where(has_path, 0, -jnp.inf).astype(offsets.dtype)
    return jnp.where(constant_max(offsets, (0,)) == jnp.inf, jnp.nan, found)
