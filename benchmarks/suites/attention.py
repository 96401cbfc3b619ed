"""Causal `nn.attention`, forward and backward, against the XLA path of JAX's own."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

import jaxpot as jp
from benchmarks import harness

HEADER = harness.HEADER.replace(" |\n", " | memory, ours / theirs |\n") + "---|"


@dataclass
class Case:
    alpha: float | str
    shape: tuple[int, int, int, int]

    def run(self):
        heads = self.shape[2]
        learned = jp.LearnedTsallis(jnp.full((heads, 1, 1), 1.4))
        potential = learned if self.alpha == "learned" else jp.Tsallis(self.alpha)
        inputs = potential, *jax.random.normal(jax.random.key(0), (3, *self.shape))

        def step(attend):
            return jax.jit(jax.grad(lambda x: (attend(*x) ** 2).sum()))

        ours = step(lambda p, *x: jp.nn.attention(*x, potential=p, is_causal=True))
        theirs = step(
            lambda _, *x: jax.nn.dot_product_attention(*x, is_causal=True, implementation="xla")
        )
        agree = harness.close_to(1e-3) if self.alpha == 1 else lambda *_: None
        peers = {"jax.nn": lambda: theirs(inputs)}
        cells = harness.Race(lambda: ours(inputs), peers, agree, 1 / 1.5, repeats=3).run()
        mine, other = (f.lower(inputs).compile().memory_analysis() for f in (ours, theirs))
        return f"{cells} | {mine.temp_size_in_bytes / other.temp_size_in_bytes:.2f}"


def cases(quick):
    for shape in [(1, 8, 2, 4)] if quick else [(8, 128, 8, 64), (1, 1024, 8, 64)]:
        for alpha in [1.5] if quick else [1.0, 1.5, 2.0, "learned"]:
            name = f"α = {alpha}, batch {shape[0]}, {shape[1]} tokens, {shape[2]} heads"
            yield name, functools.partial(Case, alpha, shape)
