"""Where losses come from."""

import abc
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, ClassVar, TypeGuard, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._errors import Requirement, require
from jaxpot.online.arms import PerArm
from jaxpot.online.inputs import as_floats
from jaxpot.online.interface import overrides
from jaxpot.online.noise import coin
from jaxpot.printing import Brief

# The problem instance of each run, or None if there is only one.
Instances = Int[Array, "*runs"] | None
# Given the round and random words, one row for all arms or one each: the losses and their means.
Source = Callable[[Array, UInt32[Array, "#arms *runs"]], tuple[PerArm, PerArm]]

_PHASE_STARTS = np.array([math.ceil(Fraction(8, 5) ** phase) for phase in range(46)], np.int32)


class Environment(Brief):
    """A source of losses. Subclass it for one run, with `arms` and `losses`.

    One that reacts to past plays keeps a state, through `init` and `update`. The three `draw_`
    methods are optional, and each gets a key of its own. If `draw_context` shows a context, the
    other two and `losses` are given it as `context=`.

    >>> class Spiteful(jp.bandits.Environment):
    ...     arms: int
    ...     def init(self, key):
    ...         return jnp.int32(0)
    ...     def losses(self, last_arm, t, key):
    ...         losses = jax.nn.one_hot(last_arm, self.arms)
    ...         return losses, losses
    ...     def update(self, last_arm, arm, loss):
    ...         return arm
    """

    arms: eqx.AbstractVar[int]

    def init(self, key: PRNGKeyArray) -> Any:
        """The state before the first round."""
        return None

    @abc.abstractmethod
    def losses(
        self, state: Any, t: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[Float[Array, " arms"], Float[Array, " arms"]]:
        """The loss of every arm in round t, from 1, and their means, which regret is taken on."""

    def update(self, state: Any, arm: Int[Array, "*plays"], loss: Float[Array, "*plays"]) -> Any:
        """The state after the learner has played `arm` and suffered `loss`."""
        return state

    def draw_context(self, state: Any, t: Int[Array, ""], key: PRNGKeyArray) -> Any:
        """What the learner is shown before it plays in round t: a pytree of arrays, or None."""
        return None

    def draw_available(
        self, state: Any, t: Int[Array, ""], key: PRNGKeyArray, context: Any = None
    ) -> Bool[Array, " arms"] | None:
        """Which arms can be played in round t, or None if all always can."""
        return None

    def draw_delay(
        self, state: Any, t: Int[Array, ""], key: PRNGKeyArray, context: Any = None
    ) -> Int[Array, ""] | None:
        """How many rounds late the loss of round t comes, from 0 to `simulate`'s `delay`.

        With None, every loss is `delay` rounds late.
        """
        return None


class Oblivious(Environment):
    """A built-in environment: it ignores the plays, and may hold a batch of problem instances."""

    # Whether the means of the arms keep their differences, so that the best arms never change.
    _constant_gaps: ClassVar[bool] = True
    # Whether every loss is 0 or 1, drawn with its mean.
    _tosses_coins: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The axes of the instances, and last the arms."""

    @abc.abstractmethod
    def _source(self, instances: Instances, run_axes: int) -> Source:
        """The losses for one run, or with one of `run_axes` for a vector of runs."""

    @property
    def arms(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The number of arms."""
        return self.shape[-1]

    def losses(self, state: None, t: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        instances = jnp.arange(math.prod(self.shape[:-1]))
        bits = jax.random.bits(key, (self.arms, len(instances)), jnp.uint32)
        losses, means = self._source(instances, 1)(jnp.asarray(t), bits)
        return losses.T.reshape(self.shape), means.T.reshape(self.shape)


def is_oblivious(environment: Environment) -> TypeGuard[Oblivious]:
    """Whether `_source` says all that happens, which it does not in a subclass that adds to it."""
    methods = "losses", "update", "draw_context", "draw_available", "draw_delay"
    return isinstance(environment, Oblivious) and not overrides(environment, *methods)


def instance_shape(environment: Environment) -> tuple[int, ...]:
    shape = environment.shape[:-1] if isinstance(environment, Oblivious) else ()
    if shape and not is_oblivious(environment):
        raise ValueError(
            f"{type(environment).__name__} has methods of its own, so it cannot hold a batch of "
            "instances. Use `jax.vmap` for several."
        )
    return shape


def has_constant_gaps(environment: Environment) -> bool:
    return is_oblivious(environment) and environment._constant_gaps


def tosses_coins(environment: Environment) -> bool:
    return is_oblivious(environment) and environment._tosses_coins


def _table(values: ArrayLike, name: str, axes: tuple[str, ...] = ("arms",)) -> Array:
    table = as_floats(values)
    if table.ndim < len(axes) or table.size == 0:
        raise ValueError(f"`{name}` must have shape (..., {', '.join(axes)}), not {table.shape}.")
    return require(table, (abs(table) < np.inf).all(), f"`{name}` holds a NaN or an infinity.")


def _by_run(table: Array, instances: Instances, run_axes: int) -> Float[Array, "arms *#runs"]:
    if instances is None:
        return table.reshape(-1, *[1] * run_axes)
    return table.reshape(-1, table.shape[-1])[instances].T


@final
class Bernoulli(Oblivious):
    """Each loss is 1 with probability `means`, of shape (*instances, arms), and otherwise 0.

    >>> jp.bandits.Bernoulli([0.2, 0.8])
    Bernoulli(means=[0.2, 0.8])
    """

    _tosses_coins: ClassVar[bool] = True
    means: Array

    def __init__(self, means: ArrayLike) -> None:
        means = _table(means, "means")
        inside = ((means >= 0) & (means <= 1)).all()
        self.means = jnp.asarray(require(means, inside, "A Bernoulli mean is outside [0, 1]."))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.means.shape

    def _source(self, instances: Instances, run_axes: int) -> Source:
        means = _by_run(self.means, instances, run_axes)
        return lambda t, bits: (coin(means, bits), means)


@final
class Gaussian(Oblivious):
    """Normal losses, never clipped. `means` and `std` broadcast to (*instances, arms).

    >>> jp.bandits.Gaussian([0.0, 1.0], std=0.5)
    Gaussian(means=[0, 1], std=[0.5, 0.5])
    """

    means: Array
    std: Array

    def __init__(self, means: ArrayLike, std: ArrayLike = 1.0) -> None:
        std = as_floats(std)
        valid = ((std >= 0) & (std < np.inf)).all()
        std = require(std, valid, "`std` must be finite and at least 0.")
        self.means, self.std = jnp.broadcast_arrays(_table(means, "means"), std)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.means.shape

    def _source(self, instances: Instances, run_axes: int) -> Source:
        means, std = (
            _by_run(self.means, instances, run_axes),
            _by_run(self.std, instances, run_axes),
        )

        def draw(t: Array, bits: Array) -> tuple[PerArm, PerArm]:
            # Odd multiples of 2^-24 in (-1, 1): symmetric, and exact in float32.
            odd = lax.bitcast_convert_type(bits, jnp.int32) >> 7 | 1
            normal = math.sqrt(2) * lax.erf_inv(odd.astype(means.dtype) * 2.0**-24)
            return means + std * fusion_barrier(normal), means

        return draw


@final
class ConstrainedAdversary(Oblivious):
    r"""Bernoulli losses whose means keep the `gaps`, of shape (*instances, arms), as they move.

    The best arm's mean is 0 in even phases and $1 - \max(\text{gaps})$ in odd ones. Phase $j$, from
    0, starts at round $\lceil 1.6^j \rceil$.

    >>> adversary = jp.bandits.ConstrainedAdversary([0.0, 0.25])
    >>> losses, means = adversary.losses(None, 2, jax.random.key(0))
    >>> print(means)
    [0.75 1.  ]
    """

    _tosses_coins: ClassVar[bool] = True
    gaps: Array

    def __init__(self, gaps: ArrayLike) -> None:
        gaps = _table(gaps, "gaps")
        valid = ((gaps.min(-1) == 0) & (gaps.max(-1) <= 1)).all()
        message = "`gaps` must lie in [0, 1], with 0 for the best arm."
        self.gaps = jnp.asarray(require(gaps, valid, message))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.gaps.shape

    def _source(self, instances: Instances, run_axes: int) -> Source:
        gaps = _by_run(self.gaps, instances, run_axes)
        room = 1 - gaps.max(0, keepdims=True)

        def draw(t: Array, bits: Array) -> tuple[PerArm, PerArm]:
            started = (t >= start for start in _PHASE_STARTS[1:].tolist())
            odd = fusion_barrier(functools.reduce(jnp.logical_xor, started))
            means = gaps + jnp.where(odd, room, 0)
            return coin(means, bits), means

        return draw


@final
class Replay(Oblivious):
    """Losses read from a `table` of shape (*instances, rounds, arms).

    >>> losses, means = jp.bandits.Replay([[0, 1], [0.5, 0.25]]).losses(None, 2, jax.random.key(0))
    >>> print(losses)
    [0.5  0.25]
    """

    _constant_gaps: ClassVar[bool] = False
    table: Array

    def __init__(self, table: ArrayLike) -> None:
        self.table = jnp.asarray(_table(table, "table", ("rounds", "arms")))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.table.shape[:-2], self.table.shape[-1]

    def _has_round(self, t: Any) -> Requirement:
        length = self.table.shape[-2]
        return t <= length, f"The table of losses ends after {length} rounds."

    def losses(self, state: None, t: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        return require(Oblivious.losses(self, state, t, key), *self._has_round(t))

    def _source(self, instances: Instances, run_axes: int) -> Source:
        def read(t: Array, bits: Array) -> tuple[PerArm, PerArm]:
            if instances is None:
                row = _by_run(lax.dynamic_index_in_dim(self.table, t - 1, -2), None, run_axes)
            else:
                row = self.table.reshape(-1, *self.table.shape[-2:])[instances, t - 1].T
            return fusion_barrier((row, row))

        return read
