"""UCB and KL-UCB, which play the arm whose mean reward has the highest upper confidence bound."""

import abc
from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.exp_log import expm1_of_positive, log1p_of_positive
from jaxpot._backend.short_axes import larger, smaller
from jaxpot.online.arms import Mask, PerArm, PerRun, greatest, total
from jaxpot.online.baselines import Baseline, Tally, available
from jaxpot.simplex.draws import Words


class Optimist(Baseline):
    """Plays an arm with no loss yet if there is one, and otherwise the highest bound."""

    @abc.abstractmethod
    def _bounds(self, state: Tally, pulls: PerArm, log_t: PerRun) -> PerArm:
        """A finite, increasing function of the bounds, for the arms that have been pulled."""

    def _scores(self, state: Tally, seed: Words | None = None) -> PerArm:
        log_t = fusion_barrier(jnp.log(state.updates.astype(float) + 1))[None]
        bounds = self._bounds(state, state.pulls.astype(float), log_t)
        return jnp.where(state.pulls > 0, bounds, jnp.inf)

    def _distribution(self, state: Tally, where: Mask | None) -> PerArm:
        scores = available(self._scores(state), where)
        best = (scores == greatest(scores)[None]).astype(float)
        return best / total(best)[None]


@final
class UCB(Optimist):
    """See `ucb`."""

    def _bounds(self, state: Tally, pulls: PerArm, log_t: PerRun) -> PerArm:
        root = lax.rsqrt(pulls)
        return root * (fusion_barrier(jnp.sqrt(2 * log_t)) - root * state.losses())


@final
class KLUCB(Optimist):
    """See `kl_ucb`."""

    def _bounds(self, state: Tally, pulls: PerArm, log_t: PerRun) -> PerArm:
        losses = state.losses()
        bounds = kl_bound(state.rewards(), losses, log_t)
        # All the arms that have lost nothing tie at q = 1.
        return jnp.where(losses > 0, bounds, jnp.finfo(bounds.dtype).max)


def kl_bound(rewards: Array, losses: Array, level: Array | float) -> Array:
    """-ln(1 - q) for the largest q with n kl(r, q) <= level, given the sums n r and n (1 - r).

    Unlike q, that tells bounds apart however close to 1 they are.
    """
    # In x = ln((1 - r) / (1 - q)), with e = 1 - exp(-x) and the odds o of r, the equation is
    # x - o ln(1 + e / o) = level / losses. Its left side goes smoothly from x^2 / 2r to x.
    losses = larger(losses, 1e-10)
    odds, target = fusion_barrier((larger(rewards, 1e-15) / losses, level / losses))
    # The start is right in both limits, and its two constants were fitted in between. From it, one
    # of Halley's steps is accurate to float32 for every r and level, and two to float64.
    width = jnp.sqrt(2 * target * odds / (1 + odds))
    x = fusion_barrier(target + width * odds / (odds + width * (0.5 * odds + 0.14)))
    for _ in range(1 if x.dtype == jnp.float32 else 2):
        growth = expm1_of_positive(smaller(x, 60.0))
        e = fusion_barrier(growth / (1 + growth))
        excess = fusion_barrier(x - odds * log1p_of_positive(e / odds) - target)
        step = excess * e * (odds + e) / ((1 + odds) * e * e - excess * (1 - e) * odds / 2)
        x = fusion_barrier(x - step)
    return x + log1p_of_positive(odds)


def ucb() -> UCB:
    r"""UCB1, for losses in [0, 1] whose distributions do not change.

    It plays the largest $r_i + \sqrt{2 \ln t / n_i}$, where $r_i$ is 1 less the mean of the $n_i$
    losses seen of arm $i$, and $t$ is 1 more than the number of losses seen. Arms with no loss yet
    come first, and ties are broken at random.

    >>> learner = jp.bandits.ucb()
    >>> state = learner.update(learner.init(arms=3), arm=0, loss=0.25)
    >>> print(learner.probabilities(state))
    [0.  0.5 0.5]
    """
    return UCB()


def kl_ucb() -> KLUCB:
    r"""KL-UCB: `ucb` with tighter bounds, above all for mean losses near 0 or 1.

    The bound of arm $i$ is the largest $q$ with $n_i \, \mathrm{kl}(r_i, q) \le \ln t$, where kl
    is the Kullback-Leibler divergence between two coins.

    >>> arms = jp.bandits.Bernoulli([0.95, 0.8, 0.95])
    >>> result = jp.bandits.simulate(jp.bandits.kl_ucb(), arms, 1000, key=jax.random.key(0))
    >>> int(result.counts.argmax())
    1
    """
    return KLUCB()
