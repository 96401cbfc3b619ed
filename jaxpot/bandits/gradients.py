"""Refuse the derivatives of a simulation that would not be those of the expected regret.

A derivative holds every random draw fixed. That is wrong when a parameter changes the chances of a
draw on which later rounds depend.
"""

from typing import Any, TypeVar

import equinox as eqx
import jax

from jaxpot.bandits.environments import Environment, Oblivious
from jaxpot.online.interface import Learner, defines

T = TypeVar("T")

_INSTEAD = (
    " Compare the mean regret at two values with one `key`, or use full information. If the "
    "derivative is not wanted, apply `jax.lax.stop_gradient` to the arguments of `simulate`."
)
_OF_PLAYS = (
    "The regret has no derivative when the arms drawn decide what happens next, as with bandit "
    "feedback or an environment that reacts: it would miss the change in the draws." + _INSTEAD
)
_OF_SAMPLES = (
    "The regret has no derivative for a learner with a `sample` of its own, which is charged the "
    "arm that it drew. Define only `probabilities`, or compare the mean regret at two values with "
    "one `key`."
)
_OF_COINS = (
    "The regret has no derivative in the means of Bernoulli losses: it would miss the change in "
    "the losses. `Gaussian` and `Replay` have derivatives."
)


def guard_environment(environment: Environment) -> Environment:
    coins = isinstance(environment, Oblivious) and environment._tosses_coins
    return _refusing(environment, _OF_COINS) if coins else environment


def guard_result(result: T, learner: Learner, environment: Environment, others: Any) -> T:
    """`others` holds every other input that may be differentiated."""
    reacts = type(environment).update is not Environment.update
    steered = reacts or not learner.sees_all
    if not (steered or defines(learner, "sample")):
        return result
    # A parameter that only picks arms reaches no float of the result, whose derivative would be 0.
    everything = result, learner, environment, others
    return _refusing(everything, _OF_PLAYS if steered else _OF_SAMPLES)[0]


def _refusing(tree: T, message: str) -> T:
    identity = jax.custom_jvp(lambda floats: floats)

    @identity.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise ValueError(message)

    floats, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(identity(floats), rest)
