"""`flax_attention` against flax's own attention, and alpha as a parameter of flax's layers."""

import copy
import functools
import itertools

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from numpy.testing import assert_allclose

import jaxpot as jp
from tests.simplex.test_checkpoints import LIMITS, orbax_load, orbax_save

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(2, 5, 8)).astype(np.float32)
SOFTMAX = jp.nn.flax_attention(jp.Exponential())
# flax's random kernels are slow to compile.
KERNEL = RNG.normal(size=64).astype(np.float32) / 2
FIXED = {"kernel_init": lambda _, shape, dtype: jnp.array(np.resize(KERNEL, shape))}


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def learned(alpha, *limits):
    return jp.nn.flax_attention(jp.LearnedTsallis(np.full((2, 1, 1), alpha, np.float32), *limits))


def assert_trees_close(ours, theirs, atol=1e-5):
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=atol, strict=True), ours, theirs)


def test_linen_with_a_float_mask_more_batch_axes_and_sown_weights():
    x = X[:, None]
    mask = linen.make_causal_mask(x[..., 0])

    def run(attention_fn):
        layer = linen.MultiHeadAttention(2, dropout_rate=0.5, attention_fn=attention_fn, **FIXED)
        options = {"mask": mask, "deterministic": True, "sow_weights": True, "mutable": True}
        return jax.jit(lambda: layer.init_with_output(KEY, x, **options))()

    ours = run(SOFTMAX)
    assert "attention_weights" in ours[1]["intermediates"]
    assert_trees_close(ours, run(linen.dot_product_attention))


def test_bias_dtype_and_precision():
    x, bias = X.reshape(2, 5, 2, 4), RNG.normal(size=(1, 2, 5, 5)).astype(np.float32)
    options = {"dtype": jnp.bfloat16, "precision": jax.lax.Precision.HIGHEST}
    ours = jax.jit(functools.partial(SOFTMAX, **options)).lower(x, x, x, bias)
    products = [line for line in ours.as_text().splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    output = ours.compile()(x, x, x, bias)
    assert output.dtype == jnp.bfloat16
    expected = jax.jit(linen.dot_product_attention)(x, x, x, bias)
    assert_allclose(np.float32(output), expected, atol=0.03)


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout(broadcast):
    # With equal scores and one-hot values, the output is the weights.
    value = np.broadcast_to(np.eye(8, dtype=np.float32)[:, None], (2, 8, 2, 8))
    options = {"dropout_rng": KEY, "dropout_rate": 0.5, "broadcast_dropout": broadcast}
    weights = np.asarray(SOFTMAX(0 * value, value, value, **options))
    assert set(weights.round(6).flat) == {0, 0.25} and 0.3 < np.mean(weights == 0) < 0.7
    assert (weights == weights[:1, :, :1]).all() == broadcast


@pytest.mark.parametrize("interface", ["linen", "nnx"])
def test_a_layer_passes_its_mask_and_dropout(interface, request):
    mask = linen.make_causal_mask(X[..., 0])
    # Its one head has equal scores and returns its weights, if the input is one-hot.
    x = np.broadcast_to(np.eye(5, dtype=np.float32), (2, 5, 5))
    options = {"attention_fn": SOFTMAX, "dropout_rate": 0.5, "deterministic": False}
    options["kernel_init"] = lambda _, shape, dtype: jnp.eye(5).reshape(shape)
    if interface == "linen":
        layer = linen.MultiHeadAttention(1, **options)
        run = functools.partial(layer.init_with_output, {"params": KEY, "dropout": KEY})
        weights = jax.jit(lambda: run(0 * x, x, x, mask=mask)[0])()
    else:
        nnx = request.getfixturevalue("nnx")
        layer = nnx.MultiHeadAttention(1, 5, decode=False, rngs=nnx.Rngs(0), **options)
        weights = nnx.jit(lambda layer: layer(0 * x, x, x, mask=mask))(layer)
    kept = np.asarray(weights) != 0
    assert 0.2 < kept.sum() / mask.sum() < 0.8
    assert_allclose(weights, kept * 2 * np.tri(5) / np.arange(1, 6)[:, None], atol=1e-6)


def test_linen_decodes_with_a_cache():
    layer = linen.MultiHeadAttention(2, attention_fn=SOFTMAX, decode=True, **FIXED)

    @jax.jit
    def both():
        variables = layer.init(KEY, X)

        def step(cache, token):
            output, cache = layer.apply(variables | cache, token[:, None], mutable="cache")
            return cache, output[:, 0]

        decoded = jax.lax.scan(step, {"cache": variables["cache"]}, X.swapaxes(0, 1))[1]
        mask = linen.make_causal_mask(X[..., 0])
        return decoded.swapaxes(0, 1), linen.MultiHeadAttention(2).apply(variables, X, mask=mask)

    assert_allclose(*both(), atol=1e-5)


def test_nnx_decodes_grouped_heads_and_sows(nnx):
    def build(**options):
        rngs = nnx.Rngs(0)
        return nnx.MultiHeadAttention(2, 8, num_kv_heads=1, rngs=rngs, **FIXED, **options)

    @jax.jit
    def run():
        ours, theirs = build(attention_fn=SOFTMAX), build()
        options = {"decode": False, "is_causal": True, "sow_weights": True}
        whole = [(f(X, **options), f.attention_weights.get_value()) for f in (ours, theirs)]
        ours.init_cache(X.shape)
        return *whole, jnp.concatenate([ours(X[:, [t]], decode=True) for t in range(2)], 1)

    ours, theirs, decoded = run()
    assert_trees_close(ours, theirs)
    assert_allclose(decoded, np.asarray(theirs[0])[:, :2], atol=1e-5)


def test_linen_learns_and_saves_alpha():
    def build(*arguments):
        return linen.MultiHeadAttention(2, attention_fn=learned(*arguments), **FIXED)

    layer = build(1.2)
    start, goal = (
        build(alpha).lazy_init(KEY, jax.ShapeDtypeStruct(X.shape, X.dtype)) for alpha in (1.2, 1.9)
    )

    def loss(variables):
        return jnp.sum((layer.apply(variables, X) - layer.apply(goal, X)) ** 2)

    assert np.all(jax.jit(jax.grad(loss))(start)["params"]["potential"]["logit"] < 0)
    restored = flax.serialization.from_bytes(start, flax.serialization.to_bytes(goal))
    assert_allclose(1 + jax.nn.sigmoid(restored["params"]["potential"]["logit"]), 1.9, rtol=1e-6)
    with pytest.raises(flax.errors.ScopeParamNotFoundError, match="from_0_5_to_2_0"):
        jax.eval_shape(build(1.2, 0.5, 2).apply, restored, X)


def test_linen_leaves_alone_a_potential_that_is_a_parameter_already():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            shared = self.param("shared", lambda _: jp.LearnedTsallis())
            return linen.MultiHeadAttention(2, attention_fn=jp.nn.flax_attention(shared))(x)

    parameters = jax.eval_shape(Model().init, KEY, X)["params"]
    assert "shared" in parameters and "potential" not in parameters["MultiHeadAttention_0"]


def test_each_linen_layer_gets_its_own_alpha_from_one_initial_value():
    attention_fn = learned(1.5)
    layers = [linen.MultiHeadAttention(2, attention_fn=attention_fn, **FIXED) for _ in range(2)]
    parameters = jax.eval_shape(linen.Sequential(layers).init, KEY, X)["params"]
    assert ["potential" in layer for layer in parameters.values()] == [True, True]


def test_each_call_and_each_part_in_a_linen_module_learns_its_own_alpha():
    first, second, third = (jp.LearnedTsallis(alpha) for alpha in (1.25, 1.5, 1.75))
    potentials = first, first, jp.Hybrid([second, third], [1.0, 1.0])

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return [jp.nn.flax_attention(potential)(x, x, x) for potential in potentials]

    # A second call of the module must find the same parameters.
    twice = functools.partial(Model().init, method=lambda model, x: (model(x), model(x)))
    parameters = jax.jit(twice)(KEY, X)["params"]
    assert list(parameters) == ["potential", "potential_1", "potential_2", "potential_3"]
    alphas = 1 + jax.nn.sigmoid(np.array(jax.tree.leaves(parameters)))
    assert_allclose(alphas, [1.25, 1.25, 1.5, 1.75], rtol=1e-6)


def test_a_linen_module_with_setup_must_hold_alpha_itself():
    class Model(linen.Module):
        def setup(self):
            self.potential = self.param("potential", lambda _: jp.LearnedTsallis())

        def __call__(self, x, other=None):
            return jp.nn.flax_attention(other or self.potential)(x, x, x)

    assert list(jax.eval_shape(Model().init, KEY, X)["params"]) == ["potential"]
    with pytest.raises(ValueError, match="compact"):
        jax.eval_shape(Model().init, KEY, X, jp.LearnedTsallis())


def test_linen_refuses_a_gradient_in_the_initial_value():
    def output(potential):
        layer = linen.MultiHeadAttention(2, attention_fn=jp.nn.flax_attention(potential))
        return layer.init_with_output(KEY, X)[0].sum()

    with pytest.raises(ValueError, match="initial value"):
        jax.eval_shape(jax.grad(jax.jit(output)), jp.LearnedTsallis())


def test_nnx_learns_and_saves_alpha(nnx, tmp_path):
    def build(*arguments):
        options = {"attention_fn": learned(*arguments), "decode": False, "rngs": nnx.Rngs(0)}
        return nnx.MultiHeadAttention(2, 8, **options, **FIXED)

    @nnx.jit
    def step(layer, optimizer, goal):
        optimizer.update(layer, nnx.grad(lambda f, y: jnp.sum((f(X) - y) ** 2))(layer, goal(X)))

    layer = build(1.2, 0.5, 2)
    fresh = copy.deepcopy(layer)
    step(layer, nnx.Optimizer(layer, optax.sign_sgd(0.5), wrt=nnx.Param), build(1.9, 0.5, 2))
    assert np.all(layer.attention_fn.potential.alpha > 1.3)
    orbax_save(tmp_path / "layer", nnx.state(layer))
    nnx.update(fresh, orbax_load(tmp_path / "layer", nnx.state(fresh)))
    assert_allclose(fresh.attention_fn.potential.alpha, layer.attention_fn.potential.alpha)
    with pytest.raises(ValueError, match="logit"):
        orbax_load(tmp_path / "layer", nnx.state(build(1.2)))


@pytest.mark.parametrize(("saved", "limits"), list(itertools.product(LIMITS, LIMITS)))
def test_nnx_takes_the_state_of_the_same_limits_only(nnx, saved, limits):
    def merged(state):
        return nnx.merge(nnx.graphdef(learned(1.2, *limits)), state)

    def updated(state):
        nnx.update(attention_fn := learned(1.2, *limits), state)
        return attention_fn

    state = nnx.state(learned(1.7, *saved), nnx.Param)
    for restored, form in itertools.product([merged, updated], [state, nnx.to_pure_dict(state)]):
        if saved == limits:
            assert eqx.tree_equal(restored(form).potential, learned(1.7, *saved).potential)
        else:
            with pytest.raises(ValueError, match=r"another potential|leaves"):
                _ = restored(form).potential


def test_nnx_learns_a_potential_outside_attention(nnx):
    potential = nnx.Param(jp.LearnedTsallis(1.25))
    model = nnx.Dict(potential=potential)
    gradient = nnx.grad(lambda model: -model.potential.get_value().alpha)(model)
    nnx.Optimizer(model, optax.sgd(np.log(3) / 0.1875), wrt=nnx.Param).update(model, gradient)
    assert_allclose(potential.get_value().alpha, 1.5, rtol=1e-6)


@pytest.mark.parametrize(
    "attention_fn", [lambda: learned(1.5), lambda: jp.nn.flax_attention(jp.Tsallis(1.5))]
)
def test_equal_nnx_layers_have_one_structure(nnx, attention_fn):
    def build():
        return nnx.MultiHeadAttention(2, 8, attention_fn=attention_fn(), rngs=nnx.Rngs(0), **FIXED)

    assert jax.tree.structure(build()) == jax.tree.structure(build())


def test_bad_arguments():
    with pytest.raises(ValueError, match="a potential"):
        jp.nn.flax_attention(1.5)
    with pytest.raises(ValueError, match="einsum"):
        SOFTMAX(X, X, X, qk_attn_weights_einsum=jnp.einsum)
