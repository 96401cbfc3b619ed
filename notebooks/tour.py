# %% [markdown]
# # A tour of jaxpot
#
# **What can I do with jaxpot?**
#
# It turns scores into probabilities, differentiably. Here are its three uses: a sparse classifier,
# a bandit, and a spin glass. One picture at the end shows all three.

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

plt.style.use("tableau-colorblind10")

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

# %% [markdown]
# ## 2. Bandits
#
# Tsallis-INF and Exp3 are one learner with two potentials. Arm 0 loses a little less often than
# the other seven.

# %%
arms = jp.bandits.Bernoulli([0.4375] + [0.5625] * 7)
results, means = {}, {}
for name, learner in {"Tsallis-INF": jp.bandits.tsallis_inf(), "Exp3": jp.bandits.exp3()}.items():
    result = jp.bandits.simulate(learner, arms, rounds=10_000, runs=1024, key=jax.random.key(0))
    regret = np.asarray(result.regret)[:, -1]
    results[name], means[name], error = result, regret.mean(), regret.std() / np.sqrt(len(regret))
    print(f"{name}: regret {means[name]:.0f} ± {error:.0f} after 10,000 rounds, over 1024 runs")
assert means["Tsallis-INF"] < means["Exp3"]

# %% [markdown]
# ## 3. A spin glass
#
# The gradient of the free energy in a coupling is minus the correlation of the two spins. On a
# frustrated edge the correlation has the opposite sign to the coupling.

# %%
shape = (32, 32)
edges = jp.lattice(shape)
couplings = np.asarray(jax.random.normal(jax.random.key(0), (len(edges),)))
graph = jp.RegionGraph(*jp.ising(edges, couplings)[:2], clusters=jp.plaquettes(shape))


@jax.jit
@jax.value_and_grad
def free_energy(couplings, graph):
    return jp.solve(graph, jp.ising(edges, couplings).energies).free_energy


value, gradient = jax.device_get(free_energy(couplings, graph))
frustrated = gradient * couplings > 0
print(f"Spin glass: free energy {value:.2f} on plaquettes, or {value / 32**2:.4f} per spin")
print(f"  gradient in the {len(edges)} couplings: {gradient[:4].round(3)} ...")
assert np.abs(couplings[frustrated]).mean() < np.abs(couplings[~frustrated]).mean() / 2

# %% [markdown]
# ## The three results

# %%
figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
left.bar(range(1, 11), np.bincount(possible, minlength=11)[1:])
left.set(xlabel="digits with a probability above 0", ylabel="held-out images", xticks=range(1, 11))
left.set_title(f"Tsallis(1.5) classifier: {accuracy:.1%} accurate")

for name, result in results.items():
    jp.plot.regret(result, middle, band="runs", level=0.8, label=name)
middle.set_title("Eight arms, 1024 runs")

kinds = {"satisfied": (~frustrated, "."), "frustrated": (frustrated, "x")}
for name, (chosen, marker) in kinds.items():
    label = f"{chosen.sum()} {name}"
    right.plot(couplings[chosen], gradient[chosen], marker, markersize=3, label=label)
right.set(xlabel="coupling J", ylabel="∂F / ∂J", title=f"32×32 spin glass: F = {value:.1f}")
right.legend(frameon=False, fontsize="small", markerscale=2, loc="upper right", handletextpad=0)

Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/tour.png", dpi=130)
print("The plots are in figures/tour.png")

# %% [markdown]
# For most images the classifier rules out all but one or two digits. Tsallis-INF's regret flattens
# sooner than Exp3's. In the spin glass the strong couplings get their way, with a gradient near ∓1,
# and it is the weak ones that are frustrated.
