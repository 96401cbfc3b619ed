"""Bandit runs on a mesh: the same results, a share on each device, and silence in the loops."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxpot as jp
from jaxpot import bandits
from tests.devices.tools import assert_same, automatic, collectives, fetch, put, simulated_only

MEANS = np.array([0.2, 0.5, 0.6])


def simulate(environment, runs, rounds=30, **options):
    options = options if "state" in options else {"key": jax.random.key(0), **options}
    return bandits.simulate(bandits.exp3(), environment, rounds, runs, checkpoints=2, **options)


def assert_shared_out(result):
    for leaf in jax.tree.leaves((result.regret, result.state)):
        assert leaf.addressable_shards[0].data.size * 4 == leaf.size, leaf.sharding


def regret(rate, mesh=None):
    learner = bandits.INF(jp.Exponential(), rate, estimator=bandits.FullInformation())
    arms, key = bandits.Bernoulli(MEANS), jax.random.key(0)
    return bandits.simulate(learner, arms, 8, 3, key=key, checkpoints=2, mesh=mesh).regret.sum()


def check_runs_are_shared_out_and_resume_where_they_are(mesh):
    arms = bandits.Bernoulli(np.stack([MEANS, 1 - MEANS]))
    first = simulate(arms, 20, 10, mesh=mesh, horizon=30)
    second = simulate(arms, 20, 20, state=first.state)
    assert_shared_out(second)
    assert_same(second.state, simulate(arms, 20).state)
    assert second.regret[1, 7, -1] > 0, "a result can be indexed outside `set_mesh`"


class Late(bandits.Environment):
    arms: int = 3

    def draw_delay(self, state, t, key):
        return jax.random.randint(key, (), 0, 8)

    def losses(self, state, t, key):
        return jax.random.bernoulli(key, MEANS), MEANS


@simulated_only
def check_late_losses_wait_on_their_own_device(mesh):
    first = simulate(Late(), 20, 15, mesh=mesh, horizon=30, delay=7)
    second = simulate(Late(), 20, 15, state=first.state, delay=7)
    assert_shared_out(second)
    assert_same(second.state, simulate(Late(), 20, delay=7).state)


@simulated_only
def check_any_number_of_runs_under_explicit_axes(mesh):
    arms = bandits.Bernoulli(MEANS)
    with jax.set_mesh(mesh):
        result = simulate(arms, 135, record=True)
    assert_same(result, simulate(arms, 135, record=True))


@simulated_only
def check_a_device_holds_its_own_instances_and_no_more(mesh):
    table = np.random.default_rng(0).uniform(size=(64, 300, 3)).astype(np.float32)
    with jax.set_mesh(mesh):
        sharded = put(table, mesh, "devices")
        program = jax.jit(lambda table: simulate(bandits.Replay(table), 2))
        compiled = program.lower(sharded).compile()
        result = compiled(sharded)
    # Verdicts on the checks are all that travels.
    assert all(sent.entries <= 3 and not sent.in_loop for sent in collectives(compiled))
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes / 2
    assert_shared_out(result)
    assert_same(result, simulate(bandits.Replay(table), 2), atol=1e-5)


def check_gradients(mesh):
    program = jax.jit(jax.grad(lambda rate: regret(rate, automatic(mesh))))
    compiled = program.lower(0.3).compile()
    assert not any(sent.in_loop for sent in collectives(compiled))
    value = jax.jit(regret)
    assert_same(compiled(0.3), (value(0.31) - value(0.29)) / 0.02, rtol=2e-3)


@simulated_only
def check_hyperparameters_under_shard_map(mesh):
    def counts(rate):
        learner, arms = bandits.tsallis_inf(learning_rate=rate[0]), bandits.Bernoulli(MEANS)
        return bandits.simulate(learner, arms, 30, key=jax.random.key(0), checkpoints=1).counts

    rates, spec = np.float32([0.0, 0.1, 0.5, 2.0]), PartitionSpec("devices")
    program = jax.jit(jax.shard_map(counts, mesh=mesh, in_specs=spec, out_specs=spec))
    compiled = program.lower(put(rates, mesh, "devices")).compile()
    assert collectives(compiled) == []
    expected = np.concatenate([counts(rate) for rate in rates[:, None]])
    np.testing.assert_array_equal(fetch(compiled(put(rates, mesh, "devices"))), expected)


def check_a_fault_on_one_device_is_raised_in_every_process(mesh):
    means = np.float32([[0, 1]] * 3 + [[3e38, 3e38]])
    arms = bandits.Gaussian(put(means, automatic(mesh), "devices"))
    with pytest.raises(ValueError, match="overflow"):
        simulate(arms, 1)
