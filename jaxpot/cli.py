"""The command line. It imports JAX only once it has a model to solve."""

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import jaxpot as jp

TASKS = ("MAR", "PR", "MAP", "MPE")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _tell(f"{message} (see {self.prog} --help)")
        self.exit(2)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status: 1 for no convergence, 2 for bad input."""
    options = _parser().parse_args(arguments)
    try:
        return _infer(options)
    except BrokenPipeError:
        # The reader has seen enough. Python must not flush into the closed pipe as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        _tell(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _tell(f"{options.file}: out of memory; lower --memory or --budget")
    except ValueError as error:
        _tell(str(error))
    return 2


def _parser() -> _Parser:
    parser = _Parser(prog="jaxpot", description="Inference in discrete graphical models.")
    parser.add_argument("--version", action="version", version=f"jaxpot {_version()}")
    infer = parser.add_subparsers(dest="command", required=True).add_parser(
        "infer",
        help="compute marginals, ln Z or the most probable state",
        description="Answer a query on a model: exactly where a junction tree fits, and otherwise"
        " by generalised belief propagation. The answer is printed in the UAI result format, and"
        " how it was found on stderr.",
        epilog="Exit status: 0 for an answer, 1 for no convergence, 2 for bad input.",
    )
    infer.add_argument("file", metavar="FILE", help="a UAI model, or a libDAI model named *.fg")
    infer.add_argument("--evidence", metavar="FILE", help="a UAI evidence file")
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
        help="marginals, log10 Z, or the most probable state (default: the suffix of --output,"
        " or MAR)",
    )
    infer.add_argument("--output", metavar="FILE", help="write the UAI result to this file")
    infer.add_argument("--json", action="store_true", help="print one JSON object")
    infer.add_argument(
        "--max-steps",
        type=_positive,
        default=2000,
        metavar="N",
        help="the most sweeps of the diffusion (default: %(default)s)",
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


def _infer(options: argparse.Namespace) -> int:
    from jaxpot.models.results import format_result

    suffix = Path(options.output or "").suffix[1:].upper()
    task = options.task or (suffix if suffix in TASKS else "MAR")
    if options.output is not None:
        _check_output(options.output, options.file, options.evidence)
    # Warnings wait, so that bad input gets a single line.
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        model = jp.read_model(options.file, options.evidence)
        try:
            value, report, summary = _answer(model, task, options)
        except ValueError as error:
            raise ValueError(f"{options.file}: {error}") from None
        except jp.ConvergenceError as error:
            _tell(f"{options.file}: {error}")
            return 1
    converged = report.get("converged", True)
    if converged and options.output is not None:
        jp.write_result(options.output, task, value)
    for warning in caught or ():
        _tell(f"warning: {warning.message}")
    _tell(summary)
    if options.json:
        # JSON has no NaN or infinity, which an unconverged run may hold.
        print(json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None)), flush=True)
    elif converged and options.output is None:
        print(format_result(task, value), end="", flush=True)
    return 0 if converged else 1


def _check_output(output: str, *inputs: str | None) -> None:
    """Find out before a long run that its answer could not be saved."""
    target = Path(output)
    if target.is_dir():
        raise ValueError(f"{output}: is a directory")
    if not target.parent.is_dir():
        raise ValueError(f"{output}: there is no directory {target.parent}")
    # A regular file is replaced by a new one, which its directory must allow.
    is_special = target.exists() and not target.is_file()
    if not os.access(target if is_special else target.resolve().parent, os.W_OK):
        raise ValueError(f"{output}: no permission to write there")
    if target.is_file() and any(target.samefile(path) for path in inputs if path):
        raise ValueError(f"{output}: the output would overwrite an input")


def _answer(model: Any, task: str, options: argparse.Namespace) -> tuple[Any, dict[str, Any], str]:
    """The value for a result file, the JSON object, and a line on how they were found."""
    settings: dict[str, Any] = {"memory": options.memory << 20} if options.memory else {}
    if options.budget:
        settings["clusters"] = jp.budget(options.budget)
    elif options.clusters:
        length = options.clusters.partition(":")[2]
        settings["clusters"] = jp.loops(int(length)) if length else "bethe"
    labels = {} if model.labels is None else {"labels": model.labels.tolist()}
    if task in ("MAR", "PR"):
        report, summary = _marginals(model, settings, options)
        return report["marginals" if task == "MAR" else "log_partition"], report | labels, summary
    mode = jp.infer_most_probable(model, **settings)
    report = {
        "state": mode.state.tolist(),
        "log_weight": 0.0 - float(mode.energy),
        "exact": mode.exact,
    }
    method = "exact" if mode.exact else "approximate (a more probable state may exist)"
    summary = f"{method}; ln weight = {report['log_weight']:.10g}"
    if options.json:
        sums, how = _marginals(model, settings, options)
        report = sums | report | {"exact": sums["exact"] and mode.exact}
        summary = f"{summary}; {how}"
    return mode.state, report | labels, summary


def _marginals(
    model: Any, settings: dict[str, Any], options: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    """The fields that every JSON object has, and a line on how they were found."""
    from jaxpot.elimination.ladder.diffusion import is_impossible
    from jaxpot.inference.status import Status, error_of

    solution = jp.infer(model, **settings, max_steps=options.max_steps, throw=False)
    if is_impossible(solution):
        raise error_of(Status.IMPOSSIBLE)
    rows = zip(solution.marginals, model.states, strict=True)
    report = {
        "log_partition": float(solution.log_partition),
        "marginals": [row[:states].tolist() for row, states in rows],
        "exact": solution.exact,
        "converged": bool(solution.converged),
        "steps": int(solution.steps),
        "residual": float(solution.residual),
    }
    log_partition = f"ln Z = {report['log_partition']:.10g}"
    if solution.exact:
        return report, f"exact; {log_partition}"
    report["method"] = solution.method
    effort = "{steps} sweeps, residual {residual:.2g}".format_map(report)
    if solution.converged:
        return (
            report,
            f"approximate (converged in {effort}) by {solution.method}; {log_partition}",
        )
    status = Status(int(solution.status))
    report["status"] = status.name
    cause = {
        Status.ILL_CONDITIONED: "the equilibrium is too near a critical point to locate; try",
        Status.METASTABLE: "one single state outweighs every equilibrium; try --max-steps or",
    }.get(status, "try --max-steps or")
    return report, f"{options.file}: not converged after {effort}; {cause} --budget"


def _tell(message: str) -> None:
    """One line on stderr, whatever a file's name holds."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in message)
    print(f"jaxpot: {text}", file=sys.stderr)
