"""Online learners, the environments that they play against, and a batched simulator."""

from jaxpot.bandits.contexts import Classification, Linear
from jaxpot.bandits.environments import (
    Bernoulli,
    ConstrainedAdversary,
    Environment,
    Gaussian,
    Replay,
)
from jaxpot.bandits.results import Simulation, SimulationState
from jaxpot.bandits.simulation import simulate
from jaxpot.online.aggregators import FTRL, OMD
from jaxpot.online.confidence import kl_ucb, ucb
from jaxpot.online.estimators import (
    FullInformation,
    ImplicitExploration,
    ImportanceWeighted,
    ReducedVariance,
)
from jaxpot.online.experts import exp4
from jaxpot.online.interface import Learner
from jaxpot.online.learner import INF, LearnerState
from jaxpot.online.parts import Aggregator, Estimator, Round, Schedule, Step
from jaxpot.online.presets import (
    adahedge,
    exp3,
    exp3_ix,
    hedge,
    hybrid,
    log_barrier,
    osmd,
    poly_inf,
    putta_agrawal,
    tsallis_inf,
)
from jaxpot.online.regression import greedy, lin_ucb, square_cb
from jaxpot.online.schedules import AdaHedgeRate, Anytime, ScaleFreeMix, ScaleFreeRate, Tuned
from jaxpot.online.semibandit import SemiBanditHybrid
from jaxpot.online.thompson import thompson

__all__ = [
    "AdaHedgeRate",
    "Aggregator",
    "Anytime",
    "Bernoulli",
    "Classification",
    "ConstrainedAdversary",
    "Environment",
    "Estimator",
    "FTRL",
    "FullInformation",
    "Gaussian",
    "INF",
    "ImplicitExploration",
    "ImportanceWeighted",
    "Learner",
    "LearnerState",
    "Linear",
    "OMD",
    "ReducedVariance",
    "Replay",
    "Round",
    "ScaleFreeMix",
    "ScaleFreeRate",
    "Schedule",
    "SemiBanditHybrid",
    "Simulation",
    "SimulationState",
    "Step",
    "Tuned",
    "adahedge",
    "exp3",
    "exp3_ix",
    "exp4",
    "greedy",
    "hedge",
    "hybrid",
    "kl_ucb",
    "lin_ucb",
    "log_barrier",
    "osmd",
    "poly_inf",
    "putta_agrawal",
    "simulate",
    "square_cb",
    "thompson",
    "tsallis_inf",
    "ucb",
]
