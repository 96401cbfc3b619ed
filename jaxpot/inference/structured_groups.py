"""Which structured factors a call keeps as they are, and which it expands to tables."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxpot._errors import is_traced, require
from jaxpot.factors.expansion import all_expanded, expanded, from_marginals
from jaxpot.factors.kinds.factor import Factor, checked_factor, name_of, on_host
from jaxpot.factors.kinds.wrappers import Scaled
from jaxpot.inference.inputs import NEEDS_TABLES
from jaxpot.inference.solution import Solution
from jaxpot.regions.block_plans import StructuredGroups
from jaxpot.regions.fields import Field
from jaxpot.regions.graph import RegionGraph, checked_structure, with_structured

Method = TypeVar("Method", bound=Callable[..., Solution])

# Groups of one kind share a block, and so its compiled code, while padding adds at most this share
# to its messages, or this many.
PADDING_SHARE, FREE_PADDING = 0.15, 2**11
# A kind whose messages need β = 1 is expanded at any other β, up to this size.
MOST_EXPANDED_FOR_BETA = 2**24

_IN_A_CLUSTER = "With clusters, every factor needs a table; leave out clusters= to keep it as it is"
_SHARES_A_SCOPE = (
    "It needs tables since a factor has the same variables as another; drop the repeat, or give"
    " such factors a group of their own"
)


def has_structured(energies: Any) -> bool:
    return isinstance(energies, Sequence) and any(isinstance(x, Factor) for x in energies)


def is_one(beta: Any) -> bool:
    return not is_traced(beta) and np.ndim(beta) == 0 and bool(np.asarray(beta) == 1)


def fitted(
    graph: RegionGraph, energies: Sequence[Any], at_any_beta: Callable[..., Any] | None
) -> tuple[RegionGraph, list[Any]]:
    """A graph with a block for the factors that can do without tables, and the others expanded.

    Unless β is known to be 1, `at_any_beta` says what becomes of each group that could.
    """
    structure, poset = checked_structure(graph), graph.poset
    structure.check_group_count(energies)

    def fit(number: int, group: Any, shape: tuple[int, ...]) -> Any:
        if not isinstance(group, Factor):
            return group
        if number not in poset.own_regions:
            advice = _IN_A_CLUSTER if poset.closed else _SHARES_A_SCOPE
            return expanded(group, number, shape, advice)
        factor = checked_factor(group, number, shape)
        is_scaled = poset.reweighted or isinstance(factor, Scaled)
        rule = at_any_beta or (right_at_any_beta if is_scaled else None)
        return factor if rule is None else rule(factor, number, shape)

    groups = list(map(fit, range(len(energies)), energies, structure.table_shapes))
    return with_structured(graph, _blocks(groups, structure.table_shapes)), groups


def may_need_unit_beta(factor: Factor) -> bool:
    holds = on_host(factor)._holds_at_any_beta()
    return is_traced(holds) or not holds


def expanded_if_it_helps(factor: Factor, number: int, shape: tuple[int, ...]) -> Any:
    """Tables, if the kind's own messages may be only approximate and the tables are small."""
    is_small = math.prod(shape) <= MOST_EXPANDED_FOR_BETA
    return (
        expanded(factor, number, shape, "") if is_small and may_need_unit_beta(factor) else factor
    )


def right_at_any_beta(factor: Factor, number: int, shape: tuple[int, ...]) -> Any:
    """As `expanded_if_it_helps`, but messages that would be approximate are an error."""
    group = expanded_if_it_helps(factor, number, shape)
    message = (
        f"{name_of(factor, number)} is too large to expand, and has messages in closed form only at"
        " beta=1.0, given as a Python number, and with the default counting numbers"
    )
    return (
        require(factor, on_host(factor)._holds_at_any_beta(), message) if group is factor else group
    )


def takes_structured(method: Method) -> Method:
    """Make `method(graph, energies, ...)`, which sweeps, work on a graph that is `fitted`."""

    def prepare(graph: RegionGraph, energies: Any, given: dict[str, Any]) -> tuple:
        if isinstance(given.get("init"), Field) or callable(given.get("flux")):
            return _all_expanded(graph, energies, given)
        return fitted(
            graph, energies, None if is_one(given.get("beta", 1.0)) else right_at_any_beta
        )

    return _with_preparation(method, prepare)


def expands_structured(method: Method) -> Method:
    """Make `method(graph, energies, ...)`, which needs tables, take structured factors."""
    return _with_preparation(method, _all_expanded)


def _all_expanded(graph: RegionGraph, energies: Any, _: dict[str, Any]) -> tuple:
    return graph, all_expanded(graph, energies, NEEDS_TABLES)


def _with_preparation(method: Method, prepare: Callable[..., tuple]) -> Method:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def prepared(graph: Any, energies: Any, *arguments: Any, **options: Any) -> Solution:
        if not has_structured(energies):
            return method(graph, energies, *arguments, **options)
        given = signature.bind(graph, energies, *arguments, **options).arguments
        solution = method(*prepare(graph, energies, given), *arguments, **options)
        marginals = [
            from_marginals(group, found)
            if isinstance(group, Factor) and not isinstance(found, Factor)
            else found
            for group, found in zip(energies, solution.factor_marginals, strict=True)
        ]
        return dataclasses.replace(solution, factor_marginals=marginals)

    return cast(Method, prepared)


def _blocks(groups: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> StructuredGroups:
    """From the widest factors down, each group joins the last block of its kind if that pays."""
    blocks: list[list[int]] = []
    last_of_kind: dict[Any, list[int]] = {}
    numbers = (number for number, group in enumerate(groups) if isinstance(group, Factor))
    for number in sorted(numbers, key=lambda number: -len(shapes[number])):
        kind = jax.tree.structure(groups[number]), max(shapes[number][1:])
        block = last_of_kind.get(kind, []) if groups[number]._pads else []
        counts, arities = np.array([(shapes[k][0], len(shapes[k]) - 1) for k in [*block, number]]).T
        padding = counts @ (arities[0] - arities)
        if not block or padding > max(FREE_PADDING, PADDING_SHARE * (counts @ arities)):
            blocks.append(block := [])
        block.append(number)
        last_of_kind[kind] = block
    return tuple(map(tuple, blocks))
