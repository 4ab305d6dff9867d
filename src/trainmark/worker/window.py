"""The timed part of a trial in any framework, with what its input and its links did meanwhile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

from . import shaping
from .accuracy import Exam, train_by_epochs
from .data import pagecache
from .data.images import Counts, Images
from .loop import Loop
from .protocol import STAGES, Pipeline, Spec, Training, Window


@dataclass(frozen=True)
class Timed:
    window: Window
    pipeline: Pipeline | None = None
    counted_bytes: int | None = None  # on a shaped link
    training: Training | None = None


def _describe(images: Images, before: Counts, now: Counts) -> Pipeline:
    since = {name: now.get(name, 0.0) - before.get(name, 0.0) for name in (*STAGES, "bytes", "storage_bytes")}
    seconds = {stage: since[stage] / (1 if stage == "copying" else images.threads) for stage in STAGES}
    source = images.source
    is_counted = pagecache.counts_reads(source.prepared if source.format == "idx" else source.path)
    storage = int(since["storage_bytes"]) if is_counted else None
    return Pipeline(
        source.format, images.decoder, images.resizer, images.threads, seconds, int(since["bytes"]), storage
    )


def take_window(loop: Loop, spec: Spec, exam: Exam, emit: Callable[..., None]) -> Timed:
    if spec.iterations:
        emit("phase", phase="timing")
        return Timed(loop.iterate(spec, spec.iterations))
    warm_up = None if spec.tests_accuracy else loop.warm_up(spec)
    loop.rest()
    emit("phase", phase="timing")
    sent, counts, training = shaping.count_sent_bytes(), loop.feed.counts(), None
    if warm_up:
        window = loop.measure(loop.count_steps(spec, warm_up), warm_up)
    else:
        window, training = train_by_epochs(loop, spec, exam, emit)
    pipeline = _describe(exam.images, counts, loop.feed.counts()) if exam.images else None
    if not spec.link_bits_per_second:
        return Timed(window, pipeline, None, training)
    loop.peers.gather(None)  # what this rank sent last has then left its queue
    return Timed(window, pipeline, shaping.count_sent_bytes() - sent, training)


def reading_facts(images: Images | None) -> dict[str, Any]:
    """The fields of a `Measurement` on the images that were read."""
    counts = images.counts() if images else {}
    return {
        "images_read": int(counts.get("read", 0)),
        "images_skipped": int(counts.get("skipped", 0)),
        "unreadable": sorted(set(images.unreadable))[:20] if images else [],
    }
