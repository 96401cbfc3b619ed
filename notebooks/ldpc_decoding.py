# %% [markdown]
# # Decoding a low-density parity-check code
#
# **How much noise can belief propagation remove?**
#
# The code has 8000 bits and 4000 parity checks. Each bit is in 3 checks, and each check reads 6
# bits. A word is sent as ±1 over a channel that adds Gaussian noise. The receiver knows the parity
# of every check, and the decoder finds each bit's marginal.

# %%
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxpot as jp

BITS, RATE, WORDS, SWEEPS = 8000, 0.5, 128, 20
random = np.random.default_rng(0)
checks = random.permutation(np.repeat(np.arange(BITS), 3)).reshape(-1, 6)
# A check may not read a bit twice, so those that do are shuffled again, with a few others.
while (repeats := np.flatnonzero((np.diff(np.sort(checks)) == 0).any(axis=1))).size:
    rows = np.union1d(repeats, random.integers(len(checks), size=20))
    checks[rows] = random.permutation(checks[rows].ravel()).reshape(-1, 6)
graph = jp.RegionGraph([checks, np.arange(BITS)[:, None]], states=2)

# %% [markdown]
# ## The decoder
#
# `jp.factors.Parity` stands in place of the checks' tables, and the channel gives each bit an
# energy. A step of 1 is belief propagation without damping. `jax.vmap` decodes many words at once.


# %%
def wrong_bits(graph, decibels, key):
    word_key, noise_key = jax.random.split(key)
    word = jax.random.bernoulli(word_key, shape=(BITS,))
    variance = 1 / (2 * RATE * 10 ** (decibels / 10))
    received = jnp.where(word, -1, 1) + jnp.sqrt(variance) * jax.random.normal(noise_key, (BITS,))
    channel = received[:, None] * jnp.array([[-1, 1]]) / variance
    parities = jp.factors.Parity(odd=word[checks].sum(axis=1) % 2)
    found = jp.diffuse(graph, [parities, channel], SWEEPS, step_size=1.0)
    return jnp.sum((found.marginals[:, 1] > 0.5) != word)


simulate = jax.jit(jax.vmap(wrong_bits, in_axes=(None, None, 0)))
levels = np.arange(9, 18) / 10
keys = jax.random.split(jax.random.key(0), (len(levels), WORDS))
errors = np.array([simulate(graph, *each) for each in zip(levels, keys, strict=True)])
frame_rates, bit_rates = (errors > 0).mean(axis=1), errors.mean(axis=1) / BITS
frames, bits = frame_rates[levels == 1.3].item(), bit_rates[levels == 1.3].item()
print(f"at 1.3 dB, {frames:.2f} of the words and {bits:.3f} of the bits are wrong")
assert abs(frames - 0.79) < 0.12 and abs(bits - 0.022) < 0.007

# %%
figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
for rates, name in (frame_rates, "words"), (bit_rates, "bits"):
    ax.semilogy(levels[rates > 0], rates[rates > 0], "o-", label=name)
ax.plot([1.3, 1.3], [0.79, 0.022], "kx", markersize=10, label="published")
ax.set(xlabel="signal to noise, Eb/N0 (dB)", ylabel="share that is wrong")
ax.legend()
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/ldpc_decoding.png", dpi=130)

# %% [markdown]
# The errors fall off a cliff: half a decibel takes the decoder from failing on nearly every word to
# failing on almost none. At 1.3 dB, a published simulation of such a code has 0.79 of the words and
# 0.022 of the bits wrong. Each point here is from 128 words.
