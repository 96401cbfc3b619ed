"""The one interface through which a sweep reads the factors."""

import abc
from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, Float

from jaxpot.regions.blocks import Block


class FactorBeliefs(NamedTuple):
    """The beliefs of a block of factors. Under `jit`, a field that is not read costs nothing.

    Attributes:
        log_marginals: the marginal of each factor's belief on each region inside it. Less the
            message that came in from there, it is the message that goes out.
        log_tables: the beliefs themselves. A factor with no table gives one number, the mean of its
            log-belief plus its energy.
        log_partitions: the logarithm of each belief's normaliser.
        log_below: if given, the same as came in, in a form that is cheaper to read again.
    """

    log_marginals: Float[Array, "*slots"]
    log_tables: Float[Array, "*tables"]
    log_partitions: Float[Array, " region"]
    log_below: Float[Array, "*slots"] | None = None


class MessageRule(eqx.Module):
    """A way to compute the messages of a block of factors, or of any regions that hold others."""

    @abc.abstractmethod
    def beliefs(
        self, block: Block, energies: Array, log_below: Array, flux: Array
    ) -> FactorBeliefs:
        """Normalise exp(Σ incoming messages - energies), and marginalise it.

        A log-message that comes in from b is `log_below + flux`: the belief of b, without the
        message that this factor last sent there. The two terms come apart, because the belief says
        which states are probable, and so where the digits of the sum matter.
        """
