# %% [markdown]
# # Do couplings help a network to denoise images?
#
# A small network reads a noisy photograph and gives each pixel's field. In a CRF it also gives the
# couplings between neighbours. Both are trained on patches from the left halves of scikit-learn's
# two sample photographs, and tested on the right halves.

# %%
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_sample_images

import jaxpot as jp

SIDE, NOISE, BATCH, UPDATES = 16, 1.5, 8, 200
random = np.random.default_rng(0)
grey = np.stack(load_sample_images().images).mean(axis=-1)[:, :416]
photos = (grey > np.median(grey, axis=(1, 2), keepdims=True)).astype(np.int32)


def patches(images):
    """Labels and noisy inputs (patch, pixel)."""
    tiles = images.reshape(2, -1, SIDE, images.shape[2] // SIDE, SIDE).swapaxes(2, 3)
    labels = tiles.reshape(-1, SIDE * SIDE)
    return labels, np.float32(2 * labels - 1 + NOISE * random.standard_normal(labels.shape))


(train_labels, train_inputs), (test_labels, test_inputs) = map(patches, np.split(photos, 2, axis=2))
edges = jp.lattice((SIDE, SIDE))
graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])

# %% [markdown]
# The network sees a 3×3 window around each pixel, so it can already smooth without couplings.


# %%
class Energies(eqx.Module):
    features: eqx.nn.Conv2d
    head: eqx.nn.Linear
    coupled: jax.Array

    def __init__(self, coupled):
        first, second = jax.random.split(jax.random.key(0))
        self.features = eqx.nn.Conv2d(1, 16, 3, padding=1, key=first)
        self.head = eqx.nn.Linear(16, 2, key=second)
        self.coupled = jnp.array(coupled)

    def __call__(self, image):
        features = jax.nn.gelu(self.features(image.reshape(1, SIDE, SIDE))).reshape(16, -1)
        fields, ties = jax.vmap(self.head, in_axes=1, out_axes=1)(features)
        couplings = self.coupled * jax.nn.sigmoid(ties[edges].sum(axis=1) - 1)
        return jp.ising(edges, couplings, fields).energies


# At a singular point the gradient is NaN, and that update is skipped.
optimizer = optax.apply_if_finite(optax.adam(optax.cosine_decay_schedule(0.02, UPDATES)), 5)


@eqx.filter_jit
def update(crf, state, inputs, labels):
    def loss(crf):
        losses = jax.vmap(lambda *example: crf.marginal_loss(*example, throw=False))
        # A patch whose solve fails has a loss of NaN, and sits this update out.
        return jnp.nanmean(losses(inputs, labels)) / SIDE**2

    change, state = optimizer.update(eqx.filter_grad(loss)(crf), state)
    return eqx.apply_updates(crf, change), state


@eqx.filter_jit
def denoise(crf, inputs):
    return jax.lax.map(lambda image: crf(image).marginals.argmax(axis=1), inputs)


guesses, errors = {}, {}
for name, coupled in {"network alone": False, "with couplings": True}.items():
    crf = jp.nn.CRF(Energies(coupled), graph)
    state = optimizer.init(eqx.filter(crf, eqx.is_inexact_array))
    for batch in np.random.default_rng(1).integers(len(train_labels), size=(UPDATES, BATCH)):
        crf, state = update(crf, state, train_inputs[batch], train_labels[batch])
    guesses[name] = np.asarray(denoise(crf, test_inputs))
    errors[name] = np.mean(guesses[name] != test_labels)
    print(f"{name}: {errors[name]:.2%} of held-out pixels wrong")
assert errors["with couplings"] <= 0.8 * errors["network alone"]

# %%
panels = {"original": test_labels, "noisy": test_inputs}
panels |= {f"{name}: {errors[name]:.1%} wrong": guess for name, guess in guesses.items()}
figure, axes = plt.subplots(1, 4, figsize=(11, 3.9), layout="constrained")
for ax, (title, tiles) in zip(axes, panels.items(), strict=True):
    ax.imshow(tiles.reshape(2, 26, 20, SIDE, SIDE)[0].swapaxes(1, 2).reshape(416, 320), cmap="gray")
    ax.set_title(title, fontsize=10)
    ax.axis("off")
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/crf_denoising.png", dpi=130)
