"""`Chain` against enumeration, known values, and recursions in float64 NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import entr, logsumexp

import jaxpot as jp

Chain = jp.nn.Chain
pytestmark = pytest.mark.usefixtures("quick_compilation", "strict_promotion")
thorough = pytest.mark.thorough

# Nearly all the time goes into compiling, so most tests share these shapes.
BATCH, POSITIONS, LABELS = 4, 4, 3
LENGTHS = np.array([4, 3, 1, 0], np.int32)
LIVE = np.arange(POSITIONS) < LENGTHS[:, None]
COMPLETE = np.array([[0, 1, 2, 2], [2, 0, 1, 99], [1, 99, -1, 0], [0, 0, 0, 0]], np.int32)
PARTIAL = np.array([[0, -1, -1, 2], [-1, 0, 1, 99], [-1, 0, 0, 0], [0, 0, 0, 0]], np.int32)
SHARED, PER_STEP = (LABELS, LABELS), (POSITIONS - 1, LABELS, LABELS)
PER_SEQUENCE, PER_BOTH = (BATCH, 1, *SHARED), (BATCH, *PER_STEP)
WEIGHTS = np.array([1, 2, -0.5, 3], np.float32)
KEY = jax.random.key(0)


def model(tables=SHARED, scale=1.0, offset=0.0, forbidden=-np.inf):
    """Scores with NaN in the padding, and transitions. Some of each are forbidden."""
    random = np.random.default_rng(0)
    scores = scale * random.standard_normal((BATCH, POSITIONS, LABELS)) + offset
    transitions = scale * random.standard_normal(tables) - offset
    scores[0, 1, 0] = transitions[..., 0, 2] = forbidden
    scores[~LIVE] = np.nan
    if tables == PER_BOTH:
        transitions[~LIVE[:, 1:]] = np.nan
    return scores.astype(np.float32), transitions.astype(np.float32)


class Enumeration:
    """Every path of one sequence of the batch, with its score and its features."""

    def __init__(self, scores, transitions, sequence):
        self.length = LENGTHS[sequence]
        paths = list(itertools.product(range(LABELS), repeat=self.length))
        self.paths = np.array(paths, int).reshape(len(paths), self.length)
        entries = np.broadcast_to(np.arange(transitions.size).reshape(transitions.shape), PER_BOTH)
        at = np.arange(self.length)
        nodes = np.arange(scores.size).reshape(scores.shape)[sequence, at, self.paths]
        edges = entries[sequence, at[:-1], self.paths[:, :-1], self.paths[:, 1:]]
        used = np.concatenate([nodes, scores.size + edges], 1)
        self.features = np.eye(scores.size + transitions.size)[used].sum(1)
        self.scores = flat(scores, transitions)[used].sum(1)
        self.log_partition = logsumexp(self.scores)
        self.p = np.exp(self.scores - self.log_partition)

    def agreeing(self, labels):
        labels = labels[: self.length]
        return ((self.paths == labels) | (labels < 0)).all(1)

    def given(self, labels):
        scores = np.where(self.agreeing(labels), self.scores, -np.inf)
        return np.exp(scores - logsumexp(scores))

    def loss(self, labels):
        sides = self.agreeing(labels), ~self.agreeing(labels)
        right, wrong = (logsumexp(np.where(side, self.scores, -np.inf)) for side in sides)
        return np.logaddexp(0, wrong - right)

    def covariance(self, p):
        centred = self.features - p @ self.features
        return centred.T * p @ centred


def enumerate_all(scores, transitions):
    return [Enumeration(scores, transitions, sequence) for sequence in range(BATCH)]


def flat(*arrays):
    return np.concatenate([np.ravel(array) for array in arrays], dtype=float)


def weighted_gradient(function, *inputs):
    values, pullback = jax.vjp(function, *inputs)
    return values, flat(*pullback(WEIGHTS))


def test_known_values():
    scores = np.zeros((BATCH, POSITIONS, LABELS), np.float32)
    scores[0] = [[1, 0, 0], [0, 0.5, 2], [0, 1, 1], [0.5, 0, 1]]
    transitions = np.array([[0.5, 0, -np.inf], [0, 0.5, 0], [-1, 0, 0.5]], np.float32)
    for potential, log_partition, marginal in [
        (jp.Exponential(), 7.265610, [0.091952, 0.292192, 0.615856]),
        (jp.Tsallis(2.0), 5.563477, [0, 0.007812, 0.992188]),
    ]:
        chain = Chain(scores, transitions, LENGTHS, potential=potential)
        assert_allclose(chain.log_partition[0], log_partition, atol=2e-6)
        assert_allclose(chain.marginals[0, 1], marginal, atol=2e-6)
    assert chain.marginals[0, 1, 0] == 0
    best, paths = chain.top_k(30)
    assert_array_equal(best[0, :3], [5.5, 5, 4.5])
    assert_array_equal(paths[0, :2], [[2, 2, 2, 2], [1, 2, 2, 2]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 30.0},
        {"scale": 1e4},
        {"offset": 1e5},
        {"forbidden": -1e4},
        {"forbidden": np.finfo(np.float32).min},
        {"tables": PER_BOTH},
        pytest.param({"tables": PER_STEP}, marks=thorough),
        pytest.param({"tables": PER_SEQUENCE, "scale": 30.0}, marks=thorough),
    ],
    ids=str,
)
def test_sums_and_gradients_match_enumeration(options):
    inputs = model(**options)
    chain, exact = Chain(*inputs, LENGTHS), enumerate_all(*inputs)
    means = np.array([each.p @ each.features for each in exact])
    assert_allclose(flat(chain.marginals), means.sum(0)[: inputs[0].size], atol=2e-6)
    assert_allclose(chain.entropy, [entr(each.p).sum() for each in exact], atol=3e-6)
    values, gradient = weighted_gradient(lambda *x: Chain(*x, LENGTHS).log_partition, *inputs)
    assert_allclose(values, [each.log_partition for each in exact], 1e-6, 1e-6)
    assert_allclose(gradient, WEIGHTS @ means, atol=1e-5)
    for labels in COMPLETE, PARTIAL:
        pairs = list(zip(exact, labels, strict=True))
        values, gradient = weighted_gradient(
            lambda *x, y=labels: Chain(*x, LENGTHS).loss(y), *inputs
        )
        assert_allclose(values, [each.loss(y) for each, y in pairs], 2e-5, 1e-37)
        clamped = np.array([each.given(y) @ each.features for each, y in pairs])
        assert_allclose(gradient, WEIGHTS @ (means - clamped), atol=1e-5)


@pytest.mark.parametrize("labels", [COMPLETE, PARTIAL])
@pytest.mark.parametrize("margin", [25.0, 70.0])
def test_a_tiny_loss_keeps_its_digits(labels, margin):
    scores, transitions = model()
    scores += np.float32(margin) * (labels[..., None] == np.arange(LABELS))
    expected = [
        each.loss(y) for each, y in zip(enumerate_all(scores, transitions), labels, strict=True)
    ]
    assert 0 < expected[0] < 1e-8
    chain = Chain(scores, transitions, LENGTHS)
    assert_allclose(chain.loss(labels), expected, 3e-5)
    assert_array_equal(chain.log_probability(labels), -chain.loss(labels))


def test_a_path_survives_the_underflow_of_its_weight():
    """No label may change, and the one that is far behind at first wins in the end."""
    scores, transitions = model()
    scores[0] = [[0, -300, -np.inf], [0, 0, 0], [0, 0, 0], [0, 301, 0]]
    transitions[:] = np.where(np.eye(LABELS), 0, -np.inf)
    marginals = Chain(scores, transitions, LENGTHS).marginals[0]
    assert_allclose(marginals, np.tile([1, np.e, 0], (POSITIONS, 1)) / (1 + np.e), 1e-6)


@pytest.mark.oracle
def test_a_long_chain():
    random, length, size = np.random.default_rng(0), 3000, 46
    scores = (3 * random.standard_normal((length, size)) + 1e4).astype(np.float32)
    transitions = random.standard_normal((size, size)).astype(np.float32)
    labels = scores.argmax(1)
    exact, ahead, back = (
        scores - np.float64(1e4),
        np.zeros((length, size)),
        np.zeros((length, size)),
    )
    for t in range(1, length):
        ahead[t] = np.logaddexp.reduce((ahead[t - 1] + exact[t - 1])[:, None] + transitions, 0)
        back[-t - 1] = np.logaddexp.reduce(back[-t] + exact[-t] + transitions, 1)
    log_partition = logsumexp(ahead[-1] + exact[-1])
    path = exact.max(1).sum() + transitions[labels[:-1], labels[1:]].sum(dtype=float)
    loss, gradient = jax.jit(jax.value_and_grad(lambda x: Chain(x, transitions).loss(labels)))(
        scores
    )
    assert_allclose(loss, log_partition - path, 2e-6)
    marginals = np.exp(ahead + exact + back - log_partition)
    assert_allclose(gradient, marginals - np.eye(size)[labels], atol=3e-6)


@pytest.mark.parametrize("tables", [SHARED, pytest.param(PER_BOTH, marks=thorough)])
def test_paths_match_enumeration(tables):
    inputs, k, draws = model(tables), 30, 20_000
    chain = Chain(*inputs, LENGTHS)
    (scores, paths), samples = chain.top_k(k), np.asarray(chain.sample(KEY, draws))
    assert_array_equal(chain.most_probable(), paths[:, 0])
    for sequence, exact in enumerate(enumerate_all(*inputs)):
        order = np.argsort(-exact.scores)[: min(k, (exact.p > 0).sum())]
        expected = np.full((k, POSITIONS), -1)
        expected[: len(order), : exact.length] = exact.paths[order]
        assert_array_equal(paths[sequence], expected)
        padded = np.pad(exact.scores[order], (0, k - len(order)), constant_values=-np.inf)
        assert_allclose(scores[sequence], padded, atol=2e-6)
        drawn = (samples[:, sequence, None, : exact.length] == exact.paths).all(-1).mean(0)
        assert (np.abs(drawn - exact.p) <= 5 * np.sqrt(exact.p / draws)).all()
    assert (samples[:, ~LIVE] == -1).all()


@pytest.mark.parametrize("tables", [SHARED, pytest.param(PER_BOTH, marks=thorough)])
def test_second_derivatives_are_covariances(tables):
    inputs, random = model(tables), np.random.default_rng(1)
    direction = tuple(random.standard_normal(x.shape, np.float32) for x in inputs)
    pairs = zip(enumerate_all(*inputs), PARTIAL, strict=True)
    hessian = sum(each.covariance(each.p) - each.covariance(each.given(y)) for each, y in pairs)

    def slope(*inputs):
        return jax.jvp(lambda *x: Chain(*x, LENGTHS).loss(PARTIAL).sum(), inputs, direction)[1]

    product = jax.jit(jax.grad(slope, (0, 1)))(*inputs)
    assert_allclose(flat(*product), hessian @ flat(*direction), atol=1e-5)


@thorough
def test_derivatives_of_marginals_and_entropy():
    inputs, random = model(), np.random.default_rng(1)
    exact, cost = enumerate_all(*inputs), random.standard_normal(inputs[0].shape, np.float32)
    gradient = jax.grad(lambda *x: (Chain(*x, LENGTHS).marginals * cost).sum(), (0, 1))(*inputs)
    covariance = sum(each.covariance(each.p) for each in exact)
    assert_allclose(flat(*gradient), covariance[:, : cost.size] @ flat(cost), atol=1e-5)
    gradient = jax.grad(lambda *x: Chain(*x, LENGTHS).entropy.sum(), (0, 1))(*inputs)
    finite = np.nan_to_num(flat(*inputs), neginf=0)
    assert_allclose(flat(*gradient), -covariance @ finite, atol=1e-5)


def test_batch_axes_and_vmap():
    scores, transitions = model()
    whole = Chain(scores, transitions, LENGTHS)
    square = Chain(scores.reshape(2, 2, POSITIONS, LABELS), transitions, LENGTHS.reshape(2, 2))
    assert_array_equal(square.marginals.reshape(scores.shape), whole.marginals)
    assert square.sample(KEY, (2, 10_000)).shape == (2, 10_000, 2, 2, POSITIONS)

    @jax.jit
    @jax.vmap
    def one(scores, length, labels):
        return Chain(scores, transitions, length).loss(labels)

    for labels in COMPLETE, PARTIAL:
        assert_allclose(one(scores, LENGTHS, labels), whole.loss(labels), 1e-6)


@thorough
@pytest.mark.parametrize("potential", [jp.Exponential(), jp.Tsallis(1.5)])
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 1, 3), (3, 1)])
def test_degenerate_shapes(shape, potential):
    scores, labels = jnp.zeros(shape), jnp.zeros(shape[:-1], int)
    transitions = jnp.zeros((shape[-2] - 1, shape[-1], shape[-1]))
    chain = Chain(scores, transitions, potential=potential)
    assert_allclose(chain.marginals, np.full(shape, 1 / shape[-1]), 1e-6)
    gradient = jax.grad(
        lambda x: Chain(x, transitions, None, potential=potential).loss(labels).sum()
    )(scores)
    assert_allclose(gradient, chain.marginals - jax.nn.one_hot(labels, shape[-1]), atol=1e-6)
    assert chain.sample(KEY).shape == chain.most_probable().shape == shape[:-1]
    assert chain.top_k(2)[1].shape == (*shape[:-2], 2, shape[-2])


@thorough
def test_precisions():
    scores, transitions = model()
    half = Chain(jnp.asarray(scores, jnp.bfloat16), transitions, LENGTHS)
    assert_array_equal(
        half.entropy, Chain(half.scores.astype("float32"), transitions, LENGTHS).entropy
    )
    with jax.enable_x64(True):
        losses = Chain(scores.astype(float), transitions, LENGTHS).loss(PARTIAL.astype(int))
    exact = zip(enumerate_all(scores, transitions), PARTIAL, strict=True)
    assert_allclose(losses, [each.loss(y) for each, y in exact], 1e-13)


def smoothed_log_partition(alpha, scores, transitions, labels=None):
    """The recursion of the definition, with a root finder for each row."""

    def smoothed_max(row):
        row, d = row[row > -np.inf], alpha - 1
        if len(row) < 2:
            return row.max(initial=-np.inf)

        def psi(shift):
            return np.maximum(1 + d * (row - row.max() + shift), 0) ** (1 / d)

        p = psi(brentq(lambda shift: psi(shift).sum() - 1, -100, 0, xtol=1e-15))
        return p @ row + (1 - (p**alpha).sum()) / (alpha * d)

    scores = scores.astype(float)
    if labels is not None:
        agrees = (labels[..., None] == np.arange(LABELS)) | (labels[..., None] < 0)
        scores = np.where(agrees, scores, -np.inf)
    found = np.zeros(BATCH)
    for sequence in np.flatnonzero(LENGTHS):
        values, *rest = scores[sequence, : LENGTHS[sequence]]
        for row in rest:
            values = row + [smoothed_max(values + column) for column in transitions.T]
        found[sequence] = smoothed_max(values)
    return found


def smoothed_loss(labels, *model):
    return smoothed_log_partition(*model) - smoothed_log_partition(*model, labels)


@pytest.mark.parametrize("alpha", [1.5, pytest.param(0.5, marks=thorough)])
def test_the_fenchel_young_loss(alpha):
    (scores, transitions), potential = model(), jp.Tsallis(alpha)
    direction = np.random.default_rng(1).standard_normal(SHARED)

    @jax.jit
    def losses(scores, transitions, labels):
        def loss(transitions):
            return Chain(scores, transitions, LENGTHS, potential=potential).loss(labels)

        values, pullback = jax.vjp(loss, transitions)
        return values, pullback(WEIGHTS)[0]

    for labels in COMPLETE, PARTIAL:
        values, gradient = losses(scores, transitions, labels)
        up, down = (
            smoothed_loss(labels, alpha, scores, transitions + h * direction) for h in (1e-6, -1e-6)
        )
        assert_allclose(values, (up + down) / 2, 1e-5)
        assert_allclose(flat(gradient) @ flat(direction), WEIGHTS @ (up - down) / 2e-6, atol=1e-5)
    if alpha == 1.5:
        # The loss reaches 0 at a margin of 2.
        for labels in COMPLETE, PARTIAL:
            given = (labels[..., None] == np.arange(LABELS)).astype(np.float32)
            flat_table = np.zeros(SHARED, np.float32)
            assert not losses(2.5 * given, flat_table, labels)[0].any()
            expected = smoothed_loss(labels, alpha, 1.99 * given, flat_table)
            assert 0 < expected[0] < 1e-5
            assert_allclose(losses(1.99 * given, flat_table, labels)[0], expected, 1e-3, 1e-14)


def test_a_sparse_chain_is_one_distribution():
    scores, transitions = model(scale=0.5)
    chain = Chain(scores, transitions, LENGTHS, potential=jp.Tsallis(2.0))
    paths = np.array(list(itertools.product(range(LABELS), repeat=POSITIONS)), np.int32)
    p = np.exp([np.asarray(chain.log_probability(np.tile(path, (BATCH, 1))))[0] for path in paths])
    assert 1 < (p > 0).sum() < len(p) / 2
    assert_allclose(chain.marginals[0], np.tensordot(p, np.eye(LABELS)[paths], 1), atol=1e-6)
    assert_allclose(chain.entropy[0], entr(p).sum(), 1e-5)
    bump = np.zeros(scores.shape)
    bump[0, 2, 1] = 1e-6
    up, down = (smoothed_log_partition(2, scores + h, transitions)[0] for h in (bump, -bump))
    assert_allclose(chain.marginals[0, 2, 1], (up - down) / 2e-6, atol=1e-6)


@thorough
def test_alpha_has_a_gradient():
    scores, transitions = model()

    def total(alpha):
        chain = Chain(scores, transitions, LENGTHS, potential=jp.Tsallis(alpha))
        return jnp.stack([chain.log_partition[0], chain.loss(PARTIAL)[0], chain.marginals[0, 2, 1]])

    def exact(alpha):
        bump = np.zeros(scores.shape)
        bump[0, 2, 1] = 1e-5
        up, down = (
            smoothed_log_partition(alpha, scores + h, transitions)[0] for h in (bump, -bump)
        )
        loss = smoothed_loss(PARTIAL, alpha, scores, transitions)[0]
        return np.array([(up + down) / 2, loss, (up - down) / 2e-5])

    expected = (exact(1.3001) - exact(1.2999)) / 2e-4
    assert_allclose(jax.jit(jax.jacrev(total))(jnp.float32(1.3)), expected, atol=3e-5)


def test_forbidden_labels_have_an_infinite_loss_and_no_gradient():
    inputs = model()
    for labels in COMPLETE.copy(), PARTIAL.copy():
        labels[0] = [1, 1, 0, 2]
        values, gradient = weighted_gradient(
            lambda *x, y=labels: Chain(*x, LENGTHS).loss(y), *inputs
        )
        assert values[0] == np.inf and np.isfinite(flat(values)[1:]).all()
        assert np.isfinite(gradient).all() and not gradient[: POSITIONS * LABELS].any()


@jax.jit
def traced_results(scores, transitions, lengths, labels):
    chain = Chain(scores, transitions, lengths)
    return chain.loss(labels), chain.most_probable()


@pytest.mark.parametrize(
    "argument, where, value, message",
    [
        (0, (1, 1), -np.inf, "no allowed path"),
        (0, (1, 1, 0), np.nan, "NaN or \\+inf"),
        (0, (1, 0, 0), np.inf, "NaN or \\+inf"),
        (2, 1, POSITIONS + 1, "length must be from 0"),
        (2, 1, -1, "length must be from 0"),
        (3, (1, 2), LABELS, "past the last"),
    ],
)
def test_a_bad_sequence_raises_or_fails_alone(argument, where, value, message):
    inputs = [*model(), LENGTHS.copy(), COMPLETE.copy()]
    expected = [np.array(result) for result in traced_results(*inputs)]
    inputs[argument][where] = value
    for scores, transitions, lengths, labels in inputs, map(jnp.asarray, inputs):
        with pytest.raises(ValueError, match=message):
            Chain(scores, transitions, lengths).loss(labels)
    expected[0][1] = np.nan
    if argument != 3:
        expected[1][1] = -1
    for found, wanted in zip(traced_results(*inputs), expected, strict=True):
        assert_allclose(found, wanted, 1e-6)


@pytest.mark.parametrize("potential", [None, jp.Tsallis(2.0)])
@pytest.mark.parametrize("value, message", [(-np.inf, "no allowed path"), (np.nan, "NaN or")])
def test_every_method_notices_a_bad_sequence(potential, value, message):
    scores, transitions = model()
    scores[1, 1] = value
    chain = Chain(scores, transitions, LENGTHS, potential=potential)
    calls = [lambda: chain.log_partition, lambda: chain.marginals, lambda: chain.entropy]
    calls += [lambda: chain.log_probability(PARTIAL), chain.most_probable, lambda: chain.top_k(30)]
    for call in calls + [lambda: chain.sample(KEY, 20_000)] * (potential is None):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x, t: Chain(x[0, 0], t), "must have the shape"),
        (lambda x, t: Chain(x[:, :0], t), "at least one position"),
        (lambda x, t: Chain(x, t[:1]), "`transitions` has shape"),
        (lambda x, t: Chain(x, np.zeros((POSITIONS, *SHARED))), "`transitions` has shape"),
        (lambda x, t: Chain(x, t, LIVE), "must be integers"),
        (lambda x, t: Chain(x, t, [1, 2]), "`lengths` has shape"),
        (lambda x, t: Chain(x, t, 2**32 + 1), "length must be"),
        (lambda x, t: Chain(x, t, potential=1.5), "expected a potential"),
        (lambda x, t: Chain(x, t, potential=jp.Tsallis(np.ones(3))), "one alpha"),
        (lambda x, t: Chain(x, t).loss(COMPLETE[0]), "`labels` has shape"),
        (
            lambda x, t: Chain(x, t, LENGTHS, potential=jp.LogBarrier()).loss(COMPLETE),
            "regulariser is infinite",
        ),
        (lambda x, t: Chain(x, t).top_k(0), "`k`"),
        (lambda x, t: Chain(x, t).top_k(10**9), "`k`"),
        (lambda x, t: Chain(x, t).sample(KEY, (10**5, 10**5)), "number of samples"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(*model())
