"""`jaxpot infer` with its defaults on each real model, from the start of Python to its exit."""

import functools
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks import meters, real_models

MAY_BE_APPROXIMATE = ("2bitcomp_5.cnf.uai", "Grids_15.uai", "ObjectDetection_53.uai")


@dataclass
class Command:
    file: Path
    evidence: Path | None
    reference: dict
    keep_alive: object = None

    def run(self):
        arguments = ["-m", "jaxpot", "infer", self.file, "--json"]
        arguments += ["--evidence", self.evidence] if self.evidence else []
        if order := real_models.table_order(self.file.name):
            arguments += ["--table-order", order]
        figures, done = meters.program(arguments)
        limits = {"seconds": 3 if self.file.stat().st_size < 2000 else 30, "resident_bytes": 4e9}
        return self.judge(done) | figures | {"at_most": limits}

    def judge(self, done):
        if done.returncode:
            is_zero = "no state has positive weight" in done.stderr
            return {
                "answer": "refused: Z = 0" if is_zero else f"exit status {done.returncode}",
                "right": is_zero and self.reference["log_partition"] is None,
            }
        found = json.loads(done.stdout)
        marginal = real_models.marginal_errors(
            found["marginals"], self.reference["marginals"]
        ).max()
        log_partition = abs(found["log_partition"] - self.reference["log_partition"])
        row = {"largest_error": marginal, "log_partition_error": log_partition}
        if not found["exact"]:
            is_right = self.file.name in MAY_BE_APPROXIMATE
            return row | {"answer": "estimate", "right": is_right and found["converged"]}
        precision = 2e-4 if self.reference["source"] == "published" else 1e-6
        return row | {"answer": "exact", "right": marginal <= 1e-6 and log_partition <= precision}


def toy():
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name) / "toy.uai"
    path.write_text("MARKOV 2 2 3 2 1 0 2 0 1 2 1 2 6 1 2 3 4 5 6")
    marginals = [[1 / 6, 5 / 6], [1 / 4, 1 / 3, 5 / 12]]
    reference = {"log_partition": math.log(36), "marginals": marginals, "source": "computed"}
    return Command(path, None, reference, folder)


def cases(quick):
    yield "two variables", toy
    if not real_models.references():
        yield real_models.MISSING
    for name, reference in () if quick else real_models.references().items():
        yield name, functools.partial(Command, *real_models.paths(name), reference)
