"""Each kind of factor with random fields, beside its tables as the definition gives them."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxpot as jp


class Sorted(jp.factors.Custom):
    """The variables may not fall, and each rise costs `cost`."""

    cost: jax.Array

    def log_partition(self, scores, beta):
        rises = jnp.arange(scores.shape[1])[None] - jnp.arange(scores.shape[1])[:, None]
        steps = jnp.where(rises < 0, -jnp.inf, jnp.where(rises > 0, -beta * self.cost, 0))
        forward = scores[0]
        for row in scores[1:]:
            forward = row + jax.nn.logsumexp(forward[:, None] + steps, axis=0)
        return jax.nn.logsumexp(forward)


def energy(factor, row, x):
    """By the definitions, for the factor `row` and the joint states x (arity, entries)."""

    def own(field, axes=0):
        return field[min(row, len(field) - 1)] if field.ndim > axes else field

    match factor:
        case jp.factors.Potts():
            return jnp.where(x[0] == x[1], 0, own(factor.weight))
        case jp.factors.TruncatedLinear():
            return own(factor.weight) * jnp.minimum(abs(x[0] - x[1]), own(factor.limit))
        case jp.factors.Shared():
            entries = factor.table[*x]
            finite = jnp.where(jnp.isinf(entries), 0, entries)
            return jnp.where(jnp.isinf(entries), jnp.inf, own(factor.weight) * finite)
        case jp.factors.Parity():
            return jnp.where(x.sum(0) % 2 == own(factor.odd), 0.0, jnp.inf)
        case jp.factors.Cardinality():
            return own(factor.energies, 1)[x.sum(0)]
        case jp.factors.NoisyOr():
            stays = jnp.where(x[:-1].T, 1 - own(factor.strengths, 1), 1)
            off = (1 - own(factor.leak)) * stays.prod(axis=1)
            return -jnp.log(jnp.where(x[-1], 1 - off, off))
        case jp.factors.Max():
            return jnp.where(x[:-1].max(0) == x[-1], 0.0, jnp.inf)
        case Sorted():
            rises = np.diff(x, axis=0)
            return jnp.where((rises < 0).any(0), jnp.inf, own(factor.cost) * (rises > 0).sum(0))


def tables(factor, count, states):
    if not isinstance(factor, jp.factors.Factor):
        return factor
    x = np.array(list(itertools.product(*map(range, states)))).T
    return jnp.stack([energy(factor, row, x) for row in range(count)]).reshape(count, *states)


def all_tables(graph, energies):
    shapes = graph.structure.table_shapes
    return [tables(x, shape[0], shape[1:]) for x, shape in zip(energies, shapes, strict=True)]


class Kind(NamedTuple):
    """`draw(random, count, size)` makes a module whose energies have about that size."""

    states: tuple[int, ...]
    draw: Callable


def with_holes(random, energies):
    holes = random.random(energies.shape) < 0.25
    holes[..., 0] = False
    return np.where(holes, np.inf, energies)


KINDS = {
    "Potts": Kind((5, 3), lambda r, n, s: jp.factors.Potts(s * r.uniform(0, 1, n))),
    "repulsive Potts": Kind((5, 3), lambda r, n, s: jp.factors.Potts(s * r.normal(size=n))),
    **{
        f"TruncatedLinear to {most}": Kind(
            (22, 22),
            lambda r, n, s, most=most: jp.factors.TruncatedLinear(
                s * r.uniform(0, 1, n) / most, r.uniform(0, 2 * most, n).round() / 2
            ),
        )
        for most in (4, 15, 30)
    },
    "repulsive TruncatedLinear": Kind(
        (22, 22),
        lambda r, n, s: jp.factors.TruncatedLinear(s * r.normal(size=n) / 4, r.uniform(0, 6, n)),
    ),
    "Shared pair": Kind(
        (3, 4), lambda r, n, s: jp.factors.Shared(with_holes(r, r.normal(size=(3, 4))), s)
    ),
    "Shared triple": Kind(
        (2, 4, 3),
        lambda r, n, s: jp.factors.Shared(
            with_holes(r, r.normal(size=(2, 4, 3))), s * r.normal(size=n)
        ),
    ),
    "Parity": Kind((2,) * 7, lambda r, n, s: jp.factors.Parity(r.random(n) < 0.5)),
    "Cardinality": Kind(
        (2,) * 6, lambda r, n, s: jp.factors.Cardinality(with_holes(r, s * r.normal(size=(n, 7))))
    ),
    "NoisyOr": Kind(
        (2,) * 6,
        lambda r, n, s: jp.factors.NoisyOr(
            r.uniform(0.02, 0.98, (n, 5)), r.uniform(0.01, 0.2, n) / s**0.5
        ),
    ),
    "Max": Kind((4, 3, 4, 4), lambda r, n, s: jp.factors.Max()),
    "Custom": Kind((3, 3, 4), lambda r, n, s: Sorted(jnp.asarray(s * r.normal(size=n)))),
}
