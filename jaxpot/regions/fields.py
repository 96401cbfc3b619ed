"""Fields: a table on every region, or on every chain of regions."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpot._module import Module
from jaxpot.checks import check_type
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.layout import Layout
from jaxpot.regions.nerve import Key, nerve_of
from jaxpot.regions.operators import Operators, Slots, Tables, join
from jaxpot.regions.poset import Poset
from jaxpot.regions.structure import Structure


def _arithmetic(operation: Callable, reflected: bool = False) -> Callable[..., "Field"]:
    def method(self: "Field", other: "Field | ArrayLike") -> "Field":
        if isinstance(other, Field):
            other.check(self.layout, self.degree)
            other = other.values
        elif np.ndim(other) != 0:
            raise ValueError(f"a field combines with a field or a number, not {np.shape(other)}")
        return self.map(lambda own: operation(other, own) if reflected else operation(own, other))

    return method


@final
class Field(Module):
    r"""An element of $C_n$ or of its dual.

    It has a table on $a_n$ for each chain $a_0 \supset \dots \supset a_n$.
    Potentials, local energies and beliefs have degree 0, and fluxes degree 1. Observables and
    densities share this class, so the gradient in a field is a field. It is a pytree whose one
    leaf is `values`, with entrywise `+ - * / **`.

    `field[region]`, or `field[a, b, ...]` in higher degrees, is a table whose axes follow the
    variables as you name them. `dict(field)` has all the tables.

    >>> graph = jp.RegionGraph([[[0, 1]]], [3, 2])
    >>> h = jp.equilibria.Field.from_tables(graph, {1: [1.0, -1.0]})
    >>> print((2 * h)[1], h[0, 1].shape, h[1, 0].shape)
    [ 2. -2.] (3, 2) (2, 3)
    >>> jp.equilibria.Field.zeros(graph, degree=1).keys()
    [((0, 1), (0,)), ((0, 1), (1,))]
    """

    values: Float[Array, " entry"]
    layout: Layout = eqx.field(static=True)
    degree: int = eqx.field(static=True, default=0)

    def __check_init__(self) -> None:
        _check_counting(self.layout.poset)

    @staticmethod
    def zeros(graph: RegionGraph, degree: int = 0) -> "Field":
        """The field that is 0 everywhere."""
        return Field(jnp.zeros(_size(graph, degree)), graph.layout, degree)

    @staticmethod
    def normal(graph: RegionGraph, key: PRNGKeyArray, degree: int = 0) -> "Field":
        """A field of independent standard normal entries."""
        return Field(jax.random.normal(key, (_size(graph, degree),)), graph.layout, degree)

    @staticmethod
    def from_tables(
        graph: RegionGraph, tables: Mapping[Key, ArrayLike | Sequence], degree: int = 0
    ) -> "Field":
        """The sum of these tables, each on the region or chain that its key names."""
        zeros = Field.zeros(graph, degree)
        places = [nerve_of(graph.layout).locate(degree, key) for key in tables]
        arrays = [jnp.asarray(table) for table in tables.values()]
        for key, place, array in zip(tables, places, arrays, strict=True):
            if array.shape != place.shape:
                raise ValueError(f"the table of {key} has shape {array.shape}, not {place.shape}")
        if not arrays:
            return zeros
        joined = np.concatenate([place.ravel() for place in places])
        return zeros.map(lambda values: values.at[joined].add(join(arrays)))

    def map(self, function: Callable[[Array], Array]) -> "Field":
        """Apply an entrywise function, as in `p.map(jnp.log)`."""
        return Field(function(self.values), self.layout, self.degree)

    def keys(self) -> list[Key]:
        """The regions, or in higher degrees the chains of regions."""
        nerve = nerve_of(self.layout)
        regions: list = list(nerve.number_of_region)
        if self.degree == 0:
            return regions
        return [tuple(regions[a] for a in chain) for chain in nerve.chains(self.degree).tolist()]

    def check(self, layout: Layout, degree: int | None = None) -> None:
        """Refuse a field of another graph or degree."""
        if self.layout != layout:
            raise ValueError("this field belongs to another region graph")
        if degree not in (None, self.degree):
            raise ValueError(f"expected a field of degree {degree}, not {self.degree}")

    def __getitem__(self, key: Key) -> Float[Array, "*states"]:
        return self.values[..., nerve_of(self.layout).locate(self.degree, key)]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.keys())

    def __neg__(self) -> "Field":
        return self.map(operator.neg)

    def __repr__(self) -> str:
        return f"Field(degree {self.degree}, {eqx.tree_pformat(self.values)})"

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __pow__ = _arithmetic(operator.pow)
    # Makes NumPy's scalars defer to the methods above.
    __array_ufunc__ = None


def mobius_structure(graph: RegionGraph) -> Structure:
    """`checked_structure`, for the theory that holds only with the Möbius counting numbers."""
    structure = checked_structure(graph)
    _check_counting(graph.poset)
    return structure


def _check_counting(poset: Poset) -> None:
    if poset.reweighted:
        raise ValueError(
            "fields, and all of jp.equilibria, are for the Möbius counting numbers; build the graph"
            " without counting="
        )


def values_of(graph: RegionGraph, field: Field, degree: int | None) -> Float[Array, " entry"]:
    """The entries of one field on this graph, in this degree or in any."""
    advice = "jp.equilibria.potential(graph, energies) makes one from a model's energies"
    check_type(field, Field, "a Field", advice)
    field.check(graph.layout, degree)
    if field.values.ndim != 1:
        raise ValueError("this is a batch of fields; use jax.vmap")
    is_float = jnp.issubdtype(field.values.dtype, jnp.inexact)
    return field.values.astype(field.values.dtype if is_float else float)


def as_tables(graph: RegionGraph, field: Field) -> Tables:
    shapes = [block.shape for block in graph.operators.blocks]
    return split(values_of(graph, field, 0), shapes)


def of_tables(graph: RegionGraph, tables: Sequence[Array]) -> Field:
    return Field(join(tables), graph.layout)


def as_slots(graph: RegionGraph, field: Field) -> Slots:
    values = values_of(graph, field, 1)
    if (present := _present(graph.operators)) is not None:
        values = jnp.where(present, values[jnp.cumsum(present) - 1], 0)
    return split(values, [block.source.shape for block in graph.operators.outer])


def of_slots(graph: RegionGraph, slots: Sequence[Array]) -> Field:
    values = join(slots) if slots else jnp.zeros(0)
    if (present := _present(graph.operators)) is not None:
        values = values[jnp.flatnonzero(present, size=_size(graph, 1))]
    return Field(values, graph.layout, 1)


def _present(operators: Operators) -> Array | None:
    if not any(block.is_padded for block in operators.outer):
        return None
    return join([block.pad(jnp.ones(block.source.shape)) > 0 for block in operators.outer])


def split(values: Array, shapes: list[tuple[int, ...]]) -> tuple[Array, ...]:
    """Undo `join`."""
    ends = np.cumsum([math.prod(shape) for shape in shapes], dtype=int)
    return tuple(map(jnp.reshape, jnp.split(values, ends[:-1]), shapes))


def _size(graph: RegionGraph, degree: int) -> int:
    if not isinstance(degree, int) or degree < 0:
        raise ValueError(f"a degree is a whole number, at least 0, not {degree!r}")
    return nerve_of(graph.layout).size(degree)
