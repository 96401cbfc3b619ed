"""Maths becomes MathML when the site is built, so a page needs no script and no network."""

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.util import logging

_converter = LatexToMathML(fancy_error=False)


def _visit(writer, node):
    latex, block = node.astext(), isinstance(node, nodes.math_block)
    try:
        writer.body.append(_converter.convert_with_local_state(latex, displaystyle=block))
    except LatexError as error:
        logging.getLogger(__name__).warning("in $%s$: %s", latex, error, location=node)
    raise nodes.SkipNode


def setup(app):
    app.add_html_math_renderer("mathml", (_visit, None), (_visit, None))
    app.config.html_math_renderer = "mathml"
    return {"parallel_read_safe": True}
