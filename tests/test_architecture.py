"""Imports point one way, and only `_backend` knows the platform and JAX's unstable parts."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.glob("jaxpot/**/*.py"))
}
TREES = {name: ast.parse(path.read_text(encoding="utf-8")) for name, path in FILES.items()}

BACKEND_KNOWLEDGE = re.compile(
    r"^jax\.(experimental|extend|interpreters|_src|lib)\b|^jaxlib\b|^(equinox|eqx)\.internal\b"
    r"|^jax\.(__version__|__version_info__|version|default_backend)\b"
    r"|\.(platform|platform_dependent|device_kind|optimization_barrier|compiler_options)$"
)


def imports(module):
    """The dotted names that a module imports, at any depth of its code."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def imported_files(module):
    for name in imports(module):
        if name.startswith("jaxpot"):
            yield name if name in FILES else name.rpartition(".")[0]


def part_of(module):
    return [*module.split("."), "__init__"][1]


def test_no_file_imports_itself_through_others():
    graph = {module: set(imported_files(module)) for module in FILES if module != "jaxpot"}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_parts_import_what_the_architecture_page_says():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([a-z]\w*)/` \|.*\|([\w, ]*)\|$", page, re.MULTILINE)
    table = {part: re.findall(r"\w+", others) for part, others in rows}
    parts = {path.parent.name for path in ROOT.glob("jaxpot/[a-z]*/__init__.py")}
    assert set(table) == parts - {"plot", "cli"}
    graphlib.TopologicalSorter(table).prepare()

    def allowed(part):
        return {part}.union(*map(allowed, table.get(part, ())))

    for module in FILES:
        if part_of(module) not in ("plot", "cli", "__init__", "__main__"):
            used = set(map(part_of, imported_files(module))) & parts
            assert used <= allowed(part_of(module)), module


def test_the_backend_imports_nothing_else_of_the_package():
    for module in FILES:
        if part_of(module) == "_backend":
            assert set(map(part_of, imported_files(module))) <= {"_backend"}, module


def test_only_the_backend_knows_the_platform():
    def names(module):
        yield from imports(module)
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.Attribute):
                yield ast.unparse(node)
            elif isinstance(node, ast.keyword):
                yield f".{node.arg}"

    found = {
        module: sorted(set(filter(BACKEND_KNOWLEDGE.search, names(module))))
        for module in FILES
        if part_of(module) != "_backend"
    }
    assert {module: names for module, names in found.items() if names} == {}
