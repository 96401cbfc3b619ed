"""The site. Its sources are the repository's own files, so links work on a git host too."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

from docutils import nodes

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
PARTS = (
    "potentials",
    "bandits",
    "models",
    "regions",
    "factors",
    "inference",
    "elimination",
    "equilibria",
    "nn",
    "plot",
)
sys.path.insert(0, str(HERE))

project = "jaxpot"
release = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
copyright = "The jaxpot authors"
extensions = ["myst_nb", "sphinx_copybutton", "mathml", "public_names"]

root_doc = "README"
include_patterns = ["*.md", "docs", "docs/**", "notebooks", "notebooks/*.py"]
exclude_patterns = ["docs/site/*.py", "**/__pycache__"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

nb_custom_formats = {".py": ["jupytext.reads", {"fmt": "py:percent"}]}
nb_execution_mode = "cache"
nb_execution_in_temp = True
nb_execution_timeout = 600
nb_execution_show_tb = True
nb_merge_streams = True
nb_output_stderr = "remove"  # Notes on this machine, such as its font cache or an unused GPU.

default_role = "py:obj"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autosummary_generate = False
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"jaxpot {release}"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_copy_source = False
html_show_search_summary = False  # A page opened as a file may not fetch the others.
copybutton_prompt_text = r">>> |\.\.\. |\$ "
copybutton_prompt_is_regexp = True


def _pages(pattern, *first):
    """The pages that match: `first`, those in the README's tables in their order, and the rest."""
    readme = (ROOT / "README.md").read_text("utf-8")
    listed = re.findall(r"^\| *\[.*?\]\((.*?)\)", readme, re.MULTILINE)
    found = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(pattern))
    return [page for page in dict.fromkeys([*first, *listed, *found]) if page in found]


def _menu(caption, pages):
    return "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"])


def _add_menus(app, page, source):
    """A git host would show these directives as text, so the README does not hold them."""
    if page == root_doc:
        reference = ["docs/reference.md", *(f"docs/site/reference/{part}" for part in PARTS)]
        source[0] += _menu("Manual", [p for p in _pages("docs/*.md") if p not in reference])
        source[0] += _menu("Notebooks", _pages("notebooks/*.py", "notebooks/tour.py"))
        source[0] += _menu("Reference", reference)
        source[0] += _menu("Project", [p for p in _pages("*.md") if p != "README.md"])


def _trim_examples(app, tree):
    """Doctest needs a blank line before a closing fence, and a reader does not."""
    for block in tree.findall(nodes.literal_block):
        if block.astext().startswith(">>> "):
            block.rawsource = block.astext().rstrip()
            block[:] = [nodes.Text(block.rawsource)]


def _add_index(app, error):
    if error is None and app.builder.format == "html":
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", _add_menus)
    app.connect("doctree-read", _trim_examples)
    app.connect("build-finished", _add_index)
