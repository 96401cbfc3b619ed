"""What the simulator's options cost: a learner of one's own, a delay, an outer `jit` or `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Race
from benchmarks.suites.bandits import same_mean
from jaxpot import bandits

KEY = jax.random.key(0)


class EpsilonGreedy(bandits.Learner):
    def init(self, arms, horizon=None):
        return jnp.zeros(arms), jnp.ones(arms)

    def probabilities(self, state):
        sums, pulls = state
        return 0.1 / len(sums) + 0.9 * jax.nn.one_hot(jnp.argmin(sums / pulls), len(sums))

    def update(self, state, arm, loss):
        sums, pulls = state
        return sums.at[arm].add(loss), pulls.at[arm].add(1)


class PerturbedLeader(EpsilonGreedy):
    def sample(self, state, key):
        sums, pulls = state
        return jnp.argmin(sums / pulls + jax.random.normal(key, sums.shape) / jnp.sqrt(pulls))


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def vmap_of_scan(learner, means, rounds, runs, key):
    def play(carry, key):
        (state, regret), (arm_key, loss_key) = carry, jax.random.split(key)
        if isinstance(learner, PerturbedLeader):
            arm = learner.sample(state, arm_key)
        else:
            arm = jax.random.choice(arm_key, len(means), p=learner.probabilities(state))
        loss = jax.random.bernoulli(loss_key, means[arm]).astype(float)
        return (learner.update(state, arm, loss), regret + means[arm] - means.min()), None

    def run(key):
        start = learner.init(len(means)), 0.0
        return jax.lax.scan(play, start, jax.random.split(key, rounds))[0][1]

    return jax.vmap(run)(jax.random.split(key, runs))


def final_regret(learner, environment, rounds, runs, key=KEY, **options):
    result = bandits.simulate(learner, environment, rounds, runs, key=key, checkpoints=1, **options)
    return result.regret[:, -1]


def own_learner(learner, arms, runs, rounds):
    means = np.linspace(0.3, 0.7, arms, dtype=np.float32)
    ours = functools.partial(final_regret, learner, bandits.Bernoulli(means), rounds, runs)
    theirs = functools.partial(vmap_of_scan, learner, means, rounds, runs, KEY)
    return Race(ours, {"vmap of scan": theirs}, same_mean, 1, repeats=3)


class Coins(bandits.Environment):
    """Ten Bernoulli arms, whose delays are uniform from 0 to `longest`, if that is given."""

    longest: int | None = None
    arms: int = 10

    def losses(self, state, t, key):
        means = jnp.linspace(0.3, 0.7, self.arms)
        return jax.random.uniform(key) < means, means

    def draw_delay(self, state, t, key):
        return self.longest and jax.random.randint(key, (), 0, self.longest + 1)


def delayed(learner, delay, rounds, drawn=False):
    def no_better(late, prompt):
        # Each arm may be played about `delay` times too often, and the gaps sum to 2.
        assert 0.9 * prompt.mean() < late.mean() < 1.1 * prompt.mean() + 2 * delay

    late = prompt = bandits.Bernoulli(np.linspace(0.3, 0.7, 10))
    if drawn:
        late, prompt = Coins(delay), Coins()
    ours = functools.partial(final_regret, learner, late, rounds, 1024, delay=delay)
    theirs = functools.partial(final_regret, learner, prompt, rounds, 1024)
    return Race(ours, {"no delay": theirs}, no_better, 1 / 2, repeats=3)


def enclosed(transform, **compiler_options):
    """The same 1024 runs of Tsallis-INF, called plainly and under a transformation."""
    arms = bandits.Bernoulli(np.linspace(0.3, 0.7, 10))

    def regret(key, runs=1024):
        return final_regret(bandits.tsallis_inf(), arms, 10_000, runs, key)

    def batch(key):
        return jax.vmap(lambda key: regret(key, 128))(jax.random.split(key, 8)).ravel()

    ours = batch if "vmap" in transform else regret
    ours = jax.jit(ours, compiler_options=compiler_options) if "jit" in transform else ours
    plain = functools.partial(regret, KEY)
    return Race(functools.partial(ours, KEY), {"the plain call": plain}, same_mean, 1 / 1.5)


def cases(quick):
    def case(name, *arguments):
        return name, functools.partial(*arguments)

    sizes = [(4, 32, 50)] if quick else [(10, 1024, 1000), (100, 1024, 200), (10, 16, 20_000)]
    for learner in [EpsilonGreedy()] if quick else [EpsilonGreedy(), PerturbedLeader()]:
        for arms, runs, rounds in sizes:
            name = f"your own {type(learner).__name__}: {arms} arms, {runs} runs, {rounds} rounds"
            yield case(name, own_learner, learner, arms, runs, rounds)
    if quick:
        return
    for name, learner in {"tsallis_inf": bandits.tsallis_inf(), "ucb": bandits.ucb()}.items():
        for delay, rounds in (10, 3000), (1000, 3000), (1000, 30_000):
            work = f"{name}, a delay of {delay}: 10 arms, 1024 runs, {rounds} rounds"
            yield case(work, delayed, learner, delay, rounds)
        work = f"{name}, delays drawn up to 1000: 10 arms, 1024 runs, 3000 rounds"
        yield case(work, delayed, learner, 1000, 3000, True)
    size = "10 arms, 1024 runs, 10000 rounds"
    for transform in "vmap", "jit", "jit of vmap":
        yield case(f"tsallis_inf under {transform}: {size}", enclosed, transform)
    if jax.default_backend() == "cpu":
        wide = functools.partial(enclosed, xla_cpu_prefer_vector_width=512)
        yield case(f"tsallis_inf under jit, with 512-bit vectors: {size}", wide, "jit")
