"""The chain of any potential: Viterbi's recursion, with the potential's dual for the maximum."""

from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.unrolling import cond_on_any
from jaxpot.nn.chains.trellis import (
    Feasibility,
    Forward,
    Labels,
    PerLabel,
    PerPosition,
    PerSequence,
    Trellis,
    scan_forward,
)
from jaxpot.simplex import Potential

T = TypeVar("T")
# For each label, the scores of the labels that may come before it.
Rows = Float[Array, "position label sequence previous"]


@eqx.filter_jit
def log_partition(
    potential: Potential, trellis: Trellis, offsets: PerPosition
) -> tuple[PerSequence, Feasibility]:
    forward = _forward(potential, trellis)
    remainder = _remainder(trellis, forward)
    return trellis.total(forward.shifts + offsets) + remainder, remainder


@eqx.filter_jit
def markov_chain(potential: Potential, trellis: Trellis) -> Trellis:
    """The CRF with the same distribution. Its tables hold ln P(a label, given the next)."""
    logs = potential.log_probabilities(_rows(trellis, _forward(potential, trellis).values))
    tables = logs.transpose(0, 3, 1, 2)
    scores = jnp.where(trellis.is_last[:, None], tables[:, :, 0], 0)
    return Trellis(scores, jnp.where(trellis.continues[:, None, None], tables, 0), trellis.live)


@eqx.filter_jit
def loss(trellis: Trellis, labels: Labels, potential: Potential) -> tuple[PerSequence, Feasibility]:
    """The Fenchel-Young loss: `log_partition`, less that of the paths that agree with `labels`.

    That difference gives the derivatives. The value is a sum of the losses of rows, since those
    are never negative.
    """
    free, fixed = _forward(potential, trellis), _constant(potential)
    remainder = _remainder(trellis, free)

    def one_path() -> tuple[PerSequence, PerSequence]:
        columns, given = trellis.columns(labels), trellis.one_hot(labels)
        rows = _constant(free.values + columns).swapaxes(1, 2)
        p, q = fixed.probabilities(rows), given.swapaxes(1, 2).astype(rows.dtype)
        value = trellis.total(_fenchel_young(fixed, rows, p, q))
        return value, jnp.where(given, trellis.scores + columns, 0).sum((0, 1))

    def many_paths() -> tuple[PerSequence, PerSequence]:
        clamped = _forward(potential, trellis.clamped(labels))
        total = trellis.total(clamped.shifts) + _remainder(trellis, clamped)
        value = _expected_loss(fixed, *_constant((trellis, free.values, clamped.values)))
        return jnp.where(total == -jnp.inf, jnp.inf, value), total

    value, clamped_total = cond_on_any(trellis.hides(labels), many_paths, one_path)
    difference = jnp.where(value == jnp.inf, 0, remainder - clamped_total)
    return lax.stop_gradient(value) + (difference - lax.stop_gradient(difference)), remainder


def _forward(potential: Potential, trellis: Trellis) -> Forward:
    """After its last position, a sequence moves to any label at no cost."""
    continues = trellis.continues

    def send(values: Array, position: Array) -> Array:
        table = jnp.where(continues[position][None, None], trellis.table(position), 0)
        return _smoothed_max(potential, (values[:, None] + table).transpose(1, 2, 0))

    return scan_forward(trellis, send)


def _smoothed_max(potential: Potential, rows: Array) -> Array:
    """The dual plus F(one-hot), so that a row with one allowed entry gives that entry."""
    value = potential.dual(rows) + potential.regularizer(jnp.ones(1, rows.dtype))
    return jnp.where((rows == -jnp.inf).all(-1), -jnp.inf, value)


def _remainder(trellis: Trellis, forward: Forward) -> PerSequence:
    """The part of `log_partition` that is not in the shifts, and which has all its derivatives."""
    return trellis.at_end(forward.outgoing[:, 0])


def _rows(trellis: Trellis, values: PerLabel) -> Rows:
    """The rows of every step of `_forward`."""
    tables = jnp.where(trellis.continues[:, None, None], trellis.transitions, 0)
    return (values[:, :, None] + tables).transpose(0, 2, 3, 1)


def _expected_loss(
    potential: Potential, trellis: Trellis, free: PerLabel, clamped: PerLabel
) -> PerSequence:
    """The sum of the rows' losses, averaged over the paths of the clamped chain."""
    rows = _rows(trellis, free)
    p, targets = potential.probabilities(jnp.stack([rows, _rows(trellis, clamped)]))
    losses = _fenchel_young(potential, rows, p, targets)

    def step(so_far: Array, here: tuple[Array, Array]) -> tuple[Array, Array]:
        losses, targets = here
        so_far = losses + jnp.where(targets == 0, 0, targets * so_far.T[None]).sum(-1)
        return so_far, so_far[0]

    start = varying_like(losses, jnp.zeros_like(losses[0]))
    return trellis.at_end(lax.scan(step, start, (losses, targets))[1])


def _fenchel_young(potential: Potential, rows: Array, p: Array, q: Array) -> Array:
    """`potential.loss(rows, q)` from the rows' probabilities p. A tiny loss keeps its digits.

    Each entry adds the integral of `inverse(z) - u` from p = psi(u) to q, which is not negative.
    """
    outside = rows - rows.max(-1, keepdims=True) + potential.inverse(p.max(-1, keepdims=True))
    u = jnp.where(p > 0, potential.inverse(p), outside)
    closed = potential.primal(q) - potential.primal(p) - u * (q - p)
    # Where the closed form cancels, Simpson's rule is accurate.
    middle, end = potential.inverse((p + q) / 2) - u, potential.inverse(q) - u
    terms = jnp.where(jnp.abs(q - p) < p / 10, (q - p) * (4 * middle + end) / 6, closed)
    terms = jnp.where(rows == -jnp.inf, jnp.inf, jnp.maximum(terms, 0))
    return jnp.where(p == q, 0, terms).sum(-1)


def _constant(tree: T) -> T:
    return jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_array(x) else x, tree)
