"""Starts runs for the form, one at a time, and stops them."""

import datetime
import itertools
import socket
import subprocess
import tempfile
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import IO

from trainmark.errors import UserError
from trainmark.launch.agents.client import describe_exit
from trainmark.launch.local_task import module_command
from trainmark.store import invocations
from trainmark.store.folder import RunFolder
from trainmark.web.run_index import RunIndex
from trainmark.web.run_status import driver_of

_BAD_INPUT, _WITH_A_REPORT = 2, (0, 3)  # exit codes of `trainmark run`


@dataclass
class _Started:
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    was_signalled: bool = False
    had_folder: bool = False


class BusyError(UserError):
    """Another run would slow the new one."""

    def __init__(self, run: str) -> None:
        super().__init__(f"The run {run} is still running, and two would slow each other. Wait, or stop it.")
        self.run = run


class RunLauncher:
    """Starts `trainmark run` processes and keeps track of them."""

    def __init__(self, run_index: RunIndex) -> None:
        self._run_index, self._root = run_index, run_index.root
        self._started: dict[str, _Started] = {}
        self._lock = threading.Lock()

    def busy(self, hosts: Collection[str]) -> str | None:
        """Return the name of a run in the folder that uses this machine or one of these hosts."""
        sharing = (
            name
            for name, driver in self._run_index.drivers().items()
            if {driver.host, *driver.hosts} & {socket.gethostname(), *hosts}
        )
        return next(itertools.chain(filter(self.is_running, list(self._started)), sharing), None)

    def start(self, arguments: Sequence[str], hosts: Collection[str]) -> str:
        """Start `trainmark run` with these arguments, and return the name of the run's folder."""
        with self._lock:
            if busy := self.busy(hosts):
                raise BusyError(busy)
            stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H%M%S")
            names = itertools.chain([stamp], (f"{stamp}_{n}" for n in itertools.count(2)))
            name = next(
                candidate
                for candidate in names
                if candidate not in self._started and not (self._root / candidate).exists()
            )
            output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the server
            command = [*module_command("trainmark"), "run", *arguments, f"--out={self._root / name}"]
            # In a session of its own, so that it outlives a dropped tunnel.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=output,
                start_new_session=True,
            )
            self._started[name] = _Started(process, output)
        return name

    def is_running(self, name: str) -> bool:
        return name in self._started and self._started[name].process.poll() is None

    def was_signalled(self, name: str) -> bool:
        """Return whether a run's process is still there after this server signalled it to stop."""
        return self.is_running(name) and self._started[name].was_signalled

    def note_folder(self, name: str) -> None:
        """Note that a run's folder exists, so that it counts as moved if it is missing later."""
        if name in self._started:
            self._started[name].had_folder = True

    def why_no_folder(self, name: str) -> str | None:
        """Return why a process that this server started ended without a run, or None if it made one."""
        if not (started := self._started.get(name)) or (code := started.process.poll()) is None:
            return None
        if code != _BAD_INPUT and (started.had_folder or code in _WITH_A_REPORT):
            return None
        if started.was_signalled:
            return "It was stopped before it had saved anything."
        started.output.seek(0)
        lines = started.output.read().decode(errors="replace").splitlines()
        return lines[-1] if lines else f"Its driver {describe_exit(code)}."

    def stop(self, name: str) -> None:
        """Ask a run's driver to stop. Only a child of this server is ever sent a signal."""
        path = self._run_index.find(name)
        if path and (driver := driver_of(RunFolder.open(path).path)):
            if not invocations.is_own(path, driver):
                raise UserError(f"The run {name} belongs to another user. Ask them to stop it.")
            invocations.request_stop(path, driver)
        elif self.is_running(name):  # it has no record yet, or is writing its page
            self._started[name].was_signalled = True
            self._started[name].process.terminate()
        elif not (path or name in self._started):
            raise UserError("There is no such run in this folder. It may have been moved.")
