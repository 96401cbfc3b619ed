"""Thompson sampling with Beta posteriors."""

from typing import final

from jaxpot._backend.first_axis import first_axis_index
from jaxpot.online import beta, noise
from jaxpot.online.arms import Mask, PerArm
from jaxpot.online.baselines import Baseline, Tally
from jaxpot.simplex.draws import Words


@final
class Thompson(Baseline):
    """See `thompson`."""

    def _scores(self, state: Tally, seed: Words) -> PerArm:
        # The numbers below `arms` break ties.
        arms, index = len(state.pulls), first_axis_index(state.pulls.shape)
        words = (noise.shuffled(index + k * arms, seed) for k in (1, 2))
        return beta.draw_odds(*_posterior(state), *words)

    def _distribution(self, state: Tally, where: Mask | None) -> PerArm:
        return beta.chance_of_largest(*_posterior(state), where)

    def _counted(self, losses: PerArm, seed: Words) -> PerArm:
        return noise.coin(losses, seed[0][None])


def _posterior(state: Tally) -> tuple[PerArm, PerArm]:
    return 1 + state.rewards(), 1 + state.losses()


def thompson() -> Thompson:
    r"""Thompson sampling, for losses in [0, 1] whose distributions do not change.

    It draws a mean reward for each arm from $\mathrm{Beta}(1 + s_i, 1 + f_i)$, and plays the
    largest. Here $s_i$ counts the arm's losses of 0 and $f_i$ those of 1. A loss in between counts
    as 1 with that probability.

    `probabilities` is a numerical integral, which costs far more than a draw. `simulate` computes
    it only with `record=True`.

    >>> learner = jp.bandits.thompson()
    >>> state = learner.update(learner.init(arms=2), arm=0, loss=1.0)
    >>> print(np.round(learner.probabilities(state).tolist(), 3))
    [0.333 0.667]
    """
    return Thompson()
