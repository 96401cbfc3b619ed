"""The solver objects, the status, and counting numbers other than Möbius's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from jaxpot.inference.solvers import fallback
from jaxpot.regions import block_plans

pytestmark = pytest.mark.usefixtures("quick_compilation")

TRIANGLE = np.array([[0, 1], [1, 2], [0, 2]])


def frustrated_clique():
    edges = np.array(list(itertools.combinations(range(8), 2)))
    couplings = 0.5 * np.random.default_rng(0).standard_normal(28)
    scopes, states, energies = jp.ising(edges, couplings, 0.3)
    return jp.RegionGraph(scopes, states, jp.loops(3)), energies


@pytest.mark.parametrize("solver", [jp.Damped(), jp.Anderson(memory=3), jp.DoubleLoop()], ids=repr)
@pytest.mark.thorough
def test_each_solver_alone_reaches_the_published_equilibrium(float64, solver):
    scopes, states, energies = jp.ising(jp.lattice((3, 3)), 0.4, 0.1)
    graph = jp.RegionGraph(scopes, states, jp.plaquettes((3, 3)))
    found = jp.solve(graph, energies, tol=1e-13, solver=solver)
    assert_allclose([found.log_partition, found.marginals[4, 0]], [7.419299521528, 0.696548096918])
    assert found.status == jp.Status.CONVERGED


@pytest.mark.thorough
def test_an_eager_recovery_goes_on_from_where_the_plain_sweeps_stalled(float64, monkeypatch):
    graph, energies = frustrated_clique()
    stages, iterate = [], fallback.iterate

    def recorded(solver, problem, run, **options):
        after = iterate(solver, problem, run, **options)
        stages.append((type(solver), run.steps, after.steps))
        return after

    monkeypatch.setattr(fallback, "iterate", recorded)
    found = jp.solve(graph, energies)
    _, resumed, end = next(stage for stage in stages if stage[0] is jp.DoubleLoop)
    assert 0 < resumed < end <= found.steps
    assert (
        jp.solve(graph, energies, solver=jp.Damped(), throw=False).status == jp.Status.OUT_OF_STEPS
    )


def test_the_status_says_why_each_member_of_a_batch_failed():
    scopes, states, (edges, fields) = jp.ising(TRIANGLE, 0.5, 0.2)
    graph = jp.RegionGraph(scopes, states)
    tables = jnp.stack(
        [edges, edges, edges, edges.at[0].set(jnp.inf), edges.at[0, 0, 0].set(jnp.nan)]
    )
    max_steps, step_sizes = jnp.array([99, 2, 99, 99, 99]), jnp.array([0.5, 0.5, 3e38, 0.5, 0.5])

    def status(edges, max_steps, step_size):
        options = {"max_steps": max_steps, "step_size": step_size, "solver": jp.Damped()}
        return jp.solve(graph, [edges, fields], throw=False, **options).status

    assert jax.vmap(status)(tables, max_steps, step_sizes).tolist() == list(jp.Status)[:5]


def test_bad_solvers_are_refused():
    graph = jp.RegionGraph([TRIANGLE], 2)
    for solver in "anderson", jp.Anderson:
        with pytest.raises(ValueError, match=r"solver must be jp.Damped\(\)"):
            jp.solve(graph, [np.zeros((3, 2, 2))], solver=solver)
    with pytest.raises(ValueError, match="memory must be a whole number from 2"):
        jp.Anderson(memory=1)


def reweighted_spin(share):
    """The mean of the triangle's first spin, from the cavity equations."""
    couplings, fields, messages = np.array([[1], [-0.5], [0.8]]), [0.3, 0, -0.6], np.zeros((3, 2))
    for _ in range(200):
        local = fields + share * np.bincount(TRIANGLE.ravel(), messages.ravel())
        cavities = (local[TRIANGLE] - messages)[:, ::-1]
        messages = (messages + np.arctanh(np.tanh(couplings / share) * np.tanh(cavities))) / 2
    return np.tanh(local[0])


@pytest.mark.parametrize(
    ("copies", "solver"), [(1, jp.Damped()), (1, jp.DoubleLoop()), (8, jp.Damped())], ids=str
)
def test_the_sweep_reads_fractional_counting_numbers(float64, monkeypatch, copies, solver):
    """Tree-reweighted belief propagation on triangles, as flat tables and as dense log-odds."""
    monkeypatch.setattr(block_plans, "DENSE_WORK", 1)
    edges = np.concatenate([TRIANGLE + 3 * copy for copy in range(copies)])

    def energies(field):
        fields = jnp.tile(jnp.array([field, 0, -0.6]), copies)
        return jp.ising(edges, np.tile([1, -0.5, 0.8], copies), fields).energies

    graph = jp.RegionGraph(*jp.ising(edges, 0.0)[:2], counting=2 / 3)
    assert (graph.operators.odds is not None) == (copies > 1)

    @jax.jit
    def solve(field):
        found = jp.solve(graph, energies(field), solver=solver, tol=1e-12)
        return (
            found.log_partition / copies,
            found.marginals[0, 0],
            (found.entropy - found.energy) / copies,
        )

    values, slopes = jax.jvp(solve, (0.3,), (1.0,))
    assert_allclose(values[1], (1 + reweighted_spin(2 / 3)) / 2)
    assert_allclose([values[0], slopes[0]], [values[2], reweighted_spin(2 / 3)])
    ahead, behind = (np.array(jax.jvp(solve, (0.3 + step,), (1.0,))[0]) for step in (1e-4, -1e-4))
    assert_allclose(slopes, (ahead - behind) / 2e-4, rtol=1e-5)
