"""PGMax's sum-product belief propagation, on a field and one group of factors."""

import gc
import itertools

import jax
import jax.extend.backend
import jax.numpy as jnp

# PGMax asks for a module that JAX has since moved.
jax.lib.xla_bridge = jax.extend.backend

import numpy as np  # noqa: E402
from pgmax import fgraph, fgroup, infer, vgroup  # noqa: E402


def build(scopes, variables, states):
    """The variables, the inferer and the first messages. PGMax takes scopes only as tuples."""
    # The collector would walk those millions of tuples again and again, for nothing.
    gc.disable()
    try:
        group = vgroup.NDVarArray(num_states=states, shape=(variables,))
        graph = fgraph.FactorGraph(variable_groups=group)
        # Python's ints hash faster than the NumPy ones of `group[:]`.
        names = list(zip(group.variable_hashes.tolist(), itertools.repeat(states)))
        members = list(zip(*(map(names.__getitem__, x) for x in scopes.T.tolist()), strict=True))
        if scopes.shape[1] == 2:
            factors = fgroup.PairwiseFactorGroup(members, np.zeros((states, states)))
        else:
            configurations = itertools.product(range(states), repeat=scopes.shape[1])
            factors = fgroup.EnumFactorGroup(members, np.array(list(configurations)))
        graph.add_factors(factors)
        propagation = infer.build_inferer(graph.bp_state, backend="bp")
        return group, propagation, jnp.asarray(graph.bp_state.ftov_msgs.value)
    finally:
        gc.enable()


def marginals_function(scopes, variables, states, sweeps, damping=0.5):
    """A jitted map from the energies [fields, tables] to the marginals after `sweeps`."""
    group, propagation, start = build(scopes, variables, states)

    @jax.jit
    def marginals(energies):
        fields, tables = energies
        arrays = infer.BPArrays(-tables.ravel(), start, -fields.ravel())
        arrays = propagation.run(arrays, num_iters=sweeps, damping=damping, temperature=1.0)
        return infer.get_marginals(propagation.get_beliefs(arrays))[group]

    return marginals


def or_marginals_function(scopes, variables, sweeps):
    """A jitted map from the fields to the marginals. Each scope ends on the OR of the rest."""
    group = vgroup.NDVarArray(num_states=2, shape=(variables,))
    graph = fgraph.FactorGraph(variable_groups=group)
    graph.add_factors(fgroup.ORFactorGroup([[group[k] for k in scope] for scope in scopes]))
    propagation = infer.build_inferer(graph.bp_state, backend="bp")

    @jax.jit
    def marginals(fields):
        arrays = propagation.init(evidence_updates={group: -fields})
        arrays = propagation.run(arrays, num_iters=sweeps, damping=0.5, temperature=1.0)
        return infer.get_marginals(propagation.get_beliefs(arrays))[group]

    return marginals


def forget():
    """Empty the caches in which PGMax keeps every graph that it has built."""
    fgraph.FactorGraph.compute_offsets.cache_clear()
    for kind in fgraph.FactorGraph, fgroup.FactorGroup, vgroup.VarGroup, vgroup.NDVarArray:
        for attribute in vars(kind).values():
            if hasattr(getter := getattr(attribute, "fget", None), "cache_clear"):
                getter.cache_clear()
