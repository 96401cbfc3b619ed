"""Weighted samples, by sequential Monte Carlo along mini-buckets.

Each variable is drawn from the product of its bucket's tables. A step's weight is the sum of that
product over the parts' messages. The upper bound times the product of those weights is an unbiased
estimate of Z, and resampling keeps it so.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import logsumexp

from jaxpot.elimination.weighted_buckets import Choice, WeightedBuckets


class Particles(NamedTuple):
    """Joint states with their weights, whose mean estimates Z.

    `normalisers` has the log of that mean after each step of a `Sampler`.
    """

    states: Int[np.ndarray, "variable count"]
    log_weights: Float[np.ndarray, " count"]
    normalisers: Sequence[float] = ()

    @property
    def log_partition(self) -> float:
        return float(np.asarray(logsumexp(self.log_weights)) - np.log(len(self.log_weights)))


class Sampler:
    """Draws from mini-buckets as they stand now."""

    def __init__(self, buckets: WeightedBuckets) -> None:
        self._bound, self._choices = buckets.choices(np.float32)
        states = buckets.structure.states
        self._dtype = np.min_scalar_type(-int(states.max(initial=1)))
        # Only the variables that a later step reads must follow each resampling at once.
        self._drawn_at, self._last_read = np.full((2, len(states)), -1)
        self._reads = 0
        for step, choice in enumerate(self._choices):
            self._drawn_at[choice.variables] = step
            for stage in choice.stages:
                self._last_read[stage.variables] = step
                self._reads += stage.variables.size + 4 * stage.shape[0] * stage.shape[-1]
        widest = max((len(c.variables) * len(c.tables[0]) for c in self._choices), default=0)
        self.bytes_per_particle = 32 + len(states) * self._dtype.itemsize + 16 * widest

    def cost(self, count: int) -> float:
        """The nominal seconds of a `draw`."""
        return 2e-9 * self._reads * count + 1e-4 * len(self._choices)

    def draw(self, count: int, random: np.random.Generator) -> Particles:
        states = np.zeros((len(self._drawn_at), count), self._dtype)
        log_weights, resamplings = np.full(count, self._bound), []
        normaliser, normalisers = self._bound, []
        for step, choice in enumerate(self._choices):
            cumulative, gain = _cumulative_weights(choice, states)
            if len(choice.stages) > 1:  # With one part for each variable, every gain is 0.
                log_weights += gain
                normaliser, ancestors = _resample(log_weights, random)
                if ancestors is not None:
                    log_weights[:] = normaliser
                    live = np.flatnonzero((self._drawn_at < step) & (self._last_read >= step))
                    states[live] = states[live].take(ancestors, axis=1)
                    cumulative = cumulative.take(ancestors, axis=2)
                    resamplings.append((step, ancestors))
            normalisers.append(normaliser)
            level = (1 - random.random(cumulative.shape[1:], np.float32)) * cumulative[-1]
            states[choice.variables] = (cumulative[:-1] < level).sum(axis=0, dtype=self._dtype)
        self._follow_lineages(states, resamplings)
        return Particles(states, log_weights, normalisers)

    def neglect(
        self, states: Int[np.ndarray, "variable count"], normalisers: Sequence[float]
    ) -> Float[np.ndarray, " count"]:
        """By how many nats some step gave each state's beginning less than the state's own share.

        Beyond the log of the number of particles, the sampler cannot reach a state that it should.
        """
        totals, least = np.full(states.shape[1], self._bound), np.full(states.shape[1], np.inf)
        share = totals
        for choice, normaliser in zip(self._choices, normalisers, strict=True):
            chosen = np.take_along_axis(choice.scores(states), states[None, choice.variables], 0)
            totals = totals + chosen[0].sum(axis=0, dtype=np.float64)
            share = totals - normaliser
            least = np.minimum(least, share)
        return share - least

    def _follow_lineages(self, states: np.ndarray, resamplings: list) -> None:
        """Apply to each variable the resamplings that came after it was last read."""
        lineage = np.arange(states.shape[1])
        missed = np.searchsorted([step for step, _ in resamplings], self._last_read, "right")
        for number, (_, ancestors) in reversed(list(enumerate(resamplings))):
            lineage, rows = ancestors[lineage], np.flatnonzero(missed == number)
            states[rows] = states[rows].take(lineage, axis=1)


def _cumulative_weights(choice: Choice, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Running sums over the states of each variable, and the log of each particle's total."""
    scores = choice.scores(states)
    peak = scores.max(axis=0, initial=np.finfo(scores.dtype).min)
    scores -= peak
    np.exp(scores, out=scores)
    for state in range(1, len(scores)):
        scores[state] += scores[state - 1]
    with np.errstate(divide="ignore"):
        return scores, (peak + np.log(scores[-1])).sum(axis=0, dtype=np.float64)


def _resample(
    log_weights: np.ndarray, random: np.random.Generator
) -> tuple[float, np.ndarray | None]:
    """The log of the mean weight, and ancestors if fewer than half of the particles count."""
    count, peak = len(log_weights), log_weights.max()
    if peak == -np.inf:
        return peak, None
    weights = np.exp(log_weights - peak)
    is_even = weights.sum() ** 2 >= 0.5 * count * (weights @ weights)
    return peak + np.log(weights.mean()), None if is_even else systematic(weights, count, random)


def systematic(weights: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Sorted indices, each as often as its weight asks for, give or take one."""
    cumulative = np.cumsum(weights)
    ends = np.floor(cumulative / cumulative[-1] * count + random.random()).clip(max=count)
    return np.repeat(np.arange(len(weights)), np.diff(ends, prepend=0).astype(int))
