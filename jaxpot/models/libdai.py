"""The factor graph format of libDAI."""

from array import array
from collections.abc import Iterator

import numpy as np

from jaxpot.models import factors as common
from jaxpot.models.factors import Indices
from jaxpot.models.model import Model
from jaxpot.models.storage import FilePath, read_text
from jaxpot.models.text import Tokens, first, is_whole, spaced

# Zeros are not listed, so the size of the file does not bound the size of its tables.
MAX_ENTRIES = 2**26


def read_fg(path: FilePath) -> Model:
    tokens = Tokens(path, read_text(path))
    heads, arities, listed = _find_factors(tokens)
    factor, at = common.runs(heads + 1, arities)
    named = _whole(tokens, at, factor, "a label")
    declared = _whole(tokens, at + arities[factor], factor, "a number of states")
    common.check_states(tokens, declared, at + arities[factor], "label", named)
    labels, earliest, variables = np.unique(named, return_index=True, return_inverse=True)
    states = declared[earliest]
    groups = common.group_by_shape(tokens, arities, variables, at, states, "label")
    if (bad := first(declared != states[variables])) is not None:
        other = earliest[variables[bad]]
        raise tokens.error(
            f"label {named[bad]} has {declared[other]} states in factor {factor[other]} "
            f"and {declared[bad]} in factor {factor[bad]}",
            at[bad] + arities[factor[bad]],
        )
    sizes = common.table_sizes(groups, states)
    if sizes.sum() > MAX_ENTRIES:
        raise tokens.error(f"the tables have {sizes.sum():.3g} entries, the limit is {MAX_ENTRIES}")
    sizes = sizes.astype(int)
    # The tables of a group lie together, so that it is a view of one array.
    order = np.concatenate([np.empty(0, int), *(factors for factors, _ in groups)])
    starts = np.empty_like(sizes)
    starts[order] = np.cumsum(sizes[order]) - sizes[order]
    flat = _read_entries(tokens, heads + 2 * arities + 2, listed, starts, sizes)
    tokens.warn_of_leftovers("the last table")
    energies = []
    for factors, scopes in groups:
        tables = flat[starts[factors[0]] :][: sizes[factors].sum()]
        energies.append(np.moveaxis(tables.reshape(-1, *states[scopes[0, ::-1]]).T, -1, 0))
    return Model([scopes for _, scopes in groups], states, energies, labels=labels)


def _find_factors(tokens: Tokens) -> tuple[Indices, Indices, Indices]:
    """The position, number of variables and number of listed entries of each factor."""
    count = tokens.count("the number of factors")
    numbers, at, found = tokens.numbers.data, tokens.position, array("q")
    arities = {float(arity): arity for arity in range(common.MAX_ARITY + 1)}
    for factor in range(count):
        if at >= len(numbers) or (arity := arities.get(numbers[at])) is None:
            raise common.arity_error(tokens, at, factor)
        middle = at + 1 + 2 * arity
        listed = float(numbers[middle]) if middle < len(numbers) else -1.0
        if not (listed.is_integer() and 0 <= listed <= (len(numbers) - middle - 1) // 2):
            raise _factor_error(tokens, at, arity, factor)
        found.extend((at, arity, int(listed)))
        at = middle + 1 + 2 * int(listed)
    tokens.position = at
    heads, arities, listed = np.reshape(found, (-1, 3)).T
    return heads, arities, listed


def _factor_error(tokens: Tokens, at: int, arity: int, factor: int) -> ValueError:
    """Why a factor does not end within the numbers of the file."""
    tokens.position = at + 1
    tokens.counts(arity, lambda _: f"a label of factor {factor}")
    tokens.counts(arity, lambda _: f"a number of states of factor {factor}")
    listed = tokens.count(f"the number of entries of factor {factor}")
    rest = tokens.numbers[tokens.position :]
    if not np.isnan(rest[-1:]).any():
        return tokens.error(
            f"file ends inside the table of factor {factor}: "
            f"expected {listed} entries, found {len(rest) // 2}"
        )
    if len(rest) % 2:
        return tokens.unexpected(len(tokens.numbers) - 1, f"an index of factor {factor}")
    return common.weight_error(tokens, len(tokens.numbers) - 1, factor, f"{rest[-2]:.0f}")


def _whole(tokens: Tokens, at: Indices, factor: Indices, what: str) -> Indices:
    values = tokens.numbers[at]
    if (bad := first(~is_whole(values))) is not None:
        raise tokens.unexpected(at[bad], f"{what} of factor {factor[bad]}")
    return values.astype(np.int64)


def _read_entries(
    tokens: Tokens, pairs: Indices, listed: Indices, starts: Indices, sizes: Indices
) -> np.ndarray:
    """The energies of all the tables, end to end."""
    factor, at = common.runs(pairs, listed, step=2)
    index, weights = _whole(tokens, at, factor, "an index"), tokens.numbers[at + 1]
    if (bad := first(index >= sizes[factor])) is not None:
        raise tokens.error(
            f"factor {factor[bad]} has {sizes[factor[bad]]} entries, but lists index {index[bad]}",
            at[bad],
        )
    if (bad := first(~common.is_weight(weights))) is not None:
        raise common.weight_error(tokens, at[bad] + 1, factor[bad], index[bad])
    places = starts[factor] + index
    order = np.argsort(places, kind="stable")
    if len(repeats := order[1:][np.diff(places[order]) == 0]):
        bad = int(repeats.min())
        raise tokens.error(f"factor {factor[bad]} lists index {index[bad]} twice", at[bad])
    energies = np.full(sizes.sum(), np.inf)
    energies[places] = common.to_energies(weights)
    return energies


def format_fg(model: Model) -> Iterator[str]:
    labels = np.arange(len(model.states)) if model.labels is None else model.labels
    groups = list(zip(model.scopes, model.energies, strict=True))
    # Only a factor can declare a variable.
    unused = np.ones(len(labels), bool)
    for scopes in model.scopes:
        unused[scopes] = False
    for states in np.unique(model.states[unused]):
        scopes = np.argwhere(unused & (model.states == states))
        groups.append((scopes, np.zeros((len(scopes), states))))
    if (entries := sum(tables.size for _, tables in groups)) > MAX_ENTRIES:
        raise ValueError(f"the tables have {entries} entries, the limit of .fg is {MAX_ENTRIES}")
    yield f"{sum(len(scopes) for scopes, _ in groups)}\n"
    for scopes, tables in groups:
        rows = np.exp(-tables).reshape(len(tables), -1, order="F")
        for scope, weights in zip(common.blocks(labels[scopes]), common.blocks(rows), strict=True):
            lines = [f"{index} {weight}\n" for index, weight in enumerate(weights) if weight]
            yield f"\n{len(scope)}\n{spaced(scope)}{spaced(tables.shape[1:])}{len(lines)}\n"
            yield from lines
