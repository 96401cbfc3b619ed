# %% [markdown]
# # Learning couplings
#
# **Can the couplings of a spin glass be recovered from its samples?**
#
# Maximum likelihood needs $\ln Z$ and its gradient at every step. This notebook takes them from
# Bethe and from plaquette regions, and starts each solve from the last one. The data are 20,000
# exact samples of an 8×8 lattice, whose couplings are drawn from $N(0, 0.5^2)$.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxpot as jp

plt.style.use("tableau-colorblind10")
SHAPE, SAMPLES, UPDATES = (8, 8), 20_000, 150
edges = jp.lattice(SHAPE)
truth = 0.5 * np.random.default_rng(0).standard_normal(len(edges))
scopes, states, true_energies = jp.ising(edges, truth)
graphs = {
    "Bethe": jp.RegionGraph(scopes, states),
    "plaquettes": jp.RegionGraph(scopes, states, clusters=jp.plaquettes(SHAPE)),
}
data = np.asarray(jp.sample(graphs["Bethe"], true_energies, jax.random.key(0), SAMPLES))

# %% [markdown]
# ## The likelihood
#
# The loss is $\ln Z - \sum_{ij} J_{ij} \langle s_i s_j \rangle$, with the correlations of the data.
# `init=` starts each solve from the last solution, inside the compiled step.

# %%
spins = 1 - 2 * data  # State 0 is spin up.
correlations = np.mean(spins[:, edges[:, 0]] * spins[:, edges[:, 1]], axis=0)
optimizer = optax.sgd(0.5, momentum=0.5)


@jax.jit
def update(graph, couplings, state, last):
    def loss(couplings):
        found = jp.solve(graph, jp.ising(edges, couplings).energies, init=last)
        return found.log_partition - correlations @ couplings, found

    gradient, found = jax.grad(loss, has_aux=True)(couplings)
    change, state = optimizer.update(gradient, state)
    return couplings + change, state, found


def train(graph):
    """The couplings before each update and after the last, and the sweeps of each update."""
    path, sweeps = [jnp.zeros(len(edges))], []
    state, last = optimizer.init(path[0]), jp.solve(graph, jp.ising(edges, path[0]).energies)
    for _ in range(UPDATES):
        couplings, state, last = update(graph, path[-1], state, last)
        path.append(couplings)
        sweeps.append(int(last.steps))
    return np.array(path), sweeps


paths, sweeps, errors = {}, {}, {}
for name, graph in graphs.items():
    paths[name], sweeps[name] = train(graph)
    errors[name] = np.sqrt(np.mean((paths[name][-1] - truth) ** 2))
    print(f"{name}: RMS error {errors[name]:.4f}")
assert errors["plaquettes"] < min(0.02, errors["Bethe"] / 5)

# %% [markdown]
# ## What the warm starts save
#
# Solve the same 150 models on plaquettes again, each from a cold start.

# %%
warm = sweeps["plaquettes"]
cold = [
    int(jp.solve(graphs["plaquettes"], jp.ising(edges, couplings).energies).steps)
    for couplings in paths["plaquettes"][:-1]
]
print(f"{sum(warm)} sweeps from warm starts, and {sum(cold)} from cold ones")
assert sum(warm) <= sum(cold) / 2

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
for name, marker in zip(graphs, "xo", strict=True):
    label = f"{name}, RMS {errors[name]:.3f}"
    left.plot(truth, paths[name][-1] - truth, marker, markersize=4, label=label)
left.axhline(0, color="black", linewidth=0.5)
left.set(xlabel="true coupling", ylabel="learned − true", title=f"From {SAMPLES:,} samples")
left.margins(y=0.2)
left.legend(loc="upper center", ncols=2, fontsize="small", handletextpad=0)
right.plot(cold, "--", color="0.4", label="cold starts")
right.plot(warm, color="C1", label="warm starts")
right.set(xlabel="update", ylabel="sweeps", ylim=0, title="Cost of each solve, on plaquettes")
right.legend(frameon=False)
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/learning_couplings.png", dpi=130)

# %% [markdown]
# Yes, on plaquettes: they recover the couplings to about 0.01. Bethe regions ignore the lattice's
# squares, and the couplings that make up for that are some nine times as far off. A warm start
# saves little while the couplings still move fast. Once they settle, it needs only the few sweeps
# that confirm convergence.
