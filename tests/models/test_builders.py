import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpot as jp


@pytest.mark.parametrize("shape", [(5,), (3, 4), (2, 1, 3), (3, 3, 3, 2)])
@pytest.mark.parametrize("periodic", [False, True])
def test_a_lattice_joins_the_sites_at_distance_one_once(shape, periodic):
    sites = list(np.ndindex(shape))

    def distance(a, b):
        gaps = np.abs(np.subtract(sites[a], sites[b]))
        return (np.minimum(gaps, shape - gaps) if periodic else gaps).sum()

    pairs = itertools.combinations(range(len(sites)), 2)
    expected = [list(pair) for pair in pairs if distance(*pair) == 1]
    assert sorted(np.sort(jp.lattice(shape, periodic)).tolist()) == expected


def test_a_cylinder_wraps_one_axis():
    assert len(jp.lattice((3, 4), (True, False))) == 12 + 9


EDGES = np.array([[0, 1], [3, 1], [2, 0]])


def test_ising_energy_by_its_formula():
    couplings, fields = np.array([0.5, -1, 2]), np.array([0.25, 0, -1, 3, 1])
    model = jp.Model(*jp.ising(EDGES, couplings, fields))
    for state in np.ndindex(*[2] * 5):
        spins = 1 - 2 * np.array(state)
        assert model.energy(state) == -couplings @ spins[EDGES].prod(axis=1) - fields @ spins


def test_potts_energy_by_its_formula():
    couplings, fields = np.array([0.5, -1, 2]), np.arange(12).reshape(4, 3)
    model = jp.Model(*jp.potts(EDGES, couplings, fields))
    for state in map(np.array, np.ndindex(*[3] * 4)):
        equal = np.equal(*state[EDGES].T)
        assert model.energy(state) == -couplings @ equal - fields[np.arange(4), state].sum()


def test_a_coupling_of_minus_infinity_counts_colourings():
    model = jp.Model(*jp.potts(jp.lattice(5, periodic=True), -np.inf, states=3))
    assert np.exp(jp.infer(model).log_partition) == pytest.approx(2**5 - 2)


def test_tied_couplings_get_a_summed_gradient_under_jit():
    aligned = jax.jit(jax.grad(lambda j: jp.ising(EDGES, j, 1).energies[0][:, 0, 0].sum()))
    assert aligned(jnp.array(0.5)) == -3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jp.lattice((3, 0)), "sides of at least 1"),
        (lambda: jp.ising(EDGES, [1.0, 2.0]), "for 3 edges"),
        (lambda: jp.ising(EDGES, 1.0, [0.0, 0.0]), "name variable 3, but there are 2 fields"),
        (lambda: jp.ising(EDGES.T, 1.0), r"shape \(edges, 2\)"),
        (lambda: jp.potts(EDGES, 1.0), "give fields or states"),
        (lambda: jp.potts(EDGES, 1.0, np.zeros(4), states=3), "with 3 states"),
        (lambda: jp.Model([EDGES], 2, [np.zeros((3, 2, 3))]), r"not \(factors, \*states\)"),
        (lambda: jp.Model([EDGES], 2, [np.full((3, 2, 2), np.nan)]), "NaN or -inf"),
        (lambda: jp.Model([[[1, 1]]], 2, [np.zeros((1, 2, 2))]), "names a variable twice"),
        (lambda: jp.Model([], [2], [], {0: 2}), "is observed in state 2"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_models_do_not_import_jax():
    code = "import sys, jaxpot as jp; jp.read_model, jp.lattice(3); sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("state", [[0], [0, -1], [0, 2], [0, 0, 0]])
def test_only_a_joint_state_has_an_energy(state):
    with pytest.raises(ValueError, match="for each of 2 variables"):
        jp.Model([[[0, 1]]], 2, [np.zeros((1, 2, 2))]).energy(state)


def test_minus_one_is_unobserved_in_a_mapping_too():
    assert jp.Model([], [2, 3], [], {0: -1, 1: 2}).evidence.tolist() == [-1, 2]
