"""Small random models with all that breaks inference, and their laws by enumeration."""

import numpy as np

import jaxpot as jp
from tests.inference.by_hand import enumerated, grouped, marginal, padded_marginals


def random_model(seed, variables=7, scale=1.0, zeros=0.15):
    """Mixed states, unsorted, repeated and empty scopes, zeros, evidence and unused variables."""
    random = np.random.default_rng(seed)
    states = random.choice([1, 2, 2, 3, 4], variables)
    factors = []
    for _ in range(random.integers(1, 2 * variables)):
        scope = random.permutation(variables)[: random.choice([0, 1, 2, 2, 2, 3, 4])]
        table = scale * random.normal(size=states[scope])
        factors.append((scope, np.where(random.random(np.shape(table)) < zeros, np.inf, table)))
    evidence = {v: random.integers(states[v]) for v in range(variables) if random.random() < 0.15}
    scopes, energies = grouped(factors)
    return jp.Model(scopes, states, energies, evidence)


def law(model, beta=1.0):
    evidence = {variable: state for variable, state in enumerate(model.evidence) if state >= 0}
    return enumerated(model.scopes, model.states, model.energies, beta, evidence)


def assert_solves(solution, model, beta=1.0, tolerance=1e-10):
    log_partition, joint = law(model, beta)
    everything = range(joint.ndim)
    tables = [
        np.reshape([marginal(joint, everything, scope) for scope in group], energies.shape)
        for group, energies in zip(model.scopes, model.energies, strict=True)
    ]
    energy = sum((p[p > 0] * h[p > 0]).sum() for p, h in zip(tables, model.energies, strict=True))
    entropy = -(joint[joint > 0] * np.log(joint[joint > 0])).sum()
    pairs = [
        (solution.log_partition, log_partition),
        (solution.free_energy * beta, -log_partition),
        (solution.energy, energy),
        (solution.entropy, entropy),
        (solution.marginals, padded_marginals(joint)),
        *zip(solution.factor_marginals, tables, strict=True),
    ]
    assert solution.converged
    for found, expected in pairs:
        np.testing.assert_allclose(
            np.ravel(found), np.ravel(expected), rtol=tolerance, atol=tolerance
        )
    for found, table in zip(solution.factor_marginals, model.energies, strict=True):
        assert found.shape == table.shape and not np.asarray(found)[np.isinf(table)].any()


def graph_of(model, clusters="bethe"):
    return jp.RegionGraph(model.scopes, model.states, clusters)


def spin_glass(shape, seed=0, scale=1.0, periodic=False, evidence=None):
    random, edges = np.random.default_rng(seed), jp.lattice(shape, periodic)
    couplings, fields = scale * random.normal(size=len(edges)), random.normal(size=np.prod(shape))
    energies = [-couplings[:, None, None] * [[1, -1], [-1, 1]], -0.3 * fields[:, None] * [1, -1]]
    return jp.Model([edges, np.arange(len(fields))[:, None]], 2, energies, evidence)
