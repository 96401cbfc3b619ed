"""A bit that each of several causes may turn on."""

import functools
from typing import Any, NamedTuple, Self, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpot._backend.barriers import fusion_barrier, opaque
from jaxpot._backend.exp_log import exp_of_negative, finite_log
from jaxpot._backend.short_axes import Reduction, larger, smaller
from jaxpot._backend.unrolling import cond_on_any
from jaxpot._errors import Requirement
from jaxpot.factors.forbidden import forbidden, is_forbidden
from jaxpot.factors.kinds.arithmetic import (
    FastOdds,
    Marginals,
    Odds,
    Scores,
    add,
    all_but_one,
    fold,
    from_messages,
    normalised,
)
from jaxpot.factors.kinds.factor import (
    EnergyRange,
    Factor,
    PerFactor,
    States,
    as_floats,
    check_binary,
)

# -ln(1 - strength) for each cause, and first for the leak, which is a cause that is always present.
Rates = Float[Array, "arity #factor"]
# The weight that no cause of some set fires, and that at least one does.
Firing = tuple[Array, Array]

# The series for the mean energy is summed this far, and its tail is integrated at so many nodes.
SERIES_TERMS, TAIL_NODES = 16, 64


@final
class NoisyOr(Factor):
    r"""The energy $-\ln P(y \mid x)$, where the last bit $y$ is caused by the other bits $x$.

    $P(y = 0 \mid x) = (1 - \text{leak}) \prod_i (1 - s_i)^{x_i}$, with `strengths` $s$ of shape
    (factors, arity - 1). Strengths of 1 give OR. A value of exactly 0 or 1 is a hard constraint,
    and like an infinite energy it has the derivative 0.

    A message takes time linear in the arity. Only OR keeps that form at a `beta` other than 1, or a
    traced one; other strengths are then expanded to tables, if those are small enough.

    >>> graph = jp.RegionGraph([[[0, 1, 2, 3]], np.arange(4)[:, None]], 2)
    >>> unary = np.array([[0, 0.5], [0, -1], [0, 2], [0, 0.25]])
    >>> causes = jp.factors.NoisyOr([0.8, 0.5, 0.3], leak=0.1)
    >>> print(f"{jp.solve(graph, [causes, unary]).log_partition:.4f}")
    1.7679
    """

    strengths: Float[Array, "#factor #cause"]
    leak: Float[Array, "#factor"]

    def __init__(self, strengths: ArrayLike, leak: ArrayLike = 0.0) -> None:
        self.strengths, self.leak = as_floats(strengths), as_floats(leak)

    def _row_shapes(self, states: States) -> dict[str, tuple[int, ...]]:
        check_binary(states)
        return {"strengths": (len(states) - 1,)}

    def _requirements(self) -> list[Requirement]:
        advice = "is outside [0, 1]; it is a probability, so to learn one pass it through a sigmoid"
        fields = {"a strength": self.strengths, "the leak": self.leak}
        return [((x >= 0) & (x <= 1), f"{name} {advice}") for name, x in fields.items()]

    def _holds_at_any_beta(self) -> Bool[Array, ""]:
        """Whether every probability is 0 or 1, so that a power changes none."""
        return ((self.strengths == 0) | (self.strengths == 1)).all() & (self.leak == 0).all()

    @property
    def _rates(self) -> Rates:
        count, parts = (
            max(len(self.leak), self.strengths.shape[1]),
            (self.leak[None], self.strengths),
        )
        chances = jnp.concatenate([jnp.broadcast_to(part, (len(part), count)) for part in parts])
        is_soft = (chances > 0) & (chances < 1)
        rates = -jnp.log1p(-jnp.where(is_soft, chances, 0))
        return jnp.where(chances == 1, forbidden(rates.dtype), rates)

    @property
    def _pads(self) -> bool:
        return True

    def _energy(self, state: Array, states: States) -> Array:
        rates = self._rates
        rate = rates[0] + jnp.sum(jnp.where(state[:-1] > 0, rates[1:], 0), axis=0)
        energy = jnp.where(state[-1] > 0, -_log_chance(rate), rate)
        return jnp.where(is_forbidden(energy), jnp.inf, energy)

    def _energy_range(self, states: States, like: Array) -> EnergyRange:
        rates = self._rates
        off, on = (jnp.where(is_forbidden(x), 0, x) for x in (rates, -_log_chance(rates)))
        greatest = jnp.maximum(jnp.sum(off, axis=0), jnp.max(on, axis=0))
        has_zeros = (rates[0] == 0) | is_forbidden(rates).any(axis=0)
        return EnergyRange(jnp.zeros_like(greatest), greatest, has_zeros)

    def _marginals(self, scores: Scores, beta: PerFactor, how: Reduction) -> Marginals:
        """Under max-product, only the likeliest cause counts, which is exact for OR."""
        (scores, offset), rates = normalised(scores, how), self._rates
        (off, on), (all_off, any_on) = _firing(scores, rates, how)
        output_off, output_on = scores[-1, :1], scores[-1, 1:]
        absent = add(output_off + off[1:], output_on + on[1:], how)
        fires = add(output_on + on[1:], output_on + off[1:] + _log_chance(rates[1:]), how)
        present = add(output_off + off[1:] - rates[1:], fires, how)
        messages = jnp.stack(
            [jnp.concatenate([absent, all_off]), jnp.concatenate([present, any_on])], 1
        )
        found = from_messages(scores, messages, offset, how)
        beta = jnp.broadcast_to(beta, offset.shape)
        return found._replace(
            log_partitions=_with_mean_energy(found.log_partitions, beta, scores, rates)
        )

    def _fast_odds(self, incoming: Odds) -> FastOdds:
        """On probabilities. Only the likeliest cause cannot be taken back out of the whole."""
        # The output counts as a cause of strength 0.
        strengths = fusion_barrier(jnp.pad(self.strengths, [(0, 1), (0, 0)]))
        ratio = fusion_barrier(exp_of_negative(-jnp.abs(incoming)))
        absent, present = jnp.where(incoming > 0, ratio, 1), jnp.where(incoming > 0, 1, ratio)
        fires, stays = present * strengths, absent + present * (1 - strengths)
        stays = larger(stays, jnp.finfo(stays.dtype).tiny)
        fires, stays = fusion_barrier(opaque((fires / (1 + ratio), stays / (1 + ratio))))
        whole = fusion_barrier(fold(_both, _one_cause, (0, 1), fires, stays))
        rest_stays = whole.rest_stays * (1 - self.leak[None])
        rest_fires = whole.rest_fires + whole.rest_stays * self.leak[None]

        share = jnp.where(whole.stays < stays, whole.stays / stays, 1)
        on, off = (whole.fires - share * fires) + share * rest_fires, share * rest_stays
        output_off, output_on = fusion_barrier((absent[-1:], present[-1:]))
        if_absent = output_on * on + output_off * off
        if_present = output_on * (on + off * strengths) + output_off * off * (1 - strengths)
        is_output = lax.broadcasted_iota(jnp.int32, (len(incoming), 1), 0) == len(incoming) - 1
        zero, one = jnp.where(is_output, off, if_absent), jnp.where(is_output, on, if_present)
        floor = jnp.finfo(zero.dtype).tiny ** 0.75
        is_lost = (smaller(zero, one) < floor) & ~is_forbidden(jnp.abs(incoming))
        odds = fusion_barrier(jnp.where(is_lost, -1, larger(one, floor) / larger(zero, floor)))
        return FastOdds(finite_log(odds), jnp.min(odds) < 0)

    def _padded(self, extra: int) -> Self:
        return self._with(strengths=jnp.pad(self.strengths, [(extra, 0), (0, 0)]))


class _Causes(NamedTuple):
    """The chances that the likeliest of some causes fires or stays quiet, and that the rest do."""

    fires: Array
    stays: Array
    rest_fires: Array
    rest_stays: Array


def _one_cause(fires: Array, stays: Array) -> _Causes:
    return _Causes(fires, stays, jnp.zeros_like(fires), jnp.ones_like(fires))


def _both(first: _Causes, second: _Causes) -> _Causes:
    leads = first.fires * second.stays > second.fires * first.stays
    fires, stays = (jnp.where(leads, x, y) for x, y in zip(first[:2], second[:2], strict=True))
    other_fires, other_stays = (
        jnp.where(leads, y, x) for x, y in zip(first[:2], second[:2], strict=True)
    )
    rest_fires = first.rest_fires + first.rest_stays * (
        second.rest_fires + second.rest_stays * other_fires
    )
    return _Causes(fires, stays, rest_fires, first.rest_stays * second.rest_stays * other_stays)


def _log_chance(rates: Array) -> Array:
    """ln(1 - exp(-rate))."""
    logs = jnp.log(-jnp.expm1(-jnp.where(rates > 0, rates, 1)))
    return jnp.where(rates > 0, logs, -forbidden(rates.dtype))


def _firing(scores: Scores, rates: Rates, how: Reduction) -> tuple[Firing, Firing]:
    """For each cause, the `Firing` of all the others; and that of all the causes."""

    def combine(first: Firing, second: Firing) -> Firing:
        return first[0] + second[0], add(first[1], first[0] + second[1], how)

    zero = jnp.zeros_like(scores[:1, 0])
    nothing = zero - forbidden(zero.dtype)
    absent = jnp.concatenate([nothing, scores[:-1, 0]])
    present = jnp.concatenate([zero, scores[:-1, 1]])
    causes = add(absent, present - rates, how), present + _log_chance(rates)
    return all_but_one(combine, (zero, nothing), causes)


@jax.custom_jvp
def _with_mean_energy(log_partitions: Array, beta: Array, scores: Scores, rates: Rates) -> Array:
    """Give ln Z, which was found at β = 1, its derivative in β."""
    return log_partitions


@functools.partial(_with_mean_energy.defjvp, symbolic_zeros=True)
def _with_mean_energy_jvp(primals: tuple, tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    value, (change, beta_change, *_) = _with_mean_energy(*primals), tangents
    change = jnp.zeros_like(value) if isinstance(change, SymbolicZero) else change
    if isinstance(beta_change, SymbolicZero):
        return value, change
    scores, rates = primals[2:]
    is_soft = (rates > 0) & ~is_forbidden(rates)
    energy = cond_on_any(
        is_soft, lambda: _mean_energy(scores, rates), lambda: jnp.zeros_like(value)
    )
    return value, change - energy * beta_change


def _mean_energy(scores: Scores, rates: Rates) -> Float[Array, " factor"]:
    r"""The mean of -ln P(y | x) under the belief.

    For y = 1 there is no closed form. With q = P(y = 0 | x), the series
    $-(1 - q) \ln(1 - q) = \sum_{k \ge 2} (q - q^k) / (k (k - 1))$ has only positive terms, and the
    mean of $q^k$ is again a noisy OR, with k times the rates.
    """
    off, on = (total[0] for total in _firing(scores, rates, "logsumexp")[1])
    soft = jnp.where(is_forbidden(rates), 0, rates)
    still_present = jax.nn.sigmoid(scores[:-1, 1] - rates[1:] - scores[:-1, 0])
    if_off = soft[0] + jnp.sum(soft[1:] * still_present, axis=0)

    @jax.checkpoint
    def term(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
        power, weight = node
        stronger = _firing(scores, jnp.where(soft > 0, power * soft, rates), "logsumexp")[1][1][0]
        return total + weight * jnp.expm1(jnp.where(is_forbidden(-on), 0, stronger - on)), None

    weakest = lax.stop_gradient(jnp.min(jnp.where(soft > 0, soft, 1)))
    if_on, _ = lax.scan(term, jnp.zeros_like(on), _series(weakest))
    is_on = jax.nn.sigmoid((scores[-1, 1] + on) - (scores[-1, 0] + off))
    return is_on * if_on + (1 - is_on) * if_off


def _series(weakest: Float[Array, ""]) -> tuple[Array, Array]:
    """Powers and weights that stand for all k ≥ 2, with the weights 1 / (k (k - 1))."""
    dtype, first = weakest.dtype, np.arange(2.0, SERIES_TERMS + 2)
    # The midpoint rule, with the first correction of Euler and Maclaurin, joins the two parts.
    shares = np.append(np.ones(SERIES_TERMS - 2), [23 / 24, 1 / 24])
    nodes, weights = (jnp.asarray(x, dtype) for x in np.polynomial.legendre.leggauss(TAIL_NODES))
    length = 14 - jnp.log(jnp.clip(weakest, 1e-25, 1))
    tail = (SERIES_TERMS + 0.5) * jnp.exp(length * (nodes + 1) / 2)
    powers = jnp.concatenate([jnp.asarray(first, dtype), tail])
    head = jnp.asarray(shares / (first * (first - 1)), dtype)
    return powers, jnp.concatenate([head, weights * length / 2 / (tail - 1)])
