"""The site builds, which runs each notebook with its assertions, and it documents every name."""

import inspect
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup

import jaxpot as jp
from tests.test_programs import ROOT, run

BUILD = "-EW -c docs/site ."


def public(owner=jp, prefix="jaxpot"):
    """Each public name and its object, with the methods and properties of the classes."""
    for name in owner.__all__:
        found = getattr(owner, name)
        if inspect.ismodule(found):
            yield from public(found, f"{prefix}.{name}")
            continue
        yield f"{prefix}.{name}", found
        for member, value in vars(found).items() if inspect.isclass(found) else ():
            inherited = any(hasattr(base, member) for base in found.__mro__[1:])
            field = member in inspect.get_annotations(found)
            if hasattr(value, "__get__") and not (member.startswith("_") or inherited or field):
                yield f"{prefix}.{name}.{member}", getattr(found, member)


def test_every_public_name_has_a_docstring():
    def documented(name, found):
        # A dataclass or a named tuple without one is given its signature.
        return found.__doc__ and not found.__doc__.startswith(name.rpartition(".")[2] + "(")

    assert [name for name, found in public() if not documented(name, found)] == []


@pytest.mark.programs
def test_site(tmp_path):
    run("-m", "sphinx", *BUILD.split(), tmp_path / "site", folder=ROOT)
    check_site(tmp_path / "site")


def check_site(site):
    pages = {
        path: BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")
        for path in site.rglob("*.html")
    }
    anchors = {path: {tag["id"] for tag in page.select("[id]")} for path, page in pages.items()}
    assert site / "index.html" in pages
    assert {name for name, _ in public()} - set().union(*anchors.values()) == set()
    for notebook in ROOT.glob("notebooks/*.py"):
        assert pages[site / "notebooks" / f"{notebook.stem}.html"].select(".cell_output img")
    for path, page in pages.items():
        for tag in page.select("[href], [src]"):
            link = urlsplit(tag.get("href") or tag.get("src"))
            if link.netloc:
                assert tag.name == "a", f"{path.name} needs the network for {link.geturl()}"
                continue
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            assert target.exists(), f"{path.name}: {link.geturl()}"
            assert link.fragment in {"", *anchors.get(target, ())}, f"{path.name}: {link.geturl()}"
        for code in page.select("pre, code, script"):
            code.extract()
        assert "$" not in page.get_text(), f"{path.name} has maths that did not render"
