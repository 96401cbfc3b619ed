"""`infer` and `sample` on models that are made too wide by a tiny limit on memory."""

import itertools
import warnings

import jax
import numpy as np
import pytest

import jaxpot as jp
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.ladder import climb, diffusion
from jaxpot.elimination.ladder.phases import with_relabelled_phases
from jaxpot.elimination.ladder.simplified import Simplified
from jaxpot.elimination.simplify import simplify
from jaxpot.regions.structure import Structure
from tests.inference.awkward import assert_solves, graph_of, law, random_model, spin_glass
from tests.inference.by_hand import grouped, padded_marginals

pytestmark = pytest.mark.usefixtures("quick_compilation")

TORUS = spin_glass((4, 4), periodic=True)


@pytest.fixture
def no_diffusion(monkeypatch):
    monkeypatch.setattr(diffusion.Diffusion, "within", lambda *_: None)


@pytest.fixture
def rough(monkeypatch, no_diffusion):
    monkeypatch.setattr(climb, "_ENOUGH", (0.02, 0.01))
    monkeypatch.setattr(climb, "_MOST_PARTICLES", 512)


def pigeons(count, holes):
    pairs = list(itertools.combinations(range(count), 2))
    return jp.Model(*jp.potts(np.array(pairs), -np.inf, states=holes))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("scale", "zeros"), [(1, 0), (2, 0.2), (700, 0.1)])
def test_every_answer_has_true_bounds(rough, scale, zeros):
    for seed in range(24):
        model, answers = random_model(seed, variables=8, scale=scale, zeros=zeros), []
        truth, memory = law(model)[0], [1, 600][seed % 2]
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            last = jp.infer(model, memory=memory, throw=False, on_answer=answers.append)
        if truth == -np.inf:
            assert last.bounds == (-np.inf, -np.inf) and last.status == jp.Status.IMPOSSIBLE
            continue
        assert answers[-1] is last
        for answer in answers:
            lower, upper = answer.bounds
            slack = 1e-11 * scale * answer.exact
            assert lower - slack <= truth <= upper + slack
            assert lower <= answer.log_partition <= upper
            np.testing.assert_allclose(answer.marginals.sum(axis=1), 1)
        if last.exact or (scale < 700 and last.converged):
            assert_solves(last, model, tolerance=1e-9 if last.exact else 0.1)


def test_cutset_conditioning_is_exact():
    solution = jp.infer(TORUS, memory=3000)
    assert solution.exact and "for each state" in solution.method
    assert solution.bounds == (solution.log_partition,) * 2
    assert_solves(solution, TORUS)


def test_sampling_is_within_its_error_and_repeats(no_diffusion, monkeypatch):
    monkeypatch.setattr(climb, "_MOST_SAMPLES", 2**17)
    truth, joint = law(TORUS)
    solution, again = (jp.infer(TORUS, memory=1) for _ in range(2))
    assert not solution.exact and solution.converged and 0 < solution.standard_error < 0.02
    assert abs(solution.log_partition - truth) < 5 * solution.standard_error
    np.testing.assert_allclose(solution.marginals, padded_marginals(joint), atol=1e-2)
    assert again.log_partition == solution.log_partition


def test_a_rare_state_is_not_called_impossible(rough):
    fields = TORUS.energies[1] + [0, 40] * (np.arange(16) == 3)[:, None]
    model = jp.Model(TORUS.scopes, 2, [TORUS.energies[0], fields])
    assert -60 < jp.infer(model, memory=1).log_marginals[3, 1] < -20


@pytest.mark.parametrize("beta", [1.0, 1.2, 30.0], ids=["right", "wrong", "out of bounds"])
def test_samples_judge_the_diffusion(monkeypatch, beta):
    def solve(graph, energies, **_):
        return jp.exact(graph, energies, beta)

    monkeypatch.setattr(climb, "_MOST_SAMPLES", 2**14)
    monkeypatch.setattr(diffusion, "solve", solve)
    model = spin_glass((4, 4), scale=0.5)
    solution = jp.infer(model, memory=1)
    assert ("clusters" in solution.method) == (beta == 1)
    assert_solves(solution, model, tolerance=1e-9 if beta == 1 else 0.03)


@pytest.mark.parametrize("field", [0.0, 0.02])
def test_a_diffusion_that_breaks_a_symmetry_is_mixed_with_its_images(field):
    edges, fields = jp.lattice((3, 3), periodic=True), field * np.tile([0, 1, 2], (9, 1))
    energies = [np.broadcast_to(-4 * np.eye(3), (18, 3, 3)), fields]
    model = jp.Model([edges, np.arange(9)[:, None]], 3, energies)
    reduced = simplify(Structure(model.scopes, 3), energies, model.evidence)
    problem, (truth, joint) = Simplified(model, reduced), law(model)
    ordered = problem.independent(np.tile([1e-9, 1, 1e-9], 9))
    one_phase = problem.solution(ordered @ problem.log_weights, ordered)
    mixed = problem.restored(with_relabelled_phases(problem, one_phase))
    assert mixed.log_partition == pytest.approx(truth, abs=1e-4)
    np.testing.assert_allclose(mixed.marginals, padded_marginals(joint), atol=1e-4)
    uniform = problem.solution(0.0, problem.independent(np.full(27, 1 / 3)))
    assert with_relabelled_phases(problem, uniform) is uniform


@pytest.mark.parametrize("penalty", [30.0, 1e6])
def test_runs_that_all_miss_a_mode_are_not_believed(rough, monkeypatch, penalty):
    monkeypatch.setattr(climb, "_MOST_SAMPLES", 2**13)
    edges, fields = (
        np.transpose(np.triu_indices(10, 1)),
        np.random.default_rng(1).normal(size=(10, 3)),
    )
    energies = [np.broadcast_to(penalty * np.eye(3), (45, 3, 3)), fields]
    with pytest.warns(UserWarning, match="are guesses"):
        found = jp.infer(jp.Model([edges, np.arange(10)[:, None]], 3, energies), memory=1)
    assert not found.converged and found.standard_error is None


@pytest.mark.parametrize("memory", [1, 3000])
def test_a_huge_constant_changes_no_marginal(rough, memory):
    model = jp.Model([*TORUS.scopes, [[0]]], 2, [*TORUS.energies, [[1e20, 1e20]]])
    found = jp.infer(model, memory=memory)
    assert found.bounds[0] <= found.log_partition == -1e20 <= found.bounds[1]
    np.testing.assert_allclose(found.marginals, padded_marginals(law(TORUS)[1]), atol=0.04)


def test_with_no_time_there_are_bounds_and_a_warning():
    with pytest.warns(UserWarning, match="are guesses"):
        solution = jp.infer(TORUS, seconds=0, memory=1)
    assert solution.status == jp.Status.BOUNDS_ONLY and solution.standard_error is None
    assert solution.bounds[0] < law(TORUS)[0] < solution.bounds[1]


def test_z_may_be_zero_until_a_search_proves_it(rough):
    with pytest.warns(UserWarning, match="Z may be 0"):
        lower, upper = jp.infer(pigeons(10, 9), seconds=0, memory=1).bounds
    assert lower == -np.inf < upper
    with pytest.raises(ValueError, match="no state has positive weight"):
        jp.infer(pigeons(5, 4), memory=1)


def test_a_diffusion_that_fails_still_has_bounds():
    model = jp.Model(*jp.ising(jp.lattice((3, 3)), 0.4, 0.1))
    found = jp.infer(model, "bethe", max_steps=3, throw=False)
    assert not found.converged and found.bounds == pytest.approx((law(model)[0],) * 2)
    with pytest.raises(jp.ConvergenceError, match="ln Z is between 7.419"):
        jp.infer(model, "bethe", max_steps=3)
    bethe = jp.infer(model, "bethe")
    assert bethe.bounds == pytest.approx((float(bethe.log_partition), law(model)[0]))


def test_probing_finds_a_state_that_arc_consistency_misses():
    # 0 implies 1 and 2, which exclude each other.
    implies, excludes = np.array([[0, 0], [np.inf, 0]]), np.array([[0, 0], [0, np.inf]])
    scopes, energies = grouped([([0, 1], implies), ([0, 2], implies), ([1, 2], excludes)])
    arguments = Structure(scopes, 2), energies, np.full(3, -1)
    assert simplify(*arguments).structure.states.tolist() == [2, 2, 2]
    assert simplify(*arguments, Effort(None)).structure.states.tolist() == [1, 2, 2]


@pytest.mark.parametrize("seconds", [-1, np.nan, np.inf, "3", True])
def test_bad_seconds(seconds):
    with pytest.raises(ValueError, match="seconds must be"):
        jp.infer(TORUS, seconds=seconds)


@pytest.mark.parametrize("memory", [1, 2**30])
def test_weighted_samples_follow_the_law(memory):
    model = spin_glass((4, 4), periodic=True, evidence={5: 1})
    energies = [model.energies[0] + 100, model.energies[1]]
    truth, joint = law(model, beta=0.8)

    def draw(key):
        options = {"evidence": {5: 1}, "weighted": True, "memory": memory}
        return jp.sample(graph_of(model), energies, key, 50_000, 0.8, **options)

    drawn = jax.jit(draw)(jax.random.key(0))
    assert drawn.log_partition == pytest.approx(truth - 0.8 * 3200, abs=0.03)
    means = np.asarray(drawn.weights) @ np.asarray(drawn.states)
    np.testing.assert_allclose(means, padded_marginals(joint)[:, 1], atol=0.02)


def test_weighted_samples_refuse_a_derivative():
    def estimate(beta):
        key = jax.random.key(0)
        return jp.sample(graph_of(TORUS), TORUS.energies, key, 9, beta, weighted=True).log_partition

    with pytest.raises(ValueError, match="no derivative"):
        jax.grad(estimate)(1.0)


def test_weighted_samples_that_all_die_are_an_error():
    model, key = pigeons(5, 4), jax.random.key(0)
    with pytest.raises(jp.ConvergenceError, match="Z may be 0"):
        jp.sample(graph_of(model), model.energies, key, 10, weighted=True, memory=1)
    drawn = jp.sample(
        graph_of(model), model.energies, key, 10, throw=False, weighted=True, memory=1
    )
    assert (drawn.states == -1).all() and not drawn.weights.any()
