import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from tests.simplex.oracle import tsallis

RNG = np.random.default_rng(0)
QUERY, KEY, VALUE = (
    RNG.normal(size=shape).astype(np.float32) for shape in [(2, 5, 4, 8), *[(2, 6, 2, 8)] * 2]
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.7, "bias": RNG.normal(size=(4, 5, 6)).astype(np.float32)},
        {"mask": (RNG.random((2, 1, 5, 6)) < 0.5) | np.eye(5, 6, dtype=bool)},
        {"local_window_size": (1, 2)},
        {"query_seq_lengths": np.int32([5, 3]), "key_value_seq_lengths": np.int32([2, 6])},
    ],
)
def test_the_default_is_jax_attention(options):
    def with_gradient(function):
        out, pullback = jax.vjp(lambda *x: function(*x, **options), QUERY, KEY, VALUE)
        return out, *pullback(QUERY)

    ours, theirs = map(with_gradient, (jp.nn.attention, jax.nn.dot_product_attention))
    for mine, other in zip(ours, theirs, strict=True):
        assert_allclose(mine, other, atol=1e-5)


def test_each_head_has_its_own_alpha():
    alpha = jnp.array([0.5, 1, 1.5, 2])
    potential = jp.Tsallis(alpha[:, None, None])
    out = jp.nn.attention(QUERY[0], KEY[0], VALUE[0], potential=potential, scale=1, is_causal=True)
    for head in range(4):
        weights = tsallis(KEY[0, :4, head // 2] @ QUERY[0, 3, head], alpha[head])
        assert_allclose(out[3, head], weights @ VALUE[0, :4, head // 2], atol=1e-5)


def test_a_query_with_no_key_gets_zeros():
    inputs = (jnp.asarray(x, jnp.float16) for x in (QUERY, KEY, VALUE))
    bias = jnp.zeros((5, 6), jnp.float16).at[0].set(jnp.finfo(jnp.float16).min)
    out = jp.nn.attention(*inputs, bias, potential=jp.Tsallis(1.5))
    assert out.dtype == jnp.float16 and not out[:, 0].any() and out[:, 1].any()


def test_bad_shapes_are_named():
    with pytest.raises(ValueError, match="groups divides heads"):
        jp.nn.attention(QUERY[:, :, :3], KEY, VALUE)
    with pytest.raises(ValueError, match="`mask` of shape"):
        jp.nn.attention(QUERY, KEY, VALUE, mask=np.ones((6, 5), bool))
