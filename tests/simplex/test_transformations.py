"""Potentials, attention and mirror descent as parts of other JAX programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxpot as jp
from tests.simplex.oracle import SemiBandit, Softplus

pytestmark = pytest.mark.usefixtures("quick_compilation")

Y = np.random.default_rng(0).normal(size=(2, 5)).astype(np.float32)


def learned_loss(y):
    return jp.Tsallis(1.3 + y[:, 0] ** 2).loss(y, jnp.argmax(y, 1))


def every_option(y):
    options = {"prior": 1 + y[0] ** 2, "floor": 0.01, "cap": 0.9, "where": y[0] < 9}
    potential = jp.Hybrid([jp.Tsallis(0.5), jp.LogBarrier()], 1 + y[0, :2] ** 2)
    return potential.log_probabilities(y, total=2 + 0 * y[:, 0], **options)


def attention(y):
    x = jnp.stack([y, y * y], -1)[:, :, None]
    lengths = jnp.argmax(y, 1) + 1
    options = {"bias": y[0], "is_causal": True, "key_value_seq_lengths": lengths}
    return jp.nn.attention(x, x, x, potential=jp.Tsallis(1.5), **options)


def descent(y):
    optimizer, p = jp.mirror_descent(jp.Tsallis(2.0), y[0, 0] ** 2), jax.nn.softmax(y)
    return optimizer.update(y, optimizer.init(p), p)[0]


PROGRAMS = {
    "learned loss": learned_loss,
    "every option": every_option,
    "own potential": lambda y: Softplus().normalizer(y),
    "attention": attention,
    "descent": descent,
}


def with_gradient(name):
    return jax.jit(jax.value_and_grad(lambda y: (PROGRAMS[name](y) ** 2).sum()))


@pytest.mark.parametrize("name", PROGRAMS)
def test_export_for_any_batch_size_under_strict_promotion(name):
    """`export` refuses a host callback, so this also shows that there is none."""
    scores = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), 5), jnp.float32)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        exported = jax.export.export(with_gradient(name), platforms=["cpu", "cuda"])(scores)
    if name in ("learned loss", "attention"):
        for ours, theirs in zip(exported.call(Y), with_gradient(name)(Y), strict=True):
            assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", ["batch, 20000", "batch, n"])
def test_export_of_long_rows_and_of_any_length(shape):
    scores = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    exported = jax.export.export(jax.jit(lambda y: jp.Tsallis(2).loss(y, jnp.argmin(y, 1))))(scores)
    y = np.float32([np.r_[0, np.ones(4), np.full(19995, 0.5)]] * 3)
    assert_allclose(exported.call(y), 1 + 3 / 8, rtol=1e-6)


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, pytest.param(jnp.float32, marks=pytest.mark.thorough)]
)
def test_every_method_under_strict_promotion(dtype, float64):
    def methods(potential, y):
        on_rows = potential.dual, potential.regularizer, potential.log_probabilities
        values = [method(y) for method in on_rows]
        values += [potential.loss(y, y[0]), potential.loss(y, 1), potential.divergence(y, y[0])]
        values += [potential.sample(jax.random.key(0), y, (3, 2)).astype(dtype)]
        return sum(value.sum() for value in values)

    potentials = [jp.Exponential(), jp.Tsallis(1.3), jp.LearnedTsallis(jnp.full(2, 1.5))]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for potential in *potentials, jp.LogBarrier(), SemiBandit(jnp.array(1.0)):
            jax.eval_shape(jax.grad(methods, (0, 1)), potential, jnp.ones((2, 300), dtype))


BAD = {
    "alpha": (lambda y, x: jp.Tsallis(2 - x).probabilities(y), "alpha"),
    "label": (lambda y, x: jp.Tsallis(2).loss(y, (2 * x).astype(int)), "past the last"),
    "softmax label": (lambda y, x: jp.Exponential().loss(y, (2 * x).astype(int)), "past the last"),
    "total": (lambda y, x: jp.Tsallis(1.5).normalizer(y, total=3 - x), "total"),
    "cap": (lambda y, x: jp.Tsallis(2).probabilities(y, total=x, cap=0.5), "cannot reach"),
    "prior": (lambda y, x: jp.Exponential().regularizer(y**2, prior=2 - x[:, None]), "prior"),
    "no root": (lambda y, x: SemiBandit().probabilities(y, total=2 * x), "rise far enough"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_raises_if_known_and_makes_its_row_nan_if_traced(name):
    (call, message), x = BAD[name], jnp.array([0.7, 3.0])

    def total(y, x):
        return (call(y, x) * 2).sum(), call(y, x)

    gradient, value = jax.jit(jax.grad(total, has_aux=True))(Y, x)
    for result in value, gradient:
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()
    with pytest.raises(ValueError, match=message):
        jax.grad(total, has_aux=True)(Y, x)


def test_a_bad_potential_raises_in_attention_unless_traced():
    potential, x = jax.tree.map(jnp.negative, jp.Tsallis(jnp.array(1.5))), jnp.ones((2, 1, 2))
    with pytest.raises(ValueError, match="alpha"):
        jp.nn.attention(x, x, x, potential=potential)
    assert_array_equal(jax.jit(lambda p: jp.nn.attention(x, x, x, potential=p))(potential), np.nan)
