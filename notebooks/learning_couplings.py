# %% [markdown]
# # Can the couplings of a spin glass be recovered from samples?
#
# Maximum likelihood needs ln Z and its gradient at every step. This notebook takes them from Bethe
# and from plaquette regions, and starts each solve from the last one.

# %%
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxpot as jp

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
# The mean log-weight of the data is linear in the couplings, so its gradient is taken once.


# %%
def mean_log_weight(couplings):
    return jp.log_weight(graphs["Bethe"], jp.ising(edges, couplings).energies, data).mean()


zeros = jnp.zeros(len(edges))
correlations = jax.grad(mean_log_weight)(zeros)
optimizer = optax.sgd(0.5, momentum=0.5)


@functools.partial(jax.jit, static_argnames="warm")
def train(graph, warm):
    """The learned couplings, and the sweeps that each update took."""

    def loss(couplings, last):
        found = jp.solve(graph, jp.ising(edges, couplings).energies, init=last if warm else None)
        return found.log_partition - correlations @ couplings, found

    def update(carry, _):
        couplings, state, last = carry
        gradient, found = jax.grad(loss, has_aux=True)(couplings, last)
        change, state = optimizer.update(gradient, state)
        return (couplings + change, state, found), found.steps

    start = zeros, optimizer.init(zeros), jp.solve(graph, jp.ising(edges, zeros).energies)
    (couplings, _, _), sweeps = jax.lax.scan(update, start, length=UPDATES)
    return couplings, sweeps


# %%
learned, errors, sweeps = {}, {}, {}
for name, graph in graphs.items():
    learned[name], warm_sweeps = train(graph, warm=True)
    sweeps[name] = warm_sweeps, train(graph, warm=False)[1]
    errors[name] = np.sqrt(np.mean((learned[name] - truth) ** 2))
    warm, cold = (int(counts.sum()) for counts in sweeps[name])
    print(f"{name}: RMS error {errors[name]:.4f}, in {warm} sweeps warm and {cold} cold")
    assert warm <= cold / 2
assert errors["plaquettes"] < min(0.02, errors["Bethe"])

# %%
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name in graphs:
    left.scatter(truth, learned[name] - truth, s=12, label=f"{name}, RMS {errors[name]:.3f}")
left.axhline(0, color="black", linewidth=0.5)
left.set(xlabel="true coupling", ylabel="learned − true", title=f"From {SAMPLES:,} samples")
left.legend()
for label, counts in zip(("warm starts", "cold starts"), sweeps["plaquettes"], strict=True):
    right.plot(counts, label=label)
right.set(xlabel="update", ylabel="sweeps", ylim=0, title="Cost of each solve, on plaquettes")
right.legend()
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/learning_couplings.png", dpi=130)
