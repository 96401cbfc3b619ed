import os

import numpy as np
import pytest

import jaxpot as jp
from jaxpot.models.storage import write_atomically
from tests.inference.by_hand import enumerated


def law(model):
    evidence = {v: s for v, s in enumerate(model.evidence) if s >= 0}
    return enumerated(model.scopes, model.states, model.energies, evidence=evidence)


def awkward_model(scale):
    """Unsorted and repeated scopes, zeros, a constant, one state, and a variable in no factor."""
    random = np.random.default_rng(0)
    scopes = [[[2, 0], [2, 0]], [[1, 3, 2]], np.empty((1, 0), int), np.empty((0, 2), int)]
    energies = [scale * random.normal(size=s) for s in [(2, 3, 2), (1, 1, 4, 3), (1,), (0, 2, 2)]]
    energies[0][0, 1, 0] = np.inf
    return jp.Model(scopes, [2, 1, 3, 4, 5], energies, {3: 2}, labels=[1, 5, 6, 20, 21])


@pytest.mark.parametrize("suffix", [".uai", ".fg", ".LG", ".uai.gz", ".fg.xz", ".lg.BZ2"])
@pytest.mark.parametrize("scale", [1, 5000])
@pytest.mark.parametrize("evidence_apart", [False, True])
def test_a_model_reads_back_with_the_same_law(tmp_path, suffix, scale, evidence_apart):
    model, path = awkward_model(scale), tmp_path / f"x{suffix}"
    evidence = tmp_path / f"x.evid{suffix}" if evidence_apart else None
    jp.write_model(path, model, evidence)
    again = jp.read_model(path, evidence)
    for found, expected in zip(law(again), law(model), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-10)
    assert again.evidence[3] == (2 if evidence_apart else -1)
    assert ".fg" not in suffix or again.labels.tolist() == [1, 5, 6, 20, 21]


@pytest.mark.parametrize(
    ("name", "scale", "message"),
    [("x.uai", 1e6, "x.uai: an energy of size"), ("x.txt", 1, "must end in .uai or .fg")],
)
def test_a_refused_model_leaves_the_old_file(tmp_path, name, scale, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=message):
        jp.write_model(tmp_path / name, awkward_model(scale))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_model_is_not_replaced_unless_its_evidence_can_be_saved(tmp_path):
    (tmp_path / "x.uai").write_text("old")
    with pytest.raises(FileNotFoundError, match="nowhere/x.evid"):
        jp.write_model(tmp_path / "x.uai", awkward_model(1), tmp_path / "nowhere" / "x.evid")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def pieces():
        yield "new" * 100_000
        raise KeyboardInterrupt

    (tmp_path / "x").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_atomically({tmp_path / "x": pieces()})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(os.name != "posix", reason="links and modes")
def test_a_write_keeps_links_and_permissions(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    jp.write_result(tmp_path / "link", "MAP", [1, 2])
    assert (tmp_path / "real").read_text() == "MAP\n2 1 2\n"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_pr_files_hold_the_decimal_logarithm(tmp_path):
    jp.write_result(tmp_path / "x.PR", "PR", np.log(1000))
    assert float((tmp_path / "x.PR").read_text().split()[1]) == pytest.approx(3)


@pytest.mark.parametrize(
    ("task", "value"),
    [("PR", np.nan), ("MAR", [[np.nan]]), ("MAP", [-1]), ("MAP", [0.5]), ("Z", 1)],
)
def test_a_result_that_is_no_answer_is_not_written(tmp_path, task, value):
    with pytest.raises(ValueError):
        jp.write_result(tmp_path / "x", task, value)
    assert not list(tmp_path.iterdir())


def test_only_a_model_is_written(tmp_path):
    with pytest.raises(TypeError, match="expected a Model"):
        jp.write_model(tmp_path / "x.uai", ([], 2, []))
