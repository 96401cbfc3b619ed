"""The complex of a region graph, its three variational principles, and their singularities."""

from jaxpot.equilibria.beliefs import consistent, gibbs, global_measure, marginals
from jaxpot.equilibria.branches import Branch, Equilibrium, SingularPoint, continuation
from jaxpot.equilibria.faithfulness import FluxCheck, check_flux
from jaxpot.equilibria.functionals import (
    entropy,
    free_energy,
    mean_energy,
    retract,
    variational_free_energy,
    weakly_consistent,
)
from jaxpot.equilibria.hessian import morse_index
from jaxpot.equilibria.linearised import Stability, determinant, eigenvalues, stability
from jaxpot.equilibria.principles import (
    EntropySolution,
    solve_entropy,
    solve_free_energy,
    solve_variational,
)
from jaxpot.equilibria.search import spectrum
from jaxpot.inference.fluxes import bethe_kikuchi_flux, gbp_flux
from jaxpot.inference.homology import accumulated_flux, homologous, potential
from jaxpot.regions.calculus import c, d, delta, mu, mu_adjoint, pairing, psi, zeta, zeta_adjoint
from jaxpot.regions.fields import Field

__all__ = [
    "Branch",
    "EntropySolution",
    "Equilibrium",
    "Field",
    "FluxCheck",
    "SingularPoint",
    "Stability",
    "accumulated_flux",
    "bethe_kikuchi_flux",
    "c",
    "check_flux",
    "consistent",
    "continuation",
    "d",
    "delta",
    "determinant",
    "eigenvalues",
    "entropy",
    "free_energy",
    "gbp_flux",
    "gibbs",
    "global_measure",
    "homologous",
    "marginals",
    "mean_energy",
    "morse_index",
    "mu",
    "mu_adjoint",
    "pairing",
    "potential",
    "psi",
    "retract",
    "solve_entropy",
    "solve_free_energy",
    "solve_variational",
    "spectrum",
    "stability",
    "variational_free_energy",
    "weakly_consistent",
    "zeta",
    "zeta_adjoint",
]
