# %% [markdown]
# # Denoising with a CRF
#
# **Do couplings between pixels help a network to denoise images?**
#
# A small network reads a noisy photograph and gives each pixel's field. In a conditional random
# field it also gives the couplings between neighbours. Both are trained on patches from the left
# halves of scikit-learn's two sample photographs, made black and white, and tested on the right.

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

SIDE, NOISE, BATCH, UPDATES = 16, 1.5, 8, 100
grey = np.stack(load_sample_images().images).mean(axis=-1)[:, :416]
photos = (grey > np.median(grey, axis=(1, 2), keepdims=True)).astype(np.int32)
noisy = np.float32(2 * photos - 1 + NOISE * np.random.default_rng(0).standard_normal(photos.shape))


def patches(images):
    return images.reshape(2, -1, SIDE, 20, SIDE).swapaxes(2, 3).reshape(-1, SIDE * SIDE)


train_labels, train_inputs = patches(photos[..., :320]), patches(noisy[..., :320])
test_labels, test_inputs = patches(photos[..., 320:]), patches(noisy[..., 320:])
edges = jp.lattice((SIDE, SIDE))
graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2])

# %% [markdown]
# ## The network
#
# It sees a 3×3 window around each pixel, so it can already smooth without couplings.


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


# %% [markdown]
# ## Training
#
# `jp.nn.CRF` is an equinox layer. Its `loss` is minus the log-likelihood of a whole patch, whose
# gradient comes from the marginals at the equilibrium, with no pass back through the sweeps.

# %%
optimizer = optax.adam(optax.cosine_decay_schedule(0.03, UPDATES))


@eqx.filter_jit
def update(crf, state, inputs, labels):
    def loss(crf):
        losses = jax.vmap(lambda *example: crf.loss(*example, hidden=False, throw=False))
        # A patch whose solve fails has a loss of NaN, and sits this update out.
        return jnp.nanmean(losses(inputs, labels)) / SIDE**2

    change, state = optimizer.update(eqx.filter_grad(loss)(crf), state)
    return eqx.apply_updates(crf, change), state


models = {}
for name, coupled in {"network alone": False, "with couplings": True}.items():
    crf = jp.nn.CRF(Energies(coupled), graph)
    state = optimizer.init(eqx.filter(crf, eqx.is_inexact_array))
    for batch in np.random.default_rng(1).integers(len(train_labels), size=(UPDATES, BATCH)):
        crf, state = update(crf, state, train_inputs[batch], train_labels[batch])
    models[name] = crf

# %% [markdown]
# ## The held-out halves
#
# Calling the layer gives a `Solution`. Each pixel takes the more probable state of its marginal.


# %%
@eqx.filter_jit
def denoise(crf, inputs):
    return jax.lax.map(lambda image: crf(image).marginals, inputs)


marginals, errors = {}, {}
for name, crf in models.items():
    marginals[name] = np.asarray(denoise(crf, test_inputs))
    errors[name] = np.mean(marginals[name].argmax(axis=-1) != test_labels)
    print(f"{name}: {errors[name]:.2%} of held-out pixels wrong")
assert errors["with couplings"] <= 0.8 * errors["network alone"]


# %%
def first_photo(tiles):
    """The patches put back together, as (row, column, channel)."""
    return tiles.reshape(2, 26, 20, SIDE, SIDE, -1)[0].swapaxes(1, 2).reshape(416, 320, -1)


figure, axes = plt.subplots(1, 4, figsize=(10, 3.3), layout="constrained")
axes[0].imshow(first_photo(test_labels), cmap="gray")
axes[1].imshow(first_photo(test_inputs), cmap="gray")
for ax, name in zip(axes[2:], models, strict=True):
    laws = first_photo(marginals[name]).reshape(-1, 2)
    jp.plot.marginals(laws, (416, 320), ax, state=1, colorbar=ax is axes[-1], cmap="gray")
for ax, title in zip(axes, ["original", "noisy", *models], strict=True):
    ax.set(title=title, xlabel="", ylabel="", xticks=[], yticks=[])
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/crf_denoising.png", dpi=130)

# %% [markdown]
# Yes: the couplings remove more than half of the errors. The last two panels show the probability
# that a pixel is white. The network alone leaves speckles all over the sky. With couplings the
# evidence of a whole patch adds up. The finest detail is lost, and a faint grid shows the borders
# of the patches, where pixels have fewer neighbours.
