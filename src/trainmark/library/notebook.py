"""A document as HTML for the output of a notebook's cell."""

from trainmark.present.document import Document, Lines
from trainmark.present.html.requirements import MissingPackageError, require_packages

# Jupyter would typeset whatever stands between two dollar signs, as in a path or a log's line.
_NO_MATHEMATICS = "tex2jax_ignore mathjax_ignore"
_STYLE = (
    "div.trainmark h2 {font-size: 1.1em}"
    "div.trainmark div.scroll {overflow-x: auto}"
    "div.trainmark table {margin-left: 0; table-layout: auto}"
    "div.trainmark table :is(th, td) {text-align: left !important}"
    "div.trainmark table .number {text-align: right !important}"
)


def as_html(document: Document) -> str | None:
    """Return HTML with no script, in which all text is escaped, or None to have the notebook show text."""
    try:
        require_packages()
    except MissingPackageError:
        return None
    from trainmark.present.html.render import render_parts

    parts: Document = []
    for block in document:
        parts += block.lines if isinstance(block, Lines) else [block]
    return f'<div class="trainmark {_NO_MATHEMATICS}"><style>{_STYLE}</style>{render_parts(parts)}</div>'
