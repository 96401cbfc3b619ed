"""How much more an anytime method may do."""

import math
import time
from numbers import Real

# Costs are in nominal seconds: what the work takes on one core of a small cloud machine.
FIXED_WORK = 22.0


class Effort:
    """A time limit or, without one, a fixed amount of work, so that the answer repeats."""

    def __init__(self, seconds: float | None, work: float = FIXED_WORK) -> None:
        is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 <= seconds < math.inf):
            raise ValueError(f"seconds must be a finite number >= 0, or None, not {seconds!r}")
        self.total = work if seconds is None else float(seconds)
        self._start = None if seconds is None else time.monotonic()
        self._spent = 0.0
        self._whole: Effort | None = None

    @property
    def is_timed(self) -> bool:
        return self._start is not None

    @property
    def left(self) -> float:
        return self.total - (self._spent if self._start is None else time.monotonic() - self._start)

    def spend(self, cost: float) -> None:
        """Count work of a predicted cost. Under a time limit, the clock counts instead."""
        self._spent += cost
        if self._whole is not None:
            self._whole.spend(cost)

    def part(self, share: float) -> "Effort":
        """A share of what is left. What it spends is spent here too."""
        seconds = share * max(self.left, 0)
        part = Effort(seconds if self.is_timed else None, seconds)
        part._whole = self
        return part
