"""The public face of a linear-chain CRF: its arguments, their checks, and the shapes of results."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxpot._errors import require, require_all
from jaxpot.checks import check_type, count
from jaxpot.nn.chains import exponential, paths, smoothed
from jaxpot.nn.chains.trellis import Feasibility, Labels, PerPosition, Trellis, build
from jaxpot.printing import Brief
from jaxpot.simplex import Exponential, Potential, Tsallis
from jaxpot.simplex.arguments import as_array, as_float, broadcasts, widened

_MOST_ENTRIES = 2**31 - 1
_BAD_LENGTH = "Each length must be from 0 to the number of positions, {}."
_BAD_LABEL = "A label is past the last of the {} labels. Give a negative one where it is unknown."
_NOT_A_NUMBER = (
    "A sequence has a score or transition that is NaN or +inf before its padding, or the potential "
    "cannot normalise its scores."
)
_NO_PATH = "A sequence has no allowed path: each one meets a score or a transition of -inf."
_INFINITE_LOSS = (
    "This potential's regulariser is infinite at a probability of 0, and so is its Fenchel-Young "
    "loss. Train on `-log_probability(labels)`."
)


@final
class Chain(Brief):
    r"""The distribution of a linear-chain CRF over the paths of labels, for a batch of sequences.

    A path's score is the sum of its labels' scores and its transitions. With `Exponential`, its
    probability is proportional to the exponential of that. Any other potential takes the place of
    log-sum-exp in the forward recursion, and for $\alpha > 1$ gives most paths probability 0.

    A length or label out of range, a sequence with no allowed path, and NaN before the padding
    raise a `ValueError`. Under `jit` that sequence alone gets NaN, or labels of -1.

    Args:
        scores: of shape `(*batch, positions, labels)`. -inf forbids a label.
        transitions: from and to, of shape `(labels, labels)`, or any that broadcasts to
            `(*batch, positions - 1, labels, labels)`. -inf forbids a transition.
        lengths: integers that broadcast to `batch`. Whatever comes after them is ignored.
        potential: `Exponential()` by default. Its parameters serve all the sequences.

    >>> scores = jnp.array([[1.0, 0.0], [0.0, 0.5], [1.0, 0.0]])
    >>> chain = jp.nn.Chain(scores, jnp.eye(2))  # Keeping a label earns 1.
    >>> print(chain.most_probable(), f"{chain.loss(jnp.array([0, -1, 0])):.3f}")
    [0 0 0] 0.579
    """

    scores: Float[Array, "*batch positions labels"]
    transitions: Float[Array, "... labels labels"]
    lengths: Int[Array, "*#batch"] | None
    potential: Potential

    def __init__(
        self,
        scores: Float[ArrayLike, "*batch positions labels"],
        transitions: Float[ArrayLike, "... labels labels"],
        lengths: Int[ArrayLike, "*#batch"] | Sequence[int] | None = None,
        *,
        potential: Potential | None = None,
    ) -> None:
        self.scores, self.transitions = as_float(scores), as_float(transitions)
        self.potential = Exponential() if potential is None else potential
        check_type(self.potential, Potential, "a potential, such as `jp.Tsallis(1.5)`")
        if np.ndim(getattr(self.potential, "alpha", 1)):
            raise ValueError("A chain takes one alpha. For one per sequence, use `jax.vmap`.")
        if self.scores.ndim < 2 or 0 in self.scores.shape[-2:]:
            raise ValueError(
                "`scores` must have the shape (*batch, positions, labels), with at least one "
                f"position and one label; got {self.scores.shape}."
            )
        *batch, positions, labels = self.scores.shape
        given, full = self.transitions.shape, (*batch, positions - 1, labels, labels)
        if given[-2:] != full[-2:] or not broadcasts(given, full):
            raise ValueError(
                f"`transitions` has shape {given}. It must have the shape {full[-2:]}, or "
                f"broadcast to {full}, which has a table for each sequence and each step."
            )
        if lengths is not None:
            lengths = _integers("lengths", lengths)
            if not broadcasts(lengths.shape, tuple(batch)):
                raise ValueError(f"`lengths` has shape {lengths.shape}, not {tuple(batch)}.")
            # Those on the device are checked with each result.
            if not isinstance(lengths, jax.Array):
                require(None, _fits(lengths, positions), _BAD_LENGTH.format(positions))
        self.lengths = lengths  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def log_partition(self) -> Float[Array, "*batch"]:
        r"""$\ln Z$ of each sequence, whose gradient in `scores` is `marginals`."""
        if self._is_exponential:
            return self._result(*exponential.log_partition(*self._trellis()))
        return self._result(*smoothed.log_partition(self.potential, *self._trellis()))

    @property
    def marginals(self) -> Float[Array, "*batch positions labels"]:
        """The probability of each label at each position; 0 in the padding."""
        return self._result(*exponential.marginals(self._distribution()))

    @property
    def entropy(self) -> Float[Array, "*batch"]:
        """The Shannon entropy of each sequence's distribution over paths, in nats."""
        return self._result(*exponential.entropy(self._distribution()))

    def log_probability(self, labels: Int[ArrayLike, "*batch positions"]) -> Float[Array, "*batch"]:
        """The log-probability of each sequence's labels. A negative label is summed out.

        Labels of probability 0 give -inf, with a gradient of 0.
        """
        labels, known = self._labels(labels)
        losses, feasibility = _gathering(exponential.loss, self._distribution(), labels)
        return -self._result(losses, feasibility, known)

    def loss(self, labels: Int[ArrayLike, "*batch positions"]) -> Float[Array, "*batch"]:
        """The Fenchel-Young loss of each sequence, which for `Exponential` is `-log_probability`.

        It is `log_partition`, less that of the paths that agree with `labels`. A negative label
        agrees with any. Forbidden labels give inf, with a gradient of 0.
        """
        labels, known = self._labels(labels)
        trellis = self._trellis()[0]
        if self._is_exponential:
            losses, feasibility = _gathering(exponential.loss, trellis, labels)
        else:
            at_zero = self.potential.regularizer(jnp.zeros(1, trellis.scores.dtype))
            trellis = require(trellis, jnp.isfinite(at_zero), _INFINITE_LOSS)
            losses, feasibility = _gathering(smoothed.loss, trellis, labels, self.potential)
        return self._result(losses, feasibility, known)

    def most_probable(self) -> Int[Array, "*batch positions"]:
        """The path with the highest score, whatever the potential; -1 in the padding."""
        return self._result(*_gathering(paths.best, *self._trellis()))

    def top_k(self, k: int) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k positions"]]:
        """The scores and the labels of the `k` paths with the highest scores, the best first.

        Where fewer paths are allowed, the others have the score -inf and labels of -1.
        """
        *batch, positions, labels = self.scores.shape
        per_path = max(math.prod(batch), 1) * labels * max(positions, labels)
        k = count(k, "`k`, for scores of this size,", _MOST_ENTRIES // per_path)
        scores, found, feasibility = _gathering(paths.top_k, *self._trellis(), k)
        return self._result(scores, feasibility), self._result(found, feasibility)

    def sample(
        self, key: PRNGKeyArray, shape: int | Sequence[int] = ()
    ) -> Int[Array, "*shape_and_batch positions"]:
        """Draw paths, in an array of shape `(*shape, *batch, positions)`; -1 in the padding."""
        sizes = shape if isinstance(shape, Sequence) else [shape]
        sizes = [count(size, "each size in `shape`", least=0) for size in sizes]
        per_draw = max(math.prod(self.scores.shape[:-2]), 1) * max(self.scores.shape[-2:])
        draws = count(math.prod(sizes), "the number of samples", _MOST_ENTRIES // per_draw, least=0)
        found = self._result(*_gathering(paths.samples, self._distribution(), key, draws))
        return jnp.moveaxis(found, -2, 0).reshape(*sizes, *self.scores.shape[:-1])

    @property
    def _is_exponential(self) -> bool:
        if isinstance(self.potential, Tsallis):
            return isinstance(self.potential.alpha, float) and self.potential.alpha == 1
        return isinstance(self.potential, Exponential)

    @property
    def _lengths(self) -> Any:
        return self.scores.shape[-2] if self.lengths is None else self.lengths

    def _trellis(self) -> tuple[Trellis, PerPosition]:
        return _trellis(self.scores, self.transitions, self._lengths)

    def _distribution(self) -> Trellis:
        """A trellis whose paths have this chain's probabilities under `Exponential`."""
        trellis = self._trellis()[0]
        return trellis if self._is_exponential else smoothed.markov_chain(self.potential, trellis)

    def _labels(self, labels: Any) -> tuple[Labels, Bool[Array, " sequence"]]:
        """The labels in the layout of the trellis, and whether each sequence's are in range."""
        labels, (*shape, size) = _integers("labels", labels), self.scores.shape
        if labels.shape != tuple(shape):
            raise ValueError(f"`labels` has shape {labels.shape}, not {tuple(shape)}.")
        if isinstance(labels, np.ndarray) and not isinstance(self.lengths, jax.Array):
            padding = np.arange(shape[-1]) >= np.asarray(self._lengths)[..., None]
            require(None, (labels < size) | padding, _BAD_LABEL.format(size))
        return _labels(labels, self._lengths, size)

    def _result(self, value: Array, feasibility: Feasibility, known: Any = True) -> Array:
        """Give `value` the batch's axes. Raise if a sequence is known to be at fault."""
        *_, positions, labels = shape = self.scores.shape
        value, holds = _result(value, feasibility, known, self._lengths, shape)
        errors = _BAD_LENGTH.format(positions), _BAD_LABEL.format(labels), _NOT_A_NUMBER, _NO_PATH
        require_all(None, list(zip(holds, errors, strict=True)))
        return value


def _integers(name: str, value: Any) -> Array:
    """Return 32-bit integers. Those that are too large stay out of range."""
    value = as_array(value)
    if not jnp.issubdtype(value.dtype, jnp.integer):
        is_mask = name == "lengths" and value.dtype == bool
        hint = " For a mask that is false on the padding, pass `mask.sum(-1)`." if is_mask else ""
        raise ValueError(f"`{name}` must be integers, not {value.dtype}.{hint}")
    if value.dtype == np.int32:
        return value
    limits = np.iinfo(value.dtype)
    return value.clip(max(limits.min, -1), min(limits.max, 2**31 - 1)).astype(np.int32)


def _gathering(function: Callable[..., Any], trellis: Trellis, *rest: Any) -> Any:
    """Call a function that indexes by labels, which JAX refuses on an explicitly sharded batch."""
    if jax.typeof(trellis.scores).sharding.spec[-1] is None:
        return function(trellis, *rest)
    return _with_automatic_sharding(function, trellis, *rest)


@eqx.filter_jit
def _with_automatic_sharding(function: Callable[..., Any], trellis: Trellis, *rest: Any) -> Any:
    automatic: Callable = jax.sharding.auto_axes(
        lambda arrays: function(*eqx.combine(arrays, (trellis, *rest))), out_sharding=jax.P()
    )
    with jax.sharding.use_abstract_mesh(jax.typeof(trellis.scores).sharding.mesh):
        return automatic(eqx.filter((trellis, *rest), eqx.is_array))


def _fits(lengths: Any, positions: int) -> Any:
    return (lengths >= 0) & (lengths <= positions)


@jax.jit
def _trellis(scores: Array, transitions: Array, lengths: Array) -> tuple[Trellis, PerPosition]:
    scores, transitions = widened(scores), widened(transitions)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(scores, transitions)
    transitions = transitions if transitions.ndim > 2 else transitions[None]
    lengths = jnp.broadcast_to(lengths, scores.shape[:-2])
    return build(scores.astype(dtype), transitions.astype(dtype), lengths)


@functools.partial(jax.jit, static_argnames="size")
def _labels(labels: Array, lengths: Array, size: int) -> tuple[Labels, Bool[Array, " sequence"]]:
    lengths = jnp.broadcast_to(lengths, labels.shape[:-1]).reshape(1, -1)
    labels = labels.reshape(-1, labels.shape[-1]).T
    labels = jnp.where(jnp.arange(len(labels), dtype=lengths.dtype)[:, None] < lengths, labels, -1)
    return labels, labels.astype(jnp.float32).max(0) < size


@functools.partial(jax.jit, static_argnames="shape")
def _result(
    value: Array, feasibility: Feasibility, known: Any, lengths: Array, shape: tuple[int, ...]
) -> tuple[Array, list[Array]]:
    """Mark the sequences at fault, and say whether all pass each check."""
    batch, is_labels = shape[:-2], jnp.issubdtype(value.dtype, jnp.integer)
    fits = _fits(jnp.broadcast_to(lengths, batch).ravel(), shape[-2])
    checks = [fits, known, ~jnp.isnan(feasibility), feasibility != -jnp.inf]
    valid = functools.reduce(jnp.logical_and, checks)[(None,) * (value.ndim - 1)]
    if is_labels:
        value = jnp.where(valid, value, -1).T
    else:
        value = require(value, valid, "")  # It is traced, so this gives NaN and cannot raise.
        # An infinite result has no gradient.
        value = jnp.where(jnp.isinf(value), jax.lax.stop_gradient(value), value)
        value = jnp.moveaxis(value, -1, 0)
    return value.reshape((*batch, *value.shape[1:])), list(map(jnp.all, checks))
