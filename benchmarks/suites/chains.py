"""`nn.Chain`: its loss with both passes, and its best path, against a plain scan and PyTorch."""

import functools
import statistics
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness, meters
from benchmarks.peers import chain_scan
from jaxpot.nn import Chain

# The batch, the positions and the labels.
SHAPES = [(32, 128, 9), (32, 128, 32), (32, 128, 128)]
OTHER_SHAPES = [(256, 40, 17), (16, 300, 73), (32, 1280, 9), (4, 200, 17)]


def inputs(batch, positions, labels):
    random = np.random.default_rng(0)
    # Multiples of 1/4096 add up exactly, so rounding cannot choose between two paths.
    scores, transitions = (
        np.round(random.standard_normal(shape, np.float32) * 4096) / 4096
        for shape in [(batch, positions, labels), (labels, labels)]
    )
    lengths = random.integers(positions // 2, positions + 1, batch)
    given = random.integers(labels, size=(batch, positions))
    return tuple(map(jnp.asarray, (scores, transitions, lengths, given)))


def loss(scores, transitions, lengths, labels):
    return Chain(scores, transitions, lengths).loss(labels)


def both_passes(function, arguments, transform=jax.jit):
    step = transform(jax.value_and_grad(lambda *x: function(*x).sum(), (0, 1)))
    return functools.partial(step, *arguments)


def pytorch_crf(scores, transitions, lengths, labels):
    if not meters.installed("torchcrf"):
        return None
    import torch
    import torchcrf

    mask = harness.to_torch(jnp.arange(scores.shape[1]) < lengths[:, None])
    scores, labels = harness.to_torch(scores, True), harness.to_torch(labels).long()
    layer = torchcrf.CRF(len(transitions), batch_first=True).to(scores.device)
    layer.transitions.data = harness.to_torch(transitions)
    layer.start_transitions.data.zero_()
    layer.end_transitions.data.zero_()

    def step():
        value = -layer(scores, labels, mask)
        return value, torch.autograd.grad(value, (scores, layer.transitions))

    return step


def against_scan(shape, transform=jax.jit, target=3):
    arguments = inputs(*shape)
    ours, theirs = both_passes(loss, arguments, transform), both_passes(chain_scan.loss, arguments)
    return harness.Race(ours, {"plain scan": theirs}, harness.close_to(2e-3), target)


def against_pytorch(shape):
    arguments = inputs(*shape)
    peers = {"torchcrf": pytorch_crf(*arguments)}
    # Its float32 sums are not shifted, so its gradients lose digits.
    return harness.Race(both_passes(loss, arguments), peers, harness.close_to(1e-2), 5)


def best_path(shape):
    arguments = inputs(*shape)[:3]
    ours, theirs = (
        functools.partial(jax.jit(function), *arguments)
        for function in (lambda *x: Chain(*x).most_probable(), chain_scan.best_path)
    )
    return harness.Race(ours, {"plain scan": theirs}, np.testing.assert_array_equal, 1)


@dataclass
class Compiling:
    shape: tuple

    def run(self):
        calls = [both_passes(function, inputs(*self.shape)) for function in (loss, chain_scan.loss)]
        rounds = [[meters.from_scratch(call)[1] for call in calls] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        row = {"seconds": ours, "peer": "plain scan", "peer_seconds": theirs}
        return row | {"ratio": theirs / ours, "at_least": {"ratio": 1 / 2}}


def cases(quick):
    def case(name, build, shape, *options):
        work = "{}, {} × {} positions, {} labels".format(name, *shape)
        return work, functools.partial(build, shape, *options)

    if quick:
        yield case("best path", best_path, (2, 3, 2))
        return
    for shape in SHAPES + OTHER_SHAPES:
        yield case("loss", against_scan, shape)
    yield case("loss with no `jit`", against_scan, SHAPES[1], lambda step: step, None)
    for shape in SHAPES:
        yield case("compiling the loss", Compiling, shape)
    for shape in SHAPES:
        yield case("loss beside PyTorch", against_pytorch, shape)
    for shape in SHAPES + OTHER_SHAPES[-1:]:
        yield case("best path", best_path, shape)
