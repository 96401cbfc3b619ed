"""`loss` and `nn.linear_loss` against optax and entmax, and the other methods against `jax.nn`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxpot as jp
from benchmarks import harness, meters
from benchmarks.harness import Race, close_to

SHAPES = [(16384, 64), (1024, 1024), (64, 50257)]
# Rows, width and classes.
LAYERS = [(2048, 128, 32768), (4096, 256, 50257)]
# The range of the rows' standard deviations of scores. The wider, the fewer classes are positive.
KINDS = {"peaked": (1.5, 4), "mixed": (0.3, 4), "flat": (0.1, 0.3)}
KEY = jax.random.key(0)

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def potential_of(alpha):
    return jp.LearnedTsallis(1.4) if alpha == "learned" else jp.Tsallis(alpha)


def agree_at_one(alpha, tolerance=1e-4):
    """Softmax is only a yardstick for the other potentials."""
    return close_to(tolerance) if alpha == 1 else lambda *_: None


def both_passes(function, arguments, *fixed):
    """A call that returns the result, and the gradient of a weighted sum of it."""
    shape = jax.eval_shape(function, *arguments, *fixed)
    cotangent = jax.random.uniform(KEY, shape.shape, shape.dtype)

    @jax.jit
    def run(arguments, fixed, cotangent):
        result, pullback = jax.vjp(lambda *x: function(*x, *fixed), *arguments)
        return result, pullback(cotangent)

    return lambda: run(arguments, fixed, cotangent)


def scores_and_labels(shape, dtype="float32"):
    rng = np.random.default_rng(0)
    labels = jnp.int32(rng.integers(shape[1], size=shape[0]))
    return jnp.asarray(rng.normal(size=shape), dtype), labels


def linear_loss(alpha, size, kind):
    (rows, width, classes), rng = size, np.random.default_rng(0)
    x = jnp.float32(rng.normal(size=(rows, width)) * rng.uniform(*KINDS[kind], (rows, 1)))
    w = jnp.float32(rng.normal(size=(classes, width)) / width**0.5)
    labels = jnp.int32(rng.integers(classes, size=rows))
    ours = both_passes(functools.partial(jp.nn.linear_loss, jp.Tsallis(alpha)), (x, w), labels)
    theirs = both_passes(lambda x, w, labels: cross_entropy(x @ w.T, labels), (x, w), labels)
    peers = {"cross-entropy": theirs}
    return Race(ours, peers, agree_at_one(alpha, 1e-3), 1, memory_target=4, repeats=3)


def loss(alpha, shape, smoothing=0.0):
    y, labels = scores_and_labels(shape)

    def smoothed(y, labels):
        q = optax.smooth_labels(jax.nn.one_hot(labels, shape[1]), smoothing)
        return optax.softmax_cross_entropy(y, q)

    def ours(y, potential, labels):
        return potential.loss(y, labels, label_smoothing=smoothing)

    potential = potential_of(alpha)
    peers = {"cross-entropy": both_passes(smoothed if smoothing else cross_entropy, (y,), labels)}
    target = {1: 1 / 1.2, 1.5: 1 / 2.2, 2: 1 / 2.2}.get(alpha)

    def agree(ours, theirs):
        # Smoothed losses differ by the entropy of the target, so only their gradients agree.
        first = 1 if smoothing else 0
        agree_at_one(alpha)(ours[first:], theirs[first:])

    return Race(both_passes(ours, (y, potential), labels), peers, agree, target, repeats=5)


def loss_against_entmax(alpha, shape):
    if not meters.installed("entmax"):
        return harness.Missing("entmax")
    import entmax
    import torch

    y, labels = scores_and_labels(shape)
    potential, function = jp.Tsallis(alpha), {1.5: entmax.entmax15_loss, 2: entmax.sparsemax_loss}
    support = int((potential.probabilities(y) > 0).sum(-1).max())
    scores, targets = harness.to_torch(y, True), harness.to_torch(labels).long()
    cotangent = harness.to_torch(jax.random.uniform(KEY, labels.shape))

    def theirs(k):
        losses = function[alpha](scores, targets, k)
        return losses.detach(), torch.autograd.grad(losses, scores, cotangent)

    # It sorts the k largest scores, and doubles k for the rows that need more.
    sizes = [support // 2 + 1, support + 1, *[None] * (shape[1] <= 256)]
    peers = {"entmax": min((functools.partial(theirs, k) for k in sizes), key=meters.steady)}
    return Race(both_passes(potential.loss, (y,), labels), peers, close_to(1e-4), 3, repeats=5)


def sample(alpha, shape, dtype):
    y = scores_and_labels(shape, dtype)[0]

    def agree(*draws):
        # Two draws from a row have the same mean score, within the error of sampling.
        ours, theirs = (np.float32(y)[np.arange(len(y)), drawn] for drawn in draws)
        assert alpha != 1 or abs(np.mean(ours - theirs)) < 6 / len(y) ** 0.5

    def categorical(key, y):
        # Gumbel numbers in bfloat16 would give another distribution.
        return jax.random.categorical(key, y.astype(jnp.float32))

    ours, theirs = (
        functools.partial(jax.jit(draw), KEY, y)
        for draw in (potential_of(alpha).sample, categorical)
    )
    return Race(ours, {"categorical": theirs}, agree, 1, repeats=5)


def _entropy_terms(p):
    return (jax.scipy.special.xlogy(p, p) - p).sum(-1)


def _soft_loss(y, q):
    return optax.softmax_cross_entropy(y, q) + jax.scipy.special.xlogy(q, q).sum(-1)


# Each method's arguments among the scores y, the labels and the distributions p and q, and what
# one would write in its place for softmax. The gradient is in the first, and in a learned alpha.
METHODS = {
    "loss": ("y labels", cross_entropy),
    "loss of distributions": ("y q", _soft_loss),
    "log_probabilities": ("y", jax.nn.log_softmax),
    "normalizer": ("y", lambda y: -jax.nn.logsumexp(y, -1)),
    "dual": ("y", lambda y: jax.nn.logsumexp(y, -1) + 1),
    "regularizer": ("p", _entropy_terms),
    "divergence": ("p q", lambda p, q: _entropy_terms(p) + (q - p * jnp.log(q)).sum(-1)),
}


def method(name, alpha, shape, dtype):
    (y, labels), (names, plain) = scores_and_labels(shape, dtype), METHODS[name]
    arrays = {"y": y, "labels": labels, "p": jax.nn.softmax(y), "q": jax.nn.softmax(y[::-1])}
    first, *rest = (arrays[name] for name in names.split())

    def in_float32(first, *rest):
        # Sums in bfloat16 would not agree.
        rest = (x.astype(jnp.float32) if x.dtype == first.dtype else x for x in rest)
        return plain(first.astype(jnp.float32), *rest).astype(first.dtype)

    def call(first, potential, *rest):
        return getattr(potential, name.split()[0])(first, *rest)

    ours = both_passes(call, (first, potential_of(alpha)), *rest)
    same = agree_at_one(alpha, 1e-3 if dtype == "float32" else 5e-2)

    def agree(*answers):
        same(*jax.tree.map(np.float32, answers))

    return Race(ours, {"softmax": both_passes(in_float32, (first,), *rest)}, agree, repeats=3)


def cases(quick):
    def times(shape):
        return "×".join(map(str, shape))

    shapes, sparse = ([(8, 16)], [1.5]) if quick else (SHAPES, [1.5, 2.0])
    alphas = sparse if quick else [1.0, *sparse]
    layers = [(1.5, (8, 4, 16), "peaked")]
    if not quick:
        layers = [(alpha, LAYERS[0], "peaked") for alpha in alphas]
        layers += [(1.5, LAYERS[0], "mixed"), (1.5, LAYERS[0], "flat"), (1.5, LAYERS[1], "peaked")]
    for alpha, size, kind in layers:
        name = f"linear_loss, α = {alpha}, {times(size)}, {kind}"
        yield name, functools.partial(linear_loss, alpha, size, kind)
    for alpha, shape in itertools.product(alphas + ["learned"] * (not quick), shapes):
        yield f"loss, α = {alpha}, {times(shape)}", functools.partial(loss, alpha, shape)
    if quick:
        return
    for alpha in 1.0, 1.5:
        name = f"smoothed loss, α = {alpha}, {times(SHAPES[2])}"
        yield name, functools.partial(loss, alpha, SHAPES[2], 0.1)
    for alpha, shape in itertools.product(sparse, shapes):
        name = f"loss, α = {alpha}, {times(shape)}, against entmax"
        yield name, functools.partial(loss_against_entmax, alpha, shape)
    settings = [(1.5, SHAPES[0], "float32"), (1.5, SHAPES[2], "float32")]
    settings += [(1.5, SHAPES[1], "bfloat16"), (1.0, SHAPES[2], "float32")]
    settings += [("learned", SHAPES[1], "float32")]
    for name, (alpha, shape, dtype) in itertools.product(["sample", *METHODS], settings):
        if name != "loss" or dtype != "float32":
            race = sample if name == "sample" else functools.partial(method, name)
            work = f"{name}, α = {alpha}, {times(shape)}" + f", {dtype}" * (dtype != "float32")
            yield work, functools.partial(race, alpha, shape, dtype)
