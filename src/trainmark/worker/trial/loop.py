"""The timed training loop, which all frameworks share."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import math
import numbers
import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Callable, Protocol

from ..protocol import BadInputError, Spec, Window
from .step_times import HostClock, StepClock, StepRecorder

# A loss scale that still overflows after this many steps will never settle.
MAX_STEPS_TO_SETTLE = 64
# If each loader worker makes whole batches, a window ends with a tail in which the other workers are idle.
# The window must be much longer than that tail.
_MIN_TAILS_PER_WINDOW = 20
_MAX_BURST_STEPS = 1024
_LEAD_SAMPLES = 16  # in each half of a window
RESIDENT_BATCHES = 4  # of a stream, for --data synthetic


class Engine(Protocol):
    """A trainer, as the loop sees it."""

    def stepping(self) -> AbstractContextManager[Any]:
        """Return the context in which steps run."""

    def synchronize(self) -> None:
        """Wait for the device, and for every deferred update."""

    def mark(self) -> Any:
        """Note the time at which the device reaches this point, without waiting for it."""

    def seconds_between(self, first: Any, second: Any) -> float:
        """Return the device's time between two marks."""

    def settled(self) -> bool:
        """Return whether the loss scaler has found its scale, and the strategy has made its plan."""

    def count_updates(self) -> list[int]:
        """Return the number of updates that each part has had."""

    def count_varying_bytes(self) -> int:
        """Return the bytes all-reduced so far in messages whose size depends on the batch."""

    def open_window(self) -> None:
        """Note that the updates from here on are timed."""

    def read_losses(self) -> None:
        """Copy the losses from the device. This waits for it, so call it only between timed intervals."""


class Feed(Protocol):
    """A source of batches, as the loop sees it."""

    batches: Iterator[Any]

    def settle(self) -> None:
        """Wait until the read-ahead is full."""

    def take_wait_seconds(self) -> float:
        """Return the time spent waiting for input since the last call."""

    def counts(self) -> dict[str, float]:
        """Return the counters of an image stream. Call this when the device and the read-ahead are idle."""


class ResidentFeed:
    """Batches that live on the device, so there is nothing to wait for."""

    def __init__(self, batches: list[Any]) -> None:
        self.resident = batches
        self.batches: Iterator[Any] = itertools.cycle(batches)

    def settle(self) -> None:
        pass

    def take_wait_seconds(self) -> float:
        return 0.0

    def counts(self) -> dict[str, float]:
        return {}


class Peers(Protocol):
    """The processes of a trial."""

    def gather(self, value: Any) -> list[Any]:
        """Return every process's value, in order. No process returns before all have called this."""


def join_windows(pieces: list[Window]) -> Window:
    """Return the timed pieces as one window, with their total steps, items and times."""
    leads = [piece.lead_seconds for piece in pieces if piece.lead_seconds is not None]
    totals: dict[str, Any] = {
        name: sum(getattr(piece, name) for piece in pieces)
        for name in ("steps", "items", "seconds", "wait_seconds")
    }
    lead = statistics.median(leads) if leads else None
    return Window(**totals, drift=None, warmup_steps=0, warmup_seconds=0.0, lead_seconds=lead)


@dataclass(frozen=True)
class WarmUp:
    """The length of a warm-up, and the step time at its end."""

    steps: int
    seconds: float
    step_seconds: float  # on the slowest process
    tail_seconds: float = 0.0  # the time to refill a read-ahead of whole batches

    def add_to(self, window: Window) -> Window:
        """Return the window with the length of this warm-up."""
        return dataclasses.replace(window, warmup_steps=self.steps, warmup_seconds=self.seconds)


@dataclass(frozen=True)
class Loop:
    """Runs, warms up and times the steps of a workload."""

    step: Callable[[Any, Any], int]
    engine: Engine
    feed: Feed
    peers: Peers
    period: int = 1
    is_rollout: bool = False
    clock: Callable[[], float] = time.perf_counter
    has_batch_workers: bool = False
    has_queue: bool = False  # the host launches work, and the device does it later
    step_clock: StepClock | None = None  # for a device that works after a step has returned
    own_window: Callable[[Peers], Window] | None = None  # of a probe that warms up and times itself

    def step_recorder(self) -> StepRecorder:
        """Return a new recorder for the step times of one window."""
        return StepRecorder(self.step_clock or HostClock(self.clock), self.period)

    def run(self, steps: int, after_step: Callable[[], None] = lambda: None) -> int:
        """Run this many steps without waiting for the device, and return the number of items."""
        step, engine, batches = self.step, self.engine, self.feed.batches
        items = 0
        with engine.stepping():
            for _ in range(steps):
                items += step(next(batches), engine)
                after_step()
        return items

    def rest(self) -> None:
        """Wait until the read-ahead is full and the device is idle."""
        # A window starts and ends with the read-ahead full, so it makes as many batches as it uses.
        self.feed.settle()
        self.engine.synchronize()

    def warm_up(self, spec: Spec) -> WarmUp:
        """Run growing bursts of steps until every process is warm. All stop after the same one."""
        min_steps = 1 if self.is_rollout else spec.warmup_steps
        self.rest()
        start, steps, burst = self.clock(), 0, self.period
        while True:
            before = self.clock()
            self.run(burst)
            ran = self.clock()
            self.feed.settle()
            tail = self.clock() - ran if self.has_batch_workers else 0.0
            self.engine.synchronize()
            now = self.clock()
            steps += burst
            warm = steps >= min_steps and now - start >= spec.warmup_seconds
            warm = warm and (self.engine.settled() or steps >= MAX_STEPS_TO_SETTLE)
            reports = self.peers.gather([warm, now - before])
            slowest = max(seconds for _, seconds in reports)
            tail = max(self.peers.gather(tail)) if self.has_batch_workers else 0.0
            is_mostly_tail = tail > slowest / 2 and burst < _MAX_BURST_STEPS
            if all(warm for warm, _ in reports) and not is_mostly_tail:
                return WarmUp(steps, now - start, slowest / burst, tail)
            if is_mostly_tail or slowest < spec.warmup_seconds / 4:
                burst *= 2

    def count_steps(self, spec: Spec, warm_up: WarmUp) -> int:
        """Return the number of steps to time, which is a whole number of periods."""
        min_steps = 1 if self.is_rollout else 2
        if spec.steps is not None:
            return math.ceil(max(spec.steps, min_steps) / self.period) * self.period
        min_seconds = min(_MIN_TAILS_PER_WINDOW * warm_up.tail_seconds, spec.timeout_seconds / 6)
        periods = round(
            max(spec.window_seconds, min_seconds) / (max(warm_up.step_seconds, 1e-7) * self.period)
        )
        return max(periods, math.ceil(min_steps / self.period)) * self.period

    def iterate(self, spec: Spec, iterations: int, on_warm: Callable[[], None] = lambda: None) -> Window:
        """Run a stated warm-up, call `on_warm`, and then time several windows as one."""
        steps = spec.steps or 1
        warm_up = WarmUp(
            spec.warmup_steps, spec.warmup_steps and spec.warmup_steps * self.pace(spec.warmup_steps), 0.0
        )
        self.engine.open_window()
        gc.collect()
        on_warm()
        items, seconds = 0, []
        for _ in range(iterations):
            self.peers.gather(None)
            start = self.clock()
            items += self.run(steps)
            self.rest()
            seconds.append(self.clock() - start)
        return Window(
            steps * iterations, items, sum(seconds), 0.0, None, warm_up.steps, warm_up.seconds, seconds
        )

    def pace(self, steps: int) -> float:
        """Run about this many steps, and return the seconds per step."""
        steps = max(1, steps // self.period) * self.period
        self.rest()
        start = self.clock()
        self.run(steps)
        self.rest()
        return (self.clock() - start) / steps

    def measure(self, steps: int, warm_up: WarmUp) -> Window:
        """Time one window of this many steps, and record the warm-up with it."""
        self.engine.open_window()
        gc.collect()
        recorder = self.step_recorder()
        window = self.time_steps(steps, recorder)
        return warm_up.add_to(dataclasses.replace(window, step_times=recorder.summary()))

    def _run_marked(self, steps: int, recorder: StepRecorder, marks: list[tuple[float, Any]]) -> int:
        """Run steps, and at a few points add the host's time and a device mark to `marks`."""
        if not self.has_queue:
            return self.run(steps, recorder.note)
        items, stride = 0, max(1, math.ceil(steps / _LEAD_SAMPLES))
        for done in range(0, steps, stride):
            items += self.run(min(stride, steps - done), recorder.note)
            marks.append((self.clock(), self.engine.mark()))
        return items

    def _lead_seconds(
        self, marks: list[tuple[float, Any]], start: float, seconds: float, opened: Any, closed: Any
    ) -> float | None:
        """Return the median time from the host passing a mark to the device reaching it.

        The device is idle at both ends of a window, which aligns its clock with the host's.
        """
        if not marks:
            return None
        scale = seconds / self.engine.seconds_between(opened, closed)
        return statistics.median(
            start + scale * self.engine.seconds_between(opened, mark) - passed for passed, mark in marks
        )

    def time_steps(self, steps: int, recorder: StepRecorder) -> Window:
        """Time this many steps, from an idle device to an idle device. All processes start together."""
        engine = self.engine
        first_steps = steps // self.period // 2 * self.period
        recorder.prepare(steps)
        self.rest()
        self.feed.take_wait_seconds()
        self.peers.gather(None)

        marks: list[tuple[float, Any]] = []
        start, opened = self.clock(), engine.mark()
        recorder.note()
        first_items = self._run_marked(first_steps, recorder, marks)
        middle = engine.mark()
        second_items = self._run_marked(steps - first_steps, recorder, marks)
        self.rest()
        closed, seconds = engine.mark(), self.clock() - start

        engine.synchronize()
        recorder.end_piece()
        items, drift = first_items + second_items, None
        if not isinstance(items, numbers.Integral):
            raise BadInputError(
                f"step() must return the number of items as an int, but they add up to {items}"
            )
        if first_items and second_items:
            first_rate = first_items / engine.seconds_between(opened, middle)
            drift = second_items / engine.seconds_between(middle, closed) / first_rate - 1
        waited, lead = (
            self.feed.take_wait_seconds(),
            self._lead_seconds(marks, start, seconds, opened, closed),
        )
        return Window(steps, int(items), seconds, waited, drift, 0, 0.0, lead_seconds=lead)
