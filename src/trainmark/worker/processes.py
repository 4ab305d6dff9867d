"""Ties processes to their parent, so that none outlives a run."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import warnings
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of NumPy's idle, fork-safe threads
        return os.fork()


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent has gone, even in another process group."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def be_first_to_go_when_memory_ends() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def children() -> list[int]:
    """This process's own children, adopted ones included."""
    me, found = os.getpid(), []
    with contextlib.suppress(OSError):
        return [int(pid) for pid in Path(f"/proc/{me}/task/{me}/children").read_text().split()]
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == me:
                found.append(int(stat.parent.name))
    return found


def kill_children() -> None:
    for pid in children():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
