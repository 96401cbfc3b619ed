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

import matplotlib.pyplot as plt
import numpy as np
from skimage.data import stereo_motorcycle
from skimage.measure import block_reduce

import jaxpot as jp

LABELS = 21
*photos, disparity = (image[:498] for image in stereo_motorcycle())
left, right = (block_reduce(photo / 255, (3, 3, 1), np.mean) for photo in photos)
truth = block_reduce(disparity, 3, np.mean) / 3  # It is not finite where it is unknown.
shifted = np.stack([np.roll(right, shift, axis=1) for shift in range(LABELS)], axis=2)
mismatch = np.minimum(np.abs(left[:, :, None] - shifted).mean(axis=3), 0.1)


def grid(shape):
    """A factor on each pair of neighbours, and one on each pixel."""
    return [jp.lattice(shape), np.arange(shape[0] * shape[1])[:, None]]


def error(labels, truth):
    """The share of the known pixels that are off by more than one label."""
    return np.mean(np.abs(labels.reshape(truth.shape) - truth)[np.isfinite(truth)] > 1)


# %% [markdown]
# ## A model without tables
#
# A pixel's energy is the mismatch of its colours. Neighbours pay for the distance between their
# labels, up to a limit, since depth may jump at the edge of an object. As tables, those pairs would
# take 144 MB. `jp.factors.TruncatedLinear` takes two numbers.

# %%
graph = jp.RegionGraph(grid(truth.shape), LABELS)
energies = [jp.factors.TruncatedLinear(1.0, limit=3), 40 * mismatch.reshape(-1, LABELS)]
maps = {
    "each pixel alone": mismatch.argmin(axis=2),
    "with neighbours": jp.diffuse(graph, energies, steps=30).marginals.argmax(axis=1),
}
errors = {name: error(np.asarray(labels), truth) for name, labels in maps.items()}
for name, share in errors.items():
    print(f"{name}: {share:.1%} of the pixels are off by more than one label")
assert errors["with neighbours"] < errors["each pixel alone"] / 2

# %%
figure, axes = plt.subplots(2, 2, figsize=(9, 6.4), layout="constrained")
axes[0, 0].imshow(left)
for ax, labels in zip(axes.flat[1:], [truth, *maps.values()], strict=True):
    ax.imshow(labels.reshape(truth.shape), vmin=0, vmax=LABELS - 1)
for ax, title in zip(axes.flat, ["left photograph", "true disparity", *maps], strict=True):
    ax.set(title=title, xticks=[], yticks=[])
Path("figures").mkdir(exist_ok=True)
figure.savefig("figures/stereo_depth.png", dpi=130)

# %% [markdown]
# Yes. Alone, a pixel on a plain surface matches at many shifts, and its label is noise. Its
# neighbours carry the depth inwards from the edges and the textures. Most of the errors that are
# left are where the right camera cannot see the point at all.
