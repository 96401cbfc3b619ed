"""The notebooks, which assert their own results, run as a user runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*arguments, folder):
    environment = os.environ | {"MPLBACKEND": "agg", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "notebook", sorted((ROOT / "notebooks").glob("*.py")), ids=lambda path: path.stem
)
def test_notebook(notebook, tmp_path):
    run(notebook, folder=tmp_path)
    assert list(tmp_path.glob("figures/*.png"))


def test_importing_is_quiet(tmp_path):
    program = """
import sys, jax, jaxpot
before = dict(jax.config.values)
for name in jaxpot.__all__:
    getattr(jaxpot, name)
print(all(jax.config.values[name] == value for name, value in before.items()))
print("matplotlib" in sys.modules, jax._src.xla_bridge.backends_are_initialized())
"""
    assert run("-c", program, folder=tmp_path).split() == ["True", "False", "False"]
