"""A potential as the solver and the derivative rules see it. `Potential` gives the defaults."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxtyping import Array, ArrayLike

from jaxpot.printing import Brief
from jaxpot.simplex.rows import Entries, PerRow, Rows, RowSolution


class PsiTangent(NamedTuple):
    """A change of psi(u) by `value + psi'(u) * (argument + offset)`. `None` stands for 0."""

    value: Entries | None = None
    argument: Entries | None = None
    # The same for a whole row, so it moves the normaliser and no probability.
    offset: PerRow | float = 0.0


class AbstractPotential(Brief):
    """The functions of a potential that act entry by entry, and what a family may specialise."""

    @property
    @abc.abstractmethod
    def bound(self) -> Any:
        """The pole of psi."""

    @abc.abstractmethod
    def psi(self, u: Entries) -> Entries: ...

    @abc.abstractmethod
    def log_psi(self, u: Entries) -> Entries: ...

    @abc.abstractmethod
    def psi_and_slope(self, u: Entries) -> tuple[Entries, Entries]: ...

    @abc.abstractmethod
    def inverse(self, z: Entries) -> Entries: ...

    @abc.abstractmethod
    def primal(self, z: Entries) -> Entries: ...

    @abc.abstractmethod
    def newton_step(self, mass: Array, slope: Array, total: ArrayLike) -> Array: ...

    @property
    @abc.abstractmethod
    def _known_to_increase(self) -> bool:
        """Whether psi needs no check that it increases."""

    @property
    @abc.abstractmethod
    def _steep(self) -> bool | Array:
        """Whether the slope of psi may be unbounded at the edge of the support."""

    @property
    @abc.abstractmethod
    def _has_one_parameter_per_row(self) -> bool:
        """Whether it holds at most one array, which broadcasts to one number for each row."""

    @abc.abstractmethod
    def _parameter_shape(self) -> tuple[int, ...]:
        """The shape to which the parameters broadcast an entry."""

    @abc.abstractmethod
    def _defines(self, method: str) -> bool:
        """Whether the subclass gives a formula for `method`, which is otherwise computed."""

    @abc.abstractmethod
    def _slope(self, u: Entries, z: Entries) -> Entries:
        """Return psi'(u), from u or from z = psi(u)."""

    @abc.abstractmethod
    def _row_slopes(self, rows: Rows, p: Entries) -> tuple[Entries, PerRow | float] | None:
        """Return the slopes of plain rows and their sums, if there is a fast formula in `p`.

        It is never differentiated.
        """

    @abc.abstractmethod
    def _centred_dual(self, rows: Rows, solution: RowSolution) -> PerRow | None:
        """Return D(y - origin) of plain rows, if there is a fast formula and f(0) = 0.

        It is never differentiated.
        """

    @abc.abstractmethod
    def _row_logs(self, rows: Rows, solution: RowSolution) -> Entries | None:
        """Return ln P of plain rows, if there is a fast formula that never underflows."""

    @abc.abstractmethod
    def _psi_tangent(self, u: Entries, z: Entries, tangent: Any) -> PsiTangent:
        """Return how a `tangent` of the parameters moves z = psi(u)."""

    @abc.abstractmethod
    def _solve(self, rows: Rows) -> RowSolution:
        """Normalise the rows. This is never differentiated."""

    @abc.abstractmethod
    def _on_shards(self, solver: Callable, blocks: Any, axis: int = -1) -> Any:
        """Run `solver(self, blocks, axis_names)` on each device by itself."""
