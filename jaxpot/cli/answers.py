"""A result of inference in the command's three forms: a result file, JSON and a line of words."""

import math
from typing import Any, NamedTuple

import numpy as np

import jaxpot as jp
from jaxpot.models.model import Model

_ADVICE = {
    "ILL_CONDITIONED": "the equilibrium is too near a critical point to locate; try",
    "METASTABLE": "one single state outweighs every equilibrium; try --max-steps or",
}


class Answer(NamedTuple):
    """`value` is as `write_result` takes it, and None if the result is no answer."""

    value: Any
    report: dict[str, Any]
    summary: str

    def with_sums(self, sums: "Answer") -> "Answer":
        """A most probable state, with the marginals that its JSON object holds too."""
        exact = self.report["exact"] and sums.report["exact"]
        return Answer(
            None if sums.value is None else self.value,
            sums.report | self.report | {"exact": exact},
            f"{self.summary}; {sums.summary}",
        )


def of_solution(model: Model, solution: Any, task: str, must_converge: bool) -> Answer:
    rows = zip(solution.marginals, model.states, strict=True)
    error = solution.standard_error
    report = {
        "log_partition": float(solution.log_partition),
        "bounds": [float(bound) for bound in solution.bounds],
        "standard_error": None if error is None else float(error),
        "marginals": [row[:states].tolist() for row, states in rows],
        "exact": solution.exact,
        "method": solution.method,
        "converged": bool(solution.converged),
        "steps": int(solution.steps),
        "residual": float(solution.residual),
    }
    value = report["log_partition" if task == "PR" else "marginals"]
    estimate = f"ln Z = {report['log_partition']:.10g}"
    if solution.exact:
        return Answer(value, report, f"exact; {estimate}")
    lower, upper = report["bounds"]
    bounds = f"between {lower:.10g} and {upper:.10g}"
    if lower == -math.inf:
        bounds += "; no state of positive weight was found, so Z may be 0"
    effort = "{steps} sweeps, residual {residual:.2g}".format_map(report)
    if solution.converged:
        how = f" (converged in {effort})" if report["steps"] else ""
    else:
        report["status"] = jp.Status(int(solution.status)).name
        if must_converge:
            advice = _ADVICE.get(report["status"], "try --max-steps or")
            summary = f"not converged after {effort}; {advice} --budget; ln Z is {bounds}"
            return Answer(None, report, summary)
        how = " (not converged: a guess between the bounds)"
    if error is not None:
        estimate += f" (standard error {report['standard_error']:.2g})"
    return Answer(value, report, f"approximate{how} by {solution.method}; {estimate}, {bounds}")


def of_mode(mode: Any, query: np.ndarray | None) -> Answer:
    """The most probable state of all the variables, or of those of `query`."""
    state = mode.state.tolist()
    report = {
        "state": state,
        "log_weight": 0.0 - float(mode.energy),
        "bound": 0.0 - float(mode.bound),
        "exact": mode.exact,
        "optimal": mode.exact,
    }
    if query is not None:
        report["query"] = query.tolist()
    if mode.names is not None:
        report["assignment"] = mode.assignment
    summary = f"ln weight = {report['log_weight']:.10g}"
    if math.isnan(report["log_weight"]):
        summary = "its weight is too wide a sum to compute"
    if mode.exact:
        summary = f"exact; {summary}"
    else:
        summary = (
            f"approximate (a more probable state may exist); {summary}, "
            f"and no state has a ln weight above {report['bound']:.10g}"
        )
    value = state if query is None else dict(zip(report["query"], state, strict=True))
    return Answer(value, report, summary)


def identifiers(model: Model) -> dict[str, Any]:
    """The fields of the JSON object that say which variable is which."""
    fields: dict[str, Any] = {} if model.labels is None else {"labels": model.labels.tolist()}
    if model.names is not None:
        fields["names"] = dict(zip(model.names.variables, model.names.states, strict=True))
    return fields
