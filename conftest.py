"""Fixtures for the tests, and the names that docstring examples may use."""

import os
from pathlib import Path

# Before NumPy loads. Idle BLAS threads spin, and starve the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpot as jp
from tests import quick

# tests/devices runs this page, on more devices than this process has.
collect_ignore = ["docs/many-devices.md"]


def pytest_collection_modifyitems(items):
    # The site runs the notebooks, for minutes. The other workers share the rest meanwhile.
    items.sort(key=lambda item: item.name != "test_site")


@pytest.fixture(autouse=True)
def _examples(request):
    """An example runs in an empty folder. A docstring has the usual imports, and a page its own."""
    if isinstance(request.node, pytest.DoctestItem):
        # The README and the notebooks are compiled as a user's programs are.
        if request.path.name != "README.md":
            request.getfixturevalue("quick_compilation")
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        if request.path.suffix == ".py":
            request.node.dtest.globs.update(jax=jax, jnp=jnp, np=np, jp=jp)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    # Each executable holds memory maps, and a process may have only so many.
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compilation():
    with quick.compilation():
        yield


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def real_models():
    folder = Path(__file__).parent.parent / "shared" / "models"
    if not folder.is_dir():
        pytest.skip("the real models are not in ../shared/models")
    return folder
