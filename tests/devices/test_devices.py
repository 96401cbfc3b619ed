"""Runs every `check_*(mesh)` of this folder on 4 simulated devices, and on 2 processes of 2.

The mesh is `jax.make_mesh((4,), ("devices",))`. Both processes run the same check, so it must make
the same calls in each. `tools.py` has what checks share.
"""

import importlib
from pathlib import Path

import numpy as np
import pytest

import jaxpot as jp
from tests.devices import page
from tests.devices.cluster import Cluster


def cases():
    for path in sorted(Path(__file__).parent.glob("*.py")):
        if path.stem.startswith("test_"):
            continue
        module = importlib.import_module(f"tests.devices.{path.stem}")
        for name, check in vars(module).items():
            if name.startswith("check_") and check.__module__ == module.__name__:
                clusters = getattr(check, "clusters", ("simulated", "processes"))
                own_marks = getattr(check, "pytestmark", ())
                for cluster in clusters:
                    marks = own_marks if cluster == clusters[0] else pytest.mark.thorough
                    label = f"{path.stem}.{name}-{cluster}"
                    yield pytest.param(check, cluster, id=label, marks=marks)


@pytest.fixture(scope="session")
def clusters():
    clusters = {"simulated": Cluster(1, 4), "processes": Cluster(2, 4), "eight": Cluster(1, 8)}
    yield clusters
    for cluster in clusters.values():
        cluster.stop()


@pytest.mark.parametrize(("check", "cluster"), list(cases()))
def test_on_devices(clusters, check, cluster):
    if failure := clusters[cluster].run(check):
        pytest.fail(failure, pytrace=False)


@pytest.mark.thorough
def test_the_recipe_for_a_cluster(quick_compilation):
    cluster = Cluster(2, 4)
    try:
        (first, top), (second, bottom) = cluster.start(page.run_the_recipe)
    finally:
        cluster.stop()
    scopes, states, energies = jp.ising(jp.lattice((64, 64)), 0.2, 0.1)
    single = jp.solve(jp.RegionGraph(scopes, states), energies)
    np.testing.assert_allclose([first, second], single.log_partition, rtol=1e-6)
    np.testing.assert_allclose(np.concatenate([top, bottom]), single.marginals, atol=1e-6)
