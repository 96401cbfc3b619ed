"""Models from pgmpy and pyAgrum, against what those libraries compute and write."""

import gzip
import itertools
import math
import types
import warnings
from pathlib import Path

import numpy as np
import pytest

import jaxpot as jp
from tests.inference.by_hand import enumerated

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    import pyagrum

BIF = """network x {
}
variable rain { type discrete [ 2 ] { yes, no }; }
variable wet { type discrete [ 2 ] { yes, no }; }
probability ( rain ) { table 0.1, 0.9; }
probability ( wet | rain ) { (yes) 0.2, 0.8; (no) 0.3, 0.7; }
"""


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joint(model, variables=""):
    log_partition, law = enumerated(model.scopes, model.states, model.energies)
    axes = [model.names.variable(name) for name in variables] or range(law.ndim)
    return math.exp(log_partition) * law.transpose(axes)


def random_network():
    """A network of pyAgrum with unequal states and unsorted parents, and its joint law."""
    pyagrum.initRandom(1)
    network = pyagrum.fastBN("a{x|y};b[4];c{lo|mid|hi};d{no|yes};c->d;a->d;b->d;d->e[3];a->e")
    law = np.empty((2, 4, 3, 2, 3))
    state = network.completeInstantiation()
    for index in np.ndindex(law.shape):
        state.fromdict(dict(zip("abcde", index, strict=True)))
        law[index] = network.jointProbability(state)
    return network, law


def test_a_bayesian_network_of_pyagrum():
    network, law = random_network()
    model = jp.Model.from_pyagrum(network)
    np.testing.assert_allclose(joint(model), law)
    assert model.names.states[2] == ("lo", "mid", "hi")
    pyagrum.saveBN(network, "x.uai")
    with pytest.raises(ValueError, match='x.uai: .* ambiguous.*table_order="pyagrum" or "uai"'):
        jp.read_model("x.uai")
    np.testing.assert_allclose(joint(jp.read_model("x.uai", table_order="pyagrum")), law, 1e-4)
    assert not np.allclose(joint(jp.read_model("x.uai", table_order="uai")), law, 1e-2)


def test_a_markov_network_of_pyagrum():
    pyagrum.initRandom(1)
    network = pyagrum.fastMRF("a[2];b[3];c[4];d[2];b--d--c--a;d--b;a--b")
    engine = pyagrum.ShaferShenoyMRFInference(network)
    law = engine.jointPosterior(set("abcd")).reorganize(list("dcba")).toarray()
    pyagrum.saveMRF(network, "x.uai")
    with pytest.raises(ValueError, match="ambiguous"):
        jp.read_model("x.uai")
    for model in jp.Model.from_pyagrum(network), jp.read_model("x.uai", table_order="pyagrum"):
        np.testing.assert_allclose(joint(model) / joint(model).sum(), law, 1e-4)


def test_comments_are_no_obstacle_where_the_orders_agree_or_a_scope_has_none():
    pyagrum.saveBN(pyagrum.fastBN("a[3]->b->c[4]"), "x.uai")
    assert joint(jp.read_model("x.uai")).sum() == pytest.approx(1, 1e-5)
    pyagrum.saveBN(random_network()[0], "x.uai")
    Path("x.uai").write_text(Path("x.uai").read_text().replace("# b", "\n# b"))
    assert joint(jp.read_model("x.uai")).sum() == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("suffix", ["bif", "bifxml", "net", "dsl"])
def test_files_with_names(suffix):
    network, law = random_network()
    pyagrum.saveBN(network, f"x.{suffix}")
    path = Path(f"x.{suffix.upper()}.gz")
    path.write_bytes(gzip.compress(Path(f"x.{suffix}").read_bytes()))
    model = jp.read_model(path, {"c": "hi"})
    np.testing.assert_allclose(joint(model, "abcde"), law, 1e-4)
    assert model.evidence[model.names.variable("c")] == 2


def test_a_bif_file_keeps_its_decimals_and_any_names():
    text = BIF.replace("yes", ">=7.5").replace("no", "0-3/day").replace("wet", "mouillé")
    Path("x.bif").write_text(text, encoding="utf-8")
    model = jp.read_model("x.bif")
    np.testing.assert_allclose(joint(model), [[0.02, 0.08], [0.27, 0.63]], 1e-14)
    assert model.names == jp.Names(("rain", "mouillé"), ((">=7.5", "0-3/day"),) * 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BIF[:-12], "x.bif:6: Syntax error"),
        (BIF.replace("0.1, 0.9", "0,1, 0,9"), "x.bif:5: Too many data for cpt of node rain"),
        (BIF.replace("(no) 0.3, 0.7;", ""), "x.bif: a row of the table of 'wet' is missing"),
        (BIF.replace("0.1, 0.9", "1e-50, 1"), "x.bif:5: 1e-50 is too small"),
        (BIF.replace("0.1, 0.9", "-0.1, 1.1"), "x.bif: the table of ['rain'] holds a weight"),
        ("<BIF>\n<TABLE>0,1 0,9</TABLE>", "x.xml:2: expected a probability, found '0,1'"),
    ],
    ids=range(6),
)
def test_refused_networks(capfd, content, message):
    Path(message[:5]).write_text(content)
    with pytest.raises(ValueError) as caught:
        jp.read_model(message[:5])
    assert str(caught.value).startswith(message) and str(caught.value).isprintable()
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    Path("x.bif").write_text(BIF)
    with pytest.raises(ImportError, match=r"x.bif: .*jaxpot\[pyagrum\]"):
        jp.read_model("x.bif")


# P(c | b, a) as pgmpy holds it, with a row for each state of c. Below is the file that it writes.
CHILD = np.array([[0.9, 0.4, 0.8, 0.2, 0.7, 0.1], [0.1, 0.6, 0.2, 0.8, 0.3, 0.9]])
LAW = np.einsum("a,b,cba->abc", [0.25, 0.75], [0.5, 0.3, 0.2], CHILD.reshape(2, 3, 2))
PGMPY = """BAYES
3
2 2 3
3
1 0
1 2
3 0 2 1

2
0.25 0.75
3
0.5 0.3 0.2
12
0.9 0.4 0.8 0.2 0.7 0.1 0.1 0.6 0.2 0.8 0.3 0.9"""


@pytest.mark.parametrize("text", [PGMPY, PGMPY.replace("0.9 0.4", "0.901 0.4")], ids=range(2))
def test_a_file_of_pgmpy_is_recognised_even_if_rounded(text):
    Path("x.uai").write_text(text)
    with pytest.warns(UserWarning, match="x.uai: read the tables in pgmpy's order") as caught:
        model = jp.read_model("x.uai")
    assert caught[0].filename == __file__
    np.testing.assert_allclose(joint(model).transpose(0, 2, 1), LAW, 2e-3)
    with warnings.catch_warnings(action="error"):
        chosen = jp.read_model("x.uai", table_order="pgmpy")
        np.testing.assert_array_equal(joint(chosen), joint(model))
        assert joint(jp.read_model("x.uai", table_order="uai"))[0, 1, 0] == pytest.approx(0.05)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text", [PGMPY.replace("BAYES", "MARKOV"), PGMPY[:-3] + "0.5"], ids=["markov", "unnormalised"]
)
def test_other_files_keep_the_standard_order(text):
    Path("x.uai").write_text(text)
    assert joint(jp.read_model("x.uai"))[0, 1, 0] == pytest.approx(0.25 * 0.5 * 0.4)


def test_tables_that_sum_to_1_in_both_orders_get_a_warning():
    Path("x.uai").write_text("BAYES 2 3 3 2 1 0 2 0 1 3 1 0 0 9 0 1 0 0 0 1 1 0 0")
    with pytest.warns(UserWarning, match="standard order, but they sum to 1 in pgmpy's too"):
        assert joint(jp.read_model("x.uai"))[0, 1] == 1


def test_a_table_order_is_checked():
    with pytest.raises(ValueError, match="table_order must be one of"):
        jp.read_model("x.uai", table_order="C")
    with pytest.raises(ValueError, match="x.fg: only a UAI model"):
        jp.read_model("x.fg", table_order="uai")


def test_factors_of_pgmpy_are_aligned_by_the_names_of_their_states():
    def network(states):
        factors = [
            types.SimpleNamespace(variables=["a"], values=[1, 2], state_names={"a": names})
            for names in ([True, False], states)
        ]
        return types.SimpleNamespace(get_factors=lambda: factors)

    model = jp.Model.from_pgmpy(network([False, True]))
    np.testing.assert_allclose(joint(model), [2, 2])
    assert model.observe({"a": True}).evidence.tolist() == [0]
    with pytest.raises(ValueError, match="'a' has the states"):
        jp.Model.from_pgmpy(network(["u", "v"]))


@pytest.mark.parametrize("convert", [jp.Model.from_pgmpy, jp.Model.from_pyagrum])
def test_only_a_network_is_converted(convert):
    with pytest.raises(TypeError, match="not a str"):
        convert("x.bif")


@pytest.mark.thorough
def test_pgmpy_itself():
    models = pytest.importorskip("pgmpy.models")
    from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
    from pgmpy.readwrite import BIFWriter, NETWriter, UAIWriter, XMLBIFWriter

    network = models.DiscreteBayesianNetwork([("a", "c"), ("b", "c")])
    network.add_cpds(
        TabularCPD("a", 2, [[0.25], [0.75]]),
        TabularCPD("b", 3, [[0.5], [0.3], [0.2]]),
        TabularCPD("c", 2, CHILD, ["b", "a"], [3, 2]),
    )
    assert str(UAIWriter(network)) == PGMPY
    np.testing.assert_allclose(joint(jp.Model.from_pgmpy(network), "abc"), LAW)
    for writer, path in (BIFWriter, "x.bif"), (XMLBIFWriter, "x.xml"), (NETWriter, "x.net"):
        writer(network).write(path)
        np.testing.assert_allclose(joint(jp.read_model(path), "abc"), LAW)

    field = models.DiscreteMarkovNetwork(itertools.combinations("abc", 2))
    field.add_factors(DiscreteFactor(list("bca"), [3, 2, 2], 5 * LAW.transpose(1, 2, 0)))
    np.testing.assert_allclose(joint(jp.Model.from_pgmpy(field), "abc"), 5 * LAW)
