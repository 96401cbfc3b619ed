"""The model format of the UAI competitions."""

from array import array
from collections.abc import Iterator

import numpy as np

from jaxpot.models import factors as common
from jaxpot.models.factors import Group, Indices
from jaxpot.models.model import Model
from jaxpot.models.text import FilePath, Tokens, first, is_whole, spaced


def read_uai(path: FilePath) -> Model:
    _, tokens = Tokens.after_header(path, "MARKOV", "BAYES")
    variables = tokens.count("the number of variables")
    states = tokens.counts(variables, "the number of states of variable {}".format)
    names = np.arange(variables)
    common.check_states(tokens, states, 1 + names, "variable", names)
    groups = _read_scopes(tokens, states)
    starts = _find_tables(tokens, common.table_sizes(groups, states))
    tokens.warn_of_leftovers("the last table")
    energies = []
    for factors, scopes in groups:
        shape = states[scopes[0]]
        weights = common.windows(tokens.numbers, starts[factors], shape.prod())
        energies.append(common.to_energies(weights).reshape(-1, *shape))
    return Model([scopes for _, scopes in groups], states, energies)


def _read_scopes(tokens: Tokens, states: Indices) -> list[Group]:
    count = tokens.count("the number of factors")
    numbers, at, heads = tokens.numbers.data, tokens.position, array("q")
    # Each scope says where the next starts, so this loop is the one step that is not vectorised.
    lengths = {float(arity): 1 + arity for arity in range(common.MAX_ARITY + 1)}
    try:
        for _ in range(count):
            length = lengths[numbers[at]]
            heads.append(at)
            at += length
    except (IndexError, KeyError):
        pass
    starts = np.asarray(heads)
    arities = np.diff(starts, append=at) - 1
    factor, where = common.runs(starts + 1, arities)
    variables = tokens.numbers[where[where < len(numbers)]]
    if (bad := first(~is_whole(variables))) is not None:
        raise tokens.unexpected(where[bad], f"a variable of factor {factor[bad]}")
    if (bad := first(variables >= len(states))) is not None:
        raise tokens.error(
            f"factor {factor[bad]} names variable {variables[bad]:.0f}, "
            f"but there are {len(states)} variables",
            where[bad],
        )
    if at > len(numbers):
        raise tokens.error(
            f"file ends inside the scope of factor {factor[-1]}: expected {arities[-1]} "
            f"variables, found {len(numbers) - starts[-1] - 1}"
        )
    if len(starts) < count:
        raise common.arity_error(tokens, at, len(starts))
    tokens.position = at
    return common.group_by_shape(tokens, arities, variables.astype(int), where, states, "variable")


def _find_tables(tokens: Tokens, sizes: np.ndarray) -> Indices:
    """Check the tables, and give the position of the first entry of each."""
    numbers, start = tokens.numbers, tokens.position
    bounds = np.minimum(start + np.cumsum(np.append(0, 1 + sizes)), len(numbers) + 1).astype(int)
    heads = bounds[:-1][bounds[:-1] < len(numbers)]
    wrong = first(numbers[heads] != sizes[: len(heads)])
    # After a wrong size nothing is in its place, so only what comes before is judged.
    end = bounds[-1] if wrong is None else heads[wrong]
    if (bad := first(~common.is_weight(numbers[start:end]))) is not None:
        factor = int(np.searchsorted(heads, start + bad)) - 1
        raise common.weight_error(tokens, start + bad, factor, start + bad - heads[factor] - 1)
    if wrong is None and end > len(numbers):
        if bounds[len(heads)] > len(numbers):
            raise tokens.error(
                f"file ends inside the table of factor {len(heads) - 1}: expected "
                f"{sizes[len(heads) - 1]:.0f} entries, found {len(numbers) - heads[-1] - 1}"
            )
        wrong = len(heads)
    if wrong is not None:
        tokens.position = bounds[wrong]
        declared = tokens.count(f"the number of entries of factor {wrong}")
        raise tokens.error(
            f"factor {wrong} declares {declared} entries, but its scope needs {sizes[wrong]:.0f}",
            bounds[wrong],
        )
    tokens.position = int(end)
    return heads + 1


def format_uai(model: Model) -> Iterator[str]:
    yield f"MARKOV\n{len(model.states)}\n{spaced(model.states.tolist())}"
    yield f"{sum(map(len, model.scopes))}\n"
    for scopes in model.scopes:
        for scope in common.blocks(scopes):
            yield spaced([len(scope), *scope])
    for tables in model.energies:
        for weights in common.blocks(np.exp(-tables).reshape(len(tables), -1)):
            yield f"\n{len(weights)}\n{spaced(weights)}"
