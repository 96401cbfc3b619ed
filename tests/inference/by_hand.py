"""Slow and plain versions of the mathematics, in NumPy, that share no code with jaxpot."""

import itertools

import numpy as np
from scipy.special import logsumexp


def grouped(factors):
    """Pairs (scope, table) as the lists that jaxpot takes, with a group for each shape."""
    shapes = sorted({np.shape(table) for _, table in factors})
    groups = [[factor for factor in factors if np.shape(factor[1]) == shape] for shape in shapes]
    scopes = [np.array([scope for scope, _ in group], int) for group in groups]
    return scopes, [np.array([table for _, table in group], float) for group in groups]


def extend(table, scope, onto):
    """A table on `scope`, ready to broadcast against one on the sorted variables `onto`."""
    table = np.transpose(table, np.argsort(scope))
    return np.expand_dims(table, [k for k, variable in enumerate(onto) if variable not in scope])


def marginal(table, region, scope):
    axes = [list(region).index(variable) for variable in scope]
    return np.einsum(table, range(len(region)), axes)


def enumerated(scopes, states, energies, beta=1.0, evidence=None):
    """ln Z and the joint law."""
    everything = range(len(states))
    log_weights = np.zeros(states)
    for group, tables in zip(scopes, energies, strict=True):
        for scope, table in zip(group, np.asarray(tables, float), strict=True):
            scaled = np.where(np.isinf(table), np.inf, beta * np.where(np.isinf(table), 0, table))
            log_weights = log_weights - extend(scaled, list(scope), everything)
    for variable, state in (evidence or {}).items():
        agrees = np.where(np.arange(states[variable]) == state, 0, -np.inf)
        log_weights = log_weights + extend(agrees, [variable], everything)
    log_partition = logsumexp(log_weights)
    with np.errstate(invalid="ignore"):
        return log_partition, np.exp(log_weights - log_partition)


def padded_marginals(joint):
    rows = [marginal(joint, range(joint.ndim), [variable]) for variable in range(joint.ndim)]
    return np.array([np.pad(row, (0, max(joint.shape) - len(row))) for row in rows])


def closure(clusters):
    regions = {frozenset(cluster) for cluster in clusters}
    while new := {a & b for a, b in itertools.combinations(regions, 2) if a & b} - regions:
        regions |= new
    return sorted((tuple(sorted(region)) for region in regions), key=lambda a: (-len(a), a))


def counting_numbers(regions):
    counting = {}
    for b in sorted(regions, key=len, reverse=True):
        counting[b] = 1 - sum(c for a, c in counting.items() if set(a) > set(b))
    return counting


def diffused(regions, states, factors, steps, step_size=0.5):
    """ln Z and the beliefs, by the closed form (ζδΦ)_b = ln p_b - Σ c_a ln m_{a, a∩b}."""
    counting = counting_numbers(regions)
    energy = {a: np.zeros([states[variable] for variable in a]) for a in regions}
    for (scope, table), a in itertools.product(factors, regions):
        if set(scope) <= set(a):
            energy[a] += extend(table, list(scope), a)
    for step in range(steps + 1):
        beliefs = {a: np.exp(-table - logsumexp(-table)) for a, table in energy.items()}
        for b in regions * (step < steps):
            change = np.log(beliefs[b])
            for a in regions:
                if shared := sorted(set(a) & set(b)):
                    log_marginal = np.log(marginal(beliefs[a], a, shared))
                    change = change - counting[a] * extend(log_marginal, shared, b)
            energy[b] = energy[b] + step_size * change
    return sum(counting[a] * logsumexp(-energy[a]) for a in regions), beliefs
