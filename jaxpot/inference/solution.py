"""What inference returns, and how it fails."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpot.checks import is_traced

IMPOSSIBLE = "no state has positive weight (with this evidence)"


class ConvergenceError(RuntimeError):
    """An iteration stopped before it reached its answer."""


class Solution(eqx.Module):
    r"""Marginals and thermodynamic quantities, for weights $e^{-\beta \sum h}$.

    Attributes:
        marginals: the law of each variable, padded with zeros.
        factor_marginals: the law of each factor's variables, shaped like the energies.
        log_partition: $\ln Z$, over the states that agree with the evidence.
        free_energy: $F = -\ln Z / \beta$.
        energy: the mean energy $U$.
        entropy: $S = \ln Z + \beta U$.
        converged: whether the numbers can be used.
        steps: the number of sweeps.
        residual: the largest total variation between a belief and the marginal of a region
            above it.
        exact: whether a junction tree gave the numbers. Otherwise they are a Bethe-Kikuchi
            approximation.
        flux: the accumulated flux $\varphi$ of a diffusion, from which `init=` starts.
        potential: the scaled energies $\beta h$ of a diffusion, as tables on its regions.
        history: from `diffuse`, the residual before each step.
        method: from `infer` and `exact`, how the numbers were found, in words.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> jp.exact(jp.RegionGraph(scopes, states), energies)
    Solution(log_partition=7.41946, marginals=float32[9, 2], exact=True)
    """

    marginals: Float[Array, "variable state"]
    factor_marginals: list[Float[Array, "factor *states"]]
    log_partition: Float[Array, ""]
    free_energy: Float[Array, ""]
    energy: Float[Array, ""]
    entropy: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    exact: bool = eqx.field(static=True)
    flux: tuple[Array, ...] | None = None
    potential: tuple[Array, ...] | None = None
    history: Float[Array, " step"] | None = None
    method: str | None = eqx.field(static=True, default=None)

    def __repr__(self) -> str:
        names = ["exact"] if self.exact else ["converged", "steps", "residual"]
        return described(self, "log_partition", "marginals", *names)


def described(result: object, *names: str) -> str:
    """These fields of a result: the value of each one that is a known number, or else its type."""

    def brief(value: Any) -> str:
        if not eqx.is_array_like(value):  # JAX also fills pytrees with specs and sentinels.
            return repr(value)
        if is_traced(value) or np.ndim(value):
            return f"{value.dtype}{list(np.shape(value))}"
        number = np.asarray(value).item()
        return f"{number:.6g}" if isinstance(number, float) else str(number)

    fields = ", ".join(f"{name}={brief(getattr(result, name))}" for name in names)
    return f"{type(result).__name__}({fields})"
