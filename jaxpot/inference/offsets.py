"""Large constants in the tables, which change no marginal but would round the rest away."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxpot._errors import is_traced
from jaxpot.factors.kinds.factor import Factor
from jaxpot.inference.inputs import Energies, GivenEnergies
from jaxpot.inference.solution import Solution
from jaxpot.inference.status import Status

Method = TypeVar("Method", bound=Callable[..., Solution])

# A smaller offset costs the energies less than 4e-6 in float32, and stays where it is.
LARGE_OFFSET = 32.0


def host_offsets(table: Any) -> np.ndarray | None:
    """Each factor's offset, if the table has any and JAX is about to round it to float32."""
    if isinstance(table, jax.Array | Factor) or jax.dtypes.canonicalize_dtype(float) == np.float64:
        return None
    if not isinstance(table, np.ndarray) and is_traced(table):
        return None
    table = np.asarray(table)
    if table.dtype not in (np.float64, np.int64, np.int32) or not table.ndim or not table.size:
        return None
    # An offset shows in every entry, so one entry of each factor rules it out.
    if not (np.abs(table[:, *[0] * (table.ndim - 1)]) > LARGE_OFFSET).any():
        return None
    offsets = _offsets(np, table, 1)
    return offsets if offsets.any() else None


def centred_on_host(energies: GivenEnergies) -> tuple[GivenEnergies, float]:
    """The energies less their `host_offsets`, and the sum of those. Nothing is checked here."""
    if not isinstance(energies, Sequence):
        return energies, 0.0
    tables: list[Any] = list(energies)
    total = 0.0
    for number, offsets in enumerate(map(host_offsets, energies)):
        if offsets is not None:
            tables[number], total = tables[number] - offsets, total + float(offsets.sum())
    return tables, total


@jax.jit
def centred(energies: Energies, beta: Float[Array, ""]) -> tuple[Energies, Float[Array, ""]]:
    """The energies less the offsets that βh would suffer from, and their sum, as a constant."""
    groups, total = list(energies), jnp.zeros_like(beta)
    for number, table in enumerate(energies):
        if not isinstance(table, Factor):
            offsets = _offsets(jnp, *lax.stop_gradient((table, beta)))
            groups[number], total = table - offsets, total + jnp.sum(offsets)
    return groups, total


def with_offset(solution: Solution, offset: ArrayLike, beta: ArrayLike) -> Solution:
    """The solution of the model whose total energy is higher by `offset`."""
    dtype = solution.log_partition.dtype
    offset = jnp.where(solution.status == Status.IMPOSSIBLE, 0, jnp.asarray(offset, dtype))
    return dataclasses.replace(
        solution,
        log_partition=solution.log_partition - jnp.asarray(beta, dtype) * offset,
        free_energy=solution.free_energy + offset,
        energy=solution.energy + offset,
    )


def centres_host_energies(method: Method) -> Method:
    """Make `method(graph, energies, ..., beta)` work on energies that are `centred_on_host`."""

    @functools.wraps(method)
    def on_centred(graph: Any, energies: Any, *arguments: Any, **options: Any) -> Solution:
        energies, offset = centred_on_host(energies)
        solution = method(graph, energies, *arguments, **options)
        if not offset:
            return solution
        given = inspect.signature(method).bind(graph, energies, *arguments, **options)
        return with_offset(solution, offset, given.arguments.get("beta", 1.0))

    return cast(Method, on_centred)


def _offsets(xp: ModuleType, table: Any, beta: Any) -> Any:
    """Each factor's entry nearest to 0, if it is large. No entry loses digits to that one."""
    axes = tuple(range(1, table.ndim))
    above = xp.min(xp.where(table >= 0, table, xp.inf), axes, keepdims=True, initial=xp.inf)
    below = xp.min(xp.where(table < 0, -table, xp.inf), axes, keepdims=True, initial=xp.inf)
    nearest = xp.where(below < above, -below, above)
    return xp.where(xp.isfinite(nearest) & (xp.abs(beta * nearest) > LARGE_OFFSET), nearest, 0)
