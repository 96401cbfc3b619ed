"""A conditional random field as a layer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpot._errors import is_traced, require
from jaxpot._module import Module
from jaxpot.checks import count
from jaxpot.inference.diffusion import diffuse
from jaxpot.inference.inputs import Evidence, GivenEnergies, gathered
from jaxpot.inference.likelihood import at_most_zero, is_method, log_likelihood
from jaxpot.inference.offsets import centred_on_host
from jaxpot.inference.padding import Mask, unmasked, without_padding
from jaxpot.inference.relaxation.relaxing import relax
from jaxpot.inference.solution import Solution
from jaxpot.inference.solving import solve
from jaxpot.inference.status import Status
from jaxpot.regions.graph import RegionGraph, checked_structure, with_counting
from jaxpot.regions.reweighting import Counting


@final
class CRF(Module):
    r"""$P(x \mid u) \propto e^{-\sum h(x)}$, with the energies $h$ = `network(u)`.

    Like any equinox layer it takes one example; use `jax.vmap` for a batch. In every method,
    `where` marks the variables that the example has (the others are padding), and the `options` go
    to `method`.

    On a factor graph with loops it uses convex counting numbers, in training and in prediction.
    If every label is known, `loss` is then an upper bound on the true loss.

    Args:
        network: from an input to the list of energies on `graph`.
        graph: the regions.
        method: `jp.solve`, `jp.exact`, or `jp.relax` with its potential.
        counting: other counting numbers for a factor graph, such as `"mobius"` for belief
            propagation. Those that the graph was given are kept.
        steps: make this many sweeps in place of `jp.solve`, and differentiate through them.

    >>> edges = jp.lattice((4,))
    >>> scopes, states, _ = jp.ising(edges, 0.0)
    >>> crf = jp.nn.CRF(lambda u: jp.ising(edges, 1.0, u).energies, jp.RegionGraph(scopes, states))
    >>> crf(jnp.array([1.0, 1.0, -0.5, 1.0])).marginals.argmax(axis=1).tolist()
    [0, 0, 0, 0]
    """

    network: Callable[[Any], GivenEnergies]
    graph: RegionGraph
    method: Callable[..., Solution] = eqx.field(static=True)
    steps: int | None = eqx.field(static=True)

    def __init__(
        self,
        network: Callable[[Any], GivenEnergies],
        graph: RegionGraph,
        method: Callable[..., Solution] = solve,
        *,
        counting: Counting = None,
        steps: int | None = None,
    ) -> None:
        checked_structure(graph)
        poset = graph.poset
        if (
            counting is None
            and poset.counting_choice is None
            and not (poset.closed or poset.is_forest)
        ):
            counting = "convex"
        if steps is not None and method is not solve:
            raise ValueError("steps= takes the place of the method, so give only one of the two")
        self.network, self.method = network, method
        self.graph = graph if counting is None else with_counting(graph, counting)
        self.steps = None if steps is None else count(steps, "steps", least=0)

    def __repr__(self) -> str:
        return f"CRF({eqx.tree_pformat(self.network)}, {self.graph!r})"

    def __call__(
        self, inputs: Any, evidence: Evidence = None, *, where: Mask = None, **options: Any
    ) -> Solution:
        """The `Solution` for one input, whose `marginals` (variables, states) are of the labels."""
        energies = self.network(inputs)
        if where is not None:
            energies, evidence = without_padding(self.graph, energies, where, evidence)
        return unmasked(
            self._method(where, diffuse)(self.graph, energies, evidence=evidence, **options)
        )

    def loss(
        self,
        inputs: Any,
        labels: Int[ArrayLike, " variable"],
        *,
        where: Mask = None,
        hidden: bool | None = None,
        **options: Any,
    ) -> Float[Array, ""]:
        r"""$-\ln P(x \mid u)$. Negative labels are summed out.

        >>> graph = jp.RegionGraph([[[0, 1]]], 2)
        >>> crf = jp.nn.CRF(lambda u: [u * jnp.eye(2)[None]], graph, jp.exact)
        >>> print(f"{crf.loss(0.0, np.array([0, 1])):.4f} {np.log(4):.4f}")
        1.3863 1.3863
        """
        labels = self._labels(labels, allows_several=True)
        energies, evidence = self._model(inputs, where, options.pop("evidence", None))
        if where is not None:
            labels = jnp.where(jnp.broadcast_to(jnp.asarray(where), np.shape(labels)), labels, 0)
        options |= {
            "evidence": evidence,
            "hidden": hidden,
            "method": self._method(where, _truncated),
        }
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
        labels, states = jnp.asarray(self._labels(labels)), self.graph.structure.states
        counted = (labels >= 0) & (True if where is None else jnp.asarray(where))
        in_range = ~(counted & (labels.astype(jnp.int32) >= states.astype(np.int32))).any()
        labels = jnp.where(counted & in_range, labels, 0)
        energies, evidence = self._model(inputs, where, options.pop("evidence", None))
        found = self._method(where, _truncated)(self.graph, energies, evidence=evidence, **options)
        chosen = gathered(found.log_marginals)[np.arange(len(states)), labels]
        loss = 0 - jnp.sum(jnp.where(counted, at_most_zero(chosen), 0))
        loss += jnp.where(found.converged, 0, jnp.nan)
        message = "a label is past the last state of its variable"
        return require(loss, in_range, message, throw=options.get("throw", True))

    def _labels(self, labels: Any, allows_several: bool = False) -> Any:
        """Check for one label per variable. Booleans, as in a binary image, count as 0 and 1."""
        labels = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
        shape = labels.shape[-1:] if allows_several else labels.shape
        variables = self.graph.structure.variables
        if shape != (variables,) or labels.dtype.kind not in "iub":
            raise ValueError(
                f"labels must be {variables} ints, not {labels.dtype} {labels.shape}; flatten an"
                " image's labels with ravel(), and use jax.vmap for a batch"
            )
        return labels.astype(np.int32) if labels.dtype == bool else labels

    def _method(self, where: Mask, sweeps: Callable[..., Solution]) -> Callable[..., Solution]:
        """The method of inference, which is `sweeps` if the layer makes a fixed number."""
        if self.steps is not None:
            return functools.partial(sweeps, steps=self.steps)
        if where is not None and is_method(self.method, relax):
            return functools.partial(self.method, where=where)
        return self.method

    def _model(
        self, inputs: Any, where: Mask, evidence: Evidence
    ) -> tuple[GivenEnergies, Evidence]:
        """The energies, up to constants, and the evidence."""
        energies, _ = centred_on_host(self.network(inputs))
        if where is None:
            return energies, evidence
        return without_padding(self.graph, energies, where, evidence)


def _truncated(graph: RegionGraph, energies: GivenEnergies, **options: Any) -> Solution:
    """The sweeps themselves are the model, so to stop short of an equilibrium is no failure."""
    found = diffuse(graph, energies, **options)
    status = jnp.where(found.status == Status.OUT_OF_STEPS, Status.CONVERGED, found.status)
    return dataclasses.replace(found, status=status)
