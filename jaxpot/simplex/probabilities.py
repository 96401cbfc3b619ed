"""What is read straight off solved rows: P, its logarithm, the normaliser, and samples."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxpot._backend.shards import with_automatic_axes
from jaxpot.simplex.arguments import broadcasts
from jaxpot.simplex.draws import draw
from jaxpot.simplex.entrywise import entrywise
from jaxpot.simplex.implicit import arguments_of_psi, solve
from jaxpot.simplex.interface import AbstractPotential
from jaxpot.simplex.rows import Entries, Outcome, Rows


def probabilities(potential: AbstractPotential, rows: Rows) -> Outcome:
    solution = solve(potential, rows)
    return solution.p, solution.failed


def with_normalizer(potential: AbstractPotential, rows: Rows) -> Outcome:
    solution = solve(potential, rows)
    shift = jnp.where(solution.has_entries(), solution.shift - solution.origin, 0)
    return (solution.p, rows.nan_if_invalid(shift)), solution.failed


def normalizer(potential: AbstractPotential, rows: Rows) -> Outcome:
    """A `custom_vjp` whose backward rule is the transpose of the one derivative rule."""
    arrays, rest = eqx.partition((potential, rows), eqx.is_array)

    def outcome(arrays: Any) -> Outcome:
        (_, shift), failed = with_normalizer(*eqx.combine(arrays, rest))
        return shift, failed

    def forward(arrays: Any) -> tuple[Outcome, Callable]:
        shift, pullback, failed = jax.vjp(outcome, arrays, has_aux=True)
        return (shift, failed), pullback

    wrapped = jax.custom_vjp(outcome)
    wrapped.defvjp(forward, lambda pullback, cotangents: pullback(cotangents[0]))
    return wrapped(arrays)


def log_probabilities(potential: AbstractPotential, rows: Rows) -> Outcome:
    solution = solve(potential, rows)
    if rows.plain and (logs := potential._row_logs(rows, solution)) is not None:
        return logs, solution.failed
    small = jnp.finfo(rows.y.dtype).tiny ** (1 / 3)
    # Where p is about to underflow, go by its argument; a sparse potential's zeros stay -inf.
    tiny = rows.unmasked() & (solution.p < small)
    if solution.floored is not None and solution.capped is not None:
        tiny &= ~solution.capped & ~(solution.floored & (solution.p > 0))
    u = arguments_of_psi(potential, rows, solution, tiny)
    direct = entrywise(lambda p, u: p.log_psi(u), potential, u) + jnp.log(rows.weights)
    tiny &= (direct < jnp.log(2 * small)) & (direct > -jnp.inf)
    ordinary = ~tiny & (solution.p != 0)
    logs = jnp.where(ordinary, jnp.log(jnp.where(ordinary, solution.p, 1)), -jnp.inf)
    return jnp.where(tiny, direct, logs), solution.failed


@eqx.filter_jit
def sample(key: PRNGKeyArray, p: Entries, axis: int, shape: tuple[int, ...] | None) -> Array:
    p = jnp.moveaxis(lax.stop_gradient(p), axis, 0)
    batch = p.shape[1:]
    shape = batch if shape is None else shape
    if not broadcasts(batch, shape):
        raise ValueError(f"`shape` is {shape}, but must end with the shape of the batch, {batch}.")
    extra = len(shape) - len(batch)

    def indices(key: PRNGKeyArray, p: Entries) -> Array:
        p = jnp.expand_dims(p, range(1, 1 + extra))
        if p.size == 0 or 0 in shape:
            return jnp.full(shape, -1, int)
        mass = p.sum(0, keepdims=True)
        if isinstance(p.shape[0], int):
            bits = jax.random.bits(key, (2, *shape), jnp.uint32)
            with jax.numpy_rank_promotion("allow"):  # It broadcasts a row's numbers along the row.
                drawn = draw(jnp.broadcast_to(p / mass, (len(p), *shape)), 1, (bits[0], bits[1]))[0]
        else:
            # `draw` cannot search a row of symbolic length. The extra bits serve its rare entries.
            drawn = jax.random.categorical(key, jnp.log(p), 0, shape, mode="high")
        return jnp.where(mass[0] > 0, drawn.astype(int), -1)

    spec = jax.P(*[None] * extra, *jax.typeof(p).sharding.spec[1:])
    return with_automatic_axes(indices, (key, p), spec)
