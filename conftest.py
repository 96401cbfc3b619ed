"""Fixtures for the tests, and the names that docstring examples may use."""

import gc
import os
import types
from pathlib import Path
from unittest import mock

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

# How a test is compiled: as its module says, or, if it is marked `oracle`, as a user's program is.
MODES = (None, "tuned", "plain")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("oracle"):
        # CI runs both on the newest JAX, where `-m oracle` selects them.
        modes = ["tuned", pytest.param("plain", marks=pytest.mark.thorough)]
        metafunc.parametrize("_oracle", modes, indirect=True)


def _mode(item):
    return item.callspec.params.get("_oracle") if hasattr(item, "callspec") else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("oracle") and _mode(item) is None:
            raise pytest.UsageError(f"{item.nodeid}: mark the whole test `oracle`, not one case")
    # A change of mode empties JAX's caches, so each module runs its tests one mode at a time.
    modules = {path: place for place, path in enumerate(dict.fromkeys(i.path for i in items))}
    items.sort(key=lambda item: (modules[item.path], MODES.index(_mode(item))))
    # The site runs the notebooks, for minutes. The other workers share the rest meanwhile.
    items.sort(key=lambda item: item.name != "test_site")


def pytest_collection_finish():
    # Tracing makes millions of objects, and the collector's passes would take a sixth of the time.
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(scope="session")
def _cached_mode():
    return types.SimpleNamespace(value=None)


@pytest.fixture(autouse=True)
def _oracle(request, _cached_mode):
    """Run an `oracle` test with XLA's default options, and with the tuning on or off."""
    mode = getattr(request, "param", None)
    if mode != _cached_mode.value:
        # Neither setting is part of the key of JAX's caches.
        jax.clear_caches()
        _cached_mode.value = mode
    if mode is None:
        yield
        return
    plain = {"JAXPOT_PLAIN": str(int(mode == "plain"))}
    with mock.patch.dict(os.environ, plain), quick.compilation(False):
        yield


@pytest.fixture(autouse=True)
def _examples(request):
    """An example runs in an empty folder. A page has its own imports.

    A docstring has the usual ones, and runs under strict promotion.
    """
    if isinstance(request.node, pytest.DoctestItem):
        if request.path.name == "frameworks.md":
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        # The README and the notebooks are compiled as a user's programs are.
        if request.path.name != "README.md":
            request.getfixturevalue("quick_compilation")
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        if request.path.suffix == ".py":
            request.getfixturevalue("strict_promotion")
            request.node.dtest.globs.update(jax=jax, jnp=jnp, np=np, jp=jp)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code(request):
    # Each executable holds memory maps, and a process may have only so many. The docstrings
    # share most of theirs.
    yield
    if "jaxpot" not in request.path.relative_to(request.config.rootpath).parts:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_code(tmp_path_factory):
    """Between the modules and the workers of one run, since many compile the same programs."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="module")
def quick_compilation():
    with quick.compilation():
        yield


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(scope="session")
def real_models():
    folder = Path(__file__).parent.parent / "shared" / "models"
    if not folder.is_dir():
        pytest.skip("the real models are not in ../shared/models")
    return folder
