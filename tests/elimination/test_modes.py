import itertools

import jax
import numpy as np
import pytest

import jaxpot as jp
from jaxpot.elimination.modes import marginal_map, queries, search
from tests.inference.awkward import graph_of, grouped, law, random_model, spin_glass

pytestmark = pytest.mark.usefixtures("quick_compilation")


def least_energy(model):
    log_partition, joint = law(model)
    return -log_partition - np.log(joint.max())


@pytest.mark.parametrize("ties", [False, True])
def test_the_mode_of_random_models(ties):
    for seed in range(80):
        model = random_model(seed)
        if ties:
            rounded = list(map(np.round, model.energies))
            model = jp.Model(model.scopes, model.states, rounded, model.evidence)
        if law(model)[0] == -np.inf:
            with pytest.raises(ValueError, match="no state has positive weight"):
                jp.infer_most_probable(model)
            continue
        mode = jp.infer_most_probable(model)
        assert mode.exact and mode.energy == pytest.approx(least_energy(model))
        assert law(model)[1][tuple(mode.state)] == pytest.approx(law(model)[1].max())


def test_a_batch_of_modes_under_jit_and_its_gradient():
    models = [spin_glass((3, 3), seed, evidence={seed: 1}) for seed in range(3)]
    energies = [np.stack(group) for group in zip(*(m.energies for m in models), strict=True)]
    evidence = np.stack([model.evidence for model in models])

    def energy(energies, evidence):
        mode = jp.most_probable(graph_of(models[0]), energies, evidence)
        return mode.energy, mode.state

    batched = jax.jit(jax.vmap(jax.value_and_grad(energy, has_aux=True)))
    (found, states), gradient = batched(energies, evidence)
    np.testing.assert_allclose(found, list(map(least_energy, models)), rtol=1e-5)
    np.testing.assert_array_equal(gradient[1], np.eye(2)[states])


@pytest.fixture
def little_work(monkeypatch):
    """Several rounds of every method, each of them short."""
    monkeypatch.setattr(queries, "WORK", 0.15)
    monkeypatch.setattr(search, "_FIRST_TURN", 0.01)
    monkeypatch.setattr(marginal_map, "_FIRST_TURN", 0.002)


def frustrated(seed, zeros):
    """Dense enough for the relaxation to be loose, with evidence and a variable of one state."""
    random = np.random.default_rng(seed)
    states = np.array([1, 3, 3, 2, 2, 2, 2, 2, 2, 2])
    scopes = [*itertools.combinations(range(10), 2), (0, 4, 1), (7, 2, 5), (3,)]
    tables = [random.normal(size=states[list(scope)]) for scope in scopes]
    tables = [np.where(random.random(t.shape) < zeros, np.inf, t) for t in tables]
    scopes, energies = grouped(list(zip(scopes, tables, strict=True)))
    return jp.Model(scopes, states, energies, {9: 1})


def awkward_models(count):
    yield from map(random_model, range(3 * count))
    yield from (frustrated(seed, 0.05 * (seed % 3)) for seed in range(count))


def assert_improving(modes, least):
    for mode in modes:
        assert mode.bound <= least + 1e-12 and mode.exact == (mode.bound == mode.energy)
    for earlier, later in itertools.pairwise(modes):
        assert not later.energy > earlier.energy + 1e-12 and later.bound >= earlier.bound - 1e-9


@pytest.mark.parametrize("count", [8, pytest.param(150, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("options", [{"memory": 1}, {"clusters": jp.loops(3)}])
def test_every_answer_of_the_search_has_a_true_bound(little_work, options, count):
    best = []
    for model in awkward_models(count):
        if law(model)[0] == -np.inf:
            with pytest.raises(ValueError, match="no state has positive weight"):
                jp.infer_most_probable(model, **options)
            continue
        modes = []
        assert jp.infer_most_probable(model, on_answer=modes.append, **options) is modes[-1]
        assert_improving(modes, least_energy(model))
        for mode in modes:
            weight = np.log(law(model)[1][tuple(mode.state)]) + law(model)[0]
            assert mode.energy == pytest.approx(-weight)
        best.append(modes[-1].energy == pytest.approx(least_energy(model)))
    assert np.mean(best) > 0.9


@pytest.mark.parametrize("count", [8, pytest.param(150, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("memory", [1, 2000, 2**20])
def test_marginal_map_against_enumeration(little_work, memory, count):
    for seed, model in enumerate(awkward_models(count)):
        random, (log_partition, joint) = np.random.default_rng(seed), law(model)
        query = random.permutation(joint.ndim)[: random.integers(joint.ndim + 1)].tolist()
        if log_partition == -np.inf:
            with pytest.raises(ValueError, match="no state has positive weight"):
                jp.infer_marginal_map(model, query, memory=memory)
            continue
        summed, modes = np.einsum(joint, range(joint.ndim), query), []
        last = jp.infer_marginal_map(model, query, memory=memory, on_answer=modes.append)
        assert last is modes[-1] and (last.exact or memory < 2**20)
        assert_improving(modes, -log_partition - np.log(summed.max()))
        for mode in modes:
            assert summed[tuple(mode.state)] > 0
            energy = -log_partition - np.log(summed[tuple(mode.state)])
            assert mode.energy == pytest.approx(energy) or (
                np.isnan(mode.energy) and memory < 2**20
            )


def test_a_huge_constant_proves_no_marginal_map(little_work):
    edges, query = jp.lattice((4, 4)), range(0, 16, 2)
    tables = np.random.default_rng(5).normal(size=(24, 2, 2))
    model = jp.Model([edges, [[0]]], 2, [tables, [[1e12, 1e12]]])
    found = jp.infer_marginal_map(model, query, memory=600)
    summed = law(jp.Model([edges], 2, [tables]))[1].sum(tuple(range(1, 16, 2)))
    assert not found.exact or summed[tuple(found.state)] == summed.max()


def test_a_sum_that_is_too_wide_gives_no_energy(little_work):
    mode = jp.infer_marginal_map(spin_glass((5, 5)), [3], memory=200)
    assert np.isnan(mode.energy) and np.isfinite(mode.bound) and not mode.exact


def test_a_query_by_name_and_bad_queries():
    names = {"rain": ["no", "yes"], "wind": ["N", "S"]}
    model = jp.Model([[[0, 1]]], 2, [[[[1.0, 0.0], [2.0, 2.0]]]], names=names)
    assert jp.infer_marginal_map(model, ["wind", "rain"]).state.tolist() == [1, 0]
    for query, text in [(["rian"], "'rain'"), ([0, "rain"], "twice"), ("rain", "a list")]:
        with pytest.raises(ValueError, match=text):
            jp.infer_marginal_map(model, query)
    for query, text in [([-1], "there are 4"), ([True, False], "not flags")]:
        with pytest.raises(ValueError, match=text):
            jp.infer_marginal_map(spin_glass((2, 2)), query)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_the_search_proves_the_mode_of_a_spin_glass_at_any_scale(scale):
    model = spin_glass((10, 10), scale=2.0, evidence={5: 0})
    energies = [scale * tables for tables in model.energies]
    energies[0][0, 0, 0] = 1e30 * scale
    model = jp.Model(model.scopes, 2, energies, model.evidence)
    mode = jp.infer_most_probable(model, jp.plaquettes((10, 10)))
    assert mode.exact and mode.energy == pytest.approx(jp.infer_most_probable(model).energy, abs=0)


def test_no_time_still_gives_an_answer_and_fixed_work_repeats(little_work):
    model = spin_glass((4, 4, 4))
    hasty = jp.infer_most_probable(model, seconds=0, memory=100)
    first, second = (jp.infer_most_probable(model, memory=100) for _ in range(2))
    assert hasty.bound < first.bound == second.bound < first.energy == second.energy < hasty.energy


def test_a_graph_that_is_too_wide_has_a_ground_state_among_ties():
    scopes, states, energies = jp.ising(jp.lattice((12, 12)), -1.0)
    mode = jp.most_probable(jp.RegionGraph(scopes, states), energies, {13: 1}, memory=2**12)
    assert mode.exact and mode.state[13] == 1 and mode.energy == mode.bound == -len(scopes[0])


def test_a_graph_that_is_too_wide_has_a_bound_or_no_state(little_work):
    model = spin_glass((4, 4, 4))
    mode = jp.most_probable(graph_of(model), model.energies, memory=100)
    assert not mode.exact and mode.bound < jp.infer_most_probable(model).energy
    triangle = jp.RegionGraph([[[0, 1], [1, 2], [0, 2]]], 2)
    differ = [np.tile(np.where(np.eye(2), np.inf, 0), (3, 1, 1))]
    mode = jp.most_probable(triangle, differ, throw=False, memory=1)
    assert (mode.state == -1).all() and mode.energy == mode.bound == np.inf


def test_sweeps_on_the_device_have_a_bound():
    graph = jp.RegionGraph([[[0, 1], [1, 2], [0, 2]], [[0]]], 2)
    energies = [jp.factors.Potts(-1.0), np.array([[0.5, 2.0]])]
    mode = jax.jit(lambda x: jp.most_probable(graph, x, steps=2))(energies)
    assert mode.bound == -2.5 < mode.energy
