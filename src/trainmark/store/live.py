"""What a driver is doing now, for whoever follows its run. Nothing else depends on this file."""

import contextlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainmark.store import records
from trainmark.store.excerpts import is_file_in

FILE = "live.json"
_MOST_READINGS = 150


@dataclass(frozen=True)
class Use:
    time: float
    cores: float | None  # that the trial used on its first host
    devices: dict[str, float | None]


@dataclass
class Live:
    doing: str = ""
    trial: str | None = None  # its folder
    done: int = 0
    total: int = 0
    finish_at: float | None = None
    use: list[Use] = field(default_factory=list)


class LiveFile:
    def __init__(self, run: Path) -> None:
        self._path, self._now = run / FILE, Live()

    def update(self, **changes: Any) -> None:
        vars(self._now).update(changes)
        draft = self._path.with_name(f".{FILE}")
        with contextlib.suppress(OSError):  # and it is not synced: that could disturb a timed window
            draft.write_bytes(records.encode(self._now))
            draft.replace(self._path)

    def add_use(self, use: Use) -> None:
        self.update(use=[*self._now.use, use][-_MOST_READINGS:])

    def close(self) -> None:
        for name in (FILE, f".{FILE}"):
            with contextlib.suppress(OSError):
                os.unlink(self._path.with_name(name))


def read_live(run: Path) -> Live:
    with contextlib.suppress(OSError, ValueError):
        return records.read(Live, run / FILE)
    return Live()


def read_events(run: Path, trial: str) -> list[dict[str, Any]]:
    """Of the first rank of a trial that may be writing them now."""
    events, path = [], run / trial / "rank0.jsonl"
    with contextlib.suppress(OSError, ValueError):
        for line in path.read_bytes().splitlines() if is_file_in(run, path) else ():
            events.append(dict(json.loads(line)))
    return events
