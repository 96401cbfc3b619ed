"""Exact marginals by pyAgrum's junction tree."""

import numpy as np
import pyagrum as gum


def marginals_function(model):
    """A call that triangulates and sums. Building pyAgrum's model is left out of it."""
    # Observed and one-state variables are cut out first, which spares pyAgrum the evidence.
    fixed = np.where(model.states == 1, 0, model.evidence)
    factors = {(v,): np.zeros(model.states[v]) for v in np.flatnonzero(fixed < 0).tolist()}
    field = gum.MarkovRandomField()
    for (variable,) in factors:
        field.add(gum.RangeVariable(str(variable), "", 0, int(model.states[variable]) - 1))
    for scopes, tables in zip(model.scopes, model.energies, strict=True):
        for scope, table in zip(scopes, tables, strict=True):
            if len(free := scope[fixed[scope] < 0]):
                table = table[tuple(slice(None) if fixed[v] < 0 else fixed[v] for v in scope)]
                key = tuple(sorted(free.tolist()))
                factors[key] = factors.get(key, 0) + table.transpose(np.argsort(free))
    field.beginTopologyTransformation()
    for scope, table in factors.items():
        names = list(map(str, scope))
        factor = field.addFactor(names)
        axes = [names.index(name) for name in reversed(factor.names)]
        factor.fillWith(np.exp(table.min() - table).transpose(axes).ravel().tolist())
    field.endTopologyTransformation()

    def marginals():
        engine = gum.ShaferShenoyMRFInference(field)
        engine.makeInference()
        rows = np.equal.outer(fixed, np.arange(model.states.max())).astype(float)
        for variable in np.flatnonzero(fixed < 0):
            rows[variable, : model.states[variable]] = engine.posterior(str(variable)).toarray()
        return rows

    return marginals
