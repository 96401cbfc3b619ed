# %% [markdown]
# # Comparing bandit algorithms
#
# **Which learner should I use, if I do not know whether the losses are stationary?**
#
# These three are one algorithm with different parts. They face eight arms, of which the first
# loses 0.125 less than the others. In one environment the means stay put. In the other an adversary
# keeps that gap, but moves all the means up and down together, at ever longer intervals.

# %%
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxpot as jp

ROUNDS, RUNS = 20_000, 128
learners = {
    "Exp3": jp.bandits.exp3(),
    "Tsallis-INF": jp.bandits.tsallis_inf(),
    "Tsallis-INF, reduced variance": jp.bandits.tsallis_inf(reduced_variance=True),
}
gaps = np.array([0] + 7 * [0.125])
environments = {
    "stationary": jp.bandits.Bernoulli(0.4375 + gaps),
    "adversarial": jp.bandits.ConstrainedAdversary(gaps),
}

# %% [markdown]
# ## Simulate
#
# One call plays all the runs. The pseudo-regret is the expected loss beyond that of the best arm.

# %%
results, final = {}, {}
for place, arms in environments.items():
    for name, learner in learners.items():
        result = jp.bandits.simulate(learner, arms, ROUNDS, RUNS, key=jax.random.key(0))
        results[place, name], final[place, name] = result, np.asarray(result.regret)[:, -1]
        mean, error = final[place, name].mean(), final[place, name].std() / np.sqrt(RUNS)
        print(f"{place:12} {name:30} {mean:4.0f} ± {error:.0f}")

# %% [markdown]
# The standard errors are small, so the picture shows how much single runs differ instead.

# %%
figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
for place, ax in zip(environments, axes, strict=True):
    for name in learners:
        jp.plot.regret(results[place, name], ax, band="runs", level=0.8, label=name)
    ax.set_title(place)
    ax.label_outer()
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/bandit_comparison.png", dpi=130)

for place in environments:
    exp3, plain, reduced = (final[place, name].mean() for name in learners)
    assert reduced < plain < exp3 and reduced < exp3 / 2
for name in learners:
    assert final["adversarial", name].mean() < 1.15 * final["stationary", name].mean()

# %% [markdown]
# Of these, use `tsallis_inf(reduced_variance=True)`. It has less than half of Exp3's regret in both
# environments, and its runs differ least. The adversary puts waves in the curves, but costs none of
# the three much, so there is no need to know which world you are in.
