"""A page of headings, sentences and tables, written as plain text or as Markdown.

A name that a user chose stays plain text in both: no escape sequence, markup or line break gets through.
"""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.style import Style

if TYPE_CHECKING:
    from trainmark.analysis.score import Score
    from trainmark.analysis.stats import Estimate

WIDTH = 100
_MAX_NAMES = 6
_STYLES = {"good": "bold green", "warn": "yellow", "bad": "bold red", "strong": "bold"}
# By the first word of a cell in one of these columns.
_TONED_COLUMNS = ("status", "verdict", "result")
_WORD_TONES = {
    **dict.fromkeys(("ok", "pass", "faster"), "good"),
    **dict.fromkeys(("unclear", "perhaps", "unsupported", "pending"), "warn"),
    **dict.fromkeys(("failed", "invalid", "oom", "timeout", "slower", "slow", "low", "miss", "error"), "bad"),
}
# Control characters, those that reverse the order of what follows, and those that UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Items:
    """A bulleted list."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # a leading ">" aligns a column to the right
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Verbatim:
    """Text that keeps its line breaks and is not wrapped, such as a log or a script."""

    text: str


@dataclass(frozen=True)
class Lines:
    """Sentences that each start a line, with no empty line between them. Only text has them."""

    lines: Sequence[str]
    is_wrapped: bool = True  # a command to copy is not


class Toned(str):
    """A sentence that a terminal shows as good, warn, bad or strong."""

    tone: str

    def __new__(cls, text: str, tone: str) -> "Toned":
        toned = super().__new__(cls, text)
        toned.tone = tone
        return toned


Block = Heading | Items | Table | Verbatim | Lines | str
Document = list[Block]
_Paint = Callable[[str, str], str]  # of a text and its tone


class Text(str):
    """A document as plain text, which can also be had in colour."""

    document: Document

    def coloured(self) -> str:
        return _as_text(self.document, lambda text, tone: Style.parse(_STYLES.get(tone, "none")).render(text))


def plain(value: object) -> str:
    """Convert a value to text, with spaces in place of control characters."""
    return _UNPRINTABLE.sub(" ", "" if value is None else str(value))


def _plain_lines(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in "\t\n" else " ", text)


def number(value: float | None) -> str:
    """Format a number with at least four significant digits and no exponent."""
    if value is None or not math.isfinite(value):
        return "-" if value is None else str(value)
    return f"{value:,.{max(0, 3 - math.floor(math.log10(abs(value)))) if value else 0}f}"


def span(low: float | None, high: float | None) -> str:
    """Format an interval, or a dash if there is none."""
    return "-" if low is None or high is None else f"{number(low)} to {number(high)}"


def with_interval(estimate: "Estimate | Score", unit: str | None = None) -> str:
    """Format a value with its unit and its 95% interval, if it has them."""
    interval = "" if estimate.low is None else f" (95% interval {span(estimate.low, estimate.high)})"
    return number(estimate.value) + (f" {unit}" if unit else "") + interval


def duration(seconds: float) -> str:
    """Format seconds as `5 s`, `2 min 05 s` or `1 h 02 min`."""
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours} h {minutes:02} min" if hours else f"{minutes} min {rest:02} s" if minutes else f"{rest} s"
    )


def count(amount: int, noun: str) -> str:
    """Format an amount with its noun, such as `1 host` or `2 hosts`."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def names(words: Sequence[str]) -> str:
    """Join names with commas, and shorten a long list."""
    more = len(words) - _MAX_NAMES
    return ", ".join(words) if more < 2 else f"{', '.join(words[:_MAX_NAMES])} and {more} more"


def caveats(verified: bool, cut_short: bool = False) -> str:
    """Return the words that warn about a result, or an empty string."""
    return ", ".join(
        word for word, applies in (("unverified", not verified), ("cut short", cut_short)) if applies
    )


def marked(text: str, verified: bool, cut_short: bool = False) -> str:
    """Add the result's caveats to the text, in brackets."""
    return f"{text} ({words})" if (words := caveats(verified, cut_short)) else text


def shown_verdict(verdict: str, may_be_chance: bool) -> str:
    """Return a comparison's verdict for a headline or a chart, which have no room to explain a doubt."""
    return f"perhaps {verdict}" if may_be_chance else verdict


def section(title: str, block: Items | Table) -> Document:
    """Return a heading and the block, or nothing if the block is empty."""
    return [Heading(title), block] if (block.lines if isinstance(block, Items) else block.rows) else []


def _wrap(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        plain(text),
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def without_empty_columns(table: Table) -> Table:
    """Return a table without the columns that have only gaps and dashes."""
    kept = [n for n in range(len(table.header)) if any(row[n] not in (None, "", "-") for row in table.rows)]
    if not kept:
        return table
    return Table([table.header[n] for n in kept], [[row[n] for n in kept] for row in table.rows])


def _unpainted(text: str, tone: str) -> str:
    return text


def _text_table(table: Table, paint: _Paint) -> str:
    table = without_empty_columns(table)
    titles = [plain(name.lstrip(">")) for name in table.header]
    rows = [titles, *([plain(cell) for cell in row] for row in table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows if any(titles) else rows[1:]:
        cells = []
        for name, cell, width in zip(table.header, row, widths, strict=True):
            tone = _WORD_TONES.get(re.split("[ ,:]", cell)[0], "") if name in _TONED_COLUMNS else ""
            padding, text = " " * (width - cell_len(cell)), paint(cell, "strong" if row is titles else tone)
            cells.append(padding + text if name.startswith(">") else text + padding)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def text_width(table: Table) -> int:
    """Return the columns of a terminal that a table takes."""
    return max(map(cell_len, _text_table(table, _unpainted).splitlines()), default=0)


def _as_text(document: Document, paint: _Paint) -> str:
    def sentence(text: str, is_wrapped: bool = True) -> str:
        return paint(_wrap(text) if is_wrapped else plain(text), text.tone if isinstance(text, Toned) else "")

    parts = []
    for block in document:
        if isinstance(block, Heading):
            parts.append(f"{paint(plain(block.text), 'strong')}\n{'-' * cell_len(plain(block.text))}\n")
        elif isinstance(block, Verbatim):
            parts.append(f"{_plain_lines(block.text)}\n\n")
        elif isinstance(block, Items):
            parts.append("\n".join(_wrap(line, "- ", "  ") for line in block.lines) + "\n\n")
        elif isinstance(block, Lines):
            parts.append("\n".join(sentence(line, block.is_wrapped) for line in block.lines) + "\n\n")
        else:
            parts.append(
                (_text_table(block, paint) if isinstance(block, Table) else sentence(block)) + "\n\n"
            )
    return "".join(parts).rstrip() + "\n"


def as_text(document: Document) -> Text:
    text = Text(_as_text(document, _unpainted))
    text.document = document
    return text


def _escape(value: object) -> str:
    text = plain(value).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # An underscore inside a word, as in fast_style, is no markup.
    return re.sub(r"([\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)


def as_markdown(document: Document) -> str:
    parts = []
    for block in document:
        if isinstance(block, Heading):
            parts.append(f"## {_escape(block.text)}")
        elif isinstance(block, Items):
            parts.append("\n".join(f"- {_escape(line)}" for line in block.lines))
        elif isinstance(block, Verbatim):
            parts.append(textwrap.indent(_plain_lines(block.text), "    "))
        elif isinstance(block, Table):
            block = without_empty_columns(block)
            rows = [
                [_escape(name.lstrip(">")) for name in block.header],
                ["---:" if name.startswith(">") else "---" for name in block.header],
                *([_escape(cell) for cell in row] for row in block.rows),
            ]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        else:
            parts.append(_escape(block))
    return "\n\n".join(parts) + "\n"
