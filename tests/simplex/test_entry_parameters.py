"""Potentials whose parameters differ between the entries of a row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
RATES = RNG.uniform(0.3, 3, 20).astype(np.float32)
# Enough scores for the fast solvers, which must stand aside.
Y = RNG.normal(size=(30, 20)).astype(np.float32)
Y[0, 1:] = -np.inf


class ByPsi(jp.Potential):
    rates: jax.Array

    def psi(self, u):
        return jnp.exp(self.rates * u)


class ByInverse(jp.Potential):
    rates: jax.Array

    def inverse(self, z):
        return jnp.log(z) / self.rates


def exact(y, rates=RATES):
    def entries(shift):
        return np.exp(rates * (np.float64(y) + shift))

    return entries(brentq(lambda shift: entries(shift).sum() - 1, -50, 50, xtol=1e-13))


@pytest.mark.parametrize("kind", [ByPsi, ByInverse])
def test_a_row_has_one_normaliser(kind):
    assert_allclose(kind(jnp.array(RATES)).probabilities(Y), list(map(exact, Y)), atol=1e-6)


def test_top_k_keeps_each_parameter_with_its_entry():
    weights, indices = jax.jit(lambda p: p.top_k(Y[:3], 3))(ByPsi(jnp.array(RATES)))
    assert indices[0].tolist() == [0, -1, -1] and weights[0].tolist() == [1, 0, 0]
    for row in 1, 2:
        kept = np.argsort(-Y[row])[:3]
        assert indices[row].tolist() == kept.tolist()
        assert_allclose(weights[row], exact(Y[row, kept], RATES[kept]), atol=1e-6)
