"""The identities of the dual, and every derivative against finite differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from tests.simplex.oracle import SemiBandit, Softplus

pytestmark = pytest.mark.usefixtures("quick_compilation")

FAMILIES = {
    "exponential": jp.Exponential,
    "entmax": lambda: jp.Tsallis(1.5),
    "sparsemax": lambda: jp.Tsallis(2),
    "per row": lambda: jp.Tsallis(jnp.array([[0.4], [1.0], [1.6], [3.0]])),
    "barrier": jp.LogBarrier,
    "hybrid": lambda: jp.Hybrid([jp.Tsallis(0.5), jp.LogBarrier()], [1, 0.25]),
    "psi only": lambda: Softplus(jnp.array(1.3)),
    "inverse only": lambda: SemiBandit(jnp.array(0.7)),
}


def along(function, point, direction, h=1e-5):
    """The central difference of `function` in one direction."""
    ends = (jax.tree.map(lambda x, d, s=s: x + s * h * d, point, direction) for s in (1, -1))
    return jax.tree.map(lambda a, b: (a - b) / (2 * h), *map(function, ends))


def like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(size=np.shape(x)), tree)


@pytest.mark.parametrize("family", FAMILIES)
def test_identities(family, float64):
    potential, y = FAMILIES[family](), like(np.zeros((4, 5)), 0)
    q = jax.nn.softmax(like(y, 1))
    p, shift = potential.probabilities(y), potential.normalizer(y)[:, None]
    u = y + shift
    assert_allclose(p.sum(-1), 1, atol=1e-13)
    assert_allclose(p, potential.psi(u), atol=1e-12)
    assert_allclose(potential.probabilities(y + 7), p, atol=1e-13)
    dual, pullback = jax.vjp(potential.dual, y)
    assert_allclose(pullback(jnp.ones(4))[0], p, atol=1e-15)
    assert_allclose(dual, potential.conjugate(u).sum(-1) - shift[:, 0], atol=1e-10)
    loss = dual + potential.regularizer(q) - (y * q).sum(-1)
    assert_allclose(potential.loss(y, q), loss, atol=1e-10)
    assert (loss > 0).all()
    dense = (p > 0).all(-1)
    assert_allclose(potential.divergence(q, p)[dense], loss[dense], atol=1e-10)


@pytest.mark.parametrize(
    ("family", "clipped"),
    [
        ("exponential", False),
        ("per row", True),
        pytest.param("psi only", False, marks=pytest.mark.thorough),
        ("hybrid", False),
    ],
)
def test_derivatives_in_every_input(family, clipped, float64):
    y, rng = like(np.zeros((4, 6)), 2), np.random.default_rng(3)
    options = {"total": rng.uniform(1.2, 1.5, 4)}
    if clipped:
        ranges = {"prior": (0.8, 2), "floor": (0.02, 0.15), "cap": (0.4, 0.5)}
        options |= {name: rng.uniform(*ends, 6) for name, ends in ranges.items()}
    point = FAMILIES[family](), y, jax.nn.softmax(like(y, 4)), options
    where, weights, direction = np.arange(6) > 0, like(y, 5), like(point, 6)

    def scalar(point):
        potential, y, q, options = point
        options = {"where": where, **options}
        p = potential.probabilities(y, **options)
        return (weights * p).sum() + potential.loss(y, q * where, **options).sum()

    @jax.jit
    def derivatives(point):
        return jax.jvp(jax.value_and_grad(scalar), (point,), (direction,))

    (_, gradient), (slope, curvature) = derivatives(point)
    expected = along(lambda point: derivatives(point)[0], point, direction)
    reverse = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
    assert_allclose([slope, reverse], expected[0], rtol=1e-6)
    for ours, theirs in zip(*map(jax.tree.leaves, (curvature, expected[1])), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_hessian_of_the_squared_normalizer(float64):
    def square(point):
        return jp.Tsallis(point[0]).normalizer(point[1:]) ** 2

    point = np.array([1.3, 1, 0.625, 0.5, -9])
    gradient = jax.jit(jax.grad(square))
    expected = [along(gradient, point, direction) for direction in np.eye(5)]
    assert_allclose(jax.jit(jax.hessian(square))(point), expected, atol=1e-7)
    assert_allclose(jax.jit(jax.jacrev(gradient))(point), expected, atol=1e-7)
    assert_allclose(gradient(point), [along(square, point, e) for e in np.eye(5)], atol=1e-7)


def test_hessian_at_a_sparse_point():
    hessian = jax.hessian(jp.Tsallis(2).dual)(jnp.array([1, 0.5, -1]))
    assert_allclose(hessian, [[0.5, -0.5, 0], [-0.5, 0.5, 0], [0, 0, 0]], atol=1e-7)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_hessian_beside_tiny_and_masked_probabilities(outer):
    def hessian(probabilities, y):
        return outer(jax.grad(lambda y: jnp.log(probabilities(y)[:3]) @ jnp.arange(3.0)))(y)

    y = jnp.array([0, -1, -30, -70, -jnp.inf])
    p = jax.nn.softmax(y)
    expected = 3 * (jnp.outer(p, p) - jnp.diag(p))
    assert_allclose(hessian(jp.Exponential().probabilities, y), expected, atol=1e-6)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_steep_entries_keep_their_digits(jacobian):
    slope = 0.9883615331**-8
    ours = jacobian(jp.Tsallis(10).probabilities)(jnp.array([0.1, 0]))
    assert_allclose(ours, [[slope, -slope], [-slope, slope]], rtol=1e-5)
    tied = jacobian(lambda alpha: jp.Tsallis(alpha).probabilities(jnp.zeros(10)))(10.0)
    assert_allclose(tied, 0, atol=1e-7)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_entropy_of_masked_probabilities(jacobian):
    def entropy(y):
        return jp.Exponential().regularizer(jp.Exponential().probabilities(y))

    ours = jacobian(entropy)(jnp.array([1, 0, -jnp.inf]))
    assert_allclose(ours, [0.196612, -0.196612, 0], atol=1e-6)


def test_a_settled_top_k_does_not_move():
    def top(y):
        return jp.Tsallis(2).probabilities(y, total=2, cap=1)

    assert_allclose(jax.jacrev(top)(jnp.array([5.0, 5, 0])), 0)


def test_the_primal_has_the_inverse_as_its_slope_at_zero():
    assert jax.grad(jp.Tsallis(1.5).primal)(0.0) == -2
    assert jax.grad(jp.Exponential().primal)(0.0) == -jnp.inf


def test_the_two_real_infinities():
    y, q = jnp.array([1.0, 0, 2]), jnp.array([0.5, 0.5, 0])
    loss, gradient = jax.value_and_grad(jp.LogBarrier().loss)(y, q)
    assert loss == jnp.inf
    assert_allclose(gradient, jp.LogBarrier().probabilities(y) - q, atol=1e-7)
    gradient = jax.grad(jp.Exponential().loss, 1)(y, q)
    assert_allclose(gradient, jnp.log(q) - y, atol=1e-6)


def test_learned_alpha_finds_its_value_and_stays_in_range():
    y = jax.random.normal(jax.random.key(0), (32, 6))
    wanted = jp.Tsallis(1.4).probabilities(y)

    @jax.jit
    def step(potential):
        gradient = jax.grad(lambda p: ((p.probabilities(y) - wanted) ** 2).sum())(potential)
        return jax.tree.map(lambda x, g: x - g / 2, potential, gradient)

    potential = jp.LearnedTsallis(0.7, lower=0.5, upper=2)
    for _ in range(100):
        potential = step(potential)
    assert_allclose(potential.alpha, 1.4, atol=1e-3)
    assert eqx.tree_at(lambda p: p.logit, potential, jnp.array(-1e9)).alpha == 0.5


def test_divergences_and_logarithms_in_alpha(float64):
    y, weights = like(np.zeros((2, 5)), 7), like(np.zeros((2, 5)), 8)
    y[0, 0] = -400  # Its probability is too small for its logarithm to be taken.
    p, q = (jax.nn.softmax(like(y, seed)) for seed in (9, 10))
    point = jp.Tsallis(jnp.array([[1.0], [0.7]])), y, p, q
    direction = like(point, 11)

    @jax.jit
    @jax.value_and_grad
    def scalar(point):
        potential, y, p, q = point
        return (weights * potential.log_probabilities(y)).sum() + potential.divergence(p, q).sum()

    slope = sum(map(np.vdot, jax.tree.leaves(scalar(point)[1]), jax.tree.leaves(direction)))
    assert_allclose(slope, along(scalar, point, direction, 1e-7)[0], rtol=1e-7)
