"""The interface of a learner."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxpot.online.inputs import SEVERAL_RUNS
from jaxpot.printing import Brief
from jaxpot.simplex.draws import draw


class Learner(Brief):
    """A rule that picks arms and learns from their losses. Subclass it for one run.

    Write `init`, `update`, and either `probabilities` or `sample`. The state is any pytree of
    arrays. `simulate` gives a method these keywords only if its signature names them:

    - `where`: which arms can be played in the round, if the environment says so.
    - `context`: what the environment showed before the draw, if anything.
    - `probability`, for `update`: that of the arm when it was drawn.
    - `key`, for `update`: a fresh random key.

    Attributes:
        plays: how many distinct arms it plays at once. With several, arms and losses are vectors.
        sees_all: whether `update` takes the loss of every arm, and not of those played alone.
        needs_unit_losses: whether `simulate` should refuse a loss outside [0, 1].

    >>> class EpsilonGreedy(jp.bandits.Learner):
    ...     def init(self, arms, horizon=None):
    ...         return jnp.zeros(arms), jnp.ones(arms)
    ...     def probabilities(self, state):
    ...         sums, pulls = state
    ...         return jnp.full(len(sums), 0.1 / len(sums)).at[jnp.argmin(sums / pulls)].add(0.9)
    ...     def update(self, state, arm, loss):
    ...         sums, pulls = state
    ...         return sums.at[arm].add(loss), pulls.at[arm].add(1)
    >>> arms = jp.bandits.Bernoulli([0.8, 0.2])
    >>> result = jp.bandits.simulate(EpsilonGreedy(), arms, 200, key=jax.random.key(0))
    >>> int(result.counts.argmax())
    1
    """

    # Not annotated, so that a subclass may make a field of it.
    plays = 1
    sees_all: ClassVar[bool] = False
    needs_unit_losses: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, arms: int, horizon: int | None = None) -> Any:
        """The state before the first round. The `horizon` is the number of rounds, if known."""

    def probabilities(self, state: Any) -> Float[Array, " arms"]:
        """The chance that each arm is played in the next round. They sum to `plays`."""
        raise NotImplementedError(f"{type(self).__name__} does not define `probabilities`.")

    def sample(
        self, state: Any, key: PRNGKeyArray, *, where: ArrayLike | None = None, context: Any = None
    ) -> Int[Array, "*plays"]:
        """The arm to play: one number, or with several plays a sorted vector of them.

        Probabilities that are NaN, as after a traced `update` with bad input, give -1.
        """
        distribution = call_in_round(self.probabilities, state, where=where, context=context)
        if jnp.ndim(distribution) != 1:
            raise ValueError(SEVERAL_RUNS)
        return _sample(jnp.asarray(distribution, float), self.plays, key)

    @abc.abstractmethod
    def update(
        self, state: Any, arm: ArrayLike, loss: ArrayLike, probability: ArrayLike | None = None
    ) -> Any:
        """The state after learning that `arm`, drawn with that `probability`, had this `loss`."""


@functools.partial(jax.jit, static_argnums=1)
def _sample(distribution: Array, plays: int, key: PRNGKeyArray) -> Array:
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    arms = jnp.where(jnp.isnan(distribution).any(), -1, draw(distribution, plays, (first, second)))
    return arms[0] if plays == 1 else jnp.sort(arms)


def defines(learner: Learner, method: str) -> bool:
    return getattr(type(learner), method) is not getattr(Learner, method)


def overrides(instance: Any, *names: str) -> bool:
    """Whether a user's class supplies any of these attributes. No shortcut may then skip them."""
    classes = type(instance).__mro__
    owners = (next((cls for cls in classes if name in vars(cls)), Learner) for name in names)
    return any(not owner.__module__.startswith("jaxpot.") for owner in owners)


def takes(method: Any, keyword: str) -> bool:
    return _takes(_function_of(method), keyword)


def _function_of(method: Any) -> Callable:
    """The function as it was written. Under `eqx.filter_jit`, a bound method is a partial."""
    return inspect.unwrap(getattr(method, "__func__", getattr(method, "func", method)))


@functools.lru_cache(1024)
def _takes(function: Callable, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def call(method: Any, *arguments: Any, **offered: Any) -> Any:
    """Call a learner's method with those of the keywords that it takes and that are not None."""
    wanted = {name: x for name, x in offered.items() if x is not None and takes(method, name)}
    return method(*arguments, **wanted)


def call_in_round(method: Any, *arguments: Any, where: ArrayLike | None, context: Any) -> Any:
    """As `call`, for a method that picks arms: it may ignore a context, but not a mask."""
    if where is not None and not takes(method, "where"):
        name = _function_of(method).__qualname__
        raise ValueError(f"Some arms may be unavailable, so `{name}` must take `where=`.")
    return call(method, *arguments, where=where, context=context)
