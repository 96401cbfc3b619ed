"""`jaxpot infer` with its defaults on each real model, from the start of Python to its exit."""

import functools
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import real_models

HEADER = (
    "| model | answer | largest error of a marginal | error of ln Z | time | memory | target |\n"
    "|---|---|---|---|---|---|---|"
)
MAY_BE_APPROXIMATE = ("2bitcomp_5.cnf.uai", "Grids_15.uai", "ObjectDetection_53.uai")
# Linux starts a child's peak memory at its parent's, so the command runs under a small parent.
MEASURED = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr); exit(status)"
)


@dataclass
class Command:
    file: Path
    evidence: Path | None
    reference: dict
    keep_alive: object = None

    def run(self):
        command = [sys.executable, "-m", "jaxpot", "infer", self.file, "--json"]
        command += ["--evidence", self.evidence] if self.evidence else []
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", MEASURED, *command], capture_output=True)
        seconds = time.perf_counter() - start
        gigabytes = int(done.stderr.split()[-1]) / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
        cells, is_right = self.judge(done)
        limit = 3 if self.file.stat().st_size < 2000 else 30
        missed = "" if is_right and seconds <= limit and gigabytes <= 4 else ", missed"
        return f"{cells} | {seconds:.1f} s | {gigabytes:.2f} GB | {limit} s, 4 GB{missed}"

    def judge(self, done):
        if done.returncode:
            is_zero = b"no state has positive weight" in done.stderr
            answer = "refused: Z = 0" if is_zero else f"exit status {done.returncode}"
            return f"{answer} | |", is_zero and self.reference["log_partition"] is None
        found = json.loads(done.stdout)
        marginal = real_models.marginal_errors(
            found["marginals"], self.reference["marginals"]
        ).max()
        log_partition = abs(found["log_partition"] - self.reference["log_partition"])
        errors = f"{marginal:.0e} | {log_partition:.0e}"
        if not found["exact"]:
            return f"{found['steps']} sweeps | {errors}", self.file.name in MAY_BE_APPROXIMATE
        precision = 2e-4 if self.reference["source"] == "published" else 1e-6
        return f"exact | {errors}", marginal <= 1e-6 and log_partition <= precision


def toy():
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name) / "toy.uai"
    path.write_text("MARKOV 2 2 3 2 1 0 2 0 1 2 1 2 6 1 2 3 4 5 6")
    marginals = [[1 / 6, 5 / 6], [1 / 4, 1 / 3, 5 / 12]]
    reference = {"log_partition": math.log(36), "marginals": marginals, "source": "computed"}
    return Command(path, None, reference, folder)


def cases(quick):
    yield "two variables", toy
    for name, reference in () if quick else real_models.references().items():
        yield name, functools.partial(Command, *real_models.paths(name), reference)
