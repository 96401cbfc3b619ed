"""`nn.attention` against the XLA path of JAX's own: in training, and in decoding one token."""

import functools

import jax
import jax.numpy as jnp

import jaxpot as jp
from benchmarks import harness

softmax_attention = functools.partial(jax.nn.dot_product_attention, implementation="xla")


def race(program, alpha, query, key, value, options, target=1 / 1.5, memory_target=1 / 1.5):
    learned = jp.LearnedTsallis(jnp.full((query.shape[2], 1, 1), 1.4))
    inputs = learned if alpha == "learned" else jp.Tsallis(alpha), query, key, value
    ours = program(lambda p, *x: jp.nn.attention(*x, potential=p, **options))
    theirs = program(lambda _, *x: softmax_attention(*x, **options))
    agree = harness.close_to(1e-3) if alpha == 1 else lambda *_: None
    peers = {"jax.nn": lambda: theirs(*inputs)}
    return harness.Race(
        lambda: ours(*inputs), peers, agree, target, memory_target=memory_target, repeats=5
    )


def training(alpha, shape, dtype=jnp.float32, window=None, **targets):
    def both_passes(attend):
        return jax.jit(jax.grad(lambda *x: (attend(*x) ** 2).sum(), range(4)))

    inputs = jax.random.normal(jax.random.key(0), (3, *shape), dtype)
    options = {"is_causal": True, "local_window_size": window}
    return race(both_passes, alpha, *inputs, options, **targets)


def decoding(alpha, keys):
    query = jax.random.normal(jax.random.key(0), (4, 1, 32, 64))
    cache = jax.random.normal(jax.random.key(1), (2, 4, keys, 8, 64))
    options = {"key_value_seq_lengths": jnp.full(4, keys - 3)}
    return race(jax.jit, alpha, query, *cache, options)


def cases(quick):
    def case(alpha, batch, tokens, detail="", **options):
        shape = (batch, tokens, *((2, 4) if quick else (8, 64)))
        if alpha == 1.5 and tokens >= 1024 and not detail:
            options |= {"target": 1.5, "memory_target": 8 if tokens >= 3000 else 1}
        name = f"α = {alpha}, batch {batch}, {tokens} tokens, {shape[2]} heads{detail}"
        return name, functools.partial(training, alpha, shape, **options)

    if quick:
        yield case(1.5, 1, 8)
        return
    for batch, tokens in (8, 128), (1, 1024):
        for alpha in 1.0, 1.5, 2.0, "learned":
            yield case(alpha, batch, tokens)
    for tokens in 2048, 3000, 4096:
        yield case(1.5, 1, tokens)
    yield case(1.5, 1, 2048, ", bfloat16", dtype=jnp.bfloat16)
    yield case(1.5, 1, 2048, ", window of 128", window=(127, 0))
    for alpha in 1.0, 1.5:
        name = f"α = {alpha}, decoding, batch 4, 4096 keys, 32 heads in 8 groups"
        yield name, functools.partial(decoding, alpha, 4096)
