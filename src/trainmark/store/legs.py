"""Records each driver that works on a run, and keeps a second one off without a file lock."""

import contextlib
import dataclasses
import datetime
import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from trainmark.errors import UserError
from trainmark.store import records
from trainmark.store.records import Leg

_BEAT_SECONDS = 10
_STALE_SECONDS = 90


def now() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")


def _path(run: Path, number: int) -> Path:
    return run / "legs" / f"{number:03}.json"


def read_legs(run: Path) -> list[Leg]:
    return records.read_numbered(Leg, run / "legs")


def is_alive(run: Path, leg: Leg) -> bool:
    """A driver on this host is looked up. One elsewhere shows that it lives by touching its file."""
    if leg.ended:
        return False
    if leg.host != socket.gethostname():
        return time.time() - _path(run, leg.number).stat().st_mtime < _STALE_SECONDS
    try:
        process = psutil.Process(leg.pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - leg.pid_started) < 2
    except psutil.Error:
        return False


class OpenLeg:
    def __init__(self, run: Path, allocation: str | None = None) -> None:
        (run / "legs").mkdir(exist_ok=True)
        taken = [int(path.stem) for path in (run / "legs").glob("*.json") if path.stem.isdigit()]
        for other in read_legs(run):
            if is_alive(run, other):
                raise UserError(
                    f"Process {other.pid} on {other.host} is working on {run}. Wait for it, or stop it first."
                )
        number = max(taken, default=0) + 1
        self.record = Leg(
            number,
            now(),
            socket.gethostname(),
            os.getpid(),
            psutil.Process().create_time(),
            allocation=allocation,
        )
        self._path = _path(run, number)
        try:
            with self._path.open("xb") as file:
                file.write(records.encode(self.record))
        except FileExistsError as error:
            raise UserError(f"Another trainmark has just started on {run}. Wait for it.") from error
        self._beaten = time.monotonic()

    def update(self, **changes: Any) -> None:
        self.record = dataclasses.replace(self.record, **changes)
        records.write(self._path, self.record)

    def beat(self) -> None:
        if time.monotonic() - self._beaten > _BEAT_SECONDS:
            self._beaten = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._path)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.update(ended=now())
