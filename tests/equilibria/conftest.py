import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly():
    # These graphs are tiny, so nearly all the time would go into optimising their code.
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
