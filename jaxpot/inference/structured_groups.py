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
from jaxpot.factors.expansion import expanded, from_marginals
from jaxpot.factors.kinds.factor import Factor, checked_factor, name_of, on_host
from jaxpot.factors.kinds.wrappers import Scaled
from jaxpot.inference.inputs import NEEDS_TABLES, check_group_count
from jaxpot.inference.solution import Solution
from jaxpot.regions.block_plans import StructuredGroups
from jaxpot.regions.fields import Field
from jaxpot.regions.graph import RegionGraph, checked_structure, with_structured

Method = TypeVar("Method", bound=Callable[..., Solution])

# Groups of one kind share a block, and so its compiled code, while padding adds at most this share
# to its messages, or this many.
PADDING_SHARE, FREE_PADDING = 0.25, 2**11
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
    graph: RegionGraph, energies: Sequence[Any], is_unit_beta: bool, is_heuristic: bool = False
) -> tuple[RegionGraph, list[Any]]:
    """A graph with a block for the factors that can do without tables, and the others expanded.

    If the method `is_heuristic`, messages that are only approximate at this β will do.
    """
    structure = checked_structure(graph)
    check_group_count(structure, energies)
    groups, poset = list(energies), graph.poset
    for number, (factor, shape) in enumerate(zip(energies, structure.table_shapes, strict=True)):
        if not isinstance(factor, Factor):
            continue
        if number not in poset.own_regions:
            advice = _IN_A_CLUSTER if poset.closed else _SHARES_A_SCOPE
            groups[number] = expanded(factor, number, shape, advice)
            continue
        groups[number] = factor = checked_factor(factor, number, shape)
        if is_unit_beta and not poset.reweighted and not isinstance(factor, Scaled):
            continue
        holds = on_host(factor)._holds_at_any_beta()
        if math.prod(shape) <= MOST_EXPANDED_FOR_BETA and (is_traced(holds) or not holds):
            groups[number] = expanded(factor, number, shape, "")
        elif holds is not True and not is_heuristic:
            message = (
                f"{name_of(factor, number)} is too large to expand, and has messages in closed form"
                " only at beta=1.0, given as a Python number, and with the default counting numbers"
            )
            groups[number] = require(factor, holds, message)
    return with_structured(graph, _blocks(groups, structure.table_shapes)), groups


def takes_structured(method: Method) -> Method:
    """Make `method(graph, energies, ...)`, which sweeps, work on a graph that is `fitted`."""

    def prepare(graph: RegionGraph, energies: Any, given: dict[str, Any]) -> tuple:
        if isinstance(given.get("init"), Field) or callable(given.get("flux")):
            return _all_expanded(graph, energies, given)
        return fitted(graph, energies, is_one(given.get("beta", 1.0)))

    return _with_preparation(method, prepare)


def expands_structured(method: Method) -> Method:
    """Make `method(graph, energies, ...)`, which needs tables, take structured factors."""
    return _with_preparation(method, _all_expanded)


def _all_expanded(graph: RegionGraph, energies: Any, _: dict[str, Any]) -> tuple:
    structure = checked_structure(graph)
    check_group_count(structure, energies)
    return graph, [
        expanded(group, number, shape, NEEDS_TABLES) if isinstance(group, Factor) else group
        for number, (group, shape) in enumerate(zip(energies, structure.table_shapes, strict=True))
    ]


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
