"""Run a solver on each device's own block of the scores.

Left to the compiler, a loop that runs until every row has converged would ask all the devices in
each pass. Here each device stops when its own rows have. The solvers sit inside the derivative
rules, so nothing in this file is ever differentiated.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxpot._backend.tuning import is_tuned, optional

T = TypeVar("T")
# For each axis of an array, the axis of the scores that it runs along (from the end), or None.
Axes = tuple[int | None, ...]


def may_be_split(x: Array) -> bool:
    """Whether `x` lies on several devices, along axes of a mesh that `on_shards` can take over."""
    mesh = jax.typeof(x).sharding.mesh
    # The compiler cannot hand over automatic axes from inside a `shard_map`.
    names = mesh.explicit_axes or (() if mesh.manual_axes else mesh.auto_axes)
    return any(mesh.shape[name] > 1 for name in names)


def partly_automatic(x: Array) -> bool:
    """Whether the compiler may still split `x` inside `on_shards`, on a mesh of mixed axes."""
    mesh = jax.typeof(x).sharding.mesh
    return 0 < len(mesh.auto_axes) < len(mesh.axis_names)


def split_like(scores: Array, tree: T) -> T:
    """Give arrays that broadcast to the scores their explicit sharding, so that none is whole."""
    sharding = jax.typeof(scores).sharding
    if not sharding.mesh.explicit_axes:
        return tree
    names = dict(zip(_axes(scores), sharding.spec, strict=True))
    return jax.tree.map(
        lambda x: jax.sharding.reshard(x, sharding.update(spec=_spec(_axes(x), names))), tree
    )


def with_automatic_axes(
    function: Callable[..., Array], arguments: tuple, spec: PartitionSpec
) -> Array:
    """`function(*arguments)`, in which the compiler chooses what explicit axes would have to state.

    `spec` is the sharding of the result, if any argument has explicit axes.
    """
    arrays, rest = eqx.partition(arguments, eqx.is_array)
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    automatic: Callable = jax.sharding.auto_axes(
        lambda arrays: function(*eqx.combine(arrays, rest)),
        axes=mesh.explicit_axes,
        out_sharding=spec,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return automatic(arrays)


def take_from_whole(table: Array, index: Array) -> Array:
    """`table[index]` for indices in range, split over devices as `index` is."""
    sharding = jax.typeof(index).sharding
    out_sharding = sharding if sharding.mesh.explicit_axes else None
    return table.at[index].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=out_sharding
    )


def on_shards(solver: Callable[..., T], blocks: Any, axis: int, whole: Any = None) -> T:
    """`solver(blocks, whole, axis_names)`, on each device by itself.

    The first leaf of `blocks` is the scores. Its other leaves and the results broadcast to them,
    and are split as they are. Every device gets all of `whole`. `axis_names` are the mesh axes
    that split `axis`, which the solver must reduce over.
    """
    arrays, rest = eqx.partition((blocks, whole), eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def nested(axis_names: tuple, *leaves: Array) -> T:
        return solver(*eqx.combine(structure.unflatten(leaves), rest), axis_names)

    def flat(axis_names: tuple, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(nested(axis_names, *leaves))

    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    results, tree = jax.tree.flatten(jax.eval_shape(partial(nested, ()), *shapes))
    inputs = [_axes(x) for x in jax.tree.leaves(arrays[0])]
    inputs += [(None,) * x.ndim for x in jax.tree.leaves(arrays[1])]
    along = axis - leaves[0].ndim if axis >= 0 else axis
    return tree.unflatten(_run(flat, _AxisMap(inputs, list(map(_axes, results)), along), leaves))


class _AxisMap(NamedTuple):
    """How a solver's arguments, of which the scores are first, line up with its results."""

    inputs: list[Axes]
    outputs: list[Axes]
    along: int

    def split(self, spec: Iterable) -> tuple[tuple, list[PartitionSpec], list[PartitionSpec]]:
        """Given the scores' sharding: the names that split `along`, and that of every array."""
        names = dict(zip(self.inputs[0], spec, strict=True))
        inputs, outputs = ([_spec(axes, names) for axes in side] for side in self[:2])
        return _tuple(names.get(self.along)), inputs, outputs

    def batched(self, flags: list[bool], size: int) -> "_AxisMap":
        """With one more axis in front of the flagged arguments, and of every result."""
        taken = [self.along, *(i for axes in self.inputs for i in axes if i)]
        new = None if size == 1 else min(taken) - 1
        inputs = [(new,) * flag + axes for axes, flag in zip(self.inputs, flags, strict=True)]
        return _AxisMap(inputs, [(new, *axes) for axes in self.outputs], self.along)


def _run(solver: Callable, axis_map: _AxisMap, leaves: Sequence[Array]) -> list[Array]:
    """`vmap` hides an axis that may be sharded too. Its rule here brings that axis back."""
    mesh = jax.typeof(leaves[0]).sharding.mesh
    run = custom_vmap(
        partial(_by_type if mesh.explicit_axes else _by_compiler, solver, axis_map, mesh)
    )

    @run.def_vmap
    def mapped(size: int, flags: list[list[bool]], leaves: list[Array]) -> tuple[list, list[bool]]:
        def batch(axis_names: tuple, *leaves: Array) -> list[Array]:
            axes = tuple(0 if flag else None for flag in flags[0])
            return jax.vmap(partial(solver, axis_names), axes)(*leaves)

        # The scores must have the new axis, as their sharding is everyone's.
        leaves[0] = leaves[0] if flags[0][0] else lax.broadcast(leaves[0], (size,))
        flags[0][0] = True
        return _run(batch, axis_map.batched(flags[0], size), leaves), [True] * len(axis_map.outputs)

    return run(list(leaves))


def _by_type(solver: Callable, axis_map: _AxisMap, mesh: AbstractMesh, leaves: list) -> list[Array]:
    """On explicit axes, the type of the scores says how they are split."""
    spec = jax.typeof(leaves[0]).sharding.spec
    axis_names, inputs, outputs = axis_map.split(spec)
    run = partial(solver, axis_names)
    if names := {name for part in spec for name in _tuple(part)}:
        run = jax.shard_map(
            run,
            mesh=mesh,
            in_specs=tuple(inputs),
            out_specs=outputs,
            axis_names=names,
            check_vma=False,
        )
    return run(*jax.sharding.reshard(leaves, [NamedSharding(mesh, spec) for spec in inputs]))


def _by_compiler(
    solver: Callable, axis_map: _AxisMap, mesh: AbstractMesh, leaves: list
) -> list[Array]:
    """On automatic axes, that is known only once the compiler has chosen."""
    custom_partitioning = optional("jax.experimental.custom_partitioning", "custom_partitioning")
    if custom_partitioning is None or not is_tuned():
        return solver((), *leaves)

    def partition(_: Mesh, arguments: tuple, results: list) -> tuple:
        fine, spec = _refined(mesh, arguments[0])
        axis_names, *specs = axis_map.split(spec)
        inputs, outputs = ([NamedSharding(fine, spec) for spec in side] for side in specs)
        return fine, partial(solver, axis_names), outputs, tuple(inputs)

    # The inner `jit` holds the solver's constants, which `custom_partitioning` refuses.
    run = custom_partitioning(lambda *leaves: jax.jit(partial(solver, ()))(*leaves))
    run.def_partition(partition, decode_shardings=False, sharding_rule=_rule(*axis_map[:2]))
    return run(*leaves)


def _refined(mesh: AbstractMesh, scores: jax.ShapeDtypeStruct) -> tuple[Mesh, list[tuple]]:
    """The mesh cut into axes of prime length, and those that split each axis of the scores.

    After a reshape, the compiler may split an axis over a mere part of an axis of the mesh.
    """
    blocks = scores.sharding.devices_indices_map((mesh.size,) * scores.ndim)
    primes = [prime for size in mesh.axis_sizes for prime in _prime_factors(size)]
    fine = Mesh(np.reshape(list(blocks), primes), [f"part{k}" for k in range(len(primes))])
    # Where the block starts on the first device's neighbour along each axis of the mesh.
    starts = {
        name: [part.start or 0 for part in blocks[fine.devices[tuple(step)]]]
        for name, step in zip(fine.axis_names, np.eye(len(primes), dtype=int), strict=True)
    }
    spec = []
    for i, length in enumerate(scores.shape):
        names = sorted((name for name in starts if starts[name][i]), key=lambda n: -starts[n][i])
        # Uneven blocks would be padded with scores that are not there.
        even = length % np.prod([fine.shape[name] for name in names]) == 0
        spec.append(tuple(names) if even else ())
    return fine, spec


def _prime_factors(n: int) -> list[int]:
    least = next((k for k in range(2, n + 1) if n % k == 0), None)
    return [] if least is None else [least, *_prime_factors(n // least)]


def _rule(inputs: list[Axes], outputs: list[Axes]) -> str:
    """Which axes go together, as in `einsum`."""
    words = [
        " ".join(f"own{k}_{j}" if i is None else f"axis{-i}" for j, i in enumerate(axes))
        for k, axes in enumerate(inputs + outputs)
    ]
    return ", ".join(words[: len(inputs)]) + " -> " + ", ".join(words[len(inputs) :])


def _axes(x: Any) -> Axes:
    return tuple(None if n == 1 else i - x.ndim for i, n in enumerate(x.shape))


def _spec(axes: Axes, names: dict) -> PartitionSpec:
    return PartitionSpec(*(i and names.get(i) for i in axes))


def _tuple(names: str | tuple | None) -> tuple:
    return (names,) if isinstance(names, str) else tuple(names or ())
