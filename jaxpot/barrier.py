"""The one way to stop XLA from fusing."""

from jax import lax

# Stores a value, which XLA would otherwise compute again in every kernel that reads it.
keep = lax.optimization_barrier
