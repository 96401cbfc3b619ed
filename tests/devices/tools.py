"""What checks on several devices share: moving arrays, and reading a program's communication."""

import math
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


def simulated_only(check):
    """Spare a check the run on 2 processes, which compiles everything twice more."""
    check.clusters = ("simulated",)
    return check


def processes_only(check):
    """Spare a check the run on simulated devices, where a similar one runs."""
    check.clusters = ("processes",)
    return check


def on_eight_devices(check):
    """Run a check on 8 simulated devices alone, among the `thorough` tests."""
    check.clusters = ("eight",)
    return pytest.mark.thorough(check)


def automatic(mesh):
    """The same devices, with shardings left to the compiler and out of the arrays' types."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def put(tree, mesh, *spec):
    """Host arrays, the same in every process, split over the mesh as `spec` says."""
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__),
        tree,
    )


def fetch(tree):
    """Whole NumPy arrays, in every process."""

    def whole(x):
        if isinstance(x, jax.Array) and not x.is_fully_addressable:
            return multihost_utils.process_allgather(x, tiled=True)
        return np.asarray(x)

    return jax.tree.map(whole, tree)


def assert_same(sharded, single, rtol=1e-5, atol=1e-6):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol, atol, equal_nan=False),
        fetch(sharded),
        fetch(single),
    )


class Collective(NamedTuple):
    """One instruction, such as an "all-reduce", with the size of its result on one device."""

    kind: str
    entries: int
    bytes: int
    in_loop: bool


_COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|(?:ragged-)?all-to-all|reduce-scatter"
    r"|collective-permute|collective-broadcast)(?:-start)?\("
)
_COMPUTATION = re.compile(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


def collectives(compiled):
    """The communication in `jax.jit(f).lower(...).compile()`."""
    bodies = dict(_COMPUTATION.findall(compiled.as_text()))
    assert bodies, "the program's text was not understood"
    looped = set()
    waiting = re.findall(r"\b(?:body|condition)=(%[\w.-]+)", "".join(bodies.values()))
    while waiting:
        if (name := waiting.pop()) in bodies and name not in looped:
            looped.add(name)
            waiting += re.findall(r"%[\w.-]+", bodies[name])
    found = []
    for name, body in bodies.items():
        for result, kind in _COLLECTIVE.findall(body):
            arrays = [
                (math.prod(map(int, re.findall(r"\d+", shape))), int(bits or 8) // 8)
                for bits, shape in _ARRAY.findall(result)
            ]
            entries, size = sum(n for n, _ in arrays), sum(n * width for n, width in arrays)
            found.append(Collective(kind, entries, size, name in looped))
    return found
