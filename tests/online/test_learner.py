import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import brentq

import jaxpot as jp
from jaxpot import bandits
from jaxpot.bandits import INF, OMD, FullInformation

pytestmark = pytest.mark.usefixtures("quick_compilation")


class Softplus(jp.Potential):
    def psi(self, u):
        return jax.nn.softplus(u)


class Ramp(jp.Potential):
    def psi(self, u):
        return jnp.maximum(u, 0) ** 2


def play(learner, state, rounds):
    for t in rounds:
        arm = learner.sample(state, jax.random.key(t))
        state = learner.update(state, arm, jnp.sin(t + arm) ** 2)
    return state


def test_a_saved_state_resumes_exactly(tmp_path):
    learner = bandits.putta_agrawal(2)
    halfway = play(learner, learner.init(5), range(10))
    eqx.tree_serialise_leaves(tmp_path / "state", halfway)
    restored = eqx.tree_deserialise_leaves(tmp_path / "state", learner.init(5))
    ends = [play(learner, state, range(10, 20)) for state in (halfway, restored)]
    assert eqx.tree_equal(*ends)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("potential", "psi", "inverse", "floor"),
    [
        (jp.Tsallis(2.0), lambda u: np.maximum(1 + u, 0), lambda p: p - 1, None),
        (jp.Exponential(), np.exp, np.log, 0.1),
        (Softplus(), lambda u: np.logaddexp(0, u), lambda p: np.log(np.expm1(p)), None),
    ],
)
def test_omd_steps_from_its_probabilities(potential, psi, inverse, floor):
    schedule = optax.linear_schedule(2.0, 0.5, 10)
    learner = INF(potential, schedule, aggregator=OMD(), estimator=FullInformation(), floor=floor)
    state, p = learner.init(4), np.full(4, 0.25)
    for count, losses in enumerate(np.random.default_rng(0).uniform(size=(15, 4))):
        state = learner.update(state, None, losses)
        y = inverse(p) - float(schedule(count)) * losses
        shift = brentq(lambda x, y=y: np.maximum(psi(y + x), floor or 0).sum() - 1, -50, 50)
        p = np.maximum(psi(y + shift), floor or 0)
        np.testing.assert_allclose(learner.probabilities(state), p, atol=1e-5)


def test_an_underflowed_arm_comes_back():
    learner = bandits.hedge(learning_rate=1.0)
    state = learner.update(learner.init(2), None, [500, 0])
    assert learner.probabilities(state)[0] == 0
    np.testing.assert_allclose(learner.probabilities(learner.update(state, None, [0, 500])), 0.5)


def test_small_losses_still_count_behind_a_large_gap():
    learner = bandits.hedge(learning_rate=2.0**-24)
    state = learner.update(learner.init(2), None, [2.0**24, 0])
    state = jax.lax.fori_loop(0, 4096, lambda _, s: learner.update(s, None, [0.625, 0.5]), state)
    assert state.belief.aggregator.gaps[0] == -(2.0**24) - 512


@pytest.mark.oracle
def test_adahedge_keeps_its_digits_at_a_small_rate():
    learner = bandits.adahedge()
    state = learner.update(learner.update(learner.init(2), None, [1e4, 0]), None, [0, 1e4])
    before, after = state.belief.learning_rate, learner.update(state, None, [1, 0])
    growth = np.sum(np.float64(after.belief.learning_rate) - np.float64(before))
    np.testing.assert_allclose(growth, np.log(2) / before.value / 8, rtol=1e-4)


@pytest.mark.parametrize("learner", [bandits.tsallis_inf(), bandits.adahedge(), bandits.hybrid(3)])
def test_with_no_choice_every_arm_is_played(learner):
    state = learner.init(learner.plays)
    arm = learner.sample(state, jax.random.key(0))
    losses = np.ones(1 if learner.estimator.sees_all else arm.shape)
    np.testing.assert_array_equal(arm, np.arange(learner.plays))
    np.testing.assert_array_equal(learner.probabilities(learner.update(state, arm, losses)), 1)


def test_a_sparse_learner_stops_when_its_mix_runs_out():
    learner = INF(jp.Tsallis(2.0), 0.1, mix=optax.linear_schedule(0.5, 0.0, 4))
    state = play(learner, learner.init(3), range(4))
    with pytest.raises(ValueError, match="stays above 0"):
        play(learner, state, [4])


def first_update(learner, arm, loss):
    return learner.update(learner.init(3), arm, loss)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: first_update(bandits.exp3(), 0, np.nan), "loss is NaN"),
        (lambda: first_update(bandits.exp3(), 3, 0.5), "from 0 to 2"),
        (lambda: first_update(bandits.exp3(), -1, 0.5), "from 0 to 2"),
        (lambda: first_update(bandits.exp3(), 0.5, 0), "must be integers"),
        (lambda: first_update(bandits.exp3(), 0, 3e38), "overflow"),
        (lambda: first_update(bandits.exp3(), 0, [1, 0, 0]), "each arm played"),
        (lambda: first_update(bandits.adahedge(), 0, 1.0), "every arm"),
        (lambda: first_update(bandits.osmd(2, learning_rate=1), [1, 1], [0, 0]), "distinct"),
        (lambda: bandits.osmd(4).init(3, 10), "4 distinct arms out of 3"),
        (lambda: bandits.hedge().init(3), "pass `horizon`"),
        (lambda: INF(jp.Tsallis(1.5), 0.1).init(3), "sparse potential"),
        (lambda: INF(jp.Tsallis(1.5), 0.1, mix=0.0).init(3), "sparse potential"),
        (lambda: INF(Ramp(), 0.1).init(3), "sparse potential"),
        (lambda: INF(jp.Exponential(), -0.1), "learning_rate"),
        (lambda: INF(jp.Exponential(), lambda count: -1.0).init(3), "learning rate below 0"),
        (lambda: INF(jp.Exponential(), 0.1, mix=1.5), "mix"),
        (lambda: INF(jp.Exponential(), 0.1, floor=0.5).init(3), "floor"),
        (lambda: INF(jp.Exponential(), 0.1, aggregator=OMD), r"Write OMD\(\)"),
        (lambda: INF(jp.LogBarrier(), bandits.AdaHedgeRate()).init(3), "Exponential"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@pytest.mark.parametrize(("arm", "loss"), [(0, np.nan), (3, 0.5)])
def test_bad_traced_input_makes_its_own_run_nan_for_good(arm, loss):
    learner = bandits.tsallis_inf()

    def play_on(arm, loss):
        state = learner.update(first_update(learner, arm, loss), 1, 0.5)
        return learner.probabilities(state), learner.sample(state, jax.random.key(0))

    program = jax.jit(jax.vmap(play_on))
    inputs = jnp.array([arm, 0]), jnp.array([loss, 0.5])
    p, drawn = program(*inputs)
    assert np.isnan(p[0]).all() and drawn[0] == -1
    np.testing.assert_allclose(p[1], play_on(0, 0.5)[0], rtol=1e-6)
    assert "callback" not in program.lower(*inputs).as_text()


@pytest.mark.parametrize("potential", [jp.Tsallis(0.5), jp.LogBarrier()])
def test_scores_that_become_equal_give_uniform_play(potential):
    # The normaliser then lies at the very end of its bracket.
    learner = INF(potential, 1.0, estimator=FullInformation())

    def after_equal_totals(loss):
        first = jnp.zeros(3).at[0].set(loss)
        state = learner.update(learner.init(3), None, first)
        return learner.probabilities(learner.update(state, None, loss - first))

    p = jax.jit(jax.vmap(after_equal_totals))(jnp.geomspace(1e-5, 0.1, 100))
    np.testing.assert_allclose(p, 1 / 3, rtol=1e-6)


def test_saturated_arms_keep_their_probability():
    # Far apart, the arms are all near 0 or 1, and their mass hardly moves with the normaliser.
    learner = INF(bandits.SemiBanditHybrid(), 1.0, plays=3, estimator=FullInformation())

    def step(state, loss):
        state = learner.update(state, None, loss)
        return state, learner.probabilities(state).sum()

    losses = np.random.default_rng(0).normal(0, 1000, (4000, 8)).astype(np.float32)
    _, sums = jax.jit(lambda losses: jax.lax.scan(step, learner.init(8), losses))(losses)
    np.testing.assert_allclose(sums, 3, atol=1e-5)
