"""Time jaxpot and its peers side by side, after checking that their answers agree."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

HEADER = (
    "| work | jaxpot | first call | fastest peer | its time | speed-up (range) | target |\n"
    "|---|---|---|---|---|---|---|"
)


@dataclass
class Race:
    """One job, as calls without arguments that each do all of it and return the answer.

    `target` is the least speed-up wanted over the fastest peer; "at most 3x its time" is 1/3.
    `agree(ours, theirs)` raises if the answers differ. A peer that is not installed is `None`.
    """

    ours: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any] | None]
    agree: Callable[[Any, Any], None]
    target: float | None = None
    repeats: int = field(default=7, kw_only=True)

    def run(self) -> str:
        """The cells of this race's row in the table, after the name of the work."""
        first_call, answer = _timed(self.ours)
        once = {}
        for name, peer in self.peers.items():
            if peer is not None:
                self.agree(answer, _timed(peer)[1])
                once[name] = _timed(peer)[0]
        # Repeating a peer that is far behind the others would only lengthen the run.
        close = {name: self.peers[name] for name in once if once[name] < 2 * min(once.values())}
        calls = {"jaxpot": self.ours, **close}
        times = {name: [] for name in calls}
        for _ in range(self.repeats):
            for name, call in calls.items():
                times[name].append(_steady(call))
        ours = times.pop("jaxpot")
        cells = f"{_duration(statistics.median(ours))} | {_duration(first_call)}"
        missing = "".join(f" ({name} missing)" for name in self.peers if name not in once)
        if not times:
            return f"{cells} | {missing.strip()} | | |"
        fastest = min(times, key=lambda name: statistics.median(times[name]))
        ratios = np.divide(times[fastest], ours)
        ratio = np.median(ratios)
        target = (
            f"{self.target:.3g}x{'' if ratio >= self.target else ', missed'}" if self.target else ""
        )
        return (
            f"{cells} | {fastest}{missing} | {_duration(statistics.median(times[fastest]))} | "
            f"{ratio:.3g}x ({ratios.min():.3g}-{ratios.max():.3g}) | {target}"
        )


def close_to(tolerance: float) -> Callable[[Any, Any], None]:
    """An `agree` that compares two pytrees of arrays entry by entry."""

    def agree(ours, theirs):
        for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            np.testing.assert_allclose(mine, other, atol=tolerance, rtol=tolerance)

    return agree


def _timed(call):
    start = time.perf_counter()
    answer = jax.block_until_ready(call())
    return time.perf_counter() - start, answer


def _steady(call, at_least=0.05):
    """The median of enough calls to outlast the spinning threads of the previous library."""
    times = []
    while sum(times) < at_least:
        times.append(_timed(call)[0])
    return statistics.median(times)


def _duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
