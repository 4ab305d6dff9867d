"""Times a trial in any framework, and records what its input pipeline and its links did meanwhile."""

from __future__ import annotations

import collections
import dataclasses
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from ..data import pagecache
from ..data.image_loader import Counts, Images
from ..host import link_shaping
from ..protocol import STAGES, Mode, Pipeline, Spec, Training, Window
from ..status import Phase
from .accuracy import Evaluator, train_by_epochs
from .loop import Loop, WarmUp
from .soak import soak
from .turns import Turns, count_slices, run_for_telemetry, time_in_turns

T = TypeVar("T")
_PROFILED_STEPS = 3


@dataclass(frozen=True)
class Timed:
    """A timed window, with everything else that was measured during it."""

    window: Window
    pipeline: Pipeline | None = None
    counted_bytes: int | None = None  # on a shaped link
    training: Training | None = None
    times: tuple[float, float] | None = None
    busy_cores: float | None = None
    updates: list[int] | None = None  # of each part in the slices, if untimed steps came between them
    varying_bytes: int = 0  # all-reduced in messages whose size depends on the batch


class _Counters:
    """Adds up what the parts, the input pipeline and a shaped link did in the timed pieces of a window."""

    def __init__(self, loop: Loop, spec: Spec) -> None:
        self._loop, self._is_shaped = loop, bool(spec.link_bits_per_second)
        self.input: collections.Counter[str] = collections.Counter()
        self.updates = [0] * len(loop.engine.count_updates())
        self.sent_bytes = 0 if self._is_shaped else None
        self.varying_bytes = 0

    def _read(self) -> tuple[Counts, int]:
        self._loop.rest()
        if not self._is_shaped:
            return self._loop.feed.counts(), 0
        self._loop.peers.gather(None)  # what this rank sent last has then left its queue
        return self._loop.feed.counts(), link_shaping.count_sent_bytes()

    def around(self, time_piece: Callable[[], T]) -> T:
        """Time a piece of the window, and add what was counted meanwhile."""
        counts_before, sent_before = self._read()
        updates_before = self._loop.engine.count_updates()
        varying_before = self._loop.engine.count_varying_bytes()
        piece = time_piece()
        self.varying_bytes += self._loop.engine.count_varying_bytes() - varying_before
        for part, updates in enumerate(self._loop.engine.count_updates()):
            self.updates[part] += updates - updates_before[part]
        counts, sent = self._read()
        self.input.update(counts)
        self.input.subtract(counts_before)
        if self.sent_bytes is not None:
            self.sent_bytes += sent - sent_before
        return piece


def _describe_pipeline(images: Images, counts: Mapping[str, float]) -> Pipeline:
    seconds = {stage: counts[stage] / (1 if stage == "copying" else images.threads) for stage in STAGES}
    source = images.source
    is_counted = pagecache.counts_reads(source.prepared if source.format == "idx" else source.path)
    storage = int(counts["storage_bytes"]) if is_counted else None
    return Pipeline(
        source.format, images.decoder, images.resizer, images.threads, seconds, int(counts["bytes"]), storage
    )


def _time_iterations(loop: Loop, spec: Spec) -> Timed:
    starts: list[tuple[float, float]] = []
    window = loop.iterate(
        spec, spec.iterations or 1, lambda: starts.append((time.time(), time.process_time()))
    )
    [(start, cpu_start)], end = starts, time.time()
    busy_cores = (time.process_time() - cpu_start) / (end - start) if end > start else None
    return Timed(window, times=(start, end), busy_cores=busy_cores)


def _time_interleaved(
    loop: Loop, spec: Spec, warm_up: WarmUp, turns: Turns, plan: dict[str, Any], counters: _Counters
) -> Timed:
    start = time.time()
    window = time_in_turns(loop, turns, loop.count_steps(spec, warm_up), plan, counters.around)
    if spec.device != "cpu":
        start, steps = time.time(), run_for_telemetry(loop, spec, warm_up)
        window = dataclasses.replace(window, untimed_steps=window.untimed_steps + steps)
    return Timed(warm_up.add_to(window), times=(start, time.time()), updates=counters.updates)


def _time_whole(
    loop: Loop, spec: Spec, warm_up: WarmUp | None, evaluator: Evaluator, emit: Callable[..., None]
) -> Timed:
    training, start = None, time.time()
    if not warm_up:
        window, training = train_by_epochs(loop, spec, evaluator, emit)
    elif spec.mode is Mode.SOAK:
        window = soak(loop, spec, warm_up, emit)
    else:
        window = loop.measure(loop.count_steps(spec, warm_up), warm_up)
        start = time.time() - window.seconds
    return Timed(window, training=training, times=(start, time.time()))


def _time_own_window(
    time_window: Callable[[], Window], emit: Callable[..., None], turns: Turns | None
) -> Timed:
    if turns:
        turns.offer(0, "a window cannot be cut into slices")
    emit("phase", phase=Phase.TIMING)
    start = time.time()
    return Timed(time_window(), times=(start, time.time()))


def take_window(
    loop: Loop, spec: Spec, evaluator: Evaluator, emit: Callable[..., None], turns: Turns | None = None
) -> Timed:
    """Warm up and time the loop in the way that the spec's mode asks for, or in turns with other cases."""
    if loop.own_window:
        return _time_own_window(functools.partial(loop.own_window, loop.peers), emit, turns)
    if spec.mode is Mode.FIXED_ITERATIONS:
        emit("phase", phase=Phase.TIMING)
        return _time_iterations(loop, spec)
    warm_up, plan = None if spec.mode is Mode.ACCURACY else loop.warm_up(spec), {}
    if turns and warm_up:
        offer = count_slices(loop, spec, loop.count_steps(spec, warm_up), warm_up)
        loop.rest()
        plan = turns.offer(*offer)
        if not plan["slices"] and plan["has_waited"]:
            warm_up = loop.warm_up(spec)
    loop.rest()
    emit("phase", phase=Phase.TIMING)
    counters = _Counters(loop, spec)
    if turns and warm_up and plan["slices"]:
        timed = _time_interleaved(loop, spec, warm_up, turns, plan, counters)
    else:
        timed = counters.around(lambda: _time_whole(loop, spec, warm_up, evaluator, emit))
    pipeline = _describe_pipeline(evaluator.images, counters.input) if evaluator.images else None
    return dataclasses.replace(
        timed, pipeline=pipeline, counted_bytes=counters.sent_bytes, varying_bytes=counters.varying_bytes
    )


def profiled_steps(loop: Loop) -> None:
    """Run the few steps that a profile covers, and wait for the device."""
    loop.run(1 if loop.is_rollout else max(_PROFILED_STEPS, loop.period))
    loop.rest()


def reading_facts(images: Images | None) -> dict[str, Any]:
    """Return the fields of a `Measurement` that count the images which were read or skipped."""
    counts = images.counts() if images else {}
    return {
        "images_read": int(counts.get("read", 0)),
        "images_skipped": int(counts.get("skipped", 0)),
        "unreadable": sorted(set(images.unreadable))[:20] if images else [],
    }
