"""What lies between two neighbouring points of a branch: roots, and singular points."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import scipy.optimize

from jaxpot.equilibria import hessian
from jaxpot.equilibria.matrices import Vector
from jaxpot.equilibria.system import Root
from jaxpot.inference.solution import ConvergenceError

Kind = Literal["fold", "pitchfork", "transcritical"]

# Eigenvalues of the Hessian: one that may be all rounding error, and one that counts as 0 at a
# singular point, which is known less well than a regular one.
NOISE, NULL = 1e-7, 1e-5


class StepTooLongError(ConvergenceError):
    """Two points do not lie on one smooth arc."""

    def __init__(self) -> None:
        super().__init__("Newton's method lost the branch between two points; lower step_size")


class Singularity(NamedTuple):
    """`null` has the Hessian's null vectors as columns. `turns`: the parameter reverses here."""

    root: Root
    kind: Kind
    null: np.ndarray
    tangent: Vector
    turns: bool


class Arc:
    """The branch between two points, as a function of the share s of the chord."""

    def __init__(self, first: Root, last: Root) -> None:
        self.first, self.last, self.chord = first, last, last.z - first.z
        self.known = {0.0: first, 1.0: last}

    def __call__(self, s: float) -> Root:
        if s not in self.known:
            # From the nearest points on each side, so as not to slip onto a branch that crosses.
            low, high = max(k for k in self.known if k < s), min(k for k in self.known if k > s)
            share = (s - low) / (high - low)
            guess = (1 - share) * self.known[low].z + share * self.known[high].z
            if (root := self.first.system.newton(guess, self.chord, iterations=20)) is None:
                raise StepTooLongError
            self.known[s] = root
        return self.known[s]

    def zero(self, function: Callable[[Root], float], tol: float = 1e-12) -> float:
        """Where a function that differs in sign at the two ends is 0."""
        return scipy.optimize.brentq(lambda s: function(self(s)), 0, 1, xtol=tol)  # pyright: ignore


def singularities(first: Root, last: Root) -> list[Singularity]:
    """The singular points between two regular ones, in order."""
    arc, found = Arc(first, last), {}
    turns = first.tangent[-1] * last.tangent[-1] < 0

    def record(s: float, turning_pitchfork: bool = False) -> int:
        root = arc(s)
        null = _null_vectors(root)
        kind = "pitchfork" if turning_pitchfork else _classify(root, null, turns)
        tangent = (1 - s) * first.tangent + s * last.tangent
        if all(abs(s - other) > 1e-6 for other in found):
            found[s] = Singularity(root, kind, null, tangent, turning_pitchfork)
        return null.shape[1]

    # Where beliefs are nearly deterministic, eigenvalues can stay within rounding of 0.
    def clear(function: Callable[[Root], float]) -> bool:
        return max(abs(function(first)), abs(function(last))) > NOISE

    rank, end = sorted((first.modes.negative, last.modes.negative))
    while rank < end:
        ranked = lambda root, rank=rank: root.modes.ranked(rank)  # noqa: E731
        rank += record(arc.zero(ranked)) if clear(ranked) else 1
    if not found:
        # One eigenvalue can rise through 0 as another falls, which leaves the index as it was.
        for vector in first.modes.vectors.T:
            tracked = lambda root, vector=vector: _most_like(root.modes, vector)  # noqa: E731
            if not found and _swaps(first.modes, last.modes, vector) and clear(tracked):
                record(arc.zero(tracked))
    if turns and not found:
        # Along the prongs of a pitchfork, the eigenvalue only touches 0.
        record(arc.zero(lambda root: root.tangent[-1], tol=1e-5), turning_pitchfork=True)
    return [found[s] for s in sorted(found)]


def _most_like(modes: hessian.Modes, vector: Vector) -> float:
    return modes.values[np.argmax(np.abs(vector @ modes.vectors))]


def _swaps(before: hessian.Modes, after: hessian.Modes, vector: Vector) -> bool:
    opposite = after.values * _most_like(before, vector) < 0
    share = ((vector @ after.vectors[:, opposite]) ** 2).sum()
    return share > 0.7 and _most_like(before, vector) * _most_like(after, vector) < 0


def _null_vectors(root: Root) -> np.ndarray:
    modes = root.modes
    while (np.abs(modes.values) < NULL).all():
        modes = hessian.modes(root.system.matrices, root.state, 2 * len(modes.values))
    null = modes.vectors[:, np.abs(modes.values) < NULL]
    if not null.size:
        # The eigenvalue jumped over 0, so the step went from one branch to another.
        raise StepTooLongError
    leading = np.argmax(np.abs(null) > 0.1 * np.abs(null).max(axis=0), axis=0)
    return null * np.sign(null[leading, np.arange(null.shape[1])])


def _classify(root: Root, null: np.ndarray, turns: bool) -> Kind:
    """A fold if the parameter pushes along a null vector; else by the entropy's cubic term."""
    roots = np.exp(root.state.log_beliefs / 2)
    push = roots * root.member.drive
    if turns and np.linalg.norm(push @ null) > 1e-7 * np.linalg.norm(push):
        return "fold"
    u = null @ np.random.default_rng(0).uniform(0.5, 1.5, null.shape[1])
    # States this rare add nothing but the rounding error of u, magnified.
    terms = root.system.matrices.counting * u**3 / np.maximum(roots, 1e-8)
    return "pitchfork" if abs(terms.sum()) < 1e-4 * np.abs(terms).sum() else "transcritical"
