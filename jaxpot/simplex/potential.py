"""The base class of the potentials, with every public method."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.shards import may_be_split, on_shards, split_like
from jaxpot._errors import Requirement, is_traced, require_all
from jaxpot.simplex import derived, losses, probabilities, routing
from jaxpot.simplex.arguments import (
    Options,
    as_float,
    broadcasts,
    checked_rows,
    widened,
    with_rank,
)
from jaxpot.simplex.by_inverse import solve_by_inverse
from jaxpot.simplex.by_psi import solve_by_psi
from jaxpot.simplex.interface import AbstractPotential, PsiTangent
from jaxpot.simplex.rows import Entries, Outcome, PerRow, Rows, RowSolution
from jaxpot.simplex.targets import checked_target

_NO_ROOT = (
    "No normaliser gives these scores their total. `psi` must be increasing and positive below "
    "`bound`, tend to 0 at -inf, and rise far enough for the entries to add up to `total`."
)


class Potential(AbstractPotential):
    r"""An increasing function $\psi$ that turns scores into probabilities $\psi(y_i + \lambda)$.

    Subclass it with `psi` alone or with `inverse` alone, acting entry by entry. The other one and
    `primal` are then computed numerically; defining them too makes the methods faster. Set `bound`
    if `psi` has a pole. Array fields are parameters, and receive gradients.

    The methods on rows take scores of shape `(*batch, n)`. They return that shape, or `(*batch,)`
    for one number per row. They take these options, which give
    $p_i = \mathrm{clip}(w_i \psi(y_i + \lambda), l_i, c_i)$ with $\sum_i p_i = m$:

    - `axis`: the axis to normalise, the last by default.
    - `axis_name`: inside `jax.shard_map`, the axes of the mesh that split `axis`, if any.
    - `where`: entries that are false here, or score -inf or the dtype's minimum, are left out.
    - `prior`, `floor`, `cap`: $w$, $l$ and $c$, which broadcast to the scores.
    - `total`: $m$, a number or one per row. With `total=k, cap=1` more than k entries may be
      positive; `top_k` keeps k.

    >>> class Softplus(jp.Potential):
    ...     def psi(self, u):
    ...         return jax.nn.softplus(u)
    >>> print(np.round(Softplus().probabilities(jnp.zeros(4)).tolist(), 3))
    [0.25 0.25 0.25 0.25]
    """

    def __check_init__(self) -> None:
        if not (self._defines("psi") or self._defines("inverse")):
            raise TypeError(f"{type(self).__name__} must define `psi` or `inverse`.")

    @property
    def bound(self) -> Any:
        r"""The pole $a$ of $\psi$, which is defined on $(-\infty, a)$."""
        return math.inf

    def psi(self, u: Entries) -> Entries:
        r"""$\psi(u)$, entry by entry.

        >>> print(jp.Tsallis(2.0).psi(jnp.array([-2.0, -0.5, 0.0])))
        [0.  0.5 1. ]
        """
        return derived.psi_from_inverse(self, as_float(u))

    def inverse(self, z: Entries) -> Entries:
        r"""$\psi^{-1}(z)$, entry by entry.

        >>> print(jp.Tsallis(2.0).inverse(jnp.array([0.5, 1.0])))
        [-0.5  0. ]
        """
        return derived.inverse_from_psi(self, as_float(z))

    def primal(self, z: Entries) -> Entries:
        r"""$f(z) = \int_0^z \psi^{-1}$, or $\int_1^z$ if that diverges, entry by entry.

        >>> print(jp.Tsallis(2.0).primal(jnp.array([0.5, 1.0])))
        [-0.375 -0.5  ]
        """
        if self._defines("conjugate"):
            z = as_float(z)
            u = self.inverse(z)
            return jnp.where(z == 0, 0, u) * z - self.conjugate(u)
        return derived.primal_from_inverse(self, as_float(z))

    def conjugate(self, u: Entries) -> Entries:
        r"""$f^*(u) = u \psi(u) - f(\psi(u))$, entry by entry. Its derivative is $\psi$.

        >>> print(jp.Tsallis(2.0).conjugate(jnp.array([-2.0, 0.0])))
        [0.  0.5]
        """
        z = self.psi(as_float(u))
        empty = z == 0
        safe = jnp.where(empty, 0.5, z)
        value = jnp.where(empty, 0, u) * safe - self.primal(safe)
        return jnp.where(empty, -self.primal(jnp.zeros((), z.dtype)), value)

    def log_psi(self, u: Entries) -> Entries:
        r"""$\ln \psi(u)$. Define it to keep `log_probabilities` finite where $\psi$ underflows."""
        z = self.psi(u)
        return jnp.where(z == 0, -jnp.inf, jnp.log(jnp.where(z == 0, 1, z)))

    def psi_and_slope(self, u: Entries) -> tuple[Entries, Entries]:
        r"""$\psi(u)$ and $\psi'(u)$."""
        return derived.with_slope(self.psi, as_float(u))

    def newton_step(self, mass: Array, slope: Array, total: ArrayLike) -> Array:
        r"""What to subtract from $\lambda$, given $\sum \psi$ and $\sum \psi'$ there."""
        return jnp.log(mass / total) * mass / slope

    def probabilities(self, y: ArrayLike, **options: Unpack[Options]) -> Entries:
        r"""$P(y)_i = \psi(y_i + \lambda)$, shaped like `y`. A wholly masked row gets zeros.

        >>> print(jp.Tsallis(2.0).probabilities(jnp.array([1.0, 0.5, -1.0])))
        [0.75 0.25 0.  ]
        """
        return self._apply(probabilities.probabilities, y, options, reduces=False)

    def log_probabilities(self, y: ArrayLike, **options: Unpack[Options]) -> Entries:
        r"""$\ln P(y)$, finite where $P$ merely underflows. True zeros give -inf, with gradient 0.

        >>> print(jp.Exponential().log_probabilities(jnp.array([0.0, -500.0])))
        [   0. -500.]
        """
        return self._apply(probabilities.log_probabilities, y, options, reduces=False)

    def normalizer(self, y: ArrayLike, **options: Unpack[Options]) -> Float[Array, "*batch"]:
        r"""The $\lambda$ of each row. It has reverse-mode derivatives and Hessians, but no `jvp`.

        >>> print(jp.Tsallis(2.0).normalizer(jnp.array([1.0, 0.5, -1.0])))
        -1.25
        """
        return self._apply(probabilities.normalizer, y, options)

    def dual(self, y: ArrayLike, **options: Unpack[Options]) -> Float[Array, "*batch"]:
        r"""$D(y) = \langle y, P \rangle - F(P)$ for each row. Its gradient is $P$.

        >>> print(jax.grad(jp.Tsallis(2.0).dual)(jnp.array([1.0, 0.5, -1.0])))
        [0.75 0.25 0.  ]
        """
        return self._apply(losses.dual, y, options)

    def loss(
        self,
        y: ArrayLike,
        target: ArrayLike,
        *,
        label_smoothing: ArrayLike = 0.0,
        **options: Unpack[Options],
    ) -> Float[Array, "*batch"]:
        r"""The Fenchel-Young loss $D(y) + F(q) - \langle y, q \rangle$, with gradient $P - q$.

        Args:
            y: scores of shape `(*batch, n)`.
            target: distributions $q$ of that shape, or integer labels of shape `(*batch,)`. A
                negative label is ignored. Weight on a masked entry makes the loss infinite.
            label_smoothing: the share of $q$, from 0 to 1, that is spread evenly over the unmasked
                entries. For `Exponential` the loss is then the smoothed cross-entropy minus the
                entropy of the smoothed $q$, so its least value is still 0.

        Returns:
            One loss for each row, of shape `(*batch,)`.

        >>> print(jp.Tsallis(2.0).loss(jnp.array([[1.0, 0.5], [1.0, 0.5]]), jnp.array([0, -1])))
        [0.0625 0.    ]
        """
        checked = functools.partial(checked_target, target, label_smoothing)
        return self._apply(losses.loss, y, options, checked)

    def regularizer(self, p: ArrayLike, **options: Unpack[Options]) -> Float[Array, "*batch"]:
        r"""$F(p) = \sum_i w_i f(p_i / w_i)$ for each row; `total`, `floor` and `cap` play no part.

        >>> print(jp.Tsallis(2.0).regularizer(jnp.array([1.0, 0.0])))
        -0.5
        """
        return self._apply(losses.regularizer, p, options)

    def divergence(
        self, p: ArrayLike, q: ArrayLike, **options: Unpack[Options]
    ) -> Float[Array, "*batch"]:
        r"""The Bregman divergence $F(p) - F(q) - \langle \nabla F(q), p - q \rangle$ of each row.

        >>> print(jp.Tsallis(2.0).divergence(jnp.array([1.0, 0.0]), jnp.array([0.5, 0.5])))
        0.25
        """
        p, q = as_float(p), as_float(q)
        if not (broadcasts(p.shape, q.shape) or broadcasts(q.shape, p.shape)):
            raise ValueError(f"`p` has shape {p.shape}, which does not fit `q`'s {q.shape}.")
        ndim, dtype = max(p.ndim, q.ndim), jnp.result_type(p, q)
        p, q = jnp.broadcast_arrays(with_rank(p.astype(dtype), ndim), with_rank(q, ndim))
        return self._apply(losses.divergence, p, options, lambda _: (q, []))

    def sample(
        self,
        key: PRNGKeyArray,
        y: ArrayLike,
        shape: tuple[int, ...] | None = None,
        **options: Unpack[Options],
    ) -> Int[Array, "..."]:
        """Draw an index from each row, in proportion to $P(y)$; -1 from a masked or NaN row.

        Args:
            key: a random key.
            y: scores of shape `(*batch, n)`.
            shape: that of the result. It ends with `batch`, which is the default.

        >>> print(jp.Tsallis(2.0).sample(jax.random.key(0), jnp.array([0.0, 3.0]), (4,)))
        [1 1 1 1]
        """
        if options.get("axis_name"):
            raise ValueError("`sample` takes no `axis_name`. Call it outside `shard_map`.")
        p = self.probabilities(widened(as_float(y)), **options)
        return probabilities.sample(key, p, options.get("axis", -1), shape and tuple(shape))

    def top_k(
        self, y: ArrayLike, k: int, **options: Unpack[Options]
    ) -> tuple[Float[Array, "*batch k"], Int[Array, "*batch k"]]:
        """The weights and the indices of each row's `k` largest scores, largest first.

        The weights are `probabilities` of those scores alone, so a sparse potential may give some
        of them 0. Ties go to the lower index. A row with fewer than `k` unmasked entries is filled
        with the weight 0 and the index -1. It takes every option but `prior` and `axis_name`.

        >>> weights, indices = jp.Tsallis(2.0).top_k(jnp.array([0.5, 0.25, -1.0, 1.0]), 2)
        >>> print(weights, indices)
        [0.75 0.25] [3 0]
        """
        return routing.top_k(self, y, k, options)

    def _with_normalizer(self, y: ArrayLike, **options: Unpack[Options]) -> tuple[Entries, PerRow]:
        """P and lambda, which keeps its axis, from one solve. Both have forward derivatives."""
        return self._apply(probabilities.with_normalizer, y, options, reduces=False)

    def _apply(self, method: Callable[..., Outcome], *arguments: Any, **options: Any) -> Any:
        result, requirements = evaluate(method, self, *arguments, **options)
        require_all(None, requirements)
        return result

    # What follows is how the solver sees a potential. The built-in families specialise it.

    @property
    def _known_to_increase(self) -> bool:
        return False

    @property
    def _steep(self) -> bool | Array:
        return True

    @property
    def _has_one_parameter_per_row(self) -> bool:
        return False

    def _row_slopes(self, rows: Rows, p: Entries) -> tuple[Entries, PerRow | float] | None:
        return None

    def _centred_dual(self, rows: Rows, solution: RowSolution) -> PerRow | None:
        return None

    def _row_logs(self, rows: Rows, solution: RowSolution) -> Entries | None:
        return None

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Potential, method)

    def _prepared(self, rows: Rows) -> "Potential":
        """Return this potential with its parameters in the dtype and the rank of these rows."""
        parameters, rest = eqx.partition(self, eqx.is_inexact_array)
        return eqx.combine(jax.tree.map(lambda x: x.astype(rows.y.dtype), parameters), rest)

    def _solve(self, rows: Rows) -> RowSolution:
        return (solve_by_psi if self._defines("psi") else solve_by_inverse)(self, rows)

    def _on_shards(self, solver: Callable, blocks: Any, axis: int = -1) -> Any:
        if may_be_split(jax.tree.leaves(blocks)[0]):
            if self._has_one_parameter_per_row:
                return on_shards(
                    lambda b, _, axis_names: solver(*b[::-1], axis_names), (blocks, self), axis
                )
            # Otherwise, if they differ between rows, only the subclass knows how to split them.
            if self._parameter_shape() == ():
                return on_shards(
                    lambda b, p, axis_names: solver(p, b, axis_names), blocks, axis, self
                )
        return solver(self, blocks, ())

    def _parameter_shape(self) -> tuple[int, ...]:
        """The shape to which the parameters broadcast an entry."""
        defined = self.psi if self._defines("psi") else self.inverse
        return jax.eval_shape(lambda: defined(jnp.array(0.5))).shape

    def _requirements(self, dtype: Any) -> list[Requirement]:
        """Return what must hold of a prepared potential, for each row or for all."""
        if self._known_to_increase:
            return []
        defined = "psi" if self._defines("psi") else "inverse"
        message = (
            f"`{type(self).__name__}.{defined}` is not increasing. If it has a pole, set `bound`."
        )
        return [(derived.increases(self, defined, dtype), message)]

    def _slope(self, u: Entries, z: Entries) -> Entries:
        if self._defines("psi"):
            return self.psi_and_slope(u)[1]
        # By way of ln z, since the slope of the inverse overflows at a tiny z.
        return z / jax.jvp(self.inverse, (z,), (z,))[1]

    def _psi_tangent(self, u: Entries, z: Entries, tangent: Any) -> PsiTangent:
        if self._defines("psi"):
            return PsiTangent(value=derived.parameter_tangent(lambda p: p.psi(u), self, tangent))
        z = jnp.where(self._slope(u, z) > 0, z, 0.5)
        d_inverse = derived.parameter_tangent(lambda p: p.inverse(z), self, tangent)
        return PsiTangent(argument=-d_inverse)


def evaluate(
    method: Callable[..., Outcome],
    potential: Potential,
    y: ArrayLike,
    options: Options,
    second: Callable[[Rows], tuple[Any, list[Requirement]]] | None = None,
    reduces: bool = True,
) -> tuple[Any, list[Requirement]]:
    """Check the arguments, and call `method(potential, rows)`, or with `second(rows)` after them.

    A requirement that is known to fail raises, and a traced one makes its own row NaN. Those that
    were not known are returned, so that a caller can raise once they have left its `jit`.
    """
    y = as_float(y)
    rows, requirements = checked_rows(y, options)
    potential, rest = potential._prepared(rows), ()
    requirements += potential._requirements(rows.y.dtype)
    if second is not None:
        argument, more = second(rows)
        rest, requirements = (argument,), requirements + more
    traced = [(holds, error) for holds, error in requirements if is_traced(holds)]
    require_all(None, _for_all_rows([r for r in requirements if not is_traced(r[0])]))
    flags = [holds for holds, _ in traced]
    result, solved = _compiled(method, potential, rows, rest, flags, reduces, y.dtype)
    return result, _for_all_rows(traced) + ([] if solved is None else [(solved, _NO_ROOT)])


def _for_all_rows(requirements: list[Any]) -> list[Requirement]:
    """Reduce each flag to one that every process can read."""
    return [(holds.all() if holds.ndim else holds, error) for holds, error in requirements]


@eqx.filter_jit
def _compiled(
    method: Callable[..., Outcome],
    potential: Potential,
    rows: Rows,
    rest: tuple,
    flags: list[Any],
    reduces: bool,
    dtype: Any,
) -> tuple[Any, Array | None]:
    arguments = potential, *split_like(rows.y, (rows, rest, flags))
    potential, rows, rest, flags = varying_like(arguments, arguments)
    if flags:
        rows = rows.replace(valid=functools.reduce(operator.and_, map(rows.all, flags)))
    result, failed = method(potential, rows, *rest)
    result = jax.tree.map(lambda x: x.astype(dtype), result)
    if reduces:
        result = rows.agreed(result).squeeze(rows.axis)
    return result, None if failed is None else ~failed.any()
