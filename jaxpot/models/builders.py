"""Lattices, and Ising and Potts energies on any list of edges."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

if TYPE_CHECKING:
    from jax import Array

# JAX is imported inside the functions that need it, so that reading a file does not wait for it.


class Factors(NamedTuple):
    """A pairwise model, as the arguments of `Model`: the edges first, then every single variable.

    `RegionGraph` takes `scopes` and `states`, and `solve` takes `energies`. Whatever takes a
    `Model`, such as `infer`, takes this too.

    Attributes:
        scopes: the edges (edges, 2), and the variables (variables, 1).
        states: the number of states of every variable.
        energies: their tables, (edges, states, states) and (variables, states).

    >>> jp.ising(jp.lattice((3, 3)), couplings=0.4)
    Factors(variables=9, edges=12, states=2)
    """

    scopes: list[Int[np.ndarray, "factors arity"]]
    states: int
    energies: "list[Float[Array, 'factors *states']]"

    def __repr__(self) -> str:
        try:
            edges, variables = map(len, self.scopes)
        except (TypeError, ValueError):  # JAX rebuilds a pytree around any leaves.
            return f"Factors{tuple(self)}"
        return f"Factors(variables={variables}, edges={edges}, states={self.states})"


def lattice(
    shape: int | Sequence[int], periodic: bool | Sequence[bool] = False
) -> Int[np.ndarray, "edges 2"]:
    """The edges between nearest neighbours of a lattice, whose sites are numbered in C order.

    The edges along axis 0 come first. `periodic` may differ by axis. A side shorter than 3 does
    not wrap, since that would repeat an edge or join a site to itself.

    >>> jp.lattice((2, 2)).tolist()
    [[0, 2], [1, 3], [0, 1], [2, 3]]
    """
    sides = [operator.index(side) for side in np.atleast_1d(shape)]
    if not sides or min(sides) < 1:
        raise ValueError(f"a lattice needs sides of at least 1, got {shape}")
    if np.shape(periodic) not in ((), (len(sides),)):
        raise ValueError(f"periodic must be one bool, or one for each of the {len(sides)} axes")
    sites = np.arange(math.prod(sides)).reshape(sides)
    edges = []
    for axis, wraps in enumerate(np.broadcast_to(periodic, len(sides))):
        pairs = np.stack([sites, np.roll(sites, -1, axis)], axis=-1)
        if not wraps or sides[axis] < 3:
            pairs = np.delete(pairs, -1, axis)
        edges.append(pairs.reshape(-1, 2))
    return np.concatenate(edges)


def ising(edges: Any, couplings: Any, fields: Any = 0.0) -> Factors:
    r"""The energy $-\sum_{ij} J_{ij} s_i s_j - \sum_i B_i s_i$, where state 0 is $s = +1$.

    `couplings` is a number or one per edge, and `fields` a number or one per variable. With a
    single field, the variables are those up to the largest in `edges`. The energies are
    differentiable in both; under `jit`, close over `edges`.

    >>> scopes, states, energies = jp.ising(jp.lattice(2), couplings=0.5, fields=0.25)
    >>> print(energies[0][0], energies[1][0])
    [[-0.5  0.5]
     [ 0.5 -0.5]] [-0.25  0.25]
    """
    import jax.numpy as jnp

    fields = jnp.asarray(fields)
    if fields.ndim > 1:
        raise ValueError(f"fields has the shape {fields.shape}, expected () or (variables,)")
    scopes, couplings, fields = _broadcast(edges, couplings, jnp.stack([fields, -fields], axis=-1))
    equal = np.eye(2, dtype=bool)[None]
    return Factors(scopes, 2, [jnp.where(equal, -couplings, couplings), -fields])


def potts(edges: Any, couplings: Any, fields: Any = None, *, states: int | None = None) -> Factors:
    r"""The energy $-\sum_{ij} J_{ij} [x_i = x_j] - \sum_i B_i(x_i)$.

    `couplings` is a number or one per edge; -inf forbids equal neighbours. `fields` has the
    shape (variables, states) or (states,). Without fields, give `states`.

    >>> jp.potts(jp.lattice((4, 4)), couplings=1.0, states=3).energies[0].shape
    (24, 3, 3)
    """
    import jax.numpy as jnp

    if fields is None and states is None:
        raise ValueError("give fields or states, which say how many states a variable has")
    fields = jnp.asarray([0] * (states or 0) if fields is None else fields)
    if fields.ndim not in (1, 2) or not fields.shape[-1] or states not in (None, fields.shape[-1]):
        raise ValueError(
            f"fields has the shape {fields.shape}, expected (variables, states) or (states,) "
            f"with {states or 'at least 1'} states"
        )
    scopes, couplings, fields = _broadcast(edges, couplings, fields)
    equal = np.eye(fields.shape[1], dtype=bool)[None]
    return Factors(scopes, fields.shape[1], [jnp.where(equal, -couplings, 0), -fields])


def _broadcast(
    edges: Any, couplings: Any, fields: "Array"
) -> "tuple[list[np.ndarray], Array, Array]":
    """The scopes, couplings (edges, 1, 1) and fields (variables, states), in one float type."""
    import jax
    import jax.numpy as jnp

    edges = np.asarray(edges) if len(edges) else np.empty((0, 2), int)
    if edges.shape[1:] != (2,) or edges.dtype.kind not in "iu" or edges.min(initial=0) < 0:
        raise ValueError("edges must be an array of integers >= 0 with the shape (edges, 2)")
    needed = 1 + int(edges.max(initial=0))
    variables = len(fields) if fields.ndim == 2 else needed
    if variables < needed:
        raise ValueError(f"edges name variable {needed - 1}, but there are {variables} fields")
    couplings = jnp.asarray(couplings)
    if couplings.shape not in ((), (len(edges),)):
        raise ValueError(f"couplings has the shape {couplings.shape}, for {len(edges)} edges")
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(couplings, fields, float)
    return (
        [edges, np.arange(variables)[:, None]],
        jnp.broadcast_to(couplings.astype(dtype), len(edges))[:, None, None],
        jnp.broadcast_to(fields.astype(dtype), (variables, fields.shape[-1])),
    )
