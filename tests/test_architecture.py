"""Imports point the way that docs/architecture.md says."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def direct_imports():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)/` \|.*\|([\w, ]*)\|$", page, re.MULTILINE)
    return {part: re.findall(r"\w+", imports) for part, imports in rows}


def allowed(part, table):
    return {part}.union(*(allowed(other, table) for other in table.get(part, ())))


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield from re.findall(r"^jaxpot\.(\w+)", prefix + alias.name)


def test_imports_point_one_way():
    table = direct_imports()
    parts = {path.parent.name for path in ROOT.glob("jaxpot/*/__init__.py")}
    assert set(table) == parts - {"plot"}
    for path in ROOT.glob("jaxpot/**/*.py"):
        owner = path.relative_to(ROOT).with_suffix("").parts[1]
        if owner not in ("plot", "cli", "__init__"):
            assert set(imported_parts(path)) & parts <= allowed(owner, table), path
