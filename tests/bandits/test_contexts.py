"""The contextual learners and environments, against NumPy in float64."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.sparse import csr_array
from scipy.special import softmax

import jaxpot as jp
from jaxpot import bandits
from jaxpot.bandits import Classification, Linear, exp4, greedy, lin_ucb, simulate, square_cb

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
ARMS, FEATURES, EXPERTS, ROUNDS, DELAY = 3, 19, 5, 40, 2
UNITS = np.geomspace(0.1, 30, FEATURES)
EXAMPLES = ((RNG.normal(size=(12, FEATURES)) + 2) * UNITS).astype(np.float32)
LABELS = np.arange(12) % ARMS
DATA = Classification(EXAMPLES, LABELS)
# The first expert always advises arm 1, which is often unavailable.
POLICIES = RNG.normal(size=(EXPERTS - 1, ARMS, FEATURES)) / UNITS / 10
MODEL = eqx.nn.Linear(FEATURES, ARMS, key=KEY)
X = EXAMPLES[0]


def advice(x, np=jnp):
    weights = np.exp(np.asarray(POLICIES) @ x)
    return np.concatenate([np.eye(ARMS)[1:2], weights / weights.sum(1, keepdims=True)])


def log_barrier(gaps):
    gaps = gaps - gaps.min()
    return 1 / (brentq(lambda x: (1 / (x + gaps)).sum() - 1, 0.5, 2 * len(gaps)) + gaps)


def on_least(losses):
    tied = np.isclose(losses, losses.min(), 1e-12, 0)
    return tied / tied.sum()


def recent_mean(terms):
    return np.average(terms, weights=np.arange(1, len(terms) + 1)) if len(terms) else 0


def standardized(column):
    clipped, distances = [column[0]], []
    for previous, x in itertools.pairwise(column):
        centre, limit = recent_mean(clipped), 4 * recent_mean(distances) or np.inf
        clipped.append(np.clip(x, centre - limit, centre + limit))
        if x != previous or clipped[-1] != x:
            distances.append(abs(clipped[-1] - centre))
    return (column[-1] - recent_mean(clipped)) / (recent_mean(distances) or 1)


class LinearSquareCB:
    def __init__(self):
        self.seen, self.losses, self.pulls = [], [], np.zeros(ARMS)
        self.weights, self.constant = np.zeros((ARMS, FEATURES + 1)), FEATURES**0.25

    def inputs(self, x):
        return np.array([*map(standardized, np.array([*self.seen, x]).T), self.constant])

    def link(self, losses):
        return log_barrier(10 * np.sqrt(ARMS * (len(self.seen) + 1)) * losses)

    def probabilities(self, x, where):
        return self.link(self.weights[where] @ self.inputs(x))

    def update(self, x, where, arm, loss, probability):
        fall = min([*self.losses, loss]) - min(self.losses, default=0)
        self.weights[:, -1] += fall / (1 + self.pulls) / self.constant
        z, share = self.inputs(x), (1 + self.pulls[arm] / 20) ** -0.5
        self.weights[arm] += share * (loss - self.weights[arm] @ z) * z / (z @ z)
        self.seen.append(x)
        self.losses.append(loss)
        self.pulls[arm] += 1


class LinearGreedy(LinearSquareCB):
    link = staticmethod(on_least)


class Boltzmann:
    """The linear `MODEL`, trained with momentum."""

    def __init__(self):
        self.weights, self.velocity, self.count = np.c_[MODEL.weight, MODEL.bias], 0, 0

    def probabilities(self, x, where):
        return softmax(-(0.1 + 0.01 * self.count) * self.weights[where] @ np.append(x, 1))

    def update(self, x, where, arm, loss, probability):
        x = np.append(x, 1)
        gradient = np.outer(np.eye(ARMS)[arm], (self.weights[arm] @ x - loss) * x)
        self.velocity = 0.5 * self.velocity + gradient
        self.weights, self.count = self.weights - 1e-5 * self.velocity, self.count + 1


class LinUCB:
    def __init__(self):
        self.gram = np.tile(2 * np.eye(FEATURES + 1), (ARMS, 1, 1))
        self.moments = np.zeros((ARMS, FEATURES + 1))

    def probabilities(self, x, where):
        x = np.append(x, 1)
        solved = np.linalg.solve(self.gram, x)
        return on_least(((solved * self.moments).sum(1) - 0.5 * np.sqrt(solved @ x))[where])

    def update(self, x, where, arm, loss, probability):
        x = np.append(x, 1)
        self.gram[arm] += np.outer(x, x)
        self.moments[arm] += loss * x


class Exp4:
    def __init__(self):
        self.sums, self.t = np.zeros(EXPERTS), 1

    def advice(self, x, where):
        rows = [row * where if row @ where else 1.0 * where for row in advice(x, np)]
        return np.array([row / row.sum() for row in rows])

    def probabilities(self, x, where):
        weights = softmax(-np.sqrt(np.log(EXPERTS) / (ARMS * self.t)) * self.sums)
        return (weights @ self.advice(x, where))[where]

    def update(self, x, where, arm, loss, probability):
        self.sums += self.advice(x, where)[:, arm] * loss / probability
        self.t += 1


BOLTZMANN = square_cb(
    model=MODEL,
    optimizer=optax.sgd(1e-5, momentum=0.5),
    potential=jp.Exponential(),
    gamma=lambda count: 0.1 + 0.01 * count.astype(float),
)
PAIRS = {
    "square_cb": (square_cb(features=FEATURES), LinearSquareCB),
    "exp4": (exp4(advice, experts=EXPERTS), Exp4),
    "lin_ucb": (lin_ucb(features=FEATURES, alpha=0.5, regularization=2), LinUCB),
    "greedy": (greedy(features=FEATURES), LinearGreedy),
    "a model": (BOLTZMANN, Boltzmann),
}
SQUARE_CB, EXP4, LIN_UCB, GREEDY, _ = (learner for learner, _ in PAIRS.values())


class Sleepy(bandits.Environment):
    """`DATA`, with arms that come and go."""

    arms: int = ARMS

    def init(self, key):
        return DATA.init(key)

    def draw_context(self, state, t, key):
        return DATA.draw_context(state, t, key)

    def draw_available(self, state, t, key, context):
        return jnp.array([True, t % 2 == 0, t % 5 > 0])

    def losses(self, state, t, key, context):
        return DATA.losses(state, t, key, context)


@pytest.mark.parametrize(
    "name", [*[*PAIRS][:2], *(pytest.param(x, marks=pytest.mark.thorough) for x in [*PAIRS][2:])]
)
def test_a_resumed_log_with_delays_and_missing_arms_replays_in_numpy(name):
    learner, oracle = PAIRS[name][0], PAIRS[name][1]()
    options = {"delay": DELAY, "record": True, "checkpoints": 1}
    first = simulate(learner, Sleepy(), ROUNDS // 2, 2, key=KEY, **options)
    second = simulate(learner, Sleepy(), ROUNDS // 2, state=first.state, **options)
    fields = "contexts", "available", "arms", "losses", "probabilities"
    log = [np.concatenate([getattr(x, field)[1] for x in (first, second)]) for field in fields]
    rounds, regret = list(zip(log[0].astype(float), *log[1:], strict=True)), 0
    for t, (x, where, arm, loss, probability) in enumerate(rounds):
        p, label = np.zeros(ARMS), LABELS[(x == EXAMPLES).all(1)].item()
        p[where] = oracle.probabilities(x, where)
        assert probability == pytest.approx(p[arm], rel=1e-3) and loss == (arm != label)
        regret += where[label] - p[label]
        if t >= DELAY:
            oracle.update(*rounds[t - DELAY])
    assert second.regret[1, -1] == pytest.approx(regret, rel=1e-4)


@pytest.mark.parametrize("name", PAIRS)
def test_play_by_hand_matches_numpy(name):
    learner, oracle, rng = PAIRS[name][0], PAIRS[name][1](), np.random.default_rng(1)
    state = learner.init(ARMS)
    for t, example in enumerate(rng.integers(len(LABELS), size=ROUNDS)):
        x, p = EXAMPLES[example].astype(float), np.zeros(ARMS)
        where = np.array([True, t % 2, t % 5], bool)
        p[where] = oracle.probabilities(x, where)
        assert_allclose(learner.probabilities(state, context=x, where=where), p, 1e-3)
        arm = rng.choice(ARMS, p=p / p.sum())
        loss, mask = 0.9 * (arm != LABELS[example]), {"where": where} if name == "exp4" else {}
        state = learner.update(state, arm, loss, context=x.tolist(), **mask)
        oracle.update(x, where, arm, loss, p[arm])


@pytest.mark.parametrize("arms", [4, 16, 1024])
def test_the_log_barrier_converges_on_its_slowest_scores(arms):
    model = eqx.nn.PReLU(1.0)  # The context is the prediction.
    learner = square_cb(model=model, optimizer=optax.sgd(0.1), gamma=1.0)
    for gap in [0, 1e-3, *arms * np.linspace(0.5, 2, 7), 1e30]:
        gaps = np.append(0, np.full(arms - 1, gap))
        p = learner.probabilities(learner.init(arms), context=gaps)
        assert_allclose(p, log_barrier(gaps), 3e-6)


@eqx.filter_jit
def trained(learner, contexts, losses):
    def step(state, seen):
        return learner.update(state, 0, seen[1], context=seen[0]), None

    return jax.lax.scan(step, learner.init(1), (contexts, losses))[0]


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("units", "origin", "penalty"),
    [([1e-3, 1, 1e9], 0, 1e-6), ([1, 1e3, 1e6], 100, 1), ([1, 1, 1], 0, 1e8)],
    ids=["unscaled", "far from 0", "as if after 10^8 rounds"],
)
def test_ridge_regression_stays_accurate(units, origin, penalty):
    rng = np.random.default_rng(2)
    plain = rng.normal(size=(100_000, 3))
    x = ((plain + origin) * units).astype(np.float32)
    losses = (plain @ [0.3, -0.2, 0.1] + rng.normal(0.5, 0.5, len(x))).astype(np.float32)
    learner = lin_ucb(features=3, regularization=penalty)
    state = trained(learner, x, losses)

    scales = np.append(units, 1)
    design = np.c_[x, np.ones(len(x))] / scales
    inverse = np.linalg.inv(design.T @ design + penalty * np.diag(scales**-2.0))
    for context, row in zip(x[:5], design[:5], strict=True):
        assert_allclose(learner.predict(state, context), row @ inverse @ design.T @ losses, 2e-4)
        width = learner.regressor.widths(state, context)
        assert_allclose(width, np.sqrt(row @ inverse @ row), 2e-5)


@pytest.mark.parametrize(
    "flaw", ["none", "outliers", "an outlier first", "a rare feature", "a jump", "large losses"]
)
def test_the_linear_model_finds_the_means_in_any_units(flaw):
    rng = np.random.default_rng(3)
    plain = rng.normal(size=(5000, 3)) * [1, 1, 0]
    means = plain @ [0.3, -0.2, 0] + (-1000 if flaw == "large losses" else 0.5)
    if flaw == "outliers":
        plain[100::200] += 1e4
    elif flaw == "an outlier first":
        plain[0] += 1e4
    elif flaw == "a rare feature":
        plain[100::500, 2] = 1
    elif flaw == "a jump":
        plain[3:, 2], plain[6:, 2] = 1e-4, 1e3
    x, learner = (plain + 50) * [1e-8, 1e8, 1], greedy(features=3)
    state = trained(learner, x, rng.normal(means, 0.03))
    assert_allclose([learner.predict(state, row)[0] for row in x[-10:]], means[-10:], atol=0.05)


def test_the_origin_of_the_losses_does_not_change_the_play():
    def chances_after(origin):
        state = SQUARE_CB.init(ARMS)
        for t, x in enumerate(EXAMPLES):
            state = SQUARE_CB.update(state, t % 2, origin + np.sin(t), context=x)
        return SQUARE_CB.probabilities(state, context=X)

    assert_allclose(chances_after(-5), chances_after(0), 1e-3)


def test_a_context_may_be_a_tuple_or_hold_large_integers():
    learner = lin_ucb(features=2)
    state = learner.update(learner.init(1), 0, 1.0, context=[2**32 + 1, 0])
    assert learner.predict(state, (2.0**31, 0)) == pytest.approx(0.5)


def test_a_model_may_take_a_pytree_and_have_dropout_and_an_optimiser_that_reads_the_loss():
    layers = [eqx.nn.Lambda(lambda x: x["pixels"]), eqx.nn.Dropout(), MODEL]
    learner = greedy(model=eqx.nn.Sequential(layers), optimizer=optax.polyak_sgd())
    state = learner.update(learner.init(ARMS), 1, 7.0, context={"pixels": X})
    # Polyak's step halves the error of a linear model.
    expected = MODEL(X).at[1].set((MODEL(X)[1] + 7) / 2)
    assert_allclose(learner.predict(state, {"pixels": X}), expected, 1e-5)


def test_examples_are_uniform_and_differ_between_runs():
    data, rounds = Classification(np.arange(5)[:, None], np.arange(5) % 2), np.arange(1, 5001)
    shown = jax.jit(jax.vmap(lambda key, t: data.draw_context(data.init(key), t, KEY), (None, 0)))
    first, second = (np.asarray(shown(key, rounds), int)[:, 0] for key in jax.random.split(KEY))
    assert_allclose(np.bincount(5 * first + second), np.full(25, 200), atol=60)


def test_the_linear_environment_has_its_means_and_noise():
    environment = Linear([[1, 2, 0], [0, -1, 3]], bias=[0.5, 0], std=[0.1, 2])

    def one_round(keys):
        context = environment.draw_context(None, 1, keys[0])
        return context, *environment.losses(None, 1, keys[1], context)

    x, losses, means = map(
        np.asarray, jax.jit(jax.vmap(one_round))(jax.random.split(KEY, (4000, 2)))
    )
    assert_allclose(np.linalg.norm(x, axis=1), 1, 1e-6)
    assert_allclose(x.T @ x / len(x), np.eye(3) / 3, atol=0.02)
    assert_allclose(means, x @ [[1, 0], [2, -1], [0, 3]] + [0.5, 0], atol=1e-6)
    assert_allclose((losses - means).std(0), [0.1, 2], 0.05)


@pytest.mark.thorough
def test_a_resumed_run_is_the_whole_run():
    whole = simulate(SQUARE_CB, DATA, 60, 4, key=KEY)
    rest = simulate(SQUARE_CB, DATA, 35, state=simulate(SQUARE_CB, DATA, 25, 4, key=KEY).state)
    assert_array_equal(whole.counts, rest.counts)
    assert_allclose(whole.regret[:, -1], rest.regret[:, -1], 1e-6)


@pytest.mark.parametrize(("horizon", "message"), [(None, "past the horizon"), (8, "differs")])
def test_exp4_keeps_to_the_horizon_of_its_forecaster(horizon, message):
    learner = exp4(advice, experts=EXPERTS, forecaster=bandits.hedge())
    first = simulate(learner, DATA, 2, key=KEY, horizon=4)
    with pytest.raises(ValueError, match=message):
        simulate(learner, DATA, 3, state=first.state, horizon=horizon)
    assert simulate(learner, DATA, 2, state=first.state).counts.sum() == 4


def test_the_least_loss_is_played_however_xla_rounds_it():
    # With quick compilation, XLA computes these bounds twice and rounds them differently.
    result = simulate(LIN_UCB, DATA, ROUNDS, 2, key=KEY, checkpoints=1)
    assert np.isfinite(result.regret).all() and (result.counts > 0).all()


def chances(learner, context=X):
    return learner.probabilities(learner.init(ARMS), context=context)


def updated(learner, loss=1.0, context=X, **options):
    return learner.update(learner.init(ARMS), 1, loss, context=context, **options)


def diverge():
    learner = greedy(model=MODEL, optimizer=optax.sgd(1.0))
    state = learner.init(ARMS)
    for _ in range(30):
        state = learner.update(state, 0, 1.0, context=X)


SPARSE = bandits.INF(jp.Tsallis(2.0), 0.1, estimator=bandits.FullInformation())
BAD_INPUT = [
    (lambda: Classification(EXAMPLES, LABELS - 1), "whole numbers from 0"),
    (lambda: Classification(EXAMPLES, LABELS / 2), "whole numbers from 0"),
    (lambda: Classification(EXAMPLES, LABELS.astype(str)), "np.unique"),
    (lambda: Classification(EXAMPLES, LABELS, arms=2), "below the number of `arms`"),
    (lambda: Classification(EXAMPLES, LABELS[1:]), r"\(12, 19\) and \(11,\)"),
    (lambda: Classification(EXAMPLES * np.nan, LABELS), "`features` holds a NaN"),
    (lambda: Linear([1.0, 2.0]), r"shape \(arms, features\)"),
    (lambda: Linear([[1.0]], std=-1), "`std` must be at least 0"),
    (lambda: Linear([[1.0]], bias=[0, 0]), "`bias` must be one number or"),
    (lambda: square_cb(model=MODEL), "both a `model` and an `optimizer`"),
    (lambda: square_cb(model=MODEL, optimizer=optax.adam), "`optimizer` must be"),
    (lambda: square_cb(features=2, gamma=-1), "`gamma` must be"),
    (lambda: chances(square_cb(features=FEATURES, gamma=lambda t: X[:3])), "return one number"),
    (lambda: lin_ucb(features=2, regularization=0), "above 0"),
    (lambda: exp4(advice, experts=2, forecaster=bandits.exp3()), "full information"),
    (lambda: exp4(advice, experts=2, forecaster=SPARSE).init(2), "`floor` or a `mix`"),
    (lambda: chances(SQUARE_CB, None), "needs a context"),
    (lambda: chances(LIN_UCB, X[:1]), r"shape \(19,\).* not \(1,\)"),
    (lambda: chances(BOLTZMANN, X[:2]), r"`model` failed on a context of shape \(2,\)"),
    (lambda: chances(exp4(advice, experts=2)), r"`advice` must map .* \(2, 3\)"),
    (lambda: chances(exp4(lambda x: jnp.ones((1, 3)), experts=1)), "must be a distribution"),
    (lambda: updated(GREEDY, context=X * np.inf), "context holds a NaN"),
    (lambda: updated(EXP4, -0.5), r"outside \[0, 1\]"),
    (lambda: updated(EXP4, where=[True, False, True]), "not available"),
    (lambda: GREEDY.predict(LIN_UCB.init(ARMS), X), "another learner"),
    (diverge, "diverged"),
    (lambda: simulate(GREEDY, bandits.Bernoulli([0, 1]), 5, key=KEY), "needs a context"),
    (lambda: simulate(greedy(features=2), DATA, 5, key=KEY), r"shape \(2,\).* not \(19,\)"),
    (
        lambda: simulate(greedy(model=MODEL, optimizer=optax.sgd(1.0)), DATA, 50, key=KEY),
        "regressor has diverged",
    ),
    pytest.param(
        lambda: simulate(EXP4, Linear(np.ones((ARMS, FEATURES))), 50, key=KEY),
        r"outside \[0, 1\]",
        marks=pytest.mark.thorough,
    ),
]


@pytest.mark.parametrize(("call", "message"), BAD_INPUT)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: square_cb(features=2, gamma="high"), "`gamma` must hold real"),
        (lambda: lin_ucb(features=2, alpha=None), "`alpha` must hold real"),
        (lambda: Classification(csr_array(EXAMPLES), LABELS), "`features` .* dense"),
        (lambda: Linear([[1.0], [1.0, 2.0]]), "`weights` must hold real"),
        (lambda: chances(GREEDY, "text"), "context must hold real"),
        (lambda: chances(GREEDY, jnp.asarray(X * 1j)), "context must hold real"),
    ],
)
def test_a_wrong_type_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_traced_arm_out_of_range_gives_nan():
    def after(arm):
        return LIN_UCB.probabilities(
            LIN_UCB.update(LIN_UCB.init(ARMS), arm, 1.0, context=X), context=X
        )

    assert np.isnan(jax.jit(after)(ARMS)).all()
