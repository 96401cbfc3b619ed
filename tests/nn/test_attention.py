import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxpot as jp
from jaxpot._backend import score_blocks
from jaxpot.nn import attention_blocks
from tests.simplex.oracle import tsallis

pytestmark = pytest.mark.usefixtures("quick_compilation")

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
    with pytest.raises(ValueError, match="`local_window_size`"):
        jp.nn.attention(QUERY, KEY, VALUE, local_window_size=(1, 2, 3))
    with pytest.raises(ValueError, match="a potential"):
        jp.nn.attention(QUERY, KEY, VALUE, potential=1.5)


def test_a_traced_window_may_be_causal():
    def attend(function, size):
        return function(QUERY, KEY, VALUE, is_causal=True, local_window_size=size)

    ours = jax.jit(attend, static_argnums=0)(jp.nn.attention, 2)
    assert_allclose(ours, attend(jax.nn.dot_product_attention, 2), atol=1e-5)


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of a few queries, on sequences as short as these."""
    monkeypatch.setattr(attention_blocks, "_SHORT", 2)
    monkeypatch.setattr(attention_blocks, "_FEW_BLOCKS", 0)
    limits = score_blocks.BlockLimits(scores=100, queries=3, splits_heads=True)
    monkeypatch.setattr(score_blocks, "_CPU", limits)
    monkeypatch.setattr(score_blocks, "_PLAIN", limits)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


# No other test has these shapes, so no program with other blocks is in the cache.
LONG = normal(2, 19, 4, 3), normal(2, 23, 2, 3), normal(2, 23, 2, 3)[::-1]
LONG_MASK = (normal(2, 1, 19, 23) > -1) | np.eye(19, 23, dtype=bool)


def with_gradients(function, *inputs):
    def run(*inputs):
        out, pullback = jax.vjp(function, *inputs)
        return out, pullback(jnp.cos(jnp.arange(out.size)).reshape(out.shape))

    return jax.tree.leaves(jax.jit(run)(*inputs))


def assert_same(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert_allclose(mine, other, atol=2e-5, equal_nan=False)


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "query_seq_lengths": np.int32([19, 7])},
        {"local_window_size": (2, 1), "mask": LONG_MASK},
        thorough({}),
        thorough({"local_window_size": (9, 6), "key_value_seq_lengths": np.int32([23, 12])}),
    ],
)
def test_blocks_give_jax_attention(options, small_blocks):
    functions = jp.nn.attention, jax.nn.dot_product_attention
    inputs = *LONG, normal(4, 19, 23)
    assert_same(*(with_gradients(functools.partial(f, **options), *inputs) for f in functions))


class Scaled(jp.Potential):
    temperature: jax.Array

    def psi(self, u):
        return jnp.exp(u / self.temperature)


@pytest.mark.parametrize(
    "potential",
    [
        jp.LearnedTsallis(np.linspace(1.1, 1.9, 4)[:, None, None]),
        thorough(jp.Tsallis(np.linspace(0.5, 2.5, 19)[:, None])),
        thorough(Scaled(np.float32([1, 2, 3, 4])[:, None, None])),
        thorough(Scaled(1 + normal(19, 1) ** 2)),
    ],
)
def test_blocks_apply_the_weights_that_are_returned(potential, small_blocks):
    options = {"dropout_rate": 0.3, "dropout_key": jax.random.key(0), "local_window_size": 2}

    def in_blocks(potential, *inputs):
        return jp.nn.attention(*inputs, potential=potential, **options)

    def by_weights(potential, query, key, value):
        inputs = query, key, value
        _, weights = jp.nn.attention(*inputs, potential=potential, return_weights=True, **options)
        return jnp.einsum("bhts,bshw->bthw", weights, jnp.repeat(value, 2, 2))

    assert_same(*(with_gradients(f, potential, *LONG) for f in (in_blocks, by_weights)))


@pytest.mark.thorough
def test_blocks_under_vmap_and_in_second_derivatives(small_blocks):
    def curvature(function):
        def energy(x):
            return (jax.vmap(functools.partial(function, is_causal=True))(*x) ** 2).sum()

        return jax.jit(lambda x: jax.jvp(jax.grad(energy), (x,), (x,))[1])(LONG)

    for ours, theirs in zip(
        *map(curvature, (jp.nn.attention, jax.nn.dot_product_attention)), strict=True
    ):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["lengths", thorough("mask"), thorough("bias")])
def test_padding_is_never_read(how):
    allowed = (np.arange(5) < 3)[:, None] & (np.arange(6) < 4)
    options = {
        "lengths": {"query_seq_lengths": 3, "key_value_seq_lengths": 4},
        "mask": {"mask": allowed},
        "bias": {"bias": np.where(allowed, 0, -np.inf)},
    }[how]
    attend = functools.partial(jp.nn.attention, potential=jp.Tsallis(1.5), **options)
    query, key, value = QUERY.copy(), KEY.copy(), VALUE.copy()
    query[:, 3:] = key[:, 4] = value[:, 5] = np.nan
    key[:, 5], value[:, 4] = np.inf, -np.inf
    clean = with_gradients(attend, QUERY, KEY, VALUE)
    assert_same(with_gradients(attend, query, key, value), clean)


def test_padding_stays_out_of_a_gradient_in_one_argument():
    def output(query, scale):
        key, value = np.float32([[0, 1, np.nan], [0, 4, np.nan]])[..., None, None]
        options = {"potential": jp.Tsallis(2.0), "scale": scale, "key_value_seq_lengths": 2}
        return jp.nn.attention(query.reshape(1, 1, 1), key, value, **options).sum()

    # Sparsemax gives the second key the weight (1 + scale * query) / 2.
    for argument, expected in enumerate([1, 2]):
        assert_allclose(jax.jit(jax.grad(output, argument))(1.0, 0.5), expected, rtol=1e-6)


def test_nan_reaches_just_the_queries_that_see_it():
    key, value = KEY.copy(), VALUE.copy()
    key[0, 2, 0, 0] = value[1, 3, 1, 0] = np.nan
    expected = np.zeros(QUERY.shape, bool)
    expected[0, 2:, :2] = expected[1, 3:, 2:] = True
    assert_array_equal(np.isnan(jp.nn.attention(QUERY, key, value, is_causal=True)), expected)


@pytest.mark.parametrize("shared", [False, True])
def test_dropout_drops_weights_independently(shared):
    x = np.zeros((2, 200, 2, 1), np.float32)
    options = {"dropout_key": jax.random.key(1), "broadcast_dropout": shared}
    _, weights = jp.nn.attention(x, x, x, dropout_rate=0.25, return_weights=True, **options)
    assert_allclose(np.unique(weights), [0, 1 / 200 / 0.75], rtol=1e-6)
    dropped = (np.asarray(weights) == 0) - 0.25
    assert abs(dropped.mean()) < 0.01
    for axis in range(4):
        correlation = (dropped * np.roll(dropped, 1, axis)).mean() / dropped.var()
        assert_allclose(correlation, shared and axis < 2, atol=0.02)


@pytest.mark.parametrize("options", [{"is_causal": True}, thorough({"local_window_size": 64})])
def test_memory_is_linear_and_the_program_constant_in_the_length(options):
    def compiled(length):
        gradient = jax.grad(lambda x: jp.nn.attention(x, x, x, **options).sum())
        return jax.jit(gradient).lower(jax.ShapeDtypeStruct((length, 1, 8), np.float32)).compile()

    short, long = compiled(2**14), compiled(2**16)
    memory = [program.memory_analysis().temp_size_in_bytes for program in (short, long)]
    assert memory[1] < 4.5 * memory[0] and memory[0] < 2**28 / 4
    assert len(long.as_text()) < 1.2 * len(short.as_text())


def test_decoding_does_not_repeat_the_keys():
    query, key = (jax.ShapeDtypeStruct(s, np.float32) for s in [(1, 16, 64), (1024, 2, 64)])
    decode = jax.jit(functools.partial(jp.nn.attention, key_value_seq_lengths=9))
    memory = decode.lower(query, key, key).compile().memory_analysis().temp_size_in_bytes
    assert memory < 4 * key.size * 4


def test_export_of_blocks_for_any_batch_size(strict_promotion):
    def energy(x):
        options = {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "local_window_size": 9}
        return jp.nn.attention(x, x, x, **options).sum()

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2000, 2, 4"), jnp.bfloat16)
    exported = jax.export.export(jax.jit(jax.grad(energy)), platforms=["cpu", "cuda"])(x)
    assert exported.out_avals[0].dtype == jnp.bfloat16


def test_bad_dropout_is_named():
    with pytest.raises(ValueError, match="needs a `dropout_key`"):
        jp.nn.attention(QUERY, KEY, VALUE, dropout_rate=0.1)
    with pytest.raises(ValueError, match="between 0 and 1"):
        jp.nn.attention(QUERY, KEY, VALUE, dropout_rate=1.5, dropout_key=jax.random.key(0))
