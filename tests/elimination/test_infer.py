import dataclasses
import json
import pickle

import jax
import numpy as np
import pytest

import jaxpot as jp
from jaxpot.elimination.junction import passes, plan, tables
from jaxpot.elimination.ladder import diffusion, simplified
from tests.inference.awkward import assert_solves, law, random_model, spin_glass
from tests.inference.by_hand import grouped

pytestmark = pytest.mark.usefixtures("quick_compilation")

IMPOSSIBLE = "no state has positive weight"


@pytest.mark.parametrize(("scale", "zeros"), [(1, 0), (1, 0.15), (1, 0.4), (700, 0.1)])
def test_random_models_equal_enumeration(scale, zeros):
    for seed in range(60):
        model = random_model(seed, scale=scale, zeros=zeros)
        if law(model)[0] > -np.inf:
            assert_solves(jp.infer(model), model)
            continue
        with pytest.raises(ValueError, match=IMPOSSIBLE):
            jp.infer(model)
        failed = jp.infer(model, throw=False)
        assert failed.log_partition == -np.inf and not (failed.converged or failed.marginals.any())


def test_the_paths_for_large_tables_on_small_ones(monkeypatch):
    monkeypatch.setattr(plan, "_LARGE", 4)
    monkeypatch.setattr(passes, "_ALWAYS_KEPT", 4)
    monkeypatch.setattr(passes, "_KEPT_ENTRIES", 10)
    monkeypatch.setattr(tables, "_SMALL", 4)
    monkeypatch.setattr(tables, "_INNER_LOOP", 4)
    monkeypatch.setattr(tables, "_tail_start", tables._tail_start.__wrapped__)
    monkeypatch.setattr(simplified, "plan_for", plan.plan_for.__wrapped__)
    for seed in range(100):
        model = random_model(seed, variables=9, zeros=0.03)
        if law(model)[0] > -np.inf:
            assert_solves(jp.infer(model), model)


@pytest.mark.parametrize(
    "model",
    [
        spin_glass((4, 4), periodic=True),
        jp.Model([[list(range(14))]], 2, [np.sin(np.arange(2**14)).reshape(1, *[2] * 14)]),
        jp.Model([], [3, 1, 2], []),
        jp.Model([[[0, 1]] * 10], 2, [np.full((10, 2, 2), 500.0)]),
        jp.Model([[[0, 1]] * 10], 2, [np.full((10, 2, 2), -500.0)]),
        jp.Model([[[0, 1]] * 3], 2, [-np.log([[[1e-300, 0.5e-300], [2e-300, 1e-300]]] * 3)]),
        spin_glass((2, 2), evidence=dict.fromkeys(range(4), 1)),
    ],
    ids=["torus", "one clique", "no factor", "-5000", "+5000", "tiny weights", "all observed"],
)
@pytest.mark.filterwarnings("error")
def test_extreme_models(model):
    solution = jp.infer(model)
    assert_solves(solution, model)
    assert solution.exact and solution.marginals.dtype == np.float64


def test_a_model_without_variables_has_z_one():
    assert jp.infer(jp.Model([], 2, [])).log_partition == 0


def test_z_zero_that_arc_consistency_misses():
    with pytest.raises(ValueError, match=IMPOSSIBLE):
        jp.infer(jp.Model(*jp.potts(jp.lattice(3, periodic=True), -np.inf, states=2)))


def test_z_zero_that_the_regions_prove():
    model = jp.Model(*jp.potts(jp.lattice(3, periodic=True), -np.inf, states=2))
    with pytest.raises(ValueError, match=IMPOSSIBLE):
        jp.infer(model, jp.loops(3))


def test_evidence_runs_down_a_deterministic_chain():
    copies = np.broadcast_to(np.where(np.eye(2), 0.5, np.inf), (9999, 2, 2))
    solution = jp.infer(jp.Model([jp.lattice(10_000)], 2, [copies], {0: 1}))
    assert (solution.marginals == [0, 1]).all() and solution.log_partition == -4999.5


def test_factors_that_ignore_variables_do_not_widen_the_tree():
    random = np.random.default_rng(0)
    factors = [([a, a + 1], random.normal(size=(2, 2))) for a in range(11)]
    for _ in range(12):
        table = random.normal(size=random.permutation([1, 1, random.integers(1, 3)]))
        factors.append((random.permutation(12)[:3], np.broadcast_to(table, (2, 2, 2))))
    scopes, energies = grouped(factors)
    model = jp.Model(scopes, 2, energies, {3: 0})
    with pytest.raises(jp.TooWideError):
        jp.exact(jp.RegionGraph(scopes, 2), energies, evidence={3: 0}, memory=1000)
    solution = jp.infer(model, memory=1000)
    assert solution.exact
    for copy in solution, jax.tree.map(np.copy, solution), pickle.loads(pickle.dumps(solution)):
        assert_solves(copy, model)


def test_given_clusters_run_the_diffusion_in_float64():
    with jax.enable_x64(True):
        model = jp.Model(*jp.ising(jp.lattice((3, 3)), 0.4, 0.1))
    solution = jp.infer(model, "bethe")
    assert not solution.exact and not jax.config.jax_enable_x64
    assert solution.log_partition == pytest.approx(7.348761885699, abs=1e-10)
    with pytest.raises(jp.ConvergenceError):
        jp.infer(model, "bethe", max_steps=3)


def test_a_budget_that_fails_gives_way_with_a_warning(monkeypatch):
    tried = []

    def only_bethe_converges(graph, energies, **settings):
        tried.append(max(map(len, graph.regions)))
        if tried[-1] == 2:
            return jp.solve(graph, energies, **settings)
        return dataclasses.replace(jp.exact(graph, energies), status=jp.Status.OUT_OF_STEPS)

    monkeypatch.setattr(diffusion, "solve", only_bethe_converges)
    with pytest.warns(UserWarning, match="comes from belief propagation"):
        solution = jp.infer(spin_glass((5, 5), scale=0.3), jp.budget(16))
    assert tried == [4, 4, 2] and solution.converged and not solution.exact
    assert solution.method == (
        "belief propagation, after no convergence on clusters of at most 16 entries"
    )


@pytest.mark.thorough
def test_few_steps_all_go_to_the_budget_that_was_asked_for():
    model = spin_glass((2, 3), scale=0.3)
    solution = jp.infer(model, jp.budget(16))
    again = jp.infer(model, jp.budget(16), max_steps=int(solution.steps) + 1)
    assert again.method == "clusters of at most 16 entries"
    assert_solves(again, model, tolerance=1e-6)


def test_marginals_too_large_to_pad_are_refused():
    with pytest.raises(ValueError, match="exceed the limit"):
        jp.infer(jp.Model([], [2**24] * 100, []))


@pytest.mark.filterwarnings("ignore:.*ignored the tokens")
def test_real_models_equal_their_reference(real_models):
    slow = ["2bitcomp_5.cnf", "CSP_11", "DBN_14", "Grids_15", "ObjectDetection_53"]
    for name, record in json.loads((real_models / "reference.json").read_text()).items():
        if name.removesuffix(".uai") in slow:
            continue
        evidence = real_models / f"{name}.evid"
        evidence, order = evidence if evidence.exists() else None, {"dog.uai": "uai"}.get(name)
        model = jp.read_model(real_models / name, evidence, table_order=order)
        solution = jp.infer(model, throw=False)
        if record["log_partition"] is None:
            assert solution.log_partition == -np.inf
            continue
        tolerance = 2e-4 if record["source"] == "published" else 1e-8
        assert solution.exact, name
        assert solution.log_partition == pytest.approx(record["log_partition"], abs=tolerance), name
        rows = solution.marginals[np.arange(model.states.max()) < model.states[:, None]]
        np.testing.assert_allclose(rows, np.concatenate(record["marginals"]), 0, 1e-6, err_msg=name)


@pytest.mark.thorough
def test_infer_finds_the_ordered_phase_just_below_a_first_order_transition():
    weight, message = np.exp(1 / 0.71), np.eye(10)[0]
    for _ in range(500):  # On the Bethe lattice of degree 4.
        cavity = message**3 / np.sum(message**3)
        message = 1 + (weight - 1) * cavity
    per_site = np.log(np.sum(message**4)) - 2 * np.log(message @ cavity)
    assert per_site > np.log(10) + 2 * np.log((9 + weight) / 10) + 0.01
    model = jp.Model(*jp.potts(jp.lattice((8, 8), True), 1 / 0.71, states=10))
    found = jp.infer(model, "bethe")
    np.testing.assert_allclose(found.log_partition / 64, per_site, rtol=1e-6)
