"""The benchmark command."""

from tests.test_programs import ROOT, run


def test_every_benchmark_suite_runs_and_has_its_table_in_the_docs(tmp_path):
    printed = run("-m", "benchmarks", "--quick", folder=tmp_path)
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    for suite in (ROOT / "benchmarks" / "suites").glob("[a-z]*.py"):
        assert f"\n{suite.stem}, jax" in printed
        assert f"<!-- {suite.stem} -->" in page
