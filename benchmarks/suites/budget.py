"""`infer` on clusters of 4096 entries, on the real models whose junction trees are larger."""

import functools
from dataclasses import dataclass

import jaxpot as jp
from benchmarks import meters, real_models

MODELS = """
    2bitcomp_5.cnf Alchemy_11 CSP_11 CSP_12 DBN_11 DBN_14 Grids_11 Grids_12 Grids_14 Grids_15
    linkage_16 linkage_24 ObjectDetection_11 ObjectDetection_53 ObjectDetection_74 pedigree1
    Pedigree_11 Pedigree_13 Promedus_11 Segmentation_11 Segmentation_12 water
"""


@dataclass
class Approximation:
    model: jp.Model
    reference: dict

    def run(self):
        seconds, compiling, found = meters.from_scratch(
            lambda: jp.infer(self.model, jp.budget(4096), throw=False)
        )
        errors = real_models.marginal_errors(found.marginals, self.reference["marginals"])
        return {
            "answer": "converged" if found.converged else "not converged",
            "sweeps": found.steps,
            "mean_error": errors.mean(),
            "log_partition_error": float(found.log_partition) - self.reference["log_partition"],
            "seconds": seconds,
            "compile_seconds": compiling,
            "right": found.converged,
            "at_most": {"compile_seconds": 10},
        }


def real(name):
    return Approximation(real_models.read(name), real_models.references()[name])


def small():
    model = real_models.spin_glass(3)
    return Approximation(model, vars(jp.infer(model)))


def cases(quick):
    if quick:
        yield "3×3 spin glass", small
    if not real_models.references():
        yield real_models.MISSING
    elif not quick:
        for name in MODELS.split():
            yield name, functools.partial(real, f"{name}.uai")
