import dataclasses
import json
import math
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import jaxpot as jp
from jaxpot.cli import main

pytestmark = pytest.mark.usefixtures("quick_compilation")

MARKOV = "MARKOV 2 2 3 2 1 0 2 0 1 2 1 2 6 1 2 3 4 5 6"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.uai").write_text(MARKOV)
    (tmp_path / "x.evid").write_text("1 1 2")
    (tmp_path / "x.query").write_text("1 0")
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
        "bounds": pytest.approx([math.log(15)] * 2),
        "standard_error": None,
        "method": mock.ANY,
        "marginals": [pytest.approx([0.2, 0.8]), [0, 0, 1]],
        "exact": True,
        "converged": True,
        "steps": 0,
        "residual": 0,
    }


def test_json_of_the_most_probable_state_has_every_field(run):
    found, sums = (json.loads(run(f"x.uai --json --task {task}")[1]) for task in ("MAP", "MAR"))
    best = pytest.approx(math.log(12))
    assert found == sums | {"state": [1, 2], "log_weight": best, "bound": best, "optimal": True}


def test_marginal_map_sums_the_other_variables(run, tmp_path):
    (tmp_path / "x.uai").write_text("MARKOV 2 2 3 1 2 0 1 6 5 0 0 2 3 4")
    assert run("x.uai --query x.query")[:2] == (0, "MMAP\n1 0 1\n")
    found = json.loads(run("x.uai --query x.query --json --output x.MMAP.gz")[1])
    assert (found["query"], found["state"], found["exact"]) == ([0], [1], True)
    assert found["log_weight"] == found["bound"] == pytest.approx(math.log(9))
    assert jp.read_result("x.MMAP.gz") == ("MMAP", {0: 1})


def test_observations_by_number_join_the_evidence(run):
    found = json.loads(run("x.uai --evidence x.evid --observe 0=0 --observe 1=2 --json")[1])
    assert found["log_partition"] == pytest.approx(math.log(3))


def test_names(run, monkeypatch):
    names = {"a=b": [">=7", "<7"], "die": ["1", "2", "3"]}
    model = dataclasses.replace(jp.read_model("x.uai"), names=names)
    monkeypatch.setattr(jp, "read_model", lambda *_, **__: model)
    found = json.loads(run("x --observe a=b=>=7 --observe die=1 --task MAP --json")[1])
    assert (found["names"], found["assignment"]) == (names, {"a=b": ">=7", "die": "1"})
    assert found["state"] == [0, 0]
    assert run("x --observe 0=1 --task MAP")[1] == "MAP\n2 1 2\n"
    assert "no state named '0'" in run("x --observe die=0")[2]
    assert "did you mean 'die'" in run("x --observe dice=1")[2]


def test_the_order_of_the_tables_can_be_chosen(run, tmp_path):
    (tmp_path / "x.uai").write_text("BAYES 2 2 2 2 1 0 2 0 1 2 .25 .75 4 .9 .4 .1 .6")
    for option, z in (("", 1), (" --table-order uai", 0.85)):
        _, out, err = run(f"x.uai --json{option}")
        assert math.exp(json.loads(out)["log_partition"]) == pytest.approx(z)
        assert ("pgmpy's order" in err) == (not option)


@pytest.fixture
def scripted(monkeypatch):
    """Make `infer` give estimates of ln Z in turn, and call the functions that come between."""

    def script(*steps, infer=jp.infer):
        def scripted_infer(model, on_answer, **options):
            solution = exact = infer(model)
            for step in steps:
                if callable(step):
                    step()
                else:
                    solution = dataclasses.replace(exact, exact=False, method="guessing", **step)
                    on_answer(solution)
            return solution

        monkeypatch.setattr(jp, "infer", scripted_infer)

    return script


def estimate(value, lower=0.0, upper=9.0, **others):
    return {"log_partition": value, "bounds": (lower, upper), **others}


def interrupt():
    raise KeyboardInterrupt  # Not a real SIGINT, which a job in the background ignores.


def test_each_better_answer_replaces_the_file(run, scripted):
    seen = []

    def look():
        seen.append(jp.read_result("x.PR").value)

    scripted(estimate(1.0), look, estimate(2.0, standard_error=0.125), look)
    status, _, err = run("x.uai --output x.PR")
    assert status == 0 and seen == pytest.approx([1, 2])
    assert (
        err == "jaxpot: approximate by guessing; ln Z = 2 (standard error 0.12), between 0 and 9\n"
    )


@pytest.mark.skipif(os.name != "posix", reason="named pipes")
def test_a_pipe_gets_only_the_last_answer(run, scripted):
    scripted(estimate(1.0), estimate(math.log(100)))
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert run("x.uai --task PR --output pipe")[0] == 0
        assert pipe.read() == "PR\n2.0\n"


def test_ctrl_c_gives_the_best_answer_so_far(run, scripted):
    scripted(estimate(1.0), estimate(math.log(100)), interrupt, estimate(3.0))
    status, out, err = run("x.uai --task PR")
    assert (status, out) == (130, "PR\n2.0\n") and err.startswith("jaxpot: interrupted; approx")
    scripted(interrupt)
    assert run("x.uai") == (130, "", "jaxpot: interrupted before the first answer\n")
    assert json.loads(run("x.uai --task MAP --json")[1])["state"] == [1, 2]


def test_bounds_alone_are_an_answer(run, scripted):
    scripted(estimate(9.0, -math.inf, status=np.int32(jp.Status.BOUNDS_ONLY)))
    status, out, err = run("x.uai --json")
    assert status == 0 and "not converged" in err and "Z may be 0" in err
    assert json.loads(out)["bounds"] == [None, 9]


def test_a_proof_that_z_is_0_withdraws_the_estimate(run, scripted, tmp_path):
    scripted(estimate(9.0, -math.inf), estimate(-math.inf, -math.inf, -math.inf))
    assert run("x.uai --output x.PR")[0] == 2 and not (tmp_path / "x.PR").exists()


def test_the_seconds_include_reading_and_are_shared(run, monkeypatch):
    clock, given = [0.0], []

    def taking(seconds, function):
        def slow(*arguments, **options):
            given.append(options.pop("seconds", None))
            clock[0] += seconds
            return function(*arguments, **options)

        return slow

    for module in "jaxpot.cli", "jaxpot.cli.running":
        monkeypatch.setattr(f"{module}.time", mock.Mock(monotonic=lambda: clock[0]))
    for name, seconds in ("read_model", 2), ("infer_most_probable", 3), ("infer", 0):
        monkeypatch.setattr(jp, name, taking(seconds, getattr(jp, name)))
    assert run("x.uai --task MAP --json --seconds 10")[0] == 0
    assert given == [None, 4, 5]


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
    lower, upper = json.loads(out)["bounds"]
    assert lower <= 4.3612043 and upper >= 4.3612041 and f"and {upper:.10g}" in err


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
        ("x.uai --seconds nan", "expected a positive number of seconds"),
        ("x.uai --observe 1", "expected VARIABLE=STATE"),
        ("x.uai --observe rain=yes", "--observe rain=yes: the model has no names"),
        ("x.uai --evidence x.evid --observe 1=0", "variable 1 is observed in states 2 and 0"),
        ("x.uai --task MMAP", "needs --query"),
        ("x.uai --task PR --query x.query", "--query is for the task MMAP"),
        ("x.uai --query x.query --budget 8", "neither --clusters nor --budget"),
        ("x.uai --query x.query --output x.query", "would overwrite an input"),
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
