import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from tests.inference import by_hand

pytestmark = pytest.mark.usefixtures("quick_compilation")

STATES = np.array([2, 3, 2, 2, 3, 2])


def model(scopes):
    """The last variable is in no factor, and one entry is forbidden."""
    random = np.random.default_rng(0)
    factors = [(scope, random.standard_normal(STATES[list(scope)])) for scope in scopes]
    factors[0][1][0, 1] = np.inf
    return by_hand.grouped(factors)


TREE = model([(0, 1), (2, 1), (1, 3), (3, 4)])
TRIANGLES = model([(0, 1), (2, 1), (0, 2), (1, 3), (2, 3), (3, 4), (2, 4)])


@pytest.mark.parametrize(
    ("factors", "clusters", "method", "beta"),
    [
        (TREE, "bethe", jp.solve, 0.0),
        pytest.param(TRIANGLES, jp.loops(3), jp.solve, 0.7, marks=pytest.mark.thorough),
        (TRIANGLES, "bethe", jp.exact, 0.7),
    ],
    ids=["tree", "junction tree as regions", "exact"],
)
def test_linear_response_equals_enumeration(float64, factors, clusters, method, beta):
    scopes, energies = factors
    graph = jp.RegionGraph(scopes, STATES, clusters)
    values = np.array([0.5, -1.0, 2.0])

    @jax.jit
    def measure(energies):
        response = jp.linear_response(graph, energies, beta, {3: 1}, method=method)
        products = jax.vmap(response.covariance_product)(jnp.eye(18).reshape(18, 6, 3))
        return (
            products,
            response.susceptibility(values),
            response.specific_heat(),
            response.solution.energy,
        )

    products, susceptibility, heat, energy = measure(energies)
    _, joint = by_hand.enumerated(scopes, STATES, energies, beta, {3: 1})
    states, weights = np.argwhere(joint > 0), joint[joint > 0]
    totals = sum(
        table[np.arange(len(group)), *states[:, group].transpose(2, 0, 1)].sum(1)
        for group, table in zip(scopes, energies, strict=True)
    )
    features = np.column_stack([np.eye(3)[states].reshape(-1, 18), values[states].sum(1), totals])
    covariance = np.cov(features.T, aweights=weights, bias=True)
    assert_allclose(products.reshape(18, 18), covariance[:18, :18], atol=1e-7)
    assert_allclose(susceptibility, beta * covariance[18, 18] / 6, atol=1e-7)
    assert_allclose([heat, energy], [beta**2 * covariance[19, 19] / 6, weights @ totals], atol=1e-7)


def test_likelihood_with_and_without_hidden_variables_equals_enumeration():
    scopes, energies = TREE
    graph = jp.RegionGraph(scopes, STATES)
    _, joint = by_hand.enumerated(scopes, STATES, energies, 0.7)
    whole = np.array([[1, 2, 0, 1, 1, 0], [0, 1, 0, 0, 0, 0]])
    assert_allclose(
        np.exp(jp.log_likelihood(graph, energies, whole, 0.7)), joint[*whole.T], rtol=1e-5
    )
    partial = jp.log_likelihood(graph, energies, np.array([1, -1, 0, -1, 2, 1]), 0.7)
    assert_allclose(np.exp(partial), joint[1, :, 0, :, 2, 1].sum(), rtol=1e-5)
    unsigned = jax.jit(lambda data: jp.log_weight(graph, energies, data, method=jp.exact))
    assert_allclose(
        unsigned(np.uint8(whole[0])), jp.log_weight(graph, energies, whole[0]), atol=1e-5
    )
    with pytest.raises(ValueError, match="does not have"):
        jp.log_weight(graph, energies, whole + 1)
    with pytest.raises(ValueError, match="allows no -1"):
        jp.log_weight(graph, energies, whole - 1, hidden=False)


class Chain(eqx.Module):
    gain: jax.Array
    coupling: jax.Array

    def __call__(self, signal):
        return jp.ising(jp.lattice(signal.shape), self.coupling, self.gain * signal).energies


def chain_crf(length, gain, coupling):
    graph = jp.RegionGraph(*jp.ising(jp.lattice((length,)), 0.0)[:2])
    return jp.nn.CRF(Chain(jnp.array(gain), jnp.array(coupling)), graph)


def test_a_padded_example_has_the_losses_of_the_short_one():
    signal, labels = jnp.array([0.5, -1.0, 0.2, 9.0, 9.0]), jnp.array([0, 1, -1, 7, 7])
    scopes, _, energies = jp.ising(jp.lattice((3,)), 0.6, 0.8 * signal[:3])
    _, joint = by_hand.enumerated(scopes, [2] * 3, energies)
    crf, where = chain_crf(5, 0.8, 0.6), jnp.arange(5) < 3
    assert_allclose(crf.loss(signal, labels, where=where), -np.log(joint[0, 1].sum()), rtol=1e-5)
    expected = -np.log(joint[0].sum() * joint[:, 1].sum())
    assert_allclose(crf.marginal_loss(signal, labels, where=where), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="past the last state"):
        crf.marginal_loss(signal, labels)


@pytest.mark.parametrize(
    "loss", ["loss", pytest.param("marginal_loss", marks=pytest.mark.thorough)]
)
def test_a_crf_learns_the_parameters_that_made_its_data(loss):
    random = np.random.default_rng(0)
    flips = random.random((1000, 6)) < np.array([0.5, *[1 / (1 + np.exp(2 * 0.6))] * 5])
    labels = np.cumsum(flips, axis=1) % 2
    # Under noise of variance 1, the posterior is a chain whose fields are the signal itself.
    signals = 1 - 2 * labels + random.standard_normal(labels.shape)
    options = {"hidden": False} if loss == "loss" else {}
    crf, optimizer = chain_crf(6, 0.5, 0.0), optax.sgd(0.15, momentum=0.5)

    @eqx.filter_jit
    def step(crf, state):
        def mean_loss(crf):
            return jax.vmap(lambda *example: getattr(crf, loss)(*example, **options))(
                signals, labels
            ).mean()

        updates, state = optimizer.update(eqx.filter_grad(mean_loss)(crf), state)
        return eqx.apply_updates(crf, updates), state

    state = optimizer.init(eqx.filter(crf, eqx.is_inexact_array))
    for _ in range(30):
        crf, state = step(crf, state)
    assert_allclose([crf.network.gain, crf.network.coupling], [1, 0.6], atol=0.08)


def test_a_large_response_on_a_tree_is_not_taken_for_a_singular_point():
    scopes, states, energies = jp.ising(jp.lattice((300,)), 2.0)
    distances = np.abs(np.subtract.outer(np.arange(300), np.arange(300)))
    found = jp.linear_response(jp.RegionGraph(scopes, states), energies).susceptibility()
    assert_allclose(found, np.sum(np.tanh(2.0) ** distances) / 300, rtol=1e-3)


def test_a_crf_takes_boolean_labels_and_refuses_an_image_of_them():
    graph = jp.RegionGraph([[[0, 1]]], 2)
    crf = jp.nn.CRF(lambda u: [u * jnp.array([[[0.0, 1], [2, 3]]])], graph, jp.exact)
    labels = np.array([False, True])
    assert_allclose(crf.loss(1.0, labels), 1 + np.log(np.exp(-np.arange(4)).sum()), rtol=1e-5)
    for loss in crf.loss, crf.marginal_loss:
        with pytest.raises(ValueError, match=r"labels must be 2 ints.*ravel"):
            loss(1.0, labels[:, None], where=np.ones(2, bool))
