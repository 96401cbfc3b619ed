# %% [markdown]
# # Contextual bandits on handwritten digits
#
# **Can a learner read digits, if it is only ever told whether its guess was right?**
#
# In each round it sees one of scikit-learn's 1797 images of 8×8 pixels, the *context*, and guesses
# one of ten classes, the *arms*. A wrong guess has loss 1, and does not reveal the right class. So
# the regret is the expected number of mistakes.

# %%
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxpot as jp

ROUNDS, RUNS, KEY = 5000, 16, jax.random.key(0)
pixels, labels = load_digits(return_X_y=True)
images = (pixels - pixels.mean(axis=0)) / 16
digits = jp.bandits.Classification(images, labels)

# %% [markdown]
# ## Five learners
#
# Four of them predict each arm's loss from the image. Greedy play takes the least prediction,
# LinUCB the least that is plausible, and SquareCB draws an arm, the less often the further it is
# behind. EXP4 predicts nothing: it chooses among given policies, its *experts*. Here each of 32
# experts knows one image of each class, and advises the class of the nearest.

# %%
random = np.random.default_rng(0)
known = np.stack([random.choice(images[labels == digit], 32) for digit in range(10)], axis=1)


def advice(image):
    return jax.nn.one_hot(jnp.sum((known - image) ** 2, axis=-1).argmin(axis=1), 10)


network = {"model": eqx.nn.MLP(64, 10, 32, depth=1, key=KEY), "optimizer": optax.adam(3e-3)}
learners = {
    "LinUCB": jp.bandits.lin_ucb(features=64, alpha=0.3),
    "greedy, linear": jp.bandits.greedy(features=64),
    "SquareCB, linear": jp.bandits.square_cb(features=64),
    "SquareCB, network": jp.bandits.square_cb(**network),
    "EXP4": jp.bandits.exp4(advice, experts=32),
}


def play(learner):
    return jp.bandits.simulate(learner, digits, ROUNDS, RUNS, key=KEY, checkpoints=100)


results, mistakes, late = {name: play(learner) for name, learner in learners.items()}, {}, {}
for name, result in results.items():
    regret = np.asarray(result.regret).mean(axis=0)
    mistakes[name] = regret[-1]
    late[name] = (regret[-1] - np.interp(ROUNDS - 1000, result.checkpoints, regret)) / 1000
    print(f"{name:18} {mistakes[name]:5.0f} mistakes; {late[name]:5.1%} in the last 1000 rounds")
experts = (jax.vmap(advice)(images).argmax(axis=-1) != labels[:, None]).mean(axis=0)
print(f"the experts are wrong on {experts.min():.0%} to {experts.max():.0%} of the images")

# %%
figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
for name, result in results.items():
    jp.plot.regret(result, ax, band="runs", level=0.8, label=name)
ax.set_ylabel("mistakes")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/contextual_bandits.png", dpi=130)

assert list(mistakes.values()) == sorted(mistakes.values())
assert late["SquareCB, linear"] < 0.06 and abs(late["EXP4"] - experts.min()) < 0.04

# %% [markdown]
# Yes: by the end, the three linear learners are right about 19 times in 20, or more.
#
# LinUCB makes the fewest mistakes, but its round costs the square of the number of features. Greedy
# play never explores on purpose, and is a little ahead of SquareCB: the images vary enough to make
# it try every class. EXP4 starts best, and then stays at about the error rate of its best expert.
#
# The network learns more slowly than the linear models, and its runs differ most.
#
# ## How much to explore
#
# SquareCB plays `potential.probabilities(-gamma * predictions)`, so a larger γ is greedier, and any
# potential can be the link. A tenth of the images are of each class. Say that a run has *neglected*
# a class if it guessed that class in under a twentieth of the rounds.

# %%
gammas = np.logspace(0.5, 4.5, 5)
links = {"log barrier": jp.LogBarrier(), "softmax": jp.Exponential()}
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
wrong, neglected = {}, {}
for name, link in links.items():
    sweep = [play(jp.bandits.square_cb(**network, potential=link, gamma=g)) for g in gammas]
    wrong[name] = np.mean([result.regret[:, -1] for result in sweep], axis=1)
    neglected[name] = np.mean([result.counts.min(axis=1) < ROUNDS / 20 for result in sweep], axis=1)
    left.semilogx(gammas, wrong[name], "o-", label=name)
    right.semilogx(gammas, neglected[name], "o-")
left.set(xlabel="γ", ylabel="the network's mistakes", ylim=(0, None))
right.set(xlabel="γ", ylabel="share of the runs that neglect a class")
left.legend(frameon=False)
figure.savefig("figures/contextual_exploration.png", dpi=130)

for name in links:
    assert wrong[name][0] > 1.5 * wrong[name][2:].max() and neglected[name][-1] >= 0.5
assert neglected["log barrier"][2] <= 0.25 and neglected["softmax"][1] >= 0.5

# %% [markdown]
# A small γ wastes many rounds on guesses that are known to be bad. From about 300 on, the mistakes
# hardly change, but that hides a failure. With a large γ, most runs have neglected a class: the
# network predicts a high loss for it, seldom tries it, and so is seldom corrected.
#
# The log barrier gives an arm a chance of about 1 / (γ × its gap), and at γ = 300 that still saves
# the class. Under softmax the chance falls exponentially, and most runs neglect a class by γ = 30.
# So start with the linear model and its defaults. With a network, keep the log barrier and tune γ.
