"""Brings the batches of a traced network to the device."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..data.images import Counts, Images, open_images
from ..loop import RESIDENT_BATCHES, RestingFeed
from ..protocol import Seat, Spec
from .backend import Learner
from .engine import GraphEngine
from .network import Network, batches_file, load_batches


class ImageFeed:
    """The wait is the time for which the device had run out of work, not that for which the host blocked."""

    def __init__(self, images: Images, learner: Learner, engine: GraphEngine) -> None:
        self.images, self._learner, self._engine = images, learner, engine
        self._reader = iter(images)
        self._waits: list[tuple[float, Any, float]] = []  # asked, the device's last work, got
        self._copy_seconds = 0.0
        self.batches: Iterator[Any] = self._generate()

    def _generate(self) -> Iterator[Any]:
        while True:
            asked, idle = time.perf_counter(), self._engine.mark()
            batch = next(self._reader)
            got = time.perf_counter()
            self._waits.append((asked, idle, got))
            prepared = self._learner.prepare(batch)
            self._copy_seconds += time.perf_counter() - got
            yield prepared

    def settle(self) -> None:
        asked, idle = time.perf_counter(), self._engine.mark()
        getattr(self._reader, "settle", list)()
        self._waits.append((asked, idle, time.perf_counter()))

    def take_wait_seconds(self) -> float:
        waits, self._waits = self._waits, []
        return sum(max(0.0, got - max(asked, self._engine.time_of(idle))) for asked, idle, got in waits)

    def counts(self) -> Counts:
        return {**self.images.counts(), "copying": self._copy_seconds}


def open_feed(
    spec: Spec, seat: Seat, network: Network, learner: Learner, engine: GraphEngine
) -> ImageFeed | RestingFeed:
    if network.stream is None:
        batches: list[Any] = load_batches(batches_file(Path(str(spec.network)), seat.process))
    else:
        images = open_images(Images, spec, seat, **network.stream)
        if not spec.resident:
            return ImageFeed(images, learner, engine)
        stream = iter(images)
        batches = list(itertools.islice(stream, RESIDENT_BATCHES))
        getattr(stream, "settle", list)()
    return RestingFeed([learner.prepare(batch) for batch in batches])
