"""The driver's end of an agent: the fork server that runs in a stack."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainmark.worker.protocol import MARK

_CLOSE_SECONDS = 5.0
_MARK = MARK.encode()


def last_line(log: Path, offset: int = 0) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(offset, log.stat().st_size - 4096))
            lines = [line.strip() for line in file.read().decode(errors="replace").splitlines()]
    except OSError:
        return ""
    return next((line[:300] for line in reversed(lines) if line), "")


class Agent:
    def __init__(self, host: str, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.host = host
        self.ready = False
        self.lost: str | None = None  # why it cannot be used
        self._command, self._environment, self._log = command, environment, log
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._rest = b""

    def start(self) -> None:
        """Start it, unless it is running. One that was lost gets another chance."""
        if self._process and not self.lost and self._process.poll() is None:
            return
        self.hang_up()
        self.reap(time.monotonic())
        self.ready, self.lost, self._rest = False, None, b""
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            try:
                # In a process group of its own, so that Ctrl-C reaches the driver alone.
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=self._environment,
                    bufsize=0,
                    start_new_session=True,
                )
            except OSError as error:
                self.lost = f"{self._command[0]} cannot be started: {error.strerror}"

    def fileno(self) -> int:
        assert self._process
        assert self._process.stdout
        return self._process.stdout.fileno()

    def send(self, request: str, **fields: Any) -> None:
        if self._process and self._process.stdin and not self.lost:
            data = json.dumps({"request": request, **fields}).encode() + b"\n"
            with contextlib.suppress(BrokenPipeError):  # its output ends too, and `receive` says why
                while data:
                    data = data[os.write(self._process.stdin.fileno(), data) :]

    def receive(self) -> list[dict[str, Any]]:
        """Call when its output is readable."""
        chunk = os.read(self.fileno(), 1 << 16)
        if not chunk:
            self._explain_end()
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        messages = [json.loads(line.partition(_MARK)[2]) for line in lines if _MARK in line]
        self.ready = self.ready or any(message["event"] == "ready" for message in messages)
        return messages

    def _explain_end(self) -> None:
        assert self._process
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        ended = describe_exit(self._process.returncode or 0)
        said = "" if self.ready else last_line(self._log, self._log_start)
        self.give_up(said or f"the process that starts trials {ended}")

    def give_up(self, reason: str) -> None:
        self.lost = reason
        self.hang_up()

    def hang_up(self) -> None:
        """With its input closed, it ends all that it started."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            if not self.ready:  # it is still importing, and reads nothing
                self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def reap(self, deadline: float) -> None:
        if not self._process:
            return
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(deadline - time.monotonic(), 1.0))
            self._signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1.0)
        assert self._process.stdout
        self._process.stdout.close()
        self._process = None


def close_all(agents: Sequence[Agent]) -> None:
    for agent in agents:
        agent.hang_up()
    deadline = time.monotonic() + _CLOSE_SECONDS
    for agent in agents:
        agent.reap(deadline)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
