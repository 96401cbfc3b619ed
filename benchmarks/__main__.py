"""Run the benchmarks, print their rows, and on request write them into the docs.

A suite is a module of `benchmarks.suites` with a function `cases(quick)`, which yields pairs of a
name and a function that builds the case. A case has a method `run` that returns the figures of its
row; most are a `harness.Race`.
"""

import argparse
import importlib
import os
import pkgutil
import re
import sys
import time
import traceback
from pathlib import Path

from benchmarks import beside, meters, page, results, suites, tables


def run_case(work, build):
    try:
        row = results.plain({"work": work, **build().run()})
    except Exception as error:
        traceback.print_exc()
        row = {"work": work, "error": type(error).__name__}
    print(tables.line(row), flush=True)
    return row


def run_suite(name, setup, options):
    """Run the cases that match, and return the names of those that failed."""
    pairs = list(importlib.import_module(f"benchmarks.suites.{name}").cases(options.quick))
    rows, failed = {work: {"work": work} for work, _ in pairs}, []
    if len(rows) < len(pairs):
        raise ValueError(f"Two cases of {name} have the same name.")
    if options.write and options.match:
        rows |= {work: row for work, row in results.saved_rows(name, setup).items() if work in rows}
    for work, build in pairs:
        if re.search(options.match, work):
            rows[work] = run_case(work, build)
            failed += [f"{name}: {work}"] if "error" in rows[work] else []
            if options.write:
                results.save(name, setup, rows.values())
    for row in results.aggregates(name, rows.values()):
        if results.verdict(row) != "unmeasured":
            print(tables.line(row))
    return failed


def run_suite_beside(name, setup, options):
    """Compare the cases that match with the other checkout's, and return those that are worse."""
    setup = setup | {"peers": {}}  # None is run.
    saved, failed = results.saved_rows(results.RELEASE, setup) if options.write else {}, []
    attempts = 1 if options.quick or options.once else 3
    for row in beside.compare_suite(name, options.beside, options.quick, options.match, attempts):
        print(tables.comparison_line(row), flush=True)
        if "error" in row or (results.verdict(row) == "missed" and not options.quick):
            failed.append(tables.comparison_line(row, beside.misses(row)))
        if options.write:
            saved[row["work"]] = row
            results.save(results.RELEASE, setup, saved.values())
    return failed


def parse(arguments):
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(names)}; all by default")
    add("--match", default="", help="only the work whose name matches this regex")
    add("--beside", type=Path, metavar="FOLDER", help="compare with the checkout there, not peers")
    add("--once", action="store_true", help="with --beside, do not measure a miss again")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--quick", action="store_true", help="a few tiny cases, to check that it runs")
    mode("--write", action="store_true", help=f"save the rows, and update {page.PAGE.name}")
    mode("--redraw", action="store_true", help="only update that page, from the saved rows")
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(names):
        parser.error(f"no suite named {', '.join(sorted(unknown))}")
    try:
        re.compile(options.match)
    except re.error as error:
        parser.error(f"--match is no regular expression: {error}")
    if options.beside:
        options.beside = options.beside.resolve()
        if not (options.beside / "jaxpot" / "__init__.py").exists():
            parser.error(f"{options.beside} is no checkout of jaxpot")
    if (options.write or options.redraw) and not meters.installed("matplotlib"):
        parser.error("the plots need matplotlib")
    # That suite has no figure that --beside compares.
    options.suites = options.suites or [
        x for x in names if not options.beside or x != "gpu_programs"
    ]
    return options


def main(arguments=None):
    """Run the command, and return what failed.

    A missed target is a result, and no failure. A figure above its limit under `--beside` is one.
    """
    options, failed = parse(arguments), []
    # JAX would take most of a GPU's memory at once, and leave too little to PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not options.redraw:
        setup = results.setup()
        if not meters.installed("memray"):
            print("memray missing: peak memory is not measured")
        for name in options.suites:
            print(f"\n{name}, jax {setup['jax']} on {setup['device']}", flush=True)
            start = time.perf_counter()
            try:
                failed += (run_suite_beside if options.beside else run_suite)(name, setup, options)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            print(f"{name} took {time.perf_counter() - start:.0f} s")
    if options.write or options.redraw:
        page.write()
    return failed


if __name__ == "__main__":
    if failed := main():
        sys.exit("\n  ".join(["Failed:", *failed]))
