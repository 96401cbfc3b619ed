# %% [markdown]
# # Figure 1: energy against temperature
#
# **Where does belief propagation gain more equilibria, and which of them are stable?**
#
# Figure 1 of O. Peltre's *Local Max-Entropy and Free Energy Principles* shows several at one
# temperature, on a graph with two loops. The paper gives no parameters, so this uses an Ising model
# on two triangles that share a spin, and tunes its coupling to put each kind of singularity at β =
# 1.

# %%
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxpot as jp

jax.config.update("jax_enable_x64", True)
eq = jp.equilibria

edges = np.array([[0, 1], [0, 2], [1, 2], [0, 3], [0, 4], [3, 4]])
bowtie = jp.RegionGraph(*jp.ising(edges, 1.0)[:2])


def energies(coupling, field):
    return jp.ising(edges, coupling, field).energies


# %% [markdown]
# ## The two singularities
#
# With no field, the branch that leaves J = 0 meets a pitchfork. With a field of 0.1 it stays
# regular, but at strong coupling there are two more equilibria, which meet in a fold.

# %%
(pitchfork,) = eq.continuation(bowtie, lambda J: energies(J, 0.0), 0.0, 1.5).singular_points

found = eq.spectrum(bowtie, energies(1.5, 0.1))
print("At J = 1.5 and B = 0.1:", *found, sep="\n  ")
(fold,) = eq.continuation(
    bowtie, lambda J: energies(J, 0.1), 1.5, 1.0, init=found[1]
).singular_points

for point, kind, known in [
    (pitchfork, "pitchfork", (np.arctanh(3 ** (-1 / 3)), -3.554448250161)),
    (fold, "fold", (1.243932376695, -6.461024132980)),
]:
    print(f"{point.kind:9} J = {point.parameter:.10f}  U = {point.energy:.10f}")
    assert point.kind == kind
    np.testing.assert_allclose((point.parameter, point.energy), known, rtol=0, atol=1e-9)

# %% [markdown]
# ## The branches in β
#
# With those couplings, each singularity lies at β = 1. `switch` leaves a branch at its pitchfork.

# %%
LOW, HIGH = 0.4, 1.6
cusp, generic = energies(pitchfork.parameter, 0.0), energies(fold.parameter, 0.1)
symmetric = eq.continuation(bowtie, cusp, 0.0, HIGH, step_size=0.03)
prongs = [symmetric.switch(symmetric.singular_points[0], way) for way in (1, -1)]
regular = eq.continuation(bowtie, generic, 0.0, HIGH, step_size=0.03)
pair = eq.continuation(bowtie, generic, HIGH, 0.0, init=found[1], step_size=0.03)
assert not regular.singular_points
for branch in (symmetric, pair):
    np.testing.assert_allclose([point.parameter for point in branch.singular_points], [1.0])

# %% [markdown]
# Diffusions from random homologous starts $\beta h + \delta \varphi$ should come to rest on the
# stable branches, and nowhere else.


# %%
@jax.jit
def settle(tables, betas, keys):
    def run(beta, key):
        start = 1.5 * eq.Field.normal(bowtie, key, degree=1)
        return jp.diffuse(bowtie, tables, 2000, beta=beta, init=start)

    return jax.vmap(run)(betas, keys)


betas = np.repeat(np.arange(LOW + 0.05, HIGH, 0.1), 24)
keys = jax.random.split(jax.random.key(0), len(betas))
panels = [
    (f"(a) Cuspidal: $J = {pitchfork.parameter:.4f}$, $B = 0$", symmetric, prongs),
    (f"(b) Generic: $J = {fold.parameter:.4f}$, $B = 0.1$", regular, [pair]),
]
settled = [jax.device_get(settle(tables, betas, keys)) for tables in (cusp, generic)]
for runs, (_, main, others) in zip(settled, panels, strict=True):
    assert runs.converged.all()
    for beta in np.unique(betas):
        stable = [x.energy for branch in (main, *others) for x in branch.at(beta) if x.stable]
        assert np.abs(runs.energy[betas == beta, None] - np.array(stable)).min(1).max() < 1e-6

drop = pair.singular_points[0].energy, regular.at(1.0)[0].energy
print(f"On heating through the fold, U drops from {drop[0]:.6f} to {drop[1]:.6f}")
np.testing.assert_allclose(drop[1], -7.783398503287, atol=1e-8)

# %% [markdown]
# ## The figure
#
# `jp.plot.energy_diagram` draws the branches, and the rest is a journal's styling.

# %%
plt.rcParams.update(
    {
        "font.family": "STIXGeneral",
        "mathtext.fontset": "stix",
        "axes.linewidth": 0.6,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "xtick.major.width": 0.6,
        "ytick.major.width": 0.6,
        "figure.dpi": 130,
    }
)
BLUE, ORANGE, INK = "#0072B2", "#D55E00", "#222222"
CIRCLE = {"ls": "", "marker": "o", "ms": 4, "mfc": "white", "mec": INK, "mew": 0.7, "zorder": 3}


def spin(solution):
    up, down = np.asarray(solution.marginals)[..., 0, :].T
    return up - down


def draw_bowtie(ax):
    sites = np.array([[0, 0], [-1, 0.6], [-1, -0.6], [1, 0.6], [1, -0.6]])
    ax.plot(*sites[edges].T, color=INK, lw=0.8)
    ax.plot(*sites.T, "o", ms=4.5, color=INK, clip_on=False)
    ax.text(0, 0.25, "$s_0$", ha="center")
    ax.set(aspect="equal")
    ax.axis("off")


figure, grid = plt.subplots(
    2, 2, figsize=(7, 4.9), sharex=True, height_ratios=(2.1, 1), layout="constrained"
)
for (top, bottom), (title, main, others), runs in zip(grid.T, panels, settled, strict=True):
    for ax, quantity, rests in [(top, "energy", runs.energy), (bottom, spin, spin(runs))]:
        ax.plot(betas, rests, label=r"diffusion from $\beta h + \delta\varphi$", **CIRCLE)
        jp.plot.energy_diagram(others, ax, quantity=quantity, color=ORANGE, label="other branches")
        jp.plot.energy_diagram(
            main, ax, quantity=quantity, color=BLUE, label=r"through $\beta = 0$"
        )
        ax.axvline(1, color="0.85", lw=0.6, zorder=0)
        ax.get_legend().remove()
    top.set_title(title, loc="left", fontsize=10.5)
    top.set(xlabel="", ylabel="", xlim=(LOW, HIGH))
    top.set_ylim(runs.energy.min() - 0.25, main.at(LOW)[0].energy)
    bottom.set(ylim=(-1.15, 1.15), yticks=(-1, 0, 1))

arrow = {"arrowstyle": "-|>", "color": INK, "lw": 0.8, "shrinkA": 5, "shrinkB": 1}
grid[0, 1].annotate("", (1, drop[1]), (1, drop[0]), arrowprops=arrow)
for ax, label, energy in [
    (grid[0, 0], "pitchfork", pitchfork.energy),
    (grid[0, 1], "fold", drop[0]),
]:
    ax.annotate(label, (1, energy), (5, 8), textcoords="offset points")
grid[0, 0].set_ylabel(r"mean energy $\mathcal{U}$")
grid[1, 0].set_ylabel(r"$\langle s_0 \rangle$")
draw_bowtie(grid[0, 0].inset_axes((0.66, 0.72, 0.28, 0.24)))
entries = grid[0, 0].get_legend_handles_labels()
figure.legend(
    *entries, loc="outside lower center", ncols=6, frameon=False, fontsize=9, columnspacing=1
)
figure.align_ylabels()
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/figure1.png", dpi=220)

# %% [markdown]
# In (a) the symmetric branch turns unstable at the pitchfork, and two stable mirror images leave
# it, with one energy and opposite spins. In (b) the branch through β = 0 stays stable, and a stable
# and an unstable branch are born together at the fold. The circles lie on solid lines only.
#
# ## The square lattice
#
# The first singular point of a torus is the critical point of the approximation, at any size.
# Plaquettes take three quarters off the error of the Bethe approximation.

# %%
scopes, states, ferromagnet = jp.ising(jp.lattice((3, 3), periodic=True), 1.0)
for name, clusters, known in [
    ("Bethe", "bethe", 2 / np.log(2)),
    ("plaquettes", jp.plaquettes((3, 3), periodic=True), 2 / np.log((5 + np.sqrt(17)) / 4)),
]:
    torus = jp.RegionGraph(scopes, states, clusters)
    (critical,) = eq.continuation(torus, ferromagnet, 0.0, 0.45).singular_points
    print(f"{name:10} T = {1 / critical.parameter:.7f}")
    np.testing.assert_allclose(1 / critical.parameter, known, rtol=0, atol=1e-8)
print(f"{'Onsager':10} T = {2 / np.log(1 + np.sqrt(2)):.7f}")
