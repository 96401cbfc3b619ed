"""The benchmark command: its meters, its verdicts, and what it writes."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import beside, gpu_cost, meters, page, real_models, results, tables
from benchmarks.harness import Race, close_to
from benchmarks.suites import budget, exact, scaling, sweeps
from tests import quick

SUITES = [path.stem for path in (meters.ROOT / "benchmarks" / "suites").glob("[a-z]*.py")]


@pytest.mark.programs
def test_every_suite_runs_and_has_its_place_in_the_docs(tmp_path):
    settings = quick.ENVIRONMENT | {"PYTHONPATH": str(meters.ROOT)}
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--quick"],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for suite in SUITES:
        assert f"\n{suite}, jax" in done.stdout
        assert f"<!-- {suite} -->" in page.PAGE.read_text(encoding="utf-8")


@pytest.fixture
def taking(monkeypatch):
    """Makes calls that advance a clock of the test's own."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def call(seconds, answer=1.0):
        now[0] += seconds
        return answer

    return lambda *arguments: functools.partial(call, *arguments)


@pytest.mark.parametrize("cold", [False, True])
def test_a_race_is_against_the_fastest_peer(taking, cold):
    peers = {"slow": taking(0.5), "absent": None, "fast": taking(0.3)}
    row = results.plain(Race(taking(0.1), peers, close_to(0), 4, repeats=2, cold=cold).run())
    assert (row["peer"], row["ratio"], row["spread"]) == ("fast", 3, [3, 3])
    assert tables.cells(row)["target"] == "4x, **missed**"
    assert tables.cells(row)["note"] == "absent missing"


def test_a_target_without_its_peer_is_not_met(taking):
    row = results.plain(Race(taking(0.1), {"absent": None}, close_to(0), 2).run())
    assert results.verdict(row) == "unmeasured"


@pytest.mark.parametrize("answers", [(1.0, 1.1), (np.nan, np.nan)])
def test_answers_must_agree(taking, answers):
    with pytest.raises(AssertionError):
        Race(taking(1, answers[0]), {"peer": taking(1, answers[1])}, close_to(0.01)).run()


def test_compile_time_counts_nested_tracing_once_and_leaves_out_the_rest():
    inner = jax.jit(lambda x: time.sleep(0.3) or x + 1)
    outer = jax.jit(lambda x: inner(x))
    outer(1.0)
    seconds, compiling, _ = meters.from_scratch(lambda: time.sleep(0.1) or outer(1.0))
    assert 0.3 <= compiling <= seconds - 0.09


@pytest.mark.parametrize("ones", [np.ones, jax.jit(jnp.ones, static_argnums=(0, 1))])
def test_peak_memory_sees_memory_that_the_allocator_reuses(ones):
    pytest.importorskip("memray")

    def call():
        return jax.block_until_ready(ones(2_000_000, np.float32)).size

    for _ in range(4):
        call()
    assert meters.peak_memory(call)[0] == pytest.approx(8e6, rel=0.15)


@pytest.mark.parametrize("earlier_peak", [0, 10**9])
def test_peak_memory_adds_an_accelerators(monkeypatch, earlier_peak):
    pytest.importorskip("memray")
    stats = {"bytes_in_use": 10**7, "peak_bytes_in_use": earlier_peak}
    device = types.SimpleNamespace(memory_stats=stats.copy)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])

    def call():
        stats.update(bytes_in_use=11 * 10**7, peak_bytes_in_use=max(earlier_peak, 11 * 10**7))
        time.sleep(0.3)
        stats.update(bytes_in_use=10**7)

    assert meters.peak_memory(call)[0] == pytest.approx(1e8, rel=0.05)


def test_growth_is_large_over_small(taking):
    row = results.plain(scaling.Growth(lambda size: taking(size**2 / 100), 2).run())
    assert (row["time_growth"], results.verdict(row)) == (100, "missed")


@pytest.mark.parametrize("suite", [budget, exact])
def test_missing_models_are_reported(monkeypatch, suite):
    monkeypatch.setattr(real_models, "references", dict)
    row = dict(suite.cases(False))["real models"]().run()
    assert tables.cells(row)["note"] == "../shared/models missing"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Runs `sweeps --write` on a copy of the page, with cases whose ratios are given."""
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(page, "PAGE", tmp_path / "performance.md")
    shutil.copy(meters.ROOT / "docs" / "performance.md", page.PAGE)
    setup = results.setup() | {"device": "cpu"}

    def case(ratio):
        row = {"peer": "PGMax", "ratio": float(ratio), "at_least": {"ratio": 4}}
        return types.SimpleNamespace(run=lambda: row)

    def write(ratios, *options, **changes):
        cases = [(f"Bethe, {name}", functools.partial(case, x)) for name, x in ratios.items()]
        monkeypatch.setattr(sweeps, "cases", lambda quick: cases)
        monkeypatch.setattr(results, "setup", lambda: setup | {"jax": "0.12.2"} | changes)
        failed = command.main(["sweeps", "--write", *options])
        return failed, page.PAGE.read_text(encoding="utf-8")

    return write


def test_writing_merges_rows_and_versions(write, tmp_path):
    write({"a": 2, "b": 50})
    write({"a": 5, "b": 5}, "--match", "a$", jax="0.10.2")
    failed, text = write({"a": 99, "b": 72}, "--match", "b$")
    assert not failed
    assert "| Bethe, a | PGMax | 2x | 4x, **missed** | 5x |" in text
    assert "| Bethe, b | PGMax | 72x | 4x |  |" in text
    assert "| Bethe, geometric mean |  | 12x | 8x |  |" in text
    assert "| sweeps | 2 of 3 | 2x to 72x | 1 of 1 |" in text
    assert "jax 0.10.2 on Python" in text
    assert "(images/speed.svg)" in text
    assert "Bethe sweeps" in (tmp_path / "images" / "speed.svg").read_text(encoding="utf-8")


def test_a_failed_case_keeps_the_others_and_fails_the_command(write):
    failed, text = write({"a": "no number", "b": 50})
    assert failed == ["sweeps: Bethe, a"]
    assert "failed: ValueError" in text
    assert "| Bethe, b | PGMax | 50x |" in text
    assert "| Bethe, geometric mean |  |  | 8x, unmeasured |" in text


def test_rows_of_different_machines_do_not_mix(write, tmp_path):
    write({"a": 2, "b": 3})
    failed, _ = write({"a": 9, "b": 9}, "--match", "a$", hardware="another")
    saved = json.loads((tmp_path / "results" / "cpu-jax-0.12" / "sweeps.json").read_bytes())
    assert failed == ["sweeps"]
    assert [row["ratio"] for row in saved["rows"]] == [2, 3]


@pytest.mark.thorough
def test_the_other_side_of_a_comparison_imports_the_other_checkout(tmp_path):
    (tmp_path / "jaxpot").mkdir()
    (tmp_path / "jaxpot" / "__init__.py").write_text("read_model = lambda _: bytearray(10**8)")
    (row,) = beside.compare_suite("reading", tmp_path, quick=True, match="")
    ours, theirs = row["figures"]["bytes"]
    assert ours < 1e7 and theirs == pytest.approx(1e8, rel=0.05)


def test_a_comparison_takes_each_sides_best_and_ignores_noise():
    ours = [{"seconds": x, "compile_seconds": 3, "bytes": 9e5, "sweeps": 12} for x in (5, 1.1)]
    theirs = [{"seconds": x, "compile_seconds": 4, "bytes": 1e3, "sweeps": 10} for x in (1, 2)]
    assert beside.misses(beside.compare(ours, theirs)) == ["sweeps"]
    ours[0]["at_most_beside"] = {"compile_seconds": 0.5}
    assert beside.misses(beside.compare(ours, theirs)) == ["compile_seconds", "sweeps"]


def test_a_worse_figure_fails_the_comparison_and_is_written(write, monkeypatch):
    rows = [
        {"work": f"sweeps: {name}"} | beside.compare([{"seconds": ours}], [{"seconds": 2}])
        for name, ours in [("a", 1), ("b", 3)]
    ]
    monkeypatch.setattr(beside, "compare_suite", lambda *_: rows)
    failed, text = write({}, "--beside", str(meters.ROOT))
    assert failed == ["sweeps: b | time 3 s / 2 s = 1.5x, missed"]
    assert "| sweeps | 0.5x to 1.5x |" in text
    assert "| sweeps: b | time 3 s / 2 s = 1.5x, **missed** |" in text


def test_the_usual_path_takes_the_cheaper_branch_in_every_pass(monkeypatch):
    def part(kind, kernels, *inside):
        figures = {"kernels": kernels, "bytes": 10 * kernels, "callbacks": 0, "memory": 0}
        return types.SimpleNamespace(kind=kind, inside=inside, **figures)

    choice = part("branch", 1, part("loop", 1)), part("branch", 3)
    program = part("program", 1, part("loop of 5", 2, *choice, *choice[::-1]), part("loop", 7))
    monkeypatch.setattr(gpu_cost, "_compiler", lambda: lambda function: program)
    found = gpu_cost.usual_path(None)
    assert [found[name] for name in ("kernels", "waits", "open_loops")] == [48, 11, 1]


def test_waits_are_counted_as_they_happen():
    def double_until_100(x):
        x = jax.lax.while_loop(lambda x: x < 100, lambda x: 2 * x, x)
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.cond(x > 0, abs, abs, x), x)

    assert gpu_cost.waits_when_run(double_until_100, 10) == (5 + 3, 160)


def test_figures_keep_three_digits():
    assert [tables.duration(x) for x in (0.00012345, 0.99996, 1234)] == [
        "0.123 ms",
        "1 s",
        "1,230 s",
    ]
    assert [tables.size(x) for x in (1500, 999_900, 4e9)] == ["1.5 kB", "1 MB", "4 GB"]
