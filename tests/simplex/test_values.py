"""Known values, and accuracy against a high-precision solve."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxpot as jp
from tests.simplex.oracle import SemiBandit, Y, tsallis

pytestmark = pytest.mark.usefixtures("quick_compilation")

# alpha: normaliser, dual, loss for label 1, and the derivative in alpha of <[1, -2, 3, .5], P>.
KNOWN = {
    0.5: (-2.3286044679, 6.2009118255, 3.5759118255, -0.00025115),
    1.0: (-1.8381715898, 2.8381715898, 1.2131715898, -0.02625205),
    1.25: (-1.6917612180, 2.3074275606, 0.8824275606, -0.05702800),
    1.5: (-1.5733467940, 1.9785575704, 0.6868909038, -0.09577000),
    2.0: (-1.375, 1.609375, 0.484375, -0.38644170),
    3.0: (-1.1171875, 1.3411458333, 0.3828125, 0.66711555),
}
FIXED = [0.1, 0.5, 1.0, 1.25, 1.5, 1.9, 2.0]
ARRAYS = [jnp.float32(a) for a in (0.1, 0.9999, 1, 1.001, 1.3, 1.7, 1.95, 2)]


@pytest.mark.parametrize("alpha", KNOWN)
def test_known_values(alpha):
    potential, y = jp.Tsallis(alpha if alpha in (1, 1.5) else jnp.asarray(alpha)), jnp.array(Y)
    values = potential.normalizer(y), potential.dual(y), potential.loss(y, 1)
    assert_allclose(values, KNOWN[alpha][:3], atol=1e-6, rtol=3e-7)


@pytest.mark.oracle
def test_known_derivatives_in_alpha():
    def score(alpha):
        return jp.Tsallis(alpha).probabilities(jnp.array(Y)) @ jnp.array([1, -2, 3, 0.5])

    slopes = {alpha: row[3] for alpha, row in KNOWN.items()}
    slopes |= {1.001: -0.02636352, 1.0001: -0.02626319}
    ours = jax.jit(jax.vmap(jax.grad(score)))(jnp.array(list(slopes)))
    assert_allclose(ours, list(slopes.values()), atol=1e-6)


def test_barrier_and_hybrids():
    y, hybrid = jnp.array(Y), jp.Hybrid([jp.Tsallis(0.5), jp.LogBarrier()], [1, 0.25])
    expected = [0.3297219162, 0.2857581747, 0.2732230433, 0.1112968658]
    assert_allclose(hybrid.probabilities(y), expected, atol=2e-7)
    assert_allclose(hybrid.normalizer(y), -3.2412356496, atol=2e-6)
    expected = [0.3119978762, 0.2793179039, 0.2698946045, 0.1387896153]
    assert_allclose(jp.LogBarrier().probabilities(y), expected, atol=2e-7)
    assert_allclose(jp.LogBarrier().dual(y), -5.5195333820, atol=2e-6)
    p = SemiBandit().probabilities(-jnp.arange(4), total=2)
    assert_allclose(p, [0.875563, 0.684597, 0.336973, 0.102867], atol=1e-6)


@pytest.mark.parametrize(
    ("y", "alpha", "options", "expected"),
    [
        ([0.1, 0], 10, {}, [0.9883615331, 0.0116384669]),
        ([0.1, 0], 10, {"floor": 0}, [0.9883615331, 0.0116384669]),
        ([700, -300, 20], 3, {}, [1, 0, 0]),
        ([2, 0], 0.5, {}, [0.7800484329, 0.2199515671]),
        ([1, 0.5, 0.25, -np.inf], 2, {"total": 2, "cap": 1}, [1, 0.625, 0.375, 0]),
        ([10, 0, -0.25], 2, {"total": 2, "cap": 1}, [1, 0.625, 0.375]),
        ([1e30, 0, -0.25], 2, {"total": 2, "cap": 1}, [1, 0.625, 0.375]),
        ([1e30, 1e30, 1e30], 2, {"total": 2, "cap": 1}, [2 / 3] * 3),
        ([1e30, -1e30, -1e30], 2, {"total": 2, "cap": 1}, [1, 0.5, 0.5]),
    ],
)
def test_hard_inputs(y, alpha, options, expected):
    assert_allclose(jp.Tsallis(alpha).probabilities(jnp.array(y), **options), expected, atol=2e-7)


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_alpha_per_row(shape):
    potential = jp.Tsallis(jnp.array([1.25, 1.75]).reshape(shape))
    p = potential.probabilities(jnp.array([[1, 0], [1, 0]]))
    assert_allclose(p[:, 0], [0.7754304087, 0.9018071344], atol=2e-7)


def rows_of(n):
    """Flat, peaked, tied, offset and lopsided rows, with few distinct values in each."""
    rng = np.random.default_rng(n)
    noise = rng.choice(rng.normal(size=12), n, p=np.arange(1, 13) ** 3 / 6084)
    spike = np.arange(n) == n // 3
    rows = [s * noise for s in (0, 1e-4, 0.1, 1, 30)] + [noise + 1e4, 0.5 * spike, 1.3 * spike]
    return np.stack([*rows, np.log(n) * spike]).astype(np.float32)


@functools.cache
def exact_rows(n, alpha):
    return np.array([tsallis(row, alpha) for row in rows_of(n)])


@pytest.mark.oracle
@pytest.mark.parametrize("alpha", [1.0, 1.5, 2.0, jnp.float32(1.3)], ids=repr)
def test_the_loss_and_its_gradient(alpha):
    y, labels, a = rows_of(13), np.arange(9), float(alpha)
    p, q = exact_rows(13, a), np.eye(13)[labels]
    entropy = scipy.special.entr(p) if a == 1 else (p - p**a) / (a * (a - 1))
    expected = ((p - q) * (y - y.max(-1, keepdims=True)) + entropy).sum(-1)
    loss, pullback = jax.vjp(lambda y: jp.Tsallis(alpha).loss(y, labels), y)
    assert_allclose(loss, expected, rtol=1e-6, atol=2e-6)
    assert_allclose(pullback(jnp.ones(9))[0], p - q, atol=1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize("n", [13, 20_011])
@pytest.mark.parametrize("alpha", FIXED + ARRAYS, ids=repr)
def test_float32_accuracy(alpha, n):
    y, expected = rows_of(n), exact_rows(n, float(alpha))
    options = [{}] if isinstance(alpha, float) else [{}, {"cap": 1.0}]
    for option in options:
        p = np.asarray(jp.Tsallis(alpha).probabilities(y, **option), float)
        assert_allclose(p, expected, atol=1e-6, rtol=0)
        assert_allclose(p.sum(-1), 1, atol=1e-6, rtol=0)


@pytest.mark.parametrize("alpha", [0.1, 0.5, 1.0001, 1.5, 2.0])
def test_float64_accuracy(alpha, float64):
    y = rows_of(600).astype(float)
    p = jp.Tsallis(alpha).probabilities(y)
    assert_allclose(p, [tsallis(row, alpha) for row in y], atol=1e-13, rtol=0)


@pytest.mark.parametrize("alpha", [1.3, 2.0, 10.0])
def test_a_million_entries(alpha):
    y = np.zeros((2, 10**6), np.float32)
    y[0, 7] = 0.05
    p = np.asarray(jp.Tsallis(alpha).probabilities(y), float)
    assert_allclose(p.sum(-1), 1, atol=1e-6)
    assert_allclose(p[1], 1e-6, rtol=1e-6)
    assert_allclose(p[0, 7], tsallis([0.05, 0], alpha, prior=[1, 10**6 - 1])[0], atol=1e-6)


def test_a_vocabulary_with_one_alpha_per_row():
    y, alpha = rows_of(50_257)[2:4], np.float32([1.2, 1.7])
    expected = [tsallis(row, a) for row, a in zip(y, alpha, strict=True)]
    assert_allclose(jp.Tsallis(alpha).probabilities(y), expected, atol=1e-6, rtol=0)


def test_sparsemax_finds_its_support_wherever_it_lies():
    y = np.random.default_rng(0).normal(size=(7, 16384 + 5)).astype(np.float32)
    y[1, ::512] += 3  # In one group.
    y[2, :24] = y[3, :25] = 9  # In as many groups as are gathered, and in one more.
    y[4, -3:] += 4  # Past the last group.
    y[5] /= 100
    y[6, 2:] = -np.inf
    for total in 1, 3:
        p = jp.Tsallis(2).probabilities(y, total=total)
        ranked = -np.sort(-y.astype(float))
        edge = ((ranked.cumsum(-1) - total) / np.arange(1, y.shape[1] + 1)).max(-1, keepdims=True)
        assert_allclose(p, np.maximum(y - edge, 0), atol=1e-6, rtol=0)


@pytest.mark.oracle
@pytest.mark.parametrize("alpha", [1, 2, jnp.float32(1.5)], ids=repr)
def test_any_cotangent_of_a_zero_is_ignored(alpha):
    # Large enough for the fused kernels, which treat NaN in their own way.
    y, weights = np.random.default_rng(0).normal(size=(2, 4, 4096)).astype(np.float32)
    y[:, 7::9] = -np.inf
    p, pullback = jax.vjp(jp.Tsallis(alpha).probabilities, y)
    slope = np.where(p > 0, np.asarray(p, float) ** (2 - float(alpha)), 0)
    expected = slope * (weights - np.average(weights, -1, slope, keepdims=True))
    assert_allclose(pullback(weights)[0], expected, atol=1e-6)
    weights[:3, 16] = np.inf, -np.inf, np.nan
    assert_allclose(pullback(weights)[0], expected, atol=1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize("alpha", [3.0, 10.0])
def test_large_alpha_resolves_tiny_scores(alpha):
    scales = [[0], [1e-9], [1e-3], [0.1], [100], [1], [1]]
    y = (np.random.default_rng(0).normal(size=(7, 8)) * scales).astype(np.float32)
    y[5], y[6, 0] = -np.inf, np.nan
    expected = [*(tsallis(row, alpha) for row in y[:5]), np.zeros(8), np.full(8, np.nan)]
    assert_allclose(jp.Tsallis(alpha).probabilities(y), expected, atol=2e-6)


@pytest.mark.oracle
def test_the_normalizer_of_a_root_between_two_floats():
    y = np.float32([0, -0.016])
    expected = (tsallis(y, 30.0)[0] ** 29 - 1) / 29
    assert_allclose(jp.Tsallis(30.0).normalizer(y), expected, atol=1e-6)


@pytest.mark.parametrize("alpha", [0.3, 1, 1.5, 2])
def test_every_option_at_once(alpha):
    rng = np.random.default_rng(1)
    y = (rng.normal(size=(6, 9)) * np.geomspace(0.01, 1e4, 6)[:, None]).astype(np.float32)
    options = {
        "prior": rng.uniform(0.1, 3, 9).astype(np.float32),
        "floor": rng.uniform(0, 0.1, 9).astype(np.float32),
        "cap": rng.uniform(0.3, 0.9, 9).astype(np.float32),
    }
    columns = {name: value[:, None] for name, value in options.items()}
    p = jp.Tsallis(jnp.float32(alpha)).probabilities(y.T, axis=0, total=2, **columns).T
    assert_allclose(p, [tsallis(row, np.float32(alpha), 2, **options) for row in y], atol=1e-6)


@pytest.mark.parametrize(
    ("known", "defined"),
    [
        pytest.param(jp.Exponential(), "psi", marks=pytest.mark.thorough),
        (jp.Tsallis(1.5), "psi"),
        (jp.Tsallis(0.5), "inverse"),
        pytest.param(jp.LogBarrier(), "inverse", marks=pytest.mark.thorough),
    ],
)
def test_one_method_gives_the_others(known, defined):
    members = {defined: lambda self, x: getattr(known, defined)(x), "bound": known.bound}
    potential = type("Partial", (jp.Potential,), members)()
    z = jnp.array([0, 1e-9, 0.01, 0.5, 1, 7])
    u = known.inverse(z[1:])
    assert_allclose(potential.inverse(z), known.inverse(z), rtol=1e-5, atol=1e-6)
    assert_allclose(potential.psi(u), known.psi(u), rtol=1e-5, atol=1e-9)
    assert_allclose(potential.primal(z), known.primal(z), rtol=1e-5, atol=1e-6)
    assert_allclose(potential.dual(jnp.array(Y)), known.dual(jnp.array(Y)), rtol=2e-6)


def test_log_probabilities_survive_underflow():
    y = jnp.array([0, -1, -40, -500, -1e30])
    ours, theirs = jp.Exponential().log_probabilities, jax.nn.log_softmax
    assert_allclose(ours(y), theirs(y), rtol=1e-6)
    assert_allclose(jax.jacrev(ours)(y), jax.jacrev(theirs)(y), atol=1e-6)


def test_samples_follow_the_probabilities():
    y = jnp.array([Y, [-jnp.inf] * 4])
    drawn = jp.Tsallis(2).sample(jax.random.key(0), y, (20_000, 2))
    counts = np.bincount(drawn[:, 0], minlength=4)
    assert_allclose(counts / 20_000, [0.625, 0.25, 0.125, 0], atol=0.012)
    assert counts[3] == 0 and (drawn[:, 1] == -1).all()
