"""The CPU's tuning engages, and a GPU's fixed number of steps suffices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpot as jp
from jaxpot._backend.tuning import is_tuned
from jaxpot.simplex import newton


def program(alpha, shape, platform):
    """The text of both passes of P, as they are handed to that platform's compiler."""

    def both_passes(y):
        p, pullback = jax.vjp(jp.Tsallis(alpha).probabilities, y)
        return p, pullback(y)

    traced = jax.jit(both_passes).trace(jax.ShapeDtypeStruct(shape, jnp.float32))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.oracle
def test_the_tuning_engages_on_a_cpu_only():
    signs = {
        "groups": "4x32x2048xf32",
        "best groups": "top_k",
        "long rows in pieces": "4x2x32768xf32",
        "sums side by side": "4x2x512xf32",
        "mask afterwards": "is_finite",
    }
    for platform in "cpu", "cuda":
        text = program(2.0, (4, 65536), platform)
        found = {name for name, sign in signs.items() if sign in text}
        assert found == (set(signs) if platform == "cpu" and is_tuned() else set())


def test_a_cpu_stores_no_terms_of_a_pass():
    if jax.default_backend() != "cpu" or not is_tuned() or jax.__version_info__ < (0, 11):
        pytest.skip("only a newer XLA streams these sums, on a CPU")
    y = jax.ShapeDtypeStruct((64, 4096), jnp.float32)
    compiled = jax.jit(jp.Tsallis(2.0).probabilities).lower(y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < y.size


def test_a_gpu_loops_only_in_the_fallback():
    # One search, and one repair after it. A loop of steps or a check of the gradient would add one.
    assert len(re.findall("stablehlo.while", program(2.0, (4, 512), "cuda"))) == 2
    # Beyond alpha = 2 there is no fallback, since bisection cannot fail.
    assert "stablehlo.while" not in program(3.0, (4, 512), "cuda")


@pytest.mark.parametrize("alpha", [1.0, 1.5])
def test_a_gpu_has_the_same_loss_without_the_closed_form(alpha, monkeypatch, quick_compilation):
    y, labels = np.float32(np.random.default_rng(0).normal(size=(4, 9))), np.array([0, 3, -1, 8])
    y[:, 5] = -np.inf

    def loss(y):
        return jp.Tsallis(alpha).loss(y, labels, label_smoothing=0.1)

    assert "gather" not in jax.jit(loss).trace(y).lower(lowering_platforms=("cuda",)).as_text()
    expected = loss(y)
    monkeypatch.setenv("JAXPOT_PLAIN", "1")
    jax.clear_caches()
    np.testing.assert_allclose(loss(y), expected, rtol=1e-5)
    jax.clear_caches()


@pytest.fixture(scope="module")
def without_fallback(quick_compilation):
    """Run a GPU's program, in which any row that the fixed steps leave unsolved becomes NaN."""

    def give_up(equation, x, converged):
        return newton._as_root(equation, jnp.where(converged, x, jnp.nan))

    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXPOT_PLAIN", "1")
        patch.setattr(newton, "_search", give_up)
        yield
    jax.clear_caches()


@pytest.mark.parametrize("n", [64, 4096])
@pytest.mark.parametrize("alpha", [1.5, 2.0, *jnp.array([0.5, 1.1, 1.7, 1.95])], ids=repr)
def test_the_fixed_steps_suffice_at_every_scale(alpha, n, without_fallback):
    rng, scales = np.random.default_rng(0), np.geomspace(1e-3, 100, 16)[:, None, None]
    shape = 16, 2**13 // n, n
    y = np.float32(scales * np.stack([rng.normal(size=shape), rng.laplace(size=shape)]))
    np.testing.assert_allclose(jp.Tsallis(alpha).probabilities(y).sum(-1), 1, atol=1e-5)
