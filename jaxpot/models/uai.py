"""The model format of the UAI competitions, with weights or, in `.LG` files, their logarithms."""

import re
from array import array
from collections.abc import Iterator

import numpy as np

from jaxpot.models import factors as common
from jaxpot.models.factors import Group, Indices
from jaxpot.models.model import Model
from jaxpot.models.storage import FilePath, read_text
from jaxpot.models.table_orders import TableOrder, differs, normalised_orders, reordered
from jaxpot.models.text import Tokens, first, is_whole, spaced


def read_uai(path: FilePath, order: TableOrder | None, logarithms: bool) -> Model:
    text = read_text(path)
    header, tokens = Tokens.after_header(path, text, "MARKOV", "BAYES")
    is_bayes = header == "BAYES"
    variables = tokens.count("the number of variables")
    states = tokens.counts(variables, "the number of states of variable {}".format)
    names = np.arange(variables)
    common.check_states(tokens, states, 1 + names, "variable", names)
    groups = _read_scopes(tokens, states)
    starts = _find_tables(tokens, common.table_sizes(groups, states), logarithms)
    tokens.warn_of_leftovers("the last table")
    energies = []
    for factors, scopes in groups:
        shape = states[scopes[0]]
        entries = common.windows(tokens.numbers, starts[factors], shape.prod()).reshape(-1, *shape)
        energies.append(0.0 - entries if logarithms else common.to_energies(entries))
    scopes = [scopes for _, scopes in groups]
    if order is None:
        if _has_pyagrum_comments(text, tokens, variables, starts, is_bayes):
            _refuse_if_ambiguous(tokens, scopes, energies, is_bayes)
        order = _order_by_sums(tokens, scopes, energies) if is_bayes else "uai"
    energies = [reordered(*group, order, is_bayes) for group in zip(scopes, energies, strict=True)]
    return Model(scopes, states, energies)


def _has_pyagrum_comments(
    text: str, tokens: Tokens, variables: int, tables: Indices, is_bayes: bool
) -> bool:
    """Whether each scope of a BAYES file is followed by a name, or a MARKOV file is pyAgrum's."""
    if "#" not in text or not len(tables):
        return False
    if not is_bayes:
        return "# nbr Factors" in text
    top, bottom = tokens.line(variables + 2), tokens.line(tables[0] - 2)
    lines = text.split("\n", bottom)[top - 1 : bottom]
    return sum(bool(re.match(r"\s*[^#\s][^#]*#", line)) for line in lines) == len(tables)


def _refuse_if_ambiguous(
    tokens: Tokens, scopes: list[np.ndarray], energies: list[np.ndarray], is_bayes: bool
) -> None:
    if differs(scopes, energies, "pyagrum", is_bayes):
        theirs, ours = "the lowest variable", "the last of the scope"
        if is_bayes:
            theirs, ours = "the child and then the first parent", "the child and then the last"
        raise tokens.error(
            f"the order of the tables is ambiguous. The comments are like pyAgrum's, in whose files"
            f" {theirs} changes fastest; in the UAI standard it is {ours}. Pass"
            ' table_order="pyagrum" or "uai" (--table-order)'
        )


def _order_by_sums(
    tokens: Tokens, scopes: list[np.ndarray], energies: list[np.ndarray]
) -> TableOrder:
    orders = normalised_orders(scopes, energies)
    if orders == ["pgmpy"]:
        tokens.warn(
            "read the tables in pgmpy's order, with the first variable changing fastest, since only"
            ' then do they sum to 1. To choose, pass table_order="pgmpy" or "uai" (--table-order)'
        )
        return "pgmpy"
    if "pgmpy" in orders and differs(scopes, energies, "pgmpy", True):
        tokens.warn(
            "read the tables in the standard order, but they sum to 1 in pgmpy's too. To choose,"
            ' pass table_order="uai" or "pgmpy" (--table-order)'
        )
    return "uai"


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


def _find_tables(tokens: Tokens, sizes: np.ndarray, logarithms: bool) -> Indices:
    """Check the tables, and give the position of the first entry of each."""
    numbers, start = tokens.numbers, tokens.position
    bounds = np.minimum(start + np.cumsum(np.append(0, 1 + sizes)), len(numbers) + 1).astype(int)
    heads = bounds[:-1][bounds[:-1] < len(numbers)]
    wrong = first(numbers[heads] != sizes[: len(heads)])
    # After a wrong size nothing is in its place, so only what comes before is judged.
    end = bounds[-1] if wrong is None else heads[wrong]
    entries = numbers[start:end]
    if (bad := first(~(entries < np.inf if logarithms else common.is_weight(entries)))) is not None:
        factor = int(np.searchsorted(heads, start + bad)) - 1
        entry = start + bad - heads[factor] - 1
        raise common.weight_error(tokens, start + bad, factor, entry, logarithms)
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


def format_uai(model: Model, logarithms: bool = False) -> Iterator[str]:
    yield f"MARKOV\n{len(model.states)}\n{spaced(model.states.tolist())}"
    yield f"{sum(map(len, model.scopes))}\n"
    for scopes in model.scopes:
        for scope in common.blocks(scopes):
            yield spaced([len(scope), *scope])
    for tables in model.energies:
        entries = 0.0 - tables if logarithms else np.exp(-tables)
        for row in common.blocks(entries.reshape(len(tables), -1)):
            yield f"\n{len(row)}\n{spaced(row)}"
