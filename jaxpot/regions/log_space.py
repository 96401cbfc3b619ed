"""Log-sum-exp of a few arrays, which is where a sweep spends its time.

XLA's `exp` and `log` handle every argument. Here one is never positive and the other is at least
1, so in float32 short polynomials are as accurate, and make the whole about twice as fast.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array


def _polynomial(
    function: Callable[[np.ndarray], np.ndarray], degree: int
) -> Callable[[Array], Array]:
    """An approximation on [0, 1] that is close to the best of its degree."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[0, 1])
    top, *rest = series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()
    return lambda x: functools.reduce(
        lambda total, term: total * x + term, rest, jnp.full_like(x, top)
    )


_log1p_over_x = _polynomial(lambda x: np.log1p(x) / x, 8)
_exp2m1_over_x = _polynomial(lambda x: (2**x - 1) / x, 4)
_MANTISSA_BITS, _BIAS = 23, 127


def probability(log: Array) -> Array:
    """exp, for arguments up to about 0. In float32 it stops at 1e-38, and has no derivative."""
    if log.dtype != jnp.float32:
        return jnp.exp(log)
    power = log / math.log(2)
    power = jnp.where(power < 1 - _BIAS, 1 - _BIAS, power)
    whole = jnp.floor(power)
    fraction = power - whole
    # Adding 2^23 puts the integer in the low bits, from where it shifts into the exponent.
    bits = (
        lax.bitcast_convert_type(whole + (2**_MANTISSA_BITS + _BIAS), jnp.int32) << _MANTISSA_BITS
    )
    return (1 + fraction * _exp2m1_over_x(fraction)) * lax.bitcast_convert_type(bits, jnp.float32)


def _log1p(x: Array, most: int) -> Array:
    """ln(1 + x), for x from 0 to `most`."""
    if x.dtype != jnp.float32:
        return jnp.log(1 + x)
    if most == 1:
        return x * _log1p_over_x(x)
    return logarithm(1 + x)


def logarithm(x: Array) -> Array:
    """ln, which is finite from 0 to inf inclusive, and has no derivative."""
    if x.dtype != jnp.float32:
        return jnp.log(jnp.clip(x, jnp.finfo(x.dtype).tiny, jnp.finfo(x.dtype).max))
    bits = lax.bitcast_convert_type(x, jnp.int32)
    mantissa = bits & (2**_MANTISSA_BITS - 1) | (_BIAS << _MANTISSA_BITS)
    fraction = lax.bitcast_convert_type(mantissa, jnp.float32) - 1
    exponent = ((bits >> _MANTISSA_BITS) - _BIAS).astype(jnp.float32)
    return exponent * math.log(2) + fraction * _log1p_over_x(fraction)


@jax.custom_jvp
def logsumexp(terms: list[Array]) -> Array:
    """ln Σ exp, entry by entry, of two or more finite arrays."""
    top, others = terms[0], []
    for term in terms[1:]:
        higher = top > term
        others.append(jnp.where(higher, term, top))
        top = jnp.where(higher, top, term)
    ratios = functools.reduce(jnp.add, (probability(other - top) for other in others))
    return top + _log1p(ratios, len(others))


@logsumexp.defjvp
def _logsumexp_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[Array, Array]:
    (terms,), (changes,) = primals, tangents
    # Each share is worked out itself, and none as one less the others: a tiny share may meet the
    # huge tangent of a log-probability.
    top = lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    weights = [jnp.exp(term - top) for term in terms]
    scale = 1 / functools.reduce(jnp.add, weights)
    shares = (weight * scale for weight in weights)
    return logsumexp(terms), functools.reduce(jnp.add, map(jnp.multiply, shares, changes))
