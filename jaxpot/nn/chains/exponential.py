"""The CRF proper, in which a path's probability is proportional to the exponential of its score."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.unrolling import cond_on_any
from jaxpot.nn.chains.forward_backward import by_logarithms, differentiated_as, passes
from jaxpot.nn.chains.log_domain import logsumexp, softmax_entropy
from jaxpot.nn.chains.trellis import (
    Feasibility,
    Forward,
    Labels,
    PerLabel,
    PerPosition,
    PerSequence,
    Trellis,
    following,
    reversed_tables,
)


class _Sums(NamedTuple):
    """What the loss needs of `Passes`."""

    incoming: PerLabel
    marginals: Any
    counts: Any


# Each rule stands outside its `jit`, so that a gradient does not trace the plain value too.
@jax.custom_jvp
@jax.jit
def log_partition(trellis: Trellis, offsets: PerPosition) -> tuple[PerSequence, Feasibility]:
    return _log_partition(trellis, offsets, passes(trellis, backward=False).forward)


@log_partition.defjvp
@jax.jit
def _log_partition_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (trellis, offsets), (tangent, _) = primals, tangents
    found = passes(trellis, backward=True)
    changes = _changes(found.marginals, found.counts, tangent)
    return _log_partition(trellis, offsets, found.forward), changes


@jax.custom_jvp
@jax.jit
def loss(trellis: Trellis, labels: Labels) -> tuple[PerSequence, Feasibility]:
    """-ln P(labels), in which the negative labels are summed out."""
    return _loss(trellis, labels, *_free_and_clamped(trellis, labels, backward=False))


@loss.defjvp
@jax.jit
def _loss_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (trellis, labels), (tangent, _) = primals, tangents
    free, clamped = _free_and_clamped(trellis, labels, backward=True)
    marginals = free.marginals - clamped.marginals[::-1]
    changes = _changes(marginals, free.counts - reversed_tables(clamped.counts), tangent)
    return _loss(trellis, labels, free, clamped), changes


@jax.jit
def marginals(trellis: Trellis) -> tuple[PerLabel, Feasibility]:
    found = passes(trellis, backward=True)
    return found.marginals, _remainder(trellis, found.forward)


@jax.jit
def entropy(trellis: Trellis) -> tuple[PerSequence, Feasibility]:
    """Sum the entropy of each label given the next. No term is negative, so nothing cancels."""
    found = passes(trellis, backward=True)
    values = found.forward.values

    def given_next(here: tuple[Array, Array, Array]) -> PerSequence:
        values, later, position = here
        return (later * softmax_entropy(values[:, None] + trellis.table(position))).sum(0)

    terms = lax.map(given_next, (values, following(found.marginals), trellis.positions))
    terms = jnp.where(trellis.is_last, jax.vmap(softmax_entropy)(values), terms)
    return trellis.total(terms), _remainder(trellis, found.forward)


def _remainder(trellis: Trellis, forward: Forward) -> PerSequence:
    """The part of ln Z that is not in the shifts."""
    last = jnp.where(trellis.is_last[:, None], forward.values, 0).sum(0)
    return jnp.where(trellis.live[0], logsumexp(last, 0), 0)


def _log_partition(
    trellis: Trellis, offsets: PerPosition, forward: Forward
) -> tuple[PerSequence, Feasibility]:
    remainder = _remainder(trellis, forward)
    return trellis.total(forward.shifts + offsets) + remainder, remainder


def _loss(
    trellis: Trellis, labels: Labels, free: _Sums, clamped: _Sums
) -> tuple[PerSequence, Feasibility]:
    """Sum -ln P(a label, given those after it). No term is negative, so a tiny sum is accurate."""
    logits, given = trellis.scores + free.incoming + clamped.incoming[::-1], trellis.one_hot(labels)
    right = jnp.where(given, logits, -jnp.inf).max(1)
    wrong = logsumexp(jnp.where(given, -jnp.inf, logits), 1)
    odds = wrong - jnp.where(right == -jnp.inf, 0, right)
    terms = jnp.where(right == -jnp.inf, jnp.inf, jax.nn.softplus(odds))
    return jnp.where(labels < 0, 0, terms).sum(0), trellis.at_end(jnp.maximum(right, wrong))


def _changes(marginals: Array, counts: Array, tangent: Trellis) -> tuple[PerSequence, PerSequence]:
    """The tangents of a value with these gradients, and of its `Feasibility`."""
    change = (marginals * tangent.scores).sum((0, 1))
    change += (counts * tangent.transitions).sum((0, 1, 2))
    return change, jnp.zeros_like(change)


def _free_and_clamped(trellis: Trellis, labels: Labels, backward: bool) -> tuple[_Sums, _Sums]:
    """The sums over all paths, and over those that agree with `labels`, read from the end."""

    def sums(algorithm: Any, trellis: Trellis) -> _Sums:
        found = algorithm(trellis, backward)
        return _Sums(found.forward.incoming, found.marginals, found.counts)

    def one_after_another(trellis: Trellis, labels: Labels) -> tuple[_Sums, _Sums]:
        clamped = trellis.clamped(labels).reversed()

        def turn(number: Array, found: tuple[_Sums, _Sums]) -> tuple[_Sums, _Sums]:
            chosen = jax.tree.map(functools.partial(lax.select, number == 0), clamped, trellis)
            return varying_like(found, sums(passes, chosen)), found[0]

        # The clamped turn is needed only if a label is hidden. A loop compiles `passes` once.
        first = cond_on_any(trellis.hides(labels), lambda: 0, lambda: 1)
        known = varying_like((trellis, labels), _one_path(trellis, labels, backward))
        return lax.fori_loop(first, 2, turn, (known, known))

    def reference(trellis: Trellis, labels: Labels) -> tuple[_Sums, _Sums]:
        return sums(by_logarithms, trellis), sums(by_logarithms, trellis.clamped(labels).reversed())

    return differentiated_as(reference, one_after_another)(trellis, labels)


def _one_path(trellis: Trellis, labels: Labels, backward: bool) -> _Sums:
    """The clamped sums from the end when no label is hidden, which need no recursion."""
    incoming = trellis.columns(labels)[::-1]
    if not backward:
        return _Sums(incoming, None, None)
    labels = labels[::-1]
    marginals = trellis.one_hot(labels).astype(incoming.dtype)
    counts = jnp.zeros((*trellis.transitions.shape[:3], labels.shape[1]), incoming.dtype)
    table, sequence = (lax.broadcasted_iota(labels.dtype, labels.shape, axis) for axis in (0, 1))
    taken = table % len(counts), labels, following(labels), sequence
    counts = counts.at[taken].add(trellis.reversed().continues.astype(counts.dtype))
    return _Sums(incoming, marginals, counts)
