"""What a page can hold beyond the blocks of a text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainmark.present.document import Block, Heading


@dataclass(frozen=True)
class Chart:
    title: str
    traces: Sequence[dict[str, Any]]  # Plotly's, as plain data
    layout: dict[str, Any]
    height_pixels: int = 260


@dataclass(frozen=True)
class Charts:
    """Side by side where there is room."""

    charts: Sequence[Chart]
    left_out: int = 0


@dataclass(frozen=True)
class Fold:
    """It opens to its content."""

    cells: Sequence[str]
    content: Sequence["Part"]
    tone: str = ""  # "good", "bad" or "warn"


@dataclass(frozen=True)
class Folds:
    folds: Sequence[Fold]


@dataclass(frozen=True)
class Tile:
    name: str
    value: str
    detail: str
    tone: str


@dataclass(frozen=True)
class Tiles:
    tiles: Sequence[Tile]


@dataclass(frozen=True)
class Picture:
    caption: str
    figures: str
    png: bytes
    histogram: Sequence[int]


@dataclass(frozen=True)
class Pictures:
    pictures: Sequence[Picture]


Part = Block | Chart | Charts | Folds | Tiles | Pictures


@dataclass(frozen=True)
class Page:
    title: str
    answer: str = ""
    tone: str = ""
    about: str = ""
    parts: Sequence[Part] = field(default_factory=list)


def titled(title: str, parts: Sequence[Part | None], note: str = "") -> list[Part]:
    """Nothing, if none of the parts has data."""
    contents = ("rows", "lines", "traces", "charts", "folds", "tiles", "pictures")
    full = [one for one in parts if one and all(getattr(one, name, True) for name in contents)]
    return [Heading(title), *([note] if note else []), *full] if full else []
