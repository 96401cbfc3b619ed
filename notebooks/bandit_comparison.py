# %% [markdown]
# # Comparing bandit algorithms
#
# **Which learner should I use, if the losses may not be stationary, or may come late?**
#
# Exp3 and Tsallis-INF assume nothing about the losses. UCB, KL-UCB and Thompson sampling, the usual
# baselines, assume that each arm's losses keep their distribution.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxpot as jp

ROUNDS, RUNS = 10_000, 128
DELAYS = [10, 100, 300, 1000]
learners = {
    "Exp3": jp.bandits.exp3(),
    "Tsallis-INF": jp.bandits.tsallis_inf(reduced_variance=True),
    "UCB": jp.bandits.ucb(),
    "KL-UCB": jp.bandits.kl_ucb(),
    "Thompson": jp.bandits.thompson(),
}

# %% [markdown]
# They face eight arms, of which the first loses 0.125 less than the others. An adversary may keep
# that gap, but swing all the means up and down together, at ever longer intervals, as
# `jp.bandits.ConstrainedAdversary` does. Here the swing and the delay are arrays of one
# environment, so each learner is compiled only once.


# %%
class Arms(jp.bandits.Environment):
    swing: jax.Array
    delay: jax.Array
    arms: int = 8

    def losses(self, state, t, key):
        phase = jnp.floor(jnp.log(t) / jnp.log(1.6))
        best = 0.4375 + jnp.where(phase % 2 == 0, -self.swing, self.swing)
        means = best + 0.125 * (jnp.arange(self.arms) > 0)
        return jax.random.uniform(key) < means, means

    def draw_delay(self, state, t, key):
        return self.delay


def play(learner, swing=0.0, delay=0):
    arms, key = Arms(jnp.float32(swing), jnp.int32(delay)), jax.random.key(0)
    return jp.bandits.simulate(learner, arms, ROUNDS, RUNS, key=key, delay=max(DELAYS))


def final_regret(result):
    """The mean over the runs, and its standard error."""
    regret = np.asarray(result.regret)[:, -1]
    return regret.mean(), regret.std() / np.sqrt(RUNS)


# %% [markdown]
# ## With and without an adversary
#
# One call plays all the runs. The pseudo-regret is the expected loss beyond that of the best arm.

# %%
figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
stationary, adversarial = {}, {}
for ax, place, swing, final in [
    (axes[0], "stationary", 0.0, stationary),
    (axes[1], "adversarial", 0.4375, adversarial),
]:
    for name, learner in learners.items():
        result = play(learner, swing)
        jp.plot.regret(result, ax, label=name)
        final[name], error = final_regret(result)
        print(f"{place:12} {name:12} {final[name]:4.0f} ± {error:.0f}")
    ax.set_title(place)
    ax.label_outer()
axes[1].get_legend().remove()
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/bandit_comparison.png", dpi=130)

assert min(stationary, key=stationary.get) == "Thompson"
assert stationary["Tsallis-INF"] < 1.15 * stationary["KL-UCB"]
assert adversarial["Tsallis-INF"] < 1.15 * stationary["Tsallis-INF"]
assert all(adversarial[name] > 2 * adversarial["Tsallis-INF"] for name in list(learners)[2:])

# %% [markdown]
# Thompson sampling is best while the means stay put, and Tsallis-INF is level with KL-UCB. The
# adversary misleads all three baselines, which compare losses that were seen at different times.
# It costs Exp3 and Tsallis-INF nothing.
#
# ## Late losses
#
# Now the means stay put, but each loss reaches the learner some rounds after its arm was played.

# %%
figure, ax = plt.subplots(figsize=(6, 3.8), layout="constrained")
colours = {line.get_label(): line.get_color() for line in axes[0].lines}
latest = {}
for (name, learner), marker in zip(learners.items(), "os^vD", strict=True):
    means, errors = np.transpose([final_regret(play(learner, delay=delay)) for delay in DELAYS])
    ax.errorbar(DELAYS, means, 2 * errors, marker=marker, color=colours[name], label=name)
    latest[name] = means[-1]
ax.set(xscale="log", xlabel="delay, in rounds", ylabel=f"pseudo-regret after {ROUNDS:,} rounds")
ax.set_ylim(bottom=0)
ax.legend(ncols=2)
figure.savefig("figures/bandit_delays.png", dpi=130)

assert min(latest, key=latest.get) == "Thompson"
by_cost = sorted(latest, key=lambda name: latest[name] - stationary[name])
assert set(by_cost[-2:]) == {"UCB", "KL-UCB"}

# %% [markdown]
# The bars are two standard errors. A delay of 100 rounds costs little. A longer one hurts UCB and
# KL-UCB most: they keep playing one arm until its losses arrive. The learners that draw their arm
# at random go on trying the others meanwhile.
#
# If the losses are stationary, use `thompson()`, with or without a delay. If they may not be, use
# `tsallis_inf(reduced_variance=True)`.
