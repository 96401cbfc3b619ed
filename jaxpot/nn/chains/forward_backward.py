"""The forward-backward algorithm, by matrix products unless a weight that matters would underflow.

Between steps the forward pass carries logarithms, and the backward pass the marginals themselves.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxpot._backend.loop_reductions import matrix_product
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.short_axes import any_of
from jaxpot._backend.unrolling import cond_on_any
from jaxpot.nn.chains.log_domain import largest, logsumexp, reciprocal_sum
from jaxpot.nn.chains.trellis import Forward, Trellis, scan_forward

T = TypeVar("T")

# An allowed weight is raised to the floor and then scaled, so that a product of two is a normal
# float32. A sum of products is then 0 only if no path reaches it, and right if it is not tiny.
_FLOOR, _SCALE = 2.0**-119, 2.0**56


class Passes(NamedTuple):
    """What the algorithm finds. Without the backward pass, the last two are `None`.

    Attributes:
        forward: its messages are the log-weights of all the ways to reach each label.
        marginals: of each label at each position; 0 in the padding.
        counts: how often each sequence is expected to take each entry of each table.
    """

    forward: Forward
    marginals: Any = None
    counts: Any = None


def passes(trellis: Trellis, backward: bool) -> Passes:
    """Run the forward pass, and the backward pass if asked."""
    reference = functools.partial(by_logarithms, backward=backward)

    def guarded(trellis: Trellis) -> Passes:
        found, in_doubt = _by_products(trellis, backward)
        return cond_on_any(in_doubt, lambda: reference(trellis), lambda: found)

    return differentiated_as(reference, guarded if trellis.has_one_table else reference)(trellis)


def differentiated_as(reference: Callable[..., T], shortcut: Callable[..., T]) -> Callable[..., T]:
    """`shortcut`, with the derivatives of `reference`, which is traced only if they are needed."""
    function = jax.custom_jvp(shortcut)
    function.defjvp(functools.partial(jax.jvp, reference))
    return function


def by_logarithms(trellis: Trellis, backward: bool) -> Passes:
    """The passes for any scores and tables. They take an exponential for each pair of labels."""
    forward = scan_forward(trellis, lambda x, t: logsumexp(x[:, None] + trellis.table(t), 0))
    if not backward:
        return Passes(forward)
    is_stationary = len(trellis.transitions) == 1

    def step(carry: tuple[Array, Array], here: tuple) -> tuple[tuple, tuple]:
        (later, counts), (values, outgoing, live, continues, position) = carry, here
        later = jnp.where(continues[None], later, 0)
        # Masked before the exponential, since `outgoing` may be -inf where `later` is 0.
        logs = values[:, None] + trellis.table(position) - outgoing[None]
        pairs = jnp.exp(jnp.where(later[None] == 0, -jnp.inf, logs)) * later[None]
        weights = jnp.where(continues[None], pairs.sum(1), jnp.exp(values))
        scale = reciprocal_sum(weights)
        marginals, pairs = jnp.where(live[None], weights * scale, 0), pairs * scale[None]
        return (marginals, counts + pairs), (marginals, None if is_stationary else pairs)

    inputs = forward.values, forward.outgoing, trellis.live, trellis.continues
    (_, counts), (marginals, pairs) = _scan_backward(step, trellis, (*inputs, trellis.positions))
    return Passes(forward, marginals, counts[None] if pairs is None else pairs)


def _by_products(trellis: Trellis, backward: bool) -> tuple[Passes, Bool[Array, ""]]:
    """The passes for one table, and whether a message was too small to trust."""
    table = trellis.transitions[0, ..., 0]
    # Each column has its own scale, so a label that is all but unreachable raises no doubt.
    tops = largest(table, 0).T
    table -= tops.T
    floored = _floored(table.T)

    def send(values: Array, _: Array) -> Array:
        sums = matrix_product(floored, _floored(values))
        return jnp.where(sums == 0, -jnp.inf, jnp.log(jnp.maximum(sums / _SCALE**2, _FLOOR)))

    forward = scan_forward(trellis, send, tops)
    logs = forward.incoming
    forward = forward._replace(incoming=logs + tops[None], outgoing=forward.outgoing + tops[None])
    least = math.log(2 * len(table) * _FLOOR / float(jnp.finfo(table.dtype).eps))
    in_doubt = any_of([(logs < least) & (logs > -jnp.inf) & trellis.live[:, None]])
    if not backward:
        return Passes(forward), in_doubt
    weights = jnp.exp(table)

    def step(carry: tuple[Array, Array], here: tuple) -> tuple[tuple, Array]:
        (ends, counts), (values, logs, live, continues) = carry, here
        starts = jnp.where(live[None], jnp.exp(values), 0)
        onward = jnp.where(continues[None], matrix_product(weights, ends), 1)
        marginals = starts * onward * reciprocal_sum(starts * onward)
        counts += starts[:, None] * ends[None]
        return (jnp.where(marginals == 0, 0, marginals * jnp.exp(-logs)), counts), marginals

    inputs = forward.values, logs, trellis.live, trellis.continues
    (_, counts), marginals = _scan_backward(step, trellis, inputs)
    return Passes(forward, marginals, (counts * weights[..., None])[None]), in_doubt


def _floored(logs: Array) -> Array:
    return jnp.where(logs == -jnp.inf, 0, jnp.maximum(jnp.exp(logs), _FLOOR) * _SCALE)


def _scan_backward(step: Callable, trellis: Trellis, inputs: tuple) -> tuple:
    """Scan from the end, carrying an array for the labels and one for their pairs."""
    zeros = jnp.zeros_like(trellis.scores[0])
    start = zeros, jnp.broadcast_to(zeros, (len(zeros), *zeros.shape))
    return lax.scan(step, varying_like(trellis, start), inputs, reverse=True)
