"""The choice of counting numbers for the factors of a factor graph."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jaxpot.regions.forests import forest_shares
from jaxpot.regions.sets import Family
from jaxpot.regions.structure import Structure

# Counting numbers are held in fixed point, in which a smaller or larger one would lose its digits.
LEAST_COUNTING, MOST_COUNTING = 2.0**-20, 2.0**10

_COUNTINGS = "'mobius', 'convex', a number, or a list with an array for each group of scopes"
Counting = Literal["mobius", "convex"] | float | Sequence[ArrayLike] | None


def is_mobius(counting: Counting, has_clusters: bool) -> bool:
    """Whether this is the default choice. Any other is checked, and is an error with clusters."""
    if counting is None or (isinstance(counting, str) and counting == "mobius"):
        return True
    if isinstance(counting, str) and counting != "convex":
        raise ValueError(f"counting must be {_COUNTINGS}, not {counting!r}")
    if has_clusters:
        raise ValueError("with clusters, counting can only be 'mobius'; leave out one of the two")
    return False


def factor_counting(
    counting: Counting, structure: Structure, regions: Family, region_of: Int[np.ndarray, " factor"]
) -> Float[np.ndarray, " region"]:
    """The numbers of these `regions`, which hold the factors of several variables."""
    if isinstance(counting, str):
        weights = forest_shares(regions)
    else:
        given, weights = _given_weights(counting, structure), np.ones(regions.shape[0])
        weights[region_of] = given
        if (weights[region_of] != given).any():
            raise ValueError(
                "factors on the same variables share one region, so give them one counting number"
            )
    # As on the device, so that each variable's number agrees with its factors' to the last bit.
    return np.floor(weights * 2.0**31) * 2.0**-31


def _given_weights(counting: Any, structure: Structure) -> Float[np.ndarray, " factor"]:
    """One for each factor of several variables. The entries of other groups are not read."""
    groups = structure.scopes
    counting = counting if isinstance(counting, list | tuple) else [counting] * len(groups)
    if len(counting) != len(groups):
        raise ValueError(
            f"counting has {len(counting)} entries for {len(groups)} groups of scopes;"
            f" it must be {_COUNTINGS}"
        )
    parts = [np.zeros(0)]
    for number, (given, scopes) in enumerate(zip(counting, groups, strict=True)):
        if scopes.shape[1] > 1:
            try:
                parts.append(np.broadcast_to(np.asarray(given, float), len(scopes)))
            except (TypeError, ValueError):
                raise ValueError(
                    f"counting needs one known number for scopes[{number}], or one for each of its"
                    f" {len(scopes)} factors"
                ) from None
    weights = np.concatenate(parts)
    if (bad := weights[~((weights >= LEAST_COUNTING) & (weights <= MOST_COUNTING))]).size:
        raise ValueError(f"a counting number must be positive, from 2^-20 to 1024, not {bad[0]}")
    return weights
