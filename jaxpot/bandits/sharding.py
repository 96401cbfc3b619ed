"""Which device holds which runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from jaxpot._errors import is_traced
from jaxpot.checks import check_type

REPLICATED = PartitionSpec()


@dataclass(frozen=True)
class RunSharding:
    """Runs of the shape (*instances, runs), on the devices of a mesh or on one device.

    Each device holds a block, cut along the first axis that the devices divide. If there is none,
    JAX has no such array: the devices still share the work, but each holds the whole result.
    """

    shape: tuple[int, ...]
    mesh: Mesh | AbstractMesh | None = None

    @property
    def names(self) -> tuple[str, ...]:
        # The type of an array can only put explicit axes first.
        return (*self.mesh.explicit_axes, *self.mesh.auto_axes) if self.mesh else ()

    @property
    def devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def axis(self) -> int | None:
        divided = (axis for axis, size in enumerate(self.shape) if size % self.devices == 0)
        return next(divided, None) if self.names else None

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(
            size // self.devices if axis == self.axis else size
            for axis, size in enumerate(self.shape)
        )

    @property
    def by_tile(self) -> PartitionSpec:
        return PartitionSpec(self.names)

    @property
    def by_run(self) -> PartitionSpec:
        return REPLICATED if self.axis is None else PartitionSpec(*[None] * self.axis, self.names)

    @property
    def by_instance(self) -> PartitionSpec:
        return REPLICATED if self.axis == len(self.shape) - 1 else self.by_run

    def place(self, tree: Any, spec: PartitionSpec) -> Any:
        """The tree with its arrays where `spec` says, from wherever they were."""
        if (mesh := self.mesh) is None:
            return tree
        explicit = mesh.explicit_axes

        def placed(x: Array) -> Array:
            if isinstance(mesh, Mesh) and not is_traced(x):
                # JAX cannot put a key on another process's devices, but `jit` can pass it there.
                loose = jnp.issubdtype(x.dtype, jax.dtypes.prng_key) and not x.committed
                sharding = NamedSharding(mesh, spec)
                return x if loose and spec == REPLICATED else jax.device_put(x, sharding)
            typed = PartitionSpec(*(explicit if part else None for part in spec))
            return jax.sharding.reshard(x, NamedSharding(mesh, typed)) if explicit else x

        arrays, rest = eqx.partition(tree, lambda x: isinstance(x, jax.Array))
        return eqx.combine(jax.tree.map(placed, arrays), rest)

    def on_each_device(self, function: Callable, in_specs: tuple, out_specs: Any) -> Callable:
        """The function as each device runs it, on its part of arguments that may hold anything."""
        if self.mesh is None:
            return function

        def mapped(*arguments: Any) -> Any:
            arrays, rest = eqx.partition(arguments, eqx.is_array)
            return jax.shard_map(
                lambda arrays: function(*eqx.combine(arrays, rest)),
                mesh=self.mesh,
                in_specs=(in_specs,),
                out_specs=out_specs,
                check_vma=False,
            )(arrays)

        return mapped

    # The rest is for a function under `on_each_device`.

    def own(self, lanes: int) -> Int[Array, " lanes"]:
        """The runs of the flattened block that this device plays. Spare lanes repeat the last."""
        first = lanes * lax.axis_index(self.names) if self.names and self.axis is None else 0
        return jnp.minimum(first + jnp.arange(lanes), math.prod(self.block) - 1)

    def numbers(self, own: Int[Array, " lanes"]) -> Int[Array, " lanes"]:
        """The index of each of the `own` runs among all runs."""
        if self.axis is None:
            return own
        span = math.prod(self.block[self.axis :])
        return (own // span * self.devices + lax.axis_index(self.names)) * span + own % span

    def gathered(self, x: Array) -> Array:
        """The block, from a value for each lane."""
        if self.names and self.axis is None:
            x = lax.all_gather(x, self.names, tiled=True)
        return x[: math.prod(self.block)].reshape(*self.block, *x.shape[1:])

    def everywhere(self, holds: Bool[Array, " checks"]) -> Bool[Array, " checks"]:
        return lax.psum((~holds).astype(jnp.int32), self.names) == 0


def sharding_for(
    shape: tuple[int, ...], mesh: Mesh | None, inputs: Any, traced: bool
) -> RunSharding:
    """Over the mesh given, or else one that inputs are sharded on, or else `jax.set_mesh`'s."""
    check_type(mesh, Mesh | AbstractMesh | None, "a `mesh` from `jax.make_mesh`")
    ambient = jax.sharding.get_abstract_mesh()
    arrays = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.Array)]
    shardings = [jax.typeof(x).sharding if is_traced(x) else x.sharding for x in arrays]
    named = [sharding for sharding in shardings if isinstance(sharding, NamedSharding)]
    # A traced caller may be using the devices for something else, such as an axis of `vmap`.
    found = [sharding.mesh for sharding in named if not traced or any(sharding.spec)]
    if not traced and not ambient.empty:
        found.append(jax.sharding.get_mesh())
    used = mesh or next(iter(found), None)
    if used is None:
        return RunSharding(shape)
    typed = any(is_traced(x) and jax.typeof(x).sharding.mesh.explicit_axes for x in arrays)
    if ambient.empty and not typed:
        # With explicit axes, the result could not even be indexed outside `jax.set_mesh`.
        used = used.update(axis_types=(AxisType.Auto,) * len(used.axis_names))
    return RunSharding(shape, used)
