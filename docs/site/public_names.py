"""The reference: an entry for each name in `__all__`, and links to it from `jp.NAME` in a page."""

import ast
import importlib
import inspect
import re
import textwrap

from docutils import nodes
from sphinx import addnodes
from sphinx.ext import napoleon
from sphinx.util.docutils import SphinxDirective

import jaxpot as jp

GOOGLE = napoleon.Config(
    napoleon_use_param=False, napoleon_custom_sections=[("Attributes", "params_style")]
)
# Examples and code come first, so that a dollar or a star inside them is left alone.
MARKUP = re.compile(
    r"^ *>>> .*(?:\n.+)*|`[^`]*`|\$(?P<maths>[^$]+)\$|(?P<axes>\*\w+(?=[,)]))", re.MULTILINE
)
MENTION = re.compile(r"(jp|eq)\.([\w.]+)(\(.*)?")
PREFIXES = {"jp": "jaxpot", "eq": "jaxpot.equilibria"}


class PublicNames(SphinxDirective):
    """`.. public-names:: MODULE` documents its `__all__`, under the names that users type."""

    required_arguments = 1

    def run(self):
        part = importlib.import_module(self.arguments[0])
        home = part.__name__ if part.__name__.removeprefix("jaxpot.") in jp.__all__ else "jaxpot"
        names = sorted(part.__all__, key=str.casefold)
        lines = [f".. currentmodule:: {home}", "", ".. autosummary::", "   :signatures: none", ""]
        lines += [f"   {name}" for name in names]
        for name in names:
            if inspect.isclass(getattr(part, name)):
                lines += ["", f".. autoclass:: {name}", "   :members:", *_options(part, name)]
            else:
                lines += ["", f".. autofunction:: {name}"]
        return self.parse_text_to_nodes("\n".join(lines))


def _options(part, name):
    cls = getattr(part, name)
    if "__call__" in vars(cls):
        yield "   :special-members: __call__"
    if any(_public_name(base) for base in cls.__mro__[1:]) or issubclass(cls, Exception):
        yield "   :show-inheritance:"


def _public_name(cls):
    for home in (jp, *filter(inspect.ismodule, (getattr(jp, name) for name in jp.__all__))):
        if cls.__name__ in home.__all__ and getattr(home, cls.__name__) is cls:
            return f"{home.__name__}.{cls.__name__}"
    return None


def _bases(app, name, cls, options, bases):
    if public := next(filter(None, map(_public_name, cls.__mro__[1:])), None):
        bases[:] = [f":py:class:`~{public}`"]


def _skip(app, what, name, member, skip, options):
    """Only methods and properties get an entry, since the fields show in the signature."""
    return skip or not (callable(member) or hasattr(member, "fget") or hasattr(member, "func"))


def _docstring(app, what, name, obj, options, lines):
    # As for a function: napoleon would read a property's first line as "type: description".
    text = str(napoleon.GoogleDocstring(lines, GOOGLE, what="function"))
    lines[:] = MARKUP.sub(_as_rst, text).split("\n")


def _as_rst(found):
    if found["maths"]:
        return rf"\ :math:`{found['maths']}`\ "
    if found[0].startswith(("`.", "`~")):  # As a link, `.fg` would lose its dot.
        return f"`{found[0]}`"
    return "\\" + found[0] if found["axes"] else found[0]


class _Text(str):
    __repr__ = str.__str__


def _annotations(obj):
    """As the source spells them. Evaluated, one jaxtyping shape can be a union of seven types."""
    if inspect.isclass(obj):
        found = {}
        for cls in reversed(obj.__mro__):
            if cls.__module__.startswith("jaxpot."):
                for node in _source(cls).body:
                    if isinstance(node, ast.AnnAssign):
                        found[node.target.id] = node.annotation
                    elif getattr(node, "name", None) == "__init__":
                        found |= _annotations(cls.__init__) | {"return": None}
        return found
    node = _source(obj)
    arguments = (each for each in ast.walk(node.args) if isinstance(each, ast.arg))
    return {each.arg: each.annotation for each in arguments} | {"return": node.returns}


def _source(obj):
    return ast.parse(textwrap.dedent(inspect.getsource(obj))).body[0]


def _signature(app, what, name, obj, options, signature, returns):
    if what not in ("function", "method", "class") or signature is None:
        return None
    written = {
        key: _Text(node.value if isinstance(getattr(node, "value", 0), str) else ast.unparse(node))
        for key, node in _annotations(obj).items()
        if node is not None
    }
    parameters = [
        each.replace(annotation=written.get(each.name, each.empty), default=_default(each.default))
        for each in inspect.signature(obj).parameters.values()
        if each.name not in ("self", "cls") and not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters)), written.get("return")


def _default(value):
    return _Text(value.__name__) if inspect.isroutine(value) else value


def _link_mentions(app, tree):
    for code in list(tree.findall(nodes.literal)):
        if found := MENTION.fullmatch(code.astext()):
            target = {"reftarget": f"{PREFIXES[found[1]]}.{found[2]}", "refwarn": True}
            if isinstance(code.parent, addnodes.pending_xref):
                code.parent.attributes.update(target)
            elif not isinstance(code.parent, (nodes.reference, nodes.inline, nodes.title)):
                link = addnodes.pending_xref("", refdomain="py", reftype="obj", **target)
                link.source, link.line = code.parent.source, code.parent.line
                code.replace_self(link)
                link += code


def _find_at_top(app, environment, link, text):
    """In a docstring of `jp.equilibria`, say, `solve` means `jp.solve`."""
    if link["refdomain"] == "py" and link["reftarget"] in jp.__all__:
        python, target = environment.domains["py"], f"jaxpot.{link['reftarget']}"
        page = link.get("refdoc", environment.docname)
        return python.resolve_xref(environment, page, app.builder, "obj", target, link, text)
    return None


def setup(app):
    app.setup_extension("sphinx.ext.autodoc")
    app.setup_extension("sphinx.ext.autosummary")
    app.add_directive("public-names", PublicNames)
    app.connect("autodoc-process-bases", _bases)
    app.connect("autodoc-process-docstring", _docstring)
    app.connect("autodoc-process-signature", _signature)
    app.connect("autodoc-skip-member", _skip)
    app.connect("doctree-read", _link_mentions)
    app.connect("missing-reference", _find_at_top)
    return {"parallel_read_safe": True}
