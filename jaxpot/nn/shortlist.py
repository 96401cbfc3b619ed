"""The loss of a linear layer from a shortlist of classes: each row's label and its support.

A class that has probability 0 among some of the scores has probability 0 among all. So the maxima
of groups of scores give a threshold, and the loss and its derivatives are those of the classes
above it. A row with too many of those goes by all its scores.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend.selection import group_maxima, indices_above, take
from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import require_all
from jaxpot.nn.output_layer import Inputs, Labels, Losses, OutputLayer, map_blocks
from jaxpot.simplex.targets import smoothing_range
from jaxpot.simplex.tsallis import AbstractTsallis

# The label, and then other classes. An empty place holds -1.
Classes = Int[Array, "rows length"]
# Gathering and scattering one class's weights costs as much as multiplying those of many.
_CLASSES_PER_PLACE = 128
_SHORTEST, _LONGEST = 16, 128
# The entries of the weights that are gathered at once, which should stay in the cache.
_GATHERED = 2**18


class _Search(NamedTuple):
    losses: Losses
    classes: Classes
    # The rows whose shortlist holds every class that has a gradient.
    complete: Bool[Array, " rows"]


def shortlist_length(layer: OutputLayer, rows: int) -> int:
    """How many classes to list beside the label, or 0 if a shortlist would not pay."""
    potential, (classes, width) = layer.potential, layer.weights.shape
    if not isinstance(potential, AbstractTsallis):
        return 0
    is_dense = isinstance(potential.alpha, float) and potential.alpha <= 1
    if is_dense or not all(isinstance(size, int) and size > 0 for size in (rows, classes, width)):
        return 0
    length = min(classes // _CLASSES_PER_PLACE, _LONGEST)
    return length if length >= _SHORTEST else 0


def shortlisted_losses(layer: OutputLayer, inputs: Inputs, labels: Labels) -> Losses:
    return _search(layer, inputs, labels).losses


@eqx.filter_custom_jvp
def _search(layer: OutputLayer, inputs: Inputs, labels: Labels) -> _Search:
    """Make every score once, for the shortlists and the losses."""
    length, mean = shortlist_length(layer, len(inputs)), _MeanClass.of(layer)

    def of_block(inputs: Inputs, labels: Labels) -> _Search:
        scores = layer.scores(inputs)
        classes, fits = _shortlist(layer, scores, labels, length)
        losses = _listed_loss(layer, mean, inputs, take(scores, classes), classes, labels)
        # A NaN anywhere in the layer shows in its mean. It and a bad label need the full checks.
        ordinary = jnp.isfinite(losses + mean.score(inputs)) & (labels < scores.shape[1])
        complete = (labels < 0) | (ordinary & fits)
        losses = cond_on_any(
            ~complete,
            lambda: jnp.where(complete, losses, layer.loss(scores, labels)),
            lambda: losses,
        )
        return _Search(losses, classes, complete)

    return map_blocks(of_block, layer.block_size(inputs), inputs, labels)


@_search.def_jvp
def _search_jvp(primals: tuple, tangents: tuple) -> tuple[_Search, _Search]:
    """The derivative is that of a function which multiplies only what the search left open."""
    found, labels = _search(*primals), primals[2]

    @eqx.filter_checkpoint
    def losses(layer: OutputLayer, inputs: Inputs) -> Losses:
        listed = _by_shortlist(layer, inputs, jnp.where(found.complete, labels, -1), found.classes)
        return listed + _by_every_class(layer, inputs, jnp.where(found.complete, -1, labels))

    d_losses = eqx.filter_jvp(losses, primals[:2], tangents[:2])[1]
    return found, _Search(d_losses, *jax.jvp(lambda: found[1:], (), ())[1])


def _shortlist(
    layer: OutputLayer, scores: Float[Array, "rows classes"], labels: Labels, length: int
) -> tuple[Classes, Bool[Array, " rows"]]:
    """The shortlists, and the rows in which they hold the whole support."""
    maxima = group_maxima(scores, length)
    p = layer.potential.probabilities(maxima)
    threshold = jnp.where(p == 0, maxima, -jnp.inf).max(1, keepdims=True)
    others, fits = indices_above(scores, maxima, threshold, length)
    others = jnp.where(others == labels[:, None], -1, others)
    return jnp.concatenate([labels[:, None], others], 1), fits


def _by_shortlist(layer: OutputLayer, inputs: Inputs, labels: Labels, classes: Classes) -> Losses:
    def listed_scores(inputs: Inputs, classes: Classes) -> Array:
        listed = layer.weights.at[classes].get(mode="clip")
        return (inputs.astype(listed.dtype)[:, None] * listed).sum(-1)

    def losses() -> Losses:
        counted = jnp.where(labels[:, None] < 0, 0, inputs)
        size = max(_GATHERED // (classes.shape[1] * inputs.shape[1]), 1)
        scores = map_blocks(listed_scores, size, counted, classes)
        if layer.bias is not None:
            scores += layer.bias.at[classes].get(mode="clip")
        return _listed_loss(layer, _MeanClass.of(layer), counted, scores, classes, labels)

    return _unless_ignored(layer, labels, losses)


def _by_every_class(layer: OutputLayer, inputs: Inputs, labels: Labels) -> Losses:
    """As `layer.losses`, but it moves the ignored rows to the last blocks, and skips those."""

    def of_block(inputs: Inputs, labels: Labels) -> Losses:
        # Without this checkpoint, the branch would store several arrays for its derivative.
        losses = jax.checkpoint(lambda: layer.loss(layer.scores(inputs), labels))
        return _unless_ignored(layer, labels, losses)

    def losses() -> Losses:
        order = jnp.argsort(labels < 0)
        # Smaller blocks make room for the shortlists' own gradient of the weights.
        size = max(layer.block_size(inputs) // 2, 1)
        moved = map_blocks(of_block, size, inputs[order], labels[order])
        return moved[jnp.argsort(order)]

    return _unless_ignored(layer, labels, losses)


def _unless_ignored(layer: OutputLayer, labels: Labels, losses: Callable[[], Losses]) -> Losses:
    return cond_on_any(labels >= 0, losses, lambda: jnp.zeros(labels.shape, layer.weights.dtype))


class _MeanClass(NamedTuple):
    """The mean of the classes that are not masked. Its score is the mean of their scores."""

    weights: Float[Array, " width"]
    bias: Float[Array, ""]
    classes: Float[Array, ""]

    @classmethod
    def of(cls, layer: OutputLayer) -> "_MeanClass":
        weights = layer.weights
        bias = jnp.zeros(len(weights), weights.dtype) if layer.bias is None else layer.bias
        unmasked = ~(bias <= jnp.finfo(bias.dtype).min)
        count = jnp.maximum(unmasked.sum(dtype=bias.dtype), 1)
        share = unmasked.astype(bias.dtype) / count
        return cls(share @ weights, share @ jnp.where(unmasked, bias, 0), count)

    def score(self, inputs: Inputs) -> Float[Array, " rows"]:
        return inputs.astype(self.weights.dtype) @ self.weights + self.bias


def _listed_loss(
    layer: OutputLayer,
    mean: _MeanClass,
    inputs: Inputs,
    scores: Array,
    classes: Classes,
    labels: Labels,
) -> Losses:
    """The loss from the scores of a shortlist."""
    scores = jnp.where(classes < 0, -jnp.inf, scores)
    losses, share = layer.potential.loss(scores, jnp.minimum(labels, 0)), layer.smoothing
    if share is None:
        return losses
    # Smoothing changes only F(q) - <y, q>, which needs no score but the label's and the mean.
    f, other = layer.potential.primal, share / mean.classes
    change = f(1 - share + other) + (mean.classes - 1) * f(other) - f(jnp.ones_like(share))
    label_scores = jnp.where(labels < 0, 0, scores[:, 0])
    change = change.reshape(()) + share * (label_scores - mean.score(inputs))
    return require_all(losses + jnp.where(labels < 0, 0, change), smoothing_range(share))
