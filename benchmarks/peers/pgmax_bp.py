"""PGMax's sum-product belief propagation, on a field and one group of factors."""

import itertools

import jax
import jax.extend.backend
import jax.numpy as jnp

# PGMax asks for a module that JAX has since moved.
jax.lib.xla_bridge = jax.extend.backend

import numpy as np  # noqa: E402
from pgmax import fgraph, fgroup, infer, vgroup  # noqa: E402


def marginals_function(scopes, variables, states, sweeps):
    """A jitted map from the energies [fields, tables] to the marginals after `sweeps`."""
    group = vgroup.NDVarArray(num_states=states, shape=(variables,))
    graph = fgraph.FactorGraph(variable_groups=group)
    names = group[:]
    members = [[names[variable] for variable in scope] for scope in scopes.tolist()]
    if scopes.shape[1] == 2:
        factors = fgroup.PairwiseFactorGroup(members, np.zeros((len(scopes), states, states)))
    else:
        configurations = np.array(list(itertools.product(range(states), repeat=scopes.shape[1])))
        factors = fgroup.EnumFactorGroup(members, configurations)
    graph.add_factors(factors)
    propagation = infer.build_inferer(graph.bp_state, backend="bp")
    start = propagation.init()

    @jax.jit
    def marginals(energies):
        fields, tables = energies
        arrays = infer.BPArrays(-tables.ravel(), jnp.asarray(start.ftov_msgs), -fields.ravel())
        arrays = propagation.run(arrays, num_iters=sweeps, damping=0.5, temperature=1.0)
        return infer.get_marginals(propagation.get_beliefs(arrays))[group]

    return marginals
