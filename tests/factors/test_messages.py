"""The messages of each kind, against sums over its table."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import jaxpot as jp
from jaxpot.factors.forbidden import forbidden
from jaxpot.factors.kinds import arithmetic
from tests.factors.kinds import KINDS, tables

pytestmark = pytest.mark.usefixtures("quick_compilation")
COUNT, HUGE = 12, forbidden(np.float32)


def random_scores(random, states, size, count=COUNT):
    """Some states are ruled out, but never the first."""
    scores = size * random.normal(size=(len(states), max(states), count))
    ruled_out = (random.random(scores.shape) < 0.15) & (np.arange(max(states)) > 0)[:, None]
    ruled_out |= (np.arange(max(states)) >= np.array(states)[:, None])[..., None]
    return np.where(ruled_out, -HUGE, scores).astype(np.float32)


def joint(xp, energies, scores, beta):
    """(factor, *states), with a huge number for a forbidden entry."""
    allowed, states = xp.isfinite(energies), energies.shape[1:]
    logs = xp.where(allowed, -beta * xp.where(allowed, energies, 0), -HUGE)
    for axis, count in enumerate(states):
        others = [1 + k for k in range(len(states)) if k != axis]
        logs = logs + xp.expand_dims(scores[axis, :count].T, others)
    return logs


def by_enumeration(energies, scores, beta, how):
    reduce = logsumexp if how == "logsumexp" else np.max
    logs = joint(np, np.asarray(energies, float), scores.astype(float), beta)
    axes, marginals = set(range(1, logs.ndim)), np.full(scores.shape, -HUGE, float)
    total = reduce(logs, tuple(axes))
    for axis in axes:
        marginals[axis - 1, : logs.shape[axis]] = reduce(logs, tuple(axes - {axis})).T - total
    return marginals, total


@functools.partial(jax.jit, static_argnums=(3, 4))
def marginals_of(factor, scores, beta, states, how="logsumexp"):
    return factor._arranged(scores.shape[-1], states)._marginals(scores, jnp.full(1, beta), how)


def assert_logs_close(found, wanted, tolerance):
    assert_allclose(np.maximum(found, -1e9), np.maximum(wanted, -1e9), atol=tolerance, rtol=2e-6)


@pytest.mark.parametrize("how", ["logsumexp", "max"])
@pytest.mark.parametrize("name", KINDS)
def test_marginals_equal_the_table_s_at_weak_and_very_strong_couplings(name, how):
    (states, draw), random = KINDS[name], np.random.default_rng(0)
    for size, field in (0.3, 0.5), (2, 30), (200, 1), (200, 200):
        factor, scores = draw(random, COUNT, size), random_scores(random, states, field)
        beta = 1.0 if name == "NoisyOr" else 0.7
        if (name, how) == ("NoisyOr", "max"):
            factor = jp.factors.NoisyOr(factor.strengths.round(), factor.leak.round())
        wanted, total = by_enumeration(tables(factor, COUNT, states), scores, beta, how)
        found, possible = marginals_of(factor, scores, beta, states, how), total > -1e9
        tolerance = 2e-6 * (4 + size + 2 * field) + 1e-4 * ((name, how) == ("Custom", "max"))
        assert possible.sum() >= 3
        assert_logs_close(found.log_partitions, total, tolerance)
        assert_logs_close(found.log_marginals[..., possible], wanted[..., possible], tolerance)


@pytest.mark.parametrize("name", KINDS)
def test_gradients_equal_the_table_s(name):
    (states, draw), random = KINDS[name], np.random.default_rng(1)

    def ours(arguments, possible):
        found = marginals_of(*arguments, states)
        return found.log_partitions @ possible + jnp.exp(found.log_marginals[0, 1]) @ possible

    def theirs(arguments, possible):
        factor, scores, beta = arguments
        logs = joint(jnp, tables(factor, 3, states), scores, beta)
        total = jax.nn.logsumexp(logs.reshape(3, -1), axis=1)
        second = jax.nn.softmax(logs.reshape(3, -1)).reshape(3, states[0], -1)[:, 1].sum(axis=1)
        return total @ possible + second @ possible

    if name == "NoisyOr":  # Its marginals do not move with beta, but its ln Z does.
        arguments = lambda factor, scores: (factor, scores, 1.0)  # noqa: E731
    else:
        arguments = lambda factor, scores: (factor, scores, jnp.float32(0.7))  # noqa: E731
    ours, theirs = (eqx.filter_jit(eqx.filter_grad(each)) for each in (ours, theirs))
    for size in 0.5, 100:
        factor, scores = draw(random, 3, size), random_scores(random, states, size / 2, 3)
        possible = by_enumeration(tables(factor, 3, states), scores, 1, "max")[1] > -1e9
        at = arguments(factor, scores), possible.astype(np.float32)
        for found, wanted in zip(*map(jax.tree.leaves, (ours(*at), theirs(*at))), strict=True):
            assert_allclose(found, wanted, atol=2e-4, rtol=3e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("arity", [2, 7, 70])
def test_the_tanh_rule_keeps_its_digits_at_any_log_odds(arity):
    random, count = np.random.default_rng(2), 600
    odds = random.normal(size=(arity, count)) * 10 ** random.uniform(-2, 3, count)
    odds += np.sign(odds) * random.choice([0, 0, 15, 100], count)
    odds[0, :20], odds[1, 10:30] = 0, odds[0, 10:30]
    odds[2:, 30:60] = -HUGE
    odds, odd = odds.astype(np.float32), random.random(count) < 0.5

    def plus(first, second):
        sign, first, second = np.sign(first * second), abs(first), abs(second)
        close = np.log1p(np.exp(-first - second)) - np.log1p(np.exp(-abs(first - second)))
        return sign * (np.minimum(first, second) + close)

    found = odds + jax.jit(jp.factors.Parity(odd)._fast_odds)(odds).messages
    for bit in range(arity):
        even = functools.reduce(plus, -np.delete(odds, bit, 0).astype(float))
        wanted = odds[bit] + np.where(odd, even, -even)
        assert_allclose(
            found[bit], wanted, atol=3e-6 + 5e-7 * abs(even).clip(0, 1e4).max(), rtol=1e-6
        )
        small = abs(odds[bit]) + abs(even) < 10
        assert_allclose(found[bit, small], wanted[small], atol=4e-6)


@pytest.mark.oracle
def test_a_noisy_or_on_probabilities_keeps_its_digits_or_says_that_it_cannot():
    random, count, states = np.random.default_rng(6), 300, (2,) * 5
    strengths = random.choice([0, 1e-4, 0.3, 0.999, 1, 1], (count, 4)).astype(np.float32)
    factor = jp.factors.NoisyOr(strengths, random.choice([0, 0, 0.1], count))
    odds = (random.normal(size=(5, count)) * random.choice([1, 10, 60], count)).astype(np.float32)
    odds[:2, :30] = odds[2, :30]

    def of_one(factor, odds):
        return jax.tree.map(lambda x: x[..., None], factor)._fast_odds(odds[:, None])

    messages, underflows = jax.jit(jax.vmap(of_one, (0, 1)))(factor, odds)
    with jax.enable_x64(True):
        energies = tables(factor._as_type(float), count, states)
    wanted = by_enumeration(energies, np.stack([0 * odds, odds], axis=1), 1, "logsumexp")[0]
    kept = ~np.asarray(underflows)
    assert 0.6 < kept.mean() < 1
    assert_allclose(
        messages[kept, :, 0].T, (wanted[:, 1] - wanted[:, 0] - odds)[:, kept], atol=2e-5
    )


def test_one_of_thousands_keeps_its_digits_far_in_the_tail():
    odds = np.random.default_rng(3).normal(size=1500).astype(np.float32)
    scores = np.stack([0 * odds, odds], axis=1)[..., None]
    at_most_one = jp.factors.Cardinality(np.r_[-7, 0, [np.inf] * 1499])
    found, total = marginals_of(at_most_one, scores, 1.0, (2,) * 1500)
    wanted = logsumexp(np.r_[7, odds.astype(float)])
    assert_allclose(found[:, 1, 0], odds - wanted, atol=5e-5)
    assert_allclose(total, wanted, atol=2e-3)


@pytest.mark.parametrize("weakest", [0.3, 1e-6])
def test_the_mean_energy_of_a_noisy_or_equals_enumeration(weakest):
    random = np.random.default_rng(4)
    strengths = np.exp(random.uniform(np.log(weakest), 0, (COUNT, 5)))
    strengths[0, :2] = 0, 1
    factor = jp.factors.NoisyOr(strengths, weakest * (np.arange(COUNT) % 2))
    scores = random_scores(random, (2,) * 6, 2)
    scores[-1, 1] = -np.log(weakest)
    found = jax.jacfwd(lambda beta: marginals_of(factor, scores, beta, (2,) * 6)[1])(1.0)
    with jax.enable_x64(True):
        energies = np.asarray(tables(factor._as_type(float), COUNT, (2,) * 6))
    logs = joint(np, energies, scores.astype(float), 1).reshape(COUNT, -1)
    weights = np.exp(logs - logsumexp(logs, 1, keepdims=True))
    wanted = (weights * np.nan_to_num(energies, posinf=0).reshape(COUNT, -1)).sum(axis=1)
    assert_allclose(-found, wanted, rtol=3e-5, atol=1e-6)


def test_chunks_change_nothing(monkeypatch):
    (states, draw), random = KINDS["Shared triple"], np.random.default_rng(5)
    factor, scores = draw(random, 11, 1.0), random_scores(random, states, 1, 11)
    monkeypatch.setattr(arithmetic, "CHUNK_ENTRIES", 400)
    wanted, total = by_enumeration(tables(factor, 11, states), scores, 1.0, "logsumexp")
    assert "scan" in str(jax.make_jaxpr(marginals_of, (3,))(factor, scores, 1.0, states))
    assert_logs_close(marginals_of(factor, scores, 1.0, states).log_marginals, wanted, 1e-5)
