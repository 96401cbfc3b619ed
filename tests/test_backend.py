"""Each tuned helper engages on a CPU, gives the plain result, and can be done without."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxpot._backend import barriers, exp_log, host_gradient, short_axes, tuning, unrolling
from tests.test_programs import ENVIRONMENT

X = np.random.default_rng(0).uniform(0.01, 1, (4, 128)).astype(np.float32)


def halve_twice(x):
    return tuning.by_platform(
        cpu=lambda: jax.lax.fori_loop(0, 2, lambda _, x: x / 2, x),
        plain=lambda: unrolling.unrolled(lambda x: x / 2, x, 2),
    )


# The helper, its value in NumPy, and an operation that only one of its two forms has.
HELPERS = {
    "fusion_barrier": (barriers.fusion_barrier, lambda x: x, "tuned: optimization_barrier"),
    "exp": (
        lambda x: exp_log.exp_of_negative(-9 * x),
        lambda x: np.exp(-9 * x),
        "plain: exponential",
    ),
    "log1p": (exp_log.log1p_of_fraction, np.log1p, "plain: log"),
    "log": (exp_log.finite_log, np.log, "plain: log"),
    "reduce_axis": (
        lambda x: short_axes.reduce_axis(x, 0, "logsumexp")[0],
        np.logaddexp.reduce,
        "plain: reduce",
    ),
    "concatenate_rows": (
        lambda x: short_axes.concatenate_rows([x[1:2], x[:1]]),
        lambda x: x[[1, 0]],
        "plain: concatenate",
    ),
    "by_platform": (halve_twice, lambda x: x / 4, "tuned: while"),
}
FOR_CPUS_ALONE = HELPERS.keys() - {"reduce_axis", "concatenate_rows"}


def form(name, platform="cpu"):
    """Whether the helper is lowered "tuned" or "plain"."""
    helper, _, mark = HELPERS[name]
    owner, operation = mark.split(": ")
    traced = jax.jit(lambda x: helper(x)).trace(X)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return owner if f"stablehlo.{operation}" in text else ({"tuned", "plain"} - {owner}).pop()


@pytest.fixture(autouse=True)
def _tuning_is_on(monkeypatch):
    monkeypatch.delenv("JAXPOT_PLAIN", raising=False)


def test_this_jax_has_been_tested():
    assert tuning.is_tuned(), "run the tests and benchmarks, then widen tuning.TESTED_JAX"


@pytest.mark.parametrize("name", HELPERS)
def test_a_helper_is_tuned_unless_told_otherwise(name, monkeypatch):
    helper, oracle, _ = HELPERS[name]
    for setting, expected in ("0", "tuned"), ("1", "plain"):
        monkeypatch.setenv("JAXPOT_PLAIN", setting)
        assert form(name) == expected
        assert_allclose(jax.jit(lambda x: helper(x))(X), oracle(X.astype(float)), 2e-6, 3e-7)


@pytest.mark.parametrize("version", [(0, 9, 9), (*tuning.TESTED_JAX[1], 0), (1, 0, 0)])
def test_an_untested_jax_is_plain(version, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    assert {form(name) for name in HELPERS} == {"plain"}


def test_a_gpu_gets_none_of_the_cpus_tuning():
    assert {form(name, "cuda") for name in FOR_CPUS_ALONE} == {"plain"}


@pytest.mark.parametrize("name", ["fusion_barrier", "exp", "log1p", "log", "reduce_axis"])
def test_a_tuned_helper_has_the_plain_derivative_under_vmap(name):
    helper, oracle, _ = HELPERS[name]
    x = X.astype(float)
    expected = (oracle(x + 1e-7) - oracle(x - 1e-7)).sum() / 2e-7
    gradients = jax.jit(jax.vmap(jax.grad(lambda x: helper(x).sum())))(np.stack([X, X]))
    assert_allclose(gradients.sum((1, 2)), expected, rtol=1e-4)


def test_cond_on_any_stays_a_branch_under_vmap():
    def choose(x):
        return unrolling.cond_on_any(x > 0, lambda: x + 1, lambda: x)

    assert "cond" in str(jax.make_jaxpr(jax.vmap(choose))(X))
    assert jax.vmap(choose)(jnp.array([-1, 1])).tolist() == [0, 2]
    assert jax.vmap(choose)(jnp.array([-1, -2])).tolist() == [-1, -2]


def test_without_its_primitive_a_host_gradient_keeps_its_value(monkeypatch):
    def moved():
        raise ImportError

    monkeypatch.setattr(host_gradient, "_primitive", moved)
    assert_allclose(
        jax.jit(lambda x: host_gradient.gradient_on_host(np.exp, x))(X[0]), np.exp(X[0])
    )
    with pytest.raises(NotImplementedError, match="has moved"):
        host_gradient.gradient_on_host(np.multiply, X[0], X[1])


@pytest.mark.thorough
def test_moved_modules_cost_no_import_and_no_answer():
    program = """
import sys, equinox, jax, optax
for name in "extend.core experimental.xla_metadata experimental.custom_partitioning".split():
    sys.modules[f"jax.{name}"] = None
import jaxpot as jp
for name in jp.__all__:
    getattr(jp, name)
print(jp.Tsallis(2.0).probabilities(jax.numpy.array([1.0, 0.5, -1.0])).round(2))
scopes, states, energies = jp.ising([[0, 1]], 0.0)
print(f"{jp.diffuse(jp.RegionGraph(scopes, states), energies, 1).log_partition:.3f}")
"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.stdout.split() == ["[0.75", "0.25", "0.", "]", "1.386"], done.stderr
