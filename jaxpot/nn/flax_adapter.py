"""`attention` as the `attention_fn` of flax's layers. Only this file imports flax, and lazily."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxpot.checks import check_type
from jaxpot.nn.dot_product import attention
from jaxpot.simplex import LearnedTsallis, Potential
from jaxpot.simplex.arguments import as_float
from jaxpot.simplex.fingerprint import Fingerprint


def flax_attention(potential: Potential) -> "FlaxAttention":
    """An `attention_fn` for the multi-head attention layers of flax, in linen and in nnx.

    It follows their masks, dropout, decoding, `sow_weights`, `dtype` and `precision`. Scores are
    always normalised in float32 at least, and a query with no key to attend to gets zeros.

    Args:
        potential: one alpha per head has the shape `(heads, 1, 1)`. A `LearnedTsallis` becomes a
            parameter of the layer, and the one given is its initial value. In nnx, so does any
            other array in a potential. In linen, each call makes a parameter of its own.

    >>> from flax import linen
    >>> learned = jp.LearnedTsallis(jnp.full((2, 1, 1), 1.5))
    >>> layer = linen.MultiHeadAttention(2, attention_fn=jp.nn.flax_attention(learned))
    >>> variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((5, 8)))
    >>> variables["params"]["potential"]["logit"].shape
    (2, 1, 1)
    """
    check_type(potential, Potential, "a potential, such as `jp.Tsallis(1.5)`")
    kind = _nnx_attention() if _split(potential)[0] else None
    return (kind or _Attention)(potential)


class FlaxAttention:
    """What `flax_attention` returns. In nnx, `potential` has the parameters' present values."""

    @property
    def potential(self) -> Potential:
        raise NotImplementedError

    # linen passes only the arguments that the signature names.
    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: PRNGKeyArray | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: lax.PrecisionLike = None,
        module: Any = None,
        *,
        is_causal: bool = False,
        qk_attn_weights_einsum: Callable[..., Array] | None = None,
        attn_weights_value_einsum: Callable[..., Array] | None = None,
    ) -> Array:
        if qk_attn_weights_einsum or attn_weights_value_einsum:
            raise ValueError("`flax_attention` cannot use a custom einsum. Leave both unset.")
        if dtype is None:
            with jax.numpy_dtype_promotion("standard"):
                dtype = jnp.result_type(query, key, value)
        attend = functools.partial(
            attention,
            *(as_float(x).astype(dtype) for x in (query, key, value)),
            bias,
            None if mask is None else jnp.asarray(mask).astype(bool),
            potential=_with_linen_parameters(self.potential),
            is_causal=is_causal,
        )
        rate = 0.0 if deterministic else dropout_rate
        with _matmul_precision(precision):
            if module is not None:
                # flax records the weights before dropout.
                output, weights = attend(return_weights=True)
                _sow(module, weights)
                if not rate:
                    return output
            return attend(
                dropout_rate=rate, dropout_key=dropout_rng, broadcast_dropout=broadcast_dropout
            )


@final
class _Attention(FlaxAttention):
    """It compares by value, so that two equal nnx models have one tree structure."""

    def __init__(self, potential: Potential) -> None:
        self._potential = potential

    @property
    def potential(self) -> Potential:
        return self._potential

    def _key(self) -> tuple:
        leaves, structure = jax.tree.flatten(self._potential)
        return structure, *(id(x) if eqx.is_array(x) else x for x in leaves)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Attention) and other._key() == self._key()

    def __hash__(self) -> int:
        return hash(self._key())


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager:
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, tuple | list):
        precision = max(map(lax.Precision, precision), key=lambda each: each.value)
    if isinstance(precision, lax.DotAlgorithmPreset):
        return jax.default_matmul_precision(precision.name)
    is_preset = precision in lax.DotAlgorithmPreset.__members__
    name = precision if is_preset else lax.Precision(precision).name.lower()
    return jax.default_matmul_precision(name)


def _sow(module: Any, weights: Array) -> None:
    from flax import linen

    if isinstance(module, linen.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx

        module.sow(nnx.Intermediate, "attention_weights", weights)


class _Slot(NamedTuple):
    """The place of a parameter. A fingerprint's leaf also has the `length` of its last axis."""

    name: str
    length: int | None


class _Skeleton(NamedTuple):
    """A potential with slots in place of its parameters. nnx compares it to reuse compiled code."""

    structure: Any
    nodes: tuple

    def __deepcopy__(self, memo: dict) -> "_Skeleton":
        # A copy of an equinox module's tree structure cannot be unflattened.
        return self

    def filled(self, parameters: Mapping[str, Array]) -> Potential:
        # `nnx.update` adds names that it does not know, and `nnx.merge` goes by order alone.
        lengths = dict(node for node in self.nodes if isinstance(node, _Slot))
        if parameters.keys() != lengths.keys() or any(
            length and parameters[name].shape[-1:] != (length,) for name, length in lengths.items()
        ):
            raise ValueError(
                "This layer was given the state of another potential. Build its `LearnedTsallis` "
                "with the `lower` and `upper` that it had when it was saved."
            )
        return self.structure.unflatten(
            parameters[node.name] if isinstance(node, _Slot) else node for node in self.nodes
        )


def _split(potential: Potential) -> tuple[dict[str, Array], _Skeleton]:
    """The parameters by name, and the rest.

    linen ignores parameters that it does not ask for, so a fingerprint renames the others too.
    """
    parts = jax.tree.leaves(potential, lambda x: isinstance(x, Fingerprint))
    suffix = "".join(f"_{part.settings}" for part in parts if isinstance(part, Fingerprint))
    paths, structure = jax.tree.flatten_with_path(potential)
    parameters, nodes = {}, []
    for path, leaf in paths:
        if not eqx.is_inexact_array(leaf):
            nodes.append(leaf)
            continue
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        is_fingerprint = jax.tree_util.GetAttrKey("fingerprint") in path
        slot = _Slot(name, leaf.shape[-1]) if is_fingerprint else _Slot(name + suffix, None)
        parameters[slot.name] = leaf
        nodes.append(slot)
    return parameters, _Skeleton(structure, tuple(nodes))


@functools.cache
def _nnx_attention() -> Callable[[Potential], FlaxAttention] | None:
    """An nnx layer trains and saves its `attention_fn` only if that is a module too."""
    try:
        from flax import nnx
    except ImportError:  # flax's nnx often lags behind the newest JAX.
        return None

    class NNXAttention(FlaxAttention, nnx.Module):
        def __init__(self, potential: Potential) -> None:
            parameters, self.skeleton = _split(potential)
            self.parameters = nnx.Dict({name: nnx.Param(x) for name, x in parameters.items()})

        @property
        def potential(self) -> Potential:
            return self.skeleton.filled({name: x[...] for name, x in self.parameters.items()})

    return NNXAttention


def _with_linen_parameters(potential: Potential) -> Potential:
    """The potential, with each `LearnedTsallis` in it read from the running linen module."""

    def is_learned(part: Any) -> bool:
        return isinstance(part, LearnedTsallis)

    return jax.tree.map(
        lambda x: _as_linen_parameter(x) if is_learned(x) else x, potential, is_leaf=is_learned
    )


def _as_linen_parameter(potential: LearnedTsallis) -> Potential:
    """A new parameter of the running linen module, if there is one that does not hold it yet."""
    from flax import errors, linen

    # linen shows its `attention_fn` the module only when it sows the weights.
    module = linen.module._context.module_stack[-1]
    if module is None or (scope := module.scope) is None:
        return potential
    if any(x is potential.logit for x in jax.tree.leaves(scope.root.variables())):
        return potential
    _initial_value(potential.logit)
    names = (f"potential_{i}" if i else "potential" for i in itertools.count())
    try:
        holder = _linen_holder()(name=next(itertools.filterfalse(scope.name_reserved, names)))
    except errors.AssignSubModuleError:
        raise ValueError(
            "A `LearnedTsallis` can become a parameter only in a `linen.compact` method. In "
            "`setup`, make it one yourself: `self.param(name, lambda _: jp.LearnedTsallis())`."
        ) from None
    return holder(potential)


@jax.custom_jvp
def _initial_value(logit: Array) -> Array:
    """Refuse a derivative, which would be 0, since the layer trains a copy."""
    return logit


@_initial_value.defjvp
def _initial_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    raise ValueError(
        "In linen this `LearnedTsallis` is only the initial value of the layer's own parameter. "
        "To differentiate in an alpha of your own, pass `jp.Tsallis(alpha)`."
    )


@functools.cache
def _linen_holder() -> Any:
    from flax import linen

    class Parameters(linen.Module):
        @linen.compact
        def __call__(self, potential: Potential) -> Potential:
            initial, skeleton = _split(potential)
            # Without a copy, the next layer would take the initial value for a parameter.
            values = {k: self.param(k, lambda _, x=x: jnp.copy(x)) for k, x in initial.items()}
            return skeleton.filled(values)

    return Parameters
