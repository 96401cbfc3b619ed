"""What `simulate` returns."""

from typing import Any

from jaxtyping import Array, Float, Int, UInt32

from jaxpot.online.arms import Sum
from jaxpot.online.learner import LearnerState
from jaxpot.printing import Brief


class SimulationState(Brief):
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

    def _shown(self) -> dict[str, Any]:
        return {"learner": self.learner, "counts": self.counts}


class Simulation(Brief):
    """The result of `simulate`.

    Attributes:
        regret: the pseudo-regret of each run at each checkpoint, (*instances, runs, checkpoints).
        checkpoints: those rounds. The last is the last round played.
        state: pass it back as `state=` to go on.
        arms: with `record=True`, the arm played in each round of this call, (*instances, runs,
            rounds). With several plays, there is a last axis for those.
        losses: with `record=True`, the losses of those arms.

    >>> arms = jp.bandits.Bernoulli([0.2, 0.8])
    >>> jp.bandits.simulate(jp.bandits.exp3(), arms, 500, 32, key=jax.random.key(0))
    Simulation(regret=f32[32,100], checkpoints=[5, 10, ..., 495, 500], counts=i32[32,2])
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

    def _shown(self) -> dict[str, Any]:
        shown = {"regret": self.regret, "checkpoints": self.checkpoints, "counts": self.counts}
        return shown if self.arms is None else shown | {"arms": self.arms, "losses": self.losses}
