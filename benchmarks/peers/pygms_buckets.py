"""The upper bound of pyGMs' weighted mini-buckets."""

import warnings

import numpy as np

with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
    import pygms
    import pygms.wmb


def bound_function(structure, tables, order, entries, passes):
    """A call that builds the mini-buckets and tightens them. Building the model is left out."""
    variables = [pygms.Var(label, states) for label, states in enumerate(structure.states.tolist())]
    factors, constant = [pygms.Factor([variable], 0.0) for variable in variables], 0.0
    for scopes, group in zip(structure.scopes, tables, strict=True):
        for scope, table in zip(scopes, group, strict=True):
            if len(scope):
                # Its matching makes NaN of -inf.
                table = np.maximum(table, -1e3).transpose(np.argsort(scope))
                factors.append(pygms.Factor([variables[v] for v in sorted(scope)], table))
            else:
                constant += table
    model = pygms.GraphModel(factors, isLog=True)
    order = [*np.flatnonzero(structure.states == 1).tolist(), *order]

    def bound():
        buckets, best = pygms.wmb.WMB(model, order, sBound=entries, weights=1.0), np.inf
        with np.errstate(all="ignore"):
            for number in range(passes):
                if number:
                    buckets.msgBackward()
                best = min(best, buckets.msgForward(stepTheta=1.0, stepWeights=1.0))
        return best + constant

    return bound
