"""The tools see what the other checks rely on them to see."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec

from tests.devices.tools import Collective, assert_same, collectives, put


def check_collectives_are_found_where_they_are(mesh):
    def program(x):
        def step(x):
            return lax.cond(x[0] > -1, lambda: x + lax.psum(x, "devices"), lambda: x)

        x = lax.while_loop(lambda x: lax.pmax(x[0], "devices") < 20, step, x)
        return lax.all_gather(x, "devices", tiled=True)

    spec = PartitionSpec("devices")
    x = put(np.ones(12, np.float32), mesh, "devices")
    compiled = jax.jit(jax.shard_map(program, mesh=mesh, in_specs=spec, out_specs=spec))
    compiled = compiled.lower(x).compile()
    assert sorted(collectives(compiled)) == [
        Collective("all-gather", 12, 48, in_loop=False),
        Collective("all-reduce", 1, 4, in_loop=True),
        Collective("all-reduce", 3, 12, in_loop=True),
    ]
    assert_same(compiled(x), np.full(48, 25))
    with pytest.raises(AssertionError):
        assert_same(compiled(x), np.append(np.full(47, 25), 0))
