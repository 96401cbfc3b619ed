"""Single steps against values worked out in high precision."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpot as jp
from jaxpot import bandits
from jaxpot.bandits import INF, OMD, Anytime, FullInformation

pytestmark = pytest.mark.usefixtures("float64", "quick_compilation")


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1.5e-6)


def after(learner, sums, t=2, horizon=None):
    """The state at round t of a learner whose estimates add up to `sums`."""
    informed = eqx.tree_at(lambda learner: learner.estimator, learner, FullInformation())
    state = informed.init(len(sums), horizon)
    for _ in range(t - 1):
        state = informed.update(state, None, np.divide(sums, t - 1))
    return state


def estimate(learner, state, arm, loss):
    """The estimate of arm 1 less that of arm 0, which is all that the learner keeps."""
    gaps = learner.update(state, arm, loss).belief.aggregator.gaps - state.belief.aggregator.gaps
    return gaps[0] - gaps[1]


def test_tsallis_inf():
    learner = bandits.tsallis_inf()
    state = after(learner, [0, 3], t=4)
    close(learner.probabilities(state), [0.850288, 0.149712])
    close(estimate(learner, state, 0, 1.0), -1.176073)
    close(learner.probabilities(learner.update(state, 0, 1.0))[0], 0.743700)


def test_reduced_variance():
    learner = bandits.tsallis_inf(reduced_variance=True)
    state = after(learner, [0, 6], t=64)
    close(estimate(learner, state, 0, 0.0), 0.088036)
    close(estimate(learner, state, 1, 1.0), 6.679479 - 0.5)


@pytest.mark.parametrize(("preset", "expected"), [("exp3", 3.718282), ("exp3_ix", 1.927000)])
def test_exponential_weights(preset, expected):
    learner = getattr(bandits, preset)(learning_rate=0.5)
    state = after(learner, [0, 2])
    close(np.log(learner.probabilities(state)[0]), -0.313262)
    close(estimate(learner, state, 1, 1.0), expected)


@pytest.mark.parametrize(
    ("learner", "sums", "expected"),
    [
        (bandits.poly_inf(), [0, 5, 10], [0.534814, 0.286762, 0.178424]),
        (bandits.log_barrier(learning_rate=1.0), [0, 1, 3], [0.479356, 0.324030, 0.196613]),
        (bandits.hybrid(2, learning_rate=1.0), range(4), [0.875563, 0.684597, 0.336973, 0.102867]),
    ],
)
def test_probabilities(learner, sums, expected):
    close(learner.probabilities(after(learner, sums, horizon=200)), expected)


@pytest.mark.parametrize(("aggregator", "expected"), [(bandits.FTRL(), 0.5), (OMD(), 0.399100)])
def test_ftrl_differs_from_omd(aggregator, expected):
    learner = INF(jp.Tsallis(0.5), Anytime(2), aggregator=aggregator, estimator=FullInformation())
    state = learner.update(learner.update(learner.init(2), None, [1, 0]), None, [0, 1])
    close(learner.probabilities(state)[0], expected)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e6, -3e7)])
def test_adahedge(scale, offset):
    learner = bandits.adahedge()
    state = learner.update(learner.init(2), None, [offset, offset])
    steps = [([1, 0], 0.5, 0.5), ([0, 1], 0.2, 0.639036), ([1, 0], 0.5, 0.768453)]
    for losses, p, gap in steps:
        close(learner.probabilities(state)[0], p)
        state = learner.update(state, None, scale * np.array(losses) + offset)
        close(state.belief.learning_rate.value / scale, gap)


@pytest.mark.parametrize(
    ("loss", "stability", "p", "mixed"),
    [(1, 0.377428, 0.237248, [0.368624, 0.342349]), (-3, 1.909123, 0.813245, [0.656622, 0.723746])],
)
def test_putta_agrawal(loss, stability, p, mixed):
    for option, expected in enumerate(mixed, 1):
        learner = bandits.putta_agrawal(option)
        state = learner.update(learner.init(2), 0, loss)
        close(state.belief.learning_rate.value, stability)
        close(state.belief.probabilities[0], p)
        close(learner.probabilities(state)[0], expected)


@pytest.mark.parametrize("lazy", [False, True])
def test_osmd_steps_from_the_cap(lazy):
    learner = bandits.osmd(2, lazy=lazy, learning_rate=1.0)
    state, before = after(learner, [0, 4, 5, 6]), [1, 0.534814, 0.286762, 0.178424]
    close(learner.probabilities(state), before)
    state = learner.update(state, [0, 1], [1.0, 0.0])
    close(learner.probabilities(state), before if lazy else [0.62494, 0.779856, 0.375281, 0.219923])


@pytest.mark.parametrize("weight", [0.1, 1.0, 10.0])
def test_hybrid_psi_undoes_its_inverse(weight):
    potential = bandits.SemiBanditHybrid(weight)
    x = jnp.concatenate([jnp.logspace(-20, -0.3, 200), 1 - jnp.logspace(-0.3, -9, 200)])
    p, slope = potential.psi_and_slope(potential.inverse(x))
    np.testing.assert_allclose(p, x, rtol=1e-12)
    np.testing.assert_allclose(slope, 1 / (x**-1.5 / 4 + weight / (1 - x)), rtol=1e-5)


def test_late_losses_are_weighted_by_the_probability_at_the_draw():
    learner = bandits.exp3(learning_rate=0.5)
    state = learner.update(learner.init(2), 0, 1.0, 0.5)
    late, present = learner.update(state, 1, 1.0, 0.5), learner.update(state, 1, 1.0)
    np.testing.assert_allclose(learner.probabilities(late), [0.5, 0.5], atol=1e-6)
    np.testing.assert_allclose(learner.probabilities(present), [0.42, 0.58], atol=0.005)
    for probability in 0.0, 1.1, np.nan:
        with pytest.raises(ValueError, match="`probability` must be above 0"):
            learner.update(state, 1, 1.0, probability)


def test_a_rate_for_late_feedback():
    learner = bandits.exp3(delay=6)
    state = learner.update(learner.init(2), 0, 1.0)
    odds = np.exp(-2 * np.sqrt(np.log(2) / (8 * 2)))
    np.testing.assert_allclose(learner.probabilities(state)[0], odds / (1 + odds), rtol=1e-5)


def test_an_unavailable_arm_is_not_played_and_is_charged_the_learner_s_loss():
    learner, where = bandits.INF(jp.Exponential(), 1.0, mix=0.2), np.array([True, True, False])
    state = learner.update(learner.init(3), 0, 0.5, where=where)
    weights = np.exp([-1, 0, -0.5])
    expected = 0.8 * weights / weights.sum() + 0.2 / 3
    np.testing.assert_allclose(learner.probabilities(state), expected, rtol=1e-5)
    expected = [*0.8 * weights[:2] / weights[:2].sum() + 0.1, 0]
    np.testing.assert_allclose(learner.probabilities(state, where=where), expected, rtol=1e-5)
    assert learner.sample(state, jax.random.key(0), where=~where) == 2
    with pytest.raises(ValueError, match="no available arm"):
        learner.probabilities(state, where=np.zeros(3, bool))
    with pytest.raises(ValueError, match="each of probability above 0"):
        learner.update(state, 2, 0.5, 0.5, where=where)
