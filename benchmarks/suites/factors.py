"""Structured factors: codes against `ldpc`, OR against PGMax, and labels against dense tables."""

import functools
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxpot as jp
from benchmarks import meters
from benchmarks.harness import Missing, Race, close_to

STEREO = """
import numpy as np, skimage.data, jaxpot as jp
left, right, _ = skimage.data.stereo_motorcycle()
left, right = np.float32(left) / 255, np.float32(right) / 255
costs = [np.abs(left - np.roll(right, shift, axis=1)).mean(axis=2) for shift in range(64)]
unary = 40 * np.minimum(np.stack(costs, axis=2), 0.1).reshape(-1, 64)
del costs
graph = jp.RegionGraph([jp.lattice(left.shape[:2]), np.arange(len(unary))[:, None]], 64)
found = jp.diffuse(graph, [jp.factors.TruncatedLinear(1.0, 3), unary], 30)
assert np.isfinite(found.marginals).all()
"""


def singles(count):
    return np.arange(count)[:, None]


def code(bits, degrees):
    """Gallager's checks: three on each bit, or with several degrees, from two to eight."""
    random, groups = np.random.default_rng(0), {degree: [] for degree in degrees}
    ends = np.cumsum(np.resize(degrees, bits))
    for share in (1, 1, 1) if len(degrees) == 1 else (1, 1, 0.4, 0.2, 0.1, 0.1, 0.1, 0.1):
        chosen = random.permutation(int(share * bits))
        for check in np.split(chosen, ends[ends <= len(chosen)])[:-1]:
            groups[len(check)].append(check)
    return list(map(np.array, groups.values()))


def parity_race(bits, degrees, words, target, sweeps=50):
    """The noise is too high for a word to be decoded, so that the peer makes every sweep too."""
    random, groups = np.random.default_rng(1), code(bits, degrees)
    chances = random.uniform(0.5, 1.5, (words, bits)) * min(0.3, 2 / np.mean(degrees))
    errors = random.random(chances.shape) < chances
    syndromes = [errors[:, group].sum(axis=2) % 2 == 1 for group in groups]
    graph = jp.RegionGraph([*groups, singles(bits)], 2)

    def decode(graph, syndromes, priors):
        energies = [*map(jp.factors.Parity, syndromes), priors]
        return jp.diffuse(graph, energies, sweeps, step_size=1.0).marginals[:, 1]

    inputs = syndromes, -np.log(np.stack([1 - chances, chances], axis=2, dtype=np.float32))
    inputs = jax.tree.map(lambda x: jnp.asarray(x if words > 1 else x[0]), inputs)
    ours = jax.jit(jax.vmap(decode, (None, 0, 0)) if words > 1 else decode)

    def peers():
        if not meters.installed("ldpc"):
            return {"ldpc": None}
        from benchmarks.peers.ldpc_bp import marginals_function

        peer = marginals_function(groups, bits, sweeps)
        return {"ldpc": lambda: peer(np.uint8(np.hstack(syndromes)), chances).squeeze()}

    return Race(functools.partial(ours, graph, *inputs), peers, close_to(1e-4), target, repeats=3)


def or_race(causes, factors, arity, sweeps=50):
    random = np.random.default_rng(0)
    parents = np.array([random.choice(causes, arity, replace=False) for _ in range(factors)])
    scopes, variables = np.column_stack([parents, causes + np.arange(factors)]), causes + factors
    odds = random.normal(size=variables) + np.log(arity) * (np.arange(variables) < causes)
    fields = jnp.asarray(np.stack([0 * odds, odds], axis=1), jnp.float32)
    graph = jp.RegionGraph([scopes, singles(variables)], 2)
    ours = jax.jit(lambda graph, *energies: jp.diffuse(graph, energies, sweeps).marginals)

    def peers():
        if not meters.installed("pgmax"):
            return {"PGMax": None}
        from benchmarks.peers.pgmax_bp import or_marginals_function

        return {
            "PGMax": functools.partial(or_marginals_function(scopes, variables, sweeps), fields)
        }

    call = functools.partial(ours, graph, jp.factors.NoisyOr(1.0), fields)
    return Race(call, peers, close_to(1e-3), 4, repeats=5)


def image(side, labels, kind):
    random, edges = np.random.default_rng(0), jp.lattice((side, side))
    weights = random.uniform(0.5, 1.5, len(edges))
    pairs = {
        "Potts": jp.factors.Potts(weights),
        "TruncatedLinear": jp.factors.TruncatedLinear(weights / 2, 4),
        "Shared": jp.factors.Shared(random.normal(size=(labels, labels))),
    }
    unary = jnp.asarray(random.normal(size=(side**2, labels)), jnp.float32)
    return jp.RegionGraph([edges, singles(side**2)], labels), [pairs[kind], unary]


def sweeps_of(graph, energies, sweeps=20):
    run = jax.jit(lambda graph, energies: jp.diffuse(graph, energies, sweeps).marginals)
    return functools.partial(run, graph, energies)


def label_race(side, labels, kind, target):
    graph, energies = image(side, labels, kind)

    def peers():
        return {"dense tables": sweeps_of(graph, jp.factors.expand(graph, energies))}

    return Race(sweeps_of(graph, energies), peers, close_to(1e-4), target, repeats=3)


@dataclass
class MoreLabels:
    kind: str

    def run(self):
        small, large = (
            Race(sweeps_of(*image(48, labels, self.kind)), {}, close_to(0)).run()
            for labels in (64, 640)
        )
        growth = {
            "large_seconds": large["seconds"],
            "time_growth": large["seconds"] / small["seconds"],
            "at_most": {"time_growth": 12},
        }
        return small | growth


@dataclass
class Gradient:
    kind: str

    def run(self):
        # Weak enough to converge in tens of sweeps. The memory does not depend on their number.
        graph, (pairs, unary) = image(128, 64, self.kind)
        energies = [eqx.tree_at(lambda x: x.weight, pairs, pairs.weight / 2), unary]
        gradient = jax.jit(
            jax.grad(lambda energies, graph: jp.solve(graph, energies).log_partition)
        )
        row = Race(functools.partial(gradient, energies, graph), {}, close_to(0), repeats=2).run()
        return row | {"at_most": {"bytes": 400e6}}


class Stereo:
    def run(self):
        figures, done = meters.program(["-c", STEREO])
        assert done.returncode == 0, done.stderr
        return figures | {"at_most": {"seconds": 60, "resident_bytes": 6e9}}


def cases(quick):
    case = functools.partial
    if quick:
        yield "Parity, 60 bits", case(parity_race, 60, [6], 1, None, 2)
        return
    for words, target in (64, 15), (1, 3):
        for bits, degrees in (
            (8000, [6]),
            (1000, [6]),
            (4000, [16]),
            (8000, [32]),
            (4000, range(6, 20)),
        ):
            degree = " to ".join(dict.fromkeys(map(str, (degrees[0], degrees[-1]))))
            name = f"`Parity` of degree {degree}, {bits} bits, {words} word{'s' * (words > 1)}"
            yield name, case(parity_race, bits, list(degrees), words, target)
    for causes, factors, arity in (5000, 10_000, 4), (20_000, 2000, 50):
        yield f"{factors} OR factors of {arity} causes", case(or_race, causes, factors, arity)
    for kind, target in ("Potts", 8), ("TruncatedLinear", 8), ("Shared", None):
        yield f"`{kind}`, 64×64, 64 labels", case(label_race, 64, 64, kind, target)
    for kind in "Potts", "TruncatedLinear":
        yield f"`{kind}`, 48×48, from 64 labels to 640", case(MoreLabels, kind)
        yield f"`{kind}`, the gradient of ln Z, 128×128, 64 labels", case(Gradient, kind)
    stereo = Stereo if meters.installed("skimage") else case(Missing, "scikit-image")
    yield "a stereo pair, 500×741, 64 labels, 30 sweeps, as a whole program", stereo
