"""The rightmost eigenvalue of a matrix J that is known only through the products (1 + s J)ⁿ x."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxpot.equilibria.matrices import sparse_linalg
from jaxpot.inference.status import ConvergenceError

# Takes x, s and n, and ends with a projection, which gives the eigenvalue 0 to what it removes.
Product = Callable[[np.ndarray, float, int], np.ndarray]

# Projecting and orthogonalising a vector cost several sweeps, so ARPACK gets one in this many.
SWEEPS = 12
# A longer step separates the rightmost eigenvalues sooner, but lets stiff ones dominate.
STEP = 0.7
# An eigenvalue is not trusted if a disturbance outgrows it by this factor, in so many products.
LARGEST_TRANSIENT, TRANSIENT_PRODUCTS = 100, 100

NOT_FINITE = (
    "the linearised update is not finite here: the flux has no derivative, or the forbidden"
    " entries need float64"
)


class SensitiveEigenvalueError(ConvergenceError):
    """The matrix is so far from normal that rounding moves its eigenvalues."""

    def __init__(self) -> None:
        super().__init__(
            "rounding hides the eigenvalues here: disturbances travel far without coming back, as"
            " on a graph that is nearly a tree. Give the flux by name, or on a small graph use"
            " float64"
        )


def rightmost(product: Product, noise: np.ndarray, tol: float, is_rounded: bool = False) -> complex:
    """Find the largest eigenvalues of (1 + s J)ⁿ, until no smaller one can be further right.

    If the product `is_rounded` where J has exact zeros, the result may be false, and is checked.
    """
    longest = STEP
    # A stiff model would overflow.
    while not np.abs(start := product(noise, longest, SWEEPS)).max() < 1e3:
        if (longest := longest / 4) < 1e-9:
            raise ConvergenceError(NOT_FINITE)
    if not start.any():
        return complex(-1 / longest if product(noise, longest, 0).any() else -np.inf)
    smooth, growths, cosine = _power_steps(product, start, longest)
    growth = growths[-1] if growths else 0.0
    # One eigenvalue is enough if it is real. An iterate that still turns suggests that it is not.
    attempts = [(longest, 1), (longest, 3), (longest / 2, 6)][int(cosine < 0.6) :]
    radius = 0.0
    for step, count in attempts:
        values = _dominant(product, smooth, step, count, tol, growth ** (step / longest))
        if not values:
            continue
        best = max(values, key=np.real)
        # An eigenvalue that was not found has a smaller |1 + s λ| than all that were.
        if 1 + step * (best.real + tol / 10) >= min(abs(1 + step * value) for value in values):
            if is_rounded:
                _check_transient(product, smooth, step, values, growths if step == longest else [])
            return best
        radius = max(radius, *map(abs, values))
    # With this step every eigenvalue lies to the right of the projection's 0.
    step = 1 / (3 / longest + radius)
    start = product(noise, step, 1)
    found = _arpack(product, start, step, 1, k=6, which="LR", ncv=48, tol=step * tol / 10)
    if found is None:
        raise ConvergenceError("ARPACK found no eigenvalue; raise tol")
    if is_rounded:
        _check_transient(product, smooth, step, list((found[0] - 1) / step), [])
    value = max(found[0], key=np.real)
    return complex(value.real - 1, abs(value.imag)) / step


def _check_transient(
    product: Product, vector: np.ndarray, step: float, values: list[complex], growths: list[float]
) -> None:
    """Fail if a disturbance grows far faster than the dominant `values` allow, for a while.

    Along a chain it does until it reaches the end. An error that brings a tiny share of it back
    then makes an eigenvalue that the true matrix does not have. `growths` are those of the
    power steps that gave `vector`.
    """
    sweeps = min(round(SWEEPS * STEP / step), 8 * SWEEPS)
    expected = max(abs(1 + step * value) for value in values) ** sweeps
    transient = math.prod(max(growth / expected, 1) for growth in growths)
    for _ in range(TRANSIENT_PRODUCTS):
        if transient > LARGEST_TRANSIENT:
            raise SensitiveEigenvalueError
        vector = product(vector / np.abs(vector).max(), step, sweeps)
        excess = float(np.abs(vector).max()) / expected
        if not excess > 1.02:
            return
        transient *= excess


def _power_steps(
    product: Product, vector: np.ndarray, step: float
) -> tuple[np.ndarray, list[float], float]:
    """The iterate after two steps of the power method, their growths, and the last cosine."""
    growths, cosine = [], 0.0
    vector = vector / np.abs(vector).max()
    for _ in range(2):
        before = vector / _dot(vector, vector) ** 0.5
        after = product(before, step, SWEEPS)
        if not 0 < (size := _dot(after, after) ** 0.5) < np.inf:
            break
        vector, cosine = after / size, _dot(before, after) / size
        growths.append(size)
    return vector, growths, cosine


def _dominant(
    product: Product, start: np.ndarray, step: float, count: int, tol: float, guess: float
) -> list[complex]:
    """The eigenvalues λ with the largest |1 + s λ|, except those too small for the precision.

    `guess` estimates the largest |1 + s λ|ⁿ.
    """

    def relative_error(power: float) -> float:
        """The relative error of a power that stands for tol * max(|λ|, 0.1) in λ."""
        modulus = float(power) ** (1 / SWEEPS)
        return SWEEPS * tol * max(abs(modulus - 1), 0.1 * step) / max(modulus, 0.1)

    # ARPACK's tolerance depends on the answer. If the first was too loose, go on from there.
    needed = relative_error(guess) * 0.6
    while True:
        found = _arpack(product, start, step, SWEEPS, k=count, ncv=4 + 3 * count, tol=needed)
        if found is None:
            return []
        powers, vectors = found
        used, needed = needed, min(map(relative_error, np.abs(powers)))
        if used <= 1.1 * needed:
            break
        start = np.sum(np.real(vectors) + np.imag(vectors), axis=1)
    # What the projection removes has the eigenvalue 1, and leaves its rounding error behind.
    rounding = np.finfo(start.dtype).eps * max(1, np.abs(powers).max())
    values = []
    for power, vector in zip(powers, vectors.T, strict=True):
        if SWEEPS * tol * abs(power) > rounding:
            # A power has lost the eigenvalue's angle, which one sweep shows.
            swept = product(vector.real, step, 1)
            swept = swept + 1j * product(vector.imag, step, 1) if power.imag else swept
            angle = abs(np.angle(_dot(vector, swept)))
            values.append(complex(abs(power) ** (1 / SWEEPS) * np.exp(1j * angle) - 1) / step)
    return values


def _dot(first: np.ndarray, second: np.ndarray) -> Any:
    # Not by NumPy's BLAS, whose threads would then spin while ARPACK's and XLA's need the cores.
    return np.sum(first.conj() * second).item()


def _arpack(
    product: Product, start: np.ndarray, step: float, sweeps: int, **options: Any
) -> tuple[np.ndarray, np.ndarray] | None:
    """Eigenvalues and eigenvectors of (1 + s J)ⁿ, or None if they do not converge."""

    def apply(vector: np.ndarray) -> np.ndarray:
        if not np.isfinite(result := product(vector, step, sweeps)).all():
            raise ConvergenceError(NOT_FINITE)
        return result

    operator = sparse_linalg.LinearOperator((len(start),) * 2, apply, dtype=start.dtype)
    try:
        return sparse_linalg.eigs(operator, v0=start, maxiter=600 // sweeps, **options)
    except sparse_linalg.ArpackError:
        return None
