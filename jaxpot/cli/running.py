"""`jaxpot infer`: read the inputs, solve, and print the best answer."""

import json
import math
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jaxpot as jp
from jaxpot.cli import answers
from jaxpot.cli.answers import Answer
from jaxpot.cli.arguments import TASKS
from jaxpot.cli.messages import tell
from jaxpot.cli.output import Output, check_writable
from jaxpot.models.model import Model
from jaxpot.models.results import format_result
from jaxpot.models.storage import format_suffix

# What inference is given if reading took all the time. It still finds a first answer.
_LEAST_SECONDS = 1e-3


def run(options: Namespace, started: float) -> int:
    task = _task(options)
    if options.output is not None:
        check_writable(options.output, options.file, options.evidence, options.query)
    # A run on given clusters may yet fail, and must then leave the file as it was.
    output = Output(options.output, task, only_last=bool(options.clusters or options.budget))
    interrupted = False
    # Warnings wait, so that bad input gets a single line.
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        model = jp.read_model(options.file, options.evidence, table_order=options.table_order)
        for observation in options.observe:
            model = _observe(model, observation)
        query = None if options.query is None else jp.read_query(options.query, model)
        try:
            _solve(model, task, query, options, started, output.improve)
        except KeyboardInterrupt:
            interrupted = True
        except ValueError as error:
            output.withdraw()
            raise ValueError(f"{options.file}: {error}") from None
        except jp.ConvergenceError as error:
            tell(f"{options.file}: {error}")
            return 1
    if output.best is None:
        tell("interrupted before the first answer")
        return 130
    output.save()
    value, report, summary = output.best
    for warning in caught or ():
        tell(f"warning: {warning.message}")
    summary = f"{options.file}: {summary}" if value is None else summary
    tell(f"interrupted; {summary}" if interrupted else summary)
    if options.json:
        # JSON has no NaN or infinity.
        report = json.loads(json.dumps(report), parse_constant=lambda _: None)
        print(json.dumps(report | answers.identifiers(model)), flush=True)
    elif value is not None and options.output is None:
        print(format_result(task, value), end="", flush=True)
    return 130 if interrupted else int(value is None)


def _task(options: Namespace) -> str:
    suffix = format_suffix(options.output or "")[1:].upper()
    task = options.task or (suffix if suffix in TASKS else "MMAP" if options.query else "MAR")
    if task == "MMAP" and options.query is None:
        raise ValueError("the task MMAP needs --query FILE, with the variables to maximise")
    if task != "MMAP" and options.query is not None:
        raise ValueError(f"--query is for the task MMAP, not {task}")
    if task == "MMAP" and (options.clusters or options.budget):
        raise ValueError("the task MMAP takes neither --clusters nor --budget")
    return task


def _observe(model: Model, text: str) -> Model:
    """The model with `VARIABLE=STATE` observed. A name may itself hold an equals sign."""
    variables = () if model.names is None else model.names.variables
    splits = [(text[:at].strip(), text[at + 1 :].strip()) for at, c in enumerate(text) if c == "="]
    variable, state = next((pair for pair in splits if pair[0] in variables), splits[0])
    try:
        key = _name_or_number(variable, variables)
        states = () if model.names is None else model.names.states[model.names.variable(key)]
        return model.observe({key: _name_or_number(state, states)})
    except ValueError as error:
        raise ValueError(f"--observe {text}: {error}") from None


def _name_or_number(word: str, names: Sequence[str]) -> str | int:
    """Digits are a number, unless some of the names are digits too."""
    return int(word) if word.isdecimal() and not any(map(str.isdecimal, names)) else word


def _solve(
    model: Model,
    task: str,
    query: np.ndarray | None,
    options: Namespace,
    started: float,
    improve: Callable[[Answer], None],
) -> None:
    """Pass each better answer to `improve`."""
    settings: dict[str, Any] = {"memory": options.memory << 20} if options.memory else {}
    if options.budget:
        settings["clusters"] = jp.budget(options.budget)
    elif options.clusters:
        length = options.clusters.partition(":")[2]
        settings["clusters"] = jp.loops(int(length)) if length else "bethe"

    def seconds(share: float = 1.0) -> float | None:
        if options.seconds is None:
            return None
        return max(share * (started + options.seconds - time.monotonic()), _LEAST_SECONDS)

    def infer(on_answer: Callable[[Answer], None]) -> None:
        def on_solution(solution: Any) -> None:
            on_answer(answers.of_solution(model, solution, task, "clusters" in settings))

        # The line on stderr says this already.
        warnings.filterwarnings("ignore", "no state of positive weight|ln Z is between")
        solution = jp.infer(
            model,
            **settings,
            seconds=seconds(),
            max_steps=options.max_steps,
            throw=False,
            on_answer=on_solution,
        )
        if solution.bounds and solution.bounds[1] == -math.inf:
            raise ValueError("no state has positive weight (with this evidence)")

    def on_mode(mode: Any) -> None:
        improve(answers.of_mode(mode, query))

    if task in ("MAR", "PR"):
        infer(improve)
    elif query is not None:
        jp.infer_marginal_map(model, query, **settings, seconds=seconds(), on_answer=on_mode)
    else:
        share = 0.5 if options.json else 1.0
        mode = jp.infer_most_probable(model, **settings, seconds=seconds(share), on_answer=on_mode)
        if options.json:
            best = answers.of_mode(mode, None)
            infer(lambda sums: improve(best.with_sums(sums)))
