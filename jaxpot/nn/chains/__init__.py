"""Linear-chain CRFs: `Chain` checks its arguments, and the other files work on a `Trellis`."""
