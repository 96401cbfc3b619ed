"""Things that users save, each with the values that it gives.

`python tests/saved/cases.py VERSION` writes them into a folder of that name. Run it once for each
release, and never write an old folder again.
"""

import json
import sys
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxpot as jp
from jaxpot import bandits

LOSSES = np.random.default_rng(0).random((40, 4), np.float32)
SCORES = np.array([1.0, 0.5, -1.0, 0.25], np.float32)


class Case(NamedTuple):
    """`fresh()` is what a user loads into, `trained()` what is saved, and `read` uses either."""

    fresh: Callable[[], Any]
    trained: Callable[[], Any]
    read: Callable[[Any], Any]


def learner_state(preset, full_information=False):
    learner = preset()

    def play(state, t):
        arm = (t + np.arange(learner.plays)) % 4 if learner.plays > 1 else t % 4
        return learner.update(state, arm, LOSSES[t] if full_information else LOSSES[t, arm])

    def fresh():
        return learner.init(4, horizon=100)

    def read(state):
        return [learner.probabilities(state), learner.probabilities(play(state, 9))]

    return Case(fresh, lambda: reduce(play, range(9), fresh()), read)


def simulation_state(preset, environment, read):
    learner, environment = preset(), environment()

    def play(rounds, **start):
        return bandits.simulate(learner, environment, rounds, 3, checkpoints=1, **start)

    def state(seed):
        return play(20, key=jax.random.key(seed), horizon=40).state

    def fresh():
        return jax.tree.map(jnp.zeros_like, state(1))

    return Case(fresh, lambda: state(0), lambda state: read(play(20, state=state)))


def potential(build):
    return Case(lambda: build(1.25), lambda: build(1.75), lambda p: [p.probabilities(SCORES)])


def optimizer_state():
    optimizer = optax.chain(optax.clip(1.0), jp.mirror_descent(jp.Exponential(), 0.5))

    def step(saved, t):
        updates, state = optimizer.update({"p": LOSSES[t]}, saved[1], saved[0])
        return optax.apply_updates(saved[0], updates), state

    def fresh():
        params = {"p": jnp.full(4, 0.25)}
        return params, optimizer.init(params)

    def read(saved):
        return [step(saved, 9)[0]["p"]]

    return Case(fresh, lambda: reduce(step, range(9), fresh()), read)


class Network(eqx.Module):
    unary: eqx.nn.Linear
    pairwise: jax.Array

    def __call__(self, inputs):
        return [jax.vmap(self.unary)(inputs), jnp.broadcast_to(self.pairwise, (7, 2, 2))]


def crf_network():
    graph = jp.RegionGraph([np.arange(6)[:, None], jp.lattice((2, 3))], 2)

    def build(seed):
        keys = jax.random.split(jax.random.key(seed))
        return Network(eqx.nn.Linear(4, 2, key=keys[0]), jax.random.normal(keys[1], (2, 2)))

    def read(saved):
        return [jp.nn.CRF(saved, graph, counting="mobius")(LOSSES[:6]).marginals]

    return Case(lambda: build(1), lambda: build(0), read)


CASES = {
    "hedge": partial(learner_state, bandits.hedge, True),
    "adahedge": partial(learner_state, bandits.adahedge, True),
    "exp3_ix": partial(learner_state, bandits.exp3_ix),
    "tsallis_inf": partial(learner_state, bandits.tsallis_inf),
    "log_barrier": partial(learner_state, bandits.log_barrier),
    "putta_agrawal": partial(learner_state, lambda: bandits.putta_agrawal(2)),
    "lazy_osmd": partial(learner_state, lambda: bandits.osmd(2, lazy=True)),
    "hybrid": partial(learner_state, lambda: bandits.hybrid(2)),
    # Under full information the regret does not depend on the draws, which rounding can change.
    "simulation_on_replay": partial(
        simulation_state,
        bandits.hedge,
        lambda: bandits.Replay(LOSSES),
        lambda result: [result.regret],
    ),
    "simulation_on_bernoulli": partial(
        simulation_state,
        bandits.tsallis_inf,
        lambda: bandits.Bernoulli(LOSSES[0]),
        lambda result: [result.counts.sum(-1), result.checkpoints],
    ),
    "tsallis": partial(potential, lambda x: jp.Tsallis(jnp.float32(x))),
    "learned_tsallis": partial(potential, lambda x: jp.LearnedTsallis(jnp.float32(x))),
    "hybrid_potential": partial(
        potential, lambda x: jp.Hybrid([jp.Exponential(), jp.LogBarrier()], jnp.array([1.0, x]))
    ),
    "mirror_descent": optimizer_state,
    "crf_network": crf_network,
}


def leaves(tree):
    """The path, type and shape of each leaf that is saved. Orbax goes by the paths."""
    pairs = jax.tree.leaves_with_path(eqx.filter(tree, eqx.is_array_like))
    arrays = {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in pairs}
    return [f"{path}: {array.dtype}{list(array.shape)}" for path, array in arrays.items()]


def write(folder):
    folder.mkdir(exist_ok=True)
    records = {}
    for name, build in CASES.items():
        case = build()
        saved = case.trained()
        eqx.tree_serialise_leaves(folder / f"{name}.eqx", saved)
        values = [np.asarray(value).tolist() for value in case.read(saved)]
        records[name] = json.dumps({"leaves": leaves(saved), "values": values})
    lines = ",\n".join(f'"{name}": {record}' for name, record in records.items())
    (folder / "expected.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(__file__).parent / sys.argv[1])
