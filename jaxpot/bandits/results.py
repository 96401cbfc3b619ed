"""What `simulate` returns."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, Int, UInt32

from jaxpot.online.arms import Sum
from jaxpot.online.learner import LearnerState


class SimulationState(eqx.Module):
    """Where a simulation stopped. Every leaf is an array that starts with (*instances, runs).

    Attributes:
        learner: the `LearnerState` of each run.
        environment: the state of each run's environment, if it has one.
        regret: the running sums behind the regret.
        counts: how often each arm was played.
        key: the words that decide each run's random numbers.
    """

    learner: LearnerState
    environment: Any
    regret: Sum
    counts: Int[Array, "*instances runs arms"]
    key: UInt32[Array, "*instances runs 2"]


class Simulation(eqx.Module):
    """The result of `simulate`.

    Attributes:
        regret: the pseudo-regret of each run at each checkpoint, (*instances, runs, checkpoints).
        checkpoints: those rounds. The last is the last round played.
        state: pass it back as `state=` to go on.
        arms: with `record=True`, the arm played in each round of this call, (*instances, runs,
            rounds). With several plays, there is a last axis for those.
        losses: with `record=True`, the losses of those arms.
    """

    regret: Float[Array, "*instances runs checkpoints"]
    checkpoints: Int[Array, " checkpoints"]
    state: SimulationState
    arms: Int[Array, "..."] | None
    losses: Float[Array, "..."] | None

    @property
    def counts(self) -> Int[Array, "*instances runs arms"]:
        """How often each arm was played, (*instances, runs, arms)."""
        return self.state.counts
