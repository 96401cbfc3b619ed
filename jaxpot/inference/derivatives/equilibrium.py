"""What a solve found, with the implicit rule that suits each part."""

from typing import NamedTuple

from jaxtyping import Array, Float

from jaxpot.inference.derivatives.flux import equilibrium_flux, stationary_log_partition
from jaxpot.inference.derivatives.implicit import implicit_beliefs
from jaxpot.inference.derivatives.linear_solve import FixedPoint
from jaxpot.regions.operators import Slots, Tables


class Differentiable(NamedTuple):
    log_partition: Float[Array, ""]
    beliefs: Tables
    log_beliefs: Tables
    flux: Slots


def differentiable(potential: Tables, at: FixedPoint, throw: bool) -> Differentiable:
    flux = equilibrium_flux(potential, at, throw)
    beliefs = at.sweep.beliefs(potential, flux)
    if at.sweep.structured:
        log_partition, tables = stationary_log_partition(potential, at.sweep, flux), beliefs.tables
    else:
        log_partition, tables = implicit_beliefs(potential, at, throw)
    return Differentiable(log_partition, tables, beliefs.log_tables, flux)
