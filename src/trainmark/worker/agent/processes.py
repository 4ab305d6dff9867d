"""Ties processes to their parent, so that none outlives a run."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_SECONDS = 3.0
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def signal_when_parent_dies(signal_number: int) -> None:
    """Ask the kernel to send this process a signal when its parent dies. It works only on Linux."""
    _prctl(_PR_SET_PDEATHSIG, signal_number)


def _ignore_ending_signals() -> None:
    for signal_number in ENDING_SIGNALS:
        signal.signal(signal_number, lambda *_: None)  # with SIG_IGN, Python warns of a pending signal


@contextlib.contextmanager
def exiting_on_signal() -> Iterator[None]:
    """Raise SystemExit at the first ending signal in this context, and ignore all later ones.

    A driver's death closes a pipe and sends several signals at once. None may cut the clean-up short.
    """

    def exit_once(signal_number: int, frame: object) -> NoReturn:
        _ignore_ending_signals()
        sys.exit(128 + signal_number)

    for signal_number in ENDING_SIGNALS:
        signal.signal(signal_number, exit_once)
    try:
        yield
    finally:
        _ignore_ending_signals()


def fork() -> int:
    """Call `os.fork` without Python's warning about threads."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # NumPy's threads are idle and fork-safe
        return os.fork()


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent has gone, even in another process group."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def raise_oom_score() -> None:
    """Make this process the first that the kernel's out-of-memory killer chooses."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def kill_group(leader: int) -> None:
    """Kill a process group, if it still exists."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _children() -> list[int]:
    """Return the ids of this process's children, including adopted ones."""
    self_pid, children = os.getpid(), []
    with contextlib.suppress(OSError):
        return [int(pid) for pid in Path(f"/proc/{self_pid}/task/{self_pid}/children").read_text().split()]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == self_pid:
                children.append(int(stat.parent.name))
    return children


def sweep() -> None:
    """Kill every descendant, in any process group.

    This takes several rounds, because the children of a killed process are then adopted by this one.
    """
    deadline = time.monotonic() + _SWEEP_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in _children():
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)


def exit_like_child(code: int) -> NoReturn:
    """Exit with a child's exit code, or by the signal that killed it if the code is negative.

    The parent can then tell a crash, an exit code and an out-of-memory kill apart.
    """
    if code < 0:
        faulthandler.disable()
        faulthandler.unregister(signal.SIGQUIT)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code & 0xFF)


def fork_under_guard() -> None:
    """Fork, and return in the child. Outside Linux, return without forking.

    The parent stays as a guard, and kills the processes that the child leaves behind. The child cannot always
    do that itself, because SIGKILL may end it.
    """
    if sys.platform != "linux" or (child := fork()) == 0:
        return

    def forward_signal(signal_number: int, frame: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal_number)

    adopt_orphans()
    for signal_number in ENDING_SIGNALS:
        signal.signal(signal_number, forward_signal)
    signal_when_parent_dies(signal.SIGTERM)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _ignore_ending_signals()
    sweep()
    exit_like_child(code)
