"""A linear-chain CRF as one would write it in plain JAX: a `scan` over the positions."""

import jax
import jax.numpy as jnp
from jax import lax


def loss(scores, transitions, lengths, labels):
    live = jnp.arange(scores.shape[1]) < lengths[:, None]

    def step(values, here):
        scores, live = here
        following = jax.nn.logsumexp(values[:, :, None] + transitions, axis=1) + scores
        return jnp.where(live[:, None], following, values), None

    values, _ = lax.scan(step, scores[:, 0], (scores.swapaxes(0, 1)[1:], live.T[1:]))
    nodes = jnp.take_along_axis(scores, labels[..., None], axis=2)[..., 0] * live
    edges = transitions[labels[:, :-1], labels[:, 1:]] * live[:, 1:]
    return jax.nn.logsumexp(values, axis=1) - nodes.sum(axis=1) - edges.sum(axis=1)


def best_path(scores, transitions, lengths):
    live = jnp.arange(scores.shape[1]) < lengths[:, None]

    def step(values, here):
        scores, live = here
        candidates = values[:, :, None] + transitions
        pointers = jnp.where(live[:, None], candidates.argmax(axis=1), jnp.arange(len(transitions)))
        return jnp.where(live[:, None], candidates.max(axis=1) + scores, values), pointers

    def back(labels, pointers):
        return jnp.take_along_axis(pointers, labels[:, None], axis=1)[:, 0], labels

    values, pointers = lax.scan(step, scores[:, 0], (scores.swapaxes(0, 1)[1:], live.T[1:]))
    first, rest = lax.scan(back, values.argmax(axis=1), pointers, reverse=True)
    return jnp.where(live, jnp.concatenate([first[None], rest]).T, -1)
