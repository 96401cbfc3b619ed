"""Every loop that a delay may take, against a plain queue or the loop that keeps a log."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxpot import bandits
from jaxpot.bandits import Bernoulli, Replay, simulate, simulation
from tests.bandits.test_any_learner import KEY, MEANS, Scribe, World

pytestmark = pytest.mark.usefixtures("quick_compilation")


def assert_same_runs(actual, expected):
    for found, wanted in zip(
        *(jax.tree.leaves((x.regret, x.state)) for x in (actual, expected)), strict=True
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


class Post(bandits.Environment):
    """Each loss is its round. The context is its delay, which differs between runs if `drawn`."""

    drawn: bool
    arms: int = 4

    def draw_context(self, state, t, key):
        return jnp.floor(jax.random.uniform(key) * 7) if self.drawn else 6.0

    def draw_delay(self, state, t, key, context):
        return context.astype(int) if self.drawn else None

    def losses(self, state, t, key, context):
        return jnp.full(4, t), jnp.zeros(4)


def told_by_a_plain_queue(log, run):
    """The rows that a `Scribe` should have written."""
    rows = np.stack([x[run] for x in (log.arms, log.losses, log.probabilities, log.contexts)], 1)
    due, told = collections.defaultdict(list), []
    for t, row in enumerate(rows):
        due[t + int(row[3])].append(row)
        told += reversed(due.pop(t, []))
    return told


@pytest.mark.parametrize(
    ("drawn", "setting"),
    [
        (True, "usual"),
        pytest.param(False, "usual", marks=pytest.mark.thorough),
        *(
            pytest.param(drawn, setting, marks=pytest.mark.thorough)
            for drawn in (False, True)
            for setting in ("plain", "x64", "jit", "many calls")
        ),
    ],
)
def test_losses_come_as_from_a_plain_queue_across_checkpoints_and_calls(
    drawn, setting, monkeypatch
):
    def run(rounds, **options):
        return simulate(Scribe(), Post(drawn), rounds, 5, delay=6, checkpoints=3, **options)

    def in_two_halves():
        return run(20, state=run(20, key=KEY, horizon=40).state).state.learner

    if setting == "plain":
        monkeypatch.setenv("JAXPOT_PLAIN", "1")
    if setting == "many calls":
        monkeypatch.setattr(simulation, "work_per_call", lambda on_cpu: 1)
    with jax.enable_x64(setting == "x64"):
        log = jax.device_get(run(40, key=KEY, record=True))
        resumed = jax.device_get(jax.jit(in_two_halves)() if setting == "jit" else in_two_halves())
    for written, pages in log.state.learner, resumed:
        for i in range(5):
            np.testing.assert_allclose(pages[i, : written[i]], told_by_a_plain_queue(log, i), 1e-6)


@pytest.mark.parametrize(
    ("learner", "delay", "message"),
    [(bandits.exp3(), 3, "a fixed delay and `delay=2`"), (bandits.hedge(), 2, "another kind")],
)
def test_a_queue_is_refused_by_another_kind_of_simulation(learner, delay, message):
    def resume():
        state = simulate(bandits.exp3(), Bernoulli(MEANS), 5, key=KEY, delay=2).state
        simulate(learner, Bernoulli(MEANS), 5, state=state, delay=delay)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(resume)


TABLE = np.random.default_rng(0).uniform(size=(330, 4))


def late_hedge(rate):
    learner = bandits.hedge(learning_rate=rate)
    return simulate(learner, Replay(TABLE), 330, 32, key=KEY, delay=100, checkpoints=[7]).regret[31]


def late_hedge_by_definition(rate):
    weights = np.exp(-rate * np.pad(TABLE.cumsum(0), ((101, 0), (0, 0)))[:330])
    paid = (weights * TABLE).sum(1) / weights.sum(1)
    return (paid.cumsum() - TABLE.cumsum(0).min(1))[[6, 329]]


def test_a_queue_too_long_for_one_kernel():
    np.testing.assert_allclose(late_hedge(0.5), late_hedge_by_definition(0.5), rtol=1e-4)


@pytest.mark.thorough
def test_a_gradient_passes_through_the_queue():
    value, slope = jax.jit(jax.value_and_grad(lambda rate: late_hedge(rate)[-1]))(0.5)
    below, at, above = (late_hedge_by_definition(rate)[-1] for rate in (0.499, 0.5, 0.501))
    np.testing.assert_allclose([value, slope], [at, (above - below) / 0.002], rtol=1e-3)


def test_a_log_is_whole_when_the_queue_is_taken_in_windows():
    table = np.random.default_rng(0).uniform(size=(700, 4)).astype(np.float32)
    options = {"key": KEY, "delay": 300, "checkpoints": 2, "record": True}
    result = simulate(bandits.exp3(), Replay(table), 700, 32, **options)
    np.testing.assert_array_equal(result.losses[31], table[np.arange(700), result.arms[31]])


class Grudge(World):
    """Delays that differ between runs, and losses that depend on all that was played."""

    def init(self, key):
        return jnp.int32(0)

    def update(self, state, arm, loss):
        return state + arm.sum(dtype=state.dtype)

    def draw_delay(self, state, t, key, context=None):
        return jax.random.randint(key, (), 0, self.longest_delay + 1)

    def losses(self, state, t, key, context=0.0):
        return World.losses(self, state, t, key, state)


@pytest.mark.parametrize(
    ("learner", "world"),
    [
        (bandits.exp3(learning_rate=lambda t: 1 / (1 + t.sum())), Grudge(longest_delay=4)),
        pytest.param(Scribe(), Grudge(True, True, 4), marks=pytest.mark.thorough),
        pytest.param(bandits.ucb(), Grudge(False, True, 4), marks=pytest.mark.thorough),
        pytest.param(bandits.osmd(2), Grudge(False, True, 4), marks=pytest.mark.thorough),
        pytest.param(bandits.adahedge(), Grudge(longest_delay=4), marks=pytest.mark.thorough),
    ],
)
def test_runs_at_their_own_pace_are_those_in_lockstep(learner, world):
    def run(**options):
        return simulate(learner, world, 30, 20, key=KEY, delay=4, checkpoints=3, **options)

    assert_same_runs(run(), run(record=True))


class Squares(bandits.Schedule):
    def value(self, state, round):
        return jnp.stack([round.t, round.t]).sum() ** -0.5


@pytest.mark.thorough
def test_a_user_s_schedule_sees_each_run_s_own_round():
    def run(rate):
        learner = bandits.exp3(learning_rate=rate)
        return simulate(learner, Grudge(longest_delay=4), 30, 20, key=KEY, delay=4)

    assert_same_runs(run(Squares()), run(bandits.Anytime(0.5**0.5)))


@pytest.mark.thorough
@pytest.mark.parametrize("world", [Bernoulli(MEANS), Grudge(longest_delay=4)])
def test_a_gpu_s_loop_gives_the_same_runs(world, monkeypatch):
    def run():
        return simulate(bandits.tsallis_inf(), world, 20, 3, key=KEY, delay=4, checkpoints=2)

    expected = run()
    monkeypatch.setenv("JAXPOT_PLAIN", "1")
    assert_same_runs(run(), expected)


@pytest.mark.parametrize(
    ("learner", "world"),
    [
        (bandits.tsallis_inf(), Bernoulli(MEANS)),
        (bandits.exp3(learning_rate=optax.linear_schedule(1.0, 0.1, 9)), Grudge(False, True, 4)),
        (bandits.ucb(), Grudge(False, True, 4)),
    ],
)
def test_strict_promotion(learner, world):
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(True),
    ):
        learner, world = jax.tree.map(
            lambda x: jnp.asarray(x, float) if eqx.is_inexact_array(x) else x, (learner, world)
        )
        jax.eval_shape(lambda key: simulate(learner, world, 9, 64, key=key, delay=300), KEY)
