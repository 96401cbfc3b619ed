# %% [markdown]
# # A gallery of potentials
#
# **Which potential should take the place of softmax?**
#
# A potential $\psi$ turns scores $y$ into the probabilities $\psi(y_i + \lambda)$, where $\lambda$
# makes them sum to 1. Its left tail decides what becomes of the low scores.

# %%
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxpot as jp

potentials = {
    "log barrier": jp.LogBarrier(),
    "Tsallis-INF, α = 0.5": jp.Tsallis(0.5),
    "softmax, α = 1": jp.Exponential(),
    "entmax, α = 1.5": jp.Tsallis(1.5),
    "sparsemax, α = 2": jp.Tsallis(2.0),
}

# %% [markdown]
# ## The curves, and their maps onto the simplex
#
# Each triangle holds all the laws on three outcomes. A ring is the image of the scores at one
# distance from a tie, and on a side of the triangle one probability is exactly 0.

# %%
figure, axes = plt.subplots(2, 3, figsize=(10, 6), layout="constrained")
curves, *triangles = axes.flat
for (name, potential), ax in zip(potentials.items(), triangles, strict=True):
    jp.plot.potential(potential, curves, label=name)
    jp.plot.simplex_map(potential, ax).set_title(name)
curves.set_xlim(-4, 0)
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/potential_gallery.png", dpi=130)

# %% [markdown]
# The heavy tails of the log barrier and of α = 0.5 keep the rings near the centre, so that no
# outcome is starved. That suits bandits. Softmax comes closer to the sides, and never touches them.
# The curves of entmax and sparsemax reach 0, and their outer rings lie on the sides.
#
# ## One row of scores, as α grows
#
# α may be an array, here with one value for each copy of the row.

# %%
scores = np.array([1.0, 0.7, 0.2, -0.5, -1.5])
alphas = np.linspace(0.25, 3, 111)
p = np.asarray(jp.Tsallis(alphas[:, None]).probabilities(jnp.tile(scores, (len(alphas), 1))))

figure, ax = plt.subplots(figsize=(7, 4.2), layout="constrained")
colours = plt.cm.viridis(np.linspace(0, 0.85, len(scores)))
for score, path, colour in zip(scores, p.T, colours, strict=True):
    last = np.flatnonzero(path)[-1]
    ax.plot(alphas[: last + 2], path[: last + 2], color=colour)
    if last + 1 < len(alphas):
        ax.plot(alphas[last + 1], 0, "o", color=colour)
    ax.text(alphas[0] - 0.03, path[0], f"$y = {score:g}$", ha="right", va="center", size="small")
ax.axvline(1, color="0.8", linewidth=0.8, zorder=0)
ax.set(xlabel="α", ylabel="probability", xlim=(-0.1, 3), title="Past its dot, a curve is exactly 0")
figure.savefig("figures/potential_gallery_alpha.png", dpi=130)

support = np.sum(p > 0, axis=1)
assert (support[alphas <= 1] == 5).all() and (np.diff(support) <= 0).all() and support[-1] == 2

# %% [markdown]
# Up to α = 1, which is softmax, all five outcomes keep some probability. Beyond it they drop out
# one by one, the lowest score first. So choose α < 1 to keep exploring, α > 1 to rule outcomes out,
# or [let the model learn α](sparse_attention.py).
