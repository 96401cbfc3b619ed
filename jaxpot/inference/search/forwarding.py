"""`jax.jit` for the steps of a solve, whose results hold many of their arguments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Sources:
    """For each leaf of a result, its place among the arguments and then the new arrays."""

    structure: Any
    places: tuple[int, ...]


def jit_without_copies(function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit`, but an argument that is returned, or an array returned twice, is not copied."""

    @jax.jit
    @functools.wraps(function)
    def compiled(*arguments: P.args, **named: P.kwargs) -> tuple[list[Any], _Sources]:
        given = jax.tree.leaves((arguments, named))
        leaves, structure = jax.tree.flatten(function(*arguments, **named))
        places, new = {id(leaf): place for place, leaf in enumerate(given)}, []
        for leaf in leaves:
            if id(leaf) not in places:
                places[id(leaf)] = len(given) + len(new)
                new.append(leaf)
        return new, _Sources(structure, tuple(places[id(leaf)] for leaf in leaves))

    @functools.wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        new, sources = compiled(*arguments, **named)
        leaves = jax.tree.leaves((arguments, named)) + new
        return sources.structure.unflatten([leaves[place] for place in sources.places])

    return call
