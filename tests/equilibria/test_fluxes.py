import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpot as jp
from tests.equilibria.models import (
    assert_same,
    eq,
    hypergraph,
    ising,
    random_field,
    tables,
    total_energy,
)
from tests.inference import by_hand

pytestmark = pytest.mark.usefixtures("float64")


class Scaled(eqx.Module):
    gain: jax.Array

    def __call__(self, graph, v):
        return self.gain * eq.bethe_kikuchi_flux(graph, v)


def linear_flux(graph, v):
    """The differences of the beliefs, not of their logarithms."""
    return eq.d(graph, eq.gibbs(graph, eq.zeta(graph, v)))


def test_the_gbp_flux_is_the_log_residual():
    graph = hypergraph(0)[0]
    v = random_field(graph)
    p = tables(eq.gibbs(graph, eq.zeta(graph, v)))
    for (a, b), table in tables(eq.gbp_flux(graph, v)).items():
        assert_allclose(table, np.log(p[b] / by_hand.marginal(p[a], a, b)), atol=1e-12)


@pytest.mark.parametrize(
    ("choice", "flux"),
    [("gbp", eq.gbp_flux), ("bethe-kikuchi", eq.bethe_kikuchi_flux), (linear_flux, linear_flux)],
)
def test_each_step_follows_the_flux_and_conserves_the_energy(choice, flux):
    graph, energies = hypergraph(0)
    h, start = eq.potential(graph, energies), 0.1 * random_field(graph, 1)
    for _ in range(3):
        v = h + eq.delta(graph, start)
        run = jp.diffuse(graph, energies, 1, init=start, flux=choice, step_size=0.1)
        start = eq.accumulated_flux(graph, run)
        moved = h + eq.delta(graph, start)
        assert_same(moved, v + 0.1 * eq.delta(graph, flux(graph, v)))
        assert_allclose(total_energy(graph, moved), total_energy(graph, h), atol=1e-12)
        assert_allclose(run.free_energy, eq.free_energy(graph, eq.zeta(graph, moved)))


def test_a_diffusion_starts_from_any_homologous_potential_and_no_other():
    graph, energies = hypergraph(0)
    v = eq.c(graph, eq.zeta(graph, eq.potential(graph, energies, 2.0)))
    run = jp.diffuse(graph, energies, 0, beta=2.0, init=v)
    assert_allclose(run.marginals, eq.marginals(graph, eq.gibbs(graph, eq.zeta(graph, v))))
    with pytest.raises(ValueError, match="not homologous"):
        jp.diffuse(graph, energies, 0, beta=1.0, init=v)


def test_the_gbp_flux_needs_a_small_step_on_plaquettes():
    graph, energies = ising("plaquettes", 0.4, 0.1)
    fast, slow = (jp.diffuse(graph, energies, 1000, flux="gbp", step_size=s) for s in (0.5, 0.1))
    assert slow.converged and not fast.converged
    assert_allclose(slow.log_partition, 7.419299521528, atol=1e-10)
    factors = [abs(1 + s * eq.eigenvalues(graph, slow, "gbp")).max() for s in (0.5, 0.1)]
    assert factors[0] > 1 > factors[1]


def test_a_flux_can_be_learned():
    graph, energies = ising("bowtie", 0.4, 0.1)

    def by_gain(gain):
        return jp.diffuse(graph, energies, 3, flux=Scaled(gain), step_size=1.0).energy

    def by_step(step):
        return jp.diffuse(graph, energies, 3, step_size=step).energy

    assert_allclose(jax.grad(by_gain)(0.3), (by_step(0.3001) - by_step(0.2999)) / 2e-4, rtol=1e-6)


def test_definition_2():
    graph, energies = ising("plaquettes", 0.4, 0.1)
    solution = jp.solve(graph, energies)
    at = eq.potential(graph, energies) + eq.delta(graph, eq.accumulated_flux(graph, solution))
    one_pair = eq.Field.from_tables(graph, {((1, 4), 4): [1, 1]}, degree=1)

    def one_point_only(graph, v):
        gap = eq.gibbs(graph, eq.zeta(graph, v)) - eq.gibbs(graph, eq.zeta(graph, at))
        return eq.gbp_flux(graph, v) + eq.psi(graph, gap**2)

    for flux, expected in [
        ("bethe-kikuchi", (True, True)),
        ("gbp", (True, True)),
        (lambda graph, v: one_pair * eq.gbp_flux(graph, v), (True, False)),
        (one_point_only, (False, False)),
    ]:
        assert eq.check_flux(graph, solution, flux) == expected


def test_a_bad_flux_is_refused():
    graph, energies = ising("bowtie", 0.4)
    with pytest.raises(ValueError, match="flux must be"):
        jp.diffuse(graph, energies, flux="bp")
    with pytest.raises(ValueError, match="degree 1"):
        jp.diffuse(graph, energies, flux=eq.zeta)
