"""What inference returns."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int

from jaxpot.inference.status import Status
from jaxpot.models.names import Names
from jaxpot.printing import Brief


class Solution(Brief):
    r"""The result of inference: marginals, ln Z, and how they were found.

    A joint state has the weight $e^{-\beta \sum h}$, where the sum is over the factors' energies.
    $Z$ is the total weight of the joint states that agree with the evidence.

    Attributes:
        marginals: the distribution of each variable, padded with zeros.
        log_marginals: their logarithms, which stay accurate where a probability underflows.
        factor_marginals: the distribution of each factor's variables, shaped like the energies.
        log_partition: $\ln Z$.
        free_energy: $F = -\ln Z / \beta$.
        energy: the mean total energy $U$.
        entropy: $S = \ln Z + \beta U$.
        status: whether inference succeeded, or why it failed, as a value of `jp.Status`.
        steps: the number of sweeps (updates of every message), over all the starts. From `relax`,
            it is the number of evaluations of the dual objective.
        residual: the largest total variation distance between a region's belief and that of a
            region that contains it.
        exact: whether the numbers come from an exact method.
        flux: the messages $\varphi$, as minus their logarithms. `init=` starts from them.
        potential: the scaled energies $\beta h$ as tables on the regions, followed by the scaled
            parameters of any structured factors. `init=` reads them to see what has changed.
        tolerance: from `solve` and `relax`, a residual that is small enough for this model.
        history: from `diffuse`, the residual before each sweep.
        method: from `infer` and `exact`, a description of how the numbers were found.
        bounds: from `infer`, a lower and an upper bound on $\ln Z$, both certain.
        standard_error: from `infer`, the standard error of `log_partition`, if independent
            sampling runs agree.
        names: from `infer`, the names of the model's variables and states, if it has any.

    >>> scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    >>> jp.exact(jp.RegionGraph(scopes, states), energies)
    Solution(log_partition=7.419, marginals=f32[9,2], exact=True)
    """

    marginals: Float[Array, "variable state"]
    log_marginals: Float[Array, "variable state"]
    factor_marginals: list[Float[Array, "factor *states"]]
    log_partition: Float[Array, ""]
    free_energy: Float[Array, ""]
    energy: Float[Array, ""]
    entropy: Float[Array, ""]
    status: Int[Array, ""]
    steps: Int[Array, ""]
    residual: Float[Array, ""]
    exact: bool = eqx.field(static=True)
    flux: tuple[Array, ...] | None = None
    potential: tuple[Array, ...] | None = None
    tolerance: Float[Array, ""] | None = None
    history: Float[Array, " step"] | None = None
    method: str | None = eqx.field(static=True, default=None)
    bounds: tuple[float, float] | None = None
    standard_error: float | None = None
    names: Names | None = eqx.field(static=True, default=None)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the numbers can be used."""
        return self.status == Status.CONVERGED.value

    def marginal(self, variable: str | int) -> dict[str, float]:
        """The probability of each state of a variable, by name, if the model has names.

        >>> model = jp.Model([], [2], [], names={"rain": ["no", "yes"]})
        >>> jp.infer(model).marginal("rain")
        {'no': 0.5, 'yes': 0.5}
        """
        if self.names is None:
            raise ValueError("the model has no names; read `marginals[variable]`")
        number = self.names.variable(variable)
        states = self.names.states[number]
        return dict(zip(states, self.marginals[number, : len(states)].tolist(), strict=True))

    def _shown(self) -> dict[str, Any]:
        names = ["exact"] if self.exact else ["converged", "steps", "residual"]
        return {name: getattr(self, name) for name in ("log_partition", "marginals", *names)}
