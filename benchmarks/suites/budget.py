"""`infer` on clusters of 4096 entries, on the real models whose junction trees are larger."""

import functools
import statistics
import time
from dataclasses import dataclass

import jax

import jaxpot as jp
from benchmarks import real_models

HEADER = (
    "| model | sweeps | mean error of a marginal | error of ln Z | time | compiling | target |\n"
    "|---|---|---|---|---|---|---|"
)
MODELS = """
    2bitcomp_5.cnf Alchemy_11 CSP_11 CSP_12 DBN_11 DBN_14 Grids_11 Grids_12 Grids_14 Grids_15
    linkage_16 linkage_24 ObjectDetection_11 ObjectDetection_53 ObjectDetection_74 pedigree1
    Pedigree_11 Pedigree_13 Promedus_11 Segmentation_11 Segmentation_12 water
"""


@dataclass
class Approximation:
    model: jp.Model
    reference: dict
    errors: list

    def run(self):
        compiling = []

        def listen(event, seconds, **_):
            if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
                compiling.append(seconds)

        jax.clear_caches()
        jax.monitoring.register_event_duration_secs_listener(listen)
        start = time.perf_counter()
        found = jp.infer(self.model, jp.budget(4096), throw=False)
        seconds = time.perf_counter() - start
        jax.monitoring.unregister_event_duration_listener(listen)
        error = real_models.marginal_errors(found.marginals, self.reference["marginals"]).mean()
        self.errors.append(error)
        missed = "" if found.converged and sum(compiling) <= 10 else ", missed"
        return (
            f"{found.steps}{'' if found.converged else ', not converged'} | {error:.1e} |"
            f" {found.log_partition - self.reference['log_partition']:.1e} | {seconds:.1f} s |"
            f" {sum(compiling):.1f} s | converges; compiles in 10 s{missed}"
        )


@dataclass
class Median:
    errors: list

    def run(self):
        median = statistics.median(self.errors or [float("nan")])
        return f"| {median:.1e} | | | | 2e-3{'' if median <= 2e-3 else ', missed'}"


def real(name, errors):
    return Approximation(real_models.read(name), real_models.references()[name], errors)


def small():
    model = real_models.spin_glass(3)
    return Approximation(model, vars(jp.infer(model)), [])


def cases(quick):
    if quick or not real_models.references():
        yield "3×3 spin glass", small
        return
    errors = []
    for name in MODELS.split():
        yield name, functools.partial(real, f"{name}.uai", errors)
    yield "median", lambda: Median(errors)
