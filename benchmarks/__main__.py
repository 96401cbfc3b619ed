"""Run the benchmarks, print their tables, and on request write them into the docs.

A suite is a module of `benchmarks.suites` with a function `cases(quick)`, which yields pairs of a
name and a function that builds the case. A case has a method `run` that returns the rest of its
row. Most are a `Race`; a suite with other columns defines its own `HEADER`.
"""

import argparse
import importlib
import pkgutil
import re
from pathlib import Path

import jax

from benchmarks import harness, suites

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def run_suite(name, quick, match):
    suite = importlib.import_module(f"benchmarks.suites.{name}")
    rows = [getattr(suite, "HEADER", harness.HEADER)]
    print(f"\n{name}, jax {jax.__version__} on {jax.default_backend()}\n{rows[0]}")
    for work, build in suite.cases(quick):
        if re.search(match, work):
            rows.append(f"| {work} | {build().run()} |")
            print(rows[-1], flush=True)
    return "\n".join(rows)


def write_table(name, table):
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(start)
    _, after = rest.split(end)
    PAGE.write_text(f"{before}{start}\n{table}\n{end}{after}", encoding="utf-8")


def main():
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)}; all by default")
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--quick", action="store_true", help="a few tiny cases, to check that it runs"
    )
    scope.add_argument("--match", default="", help="only the work whose name matches this regex")
    scope.add_argument("--write", action="store_true", help=f"update the tables in {PAGE.name}")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(names):
        parser.error(f"no suite named {', '.join(sorted(unknown))}")
    for name in arguments.suites or names:
        table = run_suite(name, arguments.quick, arguments.match)
        if arguments.write:
            write_table(name, table)


main()
