"""The output formats that every command shares."""

import csv
import dataclasses
import io
import json
import operator
import re
import secrets
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from trainmark.analysis.bulky import NOT_IN_JSON, Deferred
from trainmark.plan.cases import Axes
from trainmark.present.document import Document, Table, as_markdown, as_text, plain
from trainmark.worker.params import split_params

if TYPE_CHECKING:
    from trainmark.present.html.blocks import Page

T = TypeVar("T")
MAX_INDENTED_ITEMS = 200
_GAP = secrets.token_hex(16)  # a text that no record has
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+@-])')


def _cell(value: object) -> object:
    """Escape text that a spreadsheet would run as a formula.

    In many locales a spreadsheet splits cells at `;`, so the text after a `;` is escaped too.
    """
    return _FORMULA.sub(r"\1'", plain(value)) if isinstance(value, str) else value


def as_csv(table: Table) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(
        [map(_cell, row) for row in (table.header, *table.rows)]
    )
    return output.getvalue()


def _shown_fields(record: Any) -> dict[str, Any]:
    shown = (field.name for field in dataclasses.fields(record) if NOT_IN_JSON not in field.metadata)
    return {name: getattr(record, name) for name in shown}


def _axes_fields(axes: Axes) -> dict[str, Any]:
    return {**axes.stated(), "params": split_params(axes.params) or None}


def as_plain(value: Any) -> Any:
    """Convert a record to dicts, lists and scalars that can be written as JSON."""
    if isinstance(value, Deferred):
        return as_plain(value.value)
    if isinstance(value, Axes):
        return _axes_fields(value)
    if dataclasses.is_dataclass(value):
        return {name: as_plain(item) for name, item in _shown_fields(value).items()}
    if isinstance(value, dict):
        return {key: as_plain(item) for key, item in value.items()}
    return [*map(as_plain, value)] if isinstance(value, list | tuple) else value


def _fields_of(record: Any) -> dict[str, Any]:
    return _axes_fields(record) if isinstance(record, Axes) else vars(record)


def _one_line(record: Any) -> str:
    """Return a record's JSON without spaces. That of its deferred fields is copied, not decoded."""
    texts = []

    def convert(value: Any) -> Any:
        if isinstance(value, Deferred):
            texts.append(value.text)
            return _GAP
        return _fields_of(value)

    line = json.dumps(record, allow_nan=False, check_circular=False, separators=(",", ":"), default=convert)
    return "".join(map(operator.add, line.split(f'"{_GAP}"'), [*texts, ""]))


def _is_long(value: Any) -> bool:
    return isinstance(value, list) and len(value) > MAX_INDENTED_ITEMS


def _json_pieces(record: Any) -> Iterator[str]:
    """Yield a record's JSON. A long list among its fields has each item on one line, and in one piece.

    Indented, the cases of a large fleet would take gigabytes, and minutes to write.
    """
    fields = _shown_fields(record) if dataclasses.is_dataclass(record) else record
    if not (isinstance(fields, dict) and any(map(_is_long, fields.values()))):
        yield json.dumps(as_plain(record), indent=2, allow_nan=False) + "\n"
        return
    for index, (name, value) in enumerate(fields.items()):
        yield f"{',' if index else '{'}\n  {json.dumps(name)}: "
        if _is_long(value):
            yield from (f"{',' if n else '['}\n    {_one_line(item)}" for n, item in enumerate(value))
            yield "\n  ]"
        else:
            yield json.dumps(as_plain(value), indent=2, allow_nan=False).replace("\n", "\n  ")
    yield "\n}\n"


@dataclasses.dataclass(frozen=True)
class JsonPieces:
    """A record's JSON, which is made while it is written, and so never has to fit in memory."""

    record: Any

    def __iter__(self) -> Iterator[str]:
        return _json_pieces(self.record)


def as_json(record: Any) -> str:
    return "".join(_json_pieces(record))


@dataclasses.dataclass(frozen=True)
class View(Generic[T]):
    """How one kind of record is shown as a document and as a CSV table. Its JSON is the record itself."""

    document: Callable[[T], Document]
    sheet: Callable[[T], Table]

    def render(self, record: T, format_name: str, page: "Callable[[T], Page] | None" = None) -> str:
        """Return the record in an output format. Without `page`, HTML has the same content as text."""
        if format_name == "json":
            return as_json(record)
        if format_name == "html":
            from trainmark.present.html.blocks import Page
            from trainmark.present.html.render import render_page

            return render_page(page(record) if page else Page("trainmark", parts=self.document(record)))
        if format_name == "csv":
            return as_csv(self.sheet(record))
        return (as_markdown if format_name == "md" else as_text)(self.document(record))
