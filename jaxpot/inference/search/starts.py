"""The fluxes that a solve starts from."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpot._backend.barriers import opaque
from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import is_traced
from jaxpot.checks import WrongType
from jaxpot.factors.forbidden import is_forbidden
from jaxpot.inference.inputs import Inputs
from jaxpot.inference.joint_states import penalties
from jaxpot.inference.pytrees import tree_max, tree_where
from jaxpot.inference.scaling import ScaledEnergies
from jaxpot.inference.search.couplings import are_weak, coupling_ranges, energy_ranges
from jaxpot.inference.search.forwarding import jit_without_copies
from jaxpot.inference.search.ordered_state import ShiftedModel, ordered_state
from jaxpot.inference.search.plain_states import plain_states, structured_totals
from jaxpot.inference.solution import Solution
from jaxpot.inference.sweeps.sweep import largest_move
from jaxpot.regions.blocks import Block
from jaxpot.regions.factor_index import FactorIndex
from jaxpot.regions.operators import Operators, Slots, Tables, join

# An earlier flux is dropped if it is this many times what one sweep can undo.
STALE = 16
# The usual first start is noise, plus this multiple of the penalties. Noise alone would break a
# large ferromagnet into domains, and could overrule a weak field.
LEANING = 0.5


class WarmStart(NamedTuple):
    """What an earlier `Solution` hands on."""

    flux: Slots
    potential: Tables
    tolerance: Float[Array, ""] | None


class Order(NamedTuple):
    """What is known of a model's ordered phase before any sweep.

    Attributes:
        is_weak: whether the couplings are too weak for one. Then nothing else was looked for.
        penalties: a flux that favours the best joint state that is known.
        log_weight: the logarithm of that state's weight.
        is_frustrated: whether that state is far from the best for every factor.
        strength: the multiple of `penalties` that makes an ordered start.
        most_entropy: that of the free variables, were they all uniform.
    """

    is_weak: Bool[Array, ""]
    penalties: Slots
    log_weight: Float[Array, ""]
    is_frustrated: Bool[Array, ""]
    strength: Float[Array, ""]
    most_entropy: Float[Array, ""]


def warm_start(operators: Operators, init: Solution | None) -> WarmStart | None:
    """Check that an earlier solution fits these regions."""
    if init is None:
        return None
    if not isinstance(init, Solution) or init.flux is None or init.potential is None:
        raise WrongType("init must be a solution from jp.solve or jp.diffuse")
    wanted = [block.slots_shape for block in operators.outer]
    wanted += [block.shape for block in operators.blocks]
    if [part.shape for part in (*init.flux, *init.potential)][: len(wanted)] != wanted:
        raise ValueError(
            "init is a solution on another region graph, or a batch of solutions (use jax.vmap), or"
            " had tables for other groups, as a NoisyOr has at a beta other than 1.0"
        )
    return WarmStart(init.flux, init.potential, init.tolerance)


def warm_flux(scaled: ScaledEnergies, warm: WarmStart) -> tuple[Slots, Float[Array, ""]]:
    """The earlier flux, unless it is stale, and the largest change of an energy since."""
    dtype = scaled.largest.dtype
    flux, before = jax.tree.map(lambda part: lax.stop_gradient(part).astype(dtype), warm[:2])
    flux = tuple(jnp.where(jnp.isfinite(part), part, 0) for part in flux)
    now = lax.stop_gradient(scaled.parameters)
    if [part.shape for part in now] == [part.shape for part in before]:
        change = tree_max(
            jnp.where(is_forbidden(new) & is_forbidden(old), 0, jnp.abs(new - old))
            for new, old in zip(now, before, strict=True)
        )
    else:  # Structured factors of another kind.
        change = largest_move(scaled.largest)
    is_stale = (change > 0) & (tree_max(map(jnp.abs, flux)) > STALE * largest_move(scaled.largest))
    return tuple(jnp.where(is_stale, 0, part) for part in flux), jnp.where(
        is_stale, jnp.inf, change
    )


def find_order(
    inputs: Inputs,
    index: FactorIndex,
    scaled: ScaledEnergies,
    known: Int[Array, " variable"] | None,
) -> Order:
    """The better of the `known` state, if there is one, and that of a spanning forest.

    Outside `jit`, the search is compiled only once it turns out to be needed.
    """
    weak, ranges = _bound_couplings(inputs, index, scaled)
    search = functools.partial(_search_order, inputs, index, scaled, known, weak, ranges)
    if is_traced(weak.is_weak):
        return cond_on_any(~weak.is_weak, search, lambda: weak)
    return weak if weak.is_weak else search()


@jax.jit
def _bound_couplings(
    inputs: Inputs, index: FactorIndex, scaled: ScaledEnergies
) -> tuple[Order, Float[Array, " factor"]]:
    """What is known with no search, and the range of each factor's energies."""
    index, dtype = opaque(index), scaled.largest.dtype
    is_free = _observed(inputs, index) < 0
    ranges = energy_ranges(inputs.terms, scaled.factor_tables)
    is_weak = jnp.array(False)
    if not (inputs.terms.unlisted or inputs.operators.reweighted):
        couplings = coupling_ranges(inputs.terms, scaled.factor_tables, ranges)
        is_weak = are_weak(index, couplings, is_free)
    nothing = inputs.operators.zero_slots(dtype), jnp.full((), -jnp.inf, dtype), jnp.array(True)
    most_entropy = jnp.sum(jnp.log(jnp.where(is_free, index.states, 1).astype(dtype)))
    return Order(is_weak, *nothing, ordering_strength(scaled), most_entropy), ranges


@jit_without_copies
def _search_order(
    inputs: Inputs,
    index: FactorIndex,
    scaled: ScaledEnergies,
    known: Int[Array, " variable"] | None,
    weak: Order,
    ranges: Float[Array, " factor"],
) -> Order:
    index, dtype = opaque(index), scaled.largest.dtype
    observed, strengths = (
        _observed(inputs, index),
        jnp.minimum(ranges.astype(dtype), 1 + scaled.largest),
    )
    model = ShiftedModel(
        index, join([jnp.zeros(0, dtype), *scaled.factor_tables]), strengths, observed
    )
    candidates = [ordered_state(model, inputs.terms.shapes[-1][0])[None]] if index.couplings else []
    if inputs.terms.unlisted:
        candidates.append(plain_states(inputs, scaled, index.states))
    if known is not None:
        given = jnp.where(observed < 0, jnp.clip(known, 0, index.states - 1), observed)
        candidates.append(given[None])
    states = jnp.concatenate(candidates)
    energies = model.energies(states)
    others, is_costly = structured_totals(inputs, scaled, states)
    totals = jnp.sum(energies, axis=1) + others
    best = jnp.argmin(totals) if len(totals) > 1 else 0
    found = weak._replace(
        penalties=penalties(inputs, states[best]),
        log_weight=-totals[best],
        is_frustrated=is_costly[best]
        | (bool(index.couplings) and model.is_frustrated(energies[best])),
    )
    # Under `vmap`, the search runs for every member if one needs it.
    return tree_where(weak.is_weak, weak, found)


def _observed(inputs: Inputs, index: FactorIndex) -> Int[Array, " variable"]:
    if inputs.evidence is None:
        return jnp.full_like(index.states, -1)
    return jnp.clip(inputs.evidence, -1, index.states - 1)


@jax.jit
def assume_order(
    inputs: Inputs, scaled: ScaledEnergies, known: Int[Array, " variable"] | None
) -> Order:
    """With no search: towards the `known` state, or else the first state of every variable."""
    state = jnp.zeros(inputs.terms.shapes[-1][-1], jnp.int32) if known is None else known
    unknown = jnp.full_like(scaled.largest, -jnp.inf)
    found = penalties(inputs, state), unknown, jnp.array(True)
    return Order(jnp.array(False), *found, ordering_strength(scaled), most_entropy=-unknown)


def ordering_strength(scaled: ScaledEnergies) -> Float[Array, ""]:
    """A message as strong as any that a factor can send, but for its forbidden entries."""
    return 1 + jnp.minimum(scaled.strongest, scaled.largest)


def noise(operators: Operators, dtype: DTypeLike, seed: Int[ArrayLike, ""] = 0) -> Slots:
    """Uniform on (-1/2, 1/2), from a hash of the position that costs far less than a sweep."""

    def hashed(block: Block) -> Array:
        mixed = (
            block.slot_places().astype(jnp.uint32) + 1 + jnp.uint32(seed) * jnp.uint32(0x632BE5AB)
        )
        for factor in (0x9E3779B1, 0x85EBCA6B):
            mixed *= jnp.uint32(factor)
            mixed ^= mixed >> 15
        return block.pad((mixed >> 8).astype(jnp.int32).astype(dtype) * 2.0**-24 - 0.5)

    return operators.each_outer(hashed)
