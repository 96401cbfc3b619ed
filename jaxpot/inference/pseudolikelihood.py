"""The pseudolikelihood, which needs no partition function."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpot._backend.short_axes import any_of
from jaxpot._errors import is_traced, require
from jaxpot.factors.forbidden import forbidden, is_forbidden, times
from jaxpot.factors.kinds.factor import Factor
from jaxpot.inference.inputs import GivenEnergies, checked_inputs, invalid
from jaxpot.inference.offsets import centred, centred_on_host
from jaxpot.inference.samples import Rows, checked_samples
from jaxpot.inference.status import MESSAGES, Status
from jaxpot.regions.graph import RegionGraph, checked_structure
from jaxpot.regions.structure import Structure

# Pairs go through one matrix if their tables fill this share of it.
DENSE_SHARE = 1 / 16
# Samples go in batches of about this many numbers.
BATCH_ENTRIES = 2**23


def log_pseudolikelihood(
    graph: RegionGraph,
    energies: GivenEnergies,
    data: Int[ArrayLike, "*sample variable"],
    *,
    beta: ArrayLike = 1.0,
) -> Float[Array, "*sample"]:
    r"""For each sample, $\sum_i \ln P(x_i \mid \text{all the other variables})$.

    It is exact and takes no inference, and with enough data its maximum is at the true couplings.
    That is how dense Potts models of proteins are fitted. No variable may be hidden. A sample that
    the model forbids gives -inf.

    >>> scopes, states, energies = jp.ising(jp.lattice((2,)), 0.5)
    >>> found = jp.log_pseudolikelihood(jp.RegionGraph(scopes, states), energies, np.array([0, 0]))
    >>> print(f"{found:.4f} {2 * jax.nn.log_sigmoid(1.0):.4f}")
    -0.6265 -0.6265
    """
    structure = checked_structure(graph)
    if not is_traced(data) and np.asarray(data).dtype.kind == "i" and np.min(data, initial=0) < 0:
        raise ValueError(
            "a pseudolikelihood needs the state of every variable, but data has a negative one;"
            " make a gap a state of its own, or use jp.log_likelihood"
        )
    energies, _ = centred_on_host(energies)
    energies, beta, _ = checked_inputs(structure, energies, beta, None, keeps_structured=True)
    samples = checked_samples(structure, data, hidden=False, throw=False)
    logs, is_valid = _log_pseudolikelihoods(structure, energies, beta, samples.rows)
    return samples.shaped(require(logs, is_valid, MESSAGES[Status.INVALID]))


class _Group(NamedTuple):
    """Factors of at least one variable: their tables, or their arranged module."""

    scopes: Int[np.ndarray, "factor arity"]
    states: tuple[int, ...]
    energies: Any

    @property
    def is_pair_table(self) -> bool:
        return len(self.states) == 2 and not isinstance(self.energies, Factor)


@functools.partial(jax.jit, static_argnums=0)
def _log_pseudolikelihoods(
    structure: Structure, energies: list[Any], beta: Array, rows: Rows
) -> tuple[Float[Array, " sample"], Array]:
    """Also whether the energies are valid."""
    groups = _groups(structure, centred(energies, beta)[0])
    tables = [group for group in energies if not isinstance(group, Factor)]
    faults = [~each.energies._is_valid() for each in groups if isinstance(each.energies, Factor)]
    is_valid = ~any_of([invalid(None, tables, beta, None), *faults])
    # A constant changes no conditional, unless it forbids everything.
    is_impossible = any_of(table == jnp.inf for table in tables if table.ndim == 1)

    shape, couplings = (structure.variables, int(structure.states.max(initial=1))), None
    pairs = [group for group in groups if group.is_pair_table]
    if 2 * sum(group.energies.size for group in pairs) >= DENSE_SHARE * math.prod(shape) ** 2 > 0:
        couplings = _coupling_matrix(pairs, beta, shape)
        groups = [group for group in groups if not group.is_pair_table]
    numbers, huge = lax.broadcasted_iota(jnp.int32, shape, 1), forbidden(beta.dtype)
    exists = numbers < structure.states[:, None].astype(np.int32)

    def of_sample(row: Int[Array, " variable"]) -> Array:
        is_chosen, local = numbers == row[:, None], jnp.where(exists, 0, huge).astype(beta.dtype)
        if couplings is not None:
            one_hot = is_chosen.ravel().astype(beta.dtype)
            local += jnp.matmul(one_hot, couplings, precision="highest").reshape(shape)
        for group in groups:
            terms = _with_one_changed(group, row[group.scopes.T]).astype(beta.dtype)
            local = local.at[group.scopes.T, : max(group.states)].add(times(beta, terms))
        own = jnp.sum(jnp.where(is_chosen, local, 0), axis=1, keepdims=True)
        # Softplus of the other states' weight keeps the digits of a probability near 1.
        others = jax.nn.logsumexp(jnp.where(is_chosen, -huge, own - local), axis=1)
        is_ruled_out = is_impossible | any_of([is_forbidden(own)])
        return jnp.where(is_ruled_out, -jnp.inf, -jnp.sum(jax.nn.softplus(others)))

    entries = sum(scopes.size * len(states) * max(states) for scopes, states, _ in groups)
    batch = max(1, BATCH_ENTRIES // (1 + math.prod(shape) + entries))
    if len(rows) <= batch:
        return jax.vmap(of_sample)(rows), is_valid
    return lax.map(jax.checkpoint(of_sample), rows, batch_size=batch), is_valid


def _groups(structure: Structure, energies: list[Any]) -> list[_Group]:
    def of(scopes: np.ndarray, shape: tuple[int, ...], own: Any) -> _Group:
        own = own._arranged(shape[0], shape[1:]) if isinstance(own, Factor) else own
        return _Group(scopes, shape[1:], own)

    groups = zip(structure.scopes, structure.table_shapes, energies, strict=True)
    return [of(*each) for each in groups if each[0].size]


def _coupling_matrix(pairs: list[_Group], beta: Array, shape: tuple[int, int]) -> Array:
    """The symmetric matrix of βh, with a row and a column for each state of each variable."""
    blocks = jnp.zeros((shape[0], shape[0], shape[1], shape[1]), beta.dtype)
    for scopes, (first, second), tables in pairs:
        blocks = blocks.at[*scopes.T, :first, :second].add(times(beta, tables))
    matrix = blocks.transpose(0, 2, 1, 3).reshape(math.prod(shape), -1)
    return matrix + matrix.T


def _with_one_changed(
    group: _Group, state: Int[Array, "arity factor"]
) -> Float[Array, "arity factor state"]:
    """Each factor's energy with each of its variables in each state, and the others as they are."""

    _, states, energies = group

    def energy(axis: Array, value: Array) -> Array:
        value = jnp.minimum(value, jnp.array(states, jnp.int32)[axis] - 1)
        changed = jnp.where(lax.broadcasted_iota(jnp.int32, state.shape, 0) == axis, value, state)
        if isinstance(energies, Factor):
            return energies._energy(changed, states)
        return energies[lax.iota(jnp.int32, len(energies)), *changed]

    each = jax.vmap(jax.vmap(energy, (None, 0), -1), (0, None))
    return each(lax.iota(jnp.int32, len(states)), lax.iota(jnp.int32, max(states)))
