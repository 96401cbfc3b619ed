"""Branches of equilibria: following one, reading it, and switching to another."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxpot.checks import count
from jaxpot.equilibria.linearised import Stability, stability
from jaxpot.equilibria.matrices import Vector, in_float64, refuse_traced
from jaxpot.equilibria.singularities import Arc, Kind, Singularity
from jaxpot.equilibria.system import Family, System, SystemRoot
from jaxpot.equilibria.walk import walk
from jaxpot.inference.inputs import Evidence, check_setting
from jaxpot.inference.solution import Solution
from jaxpot.inference.solving import solve
from jaxpot.inference.status import ConvergenceError
from jaxpot.progress import bar
from jaxpot.regions.fields import Field
from jaxpot.regions.graph import RegionGraph

MIN_POINTS = 20


class Equilibrium:
    """One equilibrium of a `Branch` or a `spectrum`, in float64.

    Attributes:
        parameter: β, or the argument of the function that gives the energies.
        beta: the inverse temperature.
        solution: its marginals and thermodynamic quantities. It also serves as `init=`.
    """

    def __init__(self, root: SystemRoot) -> None:
        self._root, self.parameter = root, root.parameter
        self.beta = float(root.member.beta)
        with jax.enable_x64(True):
            self.solution: Solution = root.solution

    @property
    def energy(self) -> float:
        """The mean energy $U$."""
        return float(self.solution.energy)

    @property
    def free_energy(self) -> float:
        """The Bethe-Kikuchi free energy $F$."""
        return float(self.solution.free_energy)

    @property
    def beliefs(self) -> Field:
        """The belief of every region."""
        return Field(np.exp(self._root.state.log_beliefs), self._root.system.graph.layout)  # pyright: ignore

    @functools.cached_property
    def stability(self) -> Stability:
        """The rightmost eigenvalue of the linearised update, under the default flux."""
        return stability(self._root.system.graph, self.solution)

    @property
    def stable(self) -> bool:
        """Whether belief propagation returns to it."""
        return self.stability.stable

    @property
    def morse_index(self) -> int:
        r"""The number of directions in which $\beta F$ curves downwards; 0 at a local minimum."""
        return self._root.eigenpairs.negative

    def __repr__(self) -> str:
        return (
            f"Equilibrium(at {self.parameter:.6g}, U={self.energy:.6g}, F={self.free_energy:.6g},"
            f" {'stable' if self.stable else 'unstable'})"
        )


class SingularPoint(Equilibrium):
    r"""An equilibrium at which a direction of $\delta C_1$ is tangent to the consistent manifold.

    It is only marginally stable, so rounding decides its `stable` and its `morse_index`.

    Attributes:
        kind: at a `"fold"` the branch turns back. At a `"pitchfork"` another leaves in two mirror
            images, and at a `"transcritical"` point another crosses.
        null_vectors: a basis of the changes of the beliefs on which the Hessian vanishes.
    """

    def __init__(self, singularity: Singularity) -> None:
        super().__init__(singularity.root)
        self._singularity = singularity
        self.kind: Kind = singularity.kind
        sqrt_beliefs = self.beliefs.map(np.sqrt)  # pyright: ignore
        self.null_vectors = [sqrt_beliefs.map(u.__mul__) for u in singularity.null.T]

    def __repr__(self) -> str:
        return f"SingularPoint({self.kind} at {self.parameter:.9g}, U={self.energy:.6g})"


@dataclasses.dataclass(frozen=True)
class BranchSettings:
    bounds: tuple[float, float]
    step_size: float
    max_steps: int
    throw: bool
    progress: bool | None


@dataclasses.dataclass(frozen=True, repr=False)
class Branch:
    """A curve of equilibria, from `continuation`. Its arrays have an entry for each of `points`.

    Attributes:
        points: the equilibria in order, the singular points among them.
        complete: whether it reached a bound or closed on itself. Otherwise `throw=False` was given.
    """

    points: tuple[Equilibrium, ...]
    complete: bool
    _settings: BranchSettings

    @property
    def parameter(self) -> Float[np.ndarray, " point"]:
        """β, or the argument of the function that gives the energies."""
        return self._each("parameter")

    @property
    def energy(self) -> Float[np.ndarray, " point"]:
        """The mean energy $U$."""
        return self._each("energy")

    @property
    def free_energy(self) -> Float[np.ndarray, " point"]:
        """The Bethe-Kikuchi free energy $F$."""
        return self._each("free_energy")

    @property
    def entropy(self) -> Float[np.ndarray, " point"]:
        """The Bethe-Kikuchi entropy $S$."""
        return self._each("solution.entropy")

    @property
    def marginals(self) -> Float[np.ndarray, "point variable state"]:
        """The marginal of each variable, padded with zeros."""
        return self._each("solution.marginals")

    @property
    def growth(self) -> Float[np.ndarray, " point"]:
        """The largest real part of an eigenvalue of the linearised update."""
        return self._each("stability.growth")

    @property
    def stable(self) -> Bool[np.ndarray, " point"]:
        """Whether belief propagation returns to each point."""
        return self._each("stable")

    @property
    def morse_index(self) -> Int[np.ndarray, " point"]:
        r"""The number of directions in which $\beta F$ curves downwards."""
        return self._each("morse_index")

    @property
    def singular_points(self) -> list[SingularPoint]:
        """The folds and branch points, in order."""
        return [point for point in self.points if isinstance(point, SingularPoint)]

    def at(self, parameter: float) -> list[Equilibrium]:
        """The equilibria of this branch with this parameter, in order; folds give several."""
        close = 1e-10 * np.ptp(self._settings.bounds)
        signs = np.sign(self.parameter - parameter) * (abs(self.parameter - parameter) > close)
        found = []
        with jax.enable_x64(True):
            for number, point in enumerate(self.points):
                if number and signs[number - 1] * signs[number] < 0:
                    arc = Arc(self.points[number - 1]._root, point._root)
                    found.append(Equilibrium(arc(arc.zero(lambda r: r.parameter - parameter))))
                elif signs[number] == 0 and not (number and point._root is self.points[0]._root):
                    found.append(point)
        return found

    def switch(self, point: SingularPoint, direction: float | Sequence[float] = 1) -> "Branch":
        """Follow the other branch through a branch point, within the same bounds.

        `direction` is 1 or -1, for the two ways along the null vector. Where there are several
        `null_vectors`, it may weigh them; Newton's method then finds a branch near that direction.
        """
        if not isinstance(point, SingularPoint) or point.kind == "fold":
            raise ValueError("a branch can only be left at a pitchfork or a transcritical point")
        root, _, null, tangent, turns = point._singularity
        weights = np.atleast_1d(np.asarray(direction, float))
        if weights.ndim > 1 or len(weights) > null.shape[1] or not 0 < abs(weights).sum() < np.inf:
            raise ValueError(
                f"direction must be 1, -1, or weights for the {null.shape[1]} null vectors,"
                f" not {direction!r}"
            )
        linear = root.linearise()
        change = np.exp(root.state.log_beliefs / 2) * (null[:, : len(weights)] @ weights)
        seed = weights[0] * root.system.axis if turns else -linear.variations.T @ change
        tangent = linear.kernel(tangent)
        across = linear.kernel(seed)
        across -= (across @ tangent) * tangent
        with jax.enable_x64(True):
            return _follow(point, across / np.linalg.norm(across), self._settings)

    def _each(self, name: str) -> np.ndarray:
        return np.array([*map(operator.attrgetter(name), self.points)])

    def __repr__(self) -> str:
        return (
            f"Branch({len(self.points)} points from {self.points[0].parameter:.6g} to"
            f" {self.points[-1].parameter:.6g}, singular points: {self.singular_points})"
        )


def continuation(
    graph: RegionGraph,
    energies: Family,
    start: float,
    stop: float,
    *,
    beta: ArrayLike | None = None,
    evidence: Evidence = None,
    init: Solution | Equilibrium | None = None,
    bounds: tuple[float, float] | None = None,
    step_size: float = 0.1,
    max_steps: int = 2000,
    throw: bool = True,
    progress: bool | None = None,
) -> Branch:
    r"""Follow a branch of equilibria, stable or not, and locate its singular points.

    The branch is a curve of solutions of $\delta\Phi(\beta h + \delta\varphi) = 0$.
    It runs from `start` towards `stop`, goes around folds and straight through branch points,
    and ends where it leaves the bounds or closes on itself. It computes in float64, on the host.

    Args:
        graph: the regions.
        energies: tables as in `solve`, and then the parameter is β; or a JAX function from the
            parameter to such tables.
        start: the first value of the parameter.
        stop: the value to head for.
        beta: the fixed β that goes with a function; 1 by default.
        evidence: as in `solve`.
        init: an equilibrium at or near `start`. By default it is the one that `solve` finds.
        bounds: the least and greatest parameter; by default `start` and `stop`.
        step_size: the most that an entry of βh or of the flux may change in a step, while they are
            of order 1. Two singular points within one step can cancel and be missed.
        max_steps: the most steps to take.
        throw: whether to raise if the branch cannot be followed to its end, or return that part.
        progress: whether a long call shows a bar; by default on a terminal. `switch` follows suit.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3), periodic=True), 1.0)
    >>> branch = jp.equilibria.continuation(jp.RegionGraph(scopes, states), energies, 0.0, 0.5)
    >>> branch.singular_points
    [SingularPoint(pitchfork at 0.34657359, U=-6)]
    >>> branch.switch(branch.singular_points[0]).points[-1]
    Equilibrium(at 0.5, U=-15.9089, F=-18.4465, stable)
    """
    refuse_traced((start, stop, bounds))
    if beta is not None and not callable(energies):
        raise ValueError("with fixed energies the parameter is beta, so give it as start and stop")
    start, stop = float(start), float(stop)
    low, high = map(float, sorted((start, stop)) if bounds is None else bounds)
    if not (-np.inf < low <= start <= high < np.inf and low <= stop <= high and start != stop):
        raise ValueError("start and stop must be finite, differ, and lie within the bounds")
    check_setting("step_size", step_size, positive=True)
    max_steps = count(max_steps, "max_steps", least=0)
    with jax.enable_x64(True):
        system = System(graph, energies, 1.0 if beta is None else beta, evidence, start)
        root = first_root(system, start, init)
        settings = BranchSettings((low, high), step_size, max_steps, throw, progress)
        return branch_from(root, stop, settings)


def first_root(system: System, parameter: float, init: Solution | Equilibrium | None) -> SystemRoot:
    """The equilibrium next to `init`, or by default the one that `solve` finds."""
    member = system.member(parameter)
    if init is None and (member.scaled.largest > 0 or not _uniform_is_root(system, parameter)):
        init = solve(system.graph, member.energies, member.beta, system.evidence)
    if init is not None:
        system = system.based_on(in_float64(system.graph, init)[1])  # pyright: ignore
    root = system.newton(system.point(parameter), system.axis, 60, max_step=0.5)
    if root is None:
        raise ConvergenceError(
            f"Newton's method found no equilibrium near the start at {parameter:.10g}. Either init"
            " belongs to another model, or some beliefs tend to 0 without being forbidden"
        )
    return root


def _uniform_is_root(system: System, parameter: float) -> bool:
    return system.newton(system.point(parameter), system.axis, 1) is not None


def branch_from(root: SystemRoot, stop: float, settings: BranchSettings) -> Branch:
    """The branch that leaves a root in the direction of `stop`."""
    first = root.facing(np.sign(stop - root.parameter) * root.system.axis)
    return _follow(Equilibrium(first), first.tangent, settings)


def _follow(first: Equilibrium, tangent: Vector, settings: BranchSettings) -> Branch:
    singular = isinstance(first, SingularPoint)
    steps = walk(first._root, tangent, settings.bounds, settings.step_size, MIN_POINTS, singular)
    points = [first]
    try:
        with bar(None, " steps", settings.progress) as shown:
            for passed, root in _at_most(steps, settings.max_steps):
                points += [*map(SingularPoint, passed), Equilibrium(root)]
                shown.update()
    except ConvergenceError:
        if settings.throw:
            raise
        return Branch(tuple(points), False, settings)
    return Branch(tuple(points), True, settings)


def _at_most(steps: Iterator, most: int) -> Iterator:
    yield from itertools.islice(steps, most)
    if next(steps, None) is not None:
        raise ConvergenceError(
            "the branch did not reach a bound within max_steps; raise it or step_size."
            " throw=False returns the part that was followed"
        )
