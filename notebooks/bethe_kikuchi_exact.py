# %% [markdown]
# # Bethe against Kikuchi against exact
#
# **How wrong is belief propagation on a lattice, and do larger regions help?**
#
# Both approximations add up the entropies of small regions, each times a counting number that
# makes up for the overlaps. Bethe's regions are the edges, and Kikuchi's here are the squares.

# %%
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxpot as jp

plt.style.use("tableau-colorblind10")


def region_graphs(shape):
    scopes, states, _ = jp.ising(jp.lattice(shape), 0.0)
    choices = {"Bethe": "bethe", "Kikuchi": jp.plaquettes(shape)}
    return {name: jp.RegionGraph(scopes, states, clusters) for name, clusters in choices.items()}


figure, axes = plt.subplots(1, 2, figsize=(10, 3), width_ratios=(2, 1), layout="constrained")
for (name, graph), ax in zip(region_graphs((3, 3)).items(), axes, strict=True):
    jp.plot.region_graph(graph, ax).set_title(f"{name} regions of a 3×3 lattice")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/bethe_kikuchi_regions.png", dpi=130)

# %% [markdown]
# Each box lists a region's variables over its counting number. The centre, 4, lies in four edges,
# so Bethe subtracts it three times. No Bethe region sees a whole loop.
#
# ## A spin glass, from hot to cold
#
# An 8×8 lattice is small enough for `jp.exact`. The approximations come from `jp.diffuse`, which
# makes a fixed number of the sweeps of `jp.solve`, and keeps a record of their residuals.

# %%
SHAPE = (8, 8)
edges, graphs, random = jp.lattice(SHAPE), region_graphs(SHAPE), np.random.default_rng(0)
energies = jp.ising(edges, random.normal(size=len(edges)), 0.3 * random.normal(size=64)).energies
betas = np.linspace(0.3, 1.0, 8)

exact = [jp.exact(graphs["Bethe"], energies, beta) for beta in betas]
coldest, errors = {}, {}
for name, graph in graphs.items():
    runs = [jp.diffuse(graph, energies, 400, beta=beta) for beta in betas]
    assert all(run.converged for run in runs)
    gaps = np.subtract([run.marginals for run in runs], [truth.marginals for truth in exact])
    coldest[name], errors[name] = runs[-1], np.abs(gaps).mean(axis=(1, 2))
coldest["exact"] = exact[-1]

for name, solution in coldest.items():
    print(f"{name:8} ln Z = {solution.log_partition:.3f} at β = 1")
assert np.all(errors["Kikuchi"] < errors["Bethe"] / 50)

# %%
figure = plt.figure(figsize=(10, 6.2), layout="constrained")
top, bottom = figure.subfigures(2, 1, height_ratios=(1.1, 1))
left, right = top.subplots(1, 2)
for name, colour, line in zip(graphs, ["C0", "C1"], ["o-", "s--"], strict=True):
    left.semilogy(betas, errors[name], line, color=colour, label=name)
    jp.plot.convergence(coldest[name], right, color=colour, label=name)
left.set(xlabel="inverse temperature β", ylabel="mean error of a marginal", title="Accuracy")
left.legend(frameon=False)
right.set_title("Convergence at β = 1")
for (name, solution), ax in zip(coldest.items(), bottom.subplots(1, 3), strict=True):
    jp.plot.marginals(solution, SHAPE, ax, colorbar=name == "exact").set_title(f"{name}, β = 1")
figure.savefig("figures/bethe_kikuchi_exact.png", dpi=130)

# %% [markdown]
# Belief propagation's marginals are off by about 0.04 once the lattice is cold, and it is too sure
# of the corner at the lower left. Squares cut the error more than fiftyfold at every temperature,
# and their picture cannot be told from the exact one. They also converge in fewer sweeps. Both
# residuals end at the rounding error of float32, so a small residual says nothing about accuracy.
