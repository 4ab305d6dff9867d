"""Writes a page as HTML. Jinja escapes every text, and only the page's own scripts may run."""

import base64
import functools
import gzip
import hashlib
import html
import importlib.util
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from trainmark.present.document import Table, plain
from trainmark.present.html.blocks import Chart, Fold, Page, Part

ASSETS = Path(__file__).with_name("assets")
_MAX_WRITTEN_FOLDS = 200
_PHONE_COLUMNS, _GAP_COLUMNS = 46, 2
_CODE = re.compile(r"`(trainmark [^`]+)`")
_TEMPLATE_KEYS = ("hovertemplate", "texttemplate")


@functools.cache
def asset(name: str) -> str:
    """Return the text of a script or style sheet that pages include."""
    if name != "plotly.js":
        return (ASSETS / name).read_text(encoding="utf-8")
    package = importlib.util.find_spec("plotly")  # importing it would take longer than all the rest
    assert package
    return Path(str(package.origin)).with_name("package_data").joinpath("plotly.min.js").read_text("utf-8")


def _escape_labels(value: Any) -> Any:
    """Escape the strings of a chart, because Plotly interprets some HTML tags in labels, such as links."""
    if isinstance(value, dict):
        return {key: item if key in _TEMPLATE_KEYS else _escape_labels(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_labels(item) for item in value]
    return html.escape(plain(value), quote=False) if isinstance(value, str) else value


def _figure(chart: Chart) -> str:
    return json.dumps(_escape_labels({"data": chart.traces, "layout": chart.layout}), separators=(",", ":"))


def _packed(folds: Sequence[Fold]) -> str | None:
    """Return the contents of the folds in compressed form, or None if there are few folds.

    Thousands of cases are much alike, so they compress well. The browser unpacks them on demand.
    """
    if len(folds) <= _MAX_WRITTEN_FOLDS:
        return None
    contents = json.dumps([render_parts(fold.content) for fold in folds])
    return base64.b64encode(gzip.compress(contents.encode(), 6)).decode()


def _is_wide(table: Table) -> bool:
    """Return whether a phone is too narrow for a table, whose headings may wrap but whose cells may not."""
    widths = [max(map(len, name.split()), default=0) for name in table.header]
    for row in table.rows:
        widths = [max(width, len(str(cell))) for width, cell in zip(widths, row, strict=False)]
    return any(table.header) and sum(widths) + _GAP_COLUMNS * len(widths) > _PHONE_COLUMNS


def _with_code(line: str) -> Markup:
    """Set the commands that are between backticks as code. Everything stays escaped."""
    pieces = _CODE.split(_text(line))
    return Markup().join(
        Markup("<code>{}</code>").format(text) if n % 2 else text for n, text in enumerate(pieces)
    )


def _text(value: Any) -> Any:
    """Keep control characters and lone surrogates, from a name or a log, out of a page."""
    if isinstance(value, Markup):
        return value
    return "\n".join(map(plain, value.split("\n"))) if isinstance(value, str) else plain(value)


def make_environment(*folders: Path) -> jinja2.Environment:
    """Return a Jinja environment that escapes all text, and looks for templates in `folders` first."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, ASSETS]),
        autoescape=True,
        finalize=_text,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        auto_reload=False,
    )
    environment.filters.update(
        kind=lambda part: type(part).__name__,
        figure=_figure,
        packed=_packed,
        is_wide=_is_wide,
        with_code=_with_code,
        base64=lambda data: base64.b64encode(data).decode(),
    )
    return environment


@functools.cache
def _template(name: str) -> Any:
    return make_environment().get_template(name)


def render_parts(parts: Sequence[Part]) -> str:
    return str(_template("parts.html").module.parts(parts))


def render_body(page: Page) -> str:
    """Return a page's header and parts as HTML, without the document around them."""
    return str(_template("parts.html").module.page(page))


def render_page(page: Page) -> str:
    """Return a page as a complete HTML file, with its style and scripts inside."""
    body = render_body(page)
    scripts = [
        asset(name) for name in ("plotly.js", "page.js") if name == "page.js" or "data-figure=" in body
    ]
    allowed = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    return str(
        _template("file.html").render(
            title=page.title,
            body=Markup(body),
            style=Markup(asset("page.css")),
            scripts=[*map(Markup, scripts)],
            digests=allowed,
        )
    )
