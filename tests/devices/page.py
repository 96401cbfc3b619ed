"""The examples of docs/many-devices.md, which need more devices than pytest's own process has."""

import doctest
import io
from pathlib import Path

import jax
import numpy as np

import jaxpot as jp
from tests.devices.tools import simulated_only

PAGE = Path(__file__).parents[2] / "docs" / "many-devices.md"


def examples():
    return doctest.DocTestParser().get_doctest(PAGE.read_text("utf-8"), {}, PAGE.name, None, 0)


@simulated_only
def check_the_examples(_):
    report = io.StringIO()
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples(), out=report.write)
    assert attempted and not failed, report.getvalue()


def run_the_recipe(*place):
    """Call the page's `main`, in a process that has joined no cluster yet."""
    names = {"jax": jax, "jp": jp}
    exec(examples().examples[-1].source, names)
    log_partition, shards = names["main"](*place)
    return log_partition, np.concatenate(shards)
