import dataclasses
import json
import math
import subprocess
import sys

import numpy as np
import pytest

import jaxpot as jp
from jaxpot.cli import main

MARKOV = "MARKOV 2 2 3 2 1 0 2 0 1 2 1 2 6 1 2 3 4 5 6"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.uai").write_text(MARKOV)
    (tmp_path / "x.evid").write_text("1 1 2")
    (tmp_path / "zero.uai").write_text("MARKOV 1 2 1 1 0 2 0 0 leftover")
    (tmp_path / "bad.uai").write_text("network")
    jp.write_model("loop.uai", jp.Model(*jp.ising(jp.lattice(4, periodic=True), 0.8, 0.2)))

    def run(line):
        try:
            status = main(["infer", *line.split(" ")])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_json(run):
    status, out, err = run("x.uai --evidence x.evid --json")
    assert (status, err) == (0, "jaxpot: exact; ln Z = 2.708050201\n")
    assert json.loads(out) == {
        "log_partition": pytest.approx(math.log(15)),
        "marginals": [pytest.approx([0.2, 0.8]), [0, 0, 1]],
        "exact": True,
        "converged": True,
        "steps": 0,
        "residual": 0,
    }


def test_json_of_the_most_probable_state_has_every_field(run):
    found, sums = (json.loads(run(f"x.uai --json --task {task}")[1]) for task in ("MAP", "MAR"))
    assert found == sums | {"state": [1, 2], "log_weight": pytest.approx(math.log(12))}


def test_an_output_that_cannot_be_written_is_refused_before_the_run(run, monkeypatch):
    monkeypatch.setattr("os.access", lambda *_: False)
    assert run("bad.uai --output x.MAR") == (2, "", "jaxpot: x.MAR: no permission to write there\n")


@pytest.mark.parametrize(
    ("task", "numbers"),
    [
        ("PR", [1.556303]),
        ("MAR", [2, 2, 1 / 6, 5 / 6, 3, 1 / 4, 1 / 3, 5 / 12]),
        ("MAP", [2, 1, 2]),
    ],
)
def test_each_task_in_the_uai_format(run, tmp_path, task, numbers):
    _, out, _ = run(f"x.uai --task {task.lower()}")
    assert out.split()[0] == task
    np.testing.assert_allclose(np.array(out.split()[1:], float), numbers, rtol=1e-6)
    assert run(f"x.uai --output x.{task}")[:2] == (0, "")
    assert (tmp_path / f"x.{task}").read_text() == out


@pytest.mark.parametrize(
    ("option", "log_partition"),
    [("--clusters bethe", 4.2654113), ("--clusters loops:4", 4.3612042), ("--budget 8", 4.3612042)],
)
def test_a_choice_of_clusters_turns_exact_inference_off(run, option, log_partition):
    status, out, err = run(f"loop.uai {option} --json")
    assert status == 0 and "approximate (converged" in err and not json.loads(out)["exact"]
    assert json.loads(out)["log_partition"] == pytest.approx(log_partition)
    assert f" by {json.loads(out)['method']};" in err


def test_no_convergence_exits_1_and_writes_no_result(run, tmp_path):
    line = "loop.uai --clusters bethe --max-steps 2"
    status, out, err = run(line)
    assert (status, out) == (1, "") and "not converged" in err
    status, out, _ = run(f"{line} --json --output out")
    assert status == 1 and not json.loads(out)["converged"] and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "cause"), [("ILL_CONDITIONED", "critical point"), ("METASTABLE", "one single state")]
)
def test_a_failure_of_another_kind_is_named(run, monkeypatch, name, cause):
    def failing(*model, **options):
        return dataclasses.replace(jp.solve(*model, **options), status=np.int32(jp.Status[name]))

    monkeypatch.setattr("jaxpot.elimination.ladder.diffusion.solve", failing)
    status, out, err = run("loop.uai --clusters bethe --json")
    assert (status, json.loads(out)["status"]) == (1, name) and cause in err
    with pytest.raises(jp.ConvergenceError, match=f"{cause}.* other clusters"):
        jp.infer(jp.read_model("loop.uai"), "bethe")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.uai", "missing.uai: No such file"),
        ("new\nline.uai", "new\\nline.uai: No such file"),
        (".", ".: Is a directory"),
        ("bad.uai", "bad.uai:1: expected MARKOV or BAYES"),
        ("x.uai --evidence x.uai", "expected the number of observations"),
        ("zero.uai", "zero.uai: no state has positive weight"),
        ("zero.uai --task MAP", "zero.uai: no state has positive weight"),
        ("zero.uai --clusters bethe --json", "zero.uai: no state has positive weight"),
        ("x.uai --clusters loops:2", "expected bethe, or loops:K"),
        ("x.uai --budget 0", "expected a whole number"),
        ("x.uai --budget 8 --clusters bethe", "not allowed with"),
        ("x.uai --output ./x.uai", "would overwrite an input"),
        ("x.uai --output nowhere/x.MAR", "there is no directory nowhere"),
    ],
)
def test_bad_input_exits_2_with_one_line(run, tmp_path, line, message):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert (tmp_path / "x.uai").read_text() == MARKOV


def test_a_warning_takes_one_line(run, tmp_path):
    (tmp_path / "x.uai").write_text(f"{MARKOV} 7")
    assert run("x.uai")[2].startswith("jaxpot: warning: x.uai:1: ignored the tokens after the last")


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["infer", "--help"]])
def test_help_does_not_import_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "jaxpot", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "jaxpot" in done.stdout and "argparse" in done.stderr and " jax\n" not in done.stderr
