"""The networks of pgmpy and pyAgrum, as the arguments of a `Model`. Neither is imported."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpot.checks import WrongType
from jaxpot.models.names import Names

Table = tuple[Sequence[Any], np.ndarray]
"""The variables of a factor, and its weights with an axis for each."""


def from_pgmpy(network: Any) -> dict[str, Any]:
    if hasattr(network, "get_cpds") and not hasattr(network, "get_intra_edges"):
        factors = network.get_cpds()
        nodes, covered = list(network.nodes()), {cpd.variable for cpd in factors}
    elif hasattr(network, "get_factors"):
        factors = network.get_factors()
        covered = dict.fromkeys(variable for factor in factors for variable in factor.variables)
        # A factor graph's nodes include its factors, and a junction tree's are its cliques.
        nodes = list(network.nodes()) if hasattr(network, "to_factor_graph") else list(covered)
    else:
        raise WrongType(
            f"expected a Bayesian or Markov network of pgmpy, not a {type(network).__name__}"
        )
    if missing := [node for node in nodes if node not in covered]:
        raise ValueError(f"the network has no table for {missing[0]!r}")
    if not all(hasattr(factor, "state_names") for factor in factors):
        raise ValueError("every factor of the network must be a table of discrete variables")
    states = {}
    # A variable's own conditional table sets the order of its states.
    for factor in factors:
        if hasattr(factor, "variable"):
            states[factor.variable] = factor.state_names[factor.variable]
    for factor in factors:
        for variable in factor.variables:
            states.setdefault(variable, factor.state_names[variable])
    tables = [(factor.variables, _aligned(factor, states)) for factor in factors]
    return _arguments({node: states[node] for node in nodes}, tables)


def _aligned(factor: Any, states: Mapping[Any, Sequence[Any]]) -> np.ndarray:
    """The weights of a pgmpy factor, which may list a variable's states in an order of its own."""
    weights = np.asarray(factor.values, np.float64)
    for axis, variable in enumerate(factor.variables):
        own, common = list(factor.state_names[variable]), list(states[variable])
        if len(own) != len(common) or set(own) != set(common):
            raise ValueError(f"{variable!r} has the states {common} in one table, {own} in another")
        if own != common:
            weights = weights.take([own.index(state) for state in common], axis)
    return weights


def from_pyagrum(network: Any) -> dict[str, Any]:
    if hasattr(network, "cpt") and not hasattr(network, "utility"):
        tensors = [network.cpt(node) for node in sorted(network.nodes())]
    elif hasattr(network, "smallestFactorFromNode"):
        tensors = [network.factor(nodes) for nodes in sorted(network.factors(), key=sorted)]
    else:
        raise WrongType(
            f"expected a BayesNet or MarkovRandomField of pyAgrum, not a {type(network).__name__}"
        )
    variables = [network.variable(node) for node in sorted(network.nodes())]
    # The axes of the array are the tensor's variables, in reverse.
    tables = [
        ([tensor.variable(k).name() for k in reversed(range(tensor.nbrDim()))], tensor.toarray())
        for tensor in tensors
    ]
    return _arguments({variable.name(): variable.labels() for variable in variables}, tables)


def _arguments(states: Mapping[Any, Sequence[Any]], tables: Iterable[Table]) -> dict[str, Any]:
    numbers = {variable: number for number, variable in enumerate(states)}
    scopes, energies = defaultdict(list), defaultdict(list)
    for variables, weights in tables:
        if not np.all((weights >= 0) & (weights < np.inf)):
            raise ValueError(
                f"the table of {list(variables)} holds a weight that is not finite >= 0"
            )
        scopes[weights.shape].append([numbers[variable] for variable in variables])
        with np.errstate(divide="ignore"):
            energies[weights.shape].append(0.0 - np.log(weights))
    return {
        "scopes": list(scopes.values()),
        "states": [len(row) for row in states.values()],
        "energies": list(energies.values()),
        "names": Names(tuple(states), tuple(map(tuple, states.values()))),
    }
