"""Warms a script up and times its window.

The script owns the loop, so these are generators: each yields the number of steps that must pass before it
goes on. All processes agree on each such number, and so they reach every `gather` in the same step.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator
from typing import Any, TypeVar

import torch

from ..frameworks.pytorch import compat, devices
from ..frameworks.pytorch.streams import step_clock
from ..protocol import Spec, StepTimes, Window
from ..trial.loop import MAX_STEPS_TO_SETTLE, Peers, WarmUp
from ..trial.step_times import HostClock, StepRecorder
from .hooks import StepHooks

T = TypeVar("T")
Steps = Generator[int, None, T]
_MIN_STEPS = 2


def _drift(step_times: StepTimes | None) -> float | None:
    """Return the second half's rate over the first half's, minus one."""
    timeline = step_times.timeline if step_times else []
    if len(timeline) < 2:
        return None
    ends = [0, *(steps for steps, _, _ in timeline)]
    seconds = [(end - start) * mean for start, (end, mean, _) in zip(ends, timeline)]
    half = len(timeline) // 2
    first, second = sum(seconds[:half]) / ends[half], sum(seconds[half:]) / (ends[-1] - ends[half])
    return first / second - 1 if second else None


class Timer:
    """Times the steps of a script on one device."""

    def __init__(self, spec: Spec, device: torch.device, peers: Peers, hooks: StepHooks) -> None:
        self._spec, self._device, self._peers, self._hooks = spec, device, peers, hooks
        self.recorder: StepRecorder | None = None  # while it is set, every step must call its `note`

    def idle_time(self) -> float:
        """Wait for the device, and return the host's clock."""
        if devices.has_streams(self._device):
            devices.module(self._device).synchronize(self._device)
        elif self._device.type != "cpu":
            devices.module(self._device).synchronize()
        return time.perf_counter()

    def _disturbances(self) -> tuple[int, int]:
        return sum(tally.skipped() for tally in self._hooks.tallies.values()), compat.compiled_graphs()

    def warm_up(self) -> Steps[WarmUp]:
        """Let growing bursts of steps pass, until one has no skipped update and no compilation."""
        spec, start, steps, burst, calm_steps = self._spec, self.idle_time(), 0, 1, 0
        while True:
            disturbances, before = self._disturbances(), self.idle_time()
            yield burst
            now = self.idle_time()
            steps += burst
            calm_steps = calm_steps + burst if self._disturbances() == disturbances else 0
            warm = steps >= spec.warmup_steps and now - start >= spec.warmup_seconds
            warm = warm and (calm_steps >= _MIN_STEPS or steps >= MAX_STEPS_TO_SETTLE)
            reports = self._peers.gather([warm, now - before])
            slowest = max(seconds for _, seconds in reports)
            if all(warm for warm, _ in reports):
                return WarmUp(steps, now - start, slowest / burst)
            if slowest < spec.warmup_seconds / 4:
                burst *= 2

    def count_steps(self, step_seconds: float) -> int:
        """Return the number of steps to time."""
        spec = self._spec
        return max(_MIN_STEPS, spec.steps or round(spec.window_seconds / max(step_seconds, 1e-7)))

    def prepare(self, steps: int) -> StepRecorder:
        """Return a recorder for this many steps. The script need not have made its device the current one."""
        current: Any = contextlib.nullcontext()
        if devices.has_streams(self._device):
            current = devices.module(self._device).device(self._device)
        with current:
            recorder = StepRecorder(step_clock(self._device) or HostClock())
            recorder.prepare(steps)
        return recorder

    def time_steps(self, steps: int, items_per_step: int, recorder: StepRecorder) -> Steps[Window]:
        """Time this many steps, from an idle device to an idle device."""
        start, self.recorder = self.idle_time(), recorder
        recorder.note()
        yield steps
        seconds, self.recorder = self.idle_time() - start, None
        recorder.end_piece()
        step_times = recorder.summary()
        items = steps * items_per_step
        return Window(steps, items, seconds, 0.0, _drift(step_times), 0, 0.0, step_times=step_times)
