# %% [markdown]
# # Tagging speech with a chain
#
# **What does a sparse potential do to a tagger's marginals?**
#
# The Hong Kong Cantonese Corpus holds transcribed conversations, with a part of speech for each
# word. K. K. Luke compiled it, its licence is CC BY 4.0, and it comes with `pycantonese`. We read
# the words in their romanised form, and test on conversations that training has not seen.

# %%
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pycantonese
from pycantonese.pos_tagging import hkcancor_to_ud

import jaxpot as jp

POSITIONS, BATCH, UPDATES, TEST = 12, 48, 150, 1000
random = np.random.default_rng(0)

utterances = [
    [(token.jyutping, hkcancor_to_ud(token.pos)) for token in tokens if token.jyutping]
    for tokens in pycantonese.hkcancor().tokens(by_utterance=True)
]
utterances = [tokens for tokens in utterances if 3 <= len(tokens) <= POSITIONS]
# The gap is longer than any conversation, so none is in both sets.
train, test = utterances[: -2 * TEST], utterances[-TEST:]
TAGS = sorted({tag for tokens in utterances for _, tag in tokens})


def features(word):
    """The word, and its two ends, which are all that is known of a new word."""
    return word, word[:3] + "-", "-" + word[-3:]


seen = Counter(name for tokens in train for word, _ in tokens for name in features(word))
numbers = {name: n for n, name in enumerate((x for x in seen if seen[x] > 1), start=1)}


def arrays(utterances):
    """Features, lengths and tags. The chain ignores whatever is in the padding."""
    inputs = np.zeros((len(utterances), POSITIONS, 3), int)
    tags = np.full((len(utterances), POSITIONS), -1)
    for row, tokens in enumerate(utterances):
        inputs[row, : len(tokens)] = [[numbers.get(x, 0) for x in features(w)] for w, _ in tokens]
        tags[row, : len(tokens)] = [TAGS.index(tag) for _, tag in tokens]
    return inputs, (tags >= 0).sum(axis=1), tags


# %% [markdown]
# ## The tagger
#
# A tag's score is a sum of weights, one for each feature of the word. `jp.nn.Chain` adds the
# transitions, and its `loss` is the CRF's negative log-likelihood.


# %%
def chain(parameters, inputs, lengths, potential=None):
    weights, transitions = parameters
    return jp.nn.Chain(weights[inputs].sum(axis=-2), transitions, lengths, potential=potential)


@jax.jit
def fit(batches):
    optimizer = optax.adagrad(0.7, initial_accumulator_value=1.0)
    start = jnp.zeros((len(numbers) + 1, len(TAGS))), jnp.zeros((len(TAGS), len(TAGS)))

    def loss(parameters, inputs, lengths, tags):
        return chain(parameters, inputs, lengths).loss(tags).sum()

    def update(carry, batch):
        parameters, state = carry
        change, state = optimizer.update(jax.grad(loss)(parameters, *batch), state)
        return (optax.apply_updates(parameters, change), state), None

    return jax.lax.scan(update, (start, optimizer.init(start)), batches)[0][0]


rows = random.integers(len(train), size=(UPDATES, BATCH))
parameters = jax.device_get(fit([array[rows] for array in arrays(train)]))
inputs, lengths, tags = arrays(test)
live = tags >= 0
accuracy = np.mean(
    np.asarray(chain(parameters, inputs, lengths).most_probable())[live] == tags[live]
)
print(f"The best path has the right tag for {accuracy:.1%} of the words.")

# %% [markdown]
# ## Two potentials
#
# `Tsallis(1.5)` turns the same scores into a sparse distribution. Its `loss` could train them too.

# %%
marginals, kept, covered = {}, {}, {}
for name, potential in {"CRF": jp.Exponential(), "Tsallis(1.5)": jp.Tsallis(1.5)}.items():
    marginals[name] = p = np.asarray(chain(parameters, inputs, lengths, potential).marginals)
    kept[name] = (p[live] > 0).sum(axis=-1)
    covered[name] = np.mean(np.take_along_axis(p, tags[..., None], axis=-1)[live] > 0)
    print(
        f"{name}: {kept[name].mean():.1f} of {len(TAGS)} tags are possible for a word, and the "
        f"true one is among them for {covered[name]:.1%}"
    )

# %% [markdown]
# On the left is one utterance of the test set, with a dot on each true tag. On the right, the words
# are grouped by how many tags the sparse chain leaves possible.

# %%
row = np.flatnonzero(lengths == 10)[0]
words = [word for word, _ in test[row]]
figure, (*maps, right) = plt.subplots(1, 3, figsize=(11.5, 4.2), layout="constrained")
for (name, p), ax in zip(marginals.items(), maps, strict=True):
    positive = np.ma.masked_equal(p[row, : len(words)].T, 0)
    image = ax.imshow(positive, cmap="viridis_r", vmin=0, vmax=1, aspect="auto")
    ax.plot(tags[row, : len(words)], "o", color="white", markeredgecolor="black", markersize=5)
    ax.set_xticks(range(len(words)), words, rotation=60, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(TAGS)), TAGS)
    ax.set_title(name)
figure.colorbar(image, ax=maps, label="marginal (white is exactly 0)")

is_right = marginals["Tsallis(1.5)"].argmax(axis=-1)[live] == tags[live]
groups = [np.minimum(kept["Tsallis(1.5)"], 5) == size for size in range(1, 6)]
rates = [is_right[group].mean() for group in groups]
bars = right.bar(["1", "2", "3", "4", "5+"], rates, color="0.6")
right.bar_label(bars, [f"{group.mean():.0%}" for group in groups])
right.set(xlabel="tags left possible", ylabel="accuracy", title="with each group's share of words")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/sequence_tagging.png", dpi=130)

assert accuracy > 0.85
assert kept["CRF"].min() == len(TAGS) and kept["Tsallis(1.5)"].mean() < 1.6
assert covered["Tsallis(1.5)"] > 0.92 and groups[0].mean() > 0.7 and rates[0] > 0.95
assert 0.7 > rates[1] > rates[2] > rates[4]

# %% [markdown]
# The CRF gives every tag some probability. The sparse chain gives most of them exactly 0. For three
# words in four it keeps a single tag, which is right 97 times in 100. Where it keeps two, the first
# is right less than two times in three. So the number of tags that it keeps shows where to doubt
# the tagger.
