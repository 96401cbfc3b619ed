"""Programs that run as a user runs them, in a folder of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


def run(*arguments, folder):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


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
