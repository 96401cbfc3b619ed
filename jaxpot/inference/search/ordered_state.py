"""A good joint state, from max-product on a spanning forest.

If one state is the best for every factor, this finds it, however the states and the variables are
named. Only factors like parities, of which no pair of variables says anything, are beyond it.

The forest grows as in Borůvka's algorithm: each cluster of variables joins a neighbour along
a strong coupling. A cluster holds one *candidate* joint state for each state of its root, so its
fields and its loops choose between those only at the end.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxpot._backend import shard_map_compat
from jaxpot._backend.barriers import fusion_barrier
from jaxpot._backend.short_axes import any_of, reduce_axis
from jaxpot.regions.factor_index import FactorIndex, FactorList
from jaxpot.regions.indexing import add_at, max_at, take

# A model is frustrated if a state has to pay more than the first share of the ranges of all its
# energies, or more than the second share of those of its couplings.
FRUSTRATION, COUPLING_FRUSTRATION = 0.1, 0.02
# The search reads at most this many times the entries of the tables, or the second number.
WORK, LEAST_WORK = 8, 2**20
# Variables whose axes are further apart in a factor are linked only through those between them.
FURTHEST_AXES = 3


class ShiftedModel(NamedTuple):
    """Energies whose least is 0 in each factor.

    Attributes:
        joined: their arranged tables, end to end.
        strengths: the range of each factor's energies, kept finite.
        observed: the evidence, with -1 for a free variable.
    """

    factors: FactorIndex
    joined: Float[Array, " entry"]
    strengths: Float[Array, " factor"]
    observed: Int[Array, " variable"]

    def energies(self, states: Int[Array, "sample variable"]) -> Float[Array, "sample factor"]:
        none = jnp.zeros((len(states), 0), self.joined.dtype)
        return jnp.concatenate(
            [none, *(each.energies(self.joined, states) for each in self.factors.lists)], 1
        )

    def is_frustrated(self, energies: Float[Array, " factor"]) -> Bool[Array, ""]:
        """From the `energies` of the best state that is known."""
        couplings = self.factors.couplings
        strength = sum(jnp.sum(take(self.strengths, each.number)) for each in couplings)
        paid = jnp.sum(energies[-sum(len(each.number) for each in couplings) :])
        return self.is_costly(jnp.sum(energies)) | (paid > COUPLING_FRUSTRATION * strength)

    def is_costly(self, energy: Float[Array, ""]) -> Bool[Array, ""]:
        return energy > FRUSTRATION * jnp.sum(self.strengths)


class _Links(NamedTuple):
    """Pairs of variables of a factor, with the fields of its `FactorList`."""

    left: Int[Array, " link"]
    right: Int[Array, " link"]
    left_stride: Int[Array, " link"]
    right_stride: Int[Array, " link"]
    size: Int[Array, " link"]
    first: Int[Array, " link"]
    step: Int[Array, " link"]
    strength: Float[Array, " link"]


class _Clusters(NamedTuple):
    """Each variable's root, which is the first of its cluster; and by root, the inner energy."""

    root: Int[Array, " variable"]
    candidates: Int[Array, "candidate variable"]
    energies: Float[Array, "candidate variable"]
    can_grow: Bool[Array, ""]


def ordered_state(model: ShiftedModel, most_states: int) -> Int[Array, " variable"]:
    index, variables = model.factors, len(model.observed)
    work = max(LEAST_WORK, WORK * model.joined.size) // variables
    count = max(1, min(most_states, int(work**0.5)))
    rest = max(1, min(index.widest_rest, work // count**2))
    links = _links(model, rest)

    def grow(clusters: _Clusters) -> _Clusters:
        link, joins = _choose_links(links, clusters.root)
        parent, choices = _follow_to_roots(*_join(model, clusters, link, joins, rest))
        root = take(parent, clusters.root)
        candidates = _compose(clusters.candidates, take(choices, (slice(None), clusters.root)))
        energies, is_split = _inner_energies(model, root, candidates)
        # More rounds would cost time, and no tree solves a frustrated model.
        least = jnp.sum(-reduce_axis(-energies, 0, "max"))
        return _Clusters(
            root, candidates, energies, any_of([joins]) & is_split & ~model.is_costly(least)
        )

    own = jnp.minimum(_rows((count, variables)), index.states[None] - 1)
    own = jnp.where(model.observed[None] < 0, own, model.observed[None])
    start = _Clusters(
        lax.iota(jnp.int32, variables),
        own,
        jnp.zeros(own.shape, model.joined.dtype),
        jnp.array(True),
    )
    start = shard_map_compat.varying_like(model, start)
    end = shard_map_compat.while_loop(lambda clusters: clusters.can_grow, grow, start)
    return _compose(end.candidates, take(_argmin(end.energies), (slice(None), end.root)))[0]


def _links(model: ShiftedModel, widest_rest: int) -> _Links:
    """A link has no strength if an end is observed, or its factor has too many other states."""

    def fields(factors: FactorList, left: int, right: int) -> list[Array]:
        ends = factors.variables[left], factors.variables[right]
        strides = jnp.maximum(factors.strides[left], 1), jnp.maximum(factors.strides[right], 1)
        places = factors.size, factors.first, factors.step
        strength = jnp.where(factors.strides[right] > 0, take(model.strengths, factors.number), 0)
        return [*jnp.broadcast_arrays(*ends, *strides, *places, strength)]

    parts = [
        fields(factors, left, right)
        for factors in model.factors.couplings
        for left, right in itertools.combinations(range(len(factors.variables)), 2)
        if right - left <= FURTHEST_AXES
    ]
    links = _Links(*map(jnp.concatenate, zip(*parts, strict=True)))
    usable = (take(model.observed, links.left) < 0) & (take(model.observed, links.right) < 0)
    if widest_rest < model.factors.widest_rest:
        pairs = take(model.factors.states, links.left) * take(model.factors.states, links.right)
        usable &= links.size <= widest_rest * pairs
    return links._replace(strength=jnp.where(usable, links.strength, 0))


def _choose_links(links: _Links, root: Array) -> tuple[_Links, Bool[Array, " variable"]]:
    """For each root, a strong link to a cluster with an earlier root, so that no cycle can form."""
    ends = fusion_barrier(take(root, jnp.stack([links.left, links.right])))
    earlier, later = jnp.minimum(*ends), jnp.maximum(*ends)
    strength = jnp.where(earlier != later, links.strength, 0)
    strongest = max_at(jnp.zeros(root.shape, strength.dtype), ends, jnp.stack([strength] * 2))

    def largest_by_root(keys: Array, allowed: Array) -> Array:
        return max_at(jnp.full_like(root, -1), later, jnp.where(allowed, keys, -1))

    # Far weaker links wait for a later round. Of the strong ones, that to the earliest root wins,
    # or a hub could gain just one neighbour in each round.
    share = strength / take(strongest, later)
    rank = jnp.where(share >= 1 / 2, 2, 1).astype(jnp.int32) * len(root) - 1 - earlier
    rank = fusion_barrier(jnp.where(share >= 1 / 8, rank, -1))
    is_best = (rank >= 0) & (rank == take(largest_by_root(rank, rank >= 0), later))
    chosen = largest_by_root(lax.iota(jnp.int32, len(rank)), is_best)
    return jax.tree.map(lambda field: take(field, jnp.maximum(chosen, 0)), links), chosen >= 0


def _join(
    model: ShiftedModel, clusters: _Clusters, link: _Links, joins: Array, widest_rest: int
) -> tuple[Array, Array]:
    """Each root's parent, and the candidate that it takes for each of the parent's."""
    left_root, right_root = take(clusters.root, link.left), take(clusters.root, link.right)
    left = take(clusters.candidates, (slice(None), link.left)) * link.left_stride[None]
    right = take(clusters.candidates, (slice(None), link.right)) * link.right_stride[None]
    is_left = (left_root > right_root)[None]
    # Entries of the factor's table, as (rest, own candidate, parent's candidate, root).
    ends = jnp.where(is_left, left, right)[:, None] + jnp.where(is_left, right, left)[None]
    rest, ends = fusion_barrier((_rest_entries(model, link, widest_rest), ends))
    entries = rest[:, None, None] + ends[None]
    places = link.first[None, None, None] + entries * link.step[None, None, None]
    energies = model.joined.at[places].get(mode="clip", wrap_negative_indices=False)
    scores = fusion_barrier(reduce_axis(-energies, 0, "max")[0])
    # Only a tie is left to the cluster's own energy, or one field could turn a whole subtree.
    is_best = scores == reduce_axis(scores, 0, "max")
    inner = jnp.minimum(clusters.energies, jnp.finfo(scores.dtype).max)[:, None]
    choices = _argmin(jnp.where(is_best, inner, jnp.inf))[0]
    parent = jnp.where(joins, jnp.minimum(left_root, right_root), lax.iota(jnp.int32, len(joins)))
    return parent, jnp.where(joins[None], choices, _rows(choices.shape))


def _rest_entries(model: ShiftedModel, link: _Links, count: int) -> Int[Array, "rest root"]:
    """The entries of each link's factor where both ends are in state 0. The last one repeats."""
    entries = _rows((count, len(link.left)))
    if count == 1:
        return entries
    left, right = (take(model.factors.states, end)[None] for end in (link.left, link.right))
    entries = jnp.clip(entries, 0, lax.div(link.size[None], left * right) - 1)
    # Make room for the digit of each end, from the lower one up.
    for stride, states in (link.right_stride[None], right), (link.left_stride[None], left):
        entries = lax.div(entries, stride) * stride * states + lax.rem(entries, stride)
    return entries


def _follow_to_roots(parent: Array, choices: Array) -> tuple[Array, Array]:
    """Pointer jumping, which halves the depth of the forest in each step."""

    def jump(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        parent, choices, _ = carry
        above = take(parent, parent)
        return (
            above,
            _compose(choices, take(choices, (slice(None), parent))),
            any_of([above != parent]),
        )

    return shard_map_compat.while_loop(
        lambda carry: carry[2], jump, (parent, choices, jnp.array(True))
    )[:2]


def _inner_energies(
    model: ShiftedModel, root: Array, candidates: Array
) -> tuple[Array, Bool[Array, ""]]:
    """By root, the energy of the factors inside its cluster; and whether a coupling is in none."""
    owners, inside, split = [], [], []
    free_root = fusion_barrier(jnp.where(model.observed < 0, root, -1))
    for factors in model.factors.lists:
        roots = [take(free_root, each) for each in factors.variables]
        owners.append(functools.reduce(jnp.maximum, roots))
        is_inside = functools.reduce(jnp.logical_and, ((r == owners[-1]) | (r < 0) for r in roots))
        inside.append(is_inside & (owners[-1] >= 0))
        split.append(~is_inside & (take(model.strengths, factors.number) > 0))
    terms = jnp.where(jnp.concatenate(inside)[None], model.energies(candidates), 0)
    owner = jnp.maximum(jnp.concatenate(owners), 0)
    sums = add_at(jnp.zeros(candidates.shape[::-1], terms.dtype), owner, terms.T)
    return sums.T, any_of([jnp.concatenate(split)])


def _rows(shape: tuple[int, ...]) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, 0)


def _compose(values: Array, rows: Array) -> Array:
    """`values[rows[k, i], i]`."""
    columns = lax.broadcasted_iota(jnp.int32, rows.shape, 1)
    return take(values.ravel(), rows * values.shape[1] + columns)


def _argmin(values: Array) -> Array:
    """Along the first axis, which stays. XLA's own is several times slower on a CPU."""
    is_least = -values == reduce_axis(-values, 0, "max")
    return -reduce_axis(jnp.where(is_least, -_rows(values.shape), 1 - len(values)), 0, "max")
