"""Online learning with potentials. The learners are public as `jaxpot.bandits`."""

from jaxpot.online.descent import mirror_descent

__all__ = ["mirror_descent"]
