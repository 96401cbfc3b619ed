import bz2
import gzip
import json
import lzma
import math
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

import jaxpot as jp
from jaxpot.models import storage
from tests.inference.by_hand import enumerated, padded_marginals

MARKOV = "MARKOV / 2 / 2 3 / 2 / 1 0 / 2 0 1 / 2 1 2 / 6 1 2 3 4 5 6"
BAYES = "BAYES / 2 / 2 2 / 2 / 1 0 / 2 0 1 / 2 .3 .7 / 4 .9 .1 .2 .8"
FG = "1 / / 2 / 7 3 / 2 3 / 3 / 0 1 / 1 2 / 5 5"


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, content):
        if isinstance(content, str):
            content = content.replace("/", "\n").encode()
        (tmp_path / name).write_bytes(content)
        return name

    return save


def law(model):
    evidence = {v: s for v, s in enumerate(model.evidence) if s >= 0}
    log_z, joint = enumerated(model.scopes, model.states, model.energies, evidence=evidence)
    return math.exp(log_z), padded_marginals(joint)


@pytest.mark.parametrize(
    ("name", "content", "z", "marginals"),
    [
        ("x.uai", MARKOV, 36, [[1 / 6, 5 / 6, 0], [1 / 4, 1 / 3, 5 / 12]]),
        ("x.uai", BAYES, 1, [[0.3, 0.7], [0.41, 0.59]]),
        ("x.FG", FG, 8, [[3 / 8, 0, 5 / 8], [1 / 8, 7 / 8, 0]]),
        (
            "x.uai",
            "markov 2 2 3 1 2 1 0 6 1 2 3 4 5 6",
            21,
            np.divide([[9, 12, 0], [3, 7, 11]], 21),
        ),
        ("x.uai", "MARKOV 2 1 2 3 0 0 1 0 1 2 1 3 1 5e-001", 6, [[1, 0], [0.5, 0.5]]),
        ("x.Lg", "MARKOV 1 3 1 1 0 3 -inf 0 -0.69314718056", 1.5, [[0, 2 / 3, 1 / 3]]),
        ("x.fg", "2 / 0 1 0 4 / 1 9 2 1 1 3", 12, [[0, 1]]),
    ],
)
def test_known_models(saved, name, content, z, marginals):
    found = law(jp.read_model(saved(name, content)))
    assert found[0] == pytest.approx(z)
    np.testing.assert_allclose(found[1], marginals)


@pytest.mark.parametrize(
    "respell",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b" # 1 2 \xe9\r"),
        lambda data: data.replace(b" ", b"\t"),
        lambda data: data.replace(b" ", "\N{NO-BREAK SPACE}".encode()),
        lambda data: b"\xef\xbb\xbf# title\n\n" + data + b"#end",
    ],
)
@pytest.mark.parametrize(("name", "content", "z"), [("x.uai", MARKOV, 36), ("x.fg", FG, 8)])
def test_white_space_comments_and_marks_change_nothing(saved, respell, name, content, z):
    data = respell(content.replace("/", "\n").encode())
    assert law(jp.read_model(saved(name, data)))[0] == pytest.approx(z)


@pytest.mark.parametrize("content", ["1 1 2", "1 / 1 1 2", "1 1 1 2", "2 / 1 2 / 1 2"])
def test_both_kinds_of_evidence(saved, content):
    z, marginals = law(jp.read_model(saved("x.uai", MARKOV), saved("x.evid", content)))
    assert z == pytest.approx(15)
    np.testing.assert_allclose(marginals, [[0.2, 0.8, 0], [0, 0, 1]])


@pytest.mark.parametrize("content", ["0", "1 / 0"])
def test_evidence_that_observes_nothing(saved, content):
    model = jp.read_model(saved("x.uai", MARKOV), saved("x.evid", content))
    assert model.evidence.tolist() == [-1, -1]


def test_leftovers_are_ignored_with_a_warning(saved):
    with pytest.warns(UserWarning) as caught:
        model = jp.read_model(saved("x.uai", MARKOV + " / 7 end"), saved("x.evid", "0 / 1 0"))
    assert [str(warning.message) for warning in caught] == [
        "x.uai:9: ignored the tokens after the last table",
        "x.evid:2: ignored the tokens after the count 0",
    ]
    assert {warning.filename for warning in caught} == {__file__}
    assert law(model)[0] == pytest.approx(36)


WEIGHT = "expected a finite weight >= 0, found"
UAI_REFUSALS = {
    "": ": expected MARKOV or BAYES, found an empty file",
    "# x / network": ":2: expected MARKOV or BAYES, found 'network'",
    "MARKOV": ": file ends before the number of variables",
    "MARKOV 999999999999 2": ": file ends before the number of states of variable 1",
    "MARKOV 1 2 / 2.5": ":2: expected the number of factors, found '2.5'",
    "MARKOV 2 2 / 0 0": ":2: variable 1 has 0 states",
    "MARKOV 1 99999999 0": ":1: variable 0 has 99999999 states, the limit is 16777216",
    "MARKOV 1 2 2 1 0 / 1 9": ":2: factor 1 names variable 9, but there are 1 variables",
    "MARKOV 2 2 2 1 / 2 1 / 1": ":3: factor 0 names variable 1 twice",
    "MARKOV 1 2 1 1 -1": ":1: expected a variable of factor 0, found '-1'",
    "MARKOV 1 2 1 x": ":1: expected the number of variables of factor 0, found 'x'",
    "MARKOV 1 2 1 40": ":1: factor 0 has 40 variables, the limit is 32",
    "MARKOV 1 2 1 3 0": ": file ends inside the scope of factor 0: expected 3 variables, found 1",
    "MARKOV 1 2 1 1 0": ": file ends before the number of entries of factor 0",
    "MARKOV 2 2 3 1 2 0 1 / 4 1 1 1 1": ":2: factor 0 declares 4 entries, but its scope needs 6",
    MARKOV[:-2]: ": file ends inside the table of factor 1: expected 6 entries, found 5",
    **{
        MARKOV.replace("4", bad): f":8: factor 1, entry 3: {WEIGHT} '{bad}'"
        for bad in ("-0.5", "nan", "inf", "1e999", "0,5", "x")
    },
    "MARKOV 1 1 1 0 1 1e-400": (
        f":1: factor 0, entry 0: {WEIGHT} '1e-400', which is too small for float64"
    ),
}
FG_REFUSALS = {
    "": ": file ends before the number of factors",
    "MARKOV": ":1: expected the number of factors, found 'MARKOV'",
    FG.replace("5 5", "6 5"): ":9: factor 0 has 6 entries, but lists index 6",
    FG.replace("5 5", "1 5"): ":9: factor 0 lists index 1 twice",
    FG.replace("5 5", "5 -1"): f":9: factor 0, entry 5: {WEIGHT} '-1'",
    FG.replace("1 2", "1 x"): f":8: factor 0, entry 1: {WEIGHT} 'x'",
    FG.replace("1 2", "x 2"): ":8: expected an index of factor 0, found 'x'",
    FG.replace("7 3", "7 7"): ":4: factor 0 names label 7 twice",
    FG.replace("7 3", "7 0.5"): ":4: expected a label of factor 0, found '0.5'",
    FG.replace("2 3", "0 3"): ":5: label 7 has 0 states",
    FG[:-2]: ": file ends inside the table of factor 0: expected 3 entries, found 2",
    "2 / 1 7 2 0 / 1 7 3 0": ":3: label 7 has 2 states in factor 0 and 3 in factor 1",
    "1 2 0 1 99999 99999 0": ": the tables have 1e+10 entries, the limit is 67108864",
}
LG_REFUSALS = {
    f"MARKOV 1 2 1 1 0 2 -1 {bad}": (
        f":1: factor 0, entry 1: expected a logarithm that is finite or -inf, found '{bad}'"
    )
    for bad in ("inf", "nan")
}
EVIDENCE_REFUSALS = {
    "": ": file ends before the number of observations",
    "3 0 1 1 2": ": evidence declares 3 observations, found 4 numbers after the count;"
    " expected a variable and its state for each",
    "2 / 1 0 1 / 1 1 1": ": evidence holds 2 samples, expected one",
    "2 / 1 0 1 / 0": ": evidence holds 2 samples, expected one",
    "1 / 9 0": ":2: evidence names variable 9, but there are 2 variables",
    "1 1 / 3": ":2: variable 1 has 3 states, but is observed in state 3",
    "2 / 1 0 / 1 2": ":3: variable 1 is observed in states 0 and 2",
    "1 1 -1": ":1: expected a variable or a state, found '-1'",
}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (name, *case)
        for name, cases in (
            ("x.uai", UAI_REFUSALS),
            ("x.fg", FG_REFUSALS),
            ("x.evid", EVIDENCE_REFUSALS),
            ("x.LG", LG_REFUSALS),
        )
        for case in cases.items()
    ],
)
def test_refusals(saved, name, content, message):
    model = [saved("good.uai", MARKOV)] if name == "x.evid" else []
    with pytest.raises(ValueError) as caught:
        jp.read_model(*model, saved(name, content))
    assert str(caught.value) == name + message


def test_the_layout_settles_evidence_that_fits_both_readings(saved):
    model = jp.read_model(saved("x.uai", MARKOV), saved("x.evid", "2 / 1 0 / 0 0"))
    assert model.evidence.tolist() == [0, 0]


def test_another_encoding_is_named(saved):
    with pytest.raises(ValueError, match="not UTF-8 text"):
        jp.read_model(saved("x.uai", MARKOV.encode("utf-16")))


def test_a_fault_deep_in_a_file_has_its_line(saved):
    weights = ["0.123456"] * 50_000
    weights[41_000] = "oops"
    with pytest.raises(ValueError, match="x.uai:41002: factor 0, entry 41000: .* 'oops'"):
        jp.read_model(saved("x.uai", "MARKOV 1 50000 1 1 0 50000/" + "/".join(weights)))


def test_a_file_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(storage, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(ValueError, match="x.uai: larger than 1 MiB"):
        jp.read_model(saved("x.uai", b" " * (2**20 + 1)))


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("XZ", lzma), ("bz2", bz2)])
def test_compressed_files(saved, monkeypatch, suffix, module):
    def packed(name, content):
        return saved(f"{name}.{suffix}", module.compress(content.replace("/", "\n").encode()))

    model = jp.read_model(packed("x.fg", FG), packed("x.evid", "1 1 0"))
    assert law(model)[0] == pytest.approx(1)
    assert jp.read_query(packed("x.query", "1 1"), model).tolist() == [1]
    assert jp.read_result(saved(f"plain.{suffix}", "MAP 1 4")).value.tolist() == [4]
    with pytest.raises(ValueError, match=f"cut: a damaged .{suffix.lower()} file"):
        jp.read_model(saved("cut", module.compress(MARKOV.encode())[:-9]))

    monkeypatch.setattr(storage, "_KEPT_UNMEASURED", 2**18)
    monkeypatch.setattr(storage, "MAX_FILE_BYTES", 2**25)
    assert law(jp.read_model(packed("long.uai", " " * 2**19 + MARKOV)))[0] == pytest.approx(36)
    # A file may hold several compressed streams.
    bomb = saved("bomb", module.compress(b" " * 2**18) * 2**10)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="bomb: larger than 32 MiB when unpacked"):
            jp.read_model(bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "q: file ends before the number of variables in the query"),
        ("2 0", "q: the query declares 2 variables, found 1"),
        ("2 0 / 2", "q:2: the query names variable 2, but there are 2 variables"),
        ("2 0 / 0", "q:2: the query names variable 0 twice"),
        ("2 / rain / 0", "q:2: the model has no names, so expected a number, not 'rain'"),
    ],
)
def test_refused_queries(saved, content, message):
    with pytest.raises(ValueError) as caught:
        jp.read_query(saved("q", content), jp.Model([], [2, 2], []))
    assert str(caught.value) == message


def test_a_marginal_map_result_pairs_variables_with_states(saved):
    assert jp.read_result(saved("x", "MMAP / 2 5 1 3 0")) == ("MMAP", {5: 1, 3: 0})
    jp.write_result("x.gz", "MMAP", {np.int64(5): 1, 3: 0})
    assert gzip.decompress(Path("x.gz").read_bytes()) == b"MMAP\n2 5 1 3 0\n"


@pytest.mark.parametrize(
    ("content", "value"),
    [
        ("PR / 1.556303", 3.583519),
        ("PR / 1 / 1.556303", 3.583519),
        ("PR / 1", math.log(10)),
        ("PR / 7 / -BEGIN- / 1 / 1.556303", 3.583519),
        ("MAR / 2 2 .25 .75 1 1", [0.25, 0.75, 1]),
        ("MAR / 1 / 2 2 .25 .75 1 1", [0.25, 0.75, 1]),
        ("MAP / 2 1 2", [1, 2]),
        ("mpe / 1 / 2 0 0 / -BEGIN- / 1 / 2 1 2", [1, 2]),
    ],
)
def test_results(saved, content, value):
    task, found = jp.read_result(saved("x.out", content))
    assert task == content.split()[0].upper()
    np.testing.assert_allclose(np.concatenate(found) if task == "MAR" else found, value, rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Z 1", "x:1: expected PR, MAR, MAP, MPE or MMAP, found 'Z'"),
        ("PR / 2 / 1.5 / 2.5", "x: the result holds 2 samples, expected one"),
        ("PR / nan", "x:2: expected log10 Z, found 'nan'"),
        ("MAR / 1 2 0.5", "x: file ends before a probability of variable 0"),
        ("MAR / 1 2 0.5 1.5", "x:2: expected a probability of variable 0, found '1.5'"),
        ("MMAP / 2 1 0 / 1 1", "x:3: the result names variable 1 twice"),
        ("MAP / 2 1 2 / 3", "x:3: expected the end of the solution, found '3'"),
    ],
)
def test_refused_results(saved, content, message):
    with pytest.raises(ValueError) as caught:
        jp.read_result(saved("x", content))
    assert str(caught.value) == message


def damaged(content, random):
    odd = [
        "0",
        "1",
        "2",
        "3",
        "-1",
        "1e9",
        "1e18",
        "1e308",
        "0.5",
        "nan",
        "#",
        "/",
        "\0",
        "-BEGIN-",
    ]
    tokens = content.split()
    for _ in range(random.integers(1, 4)):
        at = random.integers(len(tokens) + 1)
        tokens[at : at + random.integers(3)] = random.choice(odd, random.integers(3))
    data = bytearray(" ".join(tokens).replace("/", "\n").encode())
    if data and random.random() < 0.3:
        data[random.integers(len(data))] = random.integers(256)
    return random.bytes(30) if random.random() < 0.05 else bytes(data)


@pytest.mark.parametrize(
    ("name", "content", "read"),
    [
        ("x.uai", MARKOV, jp.read_model),
        ("x.fg", "2" + FG[1:] + " / 1 3 3 2 0 1 2 1", jp.read_model),
        ("x.evid", "1 / 2 0 1 1 2", lambda path: jp.read_model("good.uai", path)),
        ("x.MAR", "MAR / 1 / 2 2 .25 .75 1 1", jp.read_result),
        ("x.MAP", "MAP / 2 1 2", jp.read_result),
        ("x.MMAP", "MMAP / 2 1 2 0 1", jp.read_result),
        ("x.query", "2 1 0", lambda path: jp.read_query(path, jp.Model([], [2] * 4, []))),
        ("x.PR", "PR / 1 / 2.5", jp.read_result),
    ],
)
def test_any_bytes_give_an_answer_or_one_line(saved, name, content, read):
    saved("good.uai", MARKOV)
    random, refused = np.random.default_rng(0), 0
    tracemalloc.start()
    try:
        for _ in range(600):
            with warnings.catch_warnings(action="error"):
                warnings.filterwarnings("ignore", ".*ignored the tokens")
                try:
                    read(saved(name, damaged(content, random)))
                except ValueError as error:
                    refused += 1
                    assert str(error).startswith(f"{name}:") and str(error).isprintable()
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert 100 < refused < 590


@pytest.mark.filterwarnings("ignore:.*ignored the tokens")
def test_real_files_have_their_published_counts(real_models):
    for name, record in json.loads((real_models / "reference.json").read_text()).items():
        evidence = real_models / f"{name}.evid"
        evidence, order = evidence if evidence.exists() else None, {"dog.uai": "uai"}.get(name)
        model = jp.read_model(real_models / name, evidence, table_order=order)
        counts = len(model.states), sum(map(len, model.scopes)), (model.evidence >= 0).sum()
        assert counts == (record["variables"], record["factors"], record["observed"]), name
        assert "labels" not in record or model.labels.tolist() == record["labels"]
