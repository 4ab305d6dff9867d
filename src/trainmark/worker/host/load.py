"""What else ran on a host during a job. The agent watches this, outside the job's processes."""

from __future__ import annotations

import os
import re
import time
from typing import Any

from ..protocol import Load
from ..telemetry.cpu import busy_seconds
from ..telemetry.records import Sample
from ..telemetry.summary import summarise
from . import files
from .machine import allowed_cpus

# The kernel counts CPU time in ticks, too coarse for a shorter trial.
_LEAST_SECONDS = 1.0
_SECONDS_BETWEEN_NEWS = 1.5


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


def _own_seconds() -> float:
    return sum(os.times()[:4])


class LoadWatch:
    def __init__(self) -> None:
        self._cpus = allowed_cpus()
        self._start = time.monotonic()
        self._busy, self._own = busy_seconds(self._cpus), _own_seconds()
        self._windows: list[list[float]] = []
        self._devices: dict[str, str | None] = {}
        self._told = 0
        self.samples: list[Sample] = []

    def note_result(self, result: Any) -> None:
        """A trial's tells when its window was, and on which device."""
        if isinstance(result, dict) and result.get("window_times"):
            self._windows.append(result["window_times"])
            self._devices[result["member"]["device"]] = result["member"]["pci_address"]

    def recent_use(self) -> dict[str, Any] | None:
        """Since it was last given, if that is long enough ago."""
        recent = self.samples[self._told :]
        if not recent or recent[-1].time - recent[0].time < _SECONDS_BETWEEN_NEWS:
            return None
        self._told = len(self.samples) - 1
        names = dict.fromkeys(card.names[0] for card in recent[-1].devices)
        seen = summarise(recent, recent[0].time, recent[-1].time, names)
        assert seen
        devices = {name: one.use for name, one in seen.devices.items()}
        return {"time": recent[-1].time, "cores": seen.trial_cores, "devices": devices}

    def finish(self) -> Load:
        """Call once the trial's processes have been reaped, so that their CPU time counts as ours."""
        seconds, busy = time.monotonic() - self._start, busy_seconds(self._cpus)
        share = None
        if busy is not None and self._busy is not None and seconds >= _LEAST_SECONDS:
            others = (busy - self._busy) - (_own_seconds() - self._own)
            share = min(1.0, max(0.0, others / (seconds * len(self._cpus))))
        if not self._windows:
            return Load(share)
        starts, ends = zip(*self._windows)
        return Load(share, summarise(self.samples, max(starts), min(ends), self._devices))
