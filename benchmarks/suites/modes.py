"""`infer_most_probable` on models that are too wide for a junction tree, beside toulbar2."""

import functools
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import jaxpot as jp
from benchmarks import meters, real_models

# The best known log weights, as rounded where they were published, and the targets.
PROVED, UNPROVED = {"seconds": 10, "gap": 1}, {"seconds": 30}
MODELS = {
    "Segmentation_15": (-380.393, PROVED),
    "ImageAlignment_12": (-1005.468, PROVED),
    "wcsp_11": (-7.712, UNPROVED),
    "Grids_19": (2715.311, UNPROVED),
}


@dataclass
class Search:
    model: jp.Model
    best_known: float
    targets: dict
    memory: float = 3 * 2**30

    def run(self):
        seconds, mode = meters.timed(lambda: jp.infer_most_probable(self.model, memory=self.memory))
        row = {
            "answer": "proved" if mode.exact else "not proved",
            "shortfall": self._shortfall(mode.state),
            "gap": float(mode.energy - mode.bound),
            "seconds": seconds,
            "right": self._shortfall(mode.state) <= 0 and -mode.bound >= self.best_known - 5e-4,
            "at_most": self.targets,
        }
        if not meters.installed("pytoulbar2"):
            return row | {"missing": ["toulbar2"]}
        taken, state = toulbar2(self.model, max(math.ceil(seconds), 2))
        return row | {
            "peer": "toulbar2",
            "peer_seconds": taken,
            "peer_shortfall": self._shortfall(state),
        }

    def _shortfall(self, state):
        return round(self.best_known + self.model.energy(state), 3) + 0.0


def toulbar2(model, seconds):
    """The time that it took, without reading the file, and its best state."""
    import pytoulbar2

    problem = pytoulbar2.CFN(vac=1)
    with tempfile.TemporaryDirectory() as folder:
        jp.write_model(path := Path(folder) / "model.uai", model)
        problem.Read(str(path))
    return meters.timed(lambda: problem.Solve(timeLimit=seconds)[0])


def real(name):
    return Search(jp.read_model(real_models.HARD_FOLDER / f"{name}.map.uai.xz"), *MODELS[name])


def small():
    model = real_models.spin_glass(6)
    return Search(model, -float(jp.infer_most_probable(model).energy), PROVED, memory=2**13)


def cases(quick):
    if quick:
        yield "6×6 spin glass", small
    elif not real_models.HARD_FOLDER.exists():
        yield real_models.HARD_MISSING
    else:
        for name in MODELS:
            yield name, functools.partial(real, name)
