"""Refuse the derivatives of a simulation that would not be those of the expected regret.

A derivative holds every random draw fixed. That is wrong when a parameter changes the chances of a
draw on which later rounds depend.
"""

from typing import Any, TypeVar

import equinox as eqx
import jax

from jaxpot.bandits.environments import Environment, tosses_coins
from jaxpot.online.interface import Learner

T = TypeVar("T")

_INSTEAD = (
    " Compare the mean regret at two values with one `key`, or use full information. If the "
    "derivative is not wanted, apply `jax.lax.stop_gradient` to the arguments of `simulate`."
)
_OF_PLAYS = (
    "The regret has no derivative when the arms drawn decide what happens next, as with bandit "
    "feedback or an environment that reacts: it would miss the change in the draws." + _INSTEAD
)
_OF_COINS = (
    "The regret has no derivative in the means of Bernoulli losses: it would miss the change in "
    "the losses. `Gaussian` and `Replay` have derivatives."
)


def guard_environment(environment: Environment) -> Environment:
    return _refusing(environment, _OF_COINS) if tosses_coins(environment) else environment


def guard_result(result: T, learner: Learner, environment: Environment) -> T:
    reacts = type(environment).update is not Environment.update
    return result if learner.sees_all and not reacts else _refusing(result, _OF_PLAYS)


def _refusing(tree: T, message: str) -> T:
    identity = jax.custom_jvp(lambda floats: floats)

    @identity.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise ValueError(message)

    floats, rest = eqx.partition(tree, eqx.is_inexact_array)
    return eqx.combine(identity(floats), rest)
