"""Tsallis probabilities with no prior, floor or cap, by the scale equation.

With d = alpha - 1 and x = y - max y, the probabilities are proportional to r = psi(x / c), where
the scale c solves c (sum r)^d = total^d. Unlike the normaliser, c keeps its digits on flat rows
and for large alpha, and it is 1 at alpha = 1.
"""

import dataclasses
import math
from typing import Self, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxpot._backend.row_passes import depending_on, is_positive, row_sums
from jaxpot.simplex.newton import AbstractEquation, NewtonStep
from jaxpot.simplex.rows import Entries, PerRow, Rows

# d = alpha - 1. A float is known while tracing, and may select a faster formula.
Exponent = float | Array


@final
class ScaleEquation(AbstractEquation):
    """c (sum_i psi((y_i - top) / c))^d = total^d, in the scale c.

    With `approximate`, a cheaper function stands in for psi, which serves only to find a start.
    """

    d: Exponent
    rows: Rows
    top: PerRow
    # Whether `rows.y` is -inf wherever it is masked, or as good as that.
    is_masked: bool = eqx.field(static=True)
    approximate: bool = eqx.field(static=True, default=False)

    @property
    def goal(self) -> PerRow | float:
        """total^d, which is the root if the top score takes everything."""
        return self.rows.mass**self.d

    def scores(self) -> Entries:
        return self.rows.y if self.is_masked else self.rows.masked_scores()

    def precomputed(self) -> Self:
        return dataclasses.replace(self, rows=self.rows.replace(y=self.scores()), is_masked=True)

    # Under `jit`, this and `step` are traced once for all the loops and branches of the solver.
    @eqx.filter_jit
    def bracket(self) -> tuple[PerRow, PerRow]:
        if_flat = self.goal * self._length**-self.d
        lower = 0.99 * jnp.minimum(self.goal, if_flat)
        upper = 1.01 * jnp.maximum(self.goal, if_flat)
        return jnp.maximum(lower, 4 * jnp.finfo(self.top.dtype).tiny), upper

    def terms(self, c: PerRow) -> tuple[Entries, Entries]:
        """Return psi(x / c) times `unit(c)`, and a multiple of its slope."""
        return _terms(self.scores(), self.d, self.top, c)

    def unit(self, c: PerRow) -> PerRow | float:
        """Return the term of the top score."""
        if self.approximate:
            return (c / self.d) ** (math.floor(1 / self.d) + 1)
        return power(c / self.d, 1 / self.d) if measures_from_edge(self.d) else 1.0

    @eqx.filter_jit
    def step(self, x: PerRow) -> NewtonStep:
        c, d, rows = x, self.d, self.rows
        terms = _approximate_terms if self.approximate else _terms
        is_cheap = self.approximate or (isinstance(d, float) and d in (0.5, 1))
        sums = row_sums(terms, self.scores(), d, self.top, c, axis=rows.axis, is_cheap=is_cheap)
        mass, slope = rows.sum_parts(sums)
        mass = mass / self.unit(c)
        if measures_from_edge(d):
            slope = slope * (c / d) / self.unit(c)
        ratio = c * power(mass, d) / self.goal
        step = (1 - 1 / ratio) * mass / slope
        # Dividing by the sum leaves an error of about this, times the top probability.
        error = jnp.abs(ratio - 1) / jnp.maximum(d, 1)
        eps = jnp.finfo(c.dtype).eps
        # Unless many entries crowd the edge of the support, the last step removes a small error.
        resolved = slope <= 4 * mass * mass
        allowed = jnp.where(d > 1, 1, jnp.clip(mass, jnp.where(resolved, 3, 1), 32))
        converged = error <= 2 * eps * allowed
        # Up to alpha = 3/2 the curvature is bounded, so the last step needs no pass to confirm it.
        converged |= (d <= 0.5) & resolved & (self._error_after(step, mass, slope) <= eps)
        # Beyond alpha = 2, even a tiny last step can push an entry out of the support.
        next_iterate = jnp.where(converged & (d > 1), c, c - c * step)
        # Empty and NaN rows have nothing to solve.
        return NewtonStep(ratio < 1, converged | ~(mass > 0) | jnp.isnan(ratio), next_iterate)

    def _error_after(self, step: PerRow, mass: PerRow, slope: PerRow) -> PerRow:
        d, n = self.d, self._length
        if not is_smooth(d):
            return 2 * jnp.maximum(power(n / mass, 2 * d), 1) * step * step
        # By the power-mean inequality. A second step follows, which squares the error again.
        curvature = (1 / d - 1) / 2 * power(n / slope, d / (1 - d))
        return (curvature + 0.5 / d**2) * (curvature * step * step) ** 2

    @property
    def _length(self) -> Array:
        return jnp.asarray(self.rows.length).astype(self.top.dtype)


def is_smooth(d: Exponent) -> bool:
    """Whether psi is a general power, whose curvature vanishes at the edge of the support."""
    return isinstance(d, float) and 0.25 <= d < 0.45


def measures_from_edge(d: Exponent) -> bool:
    """Whether to measure scores from the edge of the support, which loses digits for small d."""
    return isinstance(d, float) and 0.25 <= d <= 1


def _terms(y: Entries, d: Exponent, top: PerRow, c: PerRow) -> tuple[Entries, Entries]:
    x, info = y - depending_on(c, top), jnp.finfo(y.dtype)
    if measures_from_edge(d):
        # Clip last: a fused multiply-add can leave -c / d + c / d below 0, where a power is NaN.
        z = jnp.maximum(depending_on(c, 0), x + c / d)
        if d == 1:
            return z, is_positive(z)
        slope = power(z, 1 / d - 1)
        return slope * z, slope
    if isinstance(d, float) and d == -0.5:
        root = 2 * c / (2 * c - x)
        return root * root, root * root * root
    w = jnp.maximum(depending_on(c, -1), x * jnp.minimum(d / c, info.max))
    r = jnp.exp(jnp.log1p(w) * (1 / d))
    return r, r / jnp.maximum(1 + w, info.tiny)


def _approximate_terms(y: Entries, d: float, top: PerRow, c: PerRow) -> tuple[Entries, Entries]:
    """As `_terms`, with a line in place of the fractional part of the power."""
    whole, edge = math.floor(1 / d), c / d
    # The line is exact at the top score, and at 0.55 of the way up from the edge.
    tilt = (1 - 0.55 ** (1 / d - whole)) / (1 - 0.55)
    z = jnp.maximum(-edge, y - depending_on(c, top)) + edge
    slope = z ** (whole - 1) * ((1 - tilt) * edge + tilt * z)
    return slope * z, slope


def power(x: Array, exponent: Exponent) -> Array:
    if isinstance(exponent, float) and exponent in (0.5, 1, 2):
        return jnp.sqrt(x) if exponent == 0.5 else x ** int(exponent)
    return jnp.exp(exponent * jnp.log(x))
