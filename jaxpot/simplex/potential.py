"""The base class of the potentials."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxpot.simplex.newton import bracketed_newton


def _with_slope(function, x):
    return jax.jvp(function, (x,), (jnp.ones_like(x),))


def _implicit(function, solve, value):
    root = jax.lax.stop_gradient(solve(jax.lax.stop_gradient(value)))
    at, slope = _with_slope(function, root)
    drift = (value - at) / jax.lax.stop_gradient(slope)
    drift = jnp.where(jnp.isfinite(drift), drift, 0)
    return root + (drift - jax.lax.stop_gradient(drift))


class Potential(eqx.Module):
    """An increasing function psi. Subclass it with `psi` alone or `inverse` alone."""

    @property
    def bound(self):
        return math.inf

    def psi(self, u):
        u = jnp.asarray(u, jnp.result_type(u, 1.0))
        frozen = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, self)

        def solve(u):
            function = lambda t: _with_slope(lambda t: frozen.inverse(jnp.exp(t)), t)  # noqa: E731
            edge = -math.log(jnp.finfo(u.dtype).tiny)
            start = jnp.full_like(u, -1)
            return jnp.exp(bracketed_newton(function, -edge, edge, start, total=u).value)

        return _implicit(self.inverse, solve, u)

    def inverse(self, z):
        z = jnp.asarray(z, jnp.result_type(z, 1.0))
        start = jnp.full_like(z, min(0.0, self.bound - 1))
        return bracketed_newton(self.psi_and_slope, -jnp.inf, self.bound, start, total=z).value

    def psi_and_slope(self, u):
        """psi and its derivative."""
        return _with_slope(self.psi, u)

    def primal(self, z):
        nodes, weights = np.polynomial.legendre.leggauss(32)
        t = (nodes + 1) / 2
        z = jnp.asarray(z)
        return z * jnp.sum(self.inverse(z[..., None] * t**4) * 2 * t**3 * weights, -1)

    def conjugate(self, u):
        z = self.psi(u)
        return u * z - self.primal(z)

    def newton_step(self, mass, slope, total):
        """What to subtract from the normaliser, given the mass and its slope there."""
        return jnp.log(mass / total) * mass / slope

    def _solve(self, y, axis, total, floor, cap):
        y = jnp.asarray(y, jnp.result_type(y, 1.0))
        top = y.max(axis, keepdims=True)
        x, n = y - top, y.shape[axis]

        def entries(shift):
            u = x + shift
            p, s = self.psi_and_slope(jnp.minimum(u, self.bound))
            clipped = jnp.clip(p, floor, cap)
            return clipped, jnp.where(clipped == p, s, 0)

        def sums(shift):
            return tuple(term.sum(axis, keepdims=True) for term in entries(shift))

        lower = self.inverse(jnp.full_like(top, total / n))
        upper = lower - x.min(axis, keepdims=True)
        root = bracketed_newton(sums, lower, upper, lower, total=total, step=self.newton_step)
        return entries(root.value)[0], (root.value - top).squeeze(axis)

    def probabilities(self, y, *, axis=-1, total=1.0, floor=None, cap=None):
        return self._solve(y, axis, total, floor, cap)[0]

    def normalizer(self, y, *, axis=-1, total=1.0, floor=None, cap=None):
        return self._solve(y, axis, total, floor, cap)[1]
