"""The kernels, waits and bytes of every public entry point, compiled for an H100 but not run."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxpot as jp
from benchmarks import entry_points, gpu_cost
from benchmarks.harness import Missing
from benchmarks.suites.bandits import PRESETS
from benchmarks.suites.baselines import BASELINES

SCORES = 2**22
ROUNDS = 12_800
# A row takes about half a minute to compile, so with many arms these stand for the other presets.
WITH_MANY_ARMS = {
    100: ["tsallis_inf", "adahedge", "putta_agrawal 2", "osmd, 3 plays"],
    1000: ["tsallis_inf", "exp3", "putta_agrawal 2", "osmd, 3 plays"],
}


@dataclass
class Row:
    run: Callable[[], dict]


def both_passes(function, *inputs):
    """The cost of a function's value, and of pulling a cotangent back to its first two inputs."""

    def run(inputs, cotangent):
        value, pullback = jax.vjp(lambda *first: function(*first, *inputs[2:]), *inputs[:2])
        return value, pullback(cotangent)

    return gpu_cost.usual_path(run, inputs, jax.eval_shape(function, *inputs))


def on_rows(method, alpha, length):
    """P against softmax, or the loss against softmax's cross-entropy."""
    y = jax.ShapeDtypeStruct((SCORES // length, length), jnp.float32)
    inputs = (y,) if method == "probabilities" else (y, jnp.zeros(y.shape[0], jnp.int32))
    learned = jp.LearnedTsallis(1.4) if alpha == "learned" else None

    def ours(learned, *inputs):
        return getattr(learned or jp.Tsallis(alpha), method)(*inputs)

    def softmax(_, y, labels=None):
        if labels is None:
            return jax.nn.softmax(y)
        return jax.nn.logsumexp(y, -1) - jnp.take_along_axis(y, labels[:, None], -1)[:, 0]

    row = both_passes(ours, learned, *inputs)
    row["softmax_bytes"] = row["moved_bytes"] / both_passes(softmax, None, *inputs)["moved_bytes"]
    kernels, share = (8, 1.5) if alpha in (1.5, 2) else (14, 3)
    limits = {"kernels": kernels, "waits": 1, "softmax_bytes": share}
    return row | {"at_most": limits, "right": not (row["open_loops"] or row["callbacks"])}


def bandit_round(preset, arms, jitted):
    learner, means = (PRESETS | BASELINES)[preset](), np.linspace(0.3, 0.7, arms, dtype=np.float32)

    def simulate(means, key, runs):
        return jp.bandits.simulate(learner, jp.bandits.Bernoulli(means), ROUNDS, runs, key=key)

    if jitted:
        total = gpu_cost.usual_path(simulate, means, jax.random.key(0), 2**19 // max(arms, 8))
    else:
        with mock.patch("jaxpot.bandits.simulation.is_cpu", lambda arrays: False):
            total = gpu_cost.eager_path(lambda: simulate(means, jax.random.key(0), 256))
    row = {name: total[name] / ROUNDS for name in ("kernels", "waits", "moved_bytes")}
    row |= {name: total[name] for name in ("open_loops", "callbacks")}
    if preset.startswith("hybrid"):
        return row
    limits = {"kernels": 3 if arms <= 16 else 8, "waits": 1 / 64}
    return row | {"at_most": limits, "right": not row["open_loops"]}


def solve_sweep(regions, beta):
    def solve(energies, graph):
        return jp.solve(graph, energies, beta, throw=False).steps

    waits, sweeps = gpu_cost.waits_when_run(solve, *entry_points.grid(regions, 32))
    return {"sweeps": sweeps, "waits": waits / int(sweeps), "at_most": {"waits": 1 / 4}}


def further_sweep(regions):
    """Without the waits at the start and the end of a solve."""

    def waits(sweeps):
        def solve(energies, graph):
            options = {"tol": 0, "max_steps": sweeps, "solver": jp.Damped(), "throw": False}
            options["step_size"] = 0.01  # So small that the beliefs are still far from agreeing.
            return jp.solve(graph, energies, **options).steps

        return gpu_cost.waits_when_run(solve, *entry_points.grid(regions, 32))[0]

    return {"waits": (waits(200) - waits(70)) / 130, "at_most": {"waits": 1 / 4}}


def diffuse_sweep(regions):
    def cost(sweeps):
        def diffuse(energies, graph):
            return jp.diffuse(graph, energies, sweeps).marginals

        return gpu_cost.usual_path(diffuse, *entry_points.grid(regions, 256))

    few, many = cost(100), cost(200)
    row = {name: (many[name] - few[name]) / 100 for name in ("kernels", "waits", "moved_bytes")}
    return row | {"at_most": {"waits": 0}}


def cases(quick):
    def case(name, function, *arguments):
        return name, functools.partial(Row, functools.partial(function, *arguments))

    if missing := gpu_cost.missing():
        yield "programs", functools.partial(Missing, missing)
        return
    for method in "probabilities", "loss":
        for alpha in [1.5] if quick else [1.5, 2.0, 1.3, 0.5, 3.0, "learned"]:
            for length in [64] if quick else [64, 512, 4096]:
                name = f"{method}, both passes, α = {alpha}, rows of {length}"
                yield case(name, on_rows, method, alpha, length)
    if quick:
        return
    for arms, presets in ({16: PRESETS} | WITH_MANY_ARMS).items():
        for preset in [*presets, *BASELINES]:
            yield case(f"a round of {preset}, {arms} arms", bandit_round, preset, arms, True)
    for preset in "tsallis_inf", "osmd, 3 plays":
        yield case(f"a round of {preset}, 16 arms, eager", bandit_round, preset, 16, False)
    for regions in "Bethe", "plaquettes":
        for beta in 1.0, 2.0:
            yield case(f"a sweep of solve, {regions}, β = {beta}", solve_sweep, regions, beta)
        yield case(f"a further sweep of solve, {regions}", further_sweep, regions)
        yield case(f"a sweep of diffuse, 256×256, {regions}", diffuse_sweep, regions)
    for name, call in entry_points.calls().items():
        yield case(f"`{name}`", gpu_cost.usual_path, *call)
