"""The options of the command."""

import argparse
import math
import re
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

import jaxpot as jp
from jaxpot.cli.messages import tell

TASKS = ("MAR", "PR", "MAP", "MPE", "MMAP")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    return _parser().parse_args(arguments)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        tell(f"{message} (see {self.prog} --help)")
        self.exit(2)


def _parser() -> _Parser:
    parser = _Parser(prog="jaxpot", description="Inference in discrete graphical models.")
    parser.add_argument("--version", action="version", version=f"jaxpot {_version()}")
    infer = parser.add_subparsers(dest="command", required=True).add_parser(
        "infer",
        help="compute marginals, ln Z or the most probable state",
        description="Answer a query on a model: exactly where a junction tree fits, and otherwise"
        " approximately, with bounds. The answer is printed in the UAI result format, and how it"
        " was found on stderr. Ctrl-C gives the best answer so far.",
        epilog="Exit status: 0 for an answer, 1 for no convergence, 2 for bad input,"
        " 130 after Ctrl-C.",
    )
    infer.add_argument(
        "file",
        metavar="FILE",
        help="a UAI model, or one named *.LG, *.fg, *.bif, *.xmlbif, *.net or *.dsl; it may be"
        " compressed",
    )
    infer.add_argument(
        "--table-order",
        type=str.lower,
        choices=("uai", "pgmpy", "pyagrum"),
        help="the program whose order the tables of a UAI model are in",
    )
    infer.add_argument("--evidence", metavar="FILE", help="a UAI evidence file")
    infer.add_argument(
        "--observe",
        type=_observation,
        action="append",
        default=[],
        metavar="VARIABLE=STATE",
        help="observe a variable, by name or by number; may be repeated",
    )
    infer.add_argument("--query", metavar="FILE", help="the variables that MMAP maximises")
    infer.add_argument(
        "--seconds",
        type=_seconds,
        metavar="S",
        help="improve the answer for so long, reading included (default: a fixed amount of work)",
    )
    method = infer.add_mutually_exclusive_group()
    method.add_argument(
        "--clusters",
        type=_clusters,
        metavar="bethe|loops:K",
        help="always approximate: by belief propagation, or on loops of up to K variables",
    )
    method.add_argument(
        "--budget",
        type=_positive,
        metavar="ENTRIES",
        help="always approximate, on clusters whose tables have at most so many entries",
    )
    method.add_argument(
        "--memory",
        type=_positive,
        metavar="MIB",
        help="be exact if that needs at most so many MiB (default: 3072)",
    )
    infer.add_argument(
        "--task",
        type=str.upper,
        choices=TASKS,
        help="marginals, log10 Z, the most probable state, or that of the query's variables"
        " (default: the suffix of --output, MMAP with --query, or MAR)",
    )
    infer.add_argument("--output", metavar="FILE", help="keep the best result so far in this file")
    infer.add_argument("--json", action="store_true", help="print one JSON object")
    infer.add_argument(
        "--max-steps",
        type=_positive,
        default=2000,
        metavar="N",
        help="the most sweeps of belief propagation (default: %(default)s)",
    )
    return parser


def _version() -> str:
    try:
        return jp.__version__  # pyright: ignore[reportAttributeAccessIssue]
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _positive(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", text):
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 1 to 999999999, not {text!r}"
        )
    return int(text)


def _clusters(text: str) -> str:
    if not re.fullmatch(r"bethe|loops:([3-9]|[1-9][0-9])", text.lower()):
        raise argparse.ArgumentTypeError(f"expected bethe, or loops:K with K >= 3, not {text!r}")
    return text.lower()


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
    return seconds


def _observation(text: str) -> str:
    if "=" not in text[1:-1]:
        raise argparse.ArgumentTypeError(f"expected VARIABLE=STATE, not {text!r}")
    return text
