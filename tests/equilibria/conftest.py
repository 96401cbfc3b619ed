import pytest


@pytest.fixture(autouse=True, scope="module")
def _tiny_models(quick_compilation):
    """Every graph in this folder is tiny."""
