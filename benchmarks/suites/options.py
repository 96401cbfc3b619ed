"""The options, `Hybrid` and a user's potential, against optax's cross-entropy as the limit."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxpot as jp
from benchmarks.harness import Race
from benchmarks.suites.potentials import SHAPES, inputs, on_gpu


class Softplus(jp.Potential):
    def psi(self, u):
        return jax.nn.softplus(u)


OPTIONS = {
    "prior": lambda n: {"prior": np.linspace(0.5, 2, n, dtype=np.float32)},
    "floor": lambda n: {"floor": 0.1 / n},
    "total = 4, cap = 1": lambda n: {"total": 4, "cap": 1},
    "axis = 0": lambda n: {"axis": 0},
}


def race(potential, method, shape, options, times):
    """Both passes of `method`, which may take that many `times` as long as the cross-entropy's."""
    y, cotangent = inputs(shape, "normal", True)
    labels = jnp.arange(shape[0]) % shape[1]
    axis = options.get("axis", -1)

    @jax.jit
    def probabilities(y, cotangent):
        p, pullback = jax.vjp(functools.partial(potential.probabilities, **options), y)
        return p, *pullback(cotangent)

    def mean_loss(loss):
        run = jax.jit(jax.value_and_grad(lambda y, labels: loss(y, labels).mean()))
        return functools.partial(run, y, labels)

    def adds_up(ours, _):
        # The peer solves another problem, and the tests hold these answers to an oracle.
        np.testing.assert_allclose(ours[1].sum(axis), 0, atol=1e-4)
        if method == "probabilities":
            np.testing.assert_allclose(ours[0].sum(axis, float), options.get("total", 1), 1e-5)

    if method == "loss":
        ours = mean_loss(functools.partial(potential.loss, **options))
    else:
        ours = functools.partial(
            probabilities, *(jnp.moveaxis(x, -1, axis) for x in (y, cotangent))
        )
    peer = {"optax": mean_loss(optax.softmax_cross_entropy_with_integer_labels)}
    return Race(ours, peer, adds_up, None if on_gpu() else 1 / times, repeats=3)


def cases(quick):
    def case(name, potential, method, shape, options, times):
        work = f"{name}, `{method}`, {shape[0]}×{shape[1]} (limit)"
        return work, functools.partial(race, potential, method, shape, options, times)

    if quick:
        yield case("α = 1.5, axis = 0", jp.Tsallis(1.5), "probabilities", (8, 16), {"axis": 0}, 6)
        return
    hybrid = jp.Hybrid([jp.Tsallis(0.5), jp.LogBarrier()], [1, 0.25])
    for shape in SHAPES:
        yield case("`Hybrid`", hybrid, "probabilities", shape, {}, 60)
        yield case("`Hybrid`", hybrid, "loss", shape, {}, 60)
        yield case("only `psi`", Softplus(), "loss", shape, {}, 60)
    grid = [*itertools.product([1.5], SHAPES), *itertools.product([1.0, 2.0], SHAPES[1:2])]
    for (name, options), (alpha, shape) in itertools.product(OPTIONS.items(), grid):
        name = f"α = {alpha}, {name}"
        yield case(name, jp.Tsallis(alpha), "probabilities", shape, options(shape[1]), 6)
