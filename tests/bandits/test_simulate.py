import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.random import threefry_2x32

import jaxpot as jp
from jaxpot import bandits
from jaxpot.bandits import INF, Bernoulli, FullInformation, Replay, simulate, simulation
from jaxpot.online import noise

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
MEANS = np.array([0.6, 0.3, 0.5, 0.7])
TABLE = np.random.default_rng(0).uniform(size=(60, 4))


class Spiteful(bandits.Environment):
    """Punishes the arm played most, and uses a scatter, a reduction and its key to do so."""

    arms: int
    penalty: float = 1.0

    def init(self, key):
        return jnp.zeros(self.arms)

    def losses(self, plays, t, key):
        means = jnp.zeros(self.arms).at[plays.argmax()].set(self.penalty)
        return means * jax.random.uniform(key, minval=0.5, maxval=1.5), means

    def update(self, plays, arm, loss):
        return plays.at[arm].add(1)


class Centred(bandits.Aggregator):
    """FTRL, written for one run: its mean would mix runs if they were not mapped over."""

    def init(self, round):
        return jnp.zeros(round.arms)

    def scores(self, sums, rate):
        return 7 - rate * sums

    def update(self, sums, step, estimate):
        return (sums + estimate).reshape(step.round.arms) - estimate.mean()


@pytest.mark.parametrize(
    ("learner", "arms"),
    [
        pytest.param(bandits.tsallis_inf(), 701, marks=pytest.mark.thorough),
        (bandits.putta_agrawal(2), 37),
        (bandits.osmd(2), 4),
    ],
)
def test_the_record_replays_step_by_step(learner, arms):
    table = np.random.default_rng(0).uniform(size=(60, arms))
    result = simulate(learner, Replay(table), 60, 20, key=KEY, checkpoints=[1, 7], record=True)
    state, paid = learner.init(arms, 60), []
    for row, arm, loss in zip(table, result.arms[13], result.losses[13], strict=True):
        np.testing.assert_allclose(loss, row[arm], rtol=1e-6)
        paid.append(learner.probabilities(state) @ row)
        state = learner.update(state, arm, loss)
    best = np.sort(table.cumsum(0))[:, : learner.plays].sum(1)
    np.testing.assert_array_equal(result.checkpoints, [1, 7, 60])
    np.testing.assert_allclose(result.regret[13], (np.cumsum(paid) - best)[[0, 6, 59]], atol=1e-3)
    np.testing.assert_array_equal(
        result.counts[13], np.bincount(result.arms[13].ravel(), minlength=arms)
    )


@pytest.mark.parametrize(
    "learner",
    [
        bandits.putta_agrawal(2),
        bandits.osmd(2, learning_rate=0.5),
        bandits.exp3(learning_rate=optax.piecewise_constant_schedule(0.5, {20: 0.1})),
    ],
)
def test_a_lone_run_learns_the_same_through_rounds_without_loss(learner):
    table = np.where(np.arange(60)[:, None] % 4 == 1, TABLE, 0)
    result = simulate(learner, Replay(table), 60, key=KEY, record=True)
    state, paid = learner.init(4, 60), []
    for row, arm, loss in zip(table, result.arms[0], result.losses[0], strict=True):
        paid.append(learner.probabilities(state) @ row)
        state = learner.update(state, arm, loss)
    best = np.sort(table.cumsum(0))[:, : learner.plays].sum(1)
    np.testing.assert_allclose(result.regret[0], np.cumsum(paid) - best, atol=1e-4)


def test_a_loss_of_zero_has_a_derivative():
    def regret(loss):
        table = jnp.array([[loss, 0], [1, 0]])
        return simulate(bandits.hedge(learning_rate=1.0), Replay(table), 2, key=KEY).regret[0, -1]

    # The regret is loss / 2 + sigmoid(-loss).
    np.testing.assert_allclose(jax.grad(regret)(0.0), 0.25, rtol=1e-6)


def test_several_plays_of_many_arms_see_each_arm_s_own_noise():
    arms = bandits.Gaussian(np.arange(40), 0.1)
    result = simulate(bandits.osmd(2, learning_rate=0.0), arms, 4000, key=KEY, record=True)
    noises = (result.losses - result.arms)[0]
    np.testing.assert_allclose(np.cov(noises.T), np.eye(2) / 100, atol=1e-3)


@pytest.mark.parametrize("environment", [Bernoulli(MEANS), Spiteful(4)])
def test_a_resumed_run_equals_an_unbroken_one(environment, tmp_path):
    learner = bandits.poly_inf()
    whole = simulate(learner, environment, 500, 40, key=KEY)
    first = simulate(learner, environment, 200, 40, key=KEY, horizon=500)
    eqx.tree_serialise_leaves(tmp_path / "state", first.state)
    state = eqx.tree_deserialise_leaves(tmp_path / "state", whole.state)
    second = simulate(learner, environment, 300, state=state)
    assert eqx.tree_equal(second.state, whole.state)
    assert second.checkpoints[0] == 203 and second.checkpoints[-1] == 500


@pytest.mark.parametrize("plays", [1, 2])
def test_regret_carries_over_to_other_means(plays):
    uniform, other = INF(jp.Exponential(), 0.0, plays=plays), np.array([0.1, 0.9, 0.5, 0.2])
    state, sums = simulate(uniform, Bernoulli(MEANS), 500, 40, key=KEY).state, 500 * MEANS
    loaded = jax.tree.map(jnp.copy, state)
    for means in other, MEANS:
        result, sums = simulate(uniform, Bernoulli(means), 500, state=state), sums + 500 * means
        expected = plays * sums.mean() - np.sort(sums)[:plays].sum()
        np.testing.assert_allclose(result.regret[:, -1], expected, rtol=1e-5)
        state = result.state
    # A loaded state does not know its means, but its counts and its regret betray others.
    assert np.isfinite(simulate(uniform, Bernoulli(MEANS), 500, state=loaded).regret).all()
    with pytest.raises(ValueError, match="other means"):
        simulate(uniform, Bernoulli([0.5, 0.5, 0.5, 0.5]), 500, state=loaded)


@pytest.mark.parametrize(
    ("learner", "environment", "message"),
    [
        (lambda x: INF(jp.Exponential(), x), lambda x: Bernoulli(MEANS), "bandit feedback"),
        (lambda x: bandits.hedge(learning_rate=x), lambda x: Spiteful(4), "that reacts"),
        (lambda x: bandits.hedge(), lambda x: Bernoulli(x * MEANS), "means of Bernoulli"),
    ],
)
def test_a_derivative_that_would_be_biased_is_refused(learner, environment, message):
    def regret(x):
        return simulate(learner(x), environment(x), 10, key=KEY).regret.sum()

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jax.grad(jax.jit(regret)), 0.5)


def test_runs_depend_on_the_key_alone(monkeypatch, capsys):
    def run(runs, **options):
        return simulate(bandits.tsallis_inf(), Bernoulli(MEANS), 300, runs, key=KEY, **options)

    many = run(300)
    assert len(np.unique(many.regret[:, -1])) > 295
    monkeypatch.setattr(simulation, "work_per_call", lambda on_cpu: 1000)
    for few in run(1, checkpoints=[150]), jax.jit(lambda: run(20, checkpoints=7))():
        np.testing.assert_array_equal(few.counts, many.counts[: len(few.counts)])
        np.testing.assert_allclose(few.regret[:, -1], many.regret[: len(few.counts), -1], rtol=1e-4)
    assert capsys.readouterr().err == ""


def test_a_user_aggregator_runs_as_the_built_in_one():
    results = [
        simulate(INF(jp.Tsallis(0.5), 0.2, aggregator=part), Bernoulli(MEANS), 50, 6, key=KEY)
        for part in (Centred(), bandits.FTRL())
    ]
    np.testing.assert_allclose(results[0].regret, results[1].regret, atol=1e-3)


def test_an_environment_reacts_to_the_plays():
    result = simulate(bandits.exp3(), Spiteful(3), 40, 5, key=KEY, record=True)
    plays = np.eye(3)[result.arms].cumsum(1)
    np.testing.assert_array_equal(result.state.environment, plays[:, -1])
    punished = plays[:, :-1].argmax(-1) == result.arms[:, 1:]
    np.testing.assert_array_equal(result.losses[:, 1:] > 0, punished)
    assert len(np.unique(result.losses)) > punished.sum()


@pytest.mark.parametrize("kind", [Bernoulli, Replay])
def test_instances_are_a_batch(kind):
    best = np.arange(6).reshape(2, 3) % 4
    means = 1 - np.eye(4)[best]
    environment = kind(means if kind is Bernoulli else np.repeat(means[:, :, None], 300, 2))
    result = simulate(bandits.exp3(), environment, 300, 5, key=KEY, checkpoints=3)
    assert result.regret.shape == (2, 3, 5, 3)
    np.testing.assert_array_equal(result.counts.argmax(-1), np.repeat(best[..., None], 5, -1))


def test_vmap_over_a_rate_even_within_a_closure():
    def regret(rate):
        learner = bandits.tsallis_inf(learning_rate=optax.constant_schedule(rate))
        return simulate(learner, Bernoulli(MEANS), 100, 8, key=KEY).regret

    np.testing.assert_allclose(jax.vmap(regret)(jnp.r_[0.05, 0.3])[1], regret(0.3), atol=1e-3)


@pytest.mark.parametrize("fixed_alpha", [False, True])
@pytest.mark.thorough
def test_full_information_regret_has_the_gradient_of_its_definition(fixed_alpha, float64):
    def potential(alpha):
        return jp.Tsallis(0.5 if fixed_alpha else alpha)

    def simulated(rate, alpha):
        learner = INF(potential(alpha), rate, estimator=FullInformation())
        return simulate(learner, Replay(TABLE), 60, key=KEY, checkpoints=7).regret[0, -1]

    @jax.jit
    def defined(rate, alpha):
        return jnp.sum(potential(alpha).probabilities(rate * (TABLE - TABLE.cumsum(0))) * TABLE)

    slopes = [
        (defined(0.4 + a, 0.7 + b) - defined(0.4 - a, 0.7 - b)) / 2e-5 for a, b in np.eye(2) * 1e-5
    ]
    np.testing.assert_allclose(jax.grad(simulated, (0, 1))(0.4, 0.7), slopes, atol=1e-6)
    forward = jax.jvp(simulated, (0.4, 0.7), (1.0, 1.0))[1]
    np.testing.assert_allclose(forward, sum(slopes), atol=1e-6)


def test_sums_and_counts_pass_the_limit_of_float32():
    rounds = 2**24 + 2**22
    uniform = INF(jp.Exponential(), 0.0, estimator=FullInformation(), mix=1.0)
    result = simulate(uniform, Bernoulli([0.1, 0.8]), rounds, key=KEY)
    np.testing.assert_allclose(result.regret[0], 0.35 * result.checkpoints, rtol=3e-7)
    assert result.counts.sum() == rounds


def test_the_adversary_changes_phase_on_time():
    adversary = bandits.ConstrainedAdversary([0, 0.25])
    means = jax.vmap(lambda t: adversary.losses(None, t, KEY)[1])(jnp.arange(1, 8000))
    starts = (np.flatnonzero(np.diff(means[:, 0])) + 2).tolist()
    assert starts[:7] == [2, 3, 5, 7, 11, 17, 27] and starts[-2:] == [4723, 7556]
    np.testing.assert_array_equal(means[:2], [[0, 0.25], [0.75, 1]])


def test_gaussian_losses_are_not_clipped():
    environment = bandits.Gaussian([-5.0, -5.0], 3.0)
    losses = simulate(bandits.adahedge(), environment, 1000, 32, key=KEY, record=True).losses
    np.testing.assert_allclose([losses.mean(), losses.std()], [-5, 3], atol=0.07)


def test_several_plays_stay_normalised_under_huge_losses():
    learner = INF(jp.LogBarrier(), 0.5, aggregator=bandits.OMD(), plays=2, floor=0.05)
    result = simulate(learner, bandits.Gaussian(1e7 * MEANS, 1e7), 100, 32, key=KEY)
    np.testing.assert_allclose(result.state.learner.belief.probabilities.sum(-1), 2, atol=1e-5)


def test_a_sparse_learner_needs_its_mix_in_every_round():
    def mix(count):
        return jnp.where(count == 50, 0, 0.1)

    learner = INF(jp.Tsallis(2.0), 0.1, mix=mix)
    assert simulate(learner, Bernoulli(MEANS), 50, key=KEY, checkpoints=1).counts.sum() == 50
    with pytest.raises(ValueError, match="stays above 0"):
        simulate(learner, Bernoulli(MEANS), 60, key=KEY, checkpoints=1)


def test_the_hash_is_threefry():
    key, counter = jnp.uint32([123, 2**31 + 5]), jnp.uint32([7, 2**32 - 1])
    np.testing.assert_array_equal(noise.threefry(key, *counter), threefry_2x32(key, counter))


def resume(learner, environment=None, **options):
    state = simulate(bandits.poly_inf(), Bernoulli(MEANS), 500, 40, key=KEY).state
    return simulate(learner, environment or Bernoulli(MEANS), 10, state=state, **options)


def exp3_on(environment, rounds=10, runs=1, **options):
    return simulate(bandits.exp3(), environment, rounds, runs, key=KEY, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Bernoulli([0.5, 1.5]), r"outside \[0, 1\]"),
        (lambda: Bernoulli([]), "shape"),
        (lambda: Replay([[0, np.nan]]), "NaN"),
        (lambda: bandits.Gaussian([0, 1], -1), "std"),
        (lambda: bandits.ConstrainedAdversary([0.1, 0.2]), "0 for the best arm"),
        (lambda: exp3_on(Replay(TABLE), 61), "ends after 60 rounds"),
        (lambda: exp3_on(Spiteful(2, np.nan)), "NaN or infinite"),
        (lambda: exp3_on(MEANS), "an environment such as"),
        (lambda: exp3_on(Bernoulli(MEANS), 0), "rounds"),
        (lambda: exp3_on(Bernoulli(MEANS), checkpoints=[11]), "checkpoints"),
        (lambda: exp3_on(Bernoulli(MEANS), 1e8, 1024, record=True), "fewer"),
        (lambda: simulate(bandits.exp3(), Bernoulli(MEANS), 10), "key"),
        (lambda: simulate(bandits.exp3(), Bernoulli(MEANS), 10, KEY), "runs must"),
        (lambda: exp3_on(Bernoulli(MEANS), state=bandits.exp3().init(4)), "result.state"),
        (lambda: resume(bandits.poly_inf()), "past the horizon"),
        (lambda: resume(bandits.poly_inf(), horizon=510), "differs"),
        (lambda: resume(bandits.adahedge()), "other parts"),
        (lambda: resume(bandits.tsallis_inf(), Bernoulli([0, 1])), "shape"),
        (lambda: resume(bandits.osmd(2)), "other `plays`"),
        (lambda: resume(bandits.tsallis_inf(), Spiteful(4)), "Spiteful keeps a state"),
        (lambda: resume(bandits.tsallis_inf(), delay=3), "`delay=0`"),
        (lambda: exp3_on(Bernoulli(MEANS), delay=-1), "delay must be a whole number from 0"),
        (lambda: exp3_on(Bernoulli(MEANS), 10, 1024, delay=10**7), "shorter delay"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
