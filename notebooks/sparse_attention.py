# %% [markdown]
# # A language model with sparse attention
#
# **What does a transformer gain and lose when its attention and its predictions have exact zeros?**
#
# A small transformer learns to predict the next word of the Python language reference, which comes
# with Python. It is trained twice. The *softmax* model is the usual one. The *sparse* model uses
# the Tsallis potential, which is softmax at α = 1 and gives more zeros as α grows. It learns an α
# for each head of attention, and predicts with α = 1.5.

# %%
import collections
import functools
import re
import timeit
from pathlib import Path
from pydoc_data.topics import topics

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxpot as jp

plt.style.use("tableau-colorblind10")
VOCABULARY, WIDTH, HEADS, CONTEXT, BATCH, EPOCHS = 2048, 64, 4, 32, 16, 4
random = np.random.default_rng(0)

# Topics overlap. Keep each paragraph once, or the test would repeat the training text.
paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
text = re.findall(r"\w+|[.,:;()]", " ".join(paragraphs).lower())
# Every rarer word becomes "?".
words = ["?", *(word for word, _ in collections.Counter(text).most_common(VOCABULARY - 1))]
index = {word: number for number, word in enumerate(words)}
tokens = np.array([index.get(word, 0) for word in text], np.int32)
passages = tokens[: len(tokens) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
test, training = np.split(random.permutation(passages), [128])
print(f"{training.size:,} tokens to train on, and {test.size:,} to test on")

# %% [markdown]
# ## The model
#
# `jp.nn.MultiheadAttention` is equinox's layer with a `potential`, and `LearnedTsallis` holds one α
# for each head. `jp.nn.linear_loss` is the last layer and its loss in one. It scores the words for
# one block of positions at a time, which saves the most memory when there are many words.

# %%
# The model knows the order of words by a penalty on distance, with a slope for each head (ALiBi).
distance = abs(np.arange(CONTEXT)[:, None] - np.arange(CONTEXT))
bias = jnp.asarray(-(0.25 ** np.arange(HEADS))[:, None, None] * distance)


class Transformer(eqx.Module):
    embedding: jax.Array
    attention: jp.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    unembedding: jax.Array
    output: jp.Potential

    def __init__(self, attention, output):
        keys = jax.random.split(jax.random.key(0), 4)
        self.embedding = 0.05 * jax.random.normal(keys[0], (VOCABULARY, WIDTH))
        self.attention = jp.nn.MultiheadAttention(HEADS, WIDTH, potential=attention, key=keys[1])
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, 1, key=keys[2])
        self.unembedding = 0.02 * jax.random.normal(keys[3], (VOCABULARY, WIDTH))
        self.output = output

    def __call__(self, tokens):
        """A vector for each position, from which the next word is scored; and the attention."""
        x = jax.nn.standardize(self.embedding[tokens])
        attended, weights = self.attention(x, x, x, bias=bias, is_causal=True, return_weights=True)
        x += attended
        x += jax.vmap(self.mlp)(jax.nn.standardize(x))
        return jax.nn.standardize(x), weights


def loss(model, passages):
    vectors, _ = jax.vmap(model)(passages[:, :-1])
    return jp.nn.linear_loss(model.output, vectors, model.unembedding, passages[:, 1:]).mean()


shuffled = np.concatenate([random.permutation(training) for _ in range(EPOCHS)])
batches = shuffled[: len(shuffled) // BATCH * BATCH].reshape(-1, BATCH, CONTEXT + 1)
optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, 30, len(batches)))


@eqx.filter_jit
def update(model, state, passages):
    change, state = optimizer.update(eqx.filter_grad(loss)(model, passages), state)
    return eqx.apply_updates(model, change), state


def train(model):
    """The trained model, and its alphas after each update."""
    state, alphas = optimizer.init(eqx.filter(model, eqx.is_array)), []
    for batch in batches:
        model, state = update(model, state, batch)
        alphas.append(np.ravel(model.attention.potential.alpha))
    return model, np.array(alphas)


softmax, _ = train(Transformer(jp.Exponential(), jp.Exponential()))
learned = jp.LearnedTsallis(jnp.full((HEADS, 1, 1), 1.5))
sparse, alphas = train(Transformer(learned, jp.Tsallis(1.5)))

# %% [markdown]
# ## What it predicts
#
# The two losses are not comparable, so count how often the most probable word is right. The
# baseline always predicts the word that most often followed the last one.


# %%
@eqx.filter_jit
def inspect(model, tokens):
    """The probabilities of the next words, and the attention weights."""
    vectors, weights = jax.vmap(model)(tokens)
    return model.output.probabilities(vectors @ model.unembedding.T), weights


pairs = np.zeros((VOCABULARY, VOCABULARY), np.int32)
np.add.at(pairs, (training[:, :-1], training[:, 1:]), 1)
accuracy = {"baseline": np.mean(pairs.argmax(1)[test[:, :-1]] == test[:, 1:])}
print(f"baseline: {accuracy['baseline']:.1%} right")
for name, model in {"softmax": softmax, "sparse": sparse}.items():
    p, weights = map(np.asarray, inspect(model, test[:, :-1]))
    accuracy[name] = np.mean(p.argmax(-1) == test[:, 1:])
    candidates = np.median(np.sum(p > 0, -1))
    covered = np.mean(np.take_along_axis(p, test[:, 1:, None], -1) > 0)
    zeros = np.mean(weights[..., np.tri(CONTEXT, dtype=bool)] == 0)
    print(
        f"{name}: {accuracy[name]:.1%} right; typically {candidates:.0f} possible words, among "
        f"which the true one is {covered:.0%} of the time; {zeros:.0%} of attention weights are 0"
    )
assert min(accuracy["softmax"], accuracy["sparse"]) > accuracy["baseline"] + 0.01
assert abs(accuracy["softmax"] - accuracy["sparse"]) < 0.03
assert candidates < VOCABULARY / 4 and zeros > 0.2

# %% [markdown]
# The two models are right about equally often. The sparse one rules out most of the vocabulary,
# and each word ignores many of the words before it. The price is that it sometimes rules out the
# true word, so its perplexity is infinite.
#
# ## What a long context costs
#
# This is one causal attention, forward and backward. `jax.nn.dot_product_attention` holds the
# scores of all pairs of tokens, and `jp.nn.attention` works through them in blocks. The memory is
# what the compiler sets aside for intermediate values.

# %%
LENGTHS = [512, 1024, 2048, 4096]
METHODS = {
    "jax.nn, softmax": jax.nn.dot_product_attention,
    "jaxpot, α = 1.5": functools.partial(jp.nn.attention, potential=jp.Tsallis(1.5)),
}


def cost(attend, length):
    """Milliseconds and megabytes."""
    inputs = tuple(jnp.asarray(random.standard_normal((3, 1, length, HEADS, 64), np.float32)))
    gradient = jax.grad(lambda inputs: jnp.sum(attend(*inputs, is_causal=True) ** 2))
    compiled = jax.jit(gradient).lower(inputs).compile()
    seconds = timeit.repeat(lambda: jax.block_until_ready(compiled(inputs)), number=1, repeat=2)
    return 1e3 * min(seconds), compiled.memory_analysis().temp_size_in_bytes / 1e6


costs = {name: np.array([cost(f, length) for length in LENGTHS]) for name, f in METHODS.items()}
for name, measured in costs.items():
    print(f"{name}, {LENGTHS[-1]} tokens: {measured[-1, 0]:.0f} ms, {measured[-1, 1]:.0f} MB")
assert costs["jaxpot, α = 1.5"][-1, 1] < costs["jax.nn, softmax"][-1, 1] / 8

# %%
figure, ((left, right), bottom) = plt.subplots(2, 2, figsize=(9, 7.5), layout="constrained")
left.plot(alphas, label=[f"head {head}" for head in range(HEADS)])
left.set(xlabel="update", ylabel="α", ylim=(1, None), title="α in training (1 is softmax)")
left.legend(frameon=False)
head, passage = alphas[-1].argmax(), [words[token] for token in test[0, :-1]]
image = right.imshow(np.ma.masked_equal(weights[0, head], 0), cmap="viridis_r", vmin=0, vmax=1)
right.set_yticks(range(CONTEXT), passage, fontsize=6)
right.set_xticks(range(CONTEXT), passage, fontsize=6, rotation=90)
right.set(title=f"Head {head}: what each row attends to")
figure.colorbar(image, ax=right, label="weight (white is exactly 0)")
for column, (ax, label) in enumerate(zip(bottom, ["time (ms)", "memory (MB)"], strict=True)):
    for (name, measured), style in zip(costs.items(), ["s--", "o-"], strict=True):
        ax.loglog(LENGTHS, measured[:, column], style, label=name)
    ax.set_xticks(LENGTHS, map(str, LENGTHS))
    ax.minorticks_off()
    ax.yaxis.set(major_locator=plt.LogLocator(subs=(1, 3)), major_formatter="{x:g}")
    ax.set(xlabel="tokens of context", ylabel=label)
    ax.legend(frameon=False)
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/sparse_attention.png", dpi=130)
