"""`exp` and `log` on the ranges that a sweep needs, which is where it spends its time.

XLA's own functions handle every argument. On these ranges, short polynomials are as accurate in
float32, and about twice as fast on a CPU.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxpot._backend.tuning import is_at_least, with_cpu_lowering

Function = Callable[[Array], Array]

_MANTISSA_BITS, _BIAS = 23, 127
# On fewer entries than this, a polynomial saves less time than it takes to compile.
_WORTH_A_POLYNOMIAL = 64


def _polynomial(function: Callable[[np.ndarray], np.ndarray], degree: int) -> Function:
    """An approximation on [0, 1] that is close to the best of its degree."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=[0, 1])
    top, *rest = series.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()
    return lambda x: functools.reduce(
        lambda total, term: total * x + term, rest, jnp.full_like(x, top)
    )


_log1p_over_x = _polynomial(lambda x: np.log1p(x) / x, 8)
_exp2m1_over_x = _polynomial(lambda x: (2**x - 1) / x, 4)
_closer_exp2m1_over_x = _polynomial(lambda x: (2**x - 1) / x, 5)


def _polynomial_exp(x: Array) -> Array:
    power = x / math.log(2)
    scale, fraction = _split_power(jnp.where(power < 1 - _BIAS, 1 - _BIAS, power))
    return (1 + fraction * _exp2m1_over_x(fraction)) * scale


def _polynomial_expm1(x: Array) -> Array:
    scale, fraction = _split_power(x / math.log(2))
    return scale - 1 + scale * fraction * _closer_exp2m1_over_x(fraction)


def _split_power(power: Array) -> tuple[Array, Array]:
    """2 to the whole part of `power`, and the fraction that is left."""
    whole = jnp.floor(power)
    # Adding 2^23 puts the integer in the low bits, from where it shifts into the exponent.
    bits = lax.bitcast_convert_type(whole + (2**_MANTISSA_BITS + _BIAS), jnp.int32)
    return lax.bitcast_convert_type(bits << _MANTISSA_BITS, jnp.float32), power - whole


def _polynomial_log1p(x: Array) -> Array:
    return x * _log1p_over_x(x)


def _polynomial_log(x: Array) -> Array:
    exponent, fraction = _split_float(x)
    return exponent * math.log(2) + _polynomial_log1p(fraction)


def _polynomial_log1p_of_positive(x: Array) -> Array:
    exponent, fraction = _split_float(1 + x)
    return exponent * math.log(2) + _polynomial_log1p(jnp.where(exponent > 0, fraction, x))


def _split_float(x: Array) -> tuple[Array, Array]:
    """The exponent of `x`, and its mantissa less 1."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    mantissa = bits & (2**_MANTISSA_BITS - 1) | (_BIAS << _MANTISSA_BITS)
    exponent = ((bits >> _MANTISSA_BITS) - _BIAS).astype(jnp.float32)
    return exponent, lax.bitcast_convert_type(mantissa, jnp.float32) - 1


def _finite_log(x: Array) -> Array:
    info = jnp.finfo(x.dtype)
    return lax.log(lax.clamp(info.tiny, x, info.max))


def _tuned(plain: Function, polynomial: Function) -> Function:
    @functools.wraps(polynomial)
    def on_cpu(x: Array) -> list[Array]:
        pays = x.dtype == jnp.float32 and is_at_least(x.size, _WORTH_A_POLYNOMIAL)
        return [polynomial(x) if pays else plain(x)]

    function = with_cpu_lowering(lambda x: [plain(x)], on_cpu)
    return lambda x: function(x)[0]


# For arguments up to about 0. The result may stop at 1e-38, and never reach 0.
exp_of_negative = _tuned(lax.exp, _polynomial_exp)
# For arguments from 0 to 1. The error is absolute, as in a sum with other logarithms.
log1p_of_fraction = _tuned(lambda x: lax.log(1 + x), _polynomial_log1p)
# Finite from 0 to inf inclusive.
finite_log = _tuned(_finite_log, _polynomial_log)
# For finite arguments from 0, and for `expm1` up to 88. Small results keep their digits.
expm1_of_positive = _tuned(lax.expm1, _polynomial_expm1)
log1p_of_positive = _tuned(lax.log1p, _polynomial_log1p_of_positive)
