"""Runs every `check_*(mesh)` of this folder on 4 simulated devices, and on 2 processes of 2.

The mesh is `jax.make_mesh((4,), ("devices",))`. Both processes run the same check, so it must make
the same calls in each. `tools.py` has what checks share.
"""

import importlib
from pathlib import Path

import pytest

from tests.devices.cluster import Cluster


def cases():
    for path in sorted(Path(__file__).parent.glob("*.py")):
        if path.stem.startswith("test_"):
            continue
        module = importlib.import_module(f"tests.devices.{path.stem}")
        for name, check in vars(module).items():
            if name.startswith("check_") and check.__module__ == module.__name__:
                for processes in getattr(check, "processes", (1, 2)):
                    label = f"{path.stem}.{name}-{'simulated' if processes == 1 else 'processes'}"
                    yield pytest.param(module.__name__, name, processes, id=label)


@pytest.fixture(scope="session")
def clusters():
    clusters = {processes: Cluster(processes) for processes in (1, 2)}
    yield clusters
    for cluster in clusters.values():
        cluster.stop()


@pytest.mark.parametrize(("module", "name", "processes"), list(cases()))
def test_on_devices(clusters, module, name, processes):
    if failure := clusters[processes].run(module, name):
        pytest.fail(failure, pytrace=False)
