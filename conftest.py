"""Fixtures for the tests, and the names that docstring examples may use."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpot as jp


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jp=jp)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    # Each executable holds memory maps, and a process may have only so many.
    yield
    jax.clear_caches()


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
