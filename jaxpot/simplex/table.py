"""The integral of a costly function at many points, from a table of polynomials.

Each octave is cut into equal cells, so that the leading bits of a float are the number of its cell.
In a cell, the function is interpolated at Chebyshev's points, and that polynomial is integrated.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool
from numpy.polynomial import chebyshev

from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.shards import take_from_whole
from jaxpot._backend.tuning import is_at_least
from jaxpot.simplex.rows import Entries

Function = Callable[[Array], Array]

_CELL_BITS = 3
_CELLS_PER_OCTAVE = 2**_CELL_BITS
# The table ends at 2 to this power.
_LAST_OCTAVE = 32


def is_worth_a_table(z: Entries) -> bool:
    return z.dtype.itemsize >= 4 and is_at_least(z.size, 4 * len(_cells(z.dtype)[0]))


def interpolate_integral(
    function: Function, integral: Function, z: Entries
) -> tuple[Entries, Bool[Array, "*shape"]]:
    """Return `integral(z)`, whose derivative is `function`, and the entries that the table misses.

    Those lie outside the table, or in a cell where no polynomial fits, as around a kink or a pole.
    """
    info, (starts, widths) = jnp.finfo(z.dtype), _cells(z.dtype)
    coefficients, fits = _fit(function, starts, widths)
    at_zero, at_starts = jnp.split(integral(jnp.asarray(np.insert(starts, 0, 0))), [1])
    table = fusion_barrier([jnp.where(fits, at_starts, jnp.nan), *coefficients])

    integer, spare_bits = f"int{info.bits}", info.nmant - _CELL_BITS
    bits = lax.bitcast_convert_type(z, integer)
    cell = (bits >> spare_bits) - int(starts[0].view(integer) >> spare_bits)
    fraction = (bits & (2**spare_bits - 1)).astype(z.dtype) * 2.0**-spare_bits
    index = jnp.clip(cell, 0, len(starts) - 1).astype(jnp.int32)
    values = jnp.zeros_like(z)
    for column in reversed(table):
        values = values * fraction + take_from_whole(column, index)
    values = jnp.where((z >= starts[0]) & (cell < len(starts)), values, jnp.nan)
    values = fusion_barrier(jnp.where(z == 0, at_zero[0], values))
    return values, jnp.isnan(values) & ~jnp.isnan(z)


def _cells(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Where each cell starts, and its width."""
    octaves = 2.0 ** np.arange(max(jnp.finfo(dtype).minexp, -256), _LAST_OCTAVE)
    starts = np.outer(octaves, 1 + np.arange(_CELLS_PER_OCTAVE) / _CELLS_PER_OCTAVE).ravel()
    return starts.astype(dtype), np.repeat(octaves / _CELLS_PER_OCTAVE, _CELLS_PER_OCTAVE)


def _fit(function: Function, starts: np.ndarray, widths: np.ndarray) -> tuple[Array, Array]:
    """The integral over a fraction t of each cell, as factors of t, t^2, ...; and if it fits."""
    dtype = starts.dtype
    degree = 6 if dtype.itemsize == 4 else 13
    nodes = chebyshev.chebpts2(degree + 1)
    values = function(jnp.asarray(starts + np.outer((nodes + 1) / 2, widths), dtype))
    finite = jnp.isfinite(values).all(0)
    values = jnp.where(finite, values, 0)

    def product(matrix: np.ndarray, columns: Array) -> Array:
        return jnp.matmul(matrix.astype(dtype), columns, precision="highest")

    # Without its first value, the rest of a cell's series is small, and so is its rounding error.
    series = product(np.linalg.inv(chebyshev.chebvander(nodes, degree)), values - values[:1])
    series = series.at[0].add(values[0])
    # The last two terms only measure the error. A cell adds at most an eighth to the integral.
    scale = jnp.abs(series[0]) + 2 * _CELLS_PER_OCTAVE * jnp.abs(series[1])
    fits = finite & (jnp.abs(series[-2:]).sum(0) <= 8 * jnp.finfo(dtype).eps * scale)
    integrals = np.zeros((degree - 1, degree - 1))
    for k in range(degree - 1):
        term = np.polynomial.Chebyshev.basis(k, domain=[0, 1])
        integrals[: k + 1, k] = term.convert(kind=np.polynomial.Polynomial).integ().coef[1:]
    return product(integrals, series[:-2]) * widths.astype(dtype)[None], fits
