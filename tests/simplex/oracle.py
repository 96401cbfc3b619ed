"""Potentials for the tests, and a high-precision solver that shares no code with jaxpot."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np

import jaxpot as jp

Y = [1, 0.625, 0.5, -3]


class Softplus(jp.Potential):
    sharpness: float | jax.Array = 1.0

    def psi(self, u):
        return jax.nn.softplus(self.sharpness * u)


class SemiBandit(jp.Potential):
    gain: float | jax.Array = 1.0

    def inverse(self, z):
        return -0.5 / jnp.sqrt(z) - self.gain * (1 + jnp.log1p(-z))


def tsallis(y, alpha, total=1, prior=1, floor=0, cap=np.inf):
    """P by bisection in 60 digits. Equal entries are evaluated once, so rows may be long."""
    table = np.stack(np.broadcast_arrays(np.asarray(y, float), prior, floor, cap), 1)
    table, back, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    with mpmath.workdps(60):
        d, top = mpmath.mpf(float(alpha)) - 1, table[-1, 0]
        rows = [(mpmath.mpf(score) - top, *rest) for score, *rest in table.tolist()]

        def psi(u):
            if d == 0:
                return mpmath.exp(min(u, 1000))
            return (1 + d * u) ** (1 / d) if 1 + d * u > 0 else mpmath.inf if d < 0 else 0

        def entries(shift):
            return [min(max(w * psi(x + shift), low), high) for x, w, low, high in rows]

        low, high = mpmath.mpf(-1e9), mpmath.mpf(1e9)
        for _ in range(200 if d > 1 else 100):
            middle = (low + high) / 2
            mass = mpmath.fdot(counts.tolist(), entries(middle))
            low, high = (middle, high) if mass < total else (low, middle)
        return np.array(entries(high), float)[back.ravel()]
