"""Causal `nn.attention`, forward and backward, against the XLA path of JAX's own."""

import functools

import jax
import jax.numpy as jnp

import jaxpot as jp
from benchmarks import harness


def race(alpha, shape):
    learned = jp.LearnedTsallis(jnp.full((shape[2], 1, 1), 1.4))
    potential = learned if alpha == "learned" else jp.Tsallis(alpha)
    inputs = potential, *jax.random.normal(jax.random.key(0), (3, *shape))

    def step(attend):
        gradient = jax.jit(jax.grad(lambda x: (attend(*x) ** 2).sum()))
        return lambda: gradient(inputs)

    ours = step(lambda p, *x: jp.nn.attention(*x, potential=p, is_causal=True))
    theirs = step(
        lambda _, *x: jax.nn.dot_product_attention(*x, is_causal=True, implementation="xla")
    )
    agree = harness.close_to(1e-3) if alpha == 1 else lambda *_: None
    return harness.Race(ours, {"jax.nn": theirs}, agree, 1 / 1.5, memory_target=1 / 1.5, repeats=3)


def cases(quick):
    for shape in [(1, 8, 2, 4)] if quick else [(8, 128, 8, 64), (1, 1024, 8, 64)]:
        for alpha in [1.5] if quick else [1.0, 1.5, 2.0, "learned"]:
            name = f"α = {alpha}, batch {shape[0]}, {shape[1]} tokens, {shape[2]} heads"
            yield name, functools.partial(race, alpha, shape)
