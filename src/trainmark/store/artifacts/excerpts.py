"""What a page shows of a run folder beyond its records: the ends of logs, and pictures of models."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from trainmark.store import records
from trainmark.store.artifacts.tracebacks import OwnLine, find_own_line
from trainmark.store.layout import INSPECTIONS
from trainmark.worker.graphs.analysis.summaries import INSPECTION_FILE, Inspection

_MAX_LINES, _MAX_LOG_BYTES, _MAX_LOGS = 50, 8192, 500
_MAX_TRACEBACK_BYTES = 1 << 16
_MAX_PICTURE_BYTES = 6 << 20
_COLOUR_CODE = re.compile(r"\x1b(?:\[[\d;:?]{0,40}[A-Za-z]|\(B)")


@dataclass(frozen=True)
class Pictured:
    """A model's inspection, with its PNG pictures by file name."""

    inspection: Inspection
    pictures: dict[str, bytes]


@dataclass(frozen=True)
class LogExcerpt:
    """What a failed trial's log says."""

    path: str  # relative to the run's folder
    tail: str
    own_line: OwnLine | None


@dataclass(frozen=True)
class Excerpts:
    """The ends of failed trials' logs, and the inspected models."""

    logs: dict[str, LogExcerpt] = field(default_factory=dict)  # by case
    models: list[Pictured] = field(default_factory=list)


def is_file_in(run: Path, path: Path) -> bool:
    """Return whether a path is a regular file inside the run folder, after following links.

    A folder from someone else may hold a link to anything, and a page may be passed on.
    """
    return os.path.isfile(path) and path.resolve().is_relative_to(run.resolve())


def without_colour(text: str) -> str:
    """Return the text without ANSI colour codes."""
    return _COLOUR_CODE.sub("", text)


def last_lines(log: Path, offset: int = 0, max_bytes: int = _MAX_LOG_BYTES) -> list[str]:
    """Return the last lines of a log, without colour codes and without anything before the offset."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(offset, log.stat().st_size - max_bytes))
        return without_colour(file.read().decode(errors="replace")).rstrip().splitlines()
    return []


def log_tail(run: Path, path: Path) -> str:
    """Return the end of a log as one string, or an empty string if it is not a file in the run."""
    return "\n".join(last_lines(path)[-_MAX_LINES:]) if is_file_in(run, path) else ""


def _models(run: Path) -> Iterable[Pictured]:
    bytes_left = _MAX_PICTURE_BYTES
    for path in sorted(run.glob(f"{INSPECTIONS}/*/{INSPECTION_FILE}")):
        with contextlib.suppress(OSError, ValueError):
            pictures = {}
            for picture in sorted(path.parent.glob("*.png")):
                if is_file_in(run, picture) and (bytes_left := bytes_left - picture.stat().st_size) >= 0:
                    pictures[picture.name] = picture.read_bytes()
            if is_file_in(run, path):
                yield Pictured(records.read(Inspection, path), pictures)


def read_excerpts(run: Path, failures: Iterable[tuple[str, str, str]]) -> Excerpts:
    """Read the ends of the failed trials' logs, and the inspected models.

    Each failure is a case, the folder of its trial, and the reason, which may name a rank.
    """
    logs = {}
    for _, (case, folder, reason) in zip(range(_MAX_LOGS), failures, strict=False):
        rank = re.search(r"(?:^|s: |to meet: )ranks? (\d{1,9})\b", reason)
        if is_file_in(run, run / (path := f"{folder}/rank{rank[1] if rank else 0}.log")):
            lines = last_lines(run / path, max_bytes=_MAX_TRACEBACK_BYTES)
            logs[case] = LogExcerpt(path, log_tail(run, run / path), find_own_line("\n".join(lines)))
    return Excerpts(logs, list(_models(run)))
