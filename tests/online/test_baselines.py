"""UCB, KL-UCB and Thompson sampling, against SciPy and a plain NumPy simulator in float64."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from jaxpot import bandits
from jaxpot.online import beta, noise
from jaxpot.online.arms import argmax_at_random
from jaxpot.online.baselines import Tally
from jaxpot.online.confidence import kl_bound

KEY = jax.random.key(0)
LEARNERS = {"ucb": bandits.ucb(), "kl_ucb": bandits.kl_ucb(), "thompson": bandits.thompson()}
each_learner = pytest.mark.parametrize("name", LEARNERS)


def tally(rewards, losses):
    rewards, losses = np.array([rewards, losses], np.int32)
    pulls = jnp.asarray(rewards + losses)
    return Tally(pulls.sum(dtype=pulls.dtype), pulls, jnp.asarray(losses), 0 * pulls, jnp.zeros(()))


@eqx.filter_jit
def frequencies(learner, state, where, draws=200_000):
    arms = jax.vmap(lambda key: learner.sample(state, key, where=where))(
        jax.random.split(KEY, draws)
    )
    return jnp.bincount(arms, length=len(where)) / draws


def assert_drawn_from(observed, p, draws=200_000):
    np.testing.assert_array_less(abs(observed - p), 4.5 * np.sqrt(p * (1 - p) / draws) + 1e-9)


def bisect_kl(rewards, losses, level, steps):
    """-ln(1 - q) for the KL bound q, which is 1 if nothing was lost."""
    n, lost = rewards + losses, np.where(losses > 0, losses, 1)
    entropy = special.xlogy(rewards, rewards / n) + special.xlogy(losses, losses / n)
    low, high = np.log1p(rewards / lost), (level - entropy) / lost
    for _ in range(steps):
        middle = (low + high) / 2
        inside = entropy + losses * middle - rewards * np.log(-np.expm1(-middle)) <= level
        low, high = np.where(inside, middle, low), np.where(inside, high, middle)
    return np.where(losses > 0, low, 1e300)


def reference_regret(name, means, coins, rounds, runs, delay):
    """Each run's regret on arms that are coins, or else always lose their means."""
    rng, every = np.random.default_rng(0), np.arange(runs)
    (pulls, losses), regret, late = np.zeros((2, runs, len(means))), np.zeros(runs), []
    for _ in range(rounds):
        log_t, n = np.log(pulls.sum(1, keepdims=True) + 1), np.maximum(pulls, 1)
        if name == "thompson":
            scores = rng.beta(1 + pulls - losses, 1 + losses)
        elif name == "ucb":
            scores = np.where(pulls > 0, 1 - losses / n + np.sqrt(2 * log_t / n), np.inf)
        else:
            scores = np.where(pulls > 0, bisect_kl(n - losses, losses, log_t + 1e-9, 14), np.inf)
        best = scores == scores.max(1, keepdims=True)
        arm = (best * rng.random(best.shape)).argmax(1)
        regret += means[arm] - means.min()
        rounded = coins or name == "thompson"
        late.append((arm, rng.random(runs) < means[arm] if rounded else means[arm]))
        if len(late) > delay:
            arm, loss = late.pop(0)
            pulls[every, arm] += 1
            losses[every, arm] += loss
    return regret


@each_learner
@pytest.mark.parametrize(
    ("arms", "coins", "delay"),
    [
        (4, True, 0),
        pytest.param(20, False, 30, marks=pytest.mark.thorough),
        pytest.param(20, True, 0, marks=pytest.mark.thorough),
    ],
)
def test_regret_matches_an_independent_simulator(name, arms, coins, delay):
    means, rounds = np.linspace(0.75, 0.3, arms), 250
    environment = bandits.Bernoulli(means) if coins else bandits.Replay(np.tile(means, (rounds, 1)))
    result = bandits.simulate(LEARNERS[name], environment, rounds, 2048, key=KEY, delay=delay)
    ours = np.asarray(result.regret)[:, -1]
    theirs = reference_regret(name, means, coins, rounds, 1024, delay)
    error = np.sqrt(ours.var() / len(ours) + theirs.var() / len(theirs))
    assert abs(ours.mean() - theirs.mean()) < 4 * error < 0.1 * theirs.mean()


@pytest.mark.oracle
def test_kl_bound_converges_everywhere():
    sums = np.r_[0, 1e-3, 0.3, 1, 2, 3, np.geomspace(5, 1e9, 24)]
    grid = np.meshgrid(sums, np.r_[1e-9, sums[1:]], [0.69, 2.0, 7.0, 17.0])
    rewards, losses, level = (x.astype(np.float32).ravel() for x in grid)
    exact = bisect_kl(*(x.astype(float) for x in (rewards, losses, level)), 60)
    np.testing.assert_allclose(jax.jit(kl_bound)(rewards, losses, level), exact, rtol=2e-6)


def test_kl_bounds_near_one():
    learner = LEARNERS["kl_ucb"]
    np.testing.assert_array_equal(
        learner.probabilities(tally([1, 5000, 9000, 0], [0, 0, 1, 1])), [0.5, 0.5, 0, 0]
    )
    np.testing.assert_array_equal(
        learner.probabilities(tally([1, 5000, 9000, 0], [0, 0, 1, 0])), [0, 0, 0, 1]
    )
    # Here 1 - q is about exp(-9000) and exp(-900).
    state = tally([0, 5000, 1, 1], [0, 0, 1, 1])
    state = learner.update(learner.update(state, 0, 0.001), 1, 0.01)
    np.testing.assert_array_equal(learner.probabilities(state), [1, 0, 0, 0])


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["ucb", "kl_ucb"])
def test_bounds_after_many_pulls(name):
    """A few more losses of a well-known arm tip the balance where the definition says."""
    pulls, other = np.array([9e7, 2e7]), 1.2e7
    losses = np.arange(5.39e7, 5.4e7, 20)
    level = np.log(pulls.sum() + 1)

    def bound(n, lost):
        if name == "ucb":
            return np.sqrt(2 * level / n) - lost / n
        return bisect_kl(n - lost, lost, level, 45)

    tips = losses[np.argmin(abs(bound(pulls[0], losses) - bound(pulls[1], np.array([other]))))]
    for change, expected in (-60, [1, 0]), (60, [0, 1]):
        lost = np.array([tips + change, other])
        np.testing.assert_array_equal(
            LEARNERS[name].probabilities(tally(pulls - lost, lost)), expected
        )


def test_tally_keeps_small_parts_of_large_sums():
    state = tally([3, 0, 0, 0], [10**9, 0, 0, 0])
    for loss in 0.25, 1.0, 0.875, 0.0, 1e-6:
        state = LEARNERS["kl_ucb"].update(state, 0, loss)
    np.testing.assert_allclose(state.rewards(), [8 - 2.125001, 0, 0, 0], rtol=1e-7)
    assert state.whole[0] == 10**9 + 2 and state.updates == 10**9 + 8


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("delay", [0, 3])
def test_fractional_losses_survive_resuming_on_coins(delay):
    learner, quarters = LEARNERS["ucb"], bandits.Replay(np.full((7, 2), 0.25))
    first = bandits.simulate(learner, quarters, 7, key=KEY, delay=delay)
    more = bandits.simulate(learner, bandits.Bernoulli([1, 1]), 10, state=first.state, delay=delay)
    assert more.state.learner.losses().sum() == 7 * 0.25 + 10 - delay


@pytest.mark.parametrize("name", ["ucb", "kl_ucb"])
def test_unplayed_arms_come_first_and_ties_are_uniform(name):
    played = np.arange(20) % 3 == 0
    state, where = tally(played, 0 * played), np.arange(20) != 1
    for mask, tied in (where, where & ~played), (played, played):
        np.testing.assert_allclose(
            LEARNERS[name].probabilities(state, where=mask), tied / tied.sum()
        )
        assert_drawn_from(frequencies(LEARNERS[name], state, mask), tied / tied.sum())


@pytest.mark.parametrize("plain", ["0", "1"])
@pytest.mark.parametrize("arms", [3, 50])
def test_every_platform_picks_the_same_arm(arms, plain, monkeypatch):
    monkeypatch.setenv("JAXPOT_PLAIN", plain)
    rng = np.random.default_rng(0)
    scores = rng.choice([-np.inf, -1.0, 2.0, np.inf], (arms, 200), p=[0.5, 0.3, 0.15, 0.05])
    scores[:, 0], scores[1, 1] = np.nan, np.nan
    seed = (rng.integers(2**32, size=200, dtype=np.uint32),) * 2
    ranks = noise.shuffled(np.arange(arms, dtype=np.int32)[:, None], seed)
    picked = jax.jit(lambda x: argmax_at_random(x, seed))(scores)
    np.testing.assert_array_equal(picked[2:], np.lexsort((ranks, scores), axis=0)[-1, 2:])
    assert set(picked[:2].tolist()) <= set(range(arms))


@pytest.mark.oracle
def test_gamma_quantiles():
    shape = np.r_[1:40, 64, 300, 1000][:, None].astype(np.float32)
    z = np.linspace(-6.5, 6.5, 401, dtype=np.float32)[None]
    root = np.asarray(jax.jit(beta._gamma_cube_root)(shape, z), float)
    # A float32 near 1 is itself only this close to a quantile.
    error = abs(
        special.gammainc(shape.astype(float), shape * root**3) - special.ndtr(z.astype(float))
    )
    assert (error < 4e-7 + 2e-7 * np.sqrt(shape)).all()
    assert (root > 0).all() and (np.diff(root) >= 0).all()


@pytest.mark.oracle
def test_draws_are_independent_and_beta():
    rewards = np.array([0, 0, 1, 6, 40, 0, 5, 10**7, 10**9])
    losses = np.array([0, 2, 0, 3, 700, 10**7, 10**9, 2 * 10**7, 30])
    seeds = jax.random.bits(KEY, (2, 100_000), jnp.uint32)
    state = tally(rewards, losses)
    draw = jax.jit(jax.vmap(lambda *seed: LEARNERS["thompson"]._scores(state, seed)))
    odds = np.asarray(draw(*seeds), float)
    uniform = special.betainc(1 + rewards, 1 + losses, odds / (1 + odds))
    assert stats.kstest(uniform, "uniform").pvalue.min() > 1e-3
    assert abs(np.corrcoef(uniform.T) - np.eye(9)).max() < 4.5 / np.sqrt(len(odds))


POSTERIORS = {
    "small": ([0, 1, 4, 0], [0, 3, 2, 1]),
    "narrow and wide": ([0, 6 * 10**6, 55, 6_001_000], [0, 4 * 10**6, 45, 4 * 10**6]),
    "rare rewards": ([0, 12, 1000, 3], [10**5, 10**6, 10**8, 10**8]),
    "rare losses": ([10**7, 10**6, 5, 10**8], [9, 0, 0, 90]),
    "one far ahead": ([900, 10, 2, 40], [100, 8, 3, 12]),
}


@pytest.mark.oracle
@pytest.mark.parametrize("case", POSTERIORS)
def test_thompson_probabilities(case):
    learner, state = LEARNERS["thompson"], tally(*POSTERIORS[case])
    a, b = 1.0 + np.array(POSTERIORS[case])[:, :, None]
    levels = special.ndtr(np.linspace(-6.5, 6.5, 1001))
    cdf = special.betainc(a, b, np.unique(special.betaincinv(a, b, levels)))
    for where in np.ones(4, bool), np.array([False, True, True, True]):
        rivals = (where[:, None] & ~np.eye(4, dtype=bool))[..., None]
        others = np.where(rivals, cdf[:, None], 1).prod(0)
        exact = integrate.trapezoid(others, cdf) * where
        p = np.asarray(learner.probabilities(state, where=where))
        np.testing.assert_allclose(p, exact, rtol=1e-3, atol=1e-7)
        assert_drawn_from(frequencies(learner, state, where), exact)


@pytest.mark.parametrize("keyed", [False, True])
def test_thompson_rounds_a_fractional_loss_at_random(keyed):
    learner = LEARNERS["thompson"]

    def step(state, key):
        state = learner.update(state, 1, 0.3, key=key if keyed else None)
        return state, state.losses()[1]

    coins = np.diff(jax.lax.scan(step, learner.init(2), jax.random.split(KEY, 20_001))[1])
    assert set(coins) == {0, 1}
    pairs = np.bincount((2 * coins[::2] + coins[1::2]).astype(int)) / 10_000
    assert_drawn_from(pairs, np.array([0.49, 0.21, 0.21, 0.09]), 10_000)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("name", ["kl_ucb", "thompson"])
def test_log_holds_the_public_probabilities(name):
    class Sleepy(bandits.Environment):
        arms: int = 4

        def draw_available(self, state, t, key, context=None):
            return jnp.arange(4) != t % 4

        def losses(self, state, t, key):
            means = jnp.linspace(0.2, 0.8, 4)
            return jax.random.bernoulli(key, means), means

    learner = LEARNERS[name]
    log = bandits.simulate(learner, Sleepy(), 20, 8, key=KEY, record=True)
    state = learner.init(4)
    rounds = (np.asarray(x)[3] for x in (log.arms, log.losses, log.probabilities, log.available))
    for arm, loss, probability, where in zip(*rounds, strict=True):
        assert probability > 0
        np.testing.assert_allclose(
            learner.probabilities(state, where=where)[arm], probability, 1e-4
        )
        state = learner.update(state, arm, loss, probability)


class Shop(bandits.Environment):
    """Fractional losses that come after a drawn delay, of arms that are sometimes missing."""

    arms: int = 4

    def draw_available(self, state, t, key, context=None):
        return jnp.arange(4) != jax.random.randint(key, (), 0, 4)

    def draw_delay(self, state, t, key, context=None):
        return jax.random.randint(key, (), 0, 6)

    def losses(self, state, t, key):
        means = jnp.linspace(0.2, 0.8, 4)
        return means + jax.random.uniform(key, (4,), minval=-0.2, maxval=0.2), means


@pytest.mark.thorough
@each_learner
@pytest.mark.parametrize("environment", [Shop(), bandits.Bernoulli([0.3, 0.5, 0.6, 0.4])])
def test_resuming_and_recording_change_no_run(name, environment):
    def play(rounds, **options):
        return bandits.simulate(LEARNERS[name], environment, rounds, 256, delay=5, **options)

    whole = play(100, key=KEY, record=True)
    resumed = play(50, state=play(50, key=KEY, checkpoints=1).state, checkpoints=1)
    assert eqx.tree_equal(whole.state.learner, resumed.state.learner)
    np.testing.assert_allclose(whole.regret[:, -1], resumed.regret[:, -1], rtol=1e-6)
    if isinstance(environment, Shop):
        assert np.take_along_axis(np.asarray(whole.available), whole.arms[..., None], -1).all()
    first = np.asarray(whole.probabilities)[:, 0]
    np.testing.assert_allclose(first, 1 / 3 if isinstance(environment, Shop) else 1 / 4, 1e-3)


@pytest.mark.thorough
@pytest.mark.oracle
@pytest.mark.parametrize("name", ["ucb", "kl_ucb"])
def test_pulls_after_millions_of_rounds(name):
    """With fixed losses, the worse arm is pulled until its bound meets the better arm's."""
    means, rounds = np.array([0.3, 0.31]), 4_000_000
    environment = bandits.Replay(np.tile(means.astype(np.float32), (rounds, 1)))
    result = bandits.simulate(LEARNERS[name], environment, rounds, key=KEY, checkpoints=1)

    def lead(worse):
        n, level = np.array([rounds - worse, worse]), np.log(rounds)
        if name == "ucb":
            return np.diff(np.sqrt(2 * level / n) - means)[0]
        return np.diff(bisect_kl(n * (1 - means), n * means, level, 50))[0]

    pulls = optimize.brentq(lead, 1, rounds / 2)
    np.testing.assert_allclose(result.counts[0, 1], pulls, rtol=2e-4)
    np.testing.assert_allclose(result.regret[0, -1], 0.01 * pulls, rtol=2e-4)


@pytest.mark.usefixtures("quick_compilation")
@each_learner
def test_bad_input(name):
    learner, nothing = LEARNERS[name], np.zeros(4, bool)
    state = learner.init(4)
    for arguments, message in [
        ((4, 0.5), "from 0 to 3"),
        ((0, 1.5), r"outside \[0, 1\]"),
        ((0, np.nan), "NaN"),
        ((0, 0.5, 0.0), "above 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            learner.update(state, *arguments)
        broken = learner.update(jax.jit(learner.update)(state, *arguments), 1, 0.5)
        assert np.isnan(learner.probabilities(broken)).all() and learner.sample(broken, KEY) == -1
    for call in (
        lambda where: learner.sample(state, KEY, where=where),
        lambda where: learner.probabilities(state, where=where),
    ):
        with pytest.raises(ValueError, match="no available arm"):
            call(nothing)
        assert not (jax.jit(call)(nothing) >= 0).any()
    with pytest.raises(TypeError, match="a `state` from this learner, not a LearnerState"):
        learner.sample(bandits.exp3().init(4), KEY)
