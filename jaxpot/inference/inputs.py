"""Checks on the numbers that every kind of inference takes."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._backend.short_axes import any_of
from jaxpot._errors import is_traced
from jaxpot.checks import WrongType
from jaxpot.factors.expansion import expanded
from jaxpot.factors.kinds.factor import Factor, checked_factor
from jaxpot.regions.operators import Operators
from jaxpot.regions.structure import Structure, check_range
from jaxpot.regions.terms import Terms

T = TypeVar("T")
Energies = list[Float[Array, "factor *states"]]
# As the user gives them: for each group of scopes, its tables or a structured factor.
GivenEnergies = Sequence[ArrayLike | Factor]
Evidence = Mapping[int, ArrayLike] | ArrayLike | Sequence[int] | None

SMALL = 2**12
NEEDS_TABLES = (
    "This call needs tables; jp.solve, jp.diffuse and jp.most_probable(steps=) do without them"
)


class Inputs(NamedTuple):
    """A model on a region graph. The variables' `states` are there to check traced evidence."""

    operators: Operators
    terms: Terms
    energies: list[Any]
    beta: Float[Array, ""]
    evidence: Int[Array, " variable"] | None = None
    states: Int[ArrayLike, " variable"] | None = None


def checked_inputs(
    structure: Structure,
    energies: GivenEnergies,
    beta: ArrayLike,
    evidence: Evidence,
    in_shares: bool = False,
    keeps_structured: bool = False,
) -> tuple[list[Any], Float[Array, ""], Int[Array, " variable"] | None]:
    """The inputs as arrays of one float type, at least float32, after a check of their shapes.

    With `in_shares`, NumPy's arrays stay off the devices, and sharded ones stay as they are.
    Structured factors become tables, unless it `keeps_structured`.
    """
    structure.check_group_count(energies)
    # `jnp.asarray` would compile a copy for each shape.
    put: Any = np.asarray if in_shares else jax.device_put

    def checked(number: int, group: Any, shape: tuple[int, ...]) -> Any:
        if isinstance(group, Factor):
            if keeps_structured:
                return checked_factor(group, number, shape)
            group = expanded(group, number, shape, NEEDS_TABLES)
        if not isinstance(group, jax.Array):
            group = put(group) if type(group) is np.ndarray else jnp.asarray(group)
        both_empty = shape[0] == 0 and group.shape[:1] == (0,)
        if group.shape != shape and not both_empty:
            wanted = shape if len(shape) < 32 else f"{len(shape)} axes, or a kind from jp.factors"
            raise ValueError(
                f"energies[{number}] has shape {group.shape}, but its scopes need {wanted}"
                + _shape_advice(group.shape, shape)
            )
        # An empty group has no state counts, and a table with no entries cannot be reduced.
        return (
            group.reshape(0, *(max(size, 1) for size in group.shape[1:])) if both_empty else group
        )

    tables = list(map(checked, range(len(energies)), energies, structure.table_shapes))
    if np.ndim(beta) != 0:
        raise ValueError(f"beta has shape {np.shape(beta)}; use jax.vmap for several values")
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(jnp.result_type(float, *jax.tree.leaves(tables)), jnp.float32)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"energies must be real, not {dtype}")

    def as_floats(group: Any) -> Any:
        if isinstance(group, Factor):
            return gathered(group._as_type(dtype))
        return group if group.dtype == dtype else group.astype(dtype)

    tables = list(map(as_floats, tables))
    observed = _observed_states(structure, evidence)
    tables, observed = (tables, observed) if in_shares else gathered((tables, observed))
    observed = put(observed) if isinstance(observed, np.ndarray) else observed
    # For a Python number, `jnp.asarray` would take longer than a small solve.
    library: Any = np if isinstance(beta, int | float) else jnp
    return tables, library.asarray(beta, dtype), observed


def _shape_advice(given: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if given == wanted[1:]:
        return "; to give every factor this one table, use jp.factors.Shared(table)"
    if given[-len(wanted) :] == wanted:
        return "; use jax.vmap for a batch"
    return "; it must hold one table for each row of the scopes, along its first axis"


def checked_state(structure: Structure, state: Any, must_be: str) -> Int[ArrayLike, " variable"]:
    """A state of each variable. A traced one is only a hint, so it need not be in range."""
    array = state if is_traced(state) or isinstance(state, jax.Array) else np.asarray(state)
    wanted = f"{must_be} a state of each variable"
    if array.shape != (structure.variables,) or array.dtype.kind not in "iu":
        raise ValueError(
            f"{wanted}: {structure.variables} ints, not {array.dtype} of shape {array.shape}"
        )
    if not is_traced(array) and getattr(array, "is_fully_addressable", True):
        array = np.asarray(array)
        if (bad := np.flatnonzero((array < 0) | (array >= structure.states))).size:
            raise ValueError(f"{wanted}, but variable {bad[0]} has no state {array[bad[0]]}")
    return array.astype(np.int32)


def gathered(tree: T) -> T:
    """Whole on every device. JAX refuses to index an array whose type says that it is sharded."""

    def whole(array: Any) -> Any:
        sharding = jax.typeof(array).sharding
        if not any(sharding.spec):
            return array
        return jax.sharding.reshard(array, sharding.update(spec=jax.sharding.PartitionSpec()))

    return jax.tree.map(whole, tree)


def check_setting(name: str, value: ArrayLike, positive: bool = False) -> None:
    """Refuse a setting that is not one number, at least 0. A traced one is taken on trust."""
    if is_traced(value):
        return
    number = np.asarray(value)
    fits = number.ndim == 0 and number.dtype.kind in "iuf"
    if not (fits and (number > 0 if positive else number >= 0) and number < 2**31):
        bound = "above 0" if positive else "at least 0"
        error = ValueError if number.dtype.kind in "iuf" else WrongType
        raise error(f"{name} must be a number, {bound} and below 2^31, not {value!r}")


def invalid(
    states: Int[ArrayLike, " variable"] | None,
    energies: Energies,
    beta: Float[Array, ""],
    evidence: Int[Array, " variable"] | None,
) -> Bool[Array, ""]:
    """Whether the values, which may be traced, have what `Status.INVALID` describes."""
    # Each reduction adds code, so small tables share one.
    small = [table.ravel() for table in energies if table.size < SMALL]
    large = [table for table in energies if table.size >= SMALL]
    faults = [
        ~(table > -jnp.inf) for table in ([*large, jnp.concatenate(small)] if small else large)
    ]
    if evidence is not None and states is not None:
        faults.append((evidence < -1) | (evidence >= states))
    return any_of(faults) | ~jnp.isfinite(beta)


def _observed_states(structure: Structure, evidence: Evidence) -> Any:
    if evidence is None:
        return None
    # What is spread over several processes cannot be read here either.
    traced = is_traced(evidence) or not getattr(evidence, "is_fully_addressable", True)
    xp = jnp if traced else np
    if isinstance(evidence, Mapping):
        if not evidence:
            return None
        variables = np.array([operator.index(variable) for variable in evidence])
        check_range(variables, structure.variables, "evidence")
        # The last entry, -1, is what every variable without evidence reads.
        position = np.full(structure.variables, -1)
        position[variables] = np.arange(len(variables))
        observed = xp.asarray([*evidence.values(), -1])[position]
    else:
        observed = xp.asarray(evidence)
    if observed.shape != (structure.variables,) or observed.dtype.kind not in "iu":
        raise ValueError(
            f"evidence must map variables to whole-number states, or be {structure.variables} ints"
            f" with -1 for unobserved, but it gives {observed.dtype} of shape {observed.shape}"
        )
    if (
        not traced
        and (bad := np.flatnonzero((observed < -1) | (observed >= structure.states))).size
    ):
        raise ValueError(
            f"variable {bad[0]} has {structure.states[bad[0]]} states,"
            f" but is observed in state {observed[bad[0]]}"
        )
    return observed.astype(np.int32)
