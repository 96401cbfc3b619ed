import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, MEMORY = (RNG.normal(size=shape).astype(np.float32) for shape in [(5, 8), (6, 8)])


@eqx.filter_jit
def call(layer, *arguments, **options):
    return layer(X, MEMORY, MEMORY, *arguments, **options)


def test_the_default_is_the_layer_of_equinox():
    arguments = 4, 8, None, None, 3, 6, 5, True, False, True, True, 0.5
    mask = (RNG.random((4, 5, 6)) < 0.5) | np.eye(5, 6, dtype=bool)
    options = {"process_heads": lambda q, k, v: (2 * q, k + 1, v)}
    ours, theirs = (
        call(eqx.nn.inference_mode(kind(*arguments, key=KEY)), mask, **options)
        for kind in (jp.nn.MultiheadAttention, eqx.nn.MultiheadAttention)
    )
    assert_allclose(ours, theirs, atol=1e-6)


def test_grouped_heads_and_dropout():
    layer = jp.nn.MultiheadAttention(4, 8, dropout_p=0.25, num_kv_heads=2, key=KEY)
    output, weights = map(np.asarray, call(layer, key=KEY, return_weights=True))
    q, k, v = (
        (x @ np.asarray(linear.weight).T).reshape(len(x), -1, 2)
        for x, linear in [
            (X, layer.query_proj),
            (MEMORY, layer.key_proj),
            (MEMORY, layer.value_proj),
        ]
    )
    full = np.exp(np.einsum("qhw,khw->hqk", q, k.repeat(2, 1)) / np.sqrt(2))
    full /= full.sum(-1, keepdims=True)
    assert 0.1 < np.mean(weights == 0) < 0.4
    assert_allclose(weights, np.where(weights == 0, 0, full / 0.75), atol=1e-6)
    attended = np.einsum("hqk,khw->qhw", weights, v.repeat(2, 1)).reshape(5, 8)
    assert_allclose(output, attended @ np.asarray(layer.output_proj.weight).T, atol=1e-6)


def test_bad_arguments():
    layer = jp.nn.MultiheadAttention(4, 8, dropout_p=0.25, key=KEY)
    for message, attempt in {
        "needs a `key`": lambda: layer(X, X, X),
        "jax.vmap": lambda: layer(X[None], X, X),
        "must divide": lambda: jp.nn.MultiheadAttention(4, 8, num_kv_heads=3, key=KEY),
        "qk_size": lambda: jp.nn.MultiheadAttention(4, 2, key=KEY),
        "dropout_p": lambda: jp.nn.MultiheadAttention(4, 8, dropout_p=1, key=KEY),
        "a potential": lambda: jp.nn.MultiheadAttention(4, 8, potential=1.5, key=KEY),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()


@pytest.mark.thorough
def test_alpha_is_learned_and_saved(tmp_path):
    def build(alpha):
        potential = jp.LearnedTsallis(jnp.full((4, 1, 1), alpha), 0.5, 2)
        return jp.nn.MultiheadAttention(4, 8, potential=potential, key=KEY)

    wanted = call(build(1.9))
    gradient = eqx.filter_grad(lambda layer: jnp.sum((call(layer) - wanted) ** 2))(build(1.2))
    assert np.all(gradient.potential.logit < 0)
    eqx.tree_serialise_leaves(tmp_path / "layer", build(1.9))
    assert_allclose(call(eqx.tree_deserialise_leaves(tmp_path / "layer", build(1.2))), wanted)
