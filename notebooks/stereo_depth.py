# %% [markdown]
# # Depth from two photographs
#
# **Do couplings between neighbours give a better depth map?**
#
# The nearer a point is, the further it shifts between the left and the right photograph. That
# shift, its *disparity*, is each pixel's label. The pair and its true disparities are from the
# Middlebury 2014 stereo data of Scharstein and others, as scikit-image ships them. They are
# averaged down to a third of their size here, which leaves 21 labels.

# %%
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy.ndimage import distance_transform_edt
from skimage.data import stereo_motorcycle
from skimage.measure import block_reduce

import jaxpot as jp

LABELS = 21
*photos, disparity = (image[:498] for image in stereo_motorcycle())
left, right = (block_reduce(np.float32(photo) / 255, (3, 3, 1), np.mean) for photo in photos)
truth = np.round(block_reduce(disparity, 3, np.mean) / 3)  # It is not finite where it is unknown.
shifted = np.stack([np.roll(right, shift, axis=1) for shift in range(LABELS)], axis=2)
mismatch = np.minimum(np.abs(left[:, :, None] - shifted).mean(axis=3), 0.1)


def grid(shape):
    """A factor on each pair of neighbours, and one on each pixel."""
    return jp.RegionGraph([jp.lattice(shape), np.arange(shape[0] * shape[1])[:, None]], LABELS)


def error(marginals, truth):
    """The share of the known pixels whose likeliest label is off by more than one."""
    labels = np.argmax(marginals, axis=-1).reshape(truth.shape)
    return np.mean(np.abs(labels - truth)[np.isfinite(truth)] > 1)


# %% [markdown]
# ## A model without tables
#
# A pixel's energy is the mismatch of its colours. Neighbours pay for the distance between their
# labels, up to a limit, since depth may jump at the edge of an object. As tables, those pairs would
# take 144 MB. `jp.factors.TruncatedLinear` takes one number for each.


# %%
class Energies(eqx.Module):
    """A pair's weight falls with its contrast, since an edge in depth is often one in colour."""

    log_sharpness: jax.Array
    log_weight: jax.Array
    fall_off: jax.Array

    def __call__(self, images):
        colours, mismatch = images
        ends = colours.reshape(-1, 3)[jp.lattice(colours.shape[:2])]
        contrast = 10 * jnp.abs(ends[:, 0] - ends[:, 1]).mean(axis=1)
        weights = jnp.exp(self.log_weight - self.fall_off * contrast)
        unary = jnp.exp(self.log_sharpness) * mismatch.reshape(-1, LABELS)
        return [jp.factors.TruncatedLinear(weights, limit=3), unary]


untrained = Energies(jnp.float32(3), jnp.float32(-1), jnp.float32(0))

# %% [markdown]
# ## Training the couplings
#
# `jp.nn.CRF` fits the three numbers to the true labels of a 48×48 crop. Each unknown label is taken
# from the nearest known one. On a grid, the layer uses convex counting numbers, so its loss is an
# upper bound that the optimiser cannot cheat.

# %%
crop = np.s_[20:68, 70:118]
nearest = distance_transform_edt(~np.isfinite(truth[crop]), return_indices=True)[1]
labels = truth[crop][*nearest].astype(int).ravel()
crf, optimizer = jp.nn.CRF(untrained, grid((48, 48))), optax.adam(0.1)


@eqx.filter_jit
def update(crf, state):
    slopes = eqx.filter_grad(lambda crf: crf.loss((left[crop], mismatch[crop]), labels))(crf)
    change, state = optimizer.update(slopes, state)
    return eqx.apply_updates(crf, change), state


state = optimizer.init(eqx.filter(crf, eqx.is_inexact_array))
for _ in range(15):
    crf, state = update(crf, state)

# %% [markdown]
# ## The whole picture
#
# The same network serves any size. Thirty sweeps are enough for a picture.

# %%
whole = eqx.filter_jit(lambda crf: crf((left, mismatch)).marginals)
graph = jp.nn.CRF(untrained, grid(truth.shape)).graph
maps = {
    "each pixel alone": -mismatch,
    "untrained couplings": whole(jp.nn.CRF(untrained, graph, steps=30)),
    "trained couplings": whole(jp.nn.CRF(crf.network, graph, steps=30)),
}
errors = [error(marginals, truth) for marginals in maps.values()]
for name, share in zip(maps, errors, strict=True):
    print(f"{name}: {share:.1%} of the pixels are off by more than one label")
assert errors[2] < errors[1] < errors[0] and errors[2] < errors[0] / 2

# %%
figure, axes = plt.subplots(2, 2, figsize=(9, 6.4), layout="constrained")
pictures = {"true disparity": truth} | {name: x.argmax(axis=-1) for name, x in maps.items()}
for ax, (title, picture) in zip(axes.flat, pictures.items(), strict=True):
    ax.imshow(picture.reshape(truth.shape), vmin=0, vmax=LABELS - 1)
    ax.set(title=title, xticks=[], yticks=[])
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/stereo_depth.png", dpi=130)

# %% [markdown]
# Yes. Alone, a pixel on a plain surface matches at many shifts, and its label is noise. Its
# neighbours carry the depth inwards from the edges and the textures. Training on one small crop
# makes the couplings stronger, and that helps over the whole picture.
