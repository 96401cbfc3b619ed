"""`jaxpot infer` with its defaults, on models that are too wide for a junction tree."""

import functools
import json
from dataclasses import dataclass

import jax
import numpy as np
from scipy.special import softmax

import jaxpot as jp
from benchmarks import meters, real_models

# The published ln Z, to three decimals.
MODELS = {
    "linkage_11": -71.789,
    "linkage_18": -180.804,
    "linkage_19": -135.910,
    "c432.isc.cnf": 24.953,
    "log-1.cnf": 47.782,
    "ra.cnf": 659.167,
    "2bitmax_6.cnf": 67.502,
}


@dataclass
class Command:
    name: str

    def run(self):
        file, truth = real_models.HARD_FOLDER / f"{self.name}.uai", MODELS[self.name]
        arguments = ["-m", "jaxpot", "infer", file, "--evidence", f"{file}.evid", "--json"]
        figures, done = meters.program(arguments)
        found = json.loads(done.stdout)
        lower, upper = found["bounds"]
        row = figures | {
            "answer": "exact" if found["exact"] else "estimate" if found["converged"] else "guess",
            "log_partition_error": abs(found["log_partition"] - truth),
            "lower_gap": truth - lower,
            "upper_gap": upper - truth,
            "right": lower - 1e-3 <= truth <= upper + 1e-3,
            "at_most": {"seconds": 60, "resident_bytes": 4e9},
        }
        if self.name != "2bitmax_6.cnf":
            row["at_most"]["log_partition_error"] = 0.2
        if self.name.startswith("linkage"):
            expected = long_run(jp.read_model(file, f"{file}.evid"))
            row["mean_error"] = real_models.marginal_errors(expected, found["marginals"]).mean()
            row["at_most"]["mean_error"] = 0.01
        return row


def long_run(model, runs=4, samples=200_000):
    """Marginals from independent runs that are each many times as large as those of `infer`."""
    graph, logs, marginals = jp.RegionGraph(model.scopes, model.states), [], []
    for key in jax.random.split(jax.random.key(1), runs):
        drawn = jp.sample(
            graph, model.energies, key, samples, evidence=model.evidence, weighted=True
        )
        weights, most = np.asarray(drawn.weights, float), model.states.max()
        marginals.append([np.bincount(row, weights, most) for row in np.asarray(drawn.states).T])
        logs.append(float(drawn.log_partition))
    return np.tensordot(softmax(logs), marginals, 1)


def cases(quick):
    if quick or not real_models.HARD_FOLDER.exists():
        yield real_models.HARD_MISSING
    else:
        for name in MODELS:
            yield name, functools.partial(Command, name)
