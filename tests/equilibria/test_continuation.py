import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import jaxpot as jp
from tests.equilibria.models import BOWTIE, eq, ising

pytestmark = pytest.mark.usefixtures("float64")
PITCHFORK = np.arctanh(3 ** (-1 / 3))


def spin(point):
    return point.solution.marginals[0] @ [1, -1]


def test_the_pitchfork_and_both_its_prongs():
    graph, energies = ising("bowtie", 1.0)
    branch = eq.continuation(graph, energies, 0, 1.5)
    (point,) = branch.singular_points
    assert (point.kind, len(point.null_vectors)) == ("pitchfork", 1)
    assert_allclose(point.parameter, PITCHFORK, atol=1e-11)
    assert_allclose(eq.d(graph, point.null_vectors[0]).values, 0, atol=1e-7)
    assert_allclose(eq.determinant(graph, point), 0, atol=1e-10)
    assert_allclose(branch.energy, -6 * np.tanh(branch.parameter), atol=1e-10)
    assert_allclose(branch.parameter[[0, -1]], [0, 1.5], atol=1e-12)
    regular = branch.parameter != point.parameter
    assert np.array_equal(branch.stable[regular], branch.parameter[regular] < PITCHFORK)
    assert np.array_equal(branch.morse_index[regular], ~branch.stable[regular])
    for direction in (1, -1):
        prong = branch.switch(point, direction)
        (found,) = prong.at(1.0)
        assert_allclose(spin(found), direction * 0.903642261857, atol=1e-10)
        assert_allclose(found.stability.growth, -0.191179147889, atol=1e-10)

    back = eq.continuation(graph, energies, 1.5, 0, init=prong.points[-1])
    (turn,) = back.singular_points
    assert turn.kind == "pitchfork"
    assert_allclose(turn.parameter, PITCHFORK, atol=1e-7)
    assert_allclose(spin(back.points[-1]), -spin(back.points[0]))
    assert_allclose(back.switch(turn, -1).energy[-1], 0, atol=1e-10)


def test_the_spectrum_of_the_bowtie_and_its_fold():
    graph, energies = ising("bowtie", 1.5, 0.1)
    found = eq.spectrum(graph, energies)
    rows = [(spin(x), x.energy, x.free_energy, x.stability.growth, x.morse_index) for x in found]
    expected = [
        (0.999608511123, -9.426329080599, -9.511600741990, -0.707695938913, 0),
        (-0.996348789952, -8.371404356628, -8.520988501249, -0.410149255965, 0),
        (-0.627911617465, -8.011128265231, -8.437025925819, 0.267158404316, 1),
    ]
    assert_allclose(rows, expected, atol=1e-10)
    branch = eq.continuation(
        graph, lambda coupling: jp.ising(BOWTIE, coupling, 0.1).energies, 1.5, 1, init=found[1]
    )
    (fold,) = branch.singular_points
    assert fold.kind == "fold"
    known = 1.243932376695, -6.461024132980, -0.896480521709
    assert_allclose((fold.parameter, fold.energy, spin(fold)), known, atol=1e-10)
    assert_allclose([x.energy for x in branch.at(1.5)], [found[1].energy, found[2].energy])
    with pytest.raises(ValueError, match="only be left at"):
        branch.switch(fold)


@pytest.mark.parametrize("field", [1e-2, 1e-4, 1e-6])
def test_a_small_field_does_not_make_the_branch_jump(field):
    branch = eq.continuation(*ising("bowtie", 1.0, field), 0, 1.5)
    assert not branch.singular_points
    assert spin(branch.points[-1]) > 0.99


def test_hysteresis_in_the_field_has_two_mirror_folds():
    graph = ising("bowtie", 1.0)[0]
    branch = eq.continuation(
        graph, lambda field: jp.ising(BOWTIE, 1.243932376695 / 2, field / 2).energies, -1, 1, beta=2
    )
    assert_allclose([x.parameter for x in branch.singular_points], [0.1, -0.1], atol=1e-10)
    assert [x.stable for x in branch.at(0.0)] == [True, False, True]


def test_a_closed_branch_ends_where_it_began():
    graph, energies = ising("bowtie", 1.5, 0.1)
    branch = eq.continuation(
        graph,
        lambda angle: jp.ising(BOWTIE, 1.5 * jnp.cos(angle), 0.1).energies,
        0,
        1,
        bounds=(-1, 1),
        init=eq.spectrum(graph, energies)[1],
    )
    angle = np.arccos(1.243932376695 / 1.5)
    assert_allclose([x.parameter for x in branch.singular_points], [angle, -angle], atol=1e-10)
    assert branch.points[-1].energy == branch.points[0].energy
    assert len(branch.at(0.0)) == 2


@pytest.mark.parametrize(
    ("name", "temperature"),
    [("torus", 2 / np.log(2)), ("torus plaquettes", 2 / np.log((5 + 17**0.5) / 4))],
)
def test_critical_temperatures(name, temperature):
    (point,) = eq.continuation(*ising(name, 1.0), 0, 0.45).singular_points
    assert_allclose(1 / point.parameter, temperature, atol=1e-10)


def test_every_mode_of_a_grid_is_found_with_its_multiplicity():
    """By the Ihara-Bass formula, the singular points are those of 1 - t A + t² (degrees - 1)."""
    graph, energies = ising("large", 1.0)
    adjacent = np.zeros((49, 49))
    adjacent[tuple(jp.lattice((7, 7)).T)] = 1
    adjacent += adjacent.T

    def values(beta):
        t = np.tanh(beta)
        return np.linalg.eigvalsh(np.diag(1 + t**2 * (adjacent.sum(0) - 1)) - t * adjacent)

    points = eq.continuation(graph, energies, 0, 1.2).singular_points
    counts = [len(point.null_vectors) for point in points]
    assert counts == [(abs(values(point.parameter)) < 1e-8).sum() for point in points]
    changes = np.diff([(values(beta) < 0).sum() for beta in np.linspace(0, 1.2, 200)])
    assert counts == abs(changes[changes != 0]).tolist() == [1, 2, 2]


@pytest.mark.thorough
def test_the_potts_transition_is_transcritical_with_a_fold_before_it():
    scopes, states, energies = jp.potts(BOWTIE, 1.0, states=3)
    graph = jp.RegionGraph(scopes, states)
    branch = eq.continuation(graph, energies, 0, 2.5)
    (point,) = branch.singular_points
    t = 3 ** (-1 / 3)
    assert (point.kind, len(point.null_vectors)) == ("transcritical", 2)
    assert_allclose(point.parameter, np.log((1 + 2 * t) / (1 - t)), atol=1e-10)
    found = eq.spectrum(graph, energies, 2.5)
    assert [x.morse_index for x in found] == [0, 0, 0, 1, 1, 1, 2]
    back = eq.continuation(graph, energies, 2.5, 0, init=found[0])
    assert [x.kind for x in back.singular_points] == ["fold", "transcritical"]
    assert_allclose(back.singular_points[1].parameter, point.parameter, atol=1e-5)


def test_the_hard_core_gas_orders_at_its_known_activity():
    edges = jp.lattice((4, 4), periodic=True)
    graph = jp.RegionGraph([edges, np.arange(16)[:, None]], 2)
    energies = [np.tile([[0, 0], [0, np.inf]], (32, 1, 1)), np.tile([0.0, -1.0], (16, 1))]
    branch = eq.continuation(graph, energies, 0, 1)
    (point,) = branch.singular_points
    assert_allclose(np.exp(point.parameter), 27 / 16, atol=1e-10)
    assert point.kind == "pitchfork"
    assert branch.points[0].stable and not branch.points[-1].stable
    assert branch.switch(point).points[-1].stable


def test_an_unfinished_branch_raises_or_says_so():
    graph, energies = ising("bowtie", 1.0)
    with pytest.raises(jp.ConvergenceError, match="max_steps"):
        eq.continuation(graph, energies, 0, 1, max_steps=3)
    part = eq.continuation(graph, energies, 0, 1, max_steps=3, throw=False)
    assert (part.complete, len(part.points)) == (False, 4)


def test_bad_input_names_its_cause():
    graph, energies = ising("bowtie", 1.0)
    for message, arguments, options in [
        ("must be finite", (energies, 0, np.inf), {}),
        ("must be finite", (energies, 1, 1), {}),
        ("parameter is beta", (energies, 0, 1), {"beta": 2.0}),
        ("an energy is NaN", ([energies[0] * np.nan, energies[1]], 0, 1), {}),
        ("no state has", ([energies[0] + np.inf, energies[1]], 0, 1), {}),
        ("list of 2 arrays", (lambda t: energies[:1], 0, 1), {}),
    ]:
        with pytest.raises(ValueError, match=message):
            eq.continuation(graph, *arguments, **options)


def test_the_family_need_not_exist_beyond_the_bounds():
    graph, energies = ising("bowtie", 1.0)
    branch = eq.continuation(graph, lambda t: [jnp.sqrt(1.001 - t) * h for h in energies], 0, 1)
    assert_allclose([x.parameter for x in branch.singular_points], [1.001 - PITCHFORK**2])


def test_the_spectrum_of_a_larger_torus_has_the_states_of_the_bethe_lattice():
    scopes, states, energies = jp.ising(jp.lattice((5, 5), True), 0.5, 0.01)
    found = eq.spectrum(jp.RegionGraph(scopes, states), energies, starts=4, branches=3)

    def sent(cavity):
        return np.arctanh(np.tanh(0.5) * np.tanh(cavity))

    brackets = (0.5, 5), (-5, -0.5), (-0.5, 0.5)
    cavities = [brentq(lambda h: 0.01 + 3 * sent(h) - h, *ends) for ends in brackets]
    assert_allclose([spin(x) for x in found], np.tanh(0.01 + 4 * sent(cavities)), atol=1e-9)
    assert [x.morse_index > 0 for x in found] == [False, False, True]
