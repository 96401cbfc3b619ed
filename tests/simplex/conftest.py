import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation(request):
    # These tests spend their time compiling. Rounding is tested in test_values, fully optimised.
    quick = not request.module.__name__.endswith("test_values")
    jax.config.update("jax_disable_most_optimizations", quick)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
