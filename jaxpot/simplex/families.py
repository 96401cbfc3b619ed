"""The potentials with closed forms."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from jaxpot.simplex.potential import Potential


class Exponential(Potential):
    def psi(self, u):
        return jnp.exp(u)

    def inverse(self, z):
        return jnp.log(z)

    def primal(self, z):
        return xlogy(z, z) - z


class Tsallis(Potential):
    alpha: float | jax.Array

    @property
    def bound(self):
        return jnp.where(self.alpha < 1, 1 / jnp.abs(1 - jnp.asarray(self.alpha)), jnp.inf)

    def psi(self, u):
        if self.alpha == 1:
            return jnp.exp(u)
        if self.alpha == 0.5:
            return 4 / (2 - u) ** 2
        return jnp.maximum(1 + (self.alpha - 1) * u, 0) ** (1 / (self.alpha - 1))

    def inverse(self, z):
        if self.alpha == 1:
            return jnp.log(z)
        if self.alpha == 0.5:
            return 2 - 2 / jnp.sqrt(z)
        return (z ** (self.alpha - 1) - 1) / (self.alpha - 1)

    def primal(self, z):
        if self.alpha == 1:
            return xlogy(z, z) - z
        return (z**self.alpha / self.alpha - z) / (self.alpha - 1)

    def newton_step(self, mass, slope, total):
        return -self.inverse(total / mass) * mass / slope


class LogBarrier(Potential):
    @property
    def bound(self):
        return 0.0

    def psi(self, u):
        return 1 / jnp.abs(u)

    def inverse(self, z):
        return -1 / z

    def primal(self, z):
        return -jnp.log(z)

    def newton_step(self, mass, slope, total):
        return (mass / total - 1) * mass / slope
