# %% [markdown]
# # A tour of jaxpot
#
# Three ways to turn scores into probabilities: a sparse classifier, a bandit, and a spin glass.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxpot as jp

figure, axes = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")

# %% [markdown]
# ## 1. A sparse classifier
#
# `Tsallis(1.5).loss` takes the place of the cross-entropy. The classifier that it trains gives
# exactly 0 to the digits that it rules out.

# %%
images, digits = load_digits(return_X_y=True)
train_images, test_images, train_digits, test_digits = train_test_split(
    images / 16, digits, test_size=0.25, random_state=0, stratify=digits
)
entmax, optimizer = jp.Tsallis(1.5), optax.adamw(0.03, weight_decay=0.05)


def scores(parameters, images):
    return images @ parameters["weights"] + parameters["biases"]


def update(carry, _):
    parameters, state = carry
    gradient = jax.grad(lambda p: entmax.loss(scores(p, train_images), train_digits).mean())
    change, state = optimizer.update(gradient(parameters), state, parameters)
    return (optax.apply_updates(parameters, change), state), None


start = {"weights": jnp.zeros((64, 10)), "biases": jnp.zeros(10)}
(parameters, _), _ = jax.lax.scan(update, (start, optimizer.init(start)), length=300)
predicted = np.asarray(entmax.probabilities(scores(parameters, test_images)))
accuracy, possible = np.mean(predicted.argmax(axis=1) == test_digits), np.sum(predicted > 0, axis=1)
print(f"Digits: {accuracy:.1%} right on held-out images, {possible.mean():.1f} of 10 left possible")
assert accuracy >= 0.95

axes[0].bar(range(1, 11), np.bincount(possible, minlength=11)[1:])
axes[0].set(
    xlabel="digits with a probability above 0", ylabel="held-out images", xticks=range(1, 11)
)
axes[0].set_title(f"Tsallis(1.5) classifier: {accuracy:.1%} accurate")

# %% [markdown]
# ## 2. Bandits
#
# Tsallis-INF and Exp3 are one learner with two potentials. Arm 0 loses a little less often than
# the other seven.

# %%
arms = jp.bandits.Bernoulli([0.4375] + [0.5625] * 7)
for name, learner in {"Tsallis-INF": jp.bandits.tsallis_inf(), "Exp3": jp.bandits.exp3()}.items():
    result = jp.bandits.simulate(learner, arms, rounds=10_000, runs=1024, key=jax.random.key(0))
    regret = np.asarray(result.regret)
    mean, error = regret[:, -1].mean(), regret[:, -1].std() / np.sqrt(len(regret))
    print(f"{name}: regret {mean:.0f} ± {error:.0f} after 10,000 rounds, over 1024 runs")
    axes[1].plot(result.checkpoints, regret.mean(axis=0), label=name)
    axes[1].fill_between(result.checkpoints, *np.quantile(regret, [0.1, 0.9], axis=0), alpha=0.2)
axes[1].set(xlabel="round", ylabel="pseudo-regret", title="Mean and middle 80% of 1024 runs")
axes[1].legend(loc="upper left")

# %% [markdown]
# ## 3. A spin glass
#
# The gradient of the free energy in a coupling is minus the correlation of the two spins. On a
# frustrated edge the correlation has the opposite sign to the coupling.

# %%
shape = (32, 32)
edges = jp.lattice(shape)
couplings = jax.random.normal(jax.random.key(0), (len(edges),))
graph = jp.RegionGraph(*jp.ising(edges, couplings)[:2], clusters=jp.plaquettes(shape))


@jax.jit
@jax.value_and_grad
def free_energy(couplings, graph):
    return jp.solve(graph, jp.ising(edges, couplings).energies).free_energy


value, gradient = free_energy(couplings, graph)
frustrated = np.asarray(gradient * couplings > 0)
print(f"Spin glass: free energy {value:.2f} on plaquettes, or {value / 32**2:.4f} per spin")
print(f"  gradient in the {len(edges)} couplings: {np.asarray(gradient[:4]).round(3)} ...")

for name, chosen in {"satisfied": ~frustrated, "frustrated": frustrated}.items():
    axes[2].scatter(couplings[chosen], gradient[chosen], s=5, label=f"{chosen.sum()} {name} edges")
axes[2].set(xlabel="coupling J", ylabel="∂F / ∂J", title=f"32×32 spin glass: F = {value:.1f}")
axes[2].legend()

# %%
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/tour.png", dpi=130)
print("The plots are in figures/tour.png")
