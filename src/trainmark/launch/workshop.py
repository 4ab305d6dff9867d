"""The agents of one command, and the questions that only a stack can answer."""

import contextlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from trainmark.errors import UserError
from trainmark.launch.agents import Agent, close_all
from trainmark.launch.jobs import START_SECONDS, Job, Process, drive
from trainmark.store import records
from trainmark.store.folder import copy_worker
from trainmark.worker.facts import Platform
from trainmark.worker.protocol import Description, Source

T = TypeVar("T")

# glibc otherwise hands every large tensor back to the kernel and faults it in again at the next step.
_START_UP = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**30)}
_DATA_SECONDS = 6 * 3600.0


def cache_folder(fallback: Path) -> Path:
    """Where generated and prepared data goes. A home folder can be read-only on a compute node."""
    chosen = os.environ.get("TRAINMARK_CACHE")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainmark")
    folder = Path(os.path.expanduser(chosen) if chosen else usual).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if chosen:
            raise UserError(
                f"TRAINMARK_CACHE={chosen} cannot be written: {error.strerror}. Choose another."
            ) from error
        return fallback
    return folder


class Workshop:
    def __init__(self, folder: Path, tick: Callable[[], None]) -> None:
        """`folder` holds `code` and `logs`. `tick` is called while waiting, and may raise to stop."""
        self.folder, self.tick = folder, tick
        command = [sys.executable, "-u", str(folder / "code" / "agent.py")]
        self.agent = Agent(
            socket.gethostname(), command, {**_START_UP, **os.environ}, folder / "logs" / "agent.log"
        )

    def close(self) -> None:
        close_all([self.agent])

    def _ask(self, kind: type[T], task: str, seconds: float, doing: str, **arguments: Any) -> T:
        process = Process(self.agent, task, arguments, self.folder / "logs" / f"{task}.log")
        job = Job([process], seconds)
        drive([job], self.tick)
        if job.failure:
            self.tick()
            bad_input = job.failure.status == "bad input"
            raise UserError(job.failure.reason if bad_input else f"{doing} failed: {job.failure.reason}.")
        return records.parse(kind, process.result)

    def probe(self) -> Platform:
        return self._ask(Platform, "probe", START_SECONDS, "Looking at the machine")

    def describe(self, path: str) -> Description:
        return self._ask(Description, "describe", START_SECONDS, f"Loading {path}", definition=path)

    def prepare(self, path: str) -> Source:
        cache = str(cache_folder(self.folder / "cache"))
        return self._ask(Source, "prepare", _DATA_SECONDS, f"Reading --data {path}", path=path, cache=cache)

    def generate(self, size: str, threads: int) -> Source:
        cache = str(cache_folder(self.folder / "cache"))
        doing = f"Making images in {cache} (set TRAINMARK_CACHE to move it)"
        return self._ask(Source, "generate", _DATA_SECONDS, doing, size=size, cache=cache, threads=threads)


@contextlib.contextmanager
def temporary_workshop() -> Iterator[Workshop]:
    """For a command that makes no run folder."""
    with tempfile.TemporaryDirectory(prefix="trainmark-") as name:
        folder = Path(name)
        copy_worker(folder / "code")
        (folder / "logs").mkdir()
        with contextlib.closing(Workshop(folder, lambda: None)) as workshop:
            yield workshop
