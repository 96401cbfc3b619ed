"""Learners of one's own, delays, availability and contexts, against a replay of the log."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpot as jp
from jaxpot import bandits
from jaxpot.bandits import INF, Bernoulli, simulate
from jaxpot.checks import WrongType

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
MEANS = np.array([0.6, 0.3, 0.5, 0.7])
ROUNDS = 30


class Scribe(bandits.Learner):
    """Prefers low arms by a known rule, and writes down all that it is told."""

    def init(self, arms, horizon=None):
        return 0, jnp.zeros((horizon, 4))

    def probabilities(self, state, where=True, context=1.0):
        weights = jnp.where(where, context + jnp.arange(4.0), 0)
        return weights / weights.sum()

    def update(self, state, arm, loss, probability=None, context=0.0):
        written, page = state
        return written + 1, page.at[written].set(jnp.array([arm, loss, probability, context]))


class World(bandits.Environment):
    """The context is the round. Each feature is there only if it is asked for."""

    shows_context: bool = False
    sleeps: bool = False
    longest_delay: int = 0
    arms: int = 4

    def draw_context(self, state, t, key):
        return t.astype(float) if self.shows_context else None

    def draw_available(self, state, t, key, context=None):
        return (
            jax.random.permutation(key, jnp.int32([0, 1, 2, 3])) >= t % 3 if self.sleeps else None
        )

    def draw_delay(self, state, t, key, context=None):
        return t * 7 % (self.longest_delay + 1) if self.longest_delay else None

    def losses(self, state, t, key, context=0.0):
        means = jnp.roll(MEANS, jnp.int32(context).astype(int))
        return means * jax.random.uniform(key, (4,)) * 1.4, means


def arrivals(delays):
    """For each round from 0, the rounds whose losses come at its end, the latest first."""
    due = np.arange(ROUNDS) + delays
    return [np.flatnonzero(due == t)[::-1] for t in range(ROUNDS)]


def delays_of(world, delay):
    return np.arange(1, ROUNDS + 1) * 7 % (delay + 1) if world.longest_delay else delay


@pytest.mark.parametrize(
    ("world", "delay"), [(World(True, True), 0), (World(True, True), 5), (World(True, True, 4), 4)]
)
def test_a_learner_is_told_each_round_when_it_is_due(world, delay):
    result = simulate(Scribe(), world, ROUNDS, 3, key=KEY, delay=delay, record=True)
    t = np.arange(1, ROUNDS + 1)
    np.testing.assert_array_equal(result.contexts[2], t)
    np.testing.assert_array_equal(result.available[2].sum(1), 4 - t % 3)
    weights = result.available[2] * (t[:, None] + np.arange(4))
    p, means = weights / weights.sum(1, keepdims=True), np.array([np.roll(MEANS, s) for s in t])
    np.testing.assert_allclose(result.probabilities[2], p[t - 1, result.arms[2]], rtol=1e-6)
    assert result.probabilities.min() > 0
    best = np.where(result.available[2], means, 1).min(1)
    np.testing.assert_allclose(result.regret[2], ((p * means).sum(1) - best).cumsum(), atol=1e-5)

    told = np.concatenate(arrivals(delays_of(world, delay)))
    written, page = (x[2] for x in result.state.learner)
    log = np.stack([result.arms[2], result.losses[2], result.probabilities[2], t], 1)
    np.testing.assert_allclose(page[:written], log[told], rtol=1e-6)


@pytest.mark.parametrize(
    ("learner", "world", "delay"),
    [
        (bandits.tsallis_inf(reduced_variance=True, delay=6), Bernoulli(MEANS), 6),
        (bandits.osmd(2), World(sleeps=True), 3),
        (INF(jp.Exponential(), 0.3, mix=0.1), World(sleeps=True, longest_delay=4), 4),
        pytest.param(bandits.exp3(), World(sleeps=True), 0, marks=pytest.mark.thorough),
    ],
)
def test_an_inf_plays_as_in_a_loop_of_one_s_own(learner, world, delay):
    result = simulate(learner, world, ROUNDS, 40, key=KEY, delay=delay, record=True)
    arms, losses, logged = (
        np.array(x[7]) for x in (result.arms, result.losses, result.probabilities)
    )
    masks = [None] * ROUNDS if result.available is None else np.array(result.available[7])
    delays = delays_of(world, delay) if isinstance(world, World) else delay
    state = learner.init(4, ROUNDS)
    for t, due in enumerate(arrivals(delays)):
        p = np.array(learner.probabilities(state, where=masks[t]))
        np.testing.assert_allclose(logged[t], p[arms[t]], rtol=1e-3)
        for s in due:
            state = learner.update(state, arms[s], losses[s], logged[s], where=masks[s])
    assert result.state.learner.rounds[7] == state.rounds


def test_a_delayed_run_resumes_from_a_file(tmp_path):
    def run(rounds, **options):
        return simulate(bandits.exp3(), Bernoulli(MEANS), rounds, 40, delay=20, **options)

    whole = run(100, key=KEY)
    eqx.tree_serialise_leaves(tmp_path / "state", run(10, key=KEY, horizon=100).state)
    state = eqx.tree_deserialise_leaves(tmp_path / "state", whole.state)
    assert eqx.tree_equal(run(90, state=state).state, whole.state)


class Stubborn(bandits.Learner):
    arm: int

    def init(self, arms, horizon=None):
        return None

    def sample(self, state, key):
        return self.arm

    def update(self, state, arm, loss):
        return state


def test_a_learner_that_only_samples_is_charged_its_arms():
    result = simulate(Stubborn(2), Bernoulli([MEANS, 1 - MEANS]), 10, 3, key=KEY, record=True)
    np.testing.assert_allclose(result.regret[..., -1], 2, rtol=1e-6)
    assert result.probabilities is None and (result.counts[..., 2] == 10).all()


def test_a_traced_value_may_hide_in_a_learner_s_closure():
    def regret(share):
        class Mixture(Stubborn):
            def sample(self, state, key):
                return jax.random.bernoulli(key, share).astype(int)

        return simulate(Mixture(0), Bernoulli([0, 1]), 400, 40, key=KEY).regret[:, -1].mean()

    np.testing.assert_allclose(jax.vmap(regret)(jnp.array([0.0, 0.5])), [0, 200], rtol=0.03)


class Closed(Bernoulli):  # pyright: ignore[reportGeneralTypeIssues]
    def draw_available(self, state, t, key):
        return jnp.array([True, False, True, True])


class Deaf(INF):  # pyright: ignore[reportGeneralTypeIssues]
    @eqx.filter_jit
    def update(self, state, arm, loss, where):
        return state


def test_a_subclass_of_a_built_in_learner_or_environment_is_obeyed():
    result = simulate(Deaf(jp.Exponential(), 1.0), Closed(MEANS), ROUNDS, key=KEY)
    np.testing.assert_allclose(result.regret[0, -1], ROUNDS * (0.6 - 0.5), rtol=1e-5)


@pytest.mark.parametrize("runs", [1, pytest.param(3, marks=pytest.mark.thorough)])
def test_a_subclass_of_a_built_in_part_sees_every_round_of_one_run(runs):
    class Taxed(bandits.FullInformation):  # pyright: ignore[reportGeneralTypeIssues]
        def estimate(self, step):
            return step.losses + jnp.arange(step.losses.size, dtype=float)

    learner = INF(jp.Exponential(), 0.1, estimator=Taxed())
    state = simulate(learner, Bernoulli([0, 0]), 10, runs, key=KEY).state.learner
    np.testing.assert_allclose(state.belief.probabilities[:, 1], 1 / (1 + np.e), rtol=1e-5)


def test_a_learner_that_is_charged_its_arms_has_no_derivative():
    class PerturbedLeader(bandits.Learner):
        rate: jax.Array
        sees_all = True

        def init(self, arms, horizon=None):
            return jnp.zeros(arms)

        def sample(self, state, key):
            return jax.random.categorical(key, -self.rate * state[None])[0]

        def update(self, state, arm, loss):
            return state + loss

    def regret(rate):
        return simulate(PerturbedLeader(rate), Bernoulli(MEANS), 10, key=KEY).regret[0, -1]

    with pytest.raises(ValueError, match="`sample` of its own"):
        jax.eval_shape(jax.grad(regret), 0.1)


class Unnormalised(Scribe):
    def probabilities(self, state):
        return jnp.ones(4)


class Drifting(Scribe):
    def update(self, state, arm, loss):
        return state[0] + loss, state[1]


class Deserted(World):
    def draw_available(self, state, t, key):
        return jnp.full(4, t != 5)


@pytest.mark.parametrize(
    ("learner", "world", "message"),
    [
        (Stubborn(4), Bernoulli(MEANS), "out of range"),
        (Stubborn(0), World(sleeps=True), "`Stubborn.sample` must take `where=`"),
        (Unnormalised(), Bernoulli(MEANS), "do not sum"),
        (Scribe(), Bernoulli([0, 1]), r"must have shape \(2,\)"),
        (Drifting(), Bernoulli(MEANS), "keep the types"),
        (Scribe(), Closed([MEANS, MEANS]), "batch of instances"),
        (Scribe(), Deserted(), "no available arm"),
        (Scribe(), World(longest_delay=2), "above `delay`"),
        (bandits.ucb(), bandits.Gaussian(MEANS), r"outside \[0, 1\]"),
    ],
)
def test_mistakes_are_named(learner, world, message):
    with pytest.raises(ValueError, match=message):
        simulate(learner, world, 10, key=KEY)


class Vague(World):
    delay: float = 0.5

    def draw_delay(self, state, t, key):
        return self.delay


@pytest.mark.parametrize(
    ("call", "wrong_type", "wrong_shape"),
    [
        (lambda x: bandits.ucb().update(bandits.ucb().init(2), x, 0.5), 1.0, [0, 1]),
        (lambda x: bandits.ucb().sample(bandits.ucb().init(2), KEY, where=x), [0, 1], [True]),
        (lambda x: simulate(Stubborn(x), World(), 5, key=KEY), 1.0, (0, 1)),
        (lambda x: simulate(Stubborn(0), Vague(delay=x), 5, key=KEY, delay=1), 0.5, (0, 1)),
    ],
)
def test_a_wrong_type_is_told_from_a_wrong_shape(call, wrong_type, wrong_shape):
    for value, kind in (wrong_type, WrongType), (wrong_shape, ValueError):
        with pytest.raises(ValueError, match=r"integer|booleans") as error:
            call(value)
        assert error.type is kind
