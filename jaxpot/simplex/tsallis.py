"""The Tsallis potentials, and the exponential that is their limit at alpha = 1."""

import math
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpot._backend.row_passes import depending_on, is_positive, minimum_keeping_nan
from jaxpot._errors import Requirement, is_traced, require
from jaxpot.simplex.arguments import as_float, per_row
from jaxpot.simplex.by_psi import solve_with_options
from jaxpot.simplex.derived import primal_edge
from jaxpot.simplex.entmax import entmax_rows, softmax_rows
from jaxpot.simplex.fingerprint import Fingerprint, Fingerprinted
from jaxpot.simplex.interface import PsiTangent
from jaxpot.simplex.potential import Potential
from jaxpot.simplex.rows import Entries, PerRow, Rows, RowSolution, least_score

_BAD_ALPHA = "`alpha` must be positive and finite."


@jax.tree_util.register_static
class _Fixed(float):
    """A float that is no leaf of a pytree, so that `jax.jit` never traces it."""


class AbstractTsallis(Potential):
    """The formulas of the family, in terms of d = alpha - 1."""

    alpha: eqx.AbstractVar[float | Float[Array, "..."]]

    def _is(self, *values: float) -> bool:
        return isinstance(self.alpha, float) and self.alpha in values

    @property
    def bound(self) -> Any:
        d = self.alpha - 1
        if isinstance(d, float):
            return -1 / d if d < 0 else math.inf
        return jnp.where(d < 0, -1 / jnp.where(d < 0, d, -1), jnp.inf)

    def psi(self, u: Entries) -> Entries:
        u = as_float(u)
        if self._is(0.5):
            return 4 / jnp.maximum(2 - u, 0) ** 2
        if self._is(1.5, 2):
            base = jax.nn.relu(1 + (self.alpha - 1) * u)
            return base if self._is(2) else base * base
        return jnp.exp(self.log_psi(u))

    def psi_and_slope(self, u: Entries) -> tuple[Entries, Entries]:
        if self._is(0.5):
            root = 2 / jnp.maximum(2 - as_float(u), 0)
            return root * root, root * root * root
        z, base = self.psi(u), 1 + (self.alpha - 1) * as_float(u)
        return z, z if self._is(1) else z / jnp.where(base > 0, base, 1)

    def log_psi(self, u: Entries) -> Entries:
        u, d = as_float(u), self.alpha - 1
        if self._is(1):
            return u
        outside = (d * u <= -1) | jnp.isinf(u)
        inner = jnp.where(outside, 0, u)
        if isinstance(d, float):
            value = jnp.log1p(d * inner) / d
        else:
            near, t = _split(d * inner, 0.1)
            series = _series(near, lambda k: (-1) ** k / (k + 1))
            small = jnp.abs(d * inner) < 0.1
            far = jnp.log1p(t) / jnp.where(small, 1, d)
            value = jnp.where(small, jnp.where(small, inner, 0) * series, far)
        return jnp.where(outside, jnp.where(u > 0, jnp.inf, -jnp.inf), value)

    def inverse(self, z: Entries) -> Entries:
        z, d = as_float(z), self.alpha - 1
        if isinstance(d, float):
            return self._inverse(z)
        edge = jnp.where(d > 0, -1 / jnp.where(d > 0, d, 1), -jnp.inf)
        return jnp.where(z == 0, edge, self._inverse(jnp.where(z == 0, 1, z)))

    def _inverse(self, z: Entries) -> Entries:
        """The inverse, for a positive z or a fixed alpha."""
        d = self.alpha - 1
        if self._is(0.5):
            return 2 - 2 * jax.lax.rsqrt(z)
        if self._is(1):
            return jnp.log(z)
        if self._is(1.5, 2):
            return z - 1 if self._is(2) else 2 * jnp.sqrt(z) - 2
        if isinstance(d, float):
            return jnp.expm1(d * jnp.log(z)) / d
        log = jnp.log(z)
        near, t = _split(d * log, 0.5)
        series = _series(near, lambda k: 1 / math.factorial(k + 1))
        return log * jnp.where(jnp.abs(d * log) < 0.5, series, jnp.expm1(t) / t)

    def primal(self, z: Entries) -> Entries:
        z = as_float(z)
        inside = z * (self._inverse(jnp.where(z == 0, 1, z)) - 1) * (1 / self.alpha)
        return jnp.where(z == 0, primal_edge(self, z), inside)

    def conjugate(self, u: Entries) -> Entries:
        log = self.log_psi(u)
        inner = jnp.where(log == -jnp.inf, 0, log)
        return jnp.where(log == -jnp.inf, 0, jnp.exp(inner * self.alpha) * (1 / self.alpha))

    def newton_step(self, mass: Array, slope: Array, total: ArrayLike) -> Array:
        # Newton's method on the inverse of the mass, which is linear when the scores are equal.
        if self._is(0.5):
            # No reciprocal square root: its last bit depends on the width of a CPU's vectors.
            return 2 * mass * (jnp.sqrt(mass / total) - 1) / slope
        return -self.inverse(jnp.divide(total, mass)) * mass / slope

    @property
    def _known_to_increase(self) -> bool:
        return True

    @property
    def _steep(self) -> bool | Array:
        return self.alpha > 2

    @property
    def _has_one_parameter_per_row(self) -> bool:
        return True

    def _prepared(self, rows: Rows) -> Potential:
        alpha = self.alpha
        if isinstance(alpha, float):
            return self
        alpha = per_row("alpha", jnp.asarray(alpha, rows.y.dtype), rows.y.shape, rows.axis)
        # An optimiser's update does not pass through the constructor, so check again.
        return Tsallis(alpha)

    def _requirements(self, dtype: Any) -> list[Requirement]:
        # The constructor has raised for a known alpha, and has made a bad traced one NaN.
        return [(self.alpha > 0, _BAD_ALPHA)] if is_traced(self.alpha) else []

    def _solve(self, rows: Rows) -> RowSolution:
        if not rows.plain:
            return solve_with_options(self, rows)
        if rows.where is not None and rows.masks_whole_rows:
            # Masking the solution saves a copy of the scores.
            p, shift, top, *_ = self._solve(rows.replace(where=None))
            p = jnp.where(rows.where, p, rows.nan_if_invalid(jnp.zeros_like(top)))
            top = jnp.where(rows.where, top, least_score(top.dtype))
            return RowSolution(p, jnp.where(rows.where, shift, 0), top)
        if self._is(1):
            return RowSolution(*softmax_rows(rows))
        p, peak, top = entmax_rows(self.alpha, rows)
        return RowSolution(p, self.inverse(jnp.where(jnp.isinf(peak), 1, peak)), top)

    def _slope(self, u: Entries, z: Entries) -> Entries:
        if self._is(1, 2):
            return z if self._is(1) else 0 * z + 1  # A NaN row stays NaN.
        if self._is(0.5, 1.5):
            return jnp.sqrt(z) * z if self._is(0.5) else jnp.sqrt(z)
        largest = math.log(jnp.finfo(z.dtype).max) - 1
        return jnp.exp(jnp.minimum((2 - self.alpha) * jnp.log(z), largest))

    def _row_slopes(self, rows: Rows, p: Entries) -> tuple[Entries, PerRow | float]:
        info, power = jnp.finfo(p.dtype), 2 - self.alpha
        if self._is(1):
            return p, rows.mass
        if self._is(0.5, 1.5):
            slope = self._slope(p, p)
        elif self._is(2):
            slope = is_positive(p)
        elif isinstance(power, float) and power > 0:
            slope = jnp.exp(power * jnp.log(p))
        else:
            log = minimum_keeping_nan(0.75 * math.log(info.max), power * jnp.log(p + info.tiny))
            slope = is_positive(p) * jnp.exp(log)
        return slope, rows.positive_sum(slope, info.tiny)

    def _centred_dual(self, rows: Rows, solution: RowSolution) -> PerRow:
        (p, shift, origin, *_), d = solution, self.alpha - 1
        if self._is(1):
            return rows.mass * (1 - shift)
        y = rows.scores_masked_by_entry()
        if self._is(1.5, 2):
            # The sum of f*(x + shift), which needs no stored P.
            power = round(self.alpha / d)

            def terms(y: Entries, origin: PerRow, shift: PerRow) -> tuple[Entries, Entries]:
                x = y - depending_on(shift, origin)
                above_edge = jnp.maximum(depending_on(shift, 0), x + (1 / d + shift))
                return above_edge**power, above_edge

            # A CPU streams a pair of sums, but would store the terms of this one alone.
            total = rows.sums(terms, y, origin, shift)[0]
            return total * d**power * (1 / self.alpha) - rows.mass * shift
        x = y - depending_on(shift, origin)
        # f(p) = p (inverse(p) - 1) / alpha, and on the support inverse(p) = x + shift.
        gain = rows.sum(jnp.maximum(depending_on(origin, jnp.finfo(x.dtype).min), x) * p)
        return (d * gain + rows.mass * (1 - shift)) * (1 / self.alpha)

    def _row_logs(self, rows: Rows, solution: RowSolution) -> Entries | None:
        if self._is(1):
            x = rows.masked_scores() - jax.lax.stop_gradient(solution.origin)
            shift = rows.nan_if_invalid(jnp.log(rows.mass / rows.positive_sum(jnp.exp(x))))
            return jnp.where(rows.unmasked(), x + shift, -jnp.inf)
        return _log(solution.p) if self._is(1.5, 2) and rows.total is None else None

    def _psi_tangent(self, u: Entries, z: Entries, tangent: Any) -> PsiTangent:
        d, log = self.alpha - 1, jnp.log(z)
        t = jnp.minimum(d * log, math.log(jnp.finfo(z.dtype).max) - 8)
        small = (jnp.abs(t) < 0.5) & (d <= 1)
        series = _series(jnp.where(small, t, 0), lambda k: (k + 1) / math.factorial(k + 2))
        # Beyond alpha = 2 the constant would swamp the rest, so it goes to the offset.
        closed = jnp.exp(t) * (1 - t) - jnp.where(d > 1, 0, 1)
        closed *= 1 / jnp.where(jnp.abs(d) < 1e-4, 1, d * d)
        argument = jnp.where(small, -log * log * series, closed)
        offset = jnp.where(d > 1, -1 / jnp.maximum(d, 1) ** 2, 0)
        return PsiTangent(argument=argument * tangent.alpha, offset=offset * tangent.alpha)


@jax.custom_jvp
def _log(p: Entries) -> Entries:
    """ln p, with derivative 0 where p is 0."""
    return jnp.log(p)


@_log.defjvp
def _log_jvp(primals: tuple, tangents: tuple) -> tuple[Entries, Entries]:
    (p,), (d_p,) = primals, tangents
    return _log(p), jnp.where(p == 0, 0, d_p / jnp.where(p == 0, 1, p))


def _split(t: Array, radius: float) -> tuple[Array, Array]:
    """Safe arguments for a series near 0, and for the closed form that cancels there."""
    near = jnp.abs(t) < radius
    return jnp.where(near, t, 0), jnp.where(near, 1, t)


def _series(t: Array, coefficient: Any) -> Array:
    value = jnp.zeros_like(t)
    for k in reversed(range(9 if t.dtype.itemsize <= 4 else 18)):
        value = value * t + coefficient(k)
    return value


@final
class Tsallis(AbstractTsallis):
    r"""$\psi(u) = [1 + (\alpha - 1) u]_+^{1 / (\alpha - 1)}$, for any $\alpha > 0$.

    1 is softmax, 1.5 entmax, 2 sparsemax and 0.5 the potential of Tsallis-INF. Above 1 the
    probabilities are sparse.

    Args:
        alpha: a Python number is fixed, and compiled in. An array is a parameter, and has a
            gradient. It broadcasts to the scores with length 1 along `axis`, so it may hold one
            value per row or per head.

    >>> y = jnp.array([[1.0, 0.0], [1.0, 0.0]])
    >>> print(np.round(jp.Tsallis(jnp.array([[1.25], [1.75]])).probabilities(y)[:, 0].tolist(), 3))
    [0.775 0.902]
    """

    alpha: float | Float[Array, "..."]

    def __init__(self, alpha: ArrayLike) -> None:
        value = as_float(alpha) if is_traced(alpha) else np.asarray(alpha)
        value = require(value, (value > 0) & (value < np.inf), _BAD_ALPHA)
        if isinstance(alpha, int | float | np.integer | np.floating):
            self.alpha = _Fixed(alpha)
        else:
            self.alpha = as_float(value if is_traced(alpha) else alpha)


class LearnedTsallis(AbstractTsallis):
    r"""A `Tsallis` potential whose $\alpha$ stays between two limits, whatever the update.

    Its one parameter is `logit`: $\alpha = a + (b - a)\, \sigma(\mathrm{logit})$.
    Learn it through `probabilities`: with labels, `loss` always favours a larger $\alpha$.

    A checkpoint loads only into a potential with the same limits. To that end, limits other than
    the default add a few leaves of zeros under `fingerprint`, which nothing reads.

    Args:
        alpha: where to start, strictly between the limits. One value, or one per row or per head.
        lower: the limit $a$, above 0.
        upper: the limit $b$.

    >>> print(jp.LearnedTsallis(jnp.full(2, 1.5)).alpha)
    [1.5 1.5]
    """

    logit: Float[Array, "..."]
    lower: float = eqx.field(static=True)
    upper: float = eqx.field(static=True)

    def __new__(cls, alpha: ArrayLike = 1.5, lower: float = 1.0, upper: float = 2.0) -> Any:
        # A class of its own, since orbax would miss even an empty field in a saved default.
        has_other_limits = cls is LearnedTsallis and (lower, upper) != (1, 2)
        kind: Any = _LearnedTsallis if has_other_limits else cls
        return super().__new__(kind)

    def __init__(self, alpha: ArrayLike = 1.5, lower: float = 1.0, upper: float = 2.0) -> None:
        if not 0 < lower < upper < math.inf:
            raise ValueError(f"Need 0 < lower < upper < inf, got {lower} and {upper}.")
        share = (as_float(alpha) - lower) / (upper - lower)
        message = f"`alpha` must start strictly between {lower} and {upper}."
        logit = jax.scipy.special.logit(require(share, (share > 0) & (share < 1), message))
        # A weakly typed parameter would recompile its training step after the first update.
        self.logit = logit.astype(logit.dtype)
        self.lower, self.upper = float(lower), float(upper)

    @property
    def alpha(self) -> Float[Array, "..."]:  # pyright: ignore[reportIncompatibleVariableOverride]
        r"""The present $\alpha$, shaped like `logit`."""
        return self.lower + (self.upper - self.lower) * jax.nn.sigmoid(self.logit)


@final
class _LearnedTsallis(LearnedTsallis, Fingerprinted):
    """A `LearnedTsallis` with other limits than the default."""

    def __init__(self, alpha: ArrayLike = 1.5, lower: float = 1.0, upper: float = 2.0) -> None:
        super().__init__(alpha, lower, upper)
        limits = f"from_{self.lower}_to_{self.upper}".replace(".", "_")
        self.fingerprint = Fingerprint.of(limits, self.logit)


_LearnedTsallis.__name__ = LearnedTsallis.__name__  # For its `repr`.


@final
class Exponential(AbstractTsallis):
    r"""$\psi(u) = e^u$: softmax, with the cross-entropy as its loss for labels.

    >>> print(np.round(jp.Exponential().probabilities(jnp.log(jnp.array([3.0, 1.0]))).tolist(), 3))
    [0.75 0.25]
    """

    def __init__(self) -> None:
        """It has no parameters."""

    @property
    def alpha(self) -> float:  # pyright: ignore[reportIncompatibleVariableOverride]
        """1, where it stands in the `Tsallis` family."""
        return 1.0
