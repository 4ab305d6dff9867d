"""What else ran on a host during a trial. The agent watches this, outside the trial's processes."""

from __future__ import annotations

import collections
import os
import re
import subprocess
import time

from ..protocol import Load
from . import cards, files
from .machine import allowed_cpus

# Bits of NVML's clock event reasons. Reaching the configured power cap is normal at full load.
_THROTTLES = {0x8: "hardware slowdown", 0x20: "thermal", 0x40: "hardware thermal", 0x80: "power brake"}
# The kernel counts CPU time in ticks, too coarse for a shorter trial.
_LEAST_SECONDS = 1.0


def count_oom_kills() -> int:
    """Kills for want of memory so far: in this job's cgroup if it counts them, else on the host."""
    texts = [
        files.read(folder / name)
        for folder in files.cgroups("memory")
        for name in ("memory.events", "memory.oom_control")
    ]
    for text in (*texts, files.read("/proc/vmstat")):
        if count := re.search(r"^oom_kill (\d+)", text, re.MULTILINE):
            return int(count[1])
    return 0


def _busy_seconds(cpus: list[int]) -> float | None:
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = [row for row in map(str.split, files.read("/proc/stat").splitlines()) if row and row[0] in names]
    # User, nice, system and steal. Interrupts are mostly the trial's own traffic.
    ticks = sum(int(row[column]) for row in rows for column in (1, 2, 3, 8))
    return ticks / os.sysconf("SC_CLK_TCK") if rows else None


def _own_seconds() -> float:
    return sum(os.times()[:4])


class LoadWatch:
    def __init__(self) -> None:
        self._cpus = allowed_cpus()
        self._start = time.monotonic()
        self._busy, self._own = _busy_seconds(self._cpus), _own_seconds()
        self._queries: list[subprocess.Popen[str] | None] = []
        self._throttled: dict[str, list[str]] = {}
        self._device_processes: dict[str, int] = {}

    def sample_devices(self) -> None:
        """Ask once, just after the window, while the trial keeps its devices busy with untimed steps."""
        self._queries = self._queries or [
            cards.start_query("--query-gpu=uuid,clocks_throttle_reasons.active"),
            cards.start_query("--query-compute-apps=gpu_uuid,pid"),
        ]

    def collect_devices(self) -> None:
        if not self._queries:
            return
        clocks, users = (cards.finish_query(query, 2, seconds=2) for query in self._queries)
        for uuid, mask in clocks:
            bits = int(mask, 16) if mask.startswith("0x") else 0
            if reasons := [name for bit, name in _THROTTLES.items() if bits & bit]:
                self._throttled[uuid] = reasons
        self._device_processes = dict(collections.Counter(uuid for uuid, _ in users))

    def finish(self) -> Load:
        """Call once the trial's processes have been reaped, so that their CPU time counts as ours."""
        seconds, busy = time.monotonic() - self._start, _busy_seconds(self._cpus)
        share = None
        if busy is not None and self._busy is not None and seconds >= _LEAST_SECONDS:
            others = (busy - self._busy) - (_own_seconds() - self._own)
            share = min(1.0, max(0.0, others / (seconds * len(self._cpus))))
        return Load(share, self._throttled, self._device_processes)
