"""A conditional random field as a layer."""

import dataclasses
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._errors import require
from jaxpot._module import Module
from jaxpot.factors.kinds.wrappers import Masked
from jaxpot.inference.inputs import Evidence, GivenEnergies, gathered
from jaxpot.inference.likelihood import at_most_zero, log_likelihood, without_padding
from jaxpot.inference.offsets import centred_on_host
from jaxpot.inference.solution import Solution
from jaxpot.inference.solving import solve
from jaxpot.regions.graph import RegionGraph

Mask = Bool[ArrayLike, " variable"] | None


@final
class CRF(Module):
    r"""$P(x \mid u) \propto e^{-\sum h(x)}$, with the energies $h$ = `network(u)`.

    Like any equinox layer it takes one example; use `jax.vmap` for a batch. In every method,
    `where` marks the variables that the example has (the others are padding), and the `options` go
    to `method`.

    Attributes:
        network: from an input to the list of energies on `graph`.
        graph: the regions.
        method: `jp.solve` or `jp.exact`.

    >>> edges = jp.lattice((4,))
    >>> scopes, states, _ = jp.ising(edges, 0.0)
    >>> crf = jp.nn.CRF(lambda u: jp.ising(edges, 1.0, u).energies, jp.RegionGraph(scopes, states))
    >>> crf(jnp.array([1.0, 1.0, -0.5, 1.0])).marginals.argmax(axis=1).tolist()
    [0, 0, 0, 0]
    """

    network: Callable[[Any], GivenEnergies]
    graph: RegionGraph
    method: Callable[..., Solution] = eqx.field(static=True, default=solve)

    def __repr__(self) -> str:
        return f"CRF({eqx.tree_pformat(self.network)}, {self.graph!r})"

    def __call__(
        self, inputs: Any, evidence: Evidence = None, *, where: Mask = None, **options: Any
    ) -> Solution:
        """The `Solution` for one input, whose `marginals` (variables, states) are of the labels."""
        energies = self.network(inputs)
        if where is not None:
            energies, evidence = without_padding(self.graph, energies, where, evidence)
        found = self.method(self.graph, energies, evidence=evidence, **options)
        unmasked = [x.factor if isinstance(x, Masked) else x for x in found.factor_marginals]
        return dataclasses.replace(found, factor_marginals=unmasked)

    def loss(
        self,
        inputs: Any,
        labels: Int[ArrayLike, " variable"],
        *,
        where: Mask = None,
        hidden: bool | None = None,
        **options: Any,
    ) -> Float[Array, ""]:
        r"""$-\ln P(x \mid u)$. Negative labels are summed out; `hidden=False` says there are none.

        >>> graph = jp.RegionGraph([[[0, 1]]], 2)
        >>> crf = jp.nn.CRF(lambda u: [u * jnp.eye(2)[None]], graph, jp.exact)
        >>> print(f"{crf.loss(0.0, np.array([0, 1])):.4f} {np.log(4):.4f}")
        1.3863 1.3863
        """
        energies, evidence = self._model(inputs, where, options.pop("evidence", None))
        if where is not None:
            labels = jnp.where(jnp.asarray(where), labels, 0)
        options |= {"evidence": evidence, "hidden": hidden, "method": self.method}
        return 0 - log_likelihood(self.graph, energies, labels, **options)

    def marginal_loss(
        self,
        inputs: Any,
        labels: Int[ArrayLike, " variable"],
        *,
        where: Mask = None,
        **options: Any,
    ) -> Float[Array, ""]:
        r"""$-\sum_i \ln P(x_i \mid u)$, over the labels that are not negative.

        >>> graph = jp.RegionGraph([[[0, 1]]], 2)
        >>> crf = jp.nn.CRF(lambda u: [u * jnp.eye(2)[None]], graph, jp.exact)
        >>> print(f"{crf.marginal_loss(0.0, np.array([0, -1])):.4f} {np.log(2):.4f}")
        0.6931 0.6931
        """
        labels, states = jnp.asarray(labels), self.graph.structure.states
        if labels.shape != states.shape or labels.dtype.kind not in "iu":
            raise ValueError(
                f"labels must be {len(states)} ints, not {labels.dtype} {labels.shape}"
            )
        counted = (labels >= 0) & (True if where is None else jnp.asarray(where))
        in_range = ~(counted & (labels.astype(jnp.int32) >= states.astype(np.int32))).any()
        labels = jnp.where(counted & in_range, labels, 0)
        energies, evidence = self._model(inputs, where, options.pop("evidence", None))
        found = self.method(self.graph, energies, evidence=evidence, **options)
        chosen = gathered(found.log_marginals)[np.arange(len(states)), labels]
        loss = 0 - jnp.sum(jnp.where(counted, at_most_zero(chosen), 0))
        loss += jnp.where(found.converged, 0, jnp.nan)
        message = "a label is past the last state of its variable"
        return require(loss, in_range, message, throw=options.get("throw", True))

    def _model(
        self, inputs: Any, where: Mask, evidence: Evidence
    ) -> tuple[GivenEnergies, Evidence]:
        """The energies, up to constants, and the evidence."""
        energies, _ = centred_on_host(self.network(inputs))
        if where is None:
            return energies, evidence
        return without_padding(self.graph, energies, where, evidence)
