"""Which variable changes fastest in the tables of a UAI file, since its writers disagree."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from jaxtyping import Float, Int

TableOrder = Literal["uai", "pgmpy", "pyagrum"]
TABLE_ORDERS: tuple[TableOrder, ...] = get_args(TableOrder)

Scopes = Int[np.ndarray, "factors arity"]
Tables = Float[np.ndarray, "factors *states"]

# How far from 1 a conditional distribution may sum, if its file was rounded to two decimals.
_ROUNDING = 0.03


def reordered(scopes: Scopes, tables: Tables, order: TableOrder, is_bayes: bool) -> Tables:
    """The tables that a program meant, from those that the standard order gives."""
    arity = scopes.shape[1]
    if order == "uai" or arity < 2 or (order == "pgmpy" and not is_bayes):
        return tables
    if order == "pgmpy":
        return _with_axes(tables, range(arity)[::-1])
    if is_bayes:
        return _with_axes(tables, [*range(arity - 1)[::-1], arity - 1])
    # In a Markov network of pyAgrum, the variable of the lowest number changes fastest.
    orders, which = np.unique(np.argsort(-scopes), axis=0, return_inverse=True)
    result = np.empty_like(tables)
    for index, axes in enumerate(orders):
        members = which.ravel() == index
        result[members] = _with_axes(tables[members], axes.tolist())
    return result


def _with_axes(tables: Tables, slowest_first: Sequence[int]) -> Tables:
    written = tables.reshape(len(tables), *(tables.shape[1 + axis] for axis in slowest_first))
    return written.transpose(0, *(1 + np.argsort(slowest_first)))


def differs(
    scopes: list[Scopes], energies: list[Tables], order: TableOrder, is_bayes: bool
) -> bool:
    """Whether `order` gives another model than the standard order."""
    return any(
        not np.array_equal(reordered(group, tables, order, is_bayes), tables)
        for group, tables in zip(scopes, energies, strict=True)
    )


def normalised_orders(scopes: list[Scopes], energies: list[Tables]) -> list[TableOrder]:
    """In which of the standard order and pgmpy's every table is a conditional distribution."""
    errors: dict[TableOrder, float] = {"uai": 0.0, "pgmpy": 0.0}
    for group, tables in zip(scopes, energies, strict=True):
        if group.shape[1]:
            with np.errstate(over="ignore"):
                weights = np.exp(-tables)
                for order, error in errors.items():
                    sums = reordered(group, weights, order, True).sum(axis=-1)
                    errors[order] = max(error, np.abs(sums - 1).max())
    # Rounding cannot explain an error that is many times that of the other order.
    allowed = min(_ROUNDING, 1e-6 + 4 * min(errors.values()))
    return [order for order, error in errors.items() if error <= allowed]
