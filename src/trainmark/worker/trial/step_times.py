"""Records the time of every step in bounded memory, and without making the host wait for the device."""

from __future__ import annotations

import collections
import math
import time
from typing import Any, Callable, Protocol

from ..protocol import StepTimes

# A step is a stall if it takes this many times the median, and at least this much longer.
STALL_FACTOR, MIN_STALL_SECONDS = 3, 0.02
# Marks are read this many steps late, which is further than a host can run ahead of its device.
MAX_MARKS, _MARKS_PER_READ = 4096, 128
_BINS_PER_E = 200  # so a bin of the histogram is 0.5% wide
_MAX_GROUPS = 128
_MIN_SECONDS = 1e-9


class StepClock(Protocol):
    """Marks the points at which a device finishes its steps."""

    def mark(self) -> Any:
        """Note the time at which the device reaches this point, without waiting for it."""

    def reserve(self, marks: int) -> None:
        """Prepare for this many marks, so that making them costs little."""

    def intervals(self, marks: list[Any]) -> list[float]:
        """Return the seconds from each mark to the next. All but the last mark are used up."""


class HostClock:
    """The step clock of a device that has done its work when a step returns."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self.mark = now  # not a method, which would cost every step one more call

    def reserve(self, marks: int) -> None:
        pass

    def intervals(self, marks: list[float]) -> list[float]:
        return [second - first for first, second in zip(marks, marks[1:])]


class NoClock(HostClock):
    """Records nothing, for a device that works after a step has returned and has no events."""

    def intervals(self, marks: list[float]) -> list[float]:
        return []


class StepRecorder:
    """Collects the step times of one window, which may be timed in several pieces.

    It keeps a histogram with logarithmic bins, and a timeline whose groups of steps grow with the window.
    """

    def __init__(self, clock: StepClock, period: int = 1) -> None:
        self._clock, self._period = clock, period
        self._marks: list[Any] = []
        self._bins: dict[int, list[float]] = collections.defaultdict(lambda: [0, 0.0])  # count and seconds
        self._groups: list[list[float]] = []  # the count, the total seconds and the longest
        self._group_steps = 1

    def prepare(self, steps: int) -> None:
        """Get ready for a piece of this many steps. Call it before the clock starts."""
        self._clock.reserve(min(steps, MAX_MARKS) + 1)

    def note(self) -> None:
        """Mark the start of a piece, or the end of one of its steps."""
        marks = self._marks
        marks.append(self._clock.mark())
        if len(marks) > MAX_MARKS:
            self._add(self._clock.intervals(marks[: _MARKS_PER_READ + 1]))
            del marks[:_MARKS_PER_READ]

    def end_piece(self) -> None:
        """Read the remaining marks. Call it after the clock has stopped."""
        self._add(self._clock.intervals(self._marks))
        self._marks.clear()

    def _add(self, step_seconds: list[float]) -> None:
        bins, log = self._bins, math.log
        for seconds in step_seconds:
            totals = bins[int(_BINS_PER_E * log(seconds if seconds > _MIN_SECONDS else _MIN_SECONDS))]
            totals[0] += 1
            totals[1] += seconds
        while step_seconds:
            if not self._groups or self._groups[-1][0] == self._group_steps:
                self._begin_group()
            count, total, longest = self._groups[-1]
            room = self._group_steps - int(count)
            taken, step_seconds = step_seconds[:room], step_seconds[room:]
            self._groups[-1] = [count + len(taken), total + sum(taken), max(longest, *taken)]

    def _begin_group(self) -> None:
        if len(self._groups) == _MAX_GROUPS:
            pairs = zip(self._groups[::2], self._groups[1::2])
            self._groups = [[a[0] + b[0], a[1] + b[1], max(a[2], b[2])] for a, b in pairs]
            self._group_steps *= 2
        self._groups.append([0, 0.0, 0.0])

    def summary(self) -> StepTimes | None:
        """Return the percentiles, the stalls and the timeline, or None if no step was recorded."""
        if not self._bins:
            return None
        bins = [(int(count), total / count) for _, (count, total) in sorted(self._bins.items())]
        longest = max(group[2] for group in self._groups)
        p50, p90, p99 = (min(_percentile(bins, percent), longest) for percent in (50, 90, 99))
        # One step of a period may do the work of all, as when a loss is summed over several.
        limit = max(STALL_FACTOR * self._period * p50, p50 + MIN_STALL_SECONDS)
        stalls = [(count, seconds) for count, seconds in bins if seconds > limit]
        timeline, steps = [], 0
        for count, total, group_longest in self._groups:
            steps += int(count)
            timeline.append((steps, float(f"{total / count:.4g}"), float(f"{group_longest:.4g}")))
        return StepTimes(
            p50,
            p99,
            longest,
            stalls=sum(count for count, _ in stalls),
            stall_seconds=sum(count * (seconds - p50) for count, seconds in stalls),
            timeline=timeline,
            p90=p90,
        )


def _percentile(bins: list[tuple[int, float]], percent: int) -> float:
    """Return the mean of the bin that holds this percentile, by the nearest-rank method."""
    remaining = -(-sum(count for count, _ in bins) * percent // 100)
    for count, seconds in bins[:-1]:
        remaining -= count
        if remaining <= 0:
            return seconds
    return bins[-1][1]
