"""How a simulation is cut up: its runs into tiles, and its rounds into pieces."""

import math
import os
from dataclasses import dataclass

import numpy as np
from jaxtyping import ArrayLike, Int

from jaxpot.checks import count

# Arms times rounds times runs that one worker does between two looks at the clock or at Ctrl-C.
_WORK_PER_CALL = {True: 2**28, False: 2**34}


@dataclass(frozen=True)
class Layout:
    """On each device, `threads` threads each work through `tiles` tiles of `width` runs."""

    threads: int
    tiles: int
    width: int


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def layout_for(lanes: int, arms: int, devices: int, threads: int, on_cpu: bool) -> Layout:
    """On a CPU, tiles that fill the vector registers and stay in the cache. Elsewhere, one each.

    With many arms, or few runs, a tile is a lone run, and the vectors lie along its arms.
    """
    threads = min(threads, lanes)
    each = math.ceil(lanes / (devices * threads))
    if not on_cpu:
        return Layout(threads, 1, each)
    # Lone runs round differently from vectors of them, so this must not depend on the workers.
    if arms > 640 or lanes <= (4 if arms <= 32 else 16):
        return Layout(threads, each, 1)
    # LLVM unrolls a shorter loop than 32 instead of vectorising it.
    tiles = math.ceil(each / (128 if arms <= 32 else 64 if arms <= 256 else 48))
    return Layout(threads, tiles, max(16 * math.ceil(each / tiles / 16), 32))


def checkpoints_for(checkpoints: ArrayLike, rounds: int) -> Int[np.ndarray, " checkpoints"]:
    """The rounds at which to report, given as a list or as how many to space evenly."""
    if np.ndim(checkpoints) == 0:
        number = min(count(checkpoints, "checkpoints"), rounds)
        return np.arange(1, number + 1, dtype=np.int64) * rounds // number
    given = np.asarray(checkpoints)
    if given.ndim > 1 or not np.all((given >= 1) & (given <= rounds) & (given == given.round())):
        raise ValueError(f"`checkpoints` must be whole numbers from 1 to rounds, {rounds}.")
    if np.any(np.diff(given.astype(np.int64)) < 0):
        raise ValueError("`checkpoints` must be in increasing order.")
    return np.union1d(given.astype(np.int64), [rounds])


def pieces_for(
    checkpoints: Int[np.ndarray, " checkpoints"], work_per_round: int | None, on_cpu: bool
) -> Int[np.ndarray, "calls pieces"]:
    """Lengths of pieces of time, of which one ends at each checkpoint, grouped into calls.

    Pieces are close to equal in length, which wastes little where a loop must have a fixed one.
    With no `work_per_round`, there is one call.
    """
    rounds = int(checkpoints[-1])
    per_call = max(_WORK_PER_CALL[on_cpu] // work_per_round, 1) if work_per_round else rounds
    longest = min(math.ceil(rounds / len(checkpoints)), per_call)
    lengths = []
    for gap in np.diff(checkpoints, prepend=0).tolist():
        parts = math.ceil(gap / longest)
        lengths += [gap // parts + (part < gap % parts) for part in range(parts)]
    pieces = math.ceil(len(lengths) / math.ceil(rounds / per_call))
    return np.pad(np.array(lengths, np.int32), (0, -len(lengths) % pieces)).reshape(-1, pieces)
