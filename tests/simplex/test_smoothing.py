"""Smoothed labels, against optax and against the same target written out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")

Y = np.float32(np.random.default_rng(0).normal(size=(4, 6)))
LABELS = np.int32([0, 5, 2, 2])


def test_softmax_gives_the_cross_entropy_less_the_entropy_of_the_target():
    q = optax.smooth_labels(jnp.eye(6)[LABELS], 0.2)
    expected = optax.softmax_cross_entropy(Y, q) + (q * np.log(q)).sum(-1)
    for target in LABELS, jnp.eye(6)[LABELS]:
        assert_allclose(jp.Exponential().loss(Y, target, label_smoothing=0.2), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("potential", "options"),
    [
        (jp.Tsallis(2.0), {"total": 2.0}),
        pytest.param(jp.LearnedTsallis(1.3), {}, marks=pytest.mark.thorough),
        pytest.param(jp.LogBarrier(), {}, marks=pytest.mark.thorough),
        pytest.param(jp.Tsallis(1.5), {"prior": np.arange(1.0, 7)}, marks=pytest.mark.thorough),
    ],
    ids=["total", "learned", "log-barrier", "prior"],
)
def test_it_is_spread_over_the_unmasked_entries(potential, options):
    y, labels = Y + 1e4, np.int32([0, 5, 2, -1])
    y[1, :2] = -np.inf, np.finfo(np.float32).min
    unmasked = y > 0

    def smoothed(potential, y, share):
        return potential.loss(y, labels, label_smoothing=share, **options).sum()

    def written_out(potential, y, share):
        q = (1 - share) * jnp.eye(6)[labels] + share * unmasked / unmasked.sum(1, keepdims=True)
        q *= options.get("total", 1)
        return potential.loss(y[:3] - 1e4, q[:3], where=unmasked[:3], **options).sum()

    found, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(potential, y, 0.3))
        for f in (smoothed, written_out)
    )
    for a, b in zip(found, expected, strict=True):
        assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def test_a_share_outside_the_unit_interval_is_refused():
    with pytest.raises(ValueError, match="`label_smoothing` must be from 0 to 1"):
        jp.Exponential().loss(Y, LABELS, label_smoothing=-0.1)
