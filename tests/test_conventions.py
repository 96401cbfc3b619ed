"""The public names agree on what a model is, where a key goes, and how bad input fails."""

import inspect

import numpy as np
import pytest

import jaxpot as jp

pytestmark = pytest.mark.usefixtures("quick_compilation")

CHAIN = jp.ising(jp.lattice(4), 0.5)
GRAPH = jp.RegionGraph(CHAIN.scopes, CHAIN.states)
LOG_Z = np.log(2 * (2 * np.cosh(0.5)) ** 3)


def test_a_builder_gives_a_model(tmp_path):
    assert jp.infer(CHAIN).log_partition == pytest.approx(LOG_Z)
    assert jp.infer_most_probable(CHAIN).energy == pytest.approx(-1.5)
    assert jp.infer_marginal_map(CHAIN, [0]).energy == pytest.approx(np.log(2) - LOG_Z)
    jp.write_model(tmp_path / "chain.uai", CHAIN)
    assert jp.infer(jp.read_model(tmp_path / "chain.uai")).log_partition == pytest.approx(LOG_Z)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jp.infer(GRAPH),
        lambda: jp.infer_marginal_map(CHAIN, 0),
        lambda: jp.solve(CHAIN, CHAIN.energies),
        lambda: jp.solve(GRAPH, CHAIN.energies[0]),
        lambda: jp.solve(GRAPH, CHAIN.energies, tol="small"),
        lambda: jp.solve(GRAPH, CHAIN.energies, solver="damped"),
        lambda: jp.diffuse(GRAPH, CHAIN.energies, "100"),
        lambda: jp.relax(GRAPH, CHAIN.energies, 1.5),
        lambda: jp.RegionGraph(CHAIN.scopes, 2, mesh=2),
        lambda: jp.equilibria.spectrum(CHAIN, CHAIN.energies),
        lambda: jp.equilibria.stability(GRAPH, CHAIN),
        lambda: jp.mirror_descent(0.1, jp.Exponential()),
        lambda: jp.bandits.INF(0.5, 0.1),
        lambda: jp.bandits.simulate(jp.bandits.Bernoulli([0.5, 0.4]), jp.bandits.exp3(), 10),
    ],
)
def test_the_wrong_kind_of_argument_is_a_type_error_and_a_value_error(call):
    with pytest.raises(TypeError) as caught:
        call()
    assert isinstance(caught.value, ValueError)


def test_a_wrong_value_is_no_type_error():
    with pytest.raises(ValueError, match="steps") as caught:
        jp.diffuse(GRAPH, CHAIN.energies, -1)
    assert not isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    ("function", "before"),
    [
        (jp.Tsallis.sample, ["self"]),
        (jp.nn.Chain.sample, ["self"]),
        (jp.sample, ["graph", "energies"]),
        (jp.bandits.Learner.sample, ["self", "state"]),
    ],
)
def test_the_key_follows_what_is_sampled(function, before):
    assert list(inspect.signature(function).parameters)[: len(before) + 1] == [*before, "key"]
