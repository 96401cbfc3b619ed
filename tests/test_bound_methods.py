"""`jax.jit` takes the bound methods of the package's modules, though they hold arrays."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpot as jp
from jaxpot._module import Module

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_every_public_module_has_the_base_class():
    spaces = [jp, *(x for name in jp.__all__ if inspect.ismodule(x := getattr(jp, name)))]
    public = [getattr(space, name) for space in spaces for name in space.__all__]
    modules = [x for x in public if inspect.isclass(x) and issubclass(x, eqx.Module)]
    assert modules and [x for x in modules if not issubclass(x, Module)] == []


def test_each_instance_gets_its_own_program():
    for alpha, expected in (2.0, 0.75), (1.0, 0.622459):
        p = jax.jit(jp.Tsallis(jnp.array(alpha)).probabilities)(jnp.array([1, 0.5]))
        np.testing.assert_allclose(p[0], expected, rtol=1e-5)


def test_a_method_is_traced_once_for_an_instance():
    traces = []

    class Counted(jp.Potential):
        gain: jax.Array

        def psi(self, u):
            traces.append(u)
            return jnp.exp(self.gain * u)

    potential = Counted(jnp.ones(2))
    first, second = jax.jit(potential.psi), jax.jit(potential.psi)
    first(0.0), second(1.0)
    assert len(traces) == 1


def test_a_method_is_still_a_pytree():
    method = jp.Tsallis(jnp.array(2.0)).psi
    assert jax.tree.leaves(method) == [2.0]
    assert eqx.filter_jit(method)(-0.5) == 0.5
