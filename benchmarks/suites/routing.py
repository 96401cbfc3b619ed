"""`top_k`, forward and backward, against `lax.top_k` followed by softmax."""

import functools

import jax

import jaxpot as jp
from benchmarks import harness

# Tokens, experts, and how many of those a token goes to.
SIZES = [(16, 64, 4), (16384, 8, 2), (8192, 64, 2), (4096, 128, 4), (4096, 256, 8)]


def softmax_of_largest(y, k):
    largest, indices = jax.lax.top_k(y, k)
    return jax.nn.softmax(largest), indices


def race(alpha, tokens, experts, k):
    y = jax.random.normal(jax.random.key(0), (tokens, experts))

    def step(route):
        @jax.jit
        def both_passes(y):
            weights, pullback, indices = jax.vjp(lambda y: route(y, k), y, has_aux=True)
            return weights, indices, *pullback(weights)

        return lambda: both_passes(y)

    agree = harness.close_to(1e-5) if alpha == 1 else lambda *_: None
    peers = {"lax.top_k and softmax": step(softmax_of_largest)}
    return harness.Race(step(jp.Tsallis(alpha).top_k), peers, agree, repeats=3)


def cases(quick):
    for tokens, experts, k in [(4, 8, 2)] if quick else SIZES:
        for alpha in [1.0] if quick else [1.0, 1.5]:
            name = f"α = {alpha}, {tokens} tokens, {k} of {experts} experts"
            yield name, functools.partial(race, alpha, tokens, experts, k)
