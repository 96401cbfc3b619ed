"""psi, its inverse and the primal, each computed from another where a subclass leaves it out."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxpot._backend.barriers import opaque
from jaxpot._backend.shard_map_compat import varying_like
from jaxpot._backend.unrolling import cond_on_any
from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.newton import Equation, NewtonStep, find_root
from jaxpot.simplex.rows import Entries
from jaxpot.simplex.table import interpolate_integral, is_worth_a_table


def with_slope(function: Callable[[Entries], Entries], x: Entries) -> tuple[Entries, Entries]:
    return jax.jvp(function, (x,), (jnp.ones_like(x),))


def is_zero(tangents: Any) -> bool:
    return not jax.tree.leaves(tangents)


def parameter_tangent(function: Callable[[Any], Array], parameters: Any, tangents: Any) -> Array:
    """The derivative of `function` along `tangents`, in which `None` stands for zero."""
    return eqx.filter_jvp(function, (parameters,), (tangents,))[1]


def times_slope(tangent: Array, slope: Array) -> Array:
    """Their product, in which a tangent or cotangent of 0 stays 0 at an infinite slope."""
    infinite, largest = jnp.isinf(slope), jnp.finfo(slope.dtype).max
    first = jnp.where(infinite, jnp.copysign(largest, slope), slope)
    return tangent * first * jnp.where(infinite, largest, 1)


def _broadcast(function: Callable[[Entries], Entries], x: Entries) -> Entries:
    """Give `x` the shape and dtype that the function's parameters give its result."""
    result = jax.eval_shape(function, x)
    return jnp.broadcast_to(x, result.shape).astype(result.dtype)


@eqx.filter_custom_jvp
def psi_from_inverse(potential: AbstractPotential, u: Entries) -> Entries:
    return potential._on_shards(_solve_for_psi, _broadcast(potential.inverse, u))


def _solve_for_psi(potential: AbstractPotential, u: Entries, _: tuple) -> Entries:
    u, info = varying_like(potential, u), jnp.finfo(u.dtype)
    least, most = 4 * info.tiny, info.max / 4
    outside = ~(u > potential.inverse(jnp.asarray(least))) | (u >= potential.bound)

    def step(z: Entries) -> NewtonStep:
        at, slope = jax.jvp(potential.inverse, (z,), (z,))
        close = jnp.isfinite(slope) & (jnp.abs(at - u) <= info.eps * (2 * jnp.abs(u) + slope))
        # asinh of the inverse is nearly linear in log z, for power laws and logarithms alike.
        far = (jnp.arcsinh(at) - jnp.arcsinh(u)) * jnp.hypot(1, at)
        gap = jnp.where(jnp.abs(at - u) < 0.1 * (1 + jnp.abs(u)), at - u, far)
        return NewtonStep(at < u, close | outside, z * jnp.exp(-gap / slope))

    z = find_root(Equation(step, least, most), jnp.full_like(u, 0.25)).value
    z = jnp.where(outside, jnp.where(u >= potential.bound, jnp.inf, 0), z)
    return jnp.where(jnp.isnan(u), jnp.nan, z)


@psi_from_inverse.def_jvp
def _psi_jvp(primals: tuple, tangents: tuple) -> tuple[Entries, Entries]:
    z = psi_from_inverse(*primals)
    inside = (z != 0) & (z < jnp.inf)
    return z, _root_tangent("inverse", primals[0], jnp.where(inside, z, 0.5), inside, *tangents)


@eqx.filter_custom_jvp
def inverse_from_psi(potential: AbstractPotential, z: Entries) -> Entries:
    return potential._on_shards(_solve_for_inverse, _broadcast(potential.psi, z))


def _solve_for_inverse(potential: AbstractPotential, z: Entries, _: tuple) -> Entries:
    z, eps = varying_like(potential, z), jnp.finfo(z.dtype).eps

    def step(u: Entries) -> NewtonStep:
        at, slope = potential.psi_and_slope(u)
        close = (z > 0) & (jnp.abs(at - z) <= eps * (2 * z + jnp.abs(u) * slope)) & (at < 2 * z)
        return NewtonStep(at <= z, close | ~(z >= 0), u - jnp.log(at / z) * at / slope)

    start = jnp.zeros_like(z) + jnp.asarray(jnp.minimum(potential.bound - 1, 0), z.dtype)
    root = find_root(Equation(step, -jnp.inf, potential.bound), start)
    # The inverse at 0 is the edge of the support. A psi that merely underflows has none.
    beside = potential.psi(root.upper + 0.01 * jnp.maximum(1, jnp.abs(root.upper)))
    unbounded = (z == 0) & ~(beside > jnp.finfo(z.dtype).tiny ** 0.75)
    return jnp.where(unbounded, -jnp.inf, jnp.where(z >= 0, root.value, jnp.nan))


@inverse_from_psi.def_jvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Entries, Entries]:
    potential, z = primals
    u = inverse_from_psi(*primals)
    safe = jnp.where(z > 0, u, lax.stop_gradient(jnp.minimum(potential.bound - 1, 0)))
    return u, _root_tangent("psi", potential, safe, z > 0, *tangents)


def _root_tangent(
    method: str,
    potential: AbstractPotential,
    root: Entries,
    inside: Array,
    d_potential: Any,
    d_at: Any,
) -> Entries:
    """The tangent of the root of `potential.method(root) = at`."""
    slope = with_slope(getattr(potential, method), root)[1]
    change = jnp.zeros_like(root) if d_at is None else d_at
    if not is_zero(d_potential):
        change -= parameter_tangent(lambda p: getattr(p, method)(root), potential, d_potential)
    inside = inside & (slope > 0) & (slope < jnp.inf)
    return jnp.where(inside, change, 0) * (1 / jnp.where(inside, slope, 1))


@eqx.filter_custom_jvp
def primal_from_inverse(potential: AbstractPotential, z: Entries) -> Entries:
    return _primal(potential, z)


@primal_from_inverse.def_jvp
def _primal_jvp(primals: tuple, tangents: tuple) -> tuple[Entries, Entries]:
    (potential, z), (d_potential, d_z) = primals, tangents
    value = primal_from_inverse(*primals)
    change = jnp.zeros_like(value) if d_z is None else potential.inverse(z) * d_z
    if not is_zero(d_potential):
        change += parameter_tangent(lambda p: _primal(p, z), potential, d_potential)
    return value, change


def primal_edge(potential: AbstractPotential, z: Entries) -> Entries:
    """Return zeros that have the derivative of f where z = 0, which may be -inf."""
    slope = lax.stop_gradient(potential.inverse(jnp.zeros((), z.dtype)))
    return _zero_with_slope(jnp.where(z == 0, z, 0), slope)


@jax.custom_jvp
def _zero_with_slope(z: Array, slope: Array) -> Array:
    return jnp.zeros_like(z) + jnp.zeros_like(slope)


@_zero_with_slope.defjvp
def _zero_with_slope_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The infinity is two finite factors, so that a tangent of 0 stays 0.
    largest, infinite = jnp.finfo(primals[0].dtype).max, primals[1] == -jnp.inf
    half = opaque(tangents[0] * jnp.where(infinite, -largest, primals[1]))
    return _zero_with_slope(*primals), half * jnp.where(infinite, largest, 1)


def _primal(potential: AbstractPotential, z: Entries) -> Entries:
    """The integral of the inverse: from a table, if there are many entries and one function."""
    integral = functools.partial(_integral, potential)
    if not (is_worth_a_table(z) and potential._parameter_shape() == ()):
        return integral(z)
    values, missing = interpolate_integral(potential.inverse, integral, z)
    return cond_on_any(missing, lambda: jnp.where(missing, integral(z), values), lambda: values)


def _integral(potential: AbstractPotential, z: Entries) -> Entries:
    """The integral of the inverse from 0 to z, or from 1 where that diverges.

    It is a tanh-sinh rule in log z down to a tiny z, and a power law from there to 0.
    """
    single = z.dtype.itemsize <= 4
    edge, spacing = (1e-18, 1 / 8) if single else (1e-60, 1 / 24)
    grid = np.arange(-3.25, 3.25 + spacing / 2, spacing)
    nodes = 1 / (1 + np.exp(-np.pi * np.sinh(grid)))
    weights = spacing * np.pi * np.cosh(grid) * nodes * nodes[::-1]

    def integrand(t: Array) -> Array:
        return t * potential.inverse(t)

    last = integrand(jnp.asarray(edge, z.dtype))
    exponent = jnp.log(integrand(jnp.asarray(100 * edge, z.dtype)) / last) / math.log(100)
    converges = exponent > 1e-3
    tail = jnp.where(converges, last / jnp.where(converges, exponent, 1), 0)
    positive = jnp.where(z == 0, 0.5, z)
    span = jnp.log(positive) - jnp.where(converges, math.log(edge), 0).astype(z.dtype)

    @jax.checkpoint
    def add(total: Array, node: Array) -> tuple[Array, None]:
        # Staying just short of z avoids a singularity there.
        t = positive * jnp.exp(-span * node[0])
        t = jnp.where(t == positive, t * (1 - jnp.finfo(z.dtype).epsneg), t)
        return total + node[1] * integrand(t), None

    rule = jnp.asarray(np.stack([nodes, weights], 1), z.dtype)
    total, _ = lax.scan(add, jnp.zeros_like(span * last), rule)
    return jnp.where(z == 0, jnp.where(converges, 0, jnp.inf), tail + span * total)


@eqx.filter_jit
def increases(potential: AbstractPotential, defined: str, dtype: np.dtype) -> Bool[Array, ""]:
    """Whether the method that the subclass defines increases on a fine grid."""
    if defined == "psi":
        grid = jnp.asarray(np.sinh(np.linspace(-12, 12, 4097)), dtype)
    else:
        grid = jnp.asarray(np.geomspace(1e-12, 1e4, 4097), dtype)

    def at(x: Array) -> Array:
        value = getattr(potential, defined)(x)
        return jnp.where(x < potential.bound, value, jnp.nan) if defined == "psi" else value

    values = jax.vmap(at)(grid)
    rounding = 16 * jnp.finfo(dtype).eps * (1e-1 + jnp.abs(values[:-1]))
    return ~jnp.any(values[1:] < values[:-1] - rounding)
