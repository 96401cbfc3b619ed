"""Scores sharded by rows or along each row: the same results, and no needless communication."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxpot as jp
from tests.devices.tools import assert_same, automatic, collectives, put, simulated_only
from tests.simplex.oracle import SemiBandit

ROWS, LENGTH = 8, 2048
RNG = np.random.default_rng(0)
# From flat to peaked, so that the devices take different numbers of steps.
Y = np.float32(RNG.normal(size=(ROWS, LENGTH)) * np.geomspace(0.01, 10, ROWS)[:, None])
WEIGHTS = np.float32(RNG.uniform(0.5, 2, Y.shape))
LABELS = np.int32([0, 700, 1100, 2047, -1, 512, 511, 1536])
ALPHA = np.linspace(1.2, 1.8, ROWS, dtype=np.float32)[:, None]


def sparsemax(alpha, weights):
    return jp.Tsallis(2.0), {}


def learned(alpha, weights):
    return jp.Tsallis(alpha), {}


def with_options(alpha, weights):
    options = {"where": weights > 0.6, "prior": weights, "floor": 1e-5, "cap": 0.3, "total": alpha}
    return jp.Tsallis(1.5), options


def results(case, y, weights, labels, alpha, **names):
    """P and the loss, with the gradients of a mixture of them."""

    def mixture(y, weights, alpha):
        potential, options = case(alpha, weights)
        p = potential.probabilities(y, **options, **names)
        loss = potential.loss(y, labels, **options, **names)
        return p, jnp.where(loss < jnp.inf, loss, 0)

    values, pullback = jax.vjp(mixture, y, weights, alpha)
    return values, pullback((weights, alpha[:, 0]))


@functools.cache
def on_one_device(case):
    return jax.jit(functools.partial(results, case))(Y, WEIGHTS, LABELS, ALPHA)


def communication(case, mesh, rows, length, manual=False):
    """Compare the results with one device's, and list the program's collectives."""
    program = functools.partial(results, case)
    if manual:
        entries, column = PartitionSpec(rows, length), PartitionSpec(rows)
        program = jax.shard_map(
            functools.partial(program, axis_name=length),
            mesh=mesh,
            in_specs=(entries, entries, column, column),
            out_specs=((entries, column), (entries, entries, column)),
        )
    arguments = *put((Y, WEIGHTS), mesh, rows, length), *put((LABELS, ALPHA), mesh, rows)
    compiled = jax.jit(program).lower(*arguments).compile()
    assert_same(compiled(*arguments), on_one_device(case), rtol=1e-4, atol=1e-5)
    return collectives(compiled)


def assert_only_scalars(found, rows=ROWS):
    assert {c.kind for c in found} == {"all-reduce"}, found
    assert 0 < max(c.entries for c in found if c.in_loop) <= 3 * rows, found
    assert max(c.entries for c in found) <= 32 * rows, max(found)


def grid(mesh, kind):
    return jax.sharding.Mesh(mesh.devices.reshape(2, 2), ("outer", "inner"), (kind, kind))


@pytest.mark.thorough
def check_rows_and_their_length_at_once(mesh):
    """Each row spans both processes, and each half of the rows takes its own number of steps."""
    assert_only_scalars(communication(learned, grid(mesh, AxisType.Auto), "inner", "outer"), 4)


@simulated_only
def check_rows_are_solved_apart(mesh):
    assert not communication(sparsemax, mesh, "devices", None)
    assert not communication(sparsemax, automatic(mesh), "devices", None)
    assert not communication(with_options, mesh, "devices", None, manual=True)


@simulated_only
def check_every_option_on_a_split_row(mesh):
    assert_only_scalars(communication(with_options, mesh, None, "devices"))


@simulated_only
def check_a_huge_row_gathers_its_candidates_in_place(mesh):
    program, y = (
        jax.jit(jp.Tsallis(2.0).probabilities),
        np.random.default_rng(1).normal(size=(2, 2**16)),
    )
    y = np.float32(y * [[0.01], [1]])
    compiled = program.lower(put(y, mesh, None, "devices")).compile()
    assert_only_scalars(collectives(compiled), 2)
    assert_same(compiled(put(y, mesh, None, "devices")), program(y))


@simulated_only
def check_inside_shard_map(mesh):
    assert not communication(sparsemax, mesh, "devices", None, manual=True)
    assert_only_scalars(communication(with_options, mesh, None, "devices", manual=True))
    with pytest.raises(ValueError, match="axis_name"):
        jp.Tsallis(2).sample(jax.random.key(0), Y, axis_name="devices")


@simulated_only
def check_inside_a_partly_manual_shard_map(mesh):
    def program(y, labels):
        potential, x = jp.Tsallis(1.5), y.reshape(len(y), 8, 2, -1)
        optimizer, p = jp.mirror_descent(potential, 0.1), jax.nn.softmax(y)
        attended = jp.nn.attention(x, x, x, potential=potential).reshape(y.shape)
        gradient = jax.grad(lambda y: potential.loss(y, labels).sum())(y)
        return attended + optimizer.update(gradient, optimizer.init(p), p)[0]

    y, labels, rows = Y[:, :32], LABELS % 32, PartitionSpec("outer")
    mesh = grid(mesh, AxisType.Auto)
    mapped = jax.shard_map(program, mesh=mesh, in_specs=rows, out_specs=rows, axis_names={"outer"})
    sharded = jax.jit(mapped)(put(y, mesh, "outer", "inner"), put(labels, mesh, "outer"))
    assert_same(sharded, jax.jit(program)(y, labels), atol=1e-5)


@simulated_only
def check_bad_input_spoils_only_its_own_rows(mesh):
    def loss(y, labels, total):
        return jp.Exponential().loss(y, labels, total=total)

    batched, mapped = jax.jit(loss), jax.jit(jax.vmap(loss, (0, 0, None)))
    for devices, program in (mesh, batched), (mesh, mapped), (automatic(mesh), batched):
        y, good, bad = put((Y[:, :8], LABELS % 8, LABELS % 8 + 1), devices, "devices")
        np.testing.assert_array_equal(np.isnan(program(y, bad, 1.0)), LABELS % 8 == 7)
        assert np.isnan(program(y, good, -1.0)).all()
    with pytest.raises(ValueError, match="past the last"):
        loss(y, bad, 1.0)


@simulated_only
def check_under_vmap(mesh):
    program = jax.jit(jax.vmap(jp.Tsallis(2.0).probabilities))
    for devices in mesh, automatic(mesh):
        y = put(Y, devices, "devices")
        compiled = program.lower(y).compile()
        assert not collectives(compiled), collectives(compiled)
        assert_same(compiled(y), on_one_device(sparsemax)[0][0])


@simulated_only
def check_a_potential_with_loops_of_its_own(mesh):
    program, y = jax.jit(SemiBandit(0.7).probabilities), Y[:, :8]
    compiled = program.lower(put(y, automatic(mesh), "devices")).compile()
    assert not collectives(compiled)
    assert_same(compiled(put(y, automatic(mesh), "devices")), program(y))


@simulated_only
def check_shardings_that_only_the_compiler_makes(mesh):
    """Blocks of unequal size, and two axes that each take a part of one axis of the mesh."""
    mesh, solve = automatic(mesh), jp.Tsallis(2.0).probabilities

    def program(y):
        along = NamedSharding(mesh, PartitionSpec(None, "devices"))
        uneven = jax.lax.with_sharding_constraint(y[:, :11], along)
        return solve(uneven), solve(y.reshape(2, 4, -1))

    uneven, folded = jax.jit(program)(put(Y, mesh, "devices"))
    assert_same(uneven, solve(Y[:, :11]))
    assert_same(folded.reshape(Y.shape), on_one_device(sparsemax)[0][0])


@simulated_only
def check_a_linear_loss_by_rows_or_by_classes(mesh):
    def mean_loss(x, w, labels):
        return jp.nn.linear_loss(jp.Exponential(), x, w, labels, label_smoothing=0.1).mean()

    # Enough rows for several blocks.
    x, w = Y[4].reshape(1024, 2), np.float32(Y[2:6].reshape(4096, 2))
    labels, program = np.int32(np.arange(1024) * 3 - 1), jax.jit(jax.grad(mean_loss, (0, 1)))
    expected = program(x, w, labels)
    for devices, rows, classes in (mesh, "devices", None), (automatic(mesh), None, "devices"):
        arguments = put(x, devices, rows), put(w, devices, classes), put(labels, devices, rows)
        compiled = program.lower(*arguments).compile()
        assert all(c.entries <= w.size + 2 for c in collectives(compiled)), collectives(compiled)
        assert_same(compiled(*arguments), expected, rtol=1e-4, atol=1e-6)


@simulated_only
def check_samples_do_not_depend_on_the_sharding(mesh):
    program, y = jax.jit(lambda y: jp.Exponential().sample(jax.random.key(0), y, (3, 8))), Y[:, :8]
    for split in ("devices",), (None, "devices"):
        np.testing.assert_array_equal(program(put(y, mesh, *split)), program(y))


@simulated_only
def check_attention_by_batch_and_head(mesh):
    def energy(potential, x):
        shared = x.reshape(2, 8, 2, 2, 8).sum(3)  # Two heads to a group.
        return jnp.sum(jp.nn.attention(x, shared, shared, potential=potential, is_causal=True) ** 2)

    gradient, mesh = jax.jit(jax.grad(energy, (0, 1))), grid(mesh, AxisType.Explicit)
    potential, x = jp.Tsallis(ALPHA[:4, None]), Y[5, :512].reshape(2, 8, 4, 8)
    arguments = put(potential, mesh, "inner"), put(x, mesh, "outer", None, "inner")
    compiled = gradient.lower(*arguments).compile()
    # Only the gradient in alpha is summed over the batch.
    assert all(c.entries <= 4 and not c.in_loop for c in collectives(compiled))
    assert_same(compiled(*arguments), gradient(potential, x), rtol=1e-4, atol=1e-5)


@simulated_only
def check_attention_in_blocks(mesh):
    def energy(x):
        return jnp.sum(jp.nn.attention(x, x, x, local_window_size=20) ** 2)

    # The blocks do not divide this length.
    x = np.random.default_rng(0).normal(size=(2, 701, 4, 2)).astype(np.float32)
    split = put(x, grid(mesh, AxisType.Explicit), "outer", None, "inner")
    gradient = jax.jit(jax.grad(energy))
    compiled = gradient.lower(split).compile()
    assert not any(c.in_loop for c in collectives(compiled))
    assert_same(compiled(split), gradient(x), rtol=1e-4, atol=1e-4)
