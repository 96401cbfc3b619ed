"""What the loop of a simulation is given, and what it carries from round to round."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpot.bandits.environments import Environment, Instances, tosses_coins
from jaxpot.bandits.faults import Faults
from jaxpot.bandits.feedback import Queue
from jaxpot.bandits.players import Player, player_for
from jaxpot.bandits.regret import Comparator
from jaxpot.bandits.scenes import RunKey
from jaxpot.online.arms import Sum
from jaxpot.online.interface import Learner


@dataclass(frozen=True)
class Rules:
    """What a round's program depends on, besides the learner and the environment.

    Attributes:
        comparator: the arms that regret is taken against.
        delay: how many rounds late a loss comes, or at most.
        drawn_delays: whether the environment draws each delay.
        record: whether every round is logged.
    """

    comparator: Comparator
    delay: int
    drawn_delays: bool
    record: bool


class Problem(NamedTuple):
    """What all runs share."""

    learner: Learner
    environment: Environment
    horizon: Float[Array, ""] | None
    rules: Rules

    def player(self, **options: bool) -> Player:
        arms, drawn = self.environment.arms, self.rules.drawn_delays
        # After resuming, a late loss may be another environment's.
        coins = tosses_coins(self.environment) and not self.rules.delay
        return player_for(self.learner, arms, self.horizon, drawn, coins, **options)

    @property
    def takes_runs(self) -> bool:
        """Whether a round can be played for a vector of runs without `vmap`."""
        return self.player().takes_runs

    def updates(self, rounds: Array) -> Array:
        """How many losses a learner has been given after these rounds, if the delay is fixed."""
        return jnp.maximum(rounds - self.rules.delay, 0) if self.rules.delay else rounds


class Runs(eqx.Module):
    """All that differs between runs. With no `counts`, a round does not count its plays."""

    belief: Any
    environment: Any
    queue: Queue | None
    regret: Sum
    counts: Int[Array, "arms *runs"] | None
    faults: Faults


class Tile(eqx.Module):
    """Runs that have played `rounds` rounds, with the key and problem instance of each."""

    runs: Runs
    rounds: Int[Array, ""]
    key: RunKey
    instances: Instances


class Log(NamedTuple):
    """The record of a round, with the fields that `Simulation` has for it."""

    arms: Int[Array, "plays *runs"]
    losses: Float[Array, "plays *runs"] | None = None
    probabilities: Float[Array, "plays *runs"] | None = None
    contexts: Any = None
    available: Bool[Array, "arms *runs"] | None = None
