"""Reading a large UAI file, against NumPy's parse of the same numbers."""

import tempfile
from pathlib import Path

import numpy as np

import jaxpot as jp
from benchmarks.harness import Race


def race(megabytes, states, digits):
    """A ring of pairwise factors, whose weights have so many digits."""
    random, folder = np.random.default_rng(0), tempfile.TemporaryDirectory()
    weights = random.uniform(1, 9, (1000, states**2)).round(digits - 1)
    tables = [f"\n{states**2}\n{' '.join(f'{w:.{digits}g}' for w in row)}\n" for row in weights]
    factors = int(megabytes * 1e6 / (len(tables[0]) + 16))
    which = np.arange(factors) % len(tables)
    path = Path(folder.name) / "ring.uai"
    with path.open("w") as file:
        file.write(f"MARKOV\n{factors}\n{f'{states} ' * factors}\n{factors}\n")
        file.writelines(f"2 {a} {(a + 1) % factors}\n" for a in range(factors))
        file.writelines(tables[number] for number in which)

    def parse(keep_alive=folder):
        with path.open("rb") as file:
            file.readline()
            return np.fromstring(file.read(), sep=" ")

    def agree(model, numbers):
        parsed = numbers[-factors * (1 + states**2) :].reshape(factors, -1)[:, 1:]
        np.testing.assert_allclose(model.energies[0].reshape(factors, -1), -np.log(parsed))

    peers = {"np.fromstring": parse}
    return Race(lambda: jp.read_model(path), peers, agree, 1 / 3, repeats=3, cold=True)


def cases(quick):
    size = 0.1 if quick else 100
    yield f"{size} MB of 2×2 tables, 6 digits", lambda: race(size, 2, 6)
    if not quick:
        yield f"{size} MB of 2×2 tables, 1 digit", lambda: race(size, 2, 1)
        yield f"{size} MB of 30×30 tables, 16 digits", lambda: race(size, 30, 16)
