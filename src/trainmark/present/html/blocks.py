"""The parts of an HTML page that plain text does not have."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmark.present.document import Block, Heading, Table


@dataclass(frozen=True)
class Chart:
    title: str
    traces: Sequence[dict[str, Any]]  # Plotly's, as plain data
    layout: dict[str, Any]
    height_pixels: int = 260
    note: str = ""  # how to read it
    figures: Table | None = None  # shown in its place where scripts do not run


@dataclass(frozen=True)
class Charts:
    """Charts that stand side by side where there is room."""

    charts: Sequence[Chart]
    left_out: int = 0


@dataclass(frozen=True)
class Fold:
    """A row of cells that the reader clicks to see its content."""

    cells: Sequence[str]
    content: Sequence["Part"]
    tone: str = ""  # "good", "bad" or "warn"
    prints: bool = True  # even if it is closed


@dataclass(frozen=True)
class Folds:
    folds: Sequence[Fold]


@dataclass(frozen=True)
class Box:
    """Parts that belong together, under a title and beside a coloured line."""

    title: str
    content: Sequence["Part"]
    tone: str


@dataclass(frozen=True)
class Tile:
    """A small coloured box with a name and a value. Its detail is the tooltip."""

    name: str
    value: str
    detail: str
    tone: str


@dataclass(frozen=True)
class Tiles:
    tiles: Sequence[Tile]


@dataclass(frozen=True)
class Picture:
    """An array of a model, shown as an image, a histogram and a line of statistics."""

    caption: str
    figures: str
    png: bytes
    histogram: Sequence[int]


@dataclass(frozen=True)
class Pictures:
    pictures: Sequence[Picture]


Part = Block | Box | Chart | Charts | Folds | Tiles | Pictures


@dataclass(frozen=True)
class Page:
    """An HTML page. `answer` is its headline, and `about` is the line below that."""

    title: str
    answer: str = ""
    tone: str = ""
    about: str = ""
    parts: Sequence[Part] = field(default_factory=list)
    doubts: Sequence[str] = ()  # the reasons not to rely on the answer


def has_content(part: Part | None) -> bool:
    """Return False for a table without rows, a chart without data, and the like."""
    contents = ("rows", "lines", "traces", "charts", "folds", "tiles", "pictures")
    return bool(part) and all(getattr(part, name, True) for name in contents)


def titled(title: str, parts: Sequence[Part | None], note: str = "") -> list[Part]:
    """Return a heading, the note and the parts that have content, or nothing if none has any."""
    shown = [part for part in parts if part and has_content(part)]
    return [Heading(title), *([note] if note else []), *shown] if shown else []
