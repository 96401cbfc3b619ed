"""Sum-product and its derivatives, max-product and sampling, along a plan.

Vectors are laid out as `flat.py` says, with a last axis for a batch.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from jaxpot.elimination.junction.plan import Plan, Stage
from jaxpot.elimination.junction.tables import add, marginal
from jaxpot.elimination.junction.terms import Bundle, Sum, Term
from jaxpot.progress import bar

Vectors = Float[np.ndarray, "entry batch"]
Table = Float[np.ndarray, "summed rest batch"]

_BATCH_MEMORY = 2**25  # A batch is cut into pieces that stay in the cache.
# Beyond these, computing a table again costs less than the fresh memory to keep it.
_ALWAYS_KEPT, _KEPT_ENTRIES = 2**13, 2**22
LOWEST = np.finfo(np.float64).min
_LONG = 2**24  # Passes over fewer bytes need no progress bar.


def sum_product(
    plan: Plan, log_weights: Vectors, *directions: Vectors, progress: bool | None = False
) -> tuple[Float[np.ndarray, " batch"], Vectors]:
    """ln Z and the marginals, or their mixed derivative along all of the `directions`.

    Each argument has the same batch, or a batch of 1. Where Z = 0, the marginals are zeros.
    """
    operands = log_weights, *directions
    batch = max(operand.shape[1] for operand in operands)
    step = max(1, _BATCH_MEMORY // (plan.memory << len(directions) or 1))
    log_partition, marginals = np.empty(batch), np.empty((len(log_weights), batch))
    starts = range(0, batch, step)
    with _counting(plan, progress, passes=2 * len(starts)) as counted:
        for part in (slice(start, start + step) for start in starts):
            pieces = [operand[:, part] if operand.shape[1] > 1 else operand for operand in operands]
            buffers = _buffers(plan, *pieces)
            kept, room = [], _KEPT_ENTRIES
            for stage in counted(plan.stages):
                kept.append(_send_up(stage, buffers))
                if (size := kept[-1][0].size) > _ALWAYS_KEPT and (room := room - size) < 0:
                    kept[-1].clear()
            log_partition[part] = buffers[-1][-1]
            # On the way down, each table of a buffer is replaced by its marginal.
            for subset, buffer in enumerate(buffers):
                buffer[-1] = subset == 0
            for stage in counted(reversed(plan.stages)):
                _send_down(stage, buffers, kept.pop() or _condition(stage, buffers)[0])
            marginals[:, part] = buffers[-1][: len(log_weights)]
    return log_partition, marginals


def total_weight(plan: Plan, log_weights: Vectors) -> Float[np.ndarray, " batch"]:
    """ln Z alone, by the pass up."""
    buffers = _buffers(plan, log_weights)
    for stage in plan.stages:
        _send_up(stage, buffers)
    return buffers[0][-1]


def entropy(
    log_partition: np.ndarray, marginals: np.ndarray, log_weights: np.ndarray
) -> np.ndarray:
    mean = (marginals * np.where(marginals > 0, log_weights, 0)).sum(axis=0)
    return np.maximum(log_partition - mean, 0)


def max_product(
    plan: Plan, log_weights: Float[np.ndarray, " entry"], *, progress: bool | None = False
) -> tuple[float, Int[np.ndarray, " variable"]]:
    """The largest log-weight of a joint state, and one state that has it."""
    (buffer,) = _buffers(plan, log_weights[:, None])
    best = []
    with _counting(plan, progress) as counted:
        for stage in counted(plan.stages):
            table = assemble(stage, buffer)
            buffer[stage.messages] += table.max(axis=0)
            best.append(table.argmax(axis=0)[:, 0])
    return float(buffer[-1, 0]), _trace_back(plan, 1, lambda rest: best.pop()[rest])[0]


def draw(
    plan: Plan,
    log_weights: Float[np.ndarray, " entry"],
    count: int,
    random: np.random.Generator,
    *,
    progress: bool | None = False,
) -> tuple[float, Int[np.ndarray, "count variable"]]:
    """ln Z, and independent samples."""
    buffers = _buffers(plan, log_weights[:, None])
    with _counting(plan, progress) as counted:
        conditionals = [_send_up(stage, buffers)[0][:, :, 0] for stage in counted(plan.stages)]

    def invert_cdf(rest: np.ndarray) -> np.ndarray:
        cdf = conditionals.pop()
        states, width = np.cumsum(cdf, axis=0, out=cdf).shape
        level = random.random(rest.shape) * cdf[-1].take(rest)
        state = np.zeros_like(rest)
        for bit in reversed(range((states - 1).bit_length())):
            below = np.minimum(state + ((1 << bit) - 1), states - 1)
            state += (cdf.take(below * width + rest) <= level) << bit
        return np.minimum(state, states - 1)

    return float(buffers[0][-1, 0]), _trace_back(plan, count, invert_cdf)


@contextlib.contextmanager
def _counting(
    plan: Plan, progress: bool | None, passes: int = 1
) -> Iterator[Callable[[Iterable], Iterator[Stage]]]:
    """A wrapper for each pass over the stages, which counts their entries on a progress bar."""
    if plan.memory * passes < _LONG:
        yield iter
        return
    total = passes * sum(math.prod(stage.shape) for stage in plan.stages)
    with bar(total, " entries", progress) as shown:

        def counted(stages: Iterable[Stage]) -> Iterator[Stage]:
            for stage in stages:
                yield stage
                shown.update(math.prod(stage.shape))

        yield counted


def _buffers(plan: Plan, log_weights: Vectors, *directions: Vectors) -> list[Vectors]:
    """One buffer per subset of the directions, by its bit mask, for the derivative along them."""
    buffers = []
    for subset in range(1 << len(directions)):
        chosen = [direction for bit, direction in enumerate(directions) if subset >> bit & 1]
        batch = max(operand.shape[1] for operand in (log_weights, *chosen))
        buffers.append(np.zeros((plan.buffer_size, batch)))
        if len(chosen) < 2:
            buffers[-1][: len(log_weights)] = chosen[0] if chosen else log_weights
    return buffers


def assemble(stage: Stage, buffer: Vectors) -> Table:
    """The sum of a stage's terms, in a new array."""
    table = _value(stage.terms, buffer).reshape(stage.summed_states, -1, buffer.shape[1])
    return table.copy() if np.may_share_memory(table, buffer) else table


def _value(term: Term | Bundle | Sum, buffer: Vectors) -> np.ndarray:
    """A new array, except for a slice of the buffer."""
    if isinstance(term, Bundle):
        return np.add.reduce(buffer.take(term.where, axis=0)).reshape(*term.shape, -1)
    if isinstance(term, Term):
        if isinstance(term.where, slice):
            return buffer[term.where].reshape(*term.shape, -1)
        tables = buffer.take(term.where, axis=0)
        return tables[0] if len(tables) == 1 else np.add.reduce(tables)
    if not term.parts:
        return np.zeros((*term.shape, buffer.shape[1]))
    total = _value(term.parts[0], buffer)
    for part in term.parts[1:]:
        total = add(total, _value(part, buffer), overwrite=total.base is not buffer)
    return total


def distribute(term: Term | Bundle | Sum, joint: np.ndarray, buffer: Vectors) -> None:
    """Replace each table that a term reads by its marginal."""
    joint = marginal(joint, (*term.shape, buffer.shape[1]))
    if isinstance(term, Sum):
        for part in term.parts:
            distribute(part, joint, buffer)
    elif isinstance(term, Bundle):
        buffer[term.where] = term.summing @ joint.reshape(-1, buffer.shape[1])
    else:
        is_slice = isinstance(term.where, slice)
        buffer[term.where] = joint.reshape(-1, buffer.shape[1]) if is_slice else joint


@np.errstate(over="ignore")
def normalise(table: Table) -> tuple[Vectors, Vectors]:
    """Turn log-weights into distributions over the first axis, in place.

    Their log-normaliser is returned as (peak, total), for peak + ln total.
    """
    peak = _over_rows(np.maximum, table)
    table -= np.maximum(peak, LOWEST, out=peak)
    total = _over_rows(np.add, np.exp(table, out=table))
    table /= np.maximum(total, 1)  # The peak counts 1, unless all is forbidden.
    return peak, total


def _over_rows(operation: np.ufunc, table: Table) -> Vectors:
    """Most stages sum one binary variable, for which `reduce` takes twice as long."""
    return operation(table[0], table[1]) if len(table) == 2 else operation.reduce(table)


@np.errstate(over="ignore", divide="ignore")
def _send_up(stage: Stage, buffers: Sequence[Vectors]) -> list[Table]:
    """Add a stage's messages to the buffers, and give its conditional distributions."""
    conditionals, (peak, total), changes = _condition(stage, buffers)
    peak += np.log(total, out=total)
    for buffer, message in zip(buffers, [peak, *changes], strict=True):
        buffer[stage.messages] += message
    return conditionals


@np.errstate(over="ignore")
def _condition(
    stage: Stage, buffers: Sequence[Vectors]
) -> tuple[list[Table], tuple[Vectors, Vectors], list[Vectors]]:
    """Split a stage's table z into its message m and its conditional distributions exp(z - m).

    Returns the conditionals with their derivatives, m as (peak, total) for peak + ln total, and
    the derivatives of m.
    """
    table = assemble(stage, buffers[0])
    peak, total = normalise(table)
    # With c = exp(z - m), m' = Σ c z' and c' = c (z' - m'). Leibniz's rule gives the rest.
    conditionals, changes, centred = [table], [], {}
    for subset in range(1, len(buffers)):
        change = assemble(stage, buffers[subset])
        splits = [(part, subset - part) for part in _subsets(subset & (subset - 1))]
        derivative = sum((conditionals[a] * centred[b] for a, b in splits), table * change)
        changes.append(np.add.reduce(derivative))
        derivative -= table * changes[-1]
        conditionals.append(derivative)
        if subset < len(buffers) - 1:
            centred[subset] = change - changes[-1]
    return conditionals, (peak, total), changes


def _send_down(stage: Stage, buffers: Sequence[Vectors], conditionals: list[Table]) -> None:
    """From the marginals of a stage's messages, write those of its terms."""
    for subset, buffer in reversed(list(enumerate(buffers))):
        joint = conditionals[subset]
        joint *= buffers[0][stage.messages]
        for part in _subsets(subset):
            joint += conditionals[subset - part] * buffers[part][stage.messages]
        distribute(stage.terms, joint.reshape(*stage.shape, -1), buffer)


def _subsets(mask: int) -> list[int]:
    """Those that are not empty."""
    return [part for part in range(1, mask + 1) if part & mask == part]


def _trace_back(
    plan: Plan, count: int, choose: Callable[[np.ndarray], np.ndarray]
) -> Int[np.ndarray, "count variable"]:
    """Joint states, from the last stage to the first.

    `choose` gives the flat state of a stage's summed variables, for entries of its messages.
    """
    states = np.zeros((plan.variables, count), np.int32)
    for stage in reversed(plan.stages):
        chosen = choose(message_entries(stage, states))
        for axis in reversed(range(stage.summed)):
            chosen, states[stage.variables[axis]] = np.divmod(chosen, stage.shape[axis])
    return states.T


def message_entries(
    stage: Stage, states: Int[np.ndarray, "variable count"]
) -> Int[np.ndarray, "cliques count"]:
    """The entry of a stage's messages that each joint state selects, in each clique."""
    cliques = stage.shape[-1]
    entries = np.zeros((cliques, states.shape[1]), np.int32)
    for axis in range(stage.summed, len(stage.variables)):
        entries *= stage.shape[axis]
        entries += states[stage.variables[axis]]
    return entries * np.intp(cliques) + np.arange(cliques)[:, None]
