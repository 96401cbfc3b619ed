import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")


def descend(optimizer, params, gradients):
    state = optimizer.init(params)
    for gradient in gradients:
        updates, state = optimizer.update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    return params


def gradients(*shape):
    return jax.random.normal(jax.random.key(0), (12, *shape))


def test_exponential_is_exponentiated_gradient():
    optimizer = jp.mirror_descent(jp.Exponential(), lambda count: 1 / (1 + count), axis=0)
    start = jnp.array([[0.5, 0.1], [0.5, 0.2], [0.0, 0.7]])
    steps = jnp.einsum("t,tij->ij", 1 / jnp.arange(1, 13), gradients(3, 2))
    expected = jax.nn.softmax(jnp.log(start) - steps, axis=0)
    np.testing.assert_allclose(descend(optimizer, start, gradients(3, 2)), expected, atol=1e-6)


def test_tsallis_2_is_projected_gradient():
    expected = start = jnp.full(5, 0.2)
    for gradient in gradients(5):
        expected = optax.projections.projection_simplex(expected - 0.3 * gradient)
    actual = descend(jp.mirror_descent(jp.Tsallis(2.0), 0.3), start, gradients(5))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_step_has_a_forward_derivative_in_its_rate():
    def end(rate):
        optimizer = jp.mirror_descent(jp.Exponential(), rate)
        return descend(optimizer, jnp.full(2, 0.5), [jnp.array([0.0, 1.0])])

    np.testing.assert_allclose(jax.jacfwd(end)(0.0), [0.25, -0.25], atol=1e-6)


def test_a_schedule_below_zero_is_refused():
    optimizer = jp.mirror_descent(jp.Exponential(), lambda count: 0.5 - count)
    with pytest.raises(ValueError, match="below 0"):
        descend(optimizer, jnp.full(2, 0.5), gradients(2))
    assert np.isnan(
        jax.jit(lambda g: descend(optimizer, jnp.full(2, 0.5), g))(gradients(2)[:2])
    ).all()


def test_a_floor_out_of_reach_is_refused():
    with pytest.raises(ValueError, match="floors"):
        descend(jp.mirror_descent(jp.Exponential(), 0.1, floor=0.6), jnp.full(2, 0.5), gradients(2))


def test_a_traced_row_off_the_simplex_is_nan():
    optimizer = jp.mirror_descent(jp.Tsallis(2.0), 0.1)
    end = jax.jit(lambda p: descend(optimizer, p, [p]))(jnp.array([[0.5, 0.5], [0.5, 0.6]]))
    np.testing.assert_allclose(end, [[0.5, 0.5], [np.nan, np.nan]])


def test_it_ignores_extra_arguments():
    optimizer, p = jp.mirror_descent(jp.Tsallis(2.0), 0.5), jnp.array([0.5, 0.25, 0.25])
    updates, _ = optimizer.update(jnp.array([0.0, 0, 1]), optimizer.init(p), p, value=1.0)
    np.testing.assert_allclose(p + updates, [0.625, 0.375, 0])


def test_injected_hyperparameters_do_not_recompile():
    traces = []

    class Counted(jp.Potential):
        def psi(self, u):
            traces.append(u)
            return jnp.exp(u)

        def inverse(self, z):
            return jnp.log(z)

    optimizer = optax.inject_hyperparams(jp.mirror_descent, static_args="axis")(Counted(), 1.0)
    p, gradient = jnp.full(2, 0.5), jnp.array([0.0, 1])
    _, state = optimizer.update(gradient, optimizer.init(p), p)
    traces.clear()
    state.hyperparams["learning_rate"] *= 2
    updates, _ = optimizer.update(gradient, state, p)
    assert not traces
    np.testing.assert_allclose(p + updates, jax.nn.softmax(-2 * gradient), atol=1e-6)


def test_an_underflowed_probability_comes_back():
    pushes = jnp.array([[500.0, 0], [0, 500.0]])
    end = descend(jp.mirror_descent(jp.Exponential(), 1.0), jnp.full(2, 0.5), pushes)
    np.testing.assert_allclose(end, 0.5, atol=1e-4)


@pytest.mark.parametrize("potential", [jp.Exponential(), jp.LogBarrier(), jp.Tsallis(0.7)])
def test_an_exact_zero_rises_to_its_floor(potential):
    optimizer = jp.mirror_descent(potential, 1.0, floor=jnp.array([0.1, 0, 0, 0]))
    end = descend(optimizer, jnp.array([0, 0, 0.5, 0.5]), [jnp.array([-jnp.inf, -jnp.inf, 9, 9])])
    np.testing.assert_allclose(end, [0.1, 0, 0.45, 0.45], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "floor"), [(jnp.float32, 1e-10), (jnp.bfloat16, 1e-4)])
def test_rounding_does_not_break_through_the_floor(dtype, floor):
    optimizer = jp.mirror_descent(jp.Exponential(), 1.0, floor=floor)
    start, push = jnp.full(2, 0.5, dtype), jnp.array([99, 0], dtype)
    assert floor <= descend(optimizer, start, [push])[0] <= jnp.finfo(dtype).eps
    settled = float(descend(optimizer, start, [push] * 3)[0])
    np.testing.assert_allclose(settled, floor, rtol=0.02)


def test_it_follows_parameters_that_were_changed():
    optimizer = jp.mirror_descent(jp.Tsallis(0.5), 1.0)
    updates, _ = optimizer.update(jnp.zeros(2), optimizer.init(jnp.full(2, 0.5)), jnp.r_[0.9, 0.1])
    np.testing.assert_allclose(updates, 0, atol=1e-6)


def test_it_ends_a_chain_within_a_partition():
    mirror = optax.chain(optax.clip(0.5), jp.mirror_descent(jp.Exponential(), 2.0))
    optimizer = optax.partition({"p": mirror, "w": optax.sgd(1.0)}, {"p": "p", "w": "w"})
    params = {"p": (jnp.full(2, 0.5), jnp.full(2, 0.5, jnp.bfloat16)), "w": jnp.full(2, 3.0)}
    end = descend(optimizer, params, [jax.tree.map(lambda x: x.at[:].set(0).at[0].set(9), params)])
    np.testing.assert_allclose(end["p"][0], jax.nn.softmax(jnp.r_[-1.0, 0]), atol=1e-6)
    assert end["p"][1].dtype == jnp.bfloat16
    np.testing.assert_array_equal(end["w"], [-6, 3])


@pytest.mark.parametrize("params", [[0.5, 0.6], [-0.5, 1.5], 1.0, [np.nan, 1.0]])
def test_parameters_off_the_simplex_are_refused(params):
    with pytest.raises(ValueError, match="sum to `total`"):
        jp.mirror_descent(jp.Exponential(), 0.1).init(jnp.array(params))
