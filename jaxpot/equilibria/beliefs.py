"""The Gibbs map, the test of consistency, and the marginals of consistent beliefs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpot._errors import require
from jaxpot.factors.forbidden import forbidden
from jaxpot.inference.solvers.convergence import default_tolerance
from jaxpot.regions import calculus
from jaxpot.regions.fields import Field, as_tables, of_tables, values_of
from jaxpot.regions.graph import RegionGraph
from jaxpot.regions.operators import Tables

MAX_GLOBAL_STATES = 2**24


@jax.jit
def gibbs(graph: RegionGraph, energies: Field, beta: ArrayLike = 1.0) -> Field:
    r"""The Gibbs map $\rho^\beta(V)_a = e^{-\beta V_a} / \sum e^{-\beta V_a}$.

    >>> eq, graph = jp.equilibria, jp.RegionGraph([[[0, 1]]], 2)
    >>> print(eq.gibbs(graph, eq.Field.from_tables(graph, {0: [0.0, jnp.inf]}))[0])
    [1. 0.]
    """
    return of_tables(graph, log_gibbs(graph, energies, beta)[0]).map(jnp.exp)


def log_gibbs(graph: RegionGraph, energies: Field, beta: ArrayLike) -> tuple[Tables, Tables]:
    """The log-beliefs, and each region's ln Z, with an array for each block."""
    if np.ndim(beta) != 0:
        raise ValueError(f"beta has shape {np.shape(beta)}; use jax.vmap for several values")
    logs, totals = [], []
    for block, table in zip(graph.operators.blocks, as_tables(graph, energies), strict=True):
        excluded = jnp.isposinf(table)
        scores = jnp.where(excluded, -forbidden(table.dtype), jnp.where(excluded, 0, -table) * beta)
        # Adding the logarithm of the sum to large scores would round it away.
        top = jax.lax.stop_gradient(block.total(scores, "max"))
        scores -= block.on_tables(top)
        rest = block.total(scores, "logsumexp")
        logs.append(scores - block.on_tables(rest))
        totals.append(top + rest)
    return tuple(logs), tuple(totals)


@jax.jit
def consistent(graph: RegionGraph, beliefs: Field, tol: ArrayLike | None = None) -> Bool[Array, ""]:
    """Whether the beliefs are probabilities with $dp = 0$, to within `tol` in every entry.

    The default is 100 times the tolerance of `solve`, which accepts all that `solve` returns.

    >>> eq, graph = jp.equilibria, jp.RegionGraph([[[0, 1]]], 2)
    >>> p = eq.Field.from_tables(graph, {(0, 1): np.eye(2) / 2, 0: [0.5, 0.5], 1: [0.5, 0.5]})
    >>> print(eq.consistent(graph, p), eq.consistent(graph, 2 * p))
    True False
    """
    values = values_of(graph, beliefs, 0)
    errors = calculus.d(graph, beliefs), calculus.table_sums(graph, beliefs) - 1
    tol = 100 * default_tolerance(values.dtype) if tol is None else tol
    worst = jnp.stack([jnp.abs(error.values).max(initial=0) for error in errors]).max()
    return (worst <= tol) & jnp.all(values >= -jnp.asarray(tol))


@jax.jit
def marginals(graph: RegionGraph, beliefs: Field) -> Float[Array, "variable state"]:
    """The marginal of each variable in the smallest region that holds it, padded with zeros.

    >>> eq, graph = jp.equilibria, jp.RegionGraph([[[0, 1]]], 2)
    >>> print(eq.marginals(graph, eq.Field.from_tables(graph, {0: [1.0, 0.0], 1: [0.5, 0.5]})))
    [[1.  0. ]
     [0.5 0.5]]
    """
    tables = as_tables(graph, beliefs)
    like = [jnp.zeros(shape, tables[0].dtype) for shape in graph.terms.shapes]
    return graph.terms.marginals(tables, like)[-1].T


def global_measure(graph: RegionGraph, beliefs: Field) -> Float[Array, "*states"]:
    r"""A signed measure on all the variables whose marginals are these consistent beliefs.

    It is $u + \sum_a c_a (p_a \otimes u - u)$, where $u$ is uniform, and has one axis per variable.
    It can be negative, whether or not some other extension is a probability.

    >>> eq, graph = jp.equilibria, jp.RegionGraph([[[0, 1]]], 2)
    >>> p = eq.Field.from_tables(graph, {(0, 1): np.eye(2) / 2, 0: [0.5, 0.5], 1: [0.5, 0.5]})
    >>> print(eq.global_measure(graph, p))
    [[0.5 0. ]
     [0.  0.5]]
    """
    states = graph.structure.states.tolist()
    if len(states) > 32 or math.prod(states) > MAX_GLOBAL_STATES:
        raise ValueError(
            f"the model has {len(states)} variables and 2^{np.log2(states).sum():.0f} states;"
            " the limits for a global measure are 32 and 2^24"
        )
    members = graph.poset.regions.astype(int)
    overlaps = (members @ members.T).tocoo()
    if not graph.poset.closed and (overlaps.data[overlaps.row != overlaps.col] > 1).any():
        raise ValueError(
            "two factors share several variables, on which their beliefs need not agree;"
            " close the regions under intersection with clusters=[]"
        )
    error = ValueError("only consistent beliefs extend to a global measure, and these are not")
    return _extend(graph, require(beliefs, consistent(graph, beliefs), error, throw=True))


@jax.jit
def _extend(graph: RegionGraph, beliefs: Field) -> Float[Array, "*states"]:
    states, counting = graph.structure.states.tolist(), graph.poset.counting.astype(int).tolist()
    measure = jnp.full(states, 1 - sum(counting), beliefs.values.dtype)
    for region, count in zip(graph.regions, counting, strict=True):
        shape = [size if variable in region else 1 for variable, size in enumerate(states)]
        measure += count * math.prod(shape) * beliefs[region].reshape(shape)
    return measure / math.prod(states)
