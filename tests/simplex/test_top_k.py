import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxpot as jp
from tests.simplex.oracle import tsallis

pytestmark = pytest.mark.usefixtures("quick_compilation", "strict_promotion")

# Enough rows for a CPU to use insertion at k = 3. Rounding makes ties, and zeros of both signs.
Y = np.random.default_rng(0).normal(size=(24, 20)).round(1).astype(np.float32)
Y[0] = -np.abs(Y[0])
Y[0, :2] = -0.0, 0.0


def largest(y, k):
    indices = np.argsort(-y, kind="stable")[:, :k]
    return np.take_along_axis(y, indices, 1), indices


@pytest.mark.parametrize("k", [3, 20])
def test_softmax_of_the_largest_with_its_gradient(k):
    order = largest(Y, k)[1]

    def with_gradient(route):
        weights, pullback, indices = jax.vjp(route, Y, has_aux=True)
        return weights, indices, *pullback(weights)

    ours = jax.jit(lambda: with_gradient(lambda y: jp.Exponential().top_k(y, k)))()
    theirs = jax.jit(
        lambda: with_gradient(lambda y: (jax.nn.softmax(jnp.take_along_axis(y, order, 1)), order))
    )()
    for mine, expected in zip(ours, theirs, strict=True):
        assert_allclose(mine, expected, atol=1e-6)


def test_an_alpha_for_each_row():
    alphas = np.linspace(1.2, 2, len(Y), dtype=np.float32)
    weights, _ = jp.Tsallis(alphas[:, None]).top_k(Y, 3)
    for row, scores, alpha in zip(weights, largest(Y, 3)[0], alphas, strict=True):
        assert_allclose(row, tsallis(scores, alpha), atol=1e-6)


@pytest.mark.parametrize("k", [3, 5])
def test_masks_and_nan(k):
    y, where = Y.copy(), np.ones(Y.shape, bool)
    where[1, 2:], where[2], y[1, 5], y[3, 7] = False, False, np.nan, -np.nan
    weights, indices = map(np.asarray, jp.Exponential().top_k(y, k, where=where))
    assert sorted(indices[1]) == [-1] * (k - 2) + [0, 1] and (indices[2] == -1).all()
    assert_allclose(weights.sum(1)[:6], [1, 1, 0, np.nan, 1, 1], atol=1e-6)
    assert_array_equal(weights[indices < 0], 0)


def test_options_apply_to_the_kept_entries():
    y = jnp.array([[0.0, 9.0, -5.0, 0.0], [-5.0, 0.0, 9.0, 0.5]], jnp.bfloat16)
    options = {"total": np.array([1.0, 2.0]), "cap": np.array([1, 0.5, 1, 1]), "floor": 0.25}
    weights, indices = jp.Tsallis(2.0).top_k(y, 3, **options)
    assert weights.dtype == y.dtype and indices.tolist() == [[1, 0, 3], [2, 3, 1]]
    assert weights.tolist() == [[0.5, 0.25, 0.25], [1, 0.75, 0.25]]


def test_another_axis():
    weights, indices = jp.Exponential().top_k(Y.T[None], 3, axis=1)
    assert_array_equal(indices[0].T, largest(Y, 3)[1])
    assert_allclose(weights[0].T, jax.nn.softmax(largest(Y, 3)[0]), atol=1e-6)


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (0, {}, "`k`"),
        (21, {}, "`k`"),
        (3, {"prior": 1.0}, "prior"),
        (3, {"axis_name": "x"}, "axis_name"),
        (3, {"cap": 0.3}, "cannot reach"),
    ],
)
def test_bad_arguments(k, options, message):
    with pytest.raises(ValueError, match=message):
        jp.Exponential().top_k(Y, k, **options)
