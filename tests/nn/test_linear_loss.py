"""`linear_loss` against the loss of the whole product, on both of its paths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot._backend.selection import group_maxima, indices_above
from tests.simplex.oracle import SemiBandit

pytestmark = pytest.mark.usefixtures("quick_compilation", "strict_promotion")

# Two blocks, of which the last is padded, and classes that leave a remainder in their groups.
BATCH, CLASSES, WIDTH = (7, 37), 4099, 4
RNG = np.random.default_rng(0)
# From flat rows, which overflow their shortlists, to peaked ones.
X = np.float32(RNG.normal(size=(*BATCH, WIDTH)) * np.geomspace(0.02, 5, BATCH[1])[:, None])
W = np.float32(RNG.normal(size=(CLASSES, WIDTH)))
BIAS = np.float32(np.where(np.arange(CLASSES) % 10 == 3, -np.inf, RNG.normal(size=CLASSES) / 20))
LABELS = np.int32(RNG.integers(CLASSES // 10, size=BATCH) * 10)
# Some labels have the best score or the third best, and some are ignored.
LABELS[:2] = np.argsort(X[:2] @ W.T + BIAS)[[0, 1], :, [-1, -3]]
LABELS[2, ::3] = -1
COTANGENT = np.float32(RNG.normal(size=BATCH))


def in_blocks(potential, x, w, bias, smoothing, labels=LABELS):
    return jp.nn.linear_loss(potential, x, w, labels, bias=bias, label_smoothing=smoothing)


def at_once(potential, x, w, bias, smoothing, labels=LABELS):
    scores = jnp.einsum("...w,cw->...c", x, w) + bias[None, None]
    return potential.loss(scores, labels, label_smoothing=smoothing)


@functools.partial(jax.jit, static_argnums=0)
def both_passes(function, *arguments):
    losses, pullback = jax.vjp(function, *arguments)
    return losses, pullback(COTANGENT)


def assert_close(found, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(b).all()
        assert_allclose(np.float32(a), b, atol=tolerance * np.abs(b).max())


def test_it_is_the_cross_entropy_for_softmax():
    def cross_entropy(x, w):
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ w.T, np.abs(LABELS))
        return jnp.where(LABELS < 0, 0, losses)

    padded = np.where(LABELS[..., None] < 0, np.float32(np.nan), X)
    found = both_passes(lambda x, w: in_blocks(jp.Exponential(), x, w, None, 0.0), padded, W)
    with jax.numpy_rank_promotion("allow"):
        assert_close(found, both_passes(cross_entropy, X, W))


@pytest.mark.parametrize(
    "potential",
    [
        jp.Tsallis(1.5),
        *(
            pytest.param(potential, marks=pytest.mark.thorough)
            for potential in (jp.LearnedTsallis(1.7), jp.Tsallis(0.5), jp.LogBarrier())
        ),
    ],
    ids=["entmax", "learned", "dense", "log-barrier"],
)
def test_it_is_the_loss_of_the_product(potential):
    arguments = potential, X, W, BIAS, np.float32(0.1)
    assert_close(both_passes(in_blocks, *arguments), both_passes(at_once, *arguments), 1e-4)


def test_a_bad_value_under_jit_spoils_the_rows_that_it_reaches():
    run = functools.partial(both_passes, in_blocks, jp.Tsallis(1.5))
    x, w = X.copy(), W.copy()
    x[3, -1, 0], w[7, 0] = np.nan, -np.nan
    assert np.argwhere(np.isnan(run(x, W, BIAS, np.float32(0.1))[0])).tolist() == [[3, 36]]
    assert np.isnan(run(X, w, BIAS, np.float32(0.1))[0][LABELS >= 0]).all()
    assert np.isnan(run(X, W, BIAS, np.float32(1.5))[0][LABELS >= 0]).all()
    masked = np.where(np.arange(CLASSES) == LABELS[3, -1], np.float32(-np.inf), BIAS)
    assert run(X, W, masked, np.float32(0.1))[0][3, -1] == np.inf


@pytest.mark.thorough
def test_a_traced_label_past_the_last_class_is_nan():
    labels = np.where(np.arange(BATCH[1]) == 36, CLASSES, LABELS)
    losses = jax.jit(lambda labels: in_blocks(jp.Tsallis(2.0), X, W, None, 0.0, labels))(labels)
    np.testing.assert_array_equal(np.isnan(losses), labels == CLASSES)


@pytest.mark.thorough
def test_forward_mode_second_derivatives_and_vmap():
    def curvature(function, x):
        def total(x, w):
            return (function(jp.Tsallis(1.5), x, w, BIAS, 0.0) * COTANGENT).sum()

        return jax.jvp(jax.value_and_grad(total, (0, 1)), (x, W), (X[::-1], W[::-1]))

    found, expected = (
        jax.jit(jax.vmap(functools.partial(curvature, function)))(np.stack([X, 2 * X]))
        for function in (in_blocks, at_once)
    )
    assert_close(found, expected, 1e-3)


@pytest.mark.thorough
def test_a_users_potential_gets_its_gradient():
    arguments = SemiBandit(jnp.float32(0.7)), X, W[:5], BIAS[:5], 0.0
    found, expected = (
        both_passes(functools.partial(function, labels=LABELS % 3), *arguments)[1][:4]
        for function in (in_blocks, at_once)
    )
    assert_close(found, expected, 1e-4)


@pytest.mark.thorough
def test_half_precision_is_summed_in_float32():
    x, w = jnp.bfloat16(X), jnp.bfloat16(W)
    found = both_passes(in_blocks, jp.Tsallis(1.5), x, w, BIAS, 0.1)
    expected = both_passes(at_once, jp.Tsallis(1.5), jnp.float32(x), jnp.float32(w), BIAS, 0.1)
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1], 1e-2)


@pytest.mark.thorough
@pytest.mark.parametrize("potential", [jp.Exponential(), jp.Tsallis(1.5)], ids=["dense", "sparse"])
def test_neither_pass_holds_the_scores(potential):
    x, w = (jax.ShapeDtypeStruct((n, 64), jnp.float32) for n in (8192, 16384))
    gradient = jax.grad(lambda x, w: in_blocks(potential, x, w, None, 0.0, np.arange(8192)).sum())
    memory = jax.jit(gradient).lower(x, w).compile().memory_analysis().temp_size_in_bytes
    assert memory < 8192 * 16384 * 4 / 4


@pytest.mark.thorough
def test_export_for_any_number_of_rows():
    def gradient(x, labels):
        return jax.grad(lambda w: in_blocks(jp.Tsallis(1.5), x, w, None, 0.0, labels).sum())(W)

    (n,) = jax.export.symbolic_shape("n")
    shapes = jax.ShapeDtypeStruct((n, WIDTH), X.dtype), jax.ShapeDtypeStruct((n,), LABELS.dtype)
    exported = jax.export.export(jax.jit(gradient), platforms=["cpu", "cuda"])(*shapes)
    assert_close(exported.call(X[0], LABELS[0]), gradient(X[0], LABELS[0]), 1e-4)


def test_the_selection_finds_every_score_above_the_threshold():
    scores, k = np.float32(np.random.default_rng(1).normal(size=(40, 2111))), 16
    # Some rows have their best scores in one group, at the very end, or tied.
    scores[5:10, :2101:191] += 9
    scores[10:15, -3:] += 9
    scores[15:20] = scores[15:20].round(1)
    threshold = -np.sort(-scores)[np.arange(40), np.arange(40) % 20][:, None]
    found, is_all = jax.jit(lambda y: indices_above(y, group_maxima(y, k), threshold, k))(scores)
    above = scores > threshold
    np.testing.assert_array_equal(is_all, above.sum(1) <= k)
    for indices, flags in zip(np.asarray(found)[is_all], above[is_all], strict=True):
        assert sorted(indices[indices >= 0]) == np.flatnonzero(flags).tolist()


def test_no_rows():
    assert jp.nn.linear_loss(jp.Exponential(), X[:0], W, LABELS[:0]).shape == (0, BATCH[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": W.T}, "Transpose"),
        ({"labels": np.float32(LABELS)}, "must be integers"),
        ({"labels": LABELS[0]}, "must be integers of shape"),
        ({"labels": LABELS + CLASSES}, "past the last"),
        ({"bias": BIAS[1:]}, "`bias` must have shape"),
        ({"smoothing": 1.5}, "from 0 to 1"),
        ({"smoothing": COTANGENT}, "give a number"),
        ({"potential": jp.Tsallis(np.full((37, 1), 1.5))}, "same potential for every row"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"potential": jp.Exponential(), "x": X, "w": W, "bias": None, "smoothing": 0.0}
    with pytest.raises(ValueError, match=message):
        in_blocks(**arguments | changes)


@pytest.mark.parametrize("linear", [False, True])
def test_labels_beyond_int32_do_not_wrap_around(linear):
    def loss(labels):
        y, potential = jnp.zeros((2, 3)), jp.Exponential()
        if linear:
            return jp.nn.linear_loss(potential, y, jnp.eye(3), labels)
        return potential.loss(y, labels)

    assert_allclose(loss(np.int64([-(2**63), 1])), [0, np.log(3)], rtol=1e-6)
    assert_allclose(jax.jit(loss)(np.uint32([2**31, 1])), [np.nan, np.log(3)], rtol=1e-6)
