"""Records each driver that works on a run, and keeps a second driver out without a file lock."""

import contextlib
import dataclasses
import datetime
import os
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from trainmark.errors import UserError
from trainmark.store import atomic_io, lost_records, records
from trainmark.store.layout import LEGS
from trainmark.store.records import Invocation

HEARTBEAT_SECONDS = 10
_STALE_SECONDS = 90
_STOP_POLL_SECONDS = 0.5


def now() -> str:
    """Return the local time in ISO 8601 format, with its offset from UTC."""
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")


def _pid_namespace() -> str | None:
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return None


def _start_ticks(pid: int) -> int | None:
    """Return when a process started, in ticks since boot. Its start as a date moves when the clock is set."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19])
    return None


def this_process(number: int, allocation: str | None = None) -> Invocation:
    """Return a record of this process as the invocation with this number."""
    started = psutil.Process().create_time()
    return Invocation(
        number,
        now(),
        socket.gethostname(),
        os.getpid(),
        started,
        allocation=allocation,
        pid_namespace=_pid_namespace(),
        pid_start_ticks=_start_ticks(os.getpid()),
    )


def _path(run: Path, number: int) -> Path:
    return records.numbered_path(run / LEGS, number)


def _stop_request(run: Path, number: int) -> Path:
    return _path(run, number).with_suffix(".stop")


def read_legs(run: Path) -> list[Invocation]:
    """Return the run's invocations that can be read. `RunFolder.read` names the damaged ones."""
    return [invocation for invocation in records.read_numbered(Invocation, run / LEGS).values() if invocation]


def _file_system_time(folder: Path) -> float:
    """Return the time by the clock that dates this folder's files, which may be a file server's."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder, prefix=".") as file:
        return os.fstat(file.fileno()).st_mtime
    return time.time()


def _is_fresh(path: Path, at: float) -> bool:
    with contextlib.suppress(OSError):
        return at - path.stat().st_mtime < _STALE_SECONDS
    return False


def is_local(invocation: Invocation) -> bool:
    """Return whether an invocation's process id counts on this host, in this boot and this container."""
    return invocation.host == socket.gethostname() and invocation.pid_namespace in (None, _pid_namespace())


def _is_alive(path: Path, invocation: Invocation, at: float) -> bool:
    """Return whether an invocation's driver is still running.

    A driver on this host is looked up by its process id. One on another host, or in another container,
    touches its file as a heartbeat.
    """
    if invocation.ended:
        return False
    if not is_local(invocation):
        return _is_fresh(path, at)
    try:
        process = psutil.Process(invocation.pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if invocation.pid_start_ticks is not None:
            return _start_ticks(invocation.pid) == invocation.pid_start_ticks
        return abs(process.create_time() - invocation.pid_started) < 2 or _is_fresh(path, at)
    except psutil.Error:
        return False


def is_alive(run: Path, invocation: Invocation) -> bool:
    """Return whether an invocation's driver is still running."""
    return _is_alive(_path(run, invocation.number), invocation, time.time())


def _age_seconds(path: Path) -> float | None:
    with contextlib.suppress(OSError):
        return max(0.0, time.time() - path.lstat().st_mtime)
    return None


def silent_seconds(run: Path, invocation: Invocation) -> float:
    """Return the time since the last heartbeat of an invocation's driver."""
    return _age_seconds(_path(run, invocation.number)) or 0.0


def is_own(run: Path, invocation: Invocation) -> bool:
    """Return whether an invocation's record belongs to this user."""
    with contextlib.suppress(OSError):
        return _path(run, invocation.number).lstat().st_uid == os.getuid()
    return False


def request_stop(run: Path, invocation: Invocation) -> None:
    """Ask an invocation's driver to stop, by a file that it looks for.

    A signal would not reach another host. It could also hit the wrong process: a copy of a folder names the
    driver of the original, and a record that was sent can name any process.
    """
    try:
        with contextlib.suppress(FileExistsError):
            _stop_request(run, invocation.number).touch(exist_ok=False)
    except OSError as error:
        raise UserError(
            f"The request to stop cannot be written into {run}: {error.strerror}. "
            f"Stop its driver yourself, which is process {invocation.pid} on {invocation.host}."
        ) from error


def stop_requested_seconds(run: Path, invocation: Invocation) -> float | None:
    """Return how long ago an invocation's driver was asked to stop, or None if it was not."""
    return _age_seconds(_stop_request(run, invocation.number))


def holder(path: Path) -> str | None:
    """Describe the driver that wrote this invocation record, or return None if it is no longer running."""
    at = _file_system_time(path.parent)
    try:
        invocation = records.read(Invocation, path)
    except (OSError, ValueError):
        unknown = f"As {path.name} is damaged, it takes {_STALE_SECONDS} s to tell whether its driver"
        return unknown if _is_fresh(path, at) else None
    return f"Process {invocation.pid} on {invocation.host}" if _is_alive(path, invocation, at) else None


def worker_on(run: Path) -> str | None:
    """Describe a driver that may still be working on the run, or return None."""
    return next(filter(None, map(holder, records.numbered_paths(run / LEGS).values())), None)


class OpenInvocation:
    """This driver's record in a run folder. Creating it raises UserError if another driver has the run."""

    def __init__(self, run: Path, allocation: str | None = None) -> None:
        (run / LEGS).mkdir(exist_ok=True)
        # Counted first: a driver that starts after this has the same number, and only one gets the file.
        number = lost_records.last_number(run) + 1
        if other := worker_on(run):
            raise UserError(f"{other} is working on {run}. Wait for it, or stop it first.")
        self.record = this_process(number, allocation)
        self._path, self._next = _path(run, number), _path(run, number + 1)
        try:
            atomic_io.write_new(self._path, records.encode(self.record))
        except FileExistsError as error:
            raise UserError(f"Another trainmark is working on {run}. Wait for it.") from error
        self._stop_request = _stop_request(run, number)
        self._last_heartbeat = self._last_stop_poll = time.monotonic()

    def update(self, **changes: Any) -> None:
        self.record = dataclasses.replace(self.record, **changes)
        records.write(self._path, self.record)

    def note_record(self, folder: str) -> None:
        """Note that this invocation has written a record in that folder, so that its loss would show."""
        self.update(records=[*dict.fromkeys([*self.record.records, folder])])

    def beat(self) -> None:
        """Touch the record when a heartbeat is due, to show other hosts that this driver is running."""
        if time.monotonic() - self._last_heartbeat > HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._path)

    @property
    def is_replaced(self) -> bool:
        """Whether another driver has taken over the run.

        That happens when this driver misses its heartbeats, as when it is suspended on another host.
        """
        return os.path.exists(self._next)

    def poll_stop_request(self) -> bool:
        """Return whether this driver has been asked to stop. It looks at most twice a second."""
        if time.monotonic() - self._last_stop_poll < _STOP_POLL_SECONDS:
            return False
        if os.path.exists(self._stop_request):
            return True
        self._last_stop_poll = time.monotonic()
        return False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.update(ended=now())
        with contextlib.suppress(OSError):
            self._stop_request.unlink()
