"""A variable that is the largest of several others."""

import functools
from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpot._backend.short_axes import Reduction
from jaxpot.factors.forbidden import forbidden
from jaxpot.factors.kinds.arithmetic import (
    Marginals,
    Scores,
    add,
    all_but_one,
    from_messages,
    normalised,
    shifted,
)
from jaxpot.factors.kinds.factor import EnergyRange, Factor, PerFactor, States, constraint_range

# For each state: the weight that the maximum is that state, and that it is at most that.
Law = tuple[Array, Array]


@final
class Max(Factor):
    """Constraints that the last variable of each scope is the largest of the others.

    A message takes time about linear in the arity and in the states. On bits it is OR.

    >>> graph = jp.RegionGraph([[[0, 1, 2]], [[0], [1]]], 3)
    >>> unary = -np.log([[0.5, 0.3, 0.2], [0.6, 0.3, 0.1]])
    >>> print(f"{jp.solve(graph, [jp.factors.Max(), unary]).marginals[2, 1]:.2f}")
    0.42
    """

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        if len(states) < 2:
            raise ValueError("needs at least two variables: the inputs, and last their maximum")
        return {}

    @property
    def _pads(self) -> bool:
        return True

    def _energy(self, state: Array, states: States) -> Array:
        return jnp.where(jnp.max(state[:-1], axis=0) == state[-1], 0, jnp.inf)

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        return constraint_range(like)

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        scores, offset = normalised(scores, how)
        inputs, output, nothing = scores[:-1], scores[-1:], -forbidden(scores.dtype)
        running = functools.partial(lax.associative_scan, functools.partial(add, how=how), axis=1)

        def combine(first: Law, second: Law) -> Law:
            first_is_less = shifted(first[1], 1, nothing)
            return add(first[0] + second[1], first_is_less + second[0], how), first[1] + second[1]

        zeros = jnp.zeros_like(output)
        identity = shifted(zeros + nothing, 1, 0), zeros
        (equal, at_most), (whole, _) = all_but_one(combine, identity, (inputs, running(inputs)))
        # An input is the maximum itself, or another one is greater.
        greater = shifted(running(output + equal, reverse=True), -1, nothing)
        messages = jnp.concatenate([add(output + at_most, greater, how), whole])
        return from_messages(scores, messages, offset, how)
