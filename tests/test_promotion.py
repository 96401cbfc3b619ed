"""Every public entry point works where JAX refuses to promote ranks and types.

The examples in the docstrings run under the same settings (see conftest.py), which covers the
functions of the host. These tests only trace, so they can afford every potential and learner.
"""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import jaxpot as jp
from benchmarks import entry_points
from benchmarks.suites.bandits import PRESETS

pytestmark = pytest.mark.usefixtures("quick_compilation")

POTENTIALS = {
    "softmax": jp.Exponential,
    "α = 0.5": lambda: jp.Tsallis(0.5),
    "α = 1.3": lambda: jp.Tsallis(1.3),
    "α = 1.5": lambda: jp.Tsallis(1.5),
    "α = 2": lambda: jp.Tsallis(2.0),
    "learned": jp.LearnedTsallis,
    "log-barrier": jp.LogBarrier,
    "hybrid": lambda: jp.Hybrid([jp.Exponential(), jp.Tsallis(0.5)], [1.0, 0.5]),
}
ON_THE_HOST = """
    budget exact infer infer_marginal_map infer_most_probable lattice loops plaquettes read_model
    read_result sample write_model write_result equilibria.check_flux equilibria.continuation
    equilibria.determinant equilibria.eigenvalues equilibria.morse_index equilibria.solve_entropy
    equilibria.spectrum equilibria.stability bcc_lattice bcc_tetrahedra cubes fcc_lattice
    fcc_tetrahedra read_query hexagons honeycomb_lattice triangles triangular_lattice
    nn.flax_attention
"""


@pytest.fixture(
    autouse=True, params=["float32", pytest.param("float64", marks=pytest.mark.thorough)]
)
def _strict(request, strict_promotion):
    with jax.enable_x64(request.param == "float64"):
        yield


def trace(calls, gradient=True):
    errors = []
    for name, (function, *arguments) in calls:

        def total(first, rest, function=function):
            floats = jax.tree.leaves(eqx.filter(function(first, *rest), eqx.is_inexact_array))
            return sum(map(jnp.sum, floats), jnp.asarray(0.0))

        try:
            traced = eqx.filter_grad(total) if gradient else total
            eqx.filter_eval_shape(traced, arguments[0], arguments[1:])
        except Exception as error:
            error.add_note(f"in {name}")
            errors.append(error)
    if errors:
        raise ExceptionGroup("some calls cannot be traced", errors)


@pytest.mark.parametrize("name", POTENTIALS)
@pytest.mark.thorough
def test_potentials(name):
    trace(entry_points.potentials(POTENTIALS[name]()))


@pytest.mark.parametrize("name", ["softmax", "learned", "hybrid"])
@pytest.mark.thorough
def test_chains(name):
    trace(entry_points.chains(POTENTIALS[name]()))


@pytest.mark.parametrize("name", PRESETS)
def test_learners(name):
    trace(entry_points.learners(PRESETS[name]()), gradient=False)


def test_baselines():
    trace(entry_points.baselines(), gradient=False)


def test_contextual_learners():
    trace(entry_points.contextual(), gradient=False)


@pytest.mark.thorough
def test_inference():
    # Tracing these is slow, so each kind of region gets one of the two modes.
    regions = "Bethe" if jnp.zeros(()).dtype == jnp.float64 else "plaquettes"
    energies, graph = entry_points.grid(regions, side=3)
    trace([*entry_points.inference(energies, graph), *entry_points.fields(graph)])


def test_structured_factors():
    trace(entry_points.structured(), gradient=False)


def test_exact_inference():
    energies, graph = entry_points.grid(side=3)
    options = {"evidence": {0: 1}}
    trace(
        [
            ("exact", (lambda x: jp.exact(graph, x, 0.5, **options), energies)),
            ("exact, not throwing", (lambda x: jp.exact(graph, x, throw=False), energies)),
            ("most_probable", (lambda x: jp.most_probable(graph, x, **options), energies)),
            ("sample", (lambda x: jp.sample(graph, x, jax.random.key(0), 2, **options), energies)),
        ]
    )


def test_every_public_function_has_an_entry_point():
    parts = {"": jp, "bandits.": jp.bandits, "equilibria.": jp.equilibria, "nn.": jp.nn}
    parts["factors."] = jp.factors
    functions = {
        prefix + name
        for prefix, part in parts.items()
        for name in part.__all__
        if callable(value := getattr(part, name)) and not inspect.isclass(value)
    }
    presets = {f"bandits.{name.split()[0].rstrip(',')}" for name in PRESETS}
    assert functions - {*entry_points.calls(), *presets, *ON_THE_HOST.split()} == set()
