"""quimb's generalised belief propagation, on given clusters."""

import warnings

import numpy as np
import quimb.tensor as qtn

with warnings.catch_warnings(action="ignore"):
    from quimb.experimental.belief_propagation.hd1gbp import HD1GBP


def solve_function(model, clusters, tol):
    """A call that gives the marginals and ln Z. Making the tensor network is left out of it."""
    network = qtn.TensorNetwork(
        qtn.Tensor(np.exp(-table), list(map(str, scope)))
        for scopes, tables in zip(model.scopes, model.energies, strict=True)
        for scope, table in zip(scopes, np.asarray(tables, float), strict=True)
    )
    regions = []
    for cluster in clusters:
        names = set(map(str, cluster))
        near = set().union(*(network.ind_map[name] for name in names))
        regions.append([tid for tid in near if names.issuperset(network.tensor_map[tid].inds)])

    def solve():
        # Of dampings from 0.1 to 0.5, with DIIS and without, none takes fewer iterations.
        propagation = HD1GBP(network, regions, damping=0.4, diis=True, optimize="greedy")
        propagation.run(tol=tol, tol_rolling_diff=0)
        marginals = []
        for name in map(str, range(len(model.states))):
            region = min(propagation.rg.lookup[name], key=len)
            tensors = propagation.get_belief_tensors(region)
            weights = qtn.tensor_contract(*tensors, output_inds=[name], optimize="greedy").data
            marginals.append(weights / weights.sum())
        mantissa, exponent = propagation.contract(strip_exponent=True)
        return np.array(marginals), np.log(mantissa) + exponent * np.log(10)

    return solve
