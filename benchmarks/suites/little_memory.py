"""`infer` with 8 MiB of memory, on the real models whose exact answers are known."""

import functools
from dataclasses import dataclass

import jaxpot as jp
from benchmarks import real_models
from benchmarks.suites.budget import MODELS


@dataclass
class Accuracy:
    model: jp.Model
    reference: dict

    def run(self):
        found, truth = jp.infer(self.model, memory=2**23), self.reference["log_partition"]
        errors = real_models.marginal_errors(found.marginals, self.reference["marginals"])
        lower, upper = found.bounds
        return {
            "answer": "exact" if found.exact else "estimate" if found.converged else "guess",
            "mean_error": errors.mean(),
            "log_partition_error": abs(float(found.log_partition) - truth),
            "right": lower - 2e-4 <= truth <= upper + 2e-4,
            "at_most": {"mean_error": 0.05},
        }


def real(name):
    return Accuracy(real_models.read(name), real_models.references()[name])


def cases(quick):
    if not real_models.references():
        yield real_models.MISSING
    else:
        for name in ["water"] if quick else MODELS.split():
            yield name, functools.partial(real, f"{name}.uai")
