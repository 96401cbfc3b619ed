# %% [markdown]
# # Sparse attention with a learned α
#
# **Can each head of an attention layer learn how sparse it should be?**
#
# Each of 32 tokens belongs to one of 6 groups, and has a value and a noisy code of its group. Two
# heads compare the codes. The *group* head must give each token the mean value of its own group.
# The *context* head must give half of that, plus half of the mean of the whole sequence.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxpot as jp

plt.style.use("tableau-colorblind10")
TOKENS, GROUPS, BATCH, UPDATES = 32, 6, 8, 200
HEADS = ["group head", "context head"]
random = np.random.default_rng(0)


def sequences(*shape):
    """Codes, values and targets, each of the shape (..., tokens, heads, width)."""
    groups = np.sort(random.integers(GROUPS, size=(*shape, TOKENS)))
    codes = np.eye(GROUPS)[groups] + 0.1 * random.standard_normal((*shape, TOKENS, GROUPS))
    values = random.standard_normal((*shape, TOKENS, 4))
    same = groups[..., :, None] == groups[..., None, :]
    own = same @ values / same.sum(axis=-1, keepdims=True)
    targets = own, (own + values.mean(axis=-2, keepdims=True)) / 2
    return [np.stack(pair, axis=-2) for pair in ([codes] * 2, [values] * 2, targets)]


# %% [markdown]
# ## The layer
#
# `jp.nn.attention` is `jax.nn.dot_product_attention` with a `potential`. `LearnedTsallis` holds one
# α for each head, and keeps it within bounds. Both heads start as softmax, at α = 1, and also learn
# the scale of their scores. For comparison, a second run learns the scales alone.

# %%
start = {
    "potential": jp.LearnedTsallis(jnp.ones((2, 1, 1)), lower=0.5, upper=2.0),
    "log scale": jnp.zeros((2, 1)),
}


def errors(parameters, codes, values, targets):
    """The mean squared error of each head."""
    queries = jnp.exp(parameters["log scale"]) * codes
    output = jp.nn.attention(queries, codes, values, potential=parameters["potential"], scale=1.0)
    return jnp.mean((output - targets) ** 2, axis=(0, 1, 3))


@jax.jit
def train(batches, alpha_rate):
    """The last parameters, and at each update the alphas and the errors on its fresh batch."""
    rates = {"potential": optax.adam(alpha_rate), "log scale": optax.adam(0.05)}
    optimizer = optax.partition(rates, {name: name for name in start})

    def update(carry, batch):
        parameters, state = carry
        error, backward = jax.vjp(lambda parameters: errors(parameters, *batch), parameters)
        change, state = optimizer.update(*backward(1 / error), state)  # The gradient of Σ ln error.
        record = parameters["potential"].alpha.ravel(), error
        return (optax.apply_updates(parameters, change), state), record

    (parameters, _), records = jax.lax.scan(update, (start, optimizer.init(start)), batches)
    return parameters, *records


batches = sequences(UPDATES, BATCH)
learned, alphas, history = train(batches, alpha_rate=0.1)
_, _, softmax_history = train(batches, alpha_rate=0.0)
gains = np.mean(softmax_history[-50:], axis=0) / np.mean(history[-50:], axis=0)
for head, alpha, gain in zip(HEADS, alphas[-1], gains, strict=True):
    print(f"{head}: α = {alpha:.2f}, and softmax's error is {gain:.1f} times as large")

# %% [markdown]
# ## What the heads attend to
#
# These are their weights on a new sequence, whose tokens are sorted by group.

# %%
codes = sequences()[0]
scores = np.einsum("qhw,khw->hqk", np.exp(learned["log scale"]) * codes, codes)
weights = np.asarray(learned["potential"].probabilities(scores))
zeros = np.mean(weights == 0, axis=(1, 2))

figure, (left, *maps) = plt.subplots(1, 3, figsize=(10.5, 3.3), layout="constrained")
for number, (head, ax) in enumerate(zip(HEADS, maps, strict=True)):
    left.plot(alphas[:, number], ["-", "--"][number], label=head)
    positive = np.ma.masked_equal(weights[number], 0)
    image = ax.imshow(positive, cmap="viridis_r", vmin=0, vmax=weights.max())
    ax.set(xlabel="key", ylabel="query", title=f"{head}: {zeros[number]:.0%} zeros")
left.axhline(1, color="0.6", linewidth=0.8, label="softmax")
left.set(xlabel="update", ylabel="α", ylim=(0.5, 2), title="α in training")
left.legend(frameon=False)
figure.colorbar(image, ax=maps, label="weight (white is exactly 0)")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/sparse_attention.png", dpi=130)

assert alphas[-1, 0] > 1.7 and zeros[0] > 0.6 and gains[0] > 1.8
assert abs(alphas[-1, 1] - 1) < 0.15 and zeros[1] == 0 and gains[1] > 0.95

# %% [markdown]
# Yes. The group head moves most of the way to sparsemax, gives exactly 0 to most tokens of the
# other groups, and has about half of softmax's error. The context head needs every token, so it
# stays close to softmax, has no zeros, and does as well as softmax.
