"""The loops that play the rounds agree with one another, and each runs where it should."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import brentq

import jaxpot as jp
from jaxpot import bandits
from jaxpot._backend import cpu_tiles, eager_vmap, fused_loop, scalars
from jaxpot.bandits import (
    INF,
    Bernoulli,
    FullInformation,
    Replay,
    chunks,
    engine,
    simulate,
    simulation,
)
from jaxpot.online import projection

pytestmark = pytest.mark.usefixtures("quick_compilation")

KEY = jax.random.key(0)
MEANS = [0.6, 0.3, 0.5]
FUSED = "xla_cpu_small_call"


def tsallis_probabilities(scores, plays=1):
    """Tsallis(1/2) with a cap of 1, in float64."""

    def entries(shift):
        return 4 / np.maximum(2 - scores - shift, 2) ** 2

    return entries(brentq(lambda x: entries(x).sum() - plays, -1e4, 1 - scores.min(), xtol=1e-13))


def regret_by_definition(table, rate, plays):
    sums = table.cumsum(0)
    paid = [
        tsallis_probabilities(-rate * (s - row), plays) @ row
        for s, row in zip(sums, table, strict=True)
    ]
    return np.cumsum(paid) - np.sort(sums)[:, :plays].sum(1)


@pytest.fixture
def fresh_traces():
    """For a test that patches what JAX's caches do not know of."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def gpu_loop(monkeypatch, fresh_traces):
    """Inside this context, a CPU runs the program that a GPU gets."""

    @contextlib.contextmanager
    def context():
        with monkeypatch.context() as patch:
            patch.setattr(simulation, "is_cpu", lambda arrays: False)
            patch.setattr(scalars, "with_gpu_lowering", lambda plain, gpu, *xs: gpu(*xs))
            yield

    return context


@pytest.mark.oracle
@pytest.mark.parametrize(("arms", "plays"), [(5, 1), (37, 3)])
def test_regret_matches_its_definition(arms, plays):
    table = np.random.default_rng(0).uniform(size=(150, arms))
    learner = INF(jp.Tsallis(0.5), 2.0, estimator=FullInformation(), plays=plays)
    result = simulate(learner, Replay(table), 150, 20, key=KEY, checkpoints=[1, 75, 76])
    expected = regret_by_definition(table, 2.0, plays)[[0, 74, 75, 149]]
    np.testing.assert_allclose(result.regret[19], expected, rtol=2e-5, atol=1e-5)


def test_a_chunk_that_has_not_converged_is_played_again(monkeypatch, fresh_traces):
    monkeypatch.setenv("JAXPOT_PLAIN", "1")
    monkeypatch.setattr(projection, "_STEPS", 1)
    monkeypatch.setattr(chunks, "_chunk_length", lambda rounds, runs: 96)
    # Only the middle one of three chunks has losses, and one Newton step cannot follow them.
    table = np.zeros((300, 3))
    table[120:140] = np.random.default_rng(0).uniform(size=(20, 3))

    def regret(rate):
        learner = INF(jp.Tsallis(0.5), rate, estimator=FullInformation())
        return simulate(learner, Replay(table), 300, key=KEY, checkpoints=3).regret[0]

    def defined(rate):
        return regret_by_definition(table, rate, 1)[99::100]

    rates = jnp.array([0.0, 2.0])
    np.testing.assert_allclose(jax.vmap(regret)(rates), [defined(0), defined(2)], atol=2e-5)
    slope = (defined(2.001) - defined(1.999))[-1] / 0.002
    np.testing.assert_allclose(jax.grad(lambda rate: regret(rate)[-1])(2.0), slope, rtol=1e-3)


@pytest.mark.parametrize(
    ("learner", "environment"),
    [
        (bandits.putta_agrawal(2), Bernoulli([MEANS, MEANS[::-1]])),
        (bandits.osmd(2), Replay(np.random.default_rng(0).uniform(size=(21, 3)))),
        pytest.param(
            bandits.tsallis_inf(),
            bandits.Gaussian(np.linspace(0, 1, 19), 0.1),
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_gpu_s_loop_gives_the_same_runs(learner, environment, gpu_loop, monkeypatch):
    def run():
        return simulate(learner, environment, 21, 3, key=KEY, checkpoints=[2, 20], record=True)

    expected = run()
    # A CPU would compile unrolled rounds very slowly.
    monkeypatch.setattr(scalars, "UNROLLED_STEPS", 1)
    with gpu_loop():
        result = run()
    for actual, wanted in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


def test_calls_of_equal_length_report_at_any_checkpoints(monkeypatch):
    def run():
        checkpoints = [1, 2, 3, 18, 19]
        return simulate(bandits.exp3(), Bernoulli(MEANS), 54, 2, key=KEY, checkpoints=checkpoints)

    expected = run()
    monkeypatch.setattr(simulation, "is_cpu", lambda arrays: False)
    monkeypatch.setattr(simulation, "work_per_call", lambda on_cpu: 20 * 70)
    result = run()
    np.testing.assert_allclose(result.regret, expected.regret, rtol=1e-5)
    np.testing.assert_array_equal(result.counts, expected.counts)


def program(learner, environment, platform="cpu"):
    run = jax.jit(lambda key: simulate(learner, environment, 256, 48, key=key).regret)
    return run.trace(KEY).lower(lowering_platforms=(platform,)).as_text()


def test_a_gpu_gets_an_array_for_each_arm_and_no_callback():
    text = program(bandits.tsallis_inf(), Bernoulli(MEANS), "cuda")
    loops = [line for line in text.splitlines() if "stablehlo.while" in line]
    assert any(line.count("tensor<48xf32>") >= 3 * len(MEANS) for line in loops)
    assert FUSED not in text and "callback" not in text
    # As separate operations, the Newton steps of 16 arms can take minutes to compile.
    assert "stablehlo.map" in text


def test_a_gpu_s_loop_takes_a_rate_for_each_device():
    def regret(rates):
        learner = INF(jp.Tsallis(0.5), rates[0], floor=0.01)
        return simulate(learner, Bernoulli(MEANS), 8, key=KEY).regret

    mesh = jax.sharding.Mesh(jax.devices()[:1], "rates")
    run = jax.shard_map(regret, mesh=mesh, in_specs=jax.P("rates"), out_specs=jax.P("rates"))
    lowered = jax.jit(run).trace(jnp.ones(1)).lower(lowering_platforms=("cuda",))
    assert "stablehlo.map" in lowered.as_text()


class Truncated(bandits.Estimator):
    def estimate(self, step):
        return step.losses / jnp.maximum(step.law, 0.01)


class Alternating(bandits.Environment):
    arms: int = 3

    def losses(self, state, t, key):
        losses = jnp.where(t % 2 == 0, jnp.array(MEANS), 0.5)
        return losses, losses


@jax.jit
def rate_from_a_table(count):
    return jnp.asarray(np.linspace(0.1, 0.2, 10_000))[count]


@pytest.mark.parametrize(
    ("learner", "environment", "fused"),
    [
        (bandits.putta_agrawal(), bandits.ConstrainedAdversary([0, 0.1]), True),
        (bandits.adahedge(), bandits.Gaussian(MEANS), True),
        (bandits.hybrid(2), Bernoulli(np.linspace(0, 1, 40)), True),
        (
            INF(jp.Exponential(), optax.cosine_decay_schedule(0.1, 99), estimator=Truncated()),
            Bernoulli(MEANS),
            True,
        ),
        # XLA ends the process on a kernel that it cannot compile, so it is not given these.
        (bandits.exp3(learning_rate=rate_from_a_table), Bernoulli(MEANS), False),
        (
            bandits.exp3(learning_rate=lambda t: abs(jnp.exp(1j * t.astype(float)))),
            Bernoulli(MEANS),
            False,
        ),
        (bandits.exp3(), Alternating(), False),
    ],
)
def test_a_cpu_fuses_the_loop_unless_a_user_s_code_is_more_than_arithmetic(
    learner, environment, fused
):
    assert (FUSED in program(learner, environment)) == fused


def test_a_large_constant_does_not_abort_the_compiler():
    table = Replay(np.tile([0.0, 1.0], (5000, 1)))
    uniform = bandits.hedge(learning_rate=0.0)
    assert jax.jit(lambda: simulate(uniform, table, 8, key=KEY).regret[0, -1])() == 4


def test_a_moved_module_or_a_renamed_option_costs_only_speed(monkeypatch, fresh_traces):
    monkeypatch.setattr(fused_loop, "optional", lambda module, name: None)
    assert FUSED not in program(bandits.exp3(), Bernoulli(MEANS))
    assert cpu_tiles._accepted({"xla_cpu_no_such_option": 1}) == {}
    assert cpu_tiles._accepted(cpu_tiles._WIDE_VECTORS) == cpu_tiles._WIDE_VECTORS


def test_a_cpu_plays_tiles_on_every_core_unless_it_is_plain(monkeypatch):
    calls, run = [], engine.run
    monkeypatch.setattr(simulation, "cores", lambda: 3)
    monkeypatch.setattr(engine, "run", lambda *xs: calls.append(xs) or run(*xs))
    with jax.default_device(jax.devices("cpu")[0]):
        simulate(bandits.exp3(), Bernoulli(MEANS), 2, 96, key=KEY)
        monkeypatch.setenv("JAXPOT_PLAIN", "1")
        simulate(bandits.exp3(), Bernoulli(MEANS), 2, 96, key=KEY)
    (_, tuned, *_), (_, plain, *_) = calls
    assert [tiles.key.shape for tiles in tuned] == [(1, 2, 32)] * 3
    assert [tiles.key.shape for tiles in plain] == [(1, 2, 96)]


def test_a_cpu_shares_the_batch_of_a_vmap_among_its_cores(monkeypatch):
    threads, side_by_side = [], eager_vmap.side_by_side
    monkeypatch.setattr(eager_vmap, "cores", lambda: 2)
    monkeypatch.setattr(
        eager_vmap, "side_by_side", lambda f, xs: threads.append(len(xs)) or side_by_side(f, xs)
    )
    tables = np.random.default_rng(0).uniform(size=(2, 9, 3))
    rates = np.array([0.5, 1.0, 2.0])

    def regret(rate, table):
        learner = INF(jp.Tsallis(0.5), rate, estimator=FullInformation())
        return simulate(learner, Replay(table), 9, key=KEY).regret[0]

    found = jax.vmap(jax.vmap(regret, (None, 0)), (0, None))(rates, tables)
    expected = [[regret_by_definition(table, rate, 1) for table in tables] for rate in rates]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert threads == [2]


class Uniform(bandits.Environment):
    arms: int = 3

    def losses(self, state, t, key):
        return jax.random.uniform(key, (3,)), jnp.full(3, 0.5)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.threefry_partitionable(True),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.enable_x64(True),
        lambda: jax.debug_nans(True),
    ],
)
def test_the_cores_do_not_change_the_runs_under_a_local_setting(setting, monkeypatch):
    results = []
    for cores in 1, 2:
        monkeypatch.setattr(simulation, "cores", lambda cores=cores: cores)
        with setting():
            result = simulate(bandits.exp3(), Uniform(), 3, 2, key=KEY, record=True)
            results.append(jax.tree.map(np.asarray, result))
    assert eqx.tree_equal(*results)


@pytest.mark.thorough
def test_the_runs_are_the_same_without_jit(monkeypatch):
    monkeypatch.setattr(simulation, "cores", lambda: 2)
    learner = bandits.exp3()
    expected = simulate(learner, Bernoulli(MEANS), 2, 2, key=KEY)
    with jax.disable_jit():
        result = simulate(learner, Bernoulli(MEANS), 2, 2, key=KEY)
    np.testing.assert_allclose(result.regret, expected.regret, rtol=1e-6)


@pytest.mark.parametrize(
    "case",
    [
        lambda: (bandits.putta_agrawal(2), bandits.ConstrainedAdversary([[0, 0.1], [0.2, 0]])),
        pytest.param(lambda: (bandits.putta_agrawal(1), Uniform()), marks=pytest.mark.thorough),
        lambda: (bandits.adahedge(), Replay(np.ones((9, 3)))),
        pytest.param(
            lambda: (bandits.hybrid(2), bandits.Gaussian(np.zeros(20))), marks=pytest.mark.thorough
        ),
        lambda: (bandits.osmd(2), Bernoulli(MEANS)),
        lambda: (bandits.exp3_ix(), Bernoulli(MEANS)),
        lambda: (bandits.tsallis_inf(reduced_variance=True), Bernoulli(MEANS)),
        lambda: (INF(jp.Tsallis(1.5), 0.1, aggregator=bandits.OMD(), mix=0.1), Bernoulli(MEANS)),
    ],
)
def test_strict_promotion(case):
    def everything(key):
        learner, environment = case()
        state = simulate(learner, environment, 4, 20, key=key, horizon=9, record=True).state
        more = simulate(learner, environment, 4, state=state)
        state = learner.init(environment.arms, 9)
        arm = learner.sample(state, key)
        losses = jnp.ones(environment.arms if learner.estimator.sees_all else arm.shape)
        return more, learner.update(state, arm, losses), environment.losses(None, 1, key)

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        # Then even two integers, or two floats, may differ in type.
        jax.enable_x64(True),
    ):
        jax.eval_shape(everything, KEY)


def test_a_traced_run_that_goes_wrong_is_nan_and_spares_the_others():
    def regret(mean, rate):
        learner = bandits.exp3(learning_rate=rate)
        return simulate(learner, Bernoulli(jnp.stack([mean, 0.5])), 5, key=KEY).regret[0]

    result = jax.vmap(regret)(jnp.array([0.2, 1.5, 0.2]), jnp.array([0.1, 0.1, -0.1]))
    assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()


def test_a_traced_run_past_the_end_of_its_table_is_nan():
    def play(**start):
        return simulate(bandits.exp3(), Replay(np.eye(3)), 2, **start)

    assert np.isnan(jax.jit(lambda: play(state=play(key=KEY).state))().regret).all()
