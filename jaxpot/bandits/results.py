"""What `simulate` returns."""

from typing import Any

from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxpot.bandits.feedback import Queue
from jaxpot.online.arms import Sum
from jaxpot.printing import Brief


class SimulationState(Brief):
    """Where a simulation stopped. Every leaf is an array that starts with (*instances, runs).

    Attributes:
        learner: the state of each run's learner.
        environment: the state of each run's environment, if it has one.
        regret: the running sums behind the regret.
        counts: how often each arm was played.
        key: the words that decide each run's random numbers.
    """

    learner: Any
    environment: Any
    regret: Sum
    counts: Int[Array, "*instances runs arms"]
    key: UInt32[Array, "*instances runs 2"]

    def _shown(self) -> dict[str, Any]:
        return {"learner": self.learner, "counts": self.counts}


class DelayedState(SimulationState):
    """Where a simulation with a delay stopped. `queue` holds the losses that are yet to come."""

    queue: Queue


class Simulation(Brief):
    """The result of `simulate`.

    Attributes:
        regret: the pseudo-regret of each run at each checkpoint, (*instances, runs, checkpoints).
        checkpoints: those rounds. The last is the last round played.
        state: pass it back as `state=` to go on.
        arms: with `record=True`, the arm played in each round of this call, (*instances, runs,
            rounds). With several plays, there is a last axis for those.
        losses: with `record=True`, the losses of those arms.
        probabilities: with `record=True`, the chances that those arms had when they were drawn,
            unless the learner has no `probabilities`.
        contexts: with `record=True`, each round's context, if the environment shows one.
        available: with `record=True`, each round's mask of arms, if the environment has one.

    >>> arms = jp.bandits.Bernoulli([0.2, 0.8])
    >>> jp.bandits.simulate(jp.bandits.exp3(), arms, 500, 32, key=jax.random.key(0))
    Simulation(regret=f32[32,100], checkpoints=[5, 10, ..., 495, 500], counts=i32[32,2])
    """

    regret: Float[Array, "*instances runs checkpoints"]
    checkpoints: Int[Array, " checkpoints"]
    state: SimulationState
    arms: Int[Array, "..."] | None
    losses: Float[Array, "..."] | None
    probabilities: Float[Array, "..."] | None = None
    contexts: Any = None
    available: Bool[Array, "*instances runs rounds arms"] | None = None

    @property
    def counts(self) -> Int[Array, "*instances runs arms"]:
        """How often each arm was played, (*instances, runs, arms)."""
        return self.state.counts

    def _shown(self) -> dict[str, Any]:
        shown = {"regret": self.regret, "checkpoints": self.checkpoints, "counts": self.counts}
        return shown | {name: x for name, x in super()._shown().items() if name != "state"}
